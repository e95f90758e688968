"""Intracranial volume, against the cavity of a drawn skull."""

import numpy as np
import pytest
from heads import add_head, make_volumes
from phantoms import make_image, make_phantom
from scipy import ndimage

from brainlvq import segment_volume


@pytest.fixture(scope="module")
def head():
    """The scans, and the mL inside the bone."""
    volumes, brain = add_head(make_volumes(make_phantom(block=(1, 1, 1))))
    return volumes, np.count_nonzero(ndimage.distance_transform_edt(~brain, 1.5) <= 1.5) * 1.5**3 / 1000


def segment_head(volumes, names, scale=1.0):
    scaling = np.diag([scale, scale, scale, 1])
    return segment_volume(**{n.lower(): make_image(volumes[n].data, scaling @ volumes[n].affine) for n in names})


@pytest.mark.parametrize(("names", "scale"), [(["T1"], 1), (["T2"], 1), (["T1", "T2", "FLAIR"], 0.9)])
def test_icv_is_cranial_cavity(head, names, scale):
    volumes, cavity_ml = head
    result = segment_head(volumes, names, scale)
    assert result.icv_ml == pytest.approx(cavity_ml * scale**3, rel=0.07)  # includes the foramen magnum
    for row in result.structure_table:
        assert row["volume_ml"] is None or row["icv_percent"] == pytest.approx(
            100 * row["volume_ml"] / result.icv_ml, abs=1e-3
        )


def test_labels_never_exceed_icv(head):
    result = segment_head(head[0], ["FLAIR"])
    assert not result.report["icv_estimated"]
    assert 0.99 * result.icv_ml < sum(result.volumes_ml.values()) <= result.icv_ml


def test_stripped_brain_has_estimated_icv(marked_result):
    assert marked_result.report["icv_estimated"]
    assert 1 < marked_result.icv_ml / sum(marked_result.volumes_ml.values()) < 1.15
