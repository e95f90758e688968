"""The review page's slice viewer and lists of findings."""

import re

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from browsers import in_every_browser
from phantoms import MARKER_MM, MARKER_RADIUS_MM, get_voxels, make_image
from selenium.webdriver import Keys

from brainlvq import segment_batch


def is_coloured(pixels):
    return np.ptp(pixels, axis=2) > 40


def is_lesion_outline(pixels):
    return pixels[..., 0] - pixels[..., 2] > 120


def is_highlight(pixels):
    return np.abs(pixels - (155, 77, 255)).max(axis=2) < 20


def test_every_slice_is_available_and_responds_to_overlay_and_window(page, batch):
    page.open_study("T1 only #é")
    assert is_coloured(page.get_pixels()).mean() > 0.1
    page.press_keys("o")
    scan, start_mm = page.get_pixels(), page.get_cursor_mm()
    assert not is_coloured(scan).any() and scan.mean() > 10
    slice_count = get_voxels(nib.load(batch.directory / "T1 only #é/dseg.nii.gz")).any(axis=(0, 1)).sum()
    assert int(page.find_element("figure.large input").get_attribute("max")) + 1 >= slice_count
    page.press_keys(Keys.RIGHT)
    assert not np.array_equal(page.get_pixels(), scan)
    assert np.subtract(page.get_cursor_mm(), start_mm).tolist() == [0, 0, 3]
    page.press_keys(Keys.LEFT)
    assert np.array_equal(page.get_pixels(), scan)
    page.find_element("#level").send_keys(Keys.END)
    assert page.get_pixels().mean() < scan.mean() / 2
    page.press_keys("0")
    page.wait_until(lambda: np.array_equal(page.get_pixels(), scan))
    page.press_keys("s")
    page.wait_until(lambda: page.get_pixels().shape[1] > 1.3 * scan.shape[1])
    assert not page.get_study_names()


@in_every_browser
def test_left_lesion_is_drawn_to_scale_under_letter_l_and_selected_by_click(page):
    def measure_lesion_width():
        width_px = np.ptp(np.nonzero(is_lesion_outline(page.get_pixels()))[1])
        scale_bar = page.find_element("figure.large .scale-bar")
        return width_px, width_px * int(scale_bar.text.removesuffix(" mm")) / scale_bar.rect["width"]

    page.open_study("007")
    pixels = page.get_pixels()
    rows, columns = np.nonzero(is_lesion_outline(pixels))
    assert np.median(columns) > 0.55 * pixels.shape[1] and page.get_texts("figure.large .side") == ["R", "L"]
    width_px, width_mm = measure_lesion_width()
    assert width_mm == pytest.approx(2 * MARKER_RADIUS_MM, abs=4)
    canvas, centre = page.find_element("figure.large canvas"), np.array(pixels.shape[1::-1]) / 2
    offset_x, offset_y = np.rint([columns.mean(), rows.mean()] - centre).astype(int).tolist()
    page.create_actions().move_to_element_with_offset(canvas, -offset_x, offset_y).click().perform()
    assert page.get_text("#readout").startswith("WM · Right-Cerebral-White-Matter")
    assert not is_lesion_outline(page.get_pixels("[data-plane=sagittal]")).any()
    page.create_actions().move_to_element_with_offset(canvas, offset_x, offset_y).perform()
    assert page.get_text("#readout").startswith("lesion 1") and page.get_cursor_mm() == pytest.approx(MARKER_MM, abs=5)
    assert not is_highlight(page.get_pixels()).any()
    page.create_actions().click().perform()
    assert is_lesion_outline(page.get_pixels("[data-plane=sagittal]")).any()
    assert page.get_text("#found-lesions [aria-current]").startswith("lesion 1")
    assert np.mean(np.nonzero(is_highlight(page.get_pixels())), axis=1) == pytest.approx(
        [rows.mean(), columns.mean()], abs=3
    )
    page.press_keys("++")
    assert measure_lesion_width() == pytest.approx((2 * width_px, width_mm), rel=0.1)


def test_each_lesion_of_tilted_scan_has_one_position_in_table_readout_and_captions(page, batch):
    table = pd.read_csv(batch.directory / "ms/lesions.tsv", sep="\t")
    page.open_study("ms")
    texts = page.wait_until(lambda: page.get_texts("#found-lesions li"))
    assert len(texts) == len(table) > 3
    page.click("#found-lesions li button")
    for text, lesion in zip(texts, table.itertuples(), strict=True):
        assert text.startswith(f"lesion {lesion.lesion} {lesion.side}")
        assert float(text.split()[-2]) == pytest.approx(lesion.volume_ml, rel=0.05)
        assert page.get_text("#readout").startswith(f"lesion {lesion.lesion} ·")
        caption_mm = [int(caption.split()[-2]) for caption in reversed(page.get_texts("figcaption"))]
        assert caption_mm == page.get_cursor_mm() == pytest.approx([lesion.x_mm, lesion.y_mm, lesion.z_mm], abs=4)
        page.press_keys("l")


def test_structures_have_a_list_a_legend_and_outlines(page):
    page.open_study("007")
    assert re.fullmatch(r"CSF \S+ mL GM \S+ mL WM \S+ mL lesion \S+ mL", page.get_text("#legend"))
    page.click("#found-structures summary")
    index = [text.split()[0] for text in page.get_texts("#found-structures li")].index("Left-Thalamus")
    page.click(f"#found-structures li:nth-child({index + 1}) button")
    assert page.get_text("#readout").startswith("GM · Left-Thalamus") and page.get_cursor_mm()[0] < 0
    assert page.get_text("#layers [aria-pressed=true]") == "structures"
    assert "Thalamus" in page.get_texts("#legend span") and "4th-Ventricle" not in page.get_text("#legend")
    for layer in ("structures", "tissues"):
        page.click(f"#layers [value={layer}]")
        filled_area = is_coloured(page.get_pixels()).sum()
        page.press_keys("t")
        assert 0.05 * filled_area < is_coloured(page.get_pixels()).sum() < 0.7 * filled_area
        page.press_keys("t")


def test_parcels_thickness_and_lesion_details_come_from_the_saved_files(load_page, batch, batch_copy):
    directory = batch_copy / "007"
    labels = nib.load(directory / "dseg.nii.gz")
    is_grey = get_voxels(labels) == 2
    is_left = np.indices(labels.shape)[0] >= labels.shape[0] // 2  # stored as LPS
    parcels = np.where(is_left, 1024, 2024).astype(np.uint16) * is_grey
    make_image(parcels, labels.affine).to_filename(directory / "desc-parcels_dseg.nii.gz")
    make_image(np.float32(np.where(is_left, 2, 3.5) * is_grey), labels.affine).to_filename(
        directory / "thickness.nii.gz"
    )
    (directory / "desc-parcels_dseg.tsv").write_text("index\tthickness_mm\tflag\n1024\t2\tn/a\n2024\tn/a\tinvaded\n")
    lesions = pd.read_csv(directory / "lesions.tsv", sep="\t").assign(enhances="yes", confidence=0.875, lobe="frontal")
    lesions.to_csv(directory / "lesions.tsv", sep="\t", index=False)
    segment_batch(batch.source, batch_copy, participant_label="007", jobs=1)

    page = load_page(batch_copy)
    page.open_study("007")
    assert re.match(r"lesion 1 left, frontal, .*enhances, confidence 0.88", page.get_text("#found-lesions li"))
    page.click("#found-parcels summary")
    left, right = page.get_texts("#found-parcels li")
    assert left.startswith("ctx-lh-precentral 2.00 mm") and right.startswith("ctx-rh-precentral invaded")
    page.click("#found-parcels li button")
    assert "ctx-lh-precentral · 2.0 mm" in page.get_text("#readout") and page.get_text("#legend") == "precentral"
    page.press_keys("v")
    assert page.get_text("#legend") == "Cortical thickness 1.0 mm4.5 mm"
    pixels = page.get_pixels()
    is_thick = pixels[..., 1] - pixels[..., 2] > 25  # viridis runs from blue to yellow
    assert np.median(np.nonzero(is_thick & (pixels[..., 0] > 60))[1]) < 0.45 * pixels.shape[1]


@in_every_browser
def test_double_click_enlarges_plane_without_moving_cursor(page):
    page.open_study("ms")
    page.press_keys("l")
    captions = page.get_texts("figcaption")
    canvas = page.find_element("[data-plane=coronal] canvas")
    page.create_actions().move_to_element_with_offset(canvas, 40, 30).double_click().perform()
    assert page.get_text("figure.large figcaption").startswith("coronal") and page.get_texts("figcaption") == captions
    assert page.get_text("#found-lesions [aria-current]").startswith("lesion 1 ")


@pytest.mark.parametrize("width", [960, 700])
def test_slices_are_in_view_after_clicking_a_finding_in_narrow_window(page, width):
    page.driver.set_window_size(width, 760)
    page.open_study("ms")
    page.click("#found-lesions li:last-child button")
    assert all(page.is_unobscured(f"[data-plane={plane}] canvas") for plane in ("axial", "coronal", "sagittal"))


def test_voxels_without_data_are_black_under_any_window(page):
    page.open_study("007")
    page.find_element("#level").send_keys(Keys.HOME)
    page.run_script("document.activeElement.blur()")
    page.press_keys("o")
    assert page.get_text("#contrasts [aria-pressed=true]") == "FLAIR" and page.get_pixels().any()
    page.find_element("figure.large input").send_keys(Keys.HOME, Keys.RIGHT * 8)
    assert not page.get_pixels().any() and re.search("no FLAIR (data|shown) here", page.get_text("#readout"))
    page.press_keys("c")
    page.wait_until(lambda: page.get_pixels().any())
