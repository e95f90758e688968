"""The fixed names and numbers of contrasts, tissues and engines."""

from typing import NamedTuple


class Contrast(NamedTuple):
    """The prior knowledge of an MRI contrast."""

    bids_suffix: str
    appearance: tuple[float, float, float]  # adult CSF, GM and WM intensities, scaled from 0 to 1
    darkest_signal: float  # the minimum signal in a typical brain, as a fraction of its intensity range
    bids_entity: str = ""  # distinguishes it from another contrast with the same suffix


T1, T1C, T2, FLAIR, PD = "T1", "T1c", "T2", "FLAIR", "PD"
CONTRASTS = {  # the first one given is the reference grid
    T1: Contrast("T1w", (0, 0.6, 1), 0.25),
    T1C: Contrast("T1w", (0, 0.6, 1), 0.25, "ce-contrast_"),  # after a contrast agent
    T2: Contrast("T2w", (1, 0.25, 0), 0.4),
    FLAIR: Contrast("FLAIR", (0, 1, 0.75), 0.2),
    PD: Contrast("PDw", (1, 0.75, 0), 1.0),
}
ANY_CONTRAST = f"{T1}, {T2}, {FLAIR} or {PD}"  # for messages
BRAIN_MASK, LESION_MASK = "mask", "lesion_mask"
ROLES = (*CONTRASTS, BRAIN_MASK, LESION_MASK)

CSF, GM, WM, LESION = 1, 2, 3, 4
LABEL_NAMES = {CSF: "CSF", GM: "GM", WM: "WM", LESION: "lesion"}

CORE, OEDEMA, ENHANCING = 1, 2, 3
PART_NAMES = {CORE: "non-enhancing core", OEDEMA: "oedema", ENHANCING: "enhancing"}
PART_COLUMNS = {CORE: "non_enhancing_ml", OEDEMA: "oedema_ml", ENHANCING: "enhancing_ml"}
PERIVENTRICULAR, JUXTACORTICAL, INFRATENTORIAL, DEEP = "periventricular", "juxtacortical", "infratentorial", "deep"
LOCATIONS = (PERIVENTRICULAR, JUXTACORTICAL, INFRATENTORIAL, DEEP)
MASS, SPOT = "mass", "spot"
NEW, ENLARGED, SHRUNK, GONE = 1, 2, 3, 4
KIND_NAMES = {NEW: "new", ENLARGED: "enlarged", SHRUNK: "shrunk", GONE: "gone"}
# The keys of a report's "lesion_summary". Masses are counted separately, and have no location.
LESION_SUMMARY = (
    *(f"{group}_{measure}" for group in (*LOCATIONS, MASS) for measure in ("count", "ml")),
    "enhancing_spot_count",
    *PART_COLUMNS.values(),
)

MAP_ENGINES = ("fmig", "migsom", "gsom")
ENGINES = ("owlvq", "owcluster", "fcm", "fkcn", *MAP_ENGINES)


def get_option_name(role: str) -> str:
    """Return the command-line option for `role`. Its keyword and manifest column are `role` in lower case."""
    return f"--{role.lower().replace('_', '-')}"
