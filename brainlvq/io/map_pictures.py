"""Plot a trained map, level by level: its U-matrix above and its clusters below."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from PIL import Image, ImageDraw

from brainlvq.io.plotting.legends import make_distinct_colour
from brainlvq.io.plotting.overlay import load_font
from brainlvq.io.plotting.png import encode_picture
from brainlvq.structures import Colour

_MARGIN, _HEADING, _CAPTION = 24, 34, 24
_MIN_WIDTH, _TARGET_WIDTH = 620, 1400
_TEXT_COLOUR, _BACKGROUND_COLOUR, _OUTLINE = (30, 30, 30), (255, 255, 255), (205, 205, 205)
_LOW_COLOUR, _HIGH_COLOUR = np.array([235, 242, 250]), np.array([8, 48, 107])


class TrainedMap(Protocol):
    """The plotted attributes of a fitted FMIG, MIGSOM or GSOM."""

    nodes_: np.ndarray
    node_positions_: np.ndarray
    node_edges_: np.ndarray
    node_labels_: np.ndarray
    node_weights_: np.ndarray
    quantization_error_: float
    topographic_error_: float


@dataclass(frozen=True)
class _Layout:
    """Levels side by side, each over the outline of the lowest level."""

    coordinates: np.ndarray  # (nodes, 3), counted from 0
    node_pixels: int

    @classmethod
    def from_positions(cls, positions: np.ndarray) -> _Layout:
        coordinates = positions - positions.min(axis=0)
        columns, rows, level_count = coordinates.max(axis=0) + 1
        return cls(coordinates, int(np.clip(_TARGET_WIDTH // max(columns * level_count, 2 * rows), 16, 32)))

    @property
    def level_count(self) -> int:
        return int(self.coordinates[:, 2].max()) + 1

    @property
    def height(self) -> int:
        return _HEADING + _CAPTION + (int(self.coordinates[:, 1].max()) + 1) * self.node_pixels + _MARGIN

    def get_left(self, level: int) -> int:
        return _MARGIN + level * (max((int(self.coordinates[:, 0].max()) + 1) * self.node_pixels, 120) + _MARGIN)

    def get_box(self, node: int, level: int, top: int) -> tuple[int, int, int, int]:
        x, y = (
            self.coordinates[node, :2] * self.node_pixels + (self.get_left(level), top + _HEADING + _CAPTION)
        ).tolist()
        return x, y, x + self.node_pixels - 2, y + self.node_pixels - 2


def compute_u_matrix(trained: TrainedMap) -> np.ndarray:
    """Return each node's mean distance to its neighbours. Ridges of high values are the borders between clusters."""
    edges = trained.node_edges_
    lengths = np.linalg.norm(trained.nodes_[edges[:, 0]] - trained.nodes_[edges[:, 1]], axis=1)
    return np.bincount(edges.ravel(), lengths.repeat(2)) / np.bincount(edges.ravel())


def draw_map(trained: TrainedMap, cluster_numbers: Sequence[int] | np.ndarray | None = None) -> bytes:
    """Plot the U-matrix and the clusters of each level of a fitted map.

    Parameters
    ----------
    trained : FMIG, MIGSOM or GSOM
        The fitted engine.
    cluster_numbers : sequence of int, optional
        The number shown for each cluster. The default is the index that `predict` returns.

    Returns
    -------
    bytes
        A PNG.

    Examples
    --------
    >>> from brainlvq.algorithms import GSOM
    >>> draw_map(GSOM(2, max_nodes=8).fit([[0], [1], [10], [11]]))[1:4]
    b'PNG'
    """
    layout, distances = _Layout.from_positions(trained.node_positions_), compute_u_matrix(trained)
    size = max(layout.get_left(layout.level_count), _MIN_WIDTH), 2 * layout.height + _HEADING + 8
    image = Image.new("RGB", size, _BACKGROUND_COLOUR)
    draw = ImageDraw.Draw(image)

    shades = (distances - distances.min()) / (np.ptp(distances) or 1)
    blues = [
        tuple(colour) for colour in (_LOW_COLOUR + shades[:, None] * (_HIGH_COLOUR - _LOW_COLOUR)).astype(int).tolist()
    ]
    heading = (
        f"U-matrix: mean distance to neighbours, from {distances.min():.3g} (light) to {distances.max():.3g} (dark)"
    )
    _draw_row(draw, layout, 0, heading, blues, [""] * len(blues))

    numbers = trained.node_labels_ if cluster_numbers is None else np.asarray(cluster_numbers)[trained.node_labels_]
    texts = [str(number) if weight else "·" for number, weight in zip(numbers, trained.node_weights_, strict=True)]
    heading = "Clusters of the nodes (a dot marks a node that holds no data)"
    _draw_row(draw, layout, layout.height, heading, [make_distinct_colour(number) for number in numbers], texts)

    errors = f"quantization error {trained.quantization_error_:.3g}, topographic error {trained.topographic_error_:.2f}"
    draw.text((_MARGIN, 2 * layout.height), f"{len(numbers)} nodes, {errors}", _TEXT_COLOUR, load_font(14))
    return encode_picture(image)


def _draw_row(
    draw: ImageDraw.ImageDraw, layout: _Layout, top: int, heading: str, colours: list[Colour], texts: list[str]
) -> None:
    draw.text((_MARGIN, top + _HEADING // 2), heading, _TEXT_COLOUR, load_font(15), "lm")
    for level, count in enumerate(np.bincount(layout.coordinates[:, 2])):
        draw.text(
            (layout.get_left(level), top + _HEADING),
            f"Level {level}: {count} node{'s' * int(count > 1)}",
            _TEXT_COLOUR,
            load_font(13),
        )
        for node in np.flatnonzero(layout.coordinates[:, 2] == 0).tolist():  # the outline locates a level
            draw.rectangle(layout.get_box(node, level, top), outline=_OUTLINE)
    digits = load_font(layout.node_pixels // 2)
    for node, level in enumerate(layout.coordinates[:, 2].tolist()):
        left, upper, right, lower = layout.get_box(node, level, top)
        draw.rectangle((left, upper, right, lower), colours[node])
        draw.text(((left + right + 1) / 2, (upper + lower + 1) / 2), texts[node], _TEXT_COLOUR, digits, "mm")
