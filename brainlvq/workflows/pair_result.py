"""A comparison's result as the API returns it, whether it was computed or loaded, and its saved files."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from nibabel.nifti1 import Nifti1Image
from PIL import Image

from brainlvq.errors import InputError
from brainlvq.io.images.sources import check_path
from brainlvq.io.plotting.legends import CHANGE_LEGEND
from brainlvq.io.writers import change_files as names
from brainlvq.io.writers.atomic import write_atomically
from brainlvq.io.writers.publishing import make_output_directory
from brainlvq.io.writers.report import Row, encode_report
from brainlvq.io.writers.study_files import REPORT
from brainlvq.names import KIND_NAMES
from brainlvq.settings import Settings
from brainlvq.workflows.existing import ResultFiles, ResultLayout, SaveResult
from brainlvq.workflows.pair_inputs import InputHashes, get_recorded_hashes
from brainlvq.workflows.stored import StoredStudy

if TYPE_CHECKING:
    from brainlvq.workflows.pair_analysis import PairAnalysis
    from brainlvq.workflows.result import SegmentationResult

PAIR_LAYOUT = ResultLayout(
    names.ALL_NAMES,
    (names.LABELS,),
    names.read_change_report,
    names.has_change_signature,
    {"change": CHANGE_LEGEND},
    names.ChangeReport.__required_keys__,
)
_EDIT_WARNING = f"{names.LABELS} was edited by hand, and the figures describe the labels as first written"


class StoredPair(StoredStudy):
    """The counterpart of PairAnalysis for saved results."""

    def __init__(self, files: ResultFiles, report: Any) -> None:
        super().__init__(files, report)
        self.warnings += [_EDIT_WARNING] if files.list_changed(report, [names.LABELS]) else []

    def get_picture(self) -> Image.Image:
        self.is_listed(names.PICTURE)
        with Image.open(self.files.get_path(names.PICTURE)) as picture:
            return picture.copy()

    def encode_files(self) -> dict[str, bytes]:
        return {name: self.files.get_path(name).read_bytes() for name in names.ALL_NAMES if self.is_listed(name)}


class ChangeResult:
    """The result of `segment_change` or `load_result` for two visits.

    Images are nibabel images on the grid of the later visit's first shared contrast. Percentages are of the mean of
    the two volumes and negative for a loss; they are None if the protocols differ too much, for the reason in
    `warnings`. Lesion results are None unless both visits have a FLAIR. What 0.2.0 did not save is None or empty.

    Attributes
    ----------
    brain_change_percent, ventricle_change_percent : float or None
    structure_change_percent : dict of str to float or None
        The change of "cortex", "thalamus", "hippocampus", "caudate" and "putamen", both sides together.
    interval_days, brain_change_percent_per_year : float or None
        None if the interval is unknown. `report` has the other rates.
    earlier_lesion_ml, later_lesion_ml : float or None
        Each visit's lesion load in mL, as judged from both: earlier + new + enlarged - shrunk - gone = later.
    earlier, later : SegmentationResult or None
        Each visit segmented alone, from the shared contrasts. They are not saved, so a loaded result has None.
    warnings : list of str
    report : dict
        The content of report.json.
    settings : Settings

    Examples
    --------
    >>> result = segment_change("sample_data/ms", "sample_data/ms_followup")  # doctest: +SKIP
    >>> sorted(row["kind"] for row in result.changes)  # doctest: +SKIP
    ['enlarged', 'gone', 'new', 'new', 'shrunk']
    """

    def __init__(
        self,
        source: PairAnalysis | StoredPair,
        earlier: SegmentationResult | None = None,
        later: SegmentationResult | None = None,
    ) -> None:
        report = cast(names.ChangeReport, source.report)
        self._source, self.earlier, self.later = source, earlier, later
        self.report, self.settings, self.warnings = report, source.settings, source.warnings
        self.brain_change_percent = report["brain_change_percent"]
        self.ventricle_change_percent = report["ventricle_change_percent"]
        self.structure_change_percent = report["structure_change_percent"]
        self.interval_days = report["interval_days"]
        self.brain_change_percent_per_year = report["brain_change_percent_per_year"]
        self.earlier_lesion_ml, self.later_lesion_ml = report["earlier_lesion_ml"], report["later_lesion_ml"]

    def __repr__(self) -> str:
        counts = {kind: self.report.get(f"{kind}_count") for kind in KIND_NAMES.values()}
        return f"{type(self).__name__}(brain_change_percent={self.brain_change_percent}, lesions={counts})"

    @cached_property
    def labels(self) -> Nifti1Image:
        """uint8: 1 new, 2 enlarged, 3 shrunk, 4 gone."""
        return cast(Nifti1Image, self._source.get_image(names.LABELS))

    @cached_property
    def changes(self) -> list[Row] | None:
        """The rows of changes.tsv."""
        return None if self.report["new_count"] is None else self._source.get_rows(names.TABLE)

    @cached_property
    def lesions(self) -> list[Row] | None:
        """The rows of paired_lesions.tsv: each lesion's volume at both visits."""
        return self._source.get_rows(names.LESION_TABLE)

    @cached_property
    def earlier_lesions(self) -> Nifti1Image | None:
        """uint16: the earlier visit's lesions, numbered as in `lesions`."""
        return self._source.get_image(names.LESION_IMAGES[0])

    @cached_property
    def later_lesions(self) -> Nifti1Image | None:
        """uint16: the later visit's lesions, numbered as in `lesions`."""
        return self._source.get_image(names.LESION_IMAGES[1])

    @cached_property
    def earlier_aligned(self) -> Nifti1Image | None:
        """float32: the earlier scan of ``report["aligned_contrast"]``, registered, in the later scan's units."""
        return self._source.get_image(names.ALIGNED)

    def picture(self) -> Image.Image:
        """Return the picture of change.png."""
        return self._source.get_picture()

    def save(self, out: str | os.PathLike[str], *, overwrite: bool = False) -> SaveResult:
        """Write the files that `segment-change` writes.

        Parameters
        ----------
        out : str or path-like
            The output directory. Finished results of the same visits and settings are left as they are.
        overwrite : bool, default False
            Replace any other comparison in `out`. Edited files are kept as keptN-NAME.

        Returns
        -------
        SaveResult

        Raises
        ------
        ExistingResultsError
            If `out` holds other results or another program's files, and `overwrite` is false.
        """
        files, contents = ResultFiles(check_path(out, "out"), layout=PAIR_LAYOUT), self._source.encode_files()
        make_output_directory(files.directory)
        with files.lock():
            existing = not overwrite and find_existing_pair(
                files, self.settings, lambda: get_recorded_hashes(self.report), self.interval_days
            )
            return existing or files.publish(contents, self.report)


def load_pair_result(directory: Path) -> ChangeResult:
    """Open the comparison in `directory`."""
    files = ResultFiles(directory, layout=PAIR_LAYOUT)
    if not ((report := files.read_report()) and files.is_complete_report(report)):
        raise InputError(f"{files.get_path(REPORT)}: has lost entries, so its results cannot be opened")
    return ChangeResult(StoredPair(files, report))


def find_existing_pair(
    files: ResultFiles, settings: Settings, hash_inputs: Callable[[], InputHashes], interval_days: float | None
) -> SaveResult | None:
    """Return the finished results of this comparison, with rates for `interval_days`, or None. Lock `files` first."""
    existing = files.find_existing(
        settings, names.ALL_NAMES, lambda report: _describe_mismatch(get_recorded_hashes(report), hash_inputs())
    )
    if existing and interval_days not in (None, existing.report["interval_days"]):
        existing = replace(existing, report=existing.report | names.compute_rates(existing.report, interval_days))
        write_atomically(files.get_path(REPORT), encode_report(existing.report))
    return replace(existing, notes=(_EDIT_WARNING,)) if existing and existing.status == "edited" else existing


def _describe_mismatch(recorded: InputHashes, current: InputHashes) -> str | None:
    visits = [visit for visit in names.VISITS if recorded[visit] != current[visit]]
    if visits and list(recorded.values()) == list(current.values())[::-1]:
        return "with the visits in the other order"
    return f"from other inputs of the {' and the '.join(visits)} visit" if visits else None
