"""OUT/lesion_tracks.tsv: the volume of each participant's lesions at every visit."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from brainlvq.errors import InputError
from brainlvq.io.writers.batch_files import LESION_TRACKS_TABLE, Record, Row, list_covariates
from brainlvq.io.writers.shared_tables import is_shared_table, write_shared_table
from brainlvq.segment.longitudinal.tracking import PairFootprints, track_lesions
from brainlvq.segment.spatial.grids import transform_points
from brainlvq.workflows.pair_result import load_pair_result

# The first column is unique, since columns that users add are joined on it.
_COLUMNS = ("id", "participant_id", "lesion", "visit", "study", "elapsed_days", "volume_ml", "paired_lesions")


def write_lesion_tracks(output_directory: Path, pair_rows: list[Row], study_records: Sequence[Record]) -> None:
    """Write the table from the saved results of `pair_rows`, which are rows of changes.tsv with a lesion load."""
    path = output_directory / LESION_TRACKS_TABLE
    if pair_rows or is_shared_table(path):
        covariates = {record.row["study"]: record.covariates for record in study_records}
        rows = [
            covariates.get(row["study"], {}) | row for row in _list_tracks(_chain_pairs(pair_rows), output_directory)
        ]
        write_shared_table(
            path, _COLUMNS, rows, [name for name in list_covariates(study_records) if name not in _COLUMNS]
        )


def _chain_pairs(rows: list[Row]) -> list[list[Row]]:
    """Group `rows` into series in which each pair starts at the visit at which the one before ends."""
    following, later_names = {row["earlier_study"]: row for row in rows}, {row["study"] for row in rows}
    series = [[row] for row in rows if row["earlier_study"] not in later_names]
    for pairs in series:
        while row := following.pop(pairs[-1]["study"], None):
            pairs.append(row)
    return series


def _list_tracks(series: list[list[Row]], output_directory: Path) -> list[Row]:
    """Return a row for each lesion and visit. Lesions are numbered within a participant."""
    rows: list[Row] = []
    lesion_counts: dict[str, int] = {}
    for pairs in series:
        participant, names = pairs[0]["participant_id"], [pairs[0]["earlier_study"], *(row["study"] for row in pairs)]
        days: list[float | None] = [0]
        for row in pairs:
            days.append(None if days[-1] is None or row["interval_days"] is None else days[-1] + row["interval_days"])
        with suppress(InputError):  # a deleted file, which the next run with --change restores
            for track in track_lesions(
                [_read_footprints(output_directory / row["folder"], len(pairs) > 1) for row in pairs]
            ):
                lesion_counts[participant] = lesion = lesion_counts.get(participant, 0) + 1
                numbers = [None, *(",".join(str(i + 1) for i in indices) or None for indices in track.lesion_indices)]
                for i, name in enumerate(names):
                    volume_ml = round(track.volumes_ml[i], 6)
                    fields = f"{name}#{lesion}", participant, lesion, i + 1, name, days[i], volume_ml, numbers[i]
                    rows.append(dict(zip(_COLUMNS, fields, strict=True)))
    return rows


def _read_footprints(directory: Path, needs_voxels: bool) -> PairFootprints:
    result = load_pair_result(directory)
    volumes_ml = np.reshape([(row["earlier_ml"], row["later_ml"]) for row in result.lesions or ()], (-1, 2))
    points, lesion_indices = np.zeros((3, 0)), np.zeros(0, int)
    if needs_voxels and result.earlier_lesions and result.later_lesions:
        numbers = np.maximum(result.earlier_lesions.dataobj, result.later_lesions.dataobj)
        voxels = np.nonzero((numbers > 0) & (numbers <= len(volumes_ml)))
        points, lesion_indices = transform_points(result.later_lesions.affine, np.array(voxels)), numbers[voxels] - 1
    return PairFootprints(volumes_ml, points, lesion_indices.astype(int), np.array(result.report["flair_transforms"]))
