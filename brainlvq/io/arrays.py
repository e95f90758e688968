"""Read the package's own arrays from .npz files."""

import io
import struct
import zipfile
from pathlib import Path

import numpy as np
from isal import isal_zlib

_LOCAL_HEADER = struct.Struct("<26xHH")  # of a zip member; it ends with the sizes of two fields that follow it


def read_archived_array(path: Path, name: str) -> np.ndarray:
    """Return `np.load(path)[name]`, inflated by ISA-L in one call, which is twice as fast and releases the GIL."""
    with path.open("rb") as stream, zipfile.ZipFile(stream) as archive:
        member = archive.getinfo(f"{name}.npy")
        stream.seek(member.header_offset)
        stream.seek(sum(_LOCAL_HEADER.unpack(stream.read(_LOCAL_HEADER.size))), io.SEEK_CUR)
        content = stream.read(member.compress_size)
    if member.compress_type == zipfile.ZIP_DEFLATED:
        content = isal_zlib.decompress(content, -isal_zlib.MAX_WBITS, member.file_size)
    if isal_zlib.crc32(content) != member.CRC:
        raise zipfile.BadZipFile(f"{path}: the checksum of {name} is wrong; install brainlvq again")
    return np.lib.format.read_array(io.BytesIO(content))
