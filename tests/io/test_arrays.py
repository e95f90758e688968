"""Tests of reading .npz members."""

import zipfile

import numpy as np
import pytest

from brainlvq.io.arrays import read_archived_array

ARRAYS = {"affine": np.eye(4), "labels": np.arange(60, dtype=np.uint8).reshape(3, 4, 5).T}


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_members_equal_the_saved_arrays(tmp_path, save):
    save(tmp_path / "atlas.npz", **ARRAYS)
    for name, expected in ARRAYS.items():
        np.testing.assert_array_equal(read_archived_array(tmp_path / "atlas.npz", name), expected, strict=True)


def test_damaged_member_is_rejected(tmp_path):
    np.savez(path := tmp_path / "atlas.npz", **ARRAYS)
    path.write_bytes(path.read_bytes().replace(bytes(range(40, 50)), bytes(10)))
    with pytest.raises(zipfile.BadZipFile, match="checksum of labels"):
        read_archived_array(path, "labels")
