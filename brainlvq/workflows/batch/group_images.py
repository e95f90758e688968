"""The cohort's mean GM image and analysis mask in template space, and each study's correlation with the mean."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from hashlib import sha256
from itertools import batched
from pathlib import Path

import numpy as np

from brainlvq.errors import InputError
from brainlvq.io.images.nifti import encode_image, make_mni_image
from brainlvq.io.images.volume import Volume
from brainlvq.io.loading import load_volume
from brainlvq.io.writers.atomic import write_atomically
from brainlvq.io.writers.batch_files import GROUP_MASK, GROUP_MEAN, REVIEW_DIRECTORY, Record
from brainlvq.io.writers.publishing import back_up_file, lock_results
from brainlvq.io.writers.study_files import MODULATED
from brainlvq.threads import get_thread_count, map_in_threads

MASK_THRESHOLD = 0.2  # of mean modulated GM, a customary absolute threshold in voxel-based morphometry

_STATE_FILE = "group.json"


@dataclass(frozen=True)
class _State:
    """What was last computed, so that a rerun reads no image."""

    inputs_sha256: str = ""
    outputs_sha256: list[str] = field(default_factory=list)
    correlations: dict[str, float] = field(default_factory=dict)


def update_group_images(output_directory: Path, records: Sequence[Record], *, recompute: bool) -> dict[str, float]:
    """Return each study's correlation with the group mean, by study name, and bring the images up to date.

    Partial brains are left out of the mean. Without `recompute` nothing is written, and outdated correlations are
    omitted.
    """
    paths = {
        record.row["study"]: path
        for record in records
        if record.has_results
        and (path := output_directory / record.row["folder"] / f"{record.prefix}{MODULATED['GM']}").is_file()
    }
    state_path = output_directory / REVIEW_DIRECTORY / _STATE_FILE
    if not paths and not state_path.is_file():
        return {}
    members = [record for record in records if record.row["study"] in paths]
    inputs = [
        (record.row["study"], record.labels_sha256, paths[record.row["study"]].stat().st_size) for record in members
    ]
    inputs_sha256 = sha256(json.dumps(inputs).encode()).hexdigest()
    output_paths = [output_directory / GROUP_MEAN, output_directory / GROUP_MASK]
    with lock_results(state_path.parent, _STATE_FILE):
        state = _read_state(state_path)
        if state.inputs_sha256 == inputs_sha256 and sum(map(Path.is_file, output_paths)) == len(state.outputs_sha256):
            return state.correlations
        if not recompute:
            return {}
        whole_brains = {record.row["study"] for record in members if record.row["status"] != "partial"}
        contents, correlations = _compute_group_images(paths, whole_brains)
        outputs_sha256 = [sha256(content).hexdigest() for content in contents]
        for path in filter(Path.is_file, output_paths):
            if sha256(path.read_bytes()).hexdigest() not in (*state.outputs_sha256, *outputs_sha256):
                back_up_file(path)
            path.unlink(missing_ok=True)
        for path, content in zip(output_paths, contents, strict=False):
            write_atomically(path, content)
        write_atomically(state_path, json.dumps(asdict(_State(inputs_sha256, outputs_sha256, correlations))))
    return correlations


def _read_state(path: Path) -> _State:
    with suppress(OSError, ValueError, TypeError):
        return _State(**json.loads(path.read_bytes()))
    return _State()


def _compute_group_images(
    paths: Mapping[str, Path], averaged_names: Collection[str]
) -> tuple[list[bytes], dict[str, float]]:
    """Return the encoded mean and mask, and the Pearson correlations within the mask. Memory does not grow with n."""
    total, count = None, 0
    for _, volume in _load_volumes({name: path for name, path in paths.items() if name in averaged_names}):
        if total is None:
            total, affine = np.zeros(volume.data.shape), volume.affine
        if volume.data.shape == total.shape:
            total += volume.data
            count += 1
    if total is None:
        return [], {}
    mean = (total / count).astype(np.float32)
    mask = mean > MASK_THRESHOLD
    masked_mean = mean[mask]
    correlations = {
        name: round(float(np.corrcoef(volume.data[mask], masked_mean)[0, 1]), 4)
        for name, volume in _load_volumes(paths)
        if volume.data.shape == mask.shape
    }
    return [encode_image(make_mni_image(data, affine)) for data in (mean, mask.astype(np.uint8))], correlations


def _load_volumes(paths: Mapping[str, Path]) -> Iterator[tuple[str, Volume]]:
    """Yield the readable images in order, decompressing one in each thread at a time."""

    def try_load_volume(name: str) -> Volume | None:
        with suppress(InputError):
            return load_volume(paths[name], "modulated GM")
        return None

    for names in batched(paths, get_thread_count(), strict=False):
        yield from (
            (name, volume) for name, volume in zip(names, map_in_threads(try_load_volume, names), strict=True) if volume
        )
