"""Encode and recognise the PNG files of results.

Pillow's encoder tries five filters on each row, and takes six times as long even at its fastest level.
"""

import struct
from typing import TYPE_CHECKING

import numpy as np
from isal import isal_zlib

if TYPE_CHECKING:
    from PIL import Image

_MAGIC = b"\x89PNG\r\n\x1a\n"
_SOFTWARE = b"Software\0brainlvq"
_BIT_DEPTH, _RGB_COLOUR_TYPE, _UP_FILTER = 8, 2, 2


def encode_picture(picture: Image.Image) -> bytes:
    """Encode `picture` as an RGB PNG. Equal pictures give equal bytes."""
    rows = np.asarray(picture if picture.mode == "RGB" else picture.convert("RGB")).reshape(picture.height, -1)
    filtered = np.empty((picture.height, 1 + rows.shape[1]), np.uint8)
    filtered[:, 0], filtered[0, 1:] = _UP_FILTER, rows[0]
    np.subtract(rows[1:], rows[:-1], out=filtered[1:, 1:])
    chunks = {
        b"IHDR": struct.pack(">IIBB3x", *picture.size, _BIT_DEPTH, _RGB_COLOUR_TYPE),
        b"tEXt": _SOFTWARE,
        b"IDAT": isal_zlib.compress(filtered.data, level=0),  # the only reproducible level, as in `encode_image`
        b"IEND": b"",
    }
    return _MAGIC + b"".join(
        struct.pack(">I", len(data)) + kind + data + struct.pack(">I", isal_zlib.crc32(kind + data))
        for kind, data in chunks.items()
    )


def has_png_signature(start: bytes) -> bool:
    """Return whether a file with these first bytes came from `encode_picture`."""
    return start.startswith(_MAGIC) and _SOFTWARE in start
