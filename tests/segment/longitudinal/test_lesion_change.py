"""Lesion change against simulated plaques, and the pairs that are rejected."""

import nibabel as nib
import numpy as np
import pytest
from phantoms import SAMPLE_DATA, compute_dice, get_voxels, make_image, make_phantom, reorient_image
from scipy import ndimage
from visits import add_plaques, map_to_follow_up, simulate_follow_up, write_visit

from brainlvq import InputError, Settings, segment_change
from brainlvq.io.discovery.search import find_study
from brainlvq.io.plotting.legends import CHANGE_LEGEND
from brainlvq.names import CSF, NEW
from brainlvq.segment.spatial.grids import Grid
from brainlvq.workflows.pair import compare_studies
from brainlvq.workflows.pair_inputs import VisitInputs, build_study_pair

CENTRES = {"new": (-26, -12, 32), "enlarged": (26, -40, 28), "shrunk": (24, 18, 22), "gone": (-26, -48, 26)}
RADII = {"new": (0, 6), "enlarged": (5, 9), "shrunk": (9, 5), "gone": (6, 0)}
STABLE = (26, -12, 34, 6)
OPPOSITE = dict(zip(CENTRES, reversed(CENTRES), strict=True))


def make_visit(index, **options):
    spheres = [(*CENTRES[kind], radii[index]) for kind, radii in RADII.items() if radii[index]]
    return add_plaques(make_phantom(), STABLE, *spheres, **options)


@pytest.fixture(scope="module")
def directories(tmp_path_factory):
    root = tmp_path_factory.mktemp("visits")
    later = {name: reorient_image(image, "LPS") for name, image in simulate_follow_up(make_visit(1)).items()}
    return write_visit(root / "earlier", make_visit(0)), write_visit(root / "later", later)


@pytest.fixture(scope="module")
def result(directories):
    return segment_change(*directories)


def test_each_kind_is_found_at_its_position_and_the_stable_plaque_is_not(result):
    assert sorted(row["kind"] for row in result.changes) == sorted(CENTRES)
    for row in result.changes:
        assert np.linalg.norm([row["x_mm"], row["y_mm"], row["z_mm"]] - map_to_follow_up(CENTRES[row["kind"]])) < 3
        expected_ml = abs(np.diff(np.power(RADII[row["kind"]], 3)).item()) * 4.19e-3
        assert row["volume_ml"] == pytest.approx(expected_ml, rel=0.6)
        assert row["location"] in ("periventricular", "juxtacortical", "deep")


def test_the_labels_are_on_the_later_grid_and_agree_with_the_table(result, directories):
    scan, labels = nib.load(directories[1] / "T1.nii.gz"), get_voxels(result.labels)
    assert result.labels.shape == scan.shape and np.allclose(result.labels.affine, scan.affine)
    for row in result.changes:
        indices = np.argwhere(labels == list(CENTRES).index(row["kind"]) + 1)
        assert len(indices) * 0.027 == pytest.approx(row["volume_ml"]) == result.report[f"{row['kind']}_ml"]
        assert nib.affines.apply_affine(scan.affine, indices.mean(axis=0))[0] == pytest.approx(row["x_mm"], abs=0.06)


def test_the_changes_account_for_the_difference_between_the_lesion_loads(result):
    report, labels = result.report, get_voxels(result.labels)
    earlier, later = get_voxels(result.earlier_lesions) > 0, get_voxels(result.later_lesions) > 0
    net_ml = report["new_ml"] + report["enlarged_ml"] - report["shrunk_ml"] - report["gone_ml"]
    assert result.earlier_lesion_ml + net_ml == pytest.approx(result.later_lesion_ml)
    assert result.later_lesion_ml == pytest.approx(later.sum() * 0.027)
    assert np.array_equal(later & ~earlier, np.isin(labels, (1, 2))) and np.array_equal(earlier & ~later, labels > 2)
    assert (get_voxels(result.later.labels)[later] > CSF).all()
    assert result.later_lesion_ml == pytest.approx(4.19e-3 * (6**3 + 9**3 + 5**3 + 6**3), rel=0.4)
    lesions = {row["kind"]: result.lesions[row["lesion"] - 1] for row in result.changes}
    assert lesions["new"]["earlier_ml"] == lesions["gone"]["later_ml"] == 0
    assert lesions["enlarged"]["earlier_ml"] > 0 and lesions["shrunk"]["later_ml"] > 0


def test_the_aligned_earlier_scan_matches_the_later_in_position_and_units(result, directories):
    aligned, later = get_voxels(result.earlier_aligned), get_voxels(nib.load(directories[1] / "FLAIR.nii.gz"))
    is_unchanged = ndimage.binary_erosion(later > 0, iterations=3) & (get_voxels(result.labels) == 0)
    assert np.corrcoef(aligned[is_unchanged], later[is_unchanged])[0, 1] > 0.9
    assert np.median(aligned[is_unchanged] / later[is_unchanged]) == pytest.approx(1, abs=0.05)


def test_the_picture_shows_a_left_sided_lesion_on_its_right(result):
    later_panels = np.array_split(np.asarray(result.picture())[:-100], 3, axis=1)[1]
    columns = np.nonzero((later_panels == CHANGE_LEGEND[NEW].colour).all(axis=2))[1]
    assert columns.min() > later_panels.shape[1] / 2


def test_swapping_the_visits_swaps_the_kinds_and_the_signs(result, directories):
    swapped = segment_change(*directories[::-1])
    sides = {row["kind"]: (row["x_mm"] > 0, row["y_mm"] > -30) for row in result.changes}
    assert {OPPOSITE[row["kind"]]: (row["x_mm"] > 0, row["y_mm"] > -30) for row in swapped.changes} == sides
    for name in ("brain_change_percent", "ventricle_change_percent"):
        assert swapped.report[name] == pytest.approx(-result.report[name], abs=0.01)
    negated = {name: -percent for name, percent in result.structure_change_percent.items()}
    assert swapped.structure_change_percent == pytest.approx(negated, abs=0.02)


def test_the_chosen_engine_delineates_the_changes(result, directories):
    other = segment_change(*directories, engine="fcm", clusters=4)
    assert other.report["engine"] == {"name": "FuzzyCMeans", "clusters": 4}
    assert 0.8 < compute_dice(get_voxels(other.labels) > 0, get_voxels(result.labels) > 0) < 1


def test_a_lesion_mask_defines_that_visits_lesions(directories):
    flair = nib.load(directories[1] / "FLAIR.nii.gz")
    points = Grid(flair.shape, flair.affine).compute_coordinates().T
    spheres = (STABLE[:3], 6), (CENTRES["enlarged"], 9), (CENTRES["shrunk"], 5)
    mask = np.any([r > np.linalg.norm(points - map_to_follow_up(centre), axis=-1).T for centre, r in spheres], axis=0)
    later = find_study(None, {"FLAIR": flair, "lesion_mask": make_image(np.uint8(mask), flair.affine)})
    pair = build_study_pair(VisitInputs("earlier", find_study(directories[0])), VisitInputs("later", later))
    masked = compare_studies(pair, Settings(), None)
    assert np.array_equal(get_voxels(masked.later_lesions) > 0, mask)
    assert sorted(row["kind"] for row in masked.changes) == ["enlarged", "gone", "shrunk"]


def test_thicker_slices_at_one_visit_change_no_lesion(tmp_path):
    spheres = [(*centre, 3) for centre in CENTRES.values()]
    flair = add_plaques(make_phantom(block=(1, 1, 1)), *spheres, contrasts=["FLAIR"])["FLAIR"]
    thick = make_image(ndimage.uniform_filter1d(get_voxels(flair), 3, axis=2), flair.affine).slicer[:, :, 2::4]
    visits = (write_visit(tmp_path / name, {"FLAIR": scan}) for name, scan in (("thin", flair), ("thick", thick)))
    assert segment_change(*visits).changes == []


def test_contrasts_and_regions_of_one_visit_only_are_left_out_with_a_warning(directories, tmp_path):
    flair = simulate_follow_up(make_visit(0, contrasts=["FLAIR"]), seed=2)["FLAIR"]
    cropped = {"FLAIR": make_image(np.array(get_voxels(flair)[:, :, :36]), flair.affine)}
    unchanged = segment_change(directories[0], write_visit(tmp_path, cropped))
    assert unchanged.changes == [] and unchanged.report["contrasts"] == ["FLAIR"]
    assert 0.6 < unchanged.report["shared_coverage"] < 0.95
    for phrase in ("T1 is left out", "T2 is left out", "of the brain is on both visits' FLAIR"):
        assert any(phrase in warning for warning in unchanged.warnings)


def test_the_sample_pair_gives_its_known_changes():
    sample = segment_change(SAMPLE_DATA / "ms", SAMPLE_DATA / "ms_followup")
    truth = get_voxels(nib.load(SAMPLE_DATA / "ms_followup" / "truth_change.nii.gz"))
    assert sorted(row["kind"] for row in sample.changes) == ["enlarged", "gone", "new", "new", "shrunk"]
    assert min(compute_dice(get_voxels(sample.labels) == kind, truth == kind) for kind in (1, 2, 3, 4)) > 0.6
    assert sample.brain_change_percent == pytest.approx(-1, abs=0.25)


def test_another_person_and_a_mirror_image_are_rejected(directories, tmp_path):
    t1 = make_phantom()["T1"]
    other_person = simulate_follow_up({"T1": t1}, displace=lambda points: 4 * np.sin(np.roll(points, 1, axis=0) / 7))
    with pytest.raises(InputError, match="different people"):
        segment_change(directories[0], write_visit(tmp_path / "other", other_person))
    mirrored = {"T1": make_image(get_voxels(t1)[::-1].copy(), t1.affine)}
    with pytest.raises(InputError, match="mirrored"):
        segment_change(directories[0], write_visit(tmp_path / "mirrored", mirrored))
