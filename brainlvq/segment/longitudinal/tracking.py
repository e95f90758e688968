"""Follow one person's lesions through consecutive pairs of visits."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from brainlvq.segment.spatial.grids import transform_points

_MATCH_MM = 2.0  # the residual of an affine registration, and half a thick slice


@dataclass(frozen=True)
class PairFootprints:
    """The lesions of one pair, indexed from 0."""

    volumes_ml: np.ndarray  # (lesions, 2): at the earlier and the later visit
    points: np.ndarray  # (3, n) mm: the voxels that are lesion at either visit
    lesion_indices: np.ndarray  # (n,)
    to_visits: np.ndarray  # (2, 4, 4): from `points` to each visit's own world coordinates, which pairs share


@dataclass(frozen=True)
class LesionTrack:
    volumes_ml: list[float]  # one for each visit
    lesion_indices: list[list[int]]  # for each pair


def track_lesions(pairs: Sequence[PairFootprints]) -> list[LesionTrack]:
    """Return the lesions of consecutive `pairs`, by first appearance and then by size.

    Lesions that merge or split at any visit are one track.
    """
    starts = np.cumsum([0, *(len(pair.volumes_ml) for pair in pairs)])
    groups = _link_lesions(pairs, starts) if len(pairs) > 1 and starts[-1] else np.arange(starts[-1])
    tracks = []
    for group in np.unique(groups):
        indices = [np.flatnonzero(groups[start:stop] == group) for start, stop in pairwise(starts)]
        volumes = [pair.volumes_ml[rows].sum(axis=0) for pair, rows in zip(pairs, indices, strict=True)]
        tracks.append(LesionTrack(_accumulate_volumes(volumes), [rows.tolist() for rows in indices]))
    return sorted(tracks, key=lambda track: (np.argmax(np.array(track.volumes_ml) > 0), -max(track.volumes_ml)))


def _link_lesions(pairs: Sequence[PairFootprints], starts: np.ndarray) -> np.ndarray:
    """Return a group for each lesion of all pairs: it joins the lesion of each other pair that it overlaps most."""
    from scipy.sparse import coo_array, csgraph
    from scipy.spatial import KDTree

    points, to_first_visit = [], np.eye(4)
    for pair in pairs:
        to_first = to_first_visit @ pair.to_visits[0]
        points.append(transform_points(to_first, pair.points).T)
        to_first_visit = to_first @ np.linalg.inv(pair.to_visits[1])
    links = [(0, 0)]
    for target, tree in enumerate(map(KDTree, points)):
        for source in set(range(len(pairs))) - {target}:
            distances, nearest = tree.query(points[source], distance_upper_bound=_MATCH_MM)
            is_matched = np.isfinite(distances)
            sources = starts[source] + pairs[source].lesion_indices[is_matched]
            targets = starts[target] + pairs[target].lesion_indices[nearest[is_matched]]
            links += [(index, np.bincount(targets[sources == index]).argmax()) for index in np.unique(sources)]
    graph = coo_array((np.ones(len(links)), np.transpose(links)), shape=(starts[-1], starts[-1]))
    return csgraph.connected_components(graph, directed=False)[1]


def _accumulate_volumes(volumes: list[np.ndarray]) -> list[float]:
    """Return one volume for each visit, given the (earlier, later) `volumes` of each pair.

    Two pairs outline the visit that they share differently, so only their changes are added: a volume is constant
    across a pair that found no change, also if that pair missed the lesion.
    """
    track = [next(float(earlier) for earlier, later in volumes if earlier or later)]
    for earlier, later in volumes:
        volume = track[-1] + later - earlier
        track.append(float(later if (earlier and not later) or volume <= 0 else volume))
    return track
