"""Hand edits of the tissue, tumour and structure images, and the files that follow them."""

import functools
import json
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk
from isal import isal_zlib
from phantoms import get_scan_keywords, get_voxels, make_image, make_phantom, read_files, reorient_image

from brainlvq import InputError, load_result, segment_volume
from brainlvq.io.writers.study_files import (
    LABELS,
    LESION_NUMBERS,
    PARCEL_LABELS,
    STRUCTURE_LABELS,
    TEMPLATE_LABELS,
    THICKNESS,
    TUMOUR_LABELS,
)
from brainlvq.workflows.edits import reject_lesions
from brainlvq.workflows.existing import ResultFiles

VOXEL_ML = 0.027
NEW_LESION = 4, np.s_[32:35, 28:31, 34:37]  # in the right hemisphere's white matter
CORNER_LESION = 4, np.s_[:2, :2, :2]  # outside the brain's box


def read_output(out, name):
    if name.endswith(".tsv"):
        return pd.read_csv(out / name, sep="\t")
    return json.loads((out / name).read_text()) if name.endswith(".json") else get_voxels(nib.load(out / name))


def paint_labels(out, *strokes, name=LABELS):
    """Apply (label, index) strokes, and save through ITK as ITK-SNAP and 3D Slicer do."""
    image = sitk.ReadImage(out / name)
    labels = sitk.GetArrayFromImage(image).astype(np.int16).T
    for label, index in strokes:
        labels[index] = label
    edited = sitk.GetImageFromArray(labels.T)
    edited.CopyInformation(image)
    sitk.WriteImage(edited, out / name)
    return labels


def measure_ml(mask):
    return pytest.approx(VOXEL_ML * np.count_nonzero(mask), rel=1e-5)


@pytest.fixture(scope="module")
def original(tmp_path_factory, marked_result):
    out = tmp_path_factory.mktemp("original")
    marked_result.save(out)
    return out


@pytest.fixture
def out(original, tmp_path):
    return shutil.copytree(original, tmp_path / "out")


@pytest.fixture(scope="module")
def tumour_result():
    study = make_phantom("tumour")
    lesion_mask = make_image((get_voxels(study["truth"]) == 4).astype(np.uint8), study["T1"].affine)
    return segment_volume(t1c=study["T1"], lesion_mask=lesion_mask)


@pytest.fixture
def tumour_out(tumour_result, tmp_path):
    tumour_result.save(tmp_path / "tumour")
    return tmp_path / "tumour"


def test_all_files_follow_edit_inside_and_outside_mask(out, original, marked_result):
    strokes = NEW_LESION, CORNER_LESION, (2, np.s_[-1, 30, 25]), (0, np.s_[:, :, 10]), (9, (20, 30, 20))
    labels = paint_labels(out, *strokes)
    edited, automatic = (out / LABELS).read_bytes(), read_output(original, "report.json")
    saved = marked_result.save(out)
    assert saved.status == "edited" and "unknown labels [9]" in saved.warnings[-1]

    volumes_ml = [measure_ml(labels == label) for label in (1, 2, 3, 4)]
    report, lesions = read_output(out, "report.json"), read_output(out, "lesions.tsv")
    assert read_output(out, "volumes.tsv").volume_ml.tolist() == list(report["volumes_ml"].values()) == volumes_ml
    assert read_output(out, "volumes.tsv").fraction_volume_ml.isna().all()
    assert report["lesion_count"] == automatic["lesion_count"] + 2 == len(read_output(out, "desc-lesions_dseg.tsv"))
    assert lesions.volume_ml.tolist() == [measure_ml(read_output(out, LESION_NUMBERS) == n) for n in lesions.lesion]
    is_corner = lesions.lesion == read_output(out, LESION_NUMBERS)[0, 0, 0]
    assert lesions.mean_contrast.isna().tolist() == is_corner.tolist()
    structures, untouched = read_output(out, STRUCTURE_LABELS), labels == read_output(original, LABELS)
    assert np.array_equal(structures > 0, (labels > 0) & (labels < 5))
    assert np.array_equal(structures[untouched], read_output(original, STRUCTURE_LABELS)[untouched])
    assert read_output(out, "desc-structures_dseg.tsv").volume_ml.sum() == measure_ml(structures)
    assert read_files(out)["overlay.png"] != read_files(original)["overlay.png"] and read_files(out)[LABELS] == edited
    for key in ("volumes_ml", "fraction_volumes_ml", "lesion_count", "structure_volumes_ml"):
        assert report["automatic"][key] == automatic[key]


def test_edit_survives_missing_file_resave_and_second_edit_until_undone(out, original, marked_result):
    paint_labels(out, NEW_LESION)
    first, expected = marked_result.save(out), read_files(out)
    (out / "overlay.png").unlink()
    assert marked_result.save(out).status == "edited" and read_files(out) == expected
    reorient_image(nib.load(out / LABELS), "PSL").to_filename(out / LABELS)
    assert marked_result.save(out).labels_sha256 == first.labels_sha256

    (out / LABELS).write_bytes(expected[LABELS])
    paint_labels(out, CORNER_LESION)
    second = marked_result.save(out)
    assert second.lesion_count == first.lesion_count + 1 and second.report["automatic"] == first.report["automatic"]
    shutil.copy(original / LABELS, out)
    assert marked_result.save(out).status == "kept" and read_files(out) == read_files(original)


@pytest.mark.parametrize("variant", ["reordered", "cropped", "new header"])
def test_same_voxels_are_no_edit_whatever_the_storage_or_compressor(out, marked_result, variant, monkeypatch):
    for name in (LABELS, STRUCTURE_LABELS):
        image = make_image(read_output(out, name).astype(np.float32), marked_result.labels.affine)
        box = tuple(slice(indices.min(), indices.max() + 1) for indices in np.nonzero(get_voxels(image)))
        variants = {
            "reordered": reorient_image(image, "LPS"),
            "cropped": image.slicer[box],
            "new header": make_image(get_voxels(image), np.diag([-3.0, -3, 3, 1])),
        }
        variants[variant].to_filename(out / name)
    other_compressor = functools.partial(isal_zlib.compressobj, level=3, wbits=31)
    monkeypatch.setattr(isal_zlib, "compressobj", lambda **_: other_compressor())
    expected, saved = read_files(out), marked_result.save(out)
    assert (saved.status, saved.labels_sha256) == ("kept", saved.report["outputs"][LABELS])
    assert read_files(out) == expected


@pytest.mark.parametrize("geometry", ["oblique", "sheared", "disagreeing", "neither"])
def test_itk_edit_stays_in_place_whatever_the_header(tmp_path, geometry):
    rotation = nib.affines.from_matvec(nib.eulerangles.euler2mat(0.2, -0.1, 0.15), [4, -7, 11])
    shear = nib.affines.from_matvec(np.array([[1, 0, 0], [0, 1, 0.15], [0, 0, 1]]))
    forms = {"oblique": (rotation, rotation), "sheared": (np.eye(4), shear), "disagreeing": (rotation, np.eye(4))}
    image = reorient_image(make_phantom(block=(3, 3, 3))["T1"], "PSL" if geometry == "oblique" else "LAS")
    qform, sform = (None, None) if geometry == "neither" else (form @ image.affine for form in forms[geometry])
    image.set_qform(qform, "unknown" if qform is None else "scanner")
    image.set_sform(sform, "unknown" if sform is None else "mni")
    result = segment_volume(t1=image, plain=True, clusters=3, filled=True)
    result.save(tmp_path)
    labels = paint_labels(tmp_path, (4, np.s_[10:13, 18:21, 20:23]))
    assert result.save(tmp_path).volumes_ml["GM"] == pytest.approx(np.count_nonzero(labels == 2) * 4.5**3 / 1000)
    assert np.array_equal(read_output(tmp_path, "desc-filled_T1w.nii.gz") != get_voxels(image), labels == 4)


def test_changed_table_is_backed_up(out, marked_result):
    paint_labels(out, NEW_LESION)
    (out / "lesions.tsv").write_text("lesion\tmine\n1\tyes\n")
    assert "kept as kept1-lesions.tsv" in marked_result.save(out).warnings[-1]
    assert read_output(out, "kept1-lesions.tsv").mine.tolist() == ["yes"]
    assert len(read_output(out, "lesions.tsv")) == len(marked_result.lesions) + 1


@pytest.mark.parametrize("name", [LABELS, STRUCTURE_LABELS])
def test_all_zero_image_gives_warning_and_keeps_figures(out, marked_result, name):
    paint_labels(out, (0, np.s_[:]), name=name)
    expected, saved = read_files(out), marked_result.save(out)
    assert (saved.status, saved.volumes_ml) == ("kept", marked_result.volumes_ml)
    assert f"{name} was saved without any of its labels" in saved.warnings[-1] and read_files(out) == expected


def test_export_of_lesions_alone_gives_warning(out, marked_result):
    paint_labels(out, (0, read_output(out, LABELS) != 4))
    assert "the edited labels cover" in marked_result.save(out).warnings[-1]


def test_tumour_edit_reaches_tables_and_tissue_labels_until_undone(tumour_out, tumour_result):
    out, expected = tumour_out, read_files(tumour_out)
    original_hash, parts = tumour_result.save(out).labels_sha256, read_output(out, TUMOUR_LABELS)
    parts = paint_labels(out, (1, parts > 0), name=TUMOUR_LABELS)
    saved = tumour_result.save(out)
    assert saved.status == "edited" and saved.labels_sha256 != original_hash
    assert read_output(out, "desc-tumour_dseg.tsv").volume_ml.tolist() == [measure_ml(parts), 0, 0]
    assert read_files(out)[LABELS] == expected[LABELS]

    top_slices = np.s_[:, :, round(np.nonzero(parts)[2].mean()) :]
    parts = paint_labels(out, (0, top_slices), (3, NEW_LESION[1]), name=TUMOUR_LABELS)
    edited, saved = (out / TUMOUR_LABELS).read_bytes(), tumour_result.save(out)
    assert np.array_equal(read_output(out, LABELS) == 4, parts > 0)
    assert np.array_equal(read_output(out, LABELS) > 0, get_voxels(tumour_result.labels) > 0)
    is_erased = (get_voxels(tumour_result.labels) == 4) & (parts == 0)
    assert np.mean(read_output(out, LABELS)[is_erased] == 3) > 0.5  # the tumour lies mostly in white matter
    assert saved.volumes_ml["lesion"] == saved.report["lesion_summary"]["mass_ml"] == measure_ml(parts)
    assert read_output(out, "lesions.tsv").enhancing_ml.sum() == measure_ml(parts == 3)
    assert saved.report["automatic"]["lesion_summary"] == tumour_result.lesion_summary
    assert (out / TUMOUR_LABELS).read_bytes() == edited and not list(out.glob("kept*"))

    (out / TUMOUR_LABELS).write_bytes(expected[TUMOUR_LABELS])
    assert tumour_result.save(out).status == "kept" and read_files(out) == expected


def test_structure_edit_reaches_tables_and_survives_later_tissue_edit(out, marked_result):
    is_cleared = read_output(out, STRUCTURE_LABELS) == 18
    structures = paint_labels(out, (53, NEW_LESION[1]), (0, is_cleared), name=STRUCTURE_LABELS)
    edited, saved = (out / STRUCTURE_LABELS).read_bytes(), marked_result.save(out)
    assert saved.status == "edited" and (out / STRUCTURE_LABELS).read_bytes() == edited
    assert (read_output(out, LABELS)[NEW_LESION[1]] == 2).all() and read_output(out, LABELS)[is_cleared].all()
    assert saved.volumes_ml["GM"] == measure_ml(read_output(out, LABELS) == 2)

    paint_labels(out, CORNER_LESION)
    for report in (saved.report, marked_result.save(out).report):
        assert report["structure_volumes_ml"]["Right-Hippocampus"] == measure_ml(structures == 53)
        assert report["structure_volumes_ml"]["Left-Amygdala"] == 0
    assert read_output(out, STRUCTURE_LABELS)[0, 0, 0] in (25, 57)
    assert (out / f"kept1-{STRUCTURE_LABELS}").read_bytes() == edited


def test_simultaneous_tissue_and_tumour_edits_both_count(tumour_out, tumour_result):
    paint_labels(tumour_out, CORNER_LESION)
    parts = paint_labels(tumour_out, (3, NEW_LESION[1]), name=TUMOUR_LABELS)
    edited, saved = (tumour_out / LABELS).read_bytes(), tumour_result.save(tumour_out)
    assert saved.volumes_ml["lesion"] == pytest.approx(VOXEL_ML * (np.count_nonzero(parts) + 8))
    assert (tumour_out / f"kept1-{LABELS}").read_bytes() == edited


@pytest.mark.parametrize("is_applied", [False, True])
def test_overwrite_keeps_every_edited_image(tumour_out, tumour_result, is_applied):
    expected = read_files(tumour_out)
    paint_labels(tumour_out, CORNER_LESION)
    paint_labels(tumour_out, (1, read_output(tumour_out, TUMOUR_LABELS) > 0), name=TUMOUR_LABELS)
    backups = {f"kept1-{name}": read_files(tumour_out)[name] for name in (LABELS, TUMOUR_LABELS)}
    if is_applied:
        tumour_result.save(tumour_out)
    saved = tumour_result.save(tumour_out, overwrite=True)
    assert saved.status == "done" and read_files(tumour_out) == expected | backups
    assert all(f"kept as {name}" in " ".join(saved.warnings) for name in backups)


def test_kill_at_any_step_of_applying_edit_loses_nothing(tumour_out, tumour_result, tmp_path, monkeypatch):
    paint_labels(tumour_out, (0, np.s_[:, :, 36:]), (3, NEW_LESION[1]), name=TUMOUR_LABELS)
    states, replace = [], Path.replace

    def copy_and_replace(source, target):
        states.append(shutil.copytree(tumour_out, tmp_path / str(len(states))))
        replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copy_and_replace)
        tumour_result.save(tumour_out)
    assert len(states) > 5
    for state in states:
        tumour_result.save(state)
        assert read_files(state) == read_files(tumour_out), state


def test_rejected_lesion_becomes_edit_only_on_reviewed_labels(out, marked_result):
    files, automatic_hash = ResultFiles(out), marked_result.save(out).labels_sha256
    labels = paint_labels(out, NEW_LESION)
    assert not reject_lesions(files, [1], automatic_hash)  # the edit is newer than the review
    reviewed, edited = marked_result.save(out), (out / LABELS).read_bytes()
    assert not reject_lesions(files, [1], automatic_hash)
    with pytest.raises(InputError, match="no lesion 99"):
        reject_lesions(files, [1, 99], reviewed.labels_sha256)

    labels[read_output(out, LESION_NUMBERS) == 1] = 3  # the marker, in white matter
    assert reject_lesions(files, [1], reviewed.labels_sha256)
    saved = marked_result.save(out)
    assert (saved.status, saved.lesion_count) == ("edited", reviewed.lesion_count - 1)
    assert np.array_equal(read_output(out, LABELS), labels) and (out / f"kept1-{LABELS}").read_bytes() == edited
    assert saved.report["automatic"]["volumes_ml"] == marked_result.volumes_ml
    assert not reject_lesions(files, [1], reviewed.labels_sha256)


def test_edit_without_flair_reaches_lesions_cortex_and_template(tmp_path):
    result = segment_volume(t1=get_scan_keywords(make_phantom())["t1"], template=True, cortex=True)
    result.save(tmp_path)
    is_precentral = read_output(tmp_path, PARCEL_LABELS) == 1024
    assert np.array_equal(read_output(tmp_path, THICKNESS), get_voxels(result.thickness)) and is_precentral.any()
    paint_labels(tmp_path, NEW_LESION, (1, is_precentral))
    saved = result.save(tmp_path)
    assert (saved.lesion_count, saved.report["automatic"]["lesion_count"]) == (1, None)
    assert read_output(tmp_path, "lesions.tsv").side.tolist() == ["right"]
    assert np.count_nonzero(read_output(tmp_path, TEMPLATE_LABELS) == 4) / 1000 == pytest.approx(
        27 * VOXEL_ML * np.linalg.det(result.transform.matrix), rel=0.5
    )
    parcels = read_output(tmp_path, "desc-parcels_dseg.tsv").set_index("name")
    assert len(parcels) == 62 and parcels.volume_ml["ctx-lh-precentral"] < 0.2 * parcels.volume_ml["ctx-rh-precentral"]
    assert not read_output(tmp_path, PARCEL_LABELS)[is_precentral].any()
    assert load_result(tmp_path).template.thickness.shape == (193, 229, 193)
    assert "probseg images are still the automatic ones" in saved.warnings[-1]
