"""The structures, with FreeSurfer's labels, names and colours, and the model's tissue classes."""

from typing import NamedTuple

from brainlvq.names import CSF, GM, LESION, WM

Colour = tuple[int, int, int]

# Each class has prototypes of its own. The first three are the main class of CSF, GM and WM.
CLASSES = {
    "outer CSF": CSF,
    "cortex": GM,
    "cerebral WM": WM,
    "ventricles": CSF,
    "cerebellar cortex": GM,
    "cerebellar WM": WM,
    "brainstem": WM,
    "thalamus": GM,
    "caudate": GM,
    "putamen": GM,
    "pallidum": GM,
    "hippocampus": GM,
    "amygdala": GM,
    "accumbens": GM,
    "ventral diencephalon": GM,
}


class Structure(NamedTuple):
    """A bilateral structure, or a midline one, which has the same label for both sides."""

    name: str
    left: int
    right: int
    tissue_class: str
    colour: Colour
    right_colour: Colour | None = None  # where it differs

    @property
    def tissue(self) -> int:
        return CLASSES.get(self.tissue_class, LESION)


class SidedStructure(NamedTuple):
    """One label of the structures' image."""

    name: str
    tissue: int
    colour: Colour


# The atlas stores indices into this tuple, so scripts/make_atlas.py must be run after a change of order.
STRUCTURES = (
    Structure("CSF", 24, 24, "outer CSF", (60, 60, 60)),
    Structure("ctx-{hemisphere}-frontal-lobe", 1301, 2301, "cortex", (25, 100, 40)),
    Structure("{side}-Cerebral-White-Matter", 2, 41, "cerebral WM", (245, 245, 245), (0, 225, 0)),
    Structure("{side}-Lateral-Ventricle", 4, 43, "ventricles", (120, 18, 134)),
    Structure("{side}-Inf-Lat-Vent", 5, 44, "ventricles", (196, 58, 250)),
    Structure("3rd-Ventricle", 14, 14, "ventricles", (204, 182, 142)),
    Structure("4th-Ventricle", 15, 15, "ventricles", (42, 204, 164)),
    Structure("{side}-Cerebellum-White-Matter", 7, 46, "cerebellar WM", (220, 248, 164)),
    Structure("{side}-Cerebellum-Cortex", 8, 47, "cerebellar cortex", (230, 148, 34)),
    Structure("Brain-Stem", 16, 16, "brainstem", (119, 159, 176)),
    Structure("{side}-Thalamus", 10, 49, "thalamus", (0, 118, 14)),
    Structure("{side}-Caudate", 11, 50, "caudate", (122, 186, 220)),
    Structure("{side}-Putamen", 12, 51, "putamen", (236, 13, 176)),
    Structure("{side}-Pallidum", 13, 52, "pallidum", (12, 48, 255), (13, 48, 255)),
    Structure("{side}-Hippocampus", 17, 53, "hippocampus", (220, 216, 20)),
    Structure("{side}-Amygdala", 18, 54, "amygdala", (103, 255, 255)),
    Structure("{side}-Accumbens-area", 26, 58, "accumbens", (255, 165, 0)),
    Structure("{side}-VentralDC", 28, 60, "ventral diencephalon", (165, 42, 42)),
    Structure("ctx-{hemisphere}-cingulate-lobe", 1303, 2303, "cortex", (100, 25, 0)),
    Structure("ctx-{hemisphere}-occipital-lobe", 1304, 2304, "cortex", (120, 70, 50)),
    Structure("ctx-{hemisphere}-temporal-lobe", 1305, 2305, "cortex", (220, 20, 100)),
    Structure("ctx-{hemisphere}-parietal-lobe", 1306, 2306, "cortex", (220, 20, 10)),
    Structure("ctx-{hemisphere}-insula-lobe", 1307, 2307, "cortex", (255, 192, 32)),
    Structure("{side}-Lesion", 25, 57, "lesion", (255, 165, 0)),
)

SIDED_STRUCTURES = dict(
    sorted(
        (label, SidedStructure(structure.name.format(side=side, hemisphere=hemisphere), structure.tissue, colour))
        for structure in STRUCTURES
        for label, side, hemisphere, colour in (
            (structure.left, "Left", "lh", structure.colour),
            (structure.right, "Right", "rh", structure.right_colour or structure.colour),
        )
    )
)


def get_structure_labels(*classes: str) -> list[int]:
    """Return the sorted labels of all structures of `classes`.

    >>> get_structure_labels("thalamus", "brainstem")
    [10, 16, 49]
    """
    return sorted(
        {
            label
            for structure in STRUCTURES
            if structure.tissue_class in classes
            for label in (structure.left, structure.right)
        }
    )
