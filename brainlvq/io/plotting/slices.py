"""Slices of a Volume-ordered array as Pillow images, at true aspect and in radiological convention."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from brainlvq.io.plotting.legends import TISSUE_LEGEND, Legend

SAGITTAL, CORONAL, AXIAL = 0, 1, 2
PLANE_NAMES = ("sagittal", "coronal", "axial")


@dataclass(frozen=True)
class Plane:
    """One slice through a grid whose axes run nearest to right, anterior and superior.

    The patient's right, or in a sagittal slice anterior, is on the left of the picture. An oblique grid is shown in
    its own planes, as the scanner's console shows it.
    """

    axis: int  # SAGITTAL, CORONAL or AXIAL
    index: int
    shape: tuple[int, ...]
    affine: np.ndarray

    @property
    def side_letters(self) -> tuple[str, str]:
        """The sides of the patient at the picture's left and right."""
        return ("A", "P") if self.axis == SAGITTAL else ("R", "L")

    @property
    def size_mm(self) -> np.ndarray:
        """Width and height."""
        return np.abs(self._compute_voxel_edges()) @ np.delete(self.shape, self.axis)

    @property
    def position_mm(self) -> float:
        """The world coordinate of the slice's centre along its axis."""
        centre = (np.array(self.shape) - 1) / 2
        centre[self.axis] = self.index
        return float(self.affine[self.axis] @ [*centre, 1])

    def extract_slice(self, array: np.ndarray) -> np.ndarray:
        """Return the slice of `array` as the rows and columns of a picture."""
        return np.moveaxis(array, self.axis, 0)[self.index].T[::-1, ::-1]

    def draw_anatomy(
        self, image: np.ndarray, window: tuple[float, float], pixels_per_mm: float, *masks: np.ndarray
    ) -> Image.Image:
        """Draw `image` in mode L, from black to white over `window`, and black where all of any `masks` are 0."""
        low, high = window
        grey = np.nan_to_num((self.extract_slice(image).clip(low, high) - low) * (255 / (high - low)))
        if masks:
            grey *= np.any([self.extract_slice(mask) > 0 for mask in masks], axis=0)
        return self._resample_to_pixels(grey, pixels_per_mm, Image.Resampling.BILINEAR)

    def draw_labels(self, labels: np.ndarray, pixels_per_mm: float, legend: Legend = TISSUE_LEGEND) -> Image.Image:
        """Draw translucent label colours in mode P, with alpha in the palette, to paste over the anatomy."""
        palette_indices = np.zeros(max(legend) + 1, np.uint8)
        palette_indices[list(legend)] = range(1, len(legend) + 1)
        picture = self._resample_to_pixels(
            palette_indices[self.extract_slice(labels)], pixels_per_mm, Image.Resampling.NEAREST
        )
        picture.putpalette(
            bytes(4) + b"".join(bytes((*entry.colour, entry.opacity)) for entry in legend.values()), "RGBA"
        )
        return picture

    def draw_outline(self, labels: np.ndarray, label: int, pixels_per_mm: float) -> Image.Image:
        """Draw a contour in mode 1 just outside `label`, so that it hides none of a small lesion."""
        inside = (
            np.asarray(
                self._resample_to_pixels(self.extract_slice(labels) == label, pixels_per_mm, Image.Resampling.NEAREST)
            )
            > 0
        )
        dilated = inside
        for _ in range(2):
            padded = np.pad(dilated, 1)
            dilated = dilated | padded[2:, 1:-1] | padded[:-2, 1:-1] | padded[1:-1, 2:] | padded[1:-1, :-2]
        return Image.fromarray(dilated & ~inside)

    def _compute_voxel_edges(self) -> np.ndarray:
        """Return the slice's two voxel edges as columns, in mm across and down the picture, shear included."""
        edges = np.linalg.qr(np.delete(self.affine[:3, :3], self.axis, axis=1), mode="r")
        return edges * np.sign(np.diag(edges))[:, None]

    def _resample_to_pixels(self, pixels: np.ndarray, pixels_per_mm: float, method: Image.Resampling) -> Image.Image:
        size = np.maximum(np.round(self.size_mm * pixels_per_mm), 1)
        to_voxels = np.linalg.inv(self._compute_voxel_edges() * (size / self.size_mm)[:, None])
        shift = (np.array(pixels.shape[::-1]) - to_voxels @ size) / 2
        matrix = np.column_stack([to_voxels, shift]).ravel().tolist()
        picture = Image.fromarray(np.ascontiguousarray(pixels, dtype=np.uint8))
        return picture.transform((int(size[0]), int(size[1])), Image.Transform.AFFINE, matrix, method)


def compute_grey_window(image: np.ndarray, brain: np.ndarray) -> tuple[float, float]:
    """Return the black and white levels: the brain's range without outliers, with headroom for lesions."""
    step = max(1, round((image.size / 50_000) ** (1 / 3)))
    values = image[::step, ::step, ::step][brain[::step, ::step, ::step] > 0]
    values = values[np.isfinite(values)]
    low, median, high = np.quantile(values, [0.015, 0.5, 0.995]).tolist() if values.size else (0.0, 0.0, 0.0)
    low = min(low, median - 0.5 * (high - median))  # on T2 the darkest tissue is WM, which must not be black
    span = high - low or 1.0
    return low - 0.03 * span, high + 0.1 * span
