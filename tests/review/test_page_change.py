"""Change between visits on the review page, for a BIDS batch."""

import json
import shutil

import numpy as np
import pytest
from browsers import in_every_browser
from phantoms import MARKER_MM, MARKER_RADIUS_MM, make_phantom, write_study
from visits import add_plaques, map_to_follow_up, simulate_follow_up

from brainlvq import segment_batch

PAIR_DIRECTORY = "_change/sub-1/ses-2/anat"


@pytest.fixture(scope="module")
def visits(tmp_path_factory):
    """Participant 1 has moved and has a new lesion, 2 has no FLAIR, and 3 is unreadable."""
    source, directory = tmp_path_factory.mktemp("raw"), tmp_path_factory.mktemp("visits")
    studies = {1: make_phantom(), 2: simulate_follow_up(add_plaques(make_phantom(), (*MARKER_MM, MARKER_RADIUS_MM)))}
    for subject, suffixes in {1: ["T1w", "FLAIR"], 2: ["T1w"], 3: ["T1w"]}.items():
        for session, study in studies.items():
            images = {f"sub-{subject}_ses-{session}_{suffix}": study[suffix.rstrip("w")] for suffix in suffixes}
            write_study(source / f"sub-{subject}/ses-{session}/anat", images, images)
    for path in source.glob("sub-3/*/anat/*"):
        path.write_bytes(b"")
    (source / "dataset_description.json").write_text('{"Name": "x", "BIDSVersion": "1.10.0"}')
    segment_batch(source, directory, change=True, jobs=1)
    return directory


@in_every_browser
def test_key_flips_to_aligned_earlier_visit_at_same_cursor(load_page, visits):
    page = load_page(visits)
    page.open_study("sub-1_ses-2")
    (change,) = page.get_texts("#found-change ol li")
    assert change.startswith("1 new") and page.get_text("#change-summary").startswith("Since sub-1_ses-1: brain volume")
    page.press_keys("d", "o")
    assert page.get_cursor_mm() == pytest.approx(map_to_follow_up(MARKER_MM), abs=4)
    assert page.get_text("#visit-label") == "Later visit: sub-1_ses-2"
    later, captions = page.get_pixels()[..., 0], page.get_texts("figcaption")
    page.press_keys("e")
    page.wait_until(lambda: page.get_text("#visit-label") == "Earlier visit: sub-1_ses-1")
    earlier = page.get_pixels()[..., 0]
    assert page.get_texts("figcaption") == captions and "lesion" not in page.get_text("#readout")
    difference = later - earlier
    assert np.median(difference[later > 250]) > 50 and np.median(np.abs(difference)[later > 0]) < 15
    page.press_keys("e")
    page.wait_until(lambda: np.array_equal(page.get_pixels()[..., 0], later))
    links = page.run_script("return [...document.querySelectorAll('#links a')].map((a) => a.getAttribute('href'))")
    assert len(links) == 6 and all((visits / link).is_file() for link in links)


def test_pair_without_flair_or_failed_pair_shows_no_count(load_page, visits):
    page = load_page(visits)
    page.open_study("sub-2_ses-2")
    assert page.get_text("#found-change summary") == "Change lesions not looked for"
    warnings = json.loads((visits / "_change/sub-2/ses-2/anat/report.json").read_text())["warnings"]
    assert warnings and page.get_texts("#change-warnings li") == warnings
    assert "warning" in page.get_text("tr[aria-current] .chip")
    page.open_study("sub-3_ses-2", wait_for_slices=False)
    assert page.get_text("#found-change summary") == "Change error"
    assert page.get_text("#change-error").startswith("Since sub-3_ses-1: not compared, as")


@pytest.mark.parametrize("name", ["desc-change_dseg.nii.gz", "changes.tsv", "report.json", "script", "unreadable"])
def test_missing_or_unreadable_change_file_is_an_error(load_page, visits, rewrite_page, tmp_path, name):
    directory = shutil.copytree(visits, tmp_path / "copy")
    if name == "script":
        next(directory.glob("_review/sub-1*/change-*.js")).unlink()
    else:
        pair_directory = directory / PAIR_DIRECTORY
        if name == "unreadable":
            (pair_directory / "desc-change_dseg.nii.gz").write_bytes(b"not NIfTI")
        else:
            (pair_directory / name).unlink()
        rewrite_page(directory)
    page = load_page(directory)
    page.open_study("sub-1_ses-2")
    assert page.get_text("#found-change summary") == "Change error"
    assert ("unreadable" if name == "unreadable" else "missing") in page.get_text("#change-error")
