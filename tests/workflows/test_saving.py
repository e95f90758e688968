"""Matching a study's inputs and settings to the results in its output directory."""

import json
import os
import shutil

import nibabel as nib
import pytest
from phantoms import get_scan_keywords, get_voxels, make_image, make_phantom, read_files, write_study

from brainlvq import ExistingResultsError, InputError, Settings, segment_volume
from brainlvq.io.discovery.search import find_study
from brainlvq.io.discovery.study import Study
from brainlvq.workflows.study import segment_to_directory

STUDY = make_phantom(block=(3, 3, 3))
SETTINGS = Settings(plain=True, clusters=3)


def run_study(directory, out, settings=SETTINGS, overwrite=False, progress=None, **sources):
    return segment_to_directory(find_study(directory, sources), out, settings, overwrite=overwrite, progress=progress)


def add_scan(directory, name, contrast="T1"):
    """Write a scan whose bytes differ from every other's."""
    make_phantom(block=(3, 3, 3), noise=6, seed=len(name))[contrast].to_filename(directory / name)
    return directory / name


def remove_passed_over(out):
    """Make the report as 0.1.0 wrote it."""
    report = json.loads((out / "report.json").read_text())
    del report["passed_over"]
    (out / "report.json").write_text(json.dumps(report, indent=2))


@pytest.fixture(scope="module")
def finished_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("finished")
    mask = make_image(get_voxels(STUDY["truth"]).clip(0, 1), STUDY["T1"].affine)
    write_study(root / "in", STUDY | {"mask": mask}, ["T1", "mask"])
    run_study(root / "in", root / "out")
    return root


@pytest.fixture
def scans(finished_root, tmp_path):
    return shutil.copytree(finished_root / "in", tmp_path / "in")


@pytest.fixture
def out(finished_root, tmp_path):
    return shutil.copytree(finished_root / "out", tmp_path / "out")


def test_finished_results_of_moved_scans_are_kept_without_work(scans, out):
    expected = {path: path.stat().st_mtime_ns for path in out.iterdir()}
    saved = run_study(scans, out, progress=pytest.fail)
    assert (saved.status, saved.result) == ("kept", None)
    assert {path: path.stat().st_mtime_ns for path in out.iterdir()} == expected


def test_images_in_memory_are_recognised_again(tmp_path):
    for expected in ("done", "kept"):
        result = segment_volume(**get_scan_keywords(make_phantom(block=(3, 3, 3))), settings=SETTINGS)
        assert result.save(tmp_path).status == expected


def test_other_inputs_or_settings_are_rejected_without_work(scans, out):
    expected = read_files(out)
    with pytest.raises(ExistingResultsError, match="seed=0, not 1"):
        run_study(scans, out, SETTINGS.updated(seed=1), progress=pytest.fail)
    add_scan(scans, "T1.nii.gz")
    with pytest.raises(ExistingResultsError, match="another T1"):
        run_study(scans, out, progress=pytest.fail)
    add_scan(scans, "t1ce.nii")
    with pytest.raises(ExistingResultsError, match=r"from T1 \+ mask, not T1 \+ T1c"):
        run_study(scans, out, progress=pytest.fail)
    with pytest.raises(InputError, match="absent"):
        run_study(scans, out, overwrite=True, T2=out / "absent.nii")
    assert read_files(out) == expected


def test_input_in_output_directory_is_never_lost(scans, out):
    mask = out / "desc-brain_mask.nii.gz"
    content = mask.read_bytes()
    assert (out / run_study(scans, out, overwrite=True, mask=mask).backups[mask.name]).read_bytes() == content


def test_unreadable_edit_is_rejected(scans, out):
    nib.save(STUDY["truth"], out / "dseg.nii.gz")
    os.truncate(out / "dseg.nii.gz", 900)
    with pytest.raises(ExistingResultsError, match="truncated"):
        run_study(scans, out)


def test_edit_is_recounted_if_study_cannot_be_segmented_again(scans, out, monkeypatch):
    def reject_scans(*arguments):
        raise InputError("the scans are rejected")

    monkeypatch.setattr("brainlvq.segment.pipeline.run_pipeline", reject_scans)
    nib.save(make_image(get_voxels(STUDY["truth"]).clip(0, 1), STUDY["T1"].affine), out / "dseg.nii.gz")
    expected, saved = read_files(out), run_study(scans, out)
    assert (saved.status, saved.is_outdated, saved.volumes_ml["GM"]) == ("edited", True, 0)
    assert saved.warnings[-1].endswith("edited labels: the scans are rejected") and read_files(out) == expected


@pytest.mark.parametrize("change", ["t1ce.nii", "T1_senza_mdc.nii", "T1_KONTRAST.nii.gz", "unusable"])
def test_results_without_passed_over_stay_finished_beside_other_scans(scans, out, change):
    remove_passed_over(out)
    if change == "unusable":
        (scans / "t1ce.nii").touch()
    elif "KONTRAST" in change:  # 0.1.0 used it as the T1
        (scans / "T1.nii.gz").rename(scans / change)
    else:
        add_scan(scans, change)
    expected, saved = read_files(out), run_study(scans, out)
    assert "were made from T1 + mask, and this version would" in saved.warnings[-1] and read_files(out) == expected


def test_results_without_passed_over_do_not_match_named_or_changed_scan(scans, out):
    remove_passed_over(out)
    with pytest.raises(ExistingResultsError, match="made from"):
        run_study(scans, out, T1c=add_scan(scans, "t1ce.nii"))
    add_scan(scans, "T1.nii.gz")
    with pytest.raises(ExistingResultsError, match="made from"):
        run_study(scans, out)


@pytest.mark.parametrize("cause", ["empty", "every voxel", "same image"])
def test_unusable_post_contrast_scan_is_passed_over_until_replaced(scans, out, cause):
    path = scans / "t1ce.nii"
    scale = 2 if cause == "same image" else 0
    path.touch() if cause == "empty" else make_image(scale * get_voxels(STUDY["T1"]), STUDY["T1"].affine).to_filename(
        path
    )
    with pytest.raises(InputError, match=cause) as raised:
        segment_volume(scans, t1c=path)
    assert raised.value.inputs["T1c"] == str(path)
    report = run_study(scans, out, overwrite=True).report
    (entry,) = report["passed_over"]
    assert list(report["inputs"]) == ["T1", "mask"] and entry["name"] == str(path) and cause in entry["reason"]
    assert run_study(scans, out).status == "kept"
    add_scan(scans, path.name)
    with pytest.raises(ExistingResultsError):
        run_study(scans, out)


def test_invalid_output_directory_is_rejected_before_any_work(tmp_path, marked_files):
    (tmp_path / "file").write_text("mine")
    for out, prefix in [(tmp_path / "file", ""), (tmp_path / "file" / "below", ""), (tmp_path, "../")]:
        with pytest.raises(InputError):
            segment_to_directory(Study(marked_files, prefix), out, Settings(), progress=pytest.fail)


@pytest.mark.parametrize("path", ["", "a\0b", None])
def test_invalid_path_never_means_working_directory(tmp_path, monkeypatch, marked_result, path):
    monkeypatch.chdir(tmp_path)
    for call in (marked_result.save, segment_volume, lambda path: segment_volume(t1=path)):
        with pytest.raises(InputError, match=r"must be a path|give a study "):
            call(path)
    assert not list(tmp_path.iterdir())


def test_output_directory_may_start_with_tilde(tmp_path, monkeypatch, marked_result):
    monkeypatch.chdir(tmp_path)
    marked_result.save("~no such user")
    assert (tmp_path / "~no such user/dseg.nii.gz").is_file()
