"""The cortical ribbon: geodesic distance, and dura with the signal of cortex."""

import numpy as np
import pytest
from heads import add_head, make_volumes
from phantoms import get_voxels, make_image, make_phantom
from scipy import ndimage

from brainlvq import segment_volume
from brainlvq.segment.tissues.ribbon import compute_geodesic_distance


@pytest.mark.parametrize(("spacing", "tolerance"), [((1, 1, 1), 0.17), ((1, 1, 3), 0.35)])
def test_distance_through_tissue_is_nearly_euclidean(spacing, tolerance):
    sources = np.zeros((15, 17, 19), bool)
    sources[7, 8, 9] = True
    distance = compute_geodesic_distance(sources, np.ones(sources.shape, np.float32), np.array(spacing, float), 6) / 8
    expected = ndimage.distance_transform_edt(~sources, spacing)
    np.testing.assert_allclose(distance[expected <= 6], expected[expected <= 6], rtol=tolerance)


def test_layer_of_csf_lengthens_path():
    sources, tissue = np.zeros((6, 3, 4), bool), np.ones((6, 3, 4), np.float32)
    sources[0], tissue[2] = True, 0
    assert (compute_geodesic_distance(sources, tissue, np.ones(3), 13)[:, 1, 1] / 8).tolist() == [0, 1, 10, 11, 12, 13]


def test_dura_with_signal_of_cortex_is_not_tissue():
    study = make_phantom(block=(1, 1, 1))
    volumes, brain = add_head(make_volumes(study))
    t1, truth = volumes["T1"], np.zeros(brain.shape, np.uint8)
    truth[brain] = get_voxels(study["truth"])[ndimage.binary_fill_holes(get_voxels(study["T1"]) != 0)]
    height = ndimage.distance_transform_edt(~brain, 1.5)
    dura = (height > 1.5) & (height <= 3)
    data = np.where(dura, np.median(t1.data[truth == 2]), t1.data).astype(np.float32)
    labels = get_voxels(segment_volume(t1=make_image(data, t1.affine)).labels)
    assert np.mean(labels[dura] > 1) < 0.1
    assert np.mean(labels[truth == 2] > 1) > 0.9
