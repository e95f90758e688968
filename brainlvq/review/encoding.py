"""Encode scans and labels as script files, which assets/volume.js decodes.

A page opened from disk cannot fetch files or read the pixels of images, but it can load scripts.
"""

import hashlib
import io
import json
import math
from base64 import b64encode
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
from isal import isal_zlib
from PIL import Image

from brainlvq.io.plotting.slices import compute_grey_window
from brainlvq.io.writers.atomic import write_atomically

_HEADROOM = 0.4  # fraction of the default window that is stored above it, so that bright lesions do not saturate
_JPEG_QUALITY = 90
_MAX_JPEG_ROWS = 8000  # browsers limit the size of a canvas
_SLICES_PER_CHUNK = 4  # keeps the float32 intermediate in the CPU cache


class EncodedScan(TypedDict):
    jpegs: list[str]  # base64; consecutive axial slices stacked vertically, with the first axis fastest
    white: int  # the grey level at the top of the default window
    data: str  # base64 of a deflated bit mask, in C order, of the voxels that have data


class EncodedLabels(TypedDict):
    bytes: int  # per voxel
    values: str  # base64 of the deflated little-endian array, in C order


def encode_scan(
    image: np.ndarray, labels: np.ndarray, padding: np.ndarray | int = 0, mask: np.ndarray | bool = True
) -> EncodedScan:
    """Encode `image` as 8-bit JPEG, windowed on the voxels where `labels` is non-zero and padded as by `np.pad`.

    Voxels that are NaN, outside `mask` or padding are losslessly marked as having no data.
    """
    low, high = compute_grey_window(image, labels)
    scale = np.float32(255 / ((high - low) * (1 + _HEADROOM)))
    has_data = ~np.isnan(image) & mask
    grey = np.empty_like(image, np.uint8)
    slowest_axis = int(np.argmax(image.strides))
    for start in range(0, image.shape[slowest_axis], _SLICES_PER_CHUNK):
        chunk = (*(slice(None),) * slowest_axis, slice(start, start + _SLICES_PER_CHUNK))
        levels = (image[chunk] - np.float32(low - 0.5 / scale)) * scale
        grey[chunk] = np.fmin(np.fmax(levels, 0, out=levels), 255, out=levels)
    grey *= has_data
    slices = np.ascontiguousarray(np.pad(grey, padding).T)
    jpeg_count = math.ceil(len(slices) / max(_MAX_JPEG_ROWS // slices.shape[1], 1))
    return {
        "jpegs": [_encode_jpeg(stack.reshape(-1, slices.shape[2])) for stack in np.array_split(slices, jpeg_count)],
        "white": round(255 / (1 + _HEADROOM)),
        "data": _encode_deflate(np.packbits(np.pad(has_data, padding), bitorder="little")),
    }


def encode_labels(labels: np.ndarray) -> EncodedLabels:
    """Encode unsigned labels of up to 16 bits losslessly."""
    dtype = np.dtype("<u2" if labels.max() > 255 else "u1")
    return {"bytes": dtype.itemsize, "values": _encode_deflate(np.ascontiguousarray(labels, dtype))}


def write_script(directory: Path, prefix: str, content: Mapping[str, Any]) -> str:
    """Write a script that passes `content` to the page, and return its file name.

    The name includes a hash of `content`, so neither a browser's cache nor a stale page can show other labels.
    """
    script = f"deliver({json.dumps(content, separators=(',', ':'))});\n".encode()
    file_name = f"{prefix}-{hashlib.sha256(script).hexdigest()[:12]}.js"
    write_atomically(directory / file_name, script)
    return file_name


def _encode_jpeg(pixels: np.ndarray) -> str:
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "JPEG", quality=_JPEG_QUALITY)
    return b64encode(stream.getvalue()).decode()


def _encode_deflate(values: np.ndarray) -> str:
    # ISA-L's level 0 compresses, and is deterministic, unlike its levels 1 and 2.
    return b64encode(isal_zlib.compress(values.reshape(-1).view(np.uint8).data, level=0)).decode()
