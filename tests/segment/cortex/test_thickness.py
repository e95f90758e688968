"""Thickness on folded phantoms whose thickness is known."""

import runpy
from pathlib import Path

import numpy as np
import pytest

FOLDS = runpy.run_path(str(Path(__file__).parents[3] / "scripts/bench/folds.py"))


def measure_median(*arguments, **keywords):
    return np.median(FOLDS["measure_phantom"](*FOLDS["make_folded_phantom"](*arguments, **keywords)).thickness_mm)


@pytest.mark.parametrize("thickness_mm", [1.5, 2.7, 4.0])
@pytest.mark.parametrize("gap_mm", [0, 0.6, 2], ids=["touching banks", "narrow sulcus", "open sulcus"])
def test_thickness_is_accurate_below_the_voxel_size(thickness_mm, gap_mm):
    assert measure_median(thickness_mm, gap_mm) == pytest.approx(thickness_mm, abs=0.15)


@pytest.mark.parametrize("gap_mm", [0.6, 2])
def test_thinning_is_recovered(gap_mm):
    assert measure_median(2.5, gap_mm, 0.4) - measure_median(2.3, gap_mm + 0.4, 0.4) == pytest.approx(0.2, abs=0.05)


def test_blur_does_not_thicken_a_thin_cortex():
    assert measure_median(1.5, 0.6, blur_mm=0.8) == pytest.approx(measure_median(1.5, 0.6), abs=0.1)


def test_anisotropic_voxels_give_millimetres():
    assert measure_median(2.5, 1, spacing=(0.8, 1.0, 1.3)) == pytest.approx(2.5, abs=0.15)


def test_blur_along_one_axis_lowers_min_slope():
    sharp, blurred = (
        FOLDS["measure_phantom"](*FOLDS["make_folded_phantom"](2.5, 2, blur_mm)).min_slope
        for blur_mm in (0, np.array([2.5, 0, 0]))
    )
    assert blurred < 0.35 < 0.6 < sharp
