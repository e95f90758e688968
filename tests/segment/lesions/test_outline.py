"""Outlines around given maxima, in uniform white matter."""

from types import SimpleNamespace

import numpy as np
import pytest

from brainlvq.segment.lesions.detection import Peaks
from brainlvq.segment.lesions.flair import Flair
from brainlvq.segment.lesions.outline import outline_plaques
from brainlvq.segment.spatial.grids import Grid


@pytest.mark.parametrize(("sensitivity", "expected_count"), [(0.25, 1), (1, 2), (4, 3)])
def test_sensitivity_adds_lesions_by_confidence_and_changes_no_outline(sensitivity, expected_count):
    grid, centres = Grid((90, 21, 19), np.eye(4)), np.array([[12, 32, 52, 72], [10] * 4, [9] * 4])
    balls = np.linalg.norm(np.indices(grid.shape) - centres.T[..., None, None, None], axis=1) < 3.9
    confidences, levels = np.array([0.9, 0.6, 0.3, 0.1]), np.full(4, 0.6)
    log_odds = 2 * np.log(confidences / (1 - confidences))
    peaks = Peaks(np.ravel_multi_index(centres, grid.shape), levels, levels, levels / 4, log_odds)
    inputs = SimpleNamespace(get_tissue_priors=lambda voxels, _: np.outer([0, 0, 1], np.ones(len(voxels))))
    flair = Flair(grid, np.float32(0.6) * balls.any(axis=0))
    fractions, confidence = outline_plaques(peaks, flair, inputs, sensitivity)
    assert np.array_equal(fractions > 0.5, balls[:expected_count].any(axis=0))
    assert confidence.take(peaks.voxels) == pytest.approx(confidences * (np.arange(4) < expected_count))
