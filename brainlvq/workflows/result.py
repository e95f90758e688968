"""A study's result as the API returns it, whether it was computed or loaded."""

import os
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

from nibabel.nifti1 import Nifti1Image

from brainlvq.errors import InputError
from brainlvq.io.images.sources import check_path
from brainlvq.io.writers import study_files as names
from brainlvq.io.writers.report import Row
from brainlvq.names import LABEL_NAMES
from brainlvq.workflows.existing import ResultFiles, SaveResult
from brainlvq.workflows.saving import save_analysis
from brainlvq.workflows.stored import StoredStudy

if TYPE_CHECKING:
    from PIL import Image

    from brainlvq.workflows.analysis import StudyAnalysis

_PROBABILITIES = {LABEL_NAMES[label]: name for label, name in names.PROBABILITIES.items()}


class SegmentationResult:
    """The result of `segment_volume` or `load_result` for one study.

    Images are nibabel images on the grid of the reference scan, and tables are lists of dictionaries with None for
    n/a. Both are computed or read on first use. A computed result has them whatever its settings; in a loaded one,
    those that were not saved are None.

    Attributes
    ----------
    volumes_ml, fraction_volumes_ml : dict of str to float or None
        The volumes of "CSF", "GM", "WM" and "lesion" in mL, from the labels and from the partial-volume fractions.
        "lesion" is None if lesions were not looked for.
    lesion_summary : dict of str to float or None
        Counts and mL of lesions by location, of masses, and of a tumour's parts.
    icv_ml : float or None
        The intracranial volume in mL. ``report["icv_estimated"]`` is true if the scans show no skull.
    coverage : float or None
        The fraction of the brain within the scans and the mask, or None without the atlas.
    warnings : list of str
    passed_over : list of dict
        The "name" and "reason" of each scan that was not used.
    report : dict
        The content of report.json.
    settings : Settings
    prefix : str
        What `save` puts before each file name: the BIDS entities of the input, or nothing.

    Examples
    --------
    >>> result = segment_volume("sample_data/ms")  # doctest: +SKIP
    >>> result.labels.shape, result.lesions[0]["location"]  # doctest: +SKIP
    ((104, 124, 108), 'periventricular')
    """

    def __init__(self, source: StudyAnalysis | StoredStudy) -> None:
        self._source, report = source, source.report
        self.report, self.settings, self.prefix, self.warnings = report, source.settings, source.prefix, source.warnings
        self.volumes_ml, self.fraction_volumes_ml = report["volumes_ml"], report["fraction_volumes_ml"]
        self.lesion_summary, self.passed_over = report["lesion_summary"], report["passed_over"]
        self.icv_ml, self.coverage = report["icv_ml"], report["coverage"]

    def __repr__(self) -> str:
        return f"{type(self).__name__}(volumes_ml={self.volumes_ml}, warnings={self.warnings})"

    @cached_property
    def labels(self) -> Nifti1Image:
        """uint8: 0 background, 1 CSF, 2 GM, 3 WM, 4 lesion."""
        return cast(Nifti1Image, self._source.get_image(names.LABELS))

    @cached_property
    def mask(self) -> Nifti1Image | None:
        """uint8: 1 in the brain."""
        return self._source.get_image(names.MASK)

    @cached_property
    def clusters(self) -> Nifti1Image | None:
        """uint8: the engine's own clusters, numbered from 1."""
        return self._source.get_image(names.CLUSTERS)

    @cached_property
    def structures(self) -> Nifti1Image | None:
        """uint16: structures, with FreeSurfer's numbers. All 0 without the atlas."""
        return self._source.get_image(names.STRUCTURE_LABELS)

    @cached_property
    def structure_table(self) -> list[Row] | None:
        """The rows of desc-structures_dseg.tsv."""
        return self._source.get_rows(names.STRUCTURE_TABLE)

    @cached_property
    def lesion_numbers(self) -> Nifti1Image | None:
        """uint16: the number in `lesions` of each voxel's lesion."""
        return self._source.get_image(names.LESION_NUMBERS)

    @cached_property
    def lesions(self) -> list[Row] | None:
        """The rows of lesions.tsv, or None if lesions were not looked for."""
        return self._source.get_rows(names.LESION_TABLE)

    @cached_property
    def tumour(self) -> Nifti1Image | None:
        """uint8: 1 non-enhancing or necrotic core, 2 oedema, 3 enhancing. None without a T1c."""
        return self._source.get_image(names.TUMOUR_LABELS)

    @cached_property
    def tumour_table(self) -> list[Row] | None:
        """The rows of desc-tumour_dseg.tsv, or None if `tumour` is."""
        return self._source.get_rows(names.TUMOUR_TABLE)

    @cached_property
    def parcels(self) -> Nifti1Image | None:
        """uint16: the 62 DKT cortical parcels, with FreeSurfer's numbers."""
        return self._source.get_image(names.PARCEL_LABELS)

    @cached_property
    def parcel_table(self) -> list[Row] | None:
        """The rows of desc-parcels_dseg.tsv, with `volume_ml` and `thickness_mm`."""
        return self._source.get_rows(names.PARCEL_TABLE)

    @cached_property
    def thickness(self) -> Nifti1Image | None:
        """float32: cortical thickness in mm, and 0 outside the cortex or where it is not measured."""
        return self._source.get_image(names.THICKNESS)

    @cached_property
    def filled(self) -> Nifti1Image | None:
        """float32: the T1 as it was read, with white matter in place of label 4."""
        return self._source.get_image(names.FILLED)

    @cached_property
    def probabilities(self) -> dict[str, Nifti1Image]:
        """float32 partial-volume fractions, keyed as `volumes_ml`, that sum to 1 in the mask."""
        return _get_images(self._source, _PROBABILITIES)

    @cached_property
    def corrected(self) -> dict[str, Nifti1Image]:
        """float32: each scan by contrast, aligned, bias-corrected and masked, with 0 where it has no data."""
        return _get_images(self._source, names.CORRECTED)

    @cached_property
    def template(self) -> TemplateImages | None:
        """The results in MNI space. Raises InputError for a computed result without the atlas."""
        return TemplateImages(self._source) if self._source.get_image(names.TO_TEMPLATE) else None

    @cached_property
    def dicom(self) -> dict[str, bytes]:
        """The DICOM objects by file name. They identify the patient. Raises InputError unless the input is DICOM."""
        return self._source.get_dicom_objects()

    @property
    def transform(self) -> Any:
        """Has `to_template` and `from_template`, which map (3, n) points in RAS mm. None without the atlas."""
        return self._source.transform

    @property
    def estimator(self) -> Any:
        """The fitted engine, from `brainlvq.algorithms`. None in a loaded result."""
        return self._source.estimator

    def probability(self, tissue: str) -> Nifti1Image:
        """Return ``probabilities[tissue]`` without computing the others."""
        return self._get_one_image("tissue", tissue, _PROBABILITIES)

    def corrected_image(self, contrast: str) -> Nifti1Image:
        """Return ``corrected[contrast]`` without computing the others."""
        return self._get_one_image("contrast", contrast, names.CORRECTED)

    def overlay(self) -> Image.Image:
        """Return overlay.png as a Pillow image."""
        return self._source.get_overlay()

    def save(self, out: str | os.PathLike[str], *, prefix: str | None = None, overwrite: bool = False) -> SaveResult:
        """Write the files that `segment-volume` writes.

        Finished results of the same inputs and settings are kept, and their hand edits are applied to their other
        files. Unfinished results are replaced.

        Parameters
        ----------
        out : str or path-like
            The output directory, which is created if necessary.
        prefix : str, optional
            The start of each file name. By default `self.prefix`.
        overwrite : bool
            Replace any existing results. Edited files are kept as keptN-NAME.

        Returns
        -------
        SaveResult
            Has `status` ("done", "kept" or "edited"), `warnings` and `backups`.

        Raises
        ------
        ExistingResultsError
            If `out` holds other results or another program's files, and `overwrite` is false.
        OutputError
            If the files cannot be written. Existing results are then unchanged.
        """
        files = ResultFiles(check_path(out, "out"), self.prefix if prefix is None else prefix)
        if isinstance(self._source, StoredStudy):
            return self._source.copy_to(files, overwrite=overwrite)
        return save_analysis(self._source, files, overwrite=overwrite)

    def _get_one_image(self, parameter: str, key: str, output_names: dict[str, str]) -> Nifti1Image:
        if key in output_names and (image := self._source.get_image(output_names[key])):
            return image
        available = ", ".join(_get_images(self._source, output_names)) or "the saved images, of which there are none"
        raise InputError(f"{parameter} must be one of {available}, not {key!r}")


class TemplateImages:
    """One study's results on the 1 mm grid of MNI152NLin2009cSym, with shape (193, 229, 193)."""

    def __init__(self, source: StudyAnalysis | StoredStudy) -> None:
        self._source = source

    @cached_property
    def labels(self) -> Nifti1Image | None:
        """uint8: the tissue labels, by nearest neighbour."""
        return self._source.get_image(names.TEMPLATE_LABELS)

    @cached_property
    def modulated(self) -> dict[str, Nifti1Image]:
        """float32: the "GM" and "WM" fractions, scaled so that each sums to its native volume in mm³."""
        return _get_images(self._source, names.MODULATED)

    @cached_property
    def thickness(self) -> Nifti1Image | None:
        """float32: cortical thickness in mm, by nearest neighbour."""
        return self._source.get_image(names.TEMPLATE_THICKNESS)

    @cached_property
    def from_orig(self) -> Nifti1Image | None:
        """The ITK displacement field that resamples the study's images into the template."""
        return self._source.get_image(names.TO_TEMPLATE)

    @cached_property
    def to_orig(self) -> Nifti1Image | None:
        """The ITK displacement field that resamples the template's images into the study."""
        return self._source.get_image(names.FROM_TEMPLATE)


def _get_images(source: StudyAnalysis | StoredStudy, output_names: dict[str, str]) -> dict[str, Nifti1Image]:
    return {key: image for key, name in output_names.items() if (image := source.get_image(name))}
