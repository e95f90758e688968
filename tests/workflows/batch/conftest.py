import shutil

import pytest
from phantoms import make_phantom, write_study

from brainlvq import segment_batch
from brainlvq.workflows.batch import tasks

BLOCK = (3, 3, 3)  # 4.5 mm voxels


@pytest.fixture(scope="session")
def studies(tmp_path_factory):
    """Two valid studies, one of them with a lesion and one without a FLAIR, and a truncated one."""
    root = tmp_path_factory.mktemp("studies")
    write_study(root / "007", make_phantom("healthy", block=BLOCK, marker=True), ["T1", "FLAIR"])
    write_study(root / "T1 only #é", make_phantom("ms", block=BLOCK), ["T1"])
    truncated = write_study(root / "broken", names=["T1"])["T1"]
    truncated.write_bytes(truncated.read_bytes()[:5000])
    return root


@pytest.fixture(scope="session")
def finished(studies, tmp_path_factory):
    """The output directory and the rows of a batch that two worker processes ran. Tests must not modify them."""
    output_directory = tmp_path_factory.mktemp("finished") / "out"
    return output_directory, segment_batch(studies, output_directory, jobs=2)


@pytest.fixture
def out_copy(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "out")


@pytest.fixture
def in_process(monkeypatch):
    """Run tasks in the test's own process, which saves each worker's imports."""
    monkeypatch.setattr(tasks, "run_locally", lambda function, items, jobs: ((item, function(item)) for item in items))


@pytest.fixture(scope="session")
def contents():
    """A function that reads every file below a directory, except the temporary files of a killed run."""

    def read_files(directory):
        paths = {path.relative_to(directory).as_posix(): path for path in directory.rglob("*") if path.is_file()}
        return {name: path.read_bytes() for name, path in paths.items() if "partial" not in name}

    return read_files
