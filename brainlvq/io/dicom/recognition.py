"""Infer the contrast of a DICOM image from its header."""

import re

from brainlvq.io.dicom.frames import Header
from brainlvq.io.images import contrast_names as names
from brainlvq.names import FLAIR, PD, T1, T1C, T2

FIELD_MAP = "part of a field map"
_STATED_CONTRASTS = {"T1": T1, "T2": T2, "PROTON_DENSITY": PD, "FLUID_ATTENUATED": FLAIR}
_COMPUTED_TYPE = re.compile(r"(?:.*[ _])?(?:MIP|MINIP|MNIP|MAP|ADC|SUB|SUBTRACTION|PROJECTION IMAGE|SCREEN SAVE)")
# The standard's FIELD_MAP, and the terms of Philips ("B0 MAP", or "B0" alone) and Siemens.
_FIELD_MAP_TYPE = re.compile(r"(?:FIELD|FLIP ANGLE|B[01])[ _]?MAP|B[01]")


def recognise_contrast(header: Header) -> tuple[str | None, str | None]:
    """Return (contrast, None), or (None, the reason for exclusion in words that follow "it is")."""
    description = get_scan_description(header)
    if reason := get_header_exclusion_reason(header) or names.get_exclusion_reason(description):
        return None, reason
    named, timed = names.parse_weightings(description), _infer_contrast_from_timing(header)
    # One description covers both echoes of a PD and T2 scan, and a FLAIR is often described as T2.
    use_timing = len(named) != 1 or (named[0] in (T2, PD) and timed in (T2, PD, FLAIR))
    contrast = T1 if "UNI" in header.image_type else timed if use_timing else named[0]
    # Some scanners record the agent in every series of a study, so a pre-contrast description overrides it.
    has_agent = header.has_agent and not names.is_pre_contrast_name(description)
    if contrast == T1 and (has_agent or names.is_post_contrast_name(description)):
        return T1C, None
    if contrast == T2 and header.sequence == {"GR"} and header.echo_time < 60:
        return None, names.T2_STAR
    if contrast != T1 and 0 < header.inversion_time < 350 and "IR" in header.sequence:
        return None, names.OTHER_KIND  # STIR
    return contrast, None if contrast else names.UNKNOWN


def get_header_exclusion_reason(header: Header) -> str | None:
    """Return why the image is no input whatever its description, or None."""
    if header.modality not in ("MR", "OT", ""):
        return "not an MR image"
    if "LOCALIZER" in header.image_type:
        return names.LOCALISER
    if not header.is_magnitude or header.is_colour or any(map(_COMPUTED_TYPE.fullmatch, header.image_type)):
        return names.DERIVED
    if "EP" in header.sequence or header.image_type & {"DIFFUSION", "PERFUSION", "ANGIO", "FMRI"}:
        return names.OTHER_KIND
    return None


def is_field_map(header: Header) -> bool:
    """Return whether the frame is a B0 or B1 map. The magnitude frames of its series have the timing of a T1."""
    return any(map(_FIELD_MAP_TYPE.fullmatch, header.image_type))


def is_uniform_image(header: Header) -> bool:
    """Return whether this is the T1-weighted image of an MP2RAGE."""
    return "UNI" in header.image_type or names.is_uniform_image_name(header.description)


def get_scan_description(header: Header) -> str:
    """Return the description without a multi-word patient name or ID, such as S01_POST, which would be misread."""
    description = header.description
    for identifier in header.identifiers:
        if len(words := re.findall(r"[^\W_]+", identifier)) > 1 and not names.parse_weightings(identifier):
            description = _remove_word(r"[\W_]*".join(map(re.escape, words)), description)
    return description


def redact_description(header: Header) -> str:
    """Return the description without the words of the patient's name and IDs. It is for the terminal, never a file."""
    description = header.description
    for word in sorted(re.findall(r"[^\W_]{3,}", " ".join(header.identifiers)), key=len, reverse=True):
        if not names.parse_weightings(word):
            description = _remove_word(re.escape(word), description)
    return description.strip(" _^-")


def _remove_word(pattern: str, text: str) -> str:
    return re.sub(rf"(?<![a-z]){pattern}(?![a-z])", "", text, flags=re.IGNORECASE)


def _infer_contrast_from_timing(header: Header) -> str | None:
    """Apply the textbook ranges of repetition, echo and inversion time."""
    repetition, echo, inversion = header.repetition_time, header.echo_time, header.inversion_time
    stated = _STATED_CONTRASTS.get(header.stated_contrast)
    if not (repetition and echo):
        return stated
    if echo >= 60 and (inversion >= 1500 or stated == FLAIR):
        return FLAIR
    if inversion >= 350:
        return T1 if inversion < 1500 and echo < 40 else None
    if "GR" in header.sequence or repetition < 100:
        return T1 if (header.is_3d or stated == T1) and echo < 8 else None
    if repetition < 1000:
        return T1 if echo < 30 else None
    return T2 if echo >= 60 else PD if echo < 45 and repetition >= 1500 else None
