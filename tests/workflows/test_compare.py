import json

import nibabel as nib
import numpy as np
import pytest
from phantoms import get_voxels, make_image, make_phantom, reorient_image
from scipy import ndimage
from scipy.spatial.distance import cdist

from brainlvq import InputError, compare_labels
from brainlvq.cli.compare import main
from brainlvq.workflows.compare import compare_cohort


def compute_hd95_by_definition(first, second, voxel_axes):
    outlines = [np.squeeze(region) & ~ndimage.binary_erosion(np.squeeze(region)) for region in (first, second)]
    distances = cdist(*(np.argwhere(outline.reshape(first.shape)) @ voxel_axes.T for outline in outlines))
    return max(np.percentile(distances.min(axis=axis), 95) for axis in (0, 1))


@pytest.mark.parametrize("seed", range(12))
def test_scores_equal_their_definitions(seed):
    rng = np.random.default_rng(seed)
    shape = (24, 19, 1 if seed % 4 == 3 else 11)
    voxel_axes = np.diag(rng.uniform(0.5, 3, 3)) + np.triu(rng.uniform(-0.2, 0.2, (3, 3)), 1) * (seed % 2)
    fields = ndimage.gaussian_filter(rng.normal(size=(2, *shape)), (0, 1.5, 1.5, 1.5))
    first, second = fields > np.quantile(fields, 0.5 if seed < 6 else 0.93, axis=(1, 2, 3), keepdims=True)
    second[:3] = False
    (row,) = compare_labels(
        *(nib.Nifti1Image(a.astype(np.uint8), nib.affines.from_matvec(voxel_axes)) for a in (first, second))
    )
    assert row["dice"] == pytest.approx(2 * (first & second).sum() / (first.sum() + second.sum()))
    assert row["hd95_mm"] == pytest.approx(compute_hd95_by_definition(first, second, voxel_axes), rel=1e-5)
    assert row["volume_ml"] == pytest.approx(first.sum() * np.linalg.det(voxel_axes) / 1000)
    assert row["volume_error_percent"] == pytest.approx(100 * (first.sum() / second.sum() - 1))


def test_storage_order_grid_and_scaling_do_not_change_scores():
    truth = make_phantom("ms")["truth"]
    finer = make_image(
        get_voxels(truth).repeat(3, axis=2),
        truth.affine @ nib.affines.from_matvec(np.diag([1, 1, 1 / 3]), [0, 0, -1 / 3]),
    )
    scaled = nib.Nifti1Image.from_bytes(nib.Nifti1Image(truth.get_fdata(), truth.affine, dtype=np.int16).to_bytes())
    for other in (reorient_image(truth, "PSL"), truth.slicer[1:, 1:, 2:], finer, scaled):
        for rows in (compare_labels(other, truth), compare_labels(truth, other)):
            assert [(row["dice"], row["hd95_mm"]) for row in rows] == [(1, 0)] * 4


def test_labels_beyond_a_cropped_reference_count_unless_scored_within_it():
    truth = make_phantom()["truth"]
    half = truth.slicer[:26]
    assert all(0.6 < row["dice"] < 0.75 for row in compare_labels(truth, half))
    assert all(row["dice"] == 1 for row in compare_labels(truth, half, within_reference=True))


def test_remapping():
    truth = make_phantom("ms")["truth"]
    other = make_image(np.uint8([0, 3, 1, 2, 7])[get_voxels(truth)], truth.affine)
    assert [row["dice"] for row in compare_labels(truth, other, reference_map={3: 1, 1: 2, 2: 3, 7: 4})] == [1] * 4
    (row,) = compare_labels(truth, other, label_map={"*": 1, 4: 0}, reference_map={7: 0, "*": 1})
    assert row["dice"] == 1


def test_lesion_wise_scores():
    predicted, truth = np.zeros((2, 30, 5, 4), np.uint8)
    truth[[1, 5, 7, 20], 1, 1] = 4
    truth[2, 2, 2] = 4  # touches the first by a corner
    predicted[[5, 6, 7, 12, 25], 1, 1] = 4  # one covers two, and two are false
    (row,) = compare_labels(make_image(predicted, np.eye(4)), make_image(truth, np.eye(4)))
    assert (row["lesions"], row["reference_lesions"]) == (3, 4)
    assert [row[f"lesion_{key}"] for key in ("precision", "recall", "f1")] == pytest.approx([1 / 3, 1 / 2, 0.4])


def test_absent_label_has_undefined_scores():
    healthy, ms = make_phantom()["truth"], make_phantom("ms")["truth"]
    (missed,), (neither,) = compare_labels(healthy, ms, only=[4]), compare_labels(healthy, healthy, only=[4])
    assert [missed[key] for key in ("dice", "hd95_mm", "lesion_f1", "volume_error_percent")] == [0, None, 0, -100]
    assert [neither[key] for key in ("dice", "hd95_mm", "lesion_f1", "volume_error_percent")] == [None] * 4


def test_invalid_inputs_are_rejected():
    truth = make_phantom()["truth"]
    with pytest.raises(InputError, match="reference image: not a label map"):
        compare_labels(truth, make_image(get_voxels(truth) / 4, truth.affine))
    with pytest.raises(InputError, match="do not overlap"):
        compare_labels(truth, make_image(get_voxels(truth), nib.affines.from_matvec(np.eye(3), [900, 0, 0])))
    with pytest.raises(InputError, match="an integer"):
        compare_labels(truth, truth, label_map={1: -1})


def test_command_prints_each_format(tmp_path, capsys):
    truth = make_phantom("ms")["truth"]
    paths = [str(tmp_path / name) for name in ("dseg.nii.gz", "lesions.nii")]
    truth.to_filename(paths[0])
    make_image((get_voxels(truth) == 4).astype(np.uint8), truth.affine).to_filename(paths[1])
    assert main(paths) == 0
    assert "--map-reference 1=4" in capsys.readouterr().err
    remapped = [*paths, "--map-reference", "1=4", "--only", "4"]
    assert main(remapped) == 0
    assert "Lesion-wise F1 1.000" in capsys.readouterr().out
    assert main([*remapped, "--format", "json"]) == 0
    assert json.loads(capsys.readouterr().out)[0]["dice"] == 1
    assert main([*remapped, "--format", "tsv"]) == 0
    assert capsys.readouterr().out.splitlines()[1].startswith("4\tlesion\t1\t0\t")
    assert main([paths[0], "absent.nii"]) == 2


def write_rods(path, lengths, names=None):
    """Write a 1 cm label image in which label k is a rod of lengths[k] voxels, and optionally its label table."""
    labels = np.zeros((12, 2 * len(lengths), 3), np.uint8)
    for row, (label, length) in enumerate(lengths.items()):
        labels[:length, 2 * row, 1] = label
    path.parent.mkdir(parents=True, exist_ok=True)
    make_image(labels, np.diag([10, 10, 10, 1])).to_filename(path)
    if names:
        rows = "".join(f"{label}\t{name}\n" for label, name in names.items())
        path.with_name(path.name.split(".")[0] + ".tsv").write_text(f"index\tname\n{rows}")
    return path


def test_names_come_from_the_adjacent_table(tmp_path):
    def get_names(*paths, **options):
        return [row["name"] for row in compare_labels(*paths, **options)]

    parts = write_rods(tmp_path / "parts.nii.gz", {1: 3, 2: 4, 3: 5}, {1: "core", 2: "oedema", 3: "enhancing"})
    unnamed = write_rods(tmp_path / "manual.nii", {1: 3, 2: 4, 3: 5})
    assert get_names(parts, unnamed) == get_names(unnamed, nib.load(parts)) == ["core", "oedema", "enhancing"]
    assert get_names(parts, unnamed, label_map={3: 1}, reference_map={3: 1}) == ["core + enhancing", "oedema"]
    assert get_names(parts, unnamed, label_map={"*": 4}, reference_map={"*": 4}) == ["lesion"]
    assert get_names(unnamed, unnamed) == ["CSF", "GM", "WM"]
    numbered = write_rods(tmp_path / "aseg.nii", {2: 3, 41: 4})
    assert get_names(numbered, numbered) == [None, None]


def test_label_4_of_structures_is_not_scored_as_lesions(tmp_path):
    path = write_rods(tmp_path / "structures.nii.gz", {4: 3}, {4: "Left-Lateral-Ventricle"})
    (row,), (overridden,) = compare_labels(path, path), compare_labels(path, path, lesion_label=4)
    assert (row["name"], row["lesion_f1"], overridden["lesion_f1"]) == ("Left-Lateral-Ventricle", None, 1)


def test_cohort_scores_equal_their_definitions(tmp_path, capsys):
    lengths, expected = np.array([4, 9, 6, 0]), np.array([5, 8, 3, 0])
    pairs = {
        study: (
            write_rods(tmp_path / "results [1]" / study / f"{study}_dseg.nii.gz", {1: length, 2: 2}),
            write_rods(tmp_path / "manual" / f"{study}.nii.gz", {1: expected_length, 2: 2}),
        )
        for study, length, expected_length in zip("abcd", lengths, expected, strict=True)
    }
    first, second = compare_cohort(pairs, only=iter([1, 2]))
    dice = 2 * np.minimum(lengths, expected)[:3] / (lengths + expected)[:3]
    assert (first["studies"], first["worst_study"], second["studies"]) == (3, "c", 4)
    assert [first["dice"], first["worst_dice"]] == pytest.approx([dice.mean(), dice.min()])
    assert first["volume_bias_percent"] == pytest.approx(100 * np.mean(lengths[:3] / expected[:3] - 1))
    assert first["volume_correlation"] == pytest.approx(np.corrcoef(lengths, expected)[0, 1])
    assert second["volume_correlation"] is None

    write_rods(tmp_path / "manual/failed.nii.gz", {1: 2})
    patterns = [f"{tmp_path}/results [1]/{{study}}/{{study}}_dseg.nii.gz", f"{tmp_path}/manual/{{study}}.nii.gz"]
    assert main([*patterns, "--cohort", "--format", "json"]) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out) == [first, second]
    assert "lack of the labels: failed" in printed.err
    assert main([*patterns, "--cohort"]) == 0
    assert "Bias %" in capsys.readouterr().out
    assert main([patterns[0], str(pairs["a"][1]), "--cohort"]) == 2
    assert "must contain {study}" in capsys.readouterr().err
