"""The Methods paragraph, from variations of the reports that earlier releases stored."""

from pathlib import Path

from brainlvq.io.writers.report import read_report
from brainlvq.review.methods import StudyMethod, describe_methods
from brainlvq.version import __version__

STORED = Path(__file__).parents[1] / "stored"
NO_BIAS = {"T1": [1.0, 1.0], "FLAIR": [1.0, 1.0]}


def build_method(is_edited=False, path="0.2.0/batch/p01/visit1", **entries):
    """Return the method of a stored report with `entries` merged into it."""
    report = read_report(STORED / path / "report.json")
    for key, value in entries.items():
        report[key] = report.get(key, {}) | value if isinstance(value, dict) else value
    return StudyMethod.from_report("name", report, is_edited)


def describe_studies(*methods):
    return describe_methods(methods, ["done"] * len(methods))


def test_steps_that_did_not_run_are_not_claimed():
    (text,) = describe_studies(build_method(bias_field=NO_BIAS))
    for claim in ("none was removed", "Manera et al., 2020", "Karayiannis, 2000", "as one lesion", "structures"):
        assert claim in text
    assert not any(
        word in text for word in ("sensitivity", "in all", "by hand", "supplied", "oedema", "parcels", "visits")
    )


def test_steps_that_ran_for_some_studies_are_counted():
    methods = [
        build_method(bias_field=NO_BIAS | {"FLAIR": [0.9, 1.1]}, inputs={"lesion_mask": {}}),
        build_method(True, bias_field=NO_BIAS, inputs={"T1c": {}}, outputs={"desc-tumour_dseg.nii.gz": ""}),
    ]
    (text,) = describe_methods(methods, ["done", "partial", "failed"])
    for claim in ("from T1 + FLAIR.", "each of the 4 scans", "from the 1 in", "mask (n = 1)", "oedema (n = 1)"):
        assert claim in text
    assert "labels of 1 study were then edited" in text
    assert "Of 3 studies in all, 1 could not be segmented and 1 covered only part of the brain" in text


def test_automatic_cluster_count_states_recorded_range_and_choices():
    sweep = {"candidates": list(range(3, 17)), "fewest": 7}
    methods = [
        build_method(settings={"clusters": "auto"}, sweep=sweep, engine={"clusters": count}) for count in (8, 11)
    ]
    assert "into 8 to 11 clusters (chosen by validity indexes from 7 to 16)" in describe_studies(*methods)[0]


def test_each_release_and_setting_has_its_own_paragraph():
    hand_drawn, sensitive, oldest = describe_studies(
        build_method(True, automatic={"lesion_count": None}),
        build_method(settings={"lesion_sensitivity": 2.0}),
        build_method(path="0.1.0/batch/kept"),
    )
    assert "Lesions were not looked for" in hand_drawn and "lesion_sensitivity set to 2 (the default is 1" in sensitive
    assert "2009a" in oldest and not any(word in oldest for word in ("CerebrA", "structures", "periventricular"))


def test_current_release_states_extraction_and_search_without_flair():
    report = read_report(STORED / "0.2.0/batch/p02/report.json") | {"version": __version__, "mask": "extracted"}
    del report["inputs"]["FLAIR"]
    (text,) = describe_studies(StudyMethod.from_report("name", report, is_edited=False))
    assert all(claim in text for claim in ("whole-head mixture model", "Billot", "only enhancing masses", "RANO"))
    assert "maxima of FLAIR" not in text
