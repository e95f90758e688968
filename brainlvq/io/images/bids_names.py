"""Parse the names of BIDS files and directories."""

import re
from dataclasses import dataclass
from pathlib import PurePath

from brainlvq.names import CONTRASTS

PARTICIPANT, SESSION = "sub", "ses"
_LABEL = "[A-Za-z0-9+]+"
_ENTITY = re.compile(
    rf"((?i:sub|ses)|task|acq|ce|rec|dir|run|mod|echo|flip|inv|mt|part|proc|hemi|space|chunk|atlas|seg|res|den|label|desc)"
    rf"-({_LABEL})"
)
_VISIT_DIRECTORY = re.compile(rf"(?:^|/)(sub-{_LABEL})(?:/(ses-{_LABEL}))?(?:/anat)?$")
_SUFFIXES = {contrast.bids_suffix for contrast in CONTRASTS.values()}
_SCAN_SUFFIXES = {suffix.lower() for suffix in (*_SUFFIXES, "UNIT1")}
_CONTRAST_IN_LABEL = re.compile("|".join([*CONTRASTS, "rage"]), re.IGNORECASE)
_PRE_CONTRAST_LABELS = {"", "no", "none", "pre", "native"}


@dataclass(frozen=True)
class BidsName:
    """A file name, split into BIDS entities, suffix and extension.

    >>> BidsName.parse("sub-01_acq-fast_old_T1w.nii.gz")
    BidsName(entities={'sub': '01', 'acq': 'fast'}, unparsed_parts=('old',), suffix='T1w', extension='.nii.gz')
    """

    entities: dict[str, str]
    unparsed_parts: tuple[str, ...]  # the parts before the suffix that are no entities; a true BIDS name has none
    suffix: str
    extension: str

    @classmethod
    def parse(cls, name: str) -> BidsName:
        *parts, last = name.split("_")
        matches = {part: _ENTITY.fullmatch(part) for part in parts}
        suffix, dot, extension = last.partition(".")
        entities = {match[1].lower(): match[2] for match in matches.values() if match}
        return cls(entities, tuple(part for part in parts if not matches[part]), suffix, dot + extension)

    @property
    def has_scan_suffix(self) -> bool:
        """True if the suffix is that of a contrast."""
        return self.suffix.lower() in _SCAN_SUFFIXES

    @property
    def is_bids(self) -> bool:
        return PARTICIPANT in self.entities and not self.unparsed_parts

    @property
    def descriptive_entities(self) -> str:
        """The formatted entities that identify neither the subject nor the image type."""
        identifying = (PARTICIPANT, SESSION, "ce", "part", "run")
        return self.format_entities(*(key for key in self.entities if key not in identifying))

    def format_entities(self, *keys: str) -> str:
        """Format those of `keys` that the name has, each followed by "_"."""
        return "".join(f"{key}-{self.entities[key]}_" for key in keys if key in self.entities)

    def applies_to(self, other: BidsName) -> bool:
        """Return whether a sidecar of this name applies to `other`, by the inheritance principle."""
        return self.suffix == other.suffix and self.entities.items() <= other.entities.items()


def strip_subject_entities(name: str) -> str:
    """Remove the participant and session and, from a BIDS scan's name, every entity with a free-text label.

    >>> strip_subject_entities("sub-T2_acq-star_ce-gad_T1w"), strip_subject_entities("sub-T2_ses-post_desc-brain_mask")
    ('T1w_ce', 'desc-brain_mask')
    """
    parsed = BidsName.parse(name)
    if parsed.is_bids and parsed.has_scan_suffix:
        agent = "" if parsed.entities.get("ce", "").lower() in _PRE_CONTRAST_LABELS else "_ce"
        return f"{parsed.format_entities('part')}{parsed.suffix}{agent}{parsed.extension}"
    # In a name that only ends as in BIDS, the suffix still outranks a contrast in the label of its acquisition.
    acquisition = parsed.entities.get("acq", "") if parsed.has_scan_suffix else ""
    keys = (PARTICIPANT, SESSION, *(["acq"] if _CONTRAST_IN_LABEL.search(acquisition) else []))
    removed = {parsed.format_entities(key).lower() for key in keys}
    return "_".join(part for part in name.split("_") if f"{part}_".lower() not in removed)


def strip_non_visit_entities(name: str) -> str:
    """Reduce a BIDS name to its participant and session, since its other labels can resemble a visit or a date.

    >>> strip_non_visit_entities("sub-01_ses-1_acq-v2_T1w.nii"), strip_non_visit_entities("P1_v2_T1w.nii")
    ('sub-01_ses-1_', 'P1_v2_T1w.nii')
    """
    parsed = BidsName.parse(name)
    return parsed.format_entities(PARTICIPANT, SESSION) if parsed.is_bids else name


def get_output_prefix(name: str) -> str:
    """Return the participant and session entities of a BIDS scan's name, and "" for any other name."""
    parsed = BidsName.parse(name)
    prefix = parsed.format_entities(PARTICIPANT, SESSION)
    is_scan = parsed.suffix in _SUFFIXES and parsed.extension in (".nii", ".nii.gz")
    is_well_formed = name.startswith(prefix) and all("-" in part for part in parsed.unparsed_parts)
    return prefix if is_scan and is_well_formed and PARTICIPANT in parsed.entities else ""


def parse_visit_directory(directory: PurePath) -> tuple[str, ...]:
    """Return ("sub-01",) or ("sub-01", "ses-1") for an absolute path that ends so or in its anat/, and otherwise ()."""
    match = _VISIT_DIRECTORY.search(directory.as_posix())
    return tuple(filter(None, match.groups())) if match else ()


def is_participant_directory(name: str) -> bool:
    return name.startswith(f"{PARTICIPANT}-")
