"""Reading a study's saved files, of any release, without its scans."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import nibabel as nib
import numpy as np
from nibabel.nifti1 import Nifti1Image

from brainlvq.errors import InputError
from brainlvq.io.dicom.export import DICOM_NAMES
from brainlvq.io.images.sources import translate_read_errors
from brainlvq.io.writers import study_files
from brainlvq.io.writers.publishing import make_output_directory
from brainlvq.io.writers.report import Report, Row
from brainlvq.io.writers.tables import read_table
from brainlvq.settings import Settings
from brainlvq.workflows.existing import ResultFiles, SaveResult
from brainlvq.workflows.saving import describe_input_mismatch, get_input_hashes

if TYPE_CHECKING:
    from PIL import Image


class StoredStudy:
    """The counterpart of StudyAnalysis for saved results. A file that the report does not list is None."""

    estimator = None

    def __init__(self, files: ResultFiles, report: Report) -> None:
        self.files, self.report, self.prefix = files, report, files.prefix
        self.settings = Settings.load(files.get_path(study_files.REPORT))
        self.warnings = files.describe("kept", report).warnings
        if "pending_outputs" in report or files.list_changed(report, study_files.EDITABLE_NAMES):
            self.warnings.append(
                "a label image was saved after the tables were written; run the command again to update them"
            )

    @cached_property
    def transform(self) -> DisplacementTransform | None:
        forward, inverse = self.get_image(study_files.FROM_TEMPLATE), self.get_image(study_files.TO_TEMPLATE)
        return DisplacementTransform(forward, inverse) if forward and inverse else None

    def get_image(self, name: str) -> Nifti1Image | None:
        if not self.is_listed(name):
            return None
        with translate_read_errors(str(path := self.files.get_path(name))):
            image: Any = nib.load(path)
            return type(image)(np.asarray(image.dataobj), image.affine, image.header)

    def get_rows(self, name: str) -> list[Row] | None:
        if not self.is_listed(name) or (name == study_files.LESION_TABLE and self.report["lesion_count"] is None):
            return None
        return read_table(self.files.get_path(name), numbers=True)

    def get_overlay(self) -> Image.Image:
        from PIL import Image  # the commands import it later, while they read the scans

        with translate_read_errors(str(path := self.files.get_path(study_files.OVERLAY))), Image.open(path) as picture:
            return picture.copy()

    def get_dicom_objects(self) -> dict[str, bytes]:
        return {name: self.files.get_path(name).read_bytes() for name in DICOM_NAMES if self.is_listed(name)}

    def is_listed(self, name: str) -> bool:
        """Return whether the report lists `name`, and raise InputError if that file is missing."""
        is_listed = self.files.get_recorded_hash(self.report, name) is not None
        if is_listed and not self.files.has_file(name):
            raise InputError(f"{self.files.get_path(name)}: is missing; run the command again to restore it")
        return is_listed

    def copy_to(self, files: ResultFiles, *, overwrite: bool) -> SaveResult:
        """Copy the files, with any hand edits, under the policy for existing results."""
        names = [name for name in study_files.ALL_NAMES if self.is_listed(name)]
        contents = {name: self.files.get_path(name).read_bytes() for name in names}
        keys = {self.files.get_key(name): files.get_key(name) for name in names}

        def rename_outputs(section: Any) -> dict[str, Any]:
            return section | {"outputs": {keys.get(key, key): digest for key, digest in section["outputs"].items()}}

        report = rename_outputs(self.report)
        report |= {"automatic": rename_outputs(report["automatic"])} if "automatic" in report else {}
        input_hashes = get_input_hashes(self.report)
        make_output_directory(files.directory)
        with files.lock():
            if not overwrite and (
                existing := files.find_existing(
                    self.settings, names, lambda other: describe_input_mismatch(other, input_hashes)
                )
            ):
                return existing
            return files.publish(contents, report, input_hashes.values())


@dataclass(frozen=True)
class DisplacementTransform:
    """The transform between a study and MNI space, from its two saved ITK displacement fields."""

    forward: Nifti1Image
    inverse: Nifti1Image

    def to_template(self, points: np.ndarray) -> np.ndarray:
        """Map (3, n) points from the study's RAS mm to MNI space."""
        return _displace_points(self.forward, points)

    def from_template(self, points: np.ndarray) -> np.ndarray:
        """Map (3, n) points from MNI space to the study's RAS mm."""
        return _displace_points(self.inverse, points)


def _displace_points(field: Nifti1Image, points: np.ndarray) -> np.ndarray:
    from brainlvq.segment.spatial.grids import interpolate_linear, transform_points

    shifts = np.moveaxis(np.asarray(field.dataobj)[:, :, :, 0] * np.array([-1, -1, 1], np.float32), -1, 0)  # from LPS
    return points + interpolate_linear(
        np.ascontiguousarray(shifts), transform_points(np.linalg.inv(field.affine), points)
    )
