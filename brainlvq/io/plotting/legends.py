"""The name and colour of every label in each kind of label image."""

import colorsys
from collections.abc import Mapping
from typing import NamedTuple

from brainlvq.names import CORE, CSF, ENHANCING, GM, KIND_NAMES, LABEL_NAMES, LESION, OEDEMA, PART_NAMES, WM
from brainlvq.parcels import PARCELS
from brainlvq.structures import SIDED_STRUCTURES, Colour, get_structure_labels


class LegendEntry(NamedTuple):
    name: str
    colour: Colour
    opacity: int = 170  # of 255, over a scan


type Legend = Mapping[int, LegendEntry]

# Okabe and Ito's colour-blind-safe blue, green and vermilion. Their yellow is too close to vermilion, so WM is cream.
TISSUE_LEGEND: Legend = {
    CSF: LegendEntry(LABEL_NAMES[CSF], (0, 114, 178), 190),
    GM: LegendEntry(LABEL_NAMES[GM], (0, 158, 115), 150),
    WM: LegendEntry(LABEL_NAMES[WM], (255, 248, 214), 150),
    LESION: LegendEntry(LABEL_NAMES[LESION], (213, 94, 0), 215),
}
# Cerebral white matter, outer CSF and lesions are transparent, so that the scan shows between the structures.
STRUCTURE_LEGEND: Legend = {
    number: LegendEntry(
        name, colour, 0 if number in get_structure_labels("cerebral WM", "outer CSF", "lesion") else 170
    )
    for number, (name, _, colour) in SIDED_STRUCTURES.items()
}
PARCEL_LEGEND: Legend = {number: LegendEntry(parcel.name, parcel.colour) for number, parcel in PARCELS.items()}
# Okabe and Ito's again: sky blue, yellow and reddish purple.
TUMOUR_LEGEND: Legend = {
    CORE: LegendEntry(PART_NAMES[CORE], (86, 180, 233), 130),
    OEDEMA: LegendEntry(PART_NAMES[OEDEMA], (240, 228, 66), 80),
    ENHANCING: LegendEntry(PART_NAMES[ENHANCING], (204, 60, 140), 150),
}
CHANGE_LEGEND: Legend = {
    kind: LegendEntry(KIND_NAMES[kind], colour)
    for kind, colour in zip(KIND_NAMES, [(255, 64, 160), (240, 228, 66), (86, 180, 233), (0, 220, 160)], strict=True)
}


def make_numbered_legend(noun: str, count: int) -> Legend:
    """Return the legend of labels 1 to `count`, named `noun` and their number."""
    return {number: LegendEntry(f"{noun} {number}", make_distinct_colour(number)) for number in range(1, count + 1)}


def make_distinct_colour(number: int) -> Colour:
    """Return a light colour. The hues of consecutive numbers are a golden angle apart."""
    red, green, blue = colorsys.hls_to_rgb(0.58 + number * 0.382, (0.62, 0.74, 0.84)[number % 3], 0.7)
    return round(255 * red), round(255 * green), round(255 * blue)


def format_hex_colour(colour: Colour) -> str:
    return f"#{bytes(colour).hex()}"
