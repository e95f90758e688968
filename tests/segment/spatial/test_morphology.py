"""Tests of connected-component labelling and dilation against scipy.ndimage."""

from itertools import product

import numpy as np
import pytest
from scipy import ndimage

from brainlvq.segment.spatial.morphology import dilate_mask, find_component_boxes, label_components


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize(("connectivity", "rank"), [(6, 1), (26, 3)])
def test_components_match_scipy_on_all_small_shapes(connectivity, rank, order):
    rng, structure = np.random.default_rng(0), ndimage.generate_binary_structure(3, rank)
    for shape in product((1, 2, 3, 4, 5, 7), repeat=3):
        # The checkerboard and the lattice have the most components for 6- and 26-connectivity.
        indices = np.indices(shape)
        masks = [indices.sum(axis=0) % 2 == 0, (indices % 2 == 0).all(axis=0)]
        for mask in masks + [rng.random(shape) < density for density in (0, 0.15, 0.5, 1)]:
            labels, count = label_components(np.array(mask, order=order), connectivity)
            expected, expected_count = ndimage.label(mask, structure)
            assert count == expected_count == labels.max()
            np.testing.assert_array_equal(labels > 0, mask)
            assert len(set(zip(labels[mask], expected[mask], strict=True))) == count
            assert find_component_boxes(labels)[1:] == ndimage.find_objects(labels)


@pytest.mark.parametrize("shape", [(5, 6, 7), (4, 5, 1), (1, 3, 2)])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("axes", [(0, 1, 2), (0,), (1, 2)])
def test_dilation_matches_scipy_in_any_memory_order(shape, order, axes):
    mask = np.asarray(np.random.default_rng(0).random(shape) > 0.85, order=order)
    expected = ndimage.binary_dilation(mask, iterations=2, axes=axes)
    assert np.array_equal(dilate_mask(mask, 2, axes), expected)
