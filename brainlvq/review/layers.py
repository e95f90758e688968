"""The label images that the page overlays on a scan, with their legends and per-label descriptions."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from brainlvq.io.plotting.legends import CHANGE_LEGEND
from brainlvq.io.writers.study_files import (
    LEGENDS,
    LESION_NUMBERS,
    LESION_TABLE,
    PARCEL_LABELS,
    PARCEL_TABLE,
    STRUCTURE_LABELS,
    STRUCTURE_TABLE,
    TUMOUR_LABELS,
)
from brainlvq.io.writers.study_files import THICKNESS as THICKNESS_IMAGE

type TableRow = Mapping[str, Any]
type JsonLegend = dict[int, dict[str, Any]]

TISSUES, LESIONS, STRUCTURES, TUMOUR, CHANGE = "tissues", "lesions", "structures", "tumour", "change"
PARCELS, THICKNESS = "parcels", "thickness"

_THICKNESS_STEP_MM = 0.1
_THICKNESS_RANGE_MM = (1.0, 4.5)  # of the colour bar
_MAX_THICKNESS_LABEL = 255
_VIRIDIS = ((68, 1, 84), (59, 82, 139), (33, 145, 140), (94, 201, 98), (253, 231, 37))  # matplotlib takes 0.6 s to load


def _describe_lesion(row: TableRow) -> list[str | None]:
    enhancement = {"yes": "enhances", "no": "does not enhance"}.get(row.get("enhances", ""))
    anatomy = [row.get(column) for column in ("side", "lobe", "location", "kind")]
    return [*anatomy, enhancement, _format_number("confidence {:.2f}", row.get("confidence"))]


def _describe_region(row: TableRow) -> list[str | None]:
    return [_format_number("{:.2f} mm", row.get("thickness_mm")), row.get("flag")]


def _format_number(template: str, value: object) -> str | None:
    return template.format(value) if isinstance(value, int | float) else None


class Layer(NamedTuple):
    """The file names of an image and its table, and how to describe a row of that table."""

    image: str
    table: str = ""
    label_column: str = "index"
    describe_row: Callable[[TableRow], list[str | None]] = _describe_region

    def describe_labels(self, rows: Sequence[TableRow]) -> dict[int, str]:
        """Return the text that follows each label's name in the page's lists."""
        texts = {row.get(self.label_column): ", ".join(map(str, filter(None, self.describe_row(row)))) for row in rows}
        return {label: text for label, text in texts.items() if label and text}


STUDY_LAYERS = {
    LESIONS: Layer(LESION_NUMBERS, LESION_TABLE, "lesion", _describe_lesion),
    STRUCTURES: Layer(STRUCTURE_LABELS, STRUCTURE_TABLE),
    TUMOUR: Layer(TUMOUR_LABELS),
    PARCELS: Layer(PARCEL_LABELS, PARCEL_TABLE),
    THICKNESS: Layer(THICKNESS_IMAGE),
}


def quantise_thickness(thickness_mm: np.ndarray) -> np.ndarray:
    """Convert a thickness map, which is 0 or NaN outside the cortex, to the labels of the thickness legend."""
    return np.rint(np.nan_to_num(thickness_mm) / _THICKNESS_STEP_MM).clip(0, _MAX_THICKNESS_LABEL).astype(np.uint8)


def serialise_legends() -> dict[str, JsonLegend]:
    """Return each layer's name, colour and opacity by label. Lesions have the colour of the tissues' label 4."""
    legends = LEGENDS | {CHANGE: CHANGE_LEGEND}
    return {
        name: {label: entry._asdict() for label, entry in legends[name].items()}
        for name in (TISSUES, STRUCTURES, PARCELS, TUMOUR, CHANGE)
    } | {THICKNESS: _build_thickness_legend()}


def _build_thickness_legend() -> JsonLegend:
    knots_mm = np.linspace(*_THICKNESS_RANGE_MM, len(_VIRIDIS))
    legend = {}
    for label in range(1, _MAX_THICKNESS_LABEL + 1):
        thickness_mm = round(label * _THICKNESS_STEP_MM, 1)
        colour = [round(np.interp(thickness_mm, knots_mm, channel)) for channel in zip(*_VIRIDIS, strict=True)]
        is_on_bar = knots_mm[0] <= thickness_mm <= knots_mm[-1]
        legend[label] = {"name": f"{thickness_mm} mm", "colour": colour, "opacity": 255, "is_on_bar": bool(is_on_bar)}
    return legend
