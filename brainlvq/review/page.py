"""Render index.html, which needs no server and no network, only the _review directory beside it."""

import hashlib
import os
from base64 import b64encode
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from importlib.resources import files
from typing import Any, NamedTuple
from urllib.parse import quote

from brainlvq.io.writers.batch_files import Record
from brainlvq.io.writers.study_files import LABELS, LESION_TABLE, OVERLAY, REPORT
from brainlvq.review.layers import serialise_legends
from brainlvq.review.ranking import RANKING_DESCRIPTION


class Measure(NamedTuple):
    """A column of volumes.tsv that the page tabulates and plots."""

    key: str
    title: str
    heading: str
    digits: int
    description: str
    sorts_descending: bool = True  # on the first click, so that the studies of most interest come first


MEASURES = (
    Measure(
        *("contrast_to_noise", "Contrast-to-noise", "CNR", 1),
        "How far grey and white matter differ, in units of the noise. When low, their border is uncertain.",
        sorts_descending=False,
    ),
    Measure(
        *("atlas_fit", "Atlas fit", "Atlas\nfit", 2),
        "Correlation of the scan with the warped atlas. When low, suspect the brain mask, an artefact or a mass.",
        sorts_descending=False,
    ),
    Measure(
        *("motion_mm", "Motion, mm", "Motion\nmm", 1),
        "The largest head motion between the study's scans. It was corrected; check that the contrasts line up.",
    ),
    Measure(
        *("cohort_distance", "Cohort distance, SD", "Cohort\nSD", 1),
        "The largest robust z-score, against this batch, of brain and CSF volume, CSF fraction and GM fraction.",
    ),
    Measure(
        *("coverage", "Coverage", "Cover-\nage", 2),
        "The fraction of the brain that is inside the field of view and the mask.",
        sorts_descending=False,
    ),
    Measure("icv_ml", "Intracranial volume, mL", "ICV\nmL", 0, "The volume inside the skull; estimated if stripped."),
    Measure("brain_ml", "Brain, mL", "Brain\nmL", 0, "Grey matter, white matter and lesions."),
    Measure("CSF_ml", "CSF, mL", "CSF\nmL", 0, "Voxels labelled cerebrospinal fluid, ventricles included."),
    Measure("GM_ml", "Grey matter, mL", "GM\nmL", 0, "Voxels labelled grey matter, deep nuclei included."),
    Measure("WM_ml", "White matter, mL", "WM\nmL", 0, "Voxels labelled white matter, lesions not included."),
    Measure(
        *("lesion_ml", "Lesion load, mL", "Lesion\nmL", 1),
        "Voxels of abnormal signal, less rejected lesions. It is n/a where lesions were not looked for.",
    ),
    Measure("lesion_count", "Lesion count", "Lesion\ncount", 0, "Connected lesions, less rejected ones."),
)
_ROW_COLUMNS = ("study", "status", "cause", "reason", "contrasts", "voxel_size_mm", "review_rank")
_COUNTED_STATUSES = ("failed", "unfinished", "partial", "flagged", "edited")


@dataclass(frozen=True)
class PairView:
    """What the page shows of the change since a study's earlier visit."""

    earlier_study: str | None
    error: str | None = None  # why the comparison failed, or its files cannot be shown
    summary: str | None = None
    warnings: Sequence[str] = ()
    has_lesions: bool = False  # whether lesion change was looked for
    paths: Sequence[str] = ()  # of the files to link to, relative to the page
    script: str | None = None  # the file name of the script with the change labels and the earlier scan


class PageStudy(NamedTuple):
    """A ranked record, with its QC flags by column."""

    record: Record
    flags: Mapping[str, str]
    is_edited: bool
    change: PairView | None


def render_page(studies: Sequence[PageStudy], methods: Sequence[str]) -> str:
    """Return the page's HTML. `methods` holds paragraphs of plain text."""
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader(__package__, "assets"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    studies = sorted(studies, key=lambda study: study.record.row["review_rank"])
    records = [study.record for study in studies]
    data = {
        "studies": [_serialise_study(*study) for study in studies],
        "measures": [measure._asdict() for measure in MEASURES],
        "legends": serialise_legends(),
        "covariates": _to_columns([record.covariates for record in records]),
        "regions": _to_columns([_get_regional_measures(record) for record in records]),
    }
    return environment.get_template("page.html").render(
        data=data,
        measures=MEASURES,
        import_map=_build_import_map(),
        status_counts=_format_status_counts(studies),
        methods=methods,
        ranking=RANKING_DESCRIPTION,
    )


def _build_import_map() -> dict[str, dict[str, str]]:
    """Embed each script as a data: URL, because browsers refuse to import modules from file: URLs."""
    scripts = {path.name: path for path in (files(__package__) / "assets").iterdir() if path.name.endswith(".js")}
    sources = {name.removesuffix(".js"): b64encode(scripts[name].read_bytes()).decode() for name in sorted(scripts)}
    return {"imports": {f"#{name}": f"data:text/javascript;base64,{source}" for name, source in sources.items()}}


def _serialise_study(
    record: Record, flags: Mapping[str, str], is_edited: bool, change: PairView | None
) -> dict[str, Any]:
    names = (LABELS, OVERLAY, LESION_TABLE, REPORT) if record.has_results else ()
    paths = {name: f"{record.row['folder']}/{record.prefix}{name}" for name in names}
    paths |= {path.rpartition("/")[2]: path for path in (change.paths if change else ())}
    return {key: record.row.get(key) for key in (*_ROW_COLUMNS, *(measure.key for measure in MEASURES))} | {
        "edited": is_edited,
        "flags": flags,
        "warnings": record.warnings,
        "labels_sha256": record.labels_sha256,
        "earlier_labels": record.earlier_labels,
        "source_id": hashlib.sha256(os.fsencode(record.source)).hexdigest()[:16],
        "links": {name: f"./{quote(path, errors='surrogateescape')}" for name, path in paths.items()},
        "folder": record.directory,
        "view": record.view and record.view["file"],
        "sheets": record.slices and record.slices["files"],
        "change": change and asdict(change),
    }


def _get_regional_measures(record: Record) -> dict[str, float]:
    """Return the study's numeric fields of structures.tsv and parcels.tsv, keyed by axis title."""
    fields = {f"{name}_ml": value for name, value in record.structures.items()} | record.parcels
    return {
        ", ".join(name.rsplit("_", 1)).replace("_", " ").replace(", ml", ", mL"): round(value, 3)
        for name, value in fields.items()
        if isinstance(value, int | float)
    }


def _to_columns(rows: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in names}


def _format_status_counts(studies: Sequence[PageStudy]) -> str:
    counts = Counter(study.record.row["status"] for study in studies)
    counts["flagged"] = sum(bool(study.flags) for study in studies)
    total = f"{len(studies)} {'study' if len(studies) == 1 else 'studies'}"
    return " · ".join([total, *(f"{counts[status]} {status}" for status in _COUNTED_STATUSES if counts[status])])
