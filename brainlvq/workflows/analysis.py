"""A segmentation with its measures, and the image, table or picture of each output name. Internal to the package."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from nibabel.nifti1 import Nifti1Image
from PIL import Image

from brainlvq.errors import InputError
from brainlvq.io.dicom.export import DICOM_NAMES, check_dicom_reference, encode_dicom_objects
from brainlvq.io.discovery.study import Study
from brainlvq.io.images.features import unstack_values
from brainlvq.io.images.nifti import encode_image, encode_on_grid, make_image_on_grid
from brainlvq.io.images.volume import Volume
from brainlvq.io.plotting.legends import TISSUE_LEGEND, TUMOUR_LEGEND, Legend, format_hex_colour, make_numbered_legend
from brainlvq.io.plotting.overlay import LESION_NOTICE, PARTS_NOTICE, draw_overlay
from brainlvq.io.plotting.png import encode_picture
from brainlvq.io.writers import study_files as names
from brainlvq.io.writers.report import Report, Row, create_report
from brainlvq.io.writers.tables import format_table
from brainlvq.names import CONTRASTS, CSF, GM, LABEL_NAMES, LESION, PART_COLUMNS, T1, T1C, WM
from brainlvq.segment.lesions.filling import fill_lesions
from brainlvq.segment.metrics.measures import compute_measures
from brainlvq.segment.metrics.volumes import compute_icv_percent
from brainlvq.segment.relabelling import replace_labels
from brainlvq.segment.segmentation import Segmentation
from brainlvq.segment.spatial.grids import Grid
from brainlvq.segment.template_space import TemplateSpace
from brainlvq.settings import Settings
from brainlvq.threads import map_in_threads, run_in_background
from brainlvq.version import __version__
from brainlvq.workflows.label_files import hash_labels

if TYPE_CHECKING:
    from brainlvq.segment.cortex.measurement import CorticalMeasures

_BIDS_LABELS = {
    CSF: ("Cerebrospinal Fluid", 3),
    GM: ("Gray Matter", 1),
    WM: ("White Matter", 2),
    LESION: ("Lesion", 7),
}


class StudyAnalysis:
    """Everything that is computed for one study. `structures` and `tumour` are hand edits, as in `compute_measures`."""

    def __init__(
        self,
        segmentation: Segmentation,
        volumes: Mapping[str, Volume],
        settings: Settings,
        study: Study,
        structures: np.ndarray | None = None,
        tumour: np.ndarray | None = None,
    ) -> None:
        self.segmentation, self.settings, self.study, self.prefix = segmentation, settings, study, study.prefix
        self.reference, self.transform = next(iter(volumes.values())), segmentation.transform
        self.measures = measures = compute_measures(segmentation, self.reference.sides_known, structures, tumour)
        self.volumes_ml, self.lesions = measures.volumes_ml, measures.lesion_rows
        self.lesion_summary = measures.lesion_summary
        file_warnings = [warning for volume in volumes.values() for warning in volume.warnings]
        self.warnings = list(dict.fromkeys([*study.notes, *file_warnings, *segmentation.warnings]))
        self.is_edited = False
        self._volumes = volumes
        # The pipeline calls a post-contrast T1 "T1" where there is no other.
        self._channels = {
            T1C if name == T1 and T1 not in volumes else name: name for name in segmentation.brain.contrasts
        }
        self.report = self._create_report()

    @property
    def estimator(self) -> Any:
        return self.segmentation.clusters.trained.estimator

    @property
    def contrasts(self) -> list[str]:
        """The roles of the scans that the tissues were labelled from."""
        return list(self._channels)

    @property
    def images(self) -> dict[str, np.ndarray]:
        """Each corrected scan in the brain's box, at any scale, with NaN where it has no data."""
        segmentation = self.segmentation
        images = {role: segmentation.brain.get_measured_image(channel) for role, channel in self._channels.items()}
        images |= {} if segmentation.post_contrast is None else {T1C: segmentation.post_contrast}
        return {role: images[role] for role in CONTRASTS if role in images}

    @cached_property
    def template(self) -> TemplateSpace:
        if self.transform is None:
            raise InputError(f"{self.reference.name}: template needs atlas registration, which this study lacks")
        return TemplateSpace(self.segmentation, self.transform, Grid(self.reference.data.shape, self.reference.affine))

    @cached_property
    def cortex(self) -> CorticalMeasures:
        from brainlvq.segment.cortex.measurement import measure_cortex

        return measure_cortex(self.segmentation, self.measures)

    def with_labels(
        self,
        labels: np.ndarray,
        structures: np.ndarray | None = None,
        tumour: np.ndarray | None = None,
        stored_report: Report | None = None,
    ) -> StudyAnalysis:
        """Return the analysis of edited images, shaped as `reference.data`, with the ICV of `stored_report`."""
        segmentation = replace_labels(self.segmentation, labels, self.reference)
        if stored_report:
            segmentation = replace(segmentation, icv_ml=stored_report["icv_ml"])
        edits = [
            None if image is None else np.ascontiguousarray(image[segmentation.brain.box])
            for image in (structures, tumour)
        ]
        return StudyAnalysis(segmentation, self._volumes, self.settings, self.study, *edits)

    def pad_to_reference(self, values: np.ndarray) -> np.ndarray:
        """Return an array of the brain's box with the shape of `reference.data`."""
        padded = np.zeros(self.reference.data.shape, values.dtype)
        padded[self.segmentation.brain.box] = values
        return padded

    def make_image(self, values: np.ndarray) -> Nifti1Image:
        """Return an array of the brain's box as an image on the reference file's grid."""
        return self._place_on_grid(make_image_on_grid, values)

    def _place_on_grid[Result](self, convert: Callable[..., Result], values: np.ndarray) -> Result:
        stored = values.view(np.uint8) if values.dtype == bool else values
        box, reference = self.segmentation.brain.box, self.reference
        return convert(stored, box, reference.header, reference.orientation, is_labels=values.dtype.kind in "iu")

    def get_image(self, name: str) -> Nifti1Image | None:
        """Compute the image with an output `name`, whatever the settings, or return None if the study has none."""
        image = self._list_images()[name]()
        return self.make_image(image) if isinstance(image, np.ndarray) else image

    def get_rows(self, name: str) -> list[Row] | None:
        """Compute the rows of the table with an output `name`, or return None if the study has none."""
        tables: dict[str, Callable[[], list[Row] | None]] = {
            names.LABEL_TABLE: _list_label_rows,
            names.CLUSTER_TABLE: self._list_cluster_rows,
            names.VOLUME_TABLE: self._list_volume_rows,
            names.STRUCTURE_TABLE: lambda: self.measures.structure_rows,
            names.LESION_TABLE: lambda: self.lesions,
            names.LESION_NUMBER_TABLE: lambda: _list_legend_rows(
                make_numbered_legend("lesion", len(self.lesions or ()))
            ),
            names.PARCEL_TABLE: lambda: self.cortex.rows,
            names.TUMOUR_TABLE: self._list_tumour_rows,
        }
        return tables[name]()

    def get_overlay(self) -> Image.Image:
        """Draw overlay.png. The reference scan is not masked, so that a wrong brain mask shows."""
        segmentation = self.segmentation
        scan = self.reference.data[segmentation.brain.box]
        return draw_overlay(
            {**self.images, self.report["reference"]: scan},
            segmentation.labels,
            segmentation.brain.grid.affine,
            self.volumes_ml,
            structures=self.measures.structures if segmentation.prior else None,
            tumour=self.measures.tumour,
            visible=scan != self.reference.data[0, 0, 0],  # any background value
            sides_known=self.reference.sides_known,
            remark=self._format_remark(),
        )

    def get_dicom_objects(self) -> dict[str, bytes]:
        role = self.report["reference"]
        return encode_dicom_objects(
            check_dicom_reference(self.study.inputs[role], role),
            tissues=self.make_image(self.segmentation.labels),
            structures=self.get_image(names.STRUCTURE_LABELS),
            lesions=self.get_image(names.LESION_NUMBERS),
            tumour=self.get_image(names.TUMOUR_LABELS),
            lesion_rows=self.lesions,
            icv_ml=self.report["icv_ml"],
            is_edited=self.is_edited,
        )

    def encode_files(self, requested: Collection[str]) -> dict[str, bytes]:
        """Return the content of those `requested` names that the study has, except the report."""
        absent = {names.REPORT}
        absent |= {names.LESION_NUMBERS, names.LESION_NUMBER_TABLE} if self.lesions is None else set()
        absent |= {names.TUMOUR_LABELS, names.TUMOUR_TABLE} if self.measures.tumour is None else set()
        cortex_names = [name for name in names.CORTEX_NAMES if name in requested]
        wait_for_cortex = run_in_background(lambda: self.cortex) if cortex_names else None
        if names.TEMPLATE_LABELS in requested:
            _ = self.template.tissues  # computed once, on all threads
        # The slowest come first, so that the threads finish together.
        order = [names.MAP_PICTURE, names.VALIDITY_PICTURE, names.OVERLAY, *self._list_images(), *names.COLUMNS]
        pending = [name for name in order if name in requested and name not in {*absent, *cortex_names}]
        contents = dict(zip(pending, map_in_threads(self._encode_file, pending), strict=True))
        if wait_for_cortex:
            wait_for_cortex()
            contents |= zip(cortex_names, map_in_threads(self._encode_file, cortex_names), strict=True)
        return contents | (self.get_dicom_objects() if DICOM_NAMES[0] in requested else {})

    def hash_label_images(self, requested: Collection[str]) -> dict[str, str]:
        """Return the report's `voxel_hashes` for the editable images among `requested`."""
        editable_names = [name for name in names.EDITABLE_NAMES if name in requested]
        offset, images = tuple(span.start for span in self.segmentation.brain.box), self._list_images()
        return dict(
            zip(
                editable_names,
                map_in_threads(lambda name: hash_labels(images[name](), offset), editable_names),
                strict=True,
            )
        )

    def _list_images(self) -> dict[str, Callable[[], Any]]:
        """Return for each image a function that computes it, or its array in the brain's box. Slow ones are first."""
        segmentation, measures = self.segmentation, self.measures
        return {
            **{name: partial(self._get_modulated, tissue) for tissue, name in names.MODULATED.items()},
            names.TEMPLATE_LABELS: lambda: self.template.tissues["labels"],
            names.TEMPLATE_THICKNESS: lambda: self.template.resample_volumes(self.cortex.thickness)[0],
            names.TO_TEMPLATE: lambda: self.template.from_orig,
            names.FROM_TEMPLATE: lambda: self.template.to_orig,
            names.FILLED: self._fill_lesions,
            **{name: partial(self._compute_corrected, role) for role, name in names.CORRECTED.items()},
            **{name: partial(self._compute_fraction, label) for label, name in names.PROBABILITIES.items()},
            names.THICKNESS: lambda: self.cortex.thickness,
            names.PARCEL_LABELS: lambda: self.cortex.parcels,
            names.CLUSTERS: lambda: segmentation.clusters.image,
            names.LABELS: lambda: segmentation.labels,
            names.MASK: lambda: segmentation.brain.mask,
            names.STRUCTURE_LABELS: lambda: measures.structures,
            names.LESION_NUMBERS: lambda: measures.lesion_numbers,
            names.TUMOUR_LABELS: lambda: measures.tumour,
        }

    def _encode_file(self, name: str) -> bytes:
        clusters = self.segmentation.clusters
        if name in names.COLUMNS:
            columns = [*names.COLUMNS[name], *(self.contrasts if name == names.CLUSTER_TABLE else ())]
            return format_table(columns, self.get_rows(name) or []).encode()
        if name == names.OVERLAY:
            return encode_picture(self.get_overlay())
        if name == names.PARCEL_PICTURE:
            return encode_picture(self._draw_cortex())
        if name == names.MAP_PICTURE:
            from brainlvq.io.map_pictures import draw_map

            return draw_map(self.estimator, clusters.numbers)
        if name == names.VALIDITY_PICTURE:
            from brainlvq.io.validity_curves import draw_validity_curves

            return draw_validity_curves(cast(Any, clusters.trained.sweep))
        image = self._list_images()[name]()
        return self._place_on_grid(encode_on_grid, image) if isinstance(image, np.ndarray) else encode_image(image)

    def _draw_cortex(self) -> Image.Image:
        from brainlvq.io.plotting.cortex import draw_cortex

        cortex, affine = self.cortex, self.segmentation.brain.grid.affine
        return draw_cortex(cortex.parcels, cortex.thickness, affine, sides_known=self.reference.sides_known)

    def _get_modulated(self, tissue: str) -> Nifti1Image:
        return self.template.tissues[tissue]

    def _compute_fraction(self, label: int) -> np.ndarray:
        return unstack_values(self.segmentation.fractions[label - 1], self.segmentation.brain.mask)

    def _compute_corrected(self, role: str) -> np.ndarray | None:
        brain, post_contrast = self.segmentation.brain, self.segmentation.post_contrast
        if role not in self._channels:
            return np.nan_to_num(post_contrast) if role == T1C and post_contrast is not None else None
        unit = np.float32(brain.units[brain.contrasts.index(self._channels[role])])
        return np.nan_to_num(brain.get_measured_image(self._channels[role]) * unit)

    def _fill_lesions(self) -> Nifti1Image:
        brain, reference = self.segmentation.brain, self.reference
        if brain.contrasts[0] != T1:
            raise InputError(f"{reference.name}: is not a T1, so there is none to fill")
        values = reference.data.astype(np.float32)
        values[brain.box] = fill_lesions(values[brain.box], self.segmentation.labels, brain.grid, self.settings.seed)
        return make_image_on_grid(values, (slice(None),) * 3, reference.header, reference.orientation, is_labels=False)

    def _list_cluster_rows(self) -> list[Row]:
        clusters, voxel_ml = self.segmentation.clusters, self.segmentation.brain.grid.voxel_ml
        return [
            {
                "index": index,
                "name": f"cluster {index}",
                "tissue": LABEL_NAMES.get(int(tissue)),
                "volume_ml": size * voxel_ml,
                **dict(zip(self.contrasts, prototype, strict=True)),
            }
            for index, (prototype, tissue, size) in enumerate(
                zip(clusters.prototypes, clusters.tissues, clusters.sizes, strict=True), 1
            )
        ]

    def _list_volume_rows(self) -> list[Row]:
        return [
            {
                "index": label,
                "name": name,
                "volume_ml": self.volumes_ml[name],
                "fraction_volume_ml": self.report["fraction_volumes_ml"][name],
                "count": self.report["lesion_count"] if label == LESION else None,
                "icv_percent": compute_icv_percent(self.volumes_ml[name], self.report["icv_ml"]),
            }
            for label, name in LABEL_NAMES.items()
        ]

    def _list_tumour_rows(self) -> list[Row] | None:
        rows = [
            row | {"volume_ml": self.lesion_summary[PART_COLUMNS[row["index"]]], "description": PARTS_NOTICE}
            for row in _list_legend_rows(TUMOUR_LEGEND)
        ]
        return None if self.measures.tumour is None else rows

    def _format_remark(self) -> str:
        icv_ml, coverage = self.report["icv_ml"], self.report["coverage"]
        if self.report["partial"]:
            return "Partial brain" + ("." if coverage is None else f": {coverage:.0%} of it is seen.")
        if icv_ml is None:
            return ""
        return f"Intracranial volume {icv_ml:.0f} mL{' (estimated)' if self.report['icv_estimated'] else ''}."

    def _create_report(self) -> Report:
        segmentation, measures = self.segmentation, self.measures
        entries = {
            "version": __version__,
            "settings": self.settings.to_dict(),
            "seed": self.settings.seed,
            "inputs": {role: _describe_input(volume) for role, volume in self._volumes.items()},
            "passed_over": [entry.to_dict() for entry in self.study.passed_over],
            "reference": next(iter(self._volumes)),
            "volumes_ml": measures.volumes_ml,
            "fraction_volumes_ml": measures.fraction_volumes_ml,
            "lesion_count": None if self.lesions is None else len(self.lesions),
            "lesion_summary": measures.lesion_summary,
            "structure_volumes_ml": {row["name"]: row["volume_ml"] for row in measures.structure_rows},
            "structure_flags": {row["name"]: row["flag"] for row in measures.structure_rows if row["flag"]},
            "icv_ml": segmentation.icv_ml,
            "icv_estimated": False,
            "coverage": segmentation.coverage.fraction if segmentation.coverage else None,
            "partial": segmentation.is_partial,
            "notice": LESION_NOTICE if measures.tumour is None else f"{LESION_NOTICE} {PARTS_NOTICE}",
            "warnings": self.warnings,
            "quality": segmentation.quality,
        }
        return cast(Report, create_report(entries | segmentation.details))


def _describe_input(volume: Volume) -> dict[str, Any]:
    stored_axes = volume.orientation[:, 0].astype(int)
    return {
        "name": volume.name,
        "sha256": volume.sha256,
        "shape": np.array(volume.data.shape)[stored_axes],
        "voxel_mm": volume.spacing[stored_axes].round(5),
        "nonfinite_voxels": volume.nonfinite_voxels,
    }


def _list_legend_rows(legend: Legend) -> list[Row]:
    return [
        {"index": label, "name": entry.name, "color": format_hex_colour(entry.colour)}
        for label, entry in legend.items()
    ]


def _list_label_rows() -> list[Row]:
    return [
        row | {"name": name, "abbreviation": names.ABBREVIATIONS[row["index"]], "mapping": mapping}
        for row, (name, mapping) in zip(_list_legend_rows(TISSUE_LEGEND), _BIDS_LABELS.values(), strict=True)
    ]
