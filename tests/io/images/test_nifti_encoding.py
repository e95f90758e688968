"""Tests of encoding a box of values on a file's grid."""

import gzip

import numpy as np
import pytest
from nibabel.nifti1 import Nifti1Header, Nifti1Image
from nibabel.orientations import apply_orientation, axcodes2ornt

from brainlvq.io.images.nifti import encode_image, encode_on_grid, make_image_on_grid


@pytest.mark.parametrize("axis_codes", ["RAS", "LIA", "PSR", "SLP"])
@pytest.mark.parametrize("shape", [(70, 90, 200), (128, 64, 192), (7, 9, 11), (40, 50)])
def test_streamed_encoding_equals_that_of_the_whole_image(axis_codes, shape):
    header, orientation = Nifti1Header(), axcodes2ornt(axis_codes)
    header.set_data_shape(shape)
    stored = np.zeros((*shape, 1)[:3], np.uint16)
    volume = apply_orientation(stored, orientation)
    box = tuple(slice(side // 3, side - side // 7) for side in volume.shape)
    volume[box] = values = np.random.default_rng(0).integers(1, 5, volume[box].shape, np.uint16)
    encoded = encode_on_grid(values, box, header, orientation, is_labels=True)
    assert np.array_equal(Nifti1Image.from_bytes(gzip.decompress(encoded)).dataobj, stored.reshape(shape))
    assert encoded == encode_image(make_image_on_grid(values, box, header, orientation, is_labels=True))
