"""The measures behind the published scores equal their definitions."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage

SCORING = runpy.run_path(str(Path(__file__).parents[1] / "scripts/bench/scoring.py"))


@pytest.mark.parametrize("spacing", [(1, 1, 1), (0.7, 0.9, 3)])
def test_outside_volume_equals_a_distance_transform(spacing):
    rng = np.random.default_rng(0)
    tissue, brain = rng.random((20, 17, 11)) < 0.5, rng.random((20, 17, 11)) < 0.02
    expected = np.count_nonzero(tissue & (ndimage.distance_transform_edt(~brain, spacing) > 2))
    measured = SCORING["measure_outside_ml"](tissue, brain, np.array(spacing, float))
    assert measured == pytest.approx(expected * np.prod(spacing) / 1000)


def test_label_dice_equals_the_dice_of_masks():
    rng = np.random.default_rng(0)
    predicted, expected = rng.choice([0, 10, 1301, 2301], 500), rng.choice([0, 3, 10, 42], 500)
    confusion = SCORING["count_label_pairs"](predicted, expected)
    first, second = predicted > 1000, np.isin(expected, (3, 42))
    dice = 2 * (first & second).sum() / (first.sum() + second.sum())
    assert SCORING["compute_label_dice"](confusion, [1301, 2301], [3, 42]) == pytest.approx(dice)
