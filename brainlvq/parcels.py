"""The 62 cortical parcels of the Desikan-Killiany-Tourville protocol, with FreeSurfer's labels, names and colours."""

from typing import NamedTuple

from brainlvq.structures import Colour

LOBES = ("frontal", "cingulate", "occipital", "temporal", "parietal", "insula")


class Parcel(NamedTuple):
    """One label of the parcel image."""

    name: str
    colour: Colour
    lobe: str


_HEMISPHERE_PARCELS = {
    2: Parcel("caudalanteriorcingulate", (125, 100, 160), "cingulate"),
    3: Parcel("caudalmiddlefrontal", (100, 25, 0), "frontal"),
    5: Parcel("cuneus", (220, 20, 100), "occipital"),
    6: Parcel("entorhinal", (220, 20, 10), "temporal"),
    7: Parcel("fusiform", (180, 220, 140), "temporal"),
    8: Parcel("inferiorparietal", (220, 60, 220), "parietal"),
    9: Parcel("inferiortemporal", (180, 40, 120), "temporal"),
    10: Parcel("isthmuscingulate", (140, 20, 140), "cingulate"),
    11: Parcel("lateraloccipital", (20, 30, 140), "occipital"),
    12: Parcel("lateralorbitofrontal", (35, 75, 50), "frontal"),
    13: Parcel("lingual", (225, 140, 140), "occipital"),
    14: Parcel("medialorbitofrontal", (200, 35, 75), "frontal"),
    15: Parcel("middletemporal", (160, 100, 50), "temporal"),
    16: Parcel("parahippocampal", (20, 220, 60), "temporal"),
    17: Parcel("paracentral", (60, 220, 60), "frontal"),
    18: Parcel("parsopercularis", (220, 180, 140), "frontal"),
    19: Parcel("parsorbitalis", (20, 100, 50), "frontal"),
    20: Parcel("parstriangularis", (220, 60, 20), "frontal"),
    21: Parcel("pericalcarine", (120, 100, 60), "occipital"),
    22: Parcel("postcentral", (220, 20, 20), "parietal"),
    23: Parcel("posteriorcingulate", (220, 180, 220), "cingulate"),
    24: Parcel("precentral", (60, 20, 220), "frontal"),
    25: Parcel("precuneus", (160, 140, 180), "parietal"),
    26: Parcel("rostralanteriorcingulate", (80, 20, 140), "cingulate"),
    27: Parcel("rostralmiddlefrontal", (75, 50, 125), "frontal"),
    28: Parcel("superiorfrontal", (20, 220, 160), "frontal"),
    29: Parcel("superiorparietal", (20, 180, 140), "parietal"),
    30: Parcel("superiortemporal", (140, 220, 220), "temporal"),
    31: Parcel("supramarginal", (80, 160, 20), "parietal"),
    34: Parcel("transversetemporal", (150, 150, 200), "temporal"),
    35: Parcel("insula", (255, 192, 32), "insula"),
}

# The atlas stores indices into this order, so scripts/make_atlas.py must be run after a change of it.
PARCELS = {
    offset + label: parcel._replace(name=f"ctx-{hemisphere}-{parcel.name}")
    for hemisphere, offset in (("lh", 1000), ("rh", 2000))
    for label, parcel in _HEMISPHERE_PARCELS.items()
}
