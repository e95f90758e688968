"""Hold a loaded image, and decode one as a mask."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass
class Volume:
    """One image with its axes reordered to the nearest of right, anterior, superior, and its intensities as stored."""

    data: np.ndarray  # float32 (x, y, z) with x fastest, never the caller's array; NaN where the file has NaN or Inf
    affine: np.ndarray  # from `data`'s indices to RAS mm
    name: str  # for messages: the path as given, or "the T1 image"
    header: Any = None  # a NIfTI-1 header with the file's geometry and nothing else, for writing results on its grid
    warnings: list[str] = field(default_factory=list)
    orientation: Any = None  # nibabel's orientation array, from the file's axes to `data`'s
    sides_known: bool = True  # False where the file does not say which side is left
    nonfinite_voxels: int = 0
    sha256: str = ""
    integer_dtype: np.dtype | None = None  # the file's 8-bit or 16-bit type, if it holds `data` exactly

    @property
    def spacing(self) -> np.ndarray:
        """Voxel size in mm along each axis of `data`."""
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    def compact_data(self) -> None:
        """Store `data` as `integer_dtype`, if there is one. `get_values` then converts it for computing."""
        if self.integer_dtype is not None:
            self.data = self.data.astype(self.integer_dtype, copy=False)

    def get_values(self, box: tuple[slice, ...] = ()) -> np.ndarray:
        """Return `data[box]` as float32."""
        return self.data[box].astype(np.float32, copy=False)

    def release_data(self) -> None:
        """Free the voxels, keeping only their shape."""
        self.data = np.broadcast_to(np.float32(np.nan), self.data.shape)


def decode_mask(data: np.ndarray) -> np.ndarray:
    """Binarise a mask: all labels of a label map or voxels of a stripped scan, or the upper half of fractions."""
    minimum, maximum = np.fmin.reduce(data, axis=None), np.fmax.reduce(data, axis=None)
    if not minimum < maximum:
        return data > 0
    background = 0 if minimum < 0 and (data == 0).any() else minimum
    if background and np.isnan(data).any():
        return np.isfinite(data)
    inside = data > background
    values = data[tuple(slice(None, None, max(side // 64, 1)) for side in data.shape)]
    values = values[values > background]
    is_labels = np.array_equal(values, values.round()) and maximum not in (100, 255)
    is_fractions = maximum <= 1 or np.count_nonzero(values > 0.9 * maximum) > 0.6 * values.size
    return data > (background + maximum) / 2 if is_fractions and not is_labels else inside
