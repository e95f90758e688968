import nibabel as nib
import numpy as np
import pytest
from phantoms import get_voxels, make_image
from scipy.stats import pearsonr

from brainlvq.io.writers.batch_files import GROUP_MASK, GROUP_MEAN, Record
from brainlvq.io.writers.study_files import MODULATED
from brainlvq.workflows.batch import group_images
from brainlvq.workflows.batch.group_images import update_group_images

AFFINE = nib.affines.from_matvec(np.eye(3), [-4, -5, -6])


@pytest.fixture
def cohort(tmp_path):
    """The records and GM images of four similar studies, a misregistered one, and a partial one."""
    rng = np.random.default_rng(0)
    anatomy = rng.random((9, 11, 13)) ** 2
    images = {name: anatomy + 0.1 * rng.random(anatomy.shape) for name in "abcd"}
    images |= {"flipped": anatomy[::-1], "partial": anatomy * (np.arange(13) < 4)}
    (tmp_path / "_review").mkdir()
    records = []
    for name, data in images.items():
        (tmp_path / name).mkdir()
        make_image(data.astype(np.float32), AFFINE).to_filename(tmp_path / name / MODULATED["GM"])
        status = "partial" if name == "partial" else "done"
        records.append(Record({"study": name, "folder": name, "status": status}, labels_sha256=name))
    return records, images


def test_mean_mask_and_correlations_match_reference(tmp_path, cohort):
    records, images = cohort
    correlations = update_group_images(tmp_path, records, recompute=True)
    mean = np.mean([data for name, data in images.items() if name != "partial"], axis=0)
    mean_image = nib.load(tmp_path / GROUP_MEAN)
    assert np.allclose(get_voxels(mean_image), mean) and np.array_equal(mean_image.affine, AFFINE)
    mask = mean > 0.2
    assert np.array_equal(get_voxels(nib.load(tmp_path / GROUP_MASK)), mask)
    expected = {name: pearsonr(data[mask], mean[mask]).statistic for name, data in images.items()}
    assert correlations == pytest.approx(expected, abs=1e-4)
    assert correlations["flipped"] < 0.5 < correlations["a"]


def test_images_are_recomputed_only_when_cohort_changes(tmp_path, cohort, monkeypatch):
    records, images = cohort
    correlations = update_group_images(tmp_path, records, recompute=True)
    with monkeypatch.context() as patch:
        patch.delattr(group_images, "load_volume")
        assert update_group_images(tmp_path, records, recompute=True) == correlations
        assert update_group_images(tmp_path, records[:2], recompute=False) == {}
    (tmp_path / "c" / MODULATED["GM"]).write_bytes(b"corrupt")
    assert list(update_group_images(tmp_path, records[:3], recompute=True)) == ["a", "b"]
    assert np.allclose(get_voxels(nib.load(tmp_path / GROUP_MEAN)), (images["a"] + images["b"]) / 2)
    assert not list(tmp_path.glob("kept*"))


def test_outdated_images_are_removed_and_edited_mask_is_backed_up(tmp_path, cohort):
    update_group_images(tmp_path, cohort[0], recompute=True)
    (tmp_path / GROUP_MASK).write_bytes(b"edited")
    assert update_group_images(tmp_path, [], recompute=True) == {}
    assert {path.name: path.read_bytes() for path in tmp_path.glob("*.gz")} == {f"kept1-{GROUP_MASK}": b"edited"}
