import pytest
from phantoms import get_scan_keywords, make_phantom, write_study

from brainlvq.process import tune_allocator

tune_allocator()  # as in the commands; page faults would otherwise slow every test


@pytest.fixture(scope="session")
def marked_result():
    """The default segmentation of the healthy phantom with a left-sided marker. Tests must not change it."""
    from brainlvq import segment_volume

    return segment_volume(**get_scan_keywords(make_phantom(marker=True)))


@pytest.fixture(scope="session")
def marked_files(tmp_path_factory):
    """That phantom as {contrast: path}."""
    return write_study(tmp_path_factory.mktemp("marked"), make_phantom(marker=True))
