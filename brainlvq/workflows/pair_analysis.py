"""Segment and compare two studies, and derive the comparison's images, tables and report."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from nibabel.nifti1 import Nifti1Image
from PIL import Image
from threadpoolctl import threadpool_limits

from brainlvq.errors import FitError, InputError
from brainlvq.io.discovery.study import Study
from brainlvq.io.images.nifti import encode_image
from brainlvq.io.loading import load_volumes
from brainlvq.io.plotting.png import encode_picture
from brainlvq.io.writers import change_files as names
from brainlvq.io.writers.change_files import VISITS
from brainlvq.io.writers.report import Row, create_report
from brainlvq.io.writers.tables import format_table
from brainlvq.logs import Progress
from brainlvq.names import FLAIR, KIND_NAMES, LESION, LESION_MASK, T1
from brainlvq.segment.longitudinal.pipeline import Comparison, compare_visits
from brainlvq.segment.longitudinal.visit import Visit, prepare_scan, sample_nearest
from brainlvq.segment.metrics.lesion_geometry import classify_locations
from brainlvq.segment.preprocessing.artefacts import correct_artefacts
from brainlvq.segment.registration.downsampled_scan import downsample_scan
from brainlvq.segment.spatial.grids import Grid
from brainlvq.segment.spatial.morphology import dilate_mm, select_seeded_components
from brainlvq.settings import Settings
from brainlvq.threads import map_in_threads
from brainlvq.version import __version__
from brainlvq.workflows.analysis import StudyAnalysis
from brainlvq.workflows.label_files import read_labels, select_tissue_labels
from brainlvq.workflows.pair_inputs import LabelEdit, StudyPair, VisitInputs, get_recorded_hashes
from brainlvq.workflows.pair_picture import render_comparison
from brainlvq.workflows.result import SegmentationResult
from brainlvq.workflows.study import segment_study

NOTICE = "A change is one of signal. It is not a diagnosis."
_MIN_FULL_COVERAGE = 0.95
_MAX_CONTRAST_GAIN = 0.05
_EDIT_MARGIN_MM = 5.0  # around an edited lesion, within which the edited labels decide


def analyze_pair(pair: StudyPair, settings: Settings, progress: Progress) -> PairAnalysis:
    """Segment both studies of `pair`, and compare them."""
    with threadpool_limits(1):  # the stages run their own threads, and those of BLAS would change the rounding
        earlier, later = map_in_threads(lambda i: _load_visit(pair.visits[i], pair.studies[i], settings), (0, 1))
        comparison = compare_visits((earlier[0], later[0]), settings, progress)
        return PairAnalysis(comparison, (earlier[1], later[1]), pair, settings)


class PairAnalysis:
    """The outputs of a comparison, by file name. Images are on the later visit's reference grid."""

    def __init__(
        self, comparison: Comparison, analyses: tuple[StudyAnalysis, StudyAnalysis], pair: StudyPair, settings: Settings
    ) -> None:
        self._comparison, self._analyses, self.settings = comparison, analyses, settings
        self._grid, lesions = comparison.visits[1].brain.grid, comparison.lesions
        self._kinds = lesions.kinds if lesions else np.zeros(self._grid.shape, np.uint8)
        self._visit_lesions = [lesions.select_visit(visit) for visit in (0, 1)] if lesions else []
        self._tables = self._build_tables()
        self.visit_results = SegmentationResult(analyses[0]), SegmentationResult(analyses[1])
        self.report = self._build_report(pair)
        self.warnings: list[str] = self.report["warnings"]

    def get_image(self, name: str) -> Nifti1Image | None:
        if name in names.LESION_IMAGES:
            if not self._visit_lesions:
                return None
            values = self._number_voxels(self._visit_lesions[names.LESION_IMAGES.index(name)])
        else:
            values = self._kinds if name == names.LABELS else self._resample_earlier_scan()
        return self._analyses[1].make_image(values)

    def get_rows(self, name: str) -> list[Row] | None:
        return self._tables.get(name)

    def get_picture(self) -> Image.Image:
        return render_comparison(self._comparison, self.report, self._analyses[1].reference.sides_known)

    def encode_files(self) -> dict[str, bytes]:
        """Return the content of every output but the report."""

        def encode_file(name: str) -> bytes | None:
            if name == names.PICTURE:
                return encode_picture(self.get_picture())
            return encode_image(image) if (image := self.get_image(name)) else None

        file_names = (names.PICTURE, *names.IMAGE_NAMES)
        tables: dict[str, list[Row]] = {names.TABLE: [], **self._tables}
        contents = {name: format_table(names.COLUMNS[name], rows).encode() for name, rows in tables.items()}
        encoded = zip(file_names, map_in_threads(encode_file, file_names), strict=True)
        return contents | {name: content for name, content in encoded if content}

    def _resample_earlier_scan(self) -> np.ndarray:
        registration = self._comparison.registrations[self._comparison.display_contrast]
        earlier, later = registration.scans
        to_earlier = registration.halfway.compose_to_earlier(self._grid)
        values = to_earlier.resample_maps(earlier.values[None], self._grid, earlier.grid)[0]
        values = (values * later.scale + later.offset) * earlier.has_data(
            self._grid.compute_coordinates(to_earlier.matrix)
        )
        return (values.view(np.uint32) & 0xFFFF0000).view(np.float32)  # 8 significant bits show it, and compress

    def _number_voxels(self, regions: list[np.ndarray]) -> np.ndarray:
        numbers = np.zeros(self._grid.shape, np.uint16)
        for number, voxels in enumerate(regions, 1):
            numbers.flat[voxels] = number
        return numbers

    def _measure_ml(self, voxel_count: int) -> float:
        return round(voxel_count * self._grid.voxel_ml, 6)

    def _describe_positions(self, regions: list[np.ndarray]) -> Iterator[Row]:
        locations = classify_locations(regions, self._comparison.visits[1].structures, self._grid)
        for voxels, location in zip(regions, locations, strict=True):
            x, y, z = self._grid.get_coordinates(voxels).mean(axis=1).round(1).tolist()
            yield {"x_mm": x, "y_mm": y, "z_mm": z, "location": location}

    def _build_tables(self) -> dict[str, list[Row]]:
        if not (paired := self._comparison.lesions):
            return {}
        lesion_numbers = self._number_voxels(paired.lesions)
        positions = self._describe_positions([change.voxels for change in paired.changes])
        change_rows = [
            {"change": number, "kind": KIND_NAMES[change.kind], "volume_ml": self._measure_ml(len(change.voxels))}
            | position
            | {"lesion": int(lesion_numbers.take(change.voxels).min())}
            for number, (change, position) in enumerate(zip(paired.changes, positions, strict=True), 1)
        ]
        lesions = zip(*self._visit_lesions, self._describe_positions(paired.lesions), strict=True)
        lesion_rows = [
            {"lesion": number, "earlier_ml": self._measure_ml(len(earlier)), "later_ml": self._measure_ml(len(later))}
            | position
            for number, (earlier, later, position) in enumerate(lesions, 1)
        ]
        return {names.TABLE: change_rows, names.LESION_TABLE: lesion_rows}

    def _summarise_lesions(self) -> dict[str, float | None]:
        if not (paired := self._comparison.lesions):
            return dict.fromkeys(key for key in (*names.LESION_LOADS, *names.MEASURES) if key not in names.PERCENTS)
        loads = (self._measure_ml(sum(map(len, regions))) for regions in self._visit_lesions)
        summary: dict[str, float | None] = dict(zip(names.LESION_LOADS, loads, strict=True))
        for kind, name in KIND_NAMES.items():
            sizes = [len(change.voxels) for change in paired.changes if change.kind == kind]
            summary |= {f"{name}_count": len(sizes), f"{name}_ml": self._measure_ml(sum(sizes))}
        return summary

    def _compute_flair_transforms(self) -> np.ndarray | None:
        if not (flair := self._comparison.registrations.get(FLAIR)):
            return None
        earlier, later = (_get_scan_pose(analysis, FLAIR) for analysis in self._analyses)
        to_earlier = flair.halfway.earlier.matrix @ np.linalg.inv(flair.halfway.later.matrix)
        return np.round([earlier @ to_earlier, later], 5) + 0.0

    def _build_report(self, pair: StudyPair) -> dict[str, Any]:
        comparison, atrophy, engine = self._comparison, self._comparison.atrophy, self._comparison.engine
        inputs = {
            name: analysis.report["inputs"]
            | ({names.EDITED_LABELS: {"sha256": visit.edit.sha256}} if visit.edit else {})
            for name, analysis, visit in zip(VISITS, self._analyses, pair.visits, strict=True)
        }
        entries = {
            "generator": names.GENERATOR,
            "version": __version__,
            "settings": self.settings.to_dict(),
            "inputs": inputs,
            "passed_over": [entry for analysis in self._analyses for entry in analysis.report["passed_over"]],
            "contrasts": list(comparison.registrations),
            "reference": self._analyses[1].report["reference"],
            "aligned_contrast": comparison.display_contrast,
            "volume_change_contrast": atrophy.contrast,
            "brain_change_percent": _round_figure(atrophy.percent.get("brain")),
            "ventricle_change_percent": _round_figure(atrophy.percent.get("ventricles")),
            "structure_change_percent": {
                name: _round_figure(atrophy.percent.get(name)) for name in names.STRUCTURE_CLASSES
            },
            "volume_change_reason": None if atrophy.contrast else atrophy.reason,
            "scale_drift_percent": _round_figure(atrophy.distortion_percent),
        }
        entries |= names.compute_rates(entries, pair.interval_days) | self._summarise_lesions()
        entries |= {
            "shared_coverage": _round_figure(min(comparison.shared_coverage.values())),
            "fold_agreement": _round_figure(comparison.highpass_ncc),
            "flair_transforms": self._compute_flair_transforms(),
            "engine": {"name": type(engine.estimator).__name__, "clusters": engine.estimator.n_clusters}
            if engine
            else None,
            "notice": NOTICE,
            "warnings": [*pair.warnings, *self._list_warnings(*get_recorded_hashes(entries).values())],
        }
        return create_report(entries)

    def _list_warnings(self, earlier_hashes: dict[str, str], later_hashes: dict[str, str]) -> Iterator[str]:
        comparison, atrophy = self._comparison, self._comparison.atrophy
        for name, analysis in zip(VISITS, self._analyses, strict=True):
            yield from (f"{name} visit: {warning}" for warning in analysis.warnings)
        if identical := [role for role in comparison.registrations if earlier_hashes[role] == later_hashes[role]]:
            yield f"both visits have an identical {' and '.join(identical)}"
        for contrast, coverage in comparison.shared_coverage.items():
            if coverage < _MIN_FULL_COVERAGE:
                yield f"only {coverage:.0%} of the brain is on both visits' {contrast}; the rest is left out"
        if comparison.evidence is None:
            yield f"lesion change was not measured, as it needs a {FLAIR} at both visits"
        elif abs(gain := comparison.evidence.contrast_gain) > _MAX_CONTRAST_GAIN:
            yield (
                f"stable lesions have {abs(gain):.0%} more contrast on the {VISITS[gain > 0]} {FLAIR}, as under "
                "another protocol; faint changes of old lesions may be false"
            )
        if atrophy.reason and atrophy.contrast:
            yield f"volume change is from {atrophy.contrast}, whose protocol may differ too, as {atrophy.reason}"
        elif atrophy.reason:
            yield f"volume change is n/a, as {atrophy.reason}"
        if atrophy.contrast and "cortex" not in atrophy.percent:
            yield f"the change of structures is n/a, as it needs a comparable {T1} at both visits"
        if atrophy.contrast and atrophy.distortion_percent is None:
            yield "the skull is not visible at both visits, so any scanner distortion counts as volume change"


def _load_visit(inputs: VisitInputs, study: Study, settings: Settings) -> tuple[Visit, StudyAnalysis]:
    """Segment `study`. Its scans are read again, since the pipeline's aligned copies are interpolated."""
    try:
        analysis = segment_study(study, settings)
        is_annotated = np.ones(analysis.reference.data.shape, bool) if LESION_MASK in study.inputs else None
        if inputs.edit:
            # An edit is relative to the labels from all of the visit's contrasts, and on their grid.
            automatic = analysis if inputs.study.inputs == study.inputs else segment_study(inputs.study, settings)
            analysis, is_edited = _apply_edit(analysis, automatic, inputs.edit)
            is_annotated = is_edited if is_annotated is None else is_annotated
    except FitError as error:
        raise FitError(f"{inputs.name}: {error}") from error
    if analysis.transform is None:
        raise InputError(f"{inputs.name}: covers too little of the brain for the atlas, which a comparison needs")
    first, *others = analysis.contrasts
    reference = replace(analysis.reference, data=analysis.reference.get_values())
    volumes = {first: reference, **load_volumes({role: study.inputs[role] for role in others})}
    volumes = {role: correct_artefacts(volume, role)[0] for role, volume in volumes.items()}
    segmentation, brain = analysis.segmentation, analysis.segmentation.brain
    scans = {role: prepare_scan(volume, _get_scan_pose(analysis, role), brain) for role, volume in volumes.items()}
    is_annotated = None if is_annotated is None else np.ascontiguousarray(is_annotated[brain.box])
    structures, downsampled = analysis.measures.structures, downsample_scan(volumes[first])
    return Visit(inputs.name, segmentation, structures, scans, downsampled, is_annotated), analysis


def _apply_edit(analysis: StudyAnalysis, automatic: StudyAnalysis, edit: LabelEdit) -> tuple[StudyAnalysis, np.ndarray]:
    """Return `analysis` with the changes that `edit` made to `automatic`, and the mask in which it decides on lesions.

    That mask covers each lesion of which the edit changed a voxel, with a margin.
    """
    reference, contrast = automatic.reference, analysis.contrasts[0]
    grid = Grid(reference.data.shape, reference.affine)
    edited = select_tissue_labels(read_labels(edit.labels_path, edit.mask_path, reference))
    original = automatic.pad_to_reference(automatic.segmentation.labels)
    before, after = original == LESION, edited == LESION
    is_annotated = dilate_mm(select_seeded_components(before != after, before | after), grid, _EDIT_MARGIN_MM)
    is_replaced = is_annotated | (edited != original)
    if contrast != automatic.contrasts[0]:
        target = Grid(analysis.reference.data.shape, analysis.reference.affine)
        points = target.compute_coordinates(np.linalg.inv(_get_scan_pose(automatic, contrast)))
        edited, is_annotated, is_replaced = (
            sample_nearest(x, grid, points) for x in (edited, is_annotated, is_replaced)
        )
    labels = np.where(is_replaced, edited, analysis.pad_to_reference(analysis.segmentation.labels))
    return analysis.with_labels(labels), is_annotated


def _get_scan_pose(analysis: StudyAnalysis, contrast: str) -> np.ndarray:
    """Return the (4, 4) transform from the reference scan's world coordinates to those of `contrast`."""
    return np.array(analysis.report["motion"].get(contrast, {}).get("matrix", np.eye(4)))


def _round_figure(value: float | None) -> float | None:
    return None if value is None else round(float(value), 3) + 0.0  # adding 0.0 removes the sign of -0.0
