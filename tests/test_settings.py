import json

import numpy as np
import pytest

from brainlvq import InputError, Settings


@pytest.mark.parametrize(
    "options",
    [
        {"engine": "kmeans"},
        *({"clusters": value} for value in (2, 65, 4.5, float("inf"), float("nan"), "4", True, None)),
        *({"seed": value} for value in (-1, 2**32, 0.5)),
        *({"m": value} for value in (1, float("nan"), float("inf"), "2")),
        *({"weights": value} for value in ("cubic", [], [0, 0], [1, 2], [1, -1], [float("inf")], 3, [[1]])),
        {"plain": "no"},
        {"eliminated": 1.5},
        {"lesion_sensitivity": 0},
        {"weights": "linear", "engine": "fcm"},
        {"eliminated": 0.5, "engine": "fmig"},
        {"eliminated": 0.5, "weights": [2, 1]},
        {"weights": [4, 3, 2, 1], "clusters": 3},
        {"weights": [4, 3, 2, 1], "clusters": "auto"},
        *({name: True, "plain": True} for name in ("corrected", "template", "cortex")),
        {"lesion_sensitivity": 2, "plain": True},
        {"n_clusters": 3},
    ],
)
def test_invalid_option_is_rejected_by_name(options):
    with pytest.raises(InputError, match=next(iter(options))):
        Settings().updated(**options)


def test_equivalent_values_give_equal_settings():
    padded = Settings(clusters=16.0, seed=3.0, weights=[3, 2, 1, *[0] * 62])
    assert json.dumps(padded.to_dict()) == json.dumps(Settings(seed=3, weights=(3, 2, 1)).to_dict())


def test_settings_round_trip_through_file(tmp_path):
    settings = Settings(clusters=np.int64(5), m=np.float32(2), weights=np.array([3, 1]), probabilities=np.True_)
    for _ in range(2):
        settings.save(tmp_path / "new" / "settings.json")
    assert Settings.load(tmp_path / "new" / "settings.json") == settings
    assert settings == Settings(clusters=5, m=2, weights=(3, 1), probabilities=True)


def test_settings_load_from_a_report(tmp_path, marked_result):
    marked_result.save(tmp_path)
    assert Settings.load(tmp_path / "report.json") == marked_result.settings


@pytest.mark.parametrize(
    "content", ["", "[]", "engine: fcm", '{"engin": "fcm"}', json.dumps({"brainlvq_settings_version": 2})]
)
def test_invalid_settings_file_is_named(tmp_path, content):
    (tmp_path / "s.json").write_text(content)
    with pytest.raises(InputError, match=r"s\.json"):
        Settings.load(tmp_path / "s.json")


@pytest.mark.parametrize("content", [b"{}", b"\x1f\x8b\xff"])
def test_saving_settings_replaces_no_other_file(tmp_path, content):
    (tmp_path / "mine").write_bytes(content)
    with pytest.raises(InputError):
        Settings().save(tmp_path / "mine")
    assert (tmp_path / "mine").read_bytes() == content
