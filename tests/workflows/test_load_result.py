"""`load_result`, and the results that earlier releases wrote; see tests/stored/README.md."""

import json
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from phantoms import get_voxels, make_image, read_files, reorient_image

import brainlvq
from brainlvq import InputError, Settings, load_result
from brainlvq.cli.volume import main

STORED = Path(__file__).parents[1] / "stored"
# The output directory, its scans and its status.
STUDIES = [
    ("0.1.0/batch/kept", "0.1.0/scans", "kept"),
    ("0.2.0/batch/p01/visit1", "0.2.0/studies/p01/visit1", "kept"),
    ("0.2.0/batch/p02", "0.2.0/studies/p02", "edited"),
]
IMAGES = {
    "labels": "dseg.nii.gz",
    "mask": "desc-brain_mask.nii.gz",
    "clusters": "desc-clusters_dseg.nii.gz",
    "structures": "desc-structures_dseg.nii.gz",
    "lesion_numbers": "desc-lesions_dseg.nii.gz",
    "tumour": "desc-tumour_dseg.nii.gz",
    "filled": "desc-filled_T1w.nii.gz",
}
TABLES = {
    "lesions": "lesions.tsv",
    "structure_table": "desc-structures_dseg.tsv",
    "tumour_table": "desc-tumour_dseg.tsv",
}


def rerun_study(out, scans):
    return main([str(STORED / scans), "-o", str(out), "--settings", str(STORED / scans[:5] / "settings.json")])


def read_report(out):
    return json.loads((out / "report.json").read_text())


def test_dir_lists_api():
    assert dir(brainlvq) == sorted(brainlvq.__all__) and all(hasattr(brainlvq, name) for name in dir(brainlvq))


@pytest.mark.parametrize(("release", "expected"), [("0.1.0", {}), ("0.2.0", {"template": True})])
def test_stored_settings_load(release, expected):
    assert Settings.load(STORED / release / "settings.json") == Settings(seed=3, **expected)


@pytest.mark.parametrize(("directory", "scans", "status"), STUDIES)
def test_stored_result_loads_whole(directory, scans, status):
    out = STORED / directory
    result, report = load_result(out), read_report(out)
    assert result.settings == Settings.load(STORED / scans[:5] / "settings.json")
    for key, value in report.items():
        assert value.items() <= result.report[key].items() if isinstance(value, dict) else value == result.report[key]
    for member, name in IMAGES.items():
        image = getattr(result, member)
        assert (
            np.array_equal(get_voxels(image), get_voxels(nib.load(out / name)))
            if (out / name).exists()
            else image is None
        )
    for member, name in TABLES.items():
        if (out / name).exists():
            expected = pd.read_csv(out / name, sep="\t").astype(object)
            assert getattr(result, member) == expected.where(expected.notna(), None).to_dict("records")
    assert result.volumes_ml["lesion"] == pytest.approx(
        np.count_nonzero(get_voxels(result.labels) == 4) * 4.5**3 / 1000
    )
    assert result.overlay().width > 0 and result.probabilities == {}
    assert list(result.template.modulated) == ["GM", "WM"] if result.settings.template else result.template is None


@pytest.mark.parametrize(("directory", "scans", "status"), STUDIES)
def test_stored_result_stays_finished_even_if_resaved(tmp_path, capsys, directory, scans, status):
    out = shutil.copytree(STORED / directory, tmp_path / "out")
    assert rerun_study(out, scans) == 0 and read_files(out) == read_files(STORED / directory)
    image = nib.load(out / "dseg.nii.gz")
    reorient_image(make_image(get_voxels(image).astype(np.int16), image.affine), "LPS").to_filename(out / "dseg.nii.gz")
    expected = read_files(out)
    assert rerun_study(out, scans) == 0 and read_files(out) == expected
    assert capsys.readouterr().out.count("edited by hand") == 2 * (status == "edited")


def test_stored_edit_that_was_never_applied_keeps_automatic_figures(tmp_path):
    out = shutil.copytree(STORED / "0.1.0/batch/edited", tmp_path / "out")
    original, automatic, lesions = read_files(out), read_report(out), load_result(out).lesions
    assert rerun_study(out, "0.1.0/scans") == 0
    changed_names = {name for name, content in read_files(out).items() if content != original.get(name)}
    assert changed_names == {"lesions.tsv", "overlay.png", "report.json", "volumes.tsv"}
    result = load_result(out)
    assert [row["volume_ml"] for row in result.lesions] == [2.916, 0.729] and result.volumes_ml["lesion"] == 3.645
    restored = result.report | result.report["automatic"] | {"settings": automatic["settings"]}
    assert automatic.items() <= restored.items() and restored["lesions"] == lesions


def test_stored_edit_extends_to_tumour_and_survives_overwrite(tmp_path):
    out = shutil.copytree(STORED / "0.2.0/batch/p02", tmp_path / "out")
    expected, image = read_report(out), nib.load(out / "desc-tumour_dseg.nii.gz")
    make_image(get_voxels(image).clip(0, 1), image.affine).to_filename(out / "desc-tumour_dseg.nii.gz")
    edited = read_files(out)
    assert "run the command again" in load_result(out).warnings[-1]
    assert rerun_study(out, "0.2.0/studies/p02") == 0
    report = read_report(out)
    assert report["lesion_summary"]["non_enhancing_ml"] == expected["lesion_summary"]["mass_ml"]
    for key in ("volumes_ml", "structure_volumes_ml"):
        assert report[key] == pytest.approx(expected[key])
    assert expected["automatic"].items() <= report["automatic"].items()

    copy = tmp_path / "copy"
    assert load_result(out).save(copy, prefix="sub-02_").status == "edited"
    assert load_result(copy).lesions == load_result(out).lesions
    saved = load_result(STORED / "0.1.0/batch/kept").save(out, overwrite=True)
    assert {name: read_files(out)[backup] for name, backup in saved.backups.items()} == {
        name: edited[name] for name in ("dseg.nii.gz", "desc-tumour_dseg.nii.gz")
    }


def test_loaded_result_equals_computed_one(tmp_path, marked_result):
    marked_result.save(tmp_path, prefix="sub-01_")
    loaded = load_result(tmp_path)
    assert {name for name in dir(loaded) if name[0] != "_"} == {name for name in dir(marked_result) if name[0] != "_"}
    for member in ("volumes_ml", "lesion_summary", "icv_ml", "coverage", "warnings", "settings"):
        assert getattr(loaded, member) == getattr(marked_result, member)
    assert loaded.lesions == [pytest.approx(row) for row in marked_result.lesions]
    assert np.array_equal(get_voxels(loaded.structures), get_voxels(marked_result.structures))
    with pytest.raises(InputError, match="saved images"):
        loaded.probability("GM")

    marked_result.save(tmp_path, prefix="sub-02_")
    with pytest.raises(InputError, match="choose one with prefix"):
        load_result(tmp_path)
    (tmp_path / "sub-02_lesions.tsv").unlink()
    with pytest.raises(InputError, match=r"sub-02_lesions\.tsv: is missing"):
        _ = load_result(tmp_path, prefix="sub-02_").lesions


@pytest.mark.parametrize("directory", ["0.2.0/batch", "absent", "README.md"])
def test_directory_without_result_is_rejected(directory):
    with pytest.raises(InputError, match=r"holds no report\.json"):
        load_result(STORED / directory)
