"""Coverage, against the share of a phantom's tissue that was left in."""

import numpy as np
import pytest
from phantoms import get_scan_keywords, get_voxels, make_image, make_phantom, write_study
from scipy import ndimage

from brainlvq import segment_batch, segment_volume
from brainlvq.cli.volume import main

TRUTH = make_phantom()["truth"]
TISSUE = get_voxels(TRUTH) > 1
NO_TOP = np.s_[:, :, :40]


@pytest.mark.parametrize("part", [NO_TOP, np.s_[:, :, 16:], np.s_[:, 14:], np.s_[:, :48], np.s_[12:]])
def test_a_scan_that_ends_too_soon(part):
    result = segment_volume(t1=make_phantom()["T1"].slicer[part])
    assert result.coverage == pytest.approx(TISSUE[part].sum() / TISSUE.sum(), abs=0.03)
    assert result.report["partial"]
    assert result.icv_ml is None


def test_a_mask_of_one_hemisphere():
    half = (get_voxels(TRUTH) > 0) & (np.arange(TRUTH.shape[0]) < TRUTH.shape[0] // 2)[:, None, None]
    result = segment_volume(t1=make_phantom()["T1"], mask=make_image(half.astype(np.uint8), TRUTH.affine))
    assert result.coverage == pytest.approx(0.5, abs=0.03)
    assert "the mask covers only" in result.warnings[0]


def test_the_short_scan_is_named():
    result = segment_volume(t1=make_phantom()["T1"].slicer[NO_TOP], flair=make_phantom()["FLAIR"])
    assert any("T1 is shorter than FLAIR" in warning for warning in result.warnings)


@pytest.mark.parametrize("scale", [0.8, 1.0, 1.1])
def test_a_tightly_stripped_brain_of_any_size_is_whole(scale):
    tight = ndimage.binary_erosion(get_voxels(TRUTH) > 0)
    affine = np.diag([scale, scale, scale, 1]) @ TRUTH.affine
    result = segment_volume(
        **{
            role: make_image(get_voxels(scan) * tight, affine)
            for role, scan in get_scan_keywords(make_phantom()).items()
        }
    )
    assert result.coverage >= 0.97
    assert not result.report["partial"]


def test_the_command_and_the_batch_say_partial(tmp_path, capsys):
    write_study(tmp_path / "in/short", {"T1": make_phantom()["T1"].slicer[NO_TOP]}, ["T1"])
    write_study(tmp_path / "in/a whole one", names=["T1"])
    assert main([str(tmp_path / "in/short"), "-o", str(tmp_path / "one"), "--quiet"]) == 0
    assert "partial brain" in capsys.readouterr().err
    whole, short = segment_batch(tmp_path / "in", tmp_path / "all", jobs=1)
    assert (whole["status"], short["status"], short["review_rank"]) == ("done", "partial", 1)
    assert short["coverage"] < 0.97 <= whole["coverage"]
