"""One BIDS batch with every output option: its validity, and the cohort's tables."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from pathspec import GitIgnoreSpec
from phantoms import make_phantom, write_study

from brainlvq import segment_batch
from brainlvq.io.writers.batch_files import GROUP_MASK, GROUP_MEAN

SUFFIXES = {"T1": "acq-fast_run-2_T1w", "FLAIR": "FLAIR"}
OPTIONS = dict.fromkeys(["probabilities", "corrected", "template", "filled", "cortex", "dicom"], True)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """The raw dataset, its derivatives and the batch's rows. The second participant's scan is empty."""
    raw = tmp_path_factory.mktemp("raw")
    images = {
        f"sub-01_ses-1_{suffix}": make_phantom("ms", block=(3, 3, 3))[contrast] for contrast, suffix in SUFFIXES.items()
    }
    write_study(raw / "sub-01/ses-1/anat", images, images)
    (raw / "sub-02/anat").mkdir(parents=True)
    (raw / "sub-02/anat/sub-02_T1w.nii").touch()
    (raw / "dataset_description.json").write_text('{"Name": "x", "BIDSVersion": "1.10.0"}')
    (raw / "participants.tsv").write_text(
        "participant_id\tsurname\tage\tsex\tz\nsub-01\tQuillfeather\t61.5\tF\t-1.5\nsub-02\tSmith\tn/a\tM\t2\n"
    )
    (raw / "sub-01/sub-01_sessions.tsv").write_text("session_id\tacq_time\nses-1\t1987-06-05T10:00:00\n")
    out = raw / "derivatives/brainlvq"
    return raw, out, segment_batch(raw, out, jobs=1, covariate="z", **OPTIONS)


def test_derivatives_pass_validator(dataset):
    _, out, rows = dataset
    assert [(row["participant_id"], row["session_id"], row["status"]) for row in rows] == [
        ("sub-01", "ses-1", "done"),
        ("sub-02", None, "failed"),
    ]
    validator = shutil.which("bids-validator-deno", path=Path(sys.executable).parent)
    run = subprocess.run([validator, str(out), "--json"], capture_output=True, text=True)
    report = json.loads(run.stdout)
    assert [issue for issue in report["issues"]["issues"] if issue["severity"] == "error"] == []
    assert report["summary"]["subjects"] and run.returncode == 0


def test_sidecars_name_sources_and_skull_stripping(dataset):
    raw, out, _ = dataset
    link = json.loads((out / "dataset_description.json").read_text())["DatasetLinks"]["raw"]
    sidecar = json.loads((out / "sub-01/ses-1/anat/sub-01_ses-1_desc-filled_T1w.json").read_text())
    assert [(out / link / uri.removeprefix("bids:raw:")).resolve() for uri in sidecar["Sources"]] == [
        raw / f"sub-01/ses-1/anat/sub-01_ses-1_{suffix}.nii.gz" for suffix in SUFFIXES.values()
    ]
    assert sidecar["SkullStripped"] is True


def test_each_image_inherits_one_sidecar_and_its_own_label_table(dataset):
    out = dataset[1]
    ignored = GitIgnoreSpec.from_lines((out / ".bidsignore").read_text().splitlines())
    paths = [path for path in (out / "sub-01/ses-1/anat").iterdir() if not ignored.match_file(path.name)]

    def list_applicable(image, extension):
        *entities, suffix = image.name.removesuffix(".nii.gz").split("_")
        candidates = [path for path in paths if path.name.endswith(f"_{suffix}.{extension}")]
        return [path for path in candidates if {*path.name.split("_")[:-1]} <= {*entities}]

    for image in (path for path in paths if path.name.endswith(".nii.gz")):
        assert len(list_applicable(image, "json")) == 1, image
        # Only the tissue labels may inherit the top-level dseg.tsv.
        assert len(list_applicable(image, "tsv")) == ("_desc-" in image.name and "_dseg" in image.name), image
    assert (out / "dseg.tsv").read_text() == (out / "sub-01/ses-1/anat/sub-01_ses-1_dseg.tsv").read_text()
    assert ignored.match_file("sub-01/ses-1/anat/dicom/tissues.dcm")


def test_covariates_reach_every_table_and_other_columns_none(dataset, contents):
    _, out, rows = dataset
    assert [(row["age"], row["sex"], row["z"]) for row in rows] == [(61.5, "F", -1.5), (None, "M", 2)]
    for name in ("volumes.tsv", "structures.tsv", "parcels.tsv"):
        table = pd.read_csv(out / name, sep="\t")
        assert (table.age[0], list(table.sex), list(table.z)) == (61.5, ["F", "M"], [-1.5, 2])
    written = b"".join(contents(out).values())
    assert b"Quillfeather" not in written and b"1987-06" not in written


def test_parcels_table_has_each_studys_volumes_and_thicknesses(dataset):
    out = dataset[1]
    cohort = pd.read_csv(out / "parcels.tsv", sep="\t", index_col="study")
    parcels = pd.read_csv(out / "sub-01/ses-1/anat/sub-01_ses-1_desc-parcels_dseg.tsv", sep="\t", index_col="name")
    assert len(parcels) == 62 and parcels.volume_ml.sum() > 200
    for measure in ("volume_ml", "thickness_mm"):
        columns = [f"{name}_{measure}" for name in parcels.index]
        assert list(cohort.loc["sub-01_ses-1", columns]) == pytest.approx(list(parcels[measure]), nan_ok=True)
        assert cohort.loc["sub-02", columns].isna().all()
    assert cohort["flags"]["sub-01_ses-1"] == f"all: {parcels.flag.iloc[0]}"  # 4.5 mm voxels are too coarse


def test_template_adds_group_images_and_nifti_study_skips_dicom(dataset):
    _, out, rows = dataset
    assert (out / GROUP_MEAN).is_file() and (out / GROUP_MASK).is_file()
    assert [row["template_correlation"] for row in rows] == [1, None]
    assert "segmented without --dicom" in rows[0]["warnings"] and not list(out.rglob("*.dcm"))


def test_overwrite_without_options_removes_their_outputs(dataset, tmp_path, in_process):
    out = shutil.copytree(dataset[1], tmp_path / "out")
    segment_batch(dataset[0], out, plain=True, overwrite=True)
    sidecars = {path.name.removeprefix("sub-01_ses-1_") for path in (out / "sub-01/ses-1/anat").glob("*.json")}
    assert sidecars == {"dseg.json", "desc-brain_mask.json", "report.json"}
    assert "ctx-" not in (out / "parcels.tsv").read_text() and not list(out.glob("*.nii.gz"))
