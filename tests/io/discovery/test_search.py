"""Discovery goes by names, so most of these files are empty."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from dicom_files import write_series
from phantoms import get_voxels, make_image, make_phantom, write_study

from brainlvq import InputError
from brainlvq.io.discovery import search
from brainlvq.io.discovery.inputs import select_inputs
from brainlvq.io.discovery.search import find_studies, select_participants
from brainlvq.io.writers.study_files import ALL_NAMES


def touch_files(root, names):
    for name in names.split():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def find_study(*arguments):
    study = search.find_study(*arguments)
    study.validate()
    return study


def get_passed_over(study, root):
    return {Path(entry.name).relative_to(root).as_posix(): entry.reason for entry in study.passed_over}


def get_input_names(study):
    study.validate()
    return {role: path.name for role, path in study.inputs.items()}


def select_all_inputs(root, prefer=(), out=None):
    """Return {study: {role: file name}}, with the error message in place of a failed study's files."""
    selected = {}
    for listing in find_studies(root, out)[0]:
        try:
            selected[listing.name] = get_input_names(select_inputs(listing, prefer, read_masks=False))
        except InputError as error:
            selected[listing.name] = str(error)
    return selected


@pytest.mark.parametrize(
    ("expected", "extra"),
    [
        ("t1.nii T2W.NII.GZ t2_flair.nii.gz", "t1ce.nii T2star.nii x_seg.nii truth.nii localizer.nii T1.json"),
        ("B-001-t1n.nii.gz B-001-t2w.nii.gz B-001-t2f.nii.gz", "B-001-t1c.nii.gz B-001-seg.nii.gz"),
        ("x_mprage.mgz BraTS_001_t2.nii.gz dark-fluid.nii", "._x_mprage.mgz .DS_Store Thumbs.db"),
        ("P14_T2_T1.nii P14_T2_T2.nii P14_T2_FLAIR.nii", "P14_T2_lesion_mask.nii"),
        ("P14_T1_T1.nii P14_T1_T2.nii P14_T1_FLAIR.nii", "P14_T1_T1ce.nii"),
        ("P14_T3_T1.nii P14_T3_T2.nii P14_T3_FLAIR.nii", ""),
        ("P14_T1.nii P14_T2.nii P14_T2_FLAIR.nii", ""),
        ("t1_mprage.nii t2_tse_tra.nii t2_flair_tra.nii", ""),
        ("T1.hdr T2.hdr FLAIR.hdr", "T1.img T2.img FLAIR.img"),
        ("lesion_07_post_T1.nii lesion_07_post_T2.nii lesion_07_post_FLAIR.nii", "lesion_07_post_T1_Gd.nii"),
        ("PD_3_T1.nii PD_3_T2.nii PD_3_FLAIR.nii", ""),
        ("T1.nii T2_to_T1.nii T2_FLAIR.nii", ""),
        ("T1/a.nii T2/b.nii FLAIR/c.nii", "T1_post/d.nii seg/e.nii"),
        ("anat/T1.nii anat/T2.nii anat/FLAIR.nii", "dwi/b0_T2.nii"),
        ("scans/nifti/T1.nii scans/nifti/T2.nii scans/nifti/FLAIR.nii", "labels/drawn.nii"),
        ("T1.nii T2.nii FLAIR.nii", "old/T1.nii"),
    ],
)
def test_study_directory_yields_three_contrasts(tmp_path, expected, extra):
    study = find_study(touch_files(tmp_path, f"{expected} {extra}"))
    assert {role: path for role, path in study.inputs.items() if role != "T1c"} == dict(
        zip(("T1", "T2", "FLAIR"), (tmp_path / name for name in expected.split()), strict=True)
    )
    assert study.prefix == ""
    post_contrast = [
        tmp_path / name for name in extra.split() if re.search("t1ce|t1c|T1_Gd|T1_post", name, re.IGNORECASE)
    ]
    assert [study.inputs.get("T1c")] == (post_contrast or [None])


@pytest.mark.parametrize("names", ["P14_T2_T1.nii", "P14_T1_FLAIR.nii", "t1_flair.nii t2_tse.nii", "pd_t2.nii T1.nii"])
def test_ambiguous_name_is_rejected(tmp_path, names):
    with pytest.raises(InputError, match="ambiguous") as error:
        find_study(touch_files(tmp_path, names))
    assert names.split()[0] in str(error.value)


def test_explicit_source_resolves_ambiguous_name(tmp_path):
    touch_files(tmp_path, "t1_flair.nii t2_tse.nii")
    study = find_study(tmp_path, {"T1": tmp_path / "t1_flair.nii"})
    assert get_input_names(study) == {"T1": "t1_flair.nii", "T2": "t2_tse.nii"}


@pytest.mark.parametrize(
    "duplicates",
    ["sub-01_run-1_T1w.nii sub-01_run-2_T1w.nii", "T1.nii T1_Eq_1.nii", "T1.nii T1.nii.gz", "3_t1.nii 4_t1.nii"],
)
def test_tied_candidates_are_listed_with_option(tmp_path, duplicates):
    touch_files(tmp_path, f"{duplicates} 5_flair.nii")
    with pytest.raises(InputError, match="--t1") as error:
        find_study(tmp_path)
    assert all(name in str(error.value) for name in duplicates.split())
    second = duplicates.split()[1]
    assert get_input_names(find_study(tmp_path, {"T1": tmp_path / second})) == {"T1": second, "FLAIR": "5_flair.nii"}


def test_prefer_selects_run(tmp_path):
    touch_files(tmp_path, "a/run-1_T1.nii a/run-10_T1.nii a/FLAIR.nii b/run-2_T1.nii")
    assert "--prefer run-1" in select_all_inputs(tmp_path)["a"]
    assert select_all_inputs(tmp_path, ["run-1"]) == {
        "a": {"T1": "run-1_T1.nii", "FLAIR": "FLAIR.nii"},
        "b": {"T1": "run-2_T1.nii"},
    }


def test_post_contrast_t1_is_optional(tmp_path):
    study = find_study(touch_files(tmp_path, "t1ce.nii"))
    assert (get_input_names(study), study.optional) == ({"T1c": "t1ce.nii"}, set())
    study = find_study(touch_files(tmp_path, "flair.nii"))
    assert (list(study.inputs), study.optional) == (["T1c", "FLAIR"], {"T1c"})
    assert list(find_study(tmp_path, {"T1": tmp_path / "t1ce.nii"}).inputs) == ["T1", "FLAIR"]
    study = find_study(touch_files(tmp_path, "T1_post_cor.nii"))
    assert get_input_names(study) == {"FLAIR": "flair.nii"} and "--t1c FILE" in study.notes[0]
    assert get_passed_over(study, tmp_path) == dict.fromkeys(
        ["t1ce.nii", "T1_post_cor.nii"], "one of 2 that could be the T1c"
    )
    (tmp_path / "flair.nii").unlink()
    with pytest.raises(InputError, match="2 files could be the T1c"):
        find_study(tmp_path)


def test_passed_over_entries_have_reasons(tmp_path):
    touch_files(tmp_path, "T1.nii T1.nrrd T2.mha T2star.nii x.nii lesion_mask.nii FLAIR.PAR all.zip a.dcm notes.txt")
    touch_files(tmp_path, "old/T1.nii dwi/b0.nii docs/a.txt out/run/T1.nii earlier/report.json earlier/dseg.nii.gz")
    study = find_study(tmp_path, {}, tmp_path / "out/run")
    assert get_input_names(study) == {"T1": "T1.nii", "T2": "T2.mha"}
    assert get_passed_over(study, tmp_path) == {
        "T1.nrrd": "not the chosen T1",
        "T2star.nii": "T2*-weighted",
        "x.nii": "of unknown contrast",
        "lesion_mask.nii": "a mask",
        "FLAIR.PAR": "not in a supported format",
        "all.zip": "a zip beside the study's scans",
        "a.dcm": "DICOM beside the study's scans, as other files here may be",
        **dict.fromkeys(["old", "dwi"], "a subfolder, which is not searched"),
    }
    given = {"lesion_mask": tmp_path / "lesion_mask.nii", "FLAIR": tmp_path / "old/T1.nii"}
    assert not {"lesion_mask.nii", "old"} & get_passed_over(find_study(tmp_path, given), tmp_path).keys()


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("UNIT1 inv-1_MP2RAGE FLAIR", {"T1": "UNIT1", "FLAIR": "FLAIR"}),
        ("UNIT1 T1w", {"T1": "T1w"}),
        (
            "acq-v2_T1w acq-20200131_T2w rec-baseline_FLAIR",
            {"T1": "acq-v2_T1w", "T2": "acq-20200131_T2w", "FLAIR": "rec-baseline_FLAIR"},
        ),
        ("acq-starVIBE_T1w rec-T1reg_FLAIR", {"T1": "acq-starVIBE_T1w", "FLAIR": "rec-T1reg_FLAIR"}),
        ("acq-scout_T1w acq-post_T1w acq-fast_T1w", {"T1": "acq-fast_T1w"}),
        ("ce-gad_T1w ce-gad_T2w ce-gad_FLAIR", {"T1c": "ce-gad_T1w", "T2": "ce-gad_T2w", "FLAIR": "ce-gad_FLAIR"}),
        ("part-phase_T1w part-mag_T1w", {"T1": "part-mag_T1w"}),
    ],
)
def test_bids_contrast_depends_on_suffix_ce_and_part(tmp_path, names, expected):
    touch_files(tmp_path, " ".join(f"sub-01/anat/sub-01_{name}.nii" for name in names.split()))
    assert select_all_inputs(tmp_path) == {"sub-01": {role: f"sub-01_{name}.nii" for role, name in expected.items()}}


def test_post_contrast_scans_group_by_id_in_flat_directory(tmp_path):
    touch_files(tmp_path, "s1_T1.nii s1_Gd_T1.nii s2_T1.nii s2_T1_post.nii s3_T1c.nii")
    roles = {name: list(files) for name, files in select_all_inputs(tmp_path).items()}
    assert roles == {"s1": ["T1", "T1c"], "s2": ["T1", "T1c"], "s3": ["T1c"]}


def test_outputs_are_neither_inputs_nor_passed_over(tmp_path):
    prefixed_names = [Path(name).with_name(f"sub-01_{Path(name).name}").as_posix() for name in ALL_NAMES]
    study = find_study(touch_files(tmp_path, " ".join(["T1.nii", *ALL_NAMES, *prefixed_names])))
    assert (get_input_names(study), study.passed_over) == ({"T1": "T1.nii"}, ())


def test_zips_are_studies_unless_copies(tmp_path):
    root, image = tmp_path / "all", make_image(np.ones((4, 5, 10)), np.eye(4))
    for name in ("P1", "P2"):
        write_series(root / name, image, 1, "T1", "T1", visit=name)
        shutil.make_archive(root / name, "zip", root / name)
    shutil.rmtree(root / "P2")
    shutil.copy(root / "P1.zip", root / "backup.zip")
    touch_files(root, "P1/T1.nrrd")
    listings, (note,) = find_studies(root)
    assert [(listing.name, listing.directory.name, listing.is_dicom) for listing in listings] == [
        ("P1", "P1", True),
        ("P2", "P2.zip", True),
    ]
    assert "backup.zip" in note
    assert list(get_passed_over(select_inputs(listings[0]), root)) == ["P1/T1.nrrd"]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("ses-1/anat/sub-1_ses-1_T1w.nii", "ses-2/anat/sub-1_ses-2_FLAIR.nii"),
        ("baseline/T1.nii", "year2/FLAIR.nii"),
        ("T1/P_T1_T1.nii", "T2/P_T2_FLAIR.nii T2/P_T2_T2.nii"),
        ("x_ses-1_T1w.nii", "x_ses-2_FLAIR.nii"),
        ("T1_visit1.nii", "FLAIR_visit2.nii"),
        ("T1.nii", "FLAIR_followup.nii"),
        ("study1_T1W.nii", "study2_FLAIR.nii"),
        ("20200131_T1.nii", "20210131_FLAIR.nii"),
        ("P14_T1_T1.nii", "P14_T2_T2.nii P14_T2_FLAIR.nii"),
        ("P14_T1_T1.nii", "P14_T2_T2.nii"),
    ],
)
def test_files_pair_within_session_only(tmp_path, first, second):
    subject = touch_files(tmp_path / "sub-1", f"{first} {second}")
    groups = sorted(sorted(files.values()) for files in select_all_inputs(tmp_path).values())
    assert groups == sorted(sorted(name.split("/")[-1] for name in visit.split()) for visit in (first, second))
    with pytest.raises(InputError, match="2 studies or visits"):
        find_study(subject)
    assert list(find_study(subject, {"T1": subject / first}).inputs) == ["T1"]


def test_flat_directory_is_split_by_id(tmp_path):
    touch_files(tmp_path, "IXI2-Guys-T1.nii IXI2-Guys-T2.nii IXI12-HH-T1.nii IXI12-HH-seg.nii")
    assert select_all_inputs(tmp_path) == {
        "IXI2-Guys": {"T1": "IXI2-Guys-T1.nii", "T2": "IXI2-Guys-T2.nii"},
        "IXI12-HH": {"T1": "IXI12-HH-T1.nii"},
    }


def test_bids_names_outputs_and_skips_non_anatomical_data(tmp_path):
    touch_files(
        tmp_path,
        "dataset_description.json sub-01/ses-post/anat/sub-01_ses-post_T1w.nii.gz sub-01/ses-fmri/func/x_bold.nii "
        "sub-01/ses-post/anat/sub-01_ses-post_ce-gad_T1w.nii.gz sub-02/anat/sub-02_T2w.nii sub-03/func/x_bold.nii "
        "derivatives/sub-01/anat/sub-01_T1w.nii stimuli/T1.nii",
    )
    listings = find_studies(tmp_path)[0]
    assert [
        (listing.name, listing.output_subdirectory, listing.prefix, bool(listing.problem)) for listing in listings
    ] == [
        ("sub-01_ses-post", "sub-01/ses-post/anat", "sub-01_ses-post_", False),
        ("sub-02", "sub-02/anat", "sub-02_", False),
        ("sub-03", "sub-03/anat", "sub-03_", True),
    ]
    for directory in ("sub-01", "sub-01/ses-post", "sub-01/ses-post/anat"):
        study = find_study(tmp_path / directory)
        assert get_input_names(study) == {
            "T1": "sub-01_ses-post_T1w.nii.gz",
            "T1c": "sub-01_ses-post_ce-gad_T1w.nii.gz",
        }
        assert study.prefix == "sub-01_ses-post_"


def test_participants_are_selected_with_or_without_sub(tmp_path):
    listings = find_studies(touch_files(tmp_path, "sub-01/a/T1.nii sub-01/b/T1.nii sub-010/T1.nii 007/T1.nii"))[0]
    for label in ("01", "sub-01"):
        assert [listing.name for listing in select_participants(listings, [label])] == ["sub-01/a", "sub-01/b"]
    assert [listing.name for listing in select_participants(listings, ["sub-007", "sub-01/b"])] == ["007", "sub-01/b"]
    with pytest.raises(InputError, match="no participant is called 7;"):
        select_participants(listings, ["01", "7"])


def test_directory_without_usable_scan_keeps_its_row(tmp_path):
    touch_files(tmp_path, "p1/T1.nii p1/labels/x.nii p2/scan.nii other/T1.par docs/notes.txt __MACOSX/p1/T1.nii")
    (tmp_path / "p3").mkdir()
    selected = select_all_inputs(tmp_path)
    assert list(selected) == ["other", "p1", "p2", "p3"]
    assert "scan.nii" in selected["p2"] and "T1.par" in selected["other"] and "no T1" in selected["p3"]


def test_results_and_symlink_cycles_are_not_studies(tmp_path):
    touch_files(tmp_path, "a/T1.nii out/a/T1.nii older/_review/x older/a/T1.nii a/desc-clusters_dseg.tsv")
    touch_files(tmp_path, "a/desc-brain_mask.nii.gz a/desc-corrected_T1w.nii.gz a/own/desc-clusters_dseg.nii.gz")
    (tmp_path / "a" / "up").symlink_to(tmp_path)
    assert select_all_inputs(tmp_path, out=tmp_path / "out") == {"a": {"T1": "T1.nii"}}


@pytest.mark.parametrize(("names", "message"), [("a/T1.nii A/T1.nii", "share"), ("index.html/T1.nii", "own files")])
def test_colliding_output_names_are_rejected(tmp_path, names, message):
    with pytest.raises(InputError, match=message):
        find_studies(touch_files(tmp_path, names))


def test_empty_or_missing_directory_is_rejected(tmp_path):
    for finder in (find_study, find_studies):
        with pytest.raises(InputError, match="no T1, T2, FLAIR or PD"):
            finder(tmp_path)
        with pytest.raises(InputError, match="no such directory"):
            finder(tmp_path / "absent")


@pytest.mark.parametrize(
    ("kind", "labels", "is_used"),
    [("ms", (1, 2, 3, 4), True), ("ms", (4,), False), ("tumour", (4,), False), ("ms", (3,), False)],
)
@pytest.mark.parametrize(("background", "foreground"), [(0, 1), (0.01, 0.99), (2, 255)])
@pytest.mark.parametrize("slices", [slice(None), slice(30, 33)])
def test_file_named_mask_needs_brain_shape(tmp_path, kind, labels, is_used, slices, background, foreground):
    study = {name: image.slicer[:, :, slices] for name, image in make_phantom(kind).items()}
    mask = np.where(np.isin(get_voxels(study["truth"]), labels), foreground, background)
    study["P1_MASK"] = make_image(mask.astype(np.float32), study["T1"].affine)
    write_study(tmp_path, study, ["T1", "P1_MASK"])
    selected = find_study(tmp_path)
    assert ("mask" in selected.inputs) == is_used
    assert bool(selected.notes) != is_used


def test_nested_copies_are_skipped_but_nested_visits_found(tmp_path):
    touch_files(tmp_path, "a/T1.nii a/freesurfer/mri/T1.mgz a/followup/T1.nii b/T1.nii")
    listings, (note,) = find_studies(tmp_path)
    assert [listing.name for listing in listings] == ["a", "a/followup", "b"]
    assert "freesurfer" in note


def test_scan_in_root_hides_no_study(tmp_path):
    touch_files(tmp_path / "top", "T1.nii a/T1.nii b/T1.nii c/scan.nii")
    assert list(select_all_inputs(tmp_path / "top")) == ["a", "b", "c", "top"]


@pytest.mark.parametrize(
    "names",
    ["t1_only/T1.nii flair_only/FLAIR.nii", "T1/T1.nii T2/T2.nii other/T1.nii", "T1/T1.nii T2/T2.nii x/y/T1.nii"],
)
def test_studies_named_like_contrasts_are_not_merged(tmp_path, names):
    assert set(select_all_inputs(touch_files(tmp_path, names))) == {name.rpartition("/")[0] for name in names.split()}


def test_participant_named_like_modality_is_a_study(tmp_path):
    assert list(select_all_inputs(touch_files(tmp_path, "bob/T1.nii bob/pet/T1.nii meg/T1.nii code/run.py"))) == [
        "bob",
        "meg",
    ]


@pytest.mark.parametrize("value", [0, 1])
def test_constant_mask_is_brain_mask_only_if_nonzero(tmp_path, value):
    image = make_phantom()["T1"]
    write_study(
        tmp_path, {"T1": image, "mask": make_image(np.full(image.shape, value, np.uint8), image.affine)}, ["T1", "mask"]
    )
    assert ("mask" in find_study(tmp_path).inputs) == bool(value)


@pytest.mark.parametrize(
    ("path", "participant", "session"),
    [
        ("p02_visit2/T1.nii", "p02", "visit2"),
        ("p02_visit2_T1.nii", "p02", "visit2"),
        ("p02-followup/nifti/T1.nii", "p02", "followup/nifti"),
        ("p02_20240131/T1.nii", "p02", "20240131"),
        ("p02/visit2/T1.nii", "p02", "visit2"),
        ("p02_v1/visit2/T1.nii", "p02_v1", "visit2"),
        ("p_02/T1.nii", "p_02", ""),
    ],
)
def test_visit_suffix_is_split_from_participant(tmp_path, path, participant, session):
    listings = find_studies(touch_files(tmp_path, f"{path} {path.replace('02', '03', 1)}"))[0]
    assert (listings[0].participant, listings[0].session) == (participant, session)
    for label in (participant, listings[0].name, listings[0].name.partition("/")[0]):
        assert select_participants(listings, [label]) == listings[:1]


def test_numbered_series_directories_form_one_study(tmp_path):
    image = make_image(np.ones((4, 5, 10)), np.eye(4))
    for number, contrast in enumerate(("T1", "T2", "FLAIR"), start=2):
        write_series(tmp_path / str(number), image, number, contrast, contrast)
    assert [series.number for series in find_study(tmp_path).inputs.values()] == ["2", "3", "4"]
