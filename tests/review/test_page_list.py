"""The review page's study list, cohort plots and Methods dialog."""

from dataclasses import replace

import pytest
from browsers import in_every_browser
from selenium.webdriver import Keys

from brainlvq.io.writers.batch_files import get_record_directory, read_record

COHORT_SIZE = 40


@pytest.fixture
def cohort(batch_copy, rewrite_page):
    """A page of copies of one study, whose lesion load and age rise, and whose thalamus shrinks, with their number."""
    template = read_record(batch_copy / get_record_directory("ms"))
    records = [
        replace(
            template,
            row=template.row | {"study": f"s{index}", "lesion_ml": float(index)},
            covariates={"age": 20 + index if index else None, "sex": "FM"[index % 2]},
            structures=template.structures | {"Left-Thalamus": 9 - index / 20},
        )
        for index in range(COHORT_SIZE)
    ]
    return rewrite_page(batch_copy, records)


def test_failed_study_is_first_and_every_rank_has_a_reason(page, batch):
    assert page.get_study_names() == sorted(batch.rows, key=lambda name: batch.rows[name]["review_rank"])
    assert "truncated" in page.get_text("#cause") and not page.get_texts("#viewer")
    reasons = page.get_texts("tbody th small")
    assert len(reasons) == 4 and all(reasons) and "SD below the median" in reasons[1]
    page.press_keys(Keys.DOWN)
    assert page.get_text("#name") == page.get_study_names()[1]
    assert page.get_text("#reason") == f"Rank 2 of 4: {reasons[1]}."
    assert "in units of the noise" in page.get_text(".plot p") and all(page.get_texts(".plot p"))
    assert "in units of the noise" in page.find_element("th[data-key=contrast_to_noise]").get_attribute("title")


def test_columns_sort_both_ways_and_strip_plot_dot_opens_its_study(page, batch):
    ascending = sorted(batch.rows.keys() - {"broken"}, key=lambda name: batch.rows[name]["GM_ml"])
    page.click("#widen")
    for expected in (ascending[::-1], ascending):
        page.click("th[data-key=GM_ml]")
        assert page.get_study_names() == [*expected, "broken"]
    page.click("#widen")
    page.click("svg[aria-label^='Grey matter'] circle[cx='8']")
    assert page.get_text("#name") == ascending[0]


def test_sort_by_lesion_load_shows_largest_at_top_of_short_window(load_page, cohort):
    page = load_page(cohort)
    page.driver.set_window_size(1366, 650)
    page.open_study("s0")
    page.click("#widen")
    page.run_script("document.querySelector('.scroller').scrollTop = 300")
    page.click("th[data-key=lesion_ml]")
    assert page.get_study_names()[0] == f"s{COHORT_SIZE - 1}" and page.is_unobscured("tbody tr:first-child th")
    assert page.get_text("#name") == "s0"


def test_scatter_plot_shows_any_volume_against_a_covariate(load_page, cohort):
    def get_dots():
        script = """return [...document.querySelectorAll("#scatter circle")]
            .map((dot) => [dot.textContent, dot.cx.baseVal.value, dot.cy.baseVal.value])"""
        return page.run_script(script)

    page = load_page(cohort)
    page.click("#show-scatter")
    page.select_option("#scatter-y", "Left-Thalamus, mL")
    titles, x, y = zip(*get_dots(), strict=True)
    assert titles[0] == "s1: 21, 8.95" and page.get_text("#scatter-count").startswith("39 of 40")
    assert list(x) == sorted(set(x)) and list(y) == sorted(set(y))  # the SVG's y axis points down
    page.select_option("#scatter-x", "sex")
    _, x, _ = zip(*get_dots(), strict=True)
    assert len(x) == COHORT_SIZE and max(x[::2]) < min(x[1::2])
    page.click("#scatter circle:last-of-type")
    assert page.get_text("#name") == f"s{COHORT_SIZE - 1}" and not page.get_texts("#scatter")


@in_every_browser
def test_typing_in_show_filter_runs_no_shortcut(page):
    page.mark_study("007", "fail")
    page.open_study("ms")
    page.wait_until_enabled("#pass")
    page.run_script("document.getElementById('filter').focus()")
    page.press_keys("Marked f")
    assert (page.get_value("#filter"), page.get_marks()) == ("fail", {"007": "✗ fail"})
    page.press_keys(Keys.ESCAPE)
    page.select_option("#filter", "all")  # by mouse, which returns the keys to the shortcuts
    page.press_keys("u")
    assert page.get_marks() == {}


def test_list_state_survives_reload_and_back_navigation(page):
    def get_state():
        return page.get_value("#search"), page.get_value("#filter"), page.get_study_names(), page.get_text("#name")

    page.press_keys("/", "MS")
    assert page.get_study_names() == ["ms"]
    page.press_keys(Keys.ESCAPE)
    assert (page.get_value("#search"), len(page.get_study_names())) == ("", 4)
    page.select_option("#filter", "unmarked")
    page.press_keys("/", "o", Keys.ENTER)
    page.open_study("T1 only #é")
    expected = ("o", "unmarked", ["broken", "T1 only #é"], "T1 only #é")
    page.reload()
    assert get_state() == expected
    page.click("#links a[href$='overlay.png']")
    page.wait_until(lambda: page.driver.current_url.endswith("overlay.png") and page.get_texts("img"))
    page.driver.back()
    assert get_state() == expected


def test_user_text_is_escaped_and_not_truncated(load_page, batch_copy, rewrite_page):
    record, markup = read_record(batch_copy / get_record_directory("ms")), "</script><img src=x onerror=fail()>"
    name = f"{markup}_{'long_' * 20}visit2"
    record = replace(record, row=record.row | {"study": name}, warnings=[markup], covariates={markup: markup})
    page = load_page(rewrite_page(batch_copy, [record]))
    page.open_study(name)
    assert [page.get_text(selector) for selector in ("#name", "#warnings", "tbody .chip")] == [
        name,
        markup,
        "1 warning",
    ]
    note = "x " * 400
    page.run_script("document.getElementById('note').value = arguments[0]", note)
    page.press_keys("n", "!")
    page.reload()
    assert len(page.get_value("#note")) == len(note) + 1 and page.get_marks() == {name: "note"}
    for element in map(page.find_element, ("tbody th", "#title", "#note")):
        for dimension in ("Width", "Height"):
            assert element.get_property(f"scroll{dimension}") <= element.get_property(f"client{dimension}")
    page.click("#show-scatter")
    assert page.get_value("#scatter-x") == markup and not page.get_texts("img")


@in_every_browser
def test_methods_are_copied_to_clipboard(page):
    page.click("#show-methods")
    methods = page.get_text("#paragraphs")
    page.click("#copy")
    assert page.wait_until(lambda: page.get_text("#copied")) == "Copied."
    page.press_keys(Keys.ESCAPE, "n")
    page.create_actions().key_down(Keys.CONTROL).send_keys("v").key_up(Keys.CONTROL).perform()
    assert page.get_value("#note") == methods and "Of 4 studies in all, 1 could not be segmented" in methods
