import os
import shutil
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
from browsers import DEFAULT_WINDOW_SIZE, Page, start_browser
from nibabel.affines import from_matvec
from phantoms import get_voxels, make_image, make_phantom, reorient_image, write_study
from scipy.spatial.transform import Rotation

from brainlvq import segment_batch
from brainlvq.io.writers.batch_files import read_records
from brainlvq.review.ranking import rank_studies
from brainlvq.workflows.batch.page import write_page


@pytest.fixture(scope="session")
def batch(tmp_path_factory):
    """A batch of four studies, which tests must not modify.

    "007" has one left-sided lesion and a FLAIR without its 12 lowest slices, "ms" is tilted by 20 degrees,
    "T1 only #é" is noisy, and "broken" is truncated.
    """
    source = tmp_path_factory.mktemp("studies")
    marked = make_phantom(marker=True)
    write_study(
        source / "007", marked | {"T1": reorient_image(marked["T1"], "LPS"), "FLAIR": marked["FLAIR"].slicer[..., 12:]}
    )
    tilt = from_matvec(Rotation.from_rotvec([20, 0, 0], degrees=True).as_matrix(), np.zeros(3))
    tilted = {name: make_image(get_voxels(image), tilt @ image.affine) for name, image in make_phantom("ms").items()}
    write_study(source / "ms", tilted)
    write_study(source / "T1 only #é", make_phantom(noise=6), ["T1"])
    broken = write_study(source / "broken", names=["T1"])["T1"]
    broken.write_bytes(broken.read_bytes()[:5000])
    directory = tmp_path_factory.mktemp("batch") / "out"
    rows = {row["study"]: row for row in segment_batch(source, directory, jobs=1)}
    return SimpleNamespace(source=source, directory=directory, rows=rows)


@pytest.fixture
def batch_copy(batch, tmp_path):
    return shutil.copytree(batch.directory, tmp_path / "results")


@pytest.fixture(scope="session")
def rewrite_page():
    """A function that writes a batch's page again, from `records` or else from the stored ones."""

    def write(directory, records=None):
        records = records or read_records(directory)
        rows, flags = zip(*rank_studies([record.row for record in records]), strict=True)
        write_page(directory, [replace(record, row=row) for record, row in zip(records, rows, strict=True)], flags)
        return directory

    return write


@pytest.fixture(scope="session")
def get_browser(tmp_path_factory):
    """A function that starts the named browser on first use."""

    @cache
    def start(name):
        download_directory = tmp_path_factory.mktemp("downloads")
        return Page(stack.enter_context(start_browser(name, download_directory)), download_directory)

    with ExitStack() as stack:
        yield start


@pytest.fixture
def browser_name():
    """The browser of the tests that are not marked `in_every_browser`."""
    return os.environ.get("BRAINLVQ_TEST_BROWSER", "chromium")


@pytest.fixture
def load_page(get_browser, browser_name):
    """A function that opens a batch's page with empty storage. The page must raise no error and use no network."""
    browser = get_browser(browser_name)
    yield browser.load
    browser.clear_storage()
    if tuple(browser.driver.get_window_size().values()) != DEFAULT_WINDOW_SIZE:
        browser.driver.set_window_size(*DEFAULT_WINDOW_SIZE)
    assert browser.get_errors() == []


@pytest.fixture
def page(load_page, batch):
    return load_page(batch.directory)
