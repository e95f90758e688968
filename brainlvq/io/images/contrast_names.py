"""Infer an image's contrast, or why it is no input, from its file name or series description."""

import re
from functools import lru_cache

from brainlvq.io.images.bids_names import strip_subject_entities
from brainlvq.names import FLAIR, PD, T1, T1C, T2

_MISSING_SEPARATOR = re.compile(r"(?<![a-z])([23]d|axial|ax|sag|cor|tra)(?=t[12]|flair)|(?<=t[12])(?=[23]d)")
_TOKEN = re.compile(r"(?<![a-z])t\d(?!\d)|\+ ?c(?![a-z])|(?<![a-z])c\+|\*|[^\W\d_]+|\d+")
# "C-", "Gd(-)" and " -C". Any other hyphen only joins words.
_MINUS_AGENT = re.compile(
    r"(?<![a-z])(?:c|ce|gd|gado?|km|mdc)(?:-(?![a-z0-9])| ?\(-\))|(?<=[ _(])-(?:c|ce|gd|gado?|km|mdc)(?![a-z+])"
)


def tokenize_name(name: str) -> list[str]:
    """Split `name` into lower-case words and numbers, without the free-text entities of a BIDS name.

    >>> tokenize_name("sub-T2_ses-post_sT1W_3D"), tokenize_name("T1 C-")
    (['s', 't1', 'w', '3', 'd'], ['t1', 'no', 'c'])
    """
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", strip_subject_entities(name)).lower()
    return _TOKEN.findall(_MISSING_SEPARATOR.sub(r"\1 ", _MINUS_AGENT.sub(" no c ", name)))


def compile_phrases(*phrases: str) -> re.Pattern[str]:
    """Compile a pattern that matches any of `phrases` as whole tokens in `" ".join(tokenize_name(name))`."""
    return re.compile(rf"(?<!\S)(?:{'|'.join(phrases)})(?!\S)")


_AGENT = (
    r"(?:w?(?:ce|gd|gado?)|gado(?:lin|ter|but|ben)\w+|gad[ao]vist|dotarem|clariscan|magnevist|(?:multi|pro)hance|omniscan"
    r"|km|mdc|[ck]ontrast(?!s[iı]z)\w*|контраст\w*|enh(?:anced)?|in[jy]e[ck]\w+|inj|iniezione)"
)
_WITHOUT_OR_BEFORE = (
    "(?:non?|not|without|wo|w o|un|pr[eéèä]|before|prior|sans|avant|ohne|vor|senza|prima|sin|sem|antes|zonder|voor|bez"
    "|przed|před|utan|uden|uten|ilman|före|før|ennen|без|до)"
)
_STOP_WORD = "(?:to|de|del|della|di|do|da|du|der|la|le|l|iv|i v|mezzo|medio|meio|produit|any)"

_POST_CONTRAST = compile_phrases(
    _AGENT, r"w?post(?:gd|gado?|[ck]on\w*|c|km|mdc)?", r"\+ ?c", r"c\+", "t1 (?:w )?c", "t1 wc", "^c t1"
)
_NEGATED_AGENT = compile_phrases(
    rf"{_WITHOUT_OR_BEFORE}(?: {_STOP_WORD})* (?:{_AGENT}|c)(?:(?: {_STOP_WORD})* {_AGENT})*",
    rf"{_AGENT} (?:none|no|pre|native|free|nélkül|öncesi)",
)
_PRE_CONTRAST = compile_phrases("pre(?! op)", "pre(?:gd|gado?|contrast)", "nati[fv]e?")
_OTHER_POST = compile_phrases(r"post ?(?:op|proc|fossa)\w*")
_WITH_AND_WITHOUT = compile_phrases("with and without", "w wo")  # the name of a whole examination


def is_post_contrast_name(name: str) -> bool:
    """Return whether `name` says, in any scanner's language, that an agent had been given.

    >>> is_post_contrast_name("T1 KONTRAST"), is_post_contrast_name("T1 senza mezzo di contrasto")
    (True, False)
    """
    text = _OTHER_POST.sub("", _NEGATED_AGENT.sub("", " ".join(tokenize_name(name))))
    return bool(_POST_CONTRAST.search(" ".join(text.split())))


def is_pre_contrast_name(name: str) -> bool:
    """Return whether `name` says that the scan was acquired without a contrast agent, or before it."""
    text = " ".join(tokenize_name(name))
    return (
        bool(_NEGATED_AGENT.search(text) or _PRE_CONTRAST.search(text))
        and not _WITH_AND_WITHOUT.search(text)
        and not is_post_contrast_name(name)
    )


MASK, LOCALISER, T2_STAR = "a mask", "a localiser", "T2*-weighted"
DERIVED, OTHER_KIND, UNKNOWN = "a derived image", "another kind of scan", "of unknown contrast"

_WEIGHTING_PATTERNS = {
    T1: compile_phrases("t1", r"\w*mp ?rage", "[fi]?spgr", "irf?spgr", "bravo", "mp 2 rage"),
    T2: compile_phrases("t2"),
    FLAIR: compile_phrases(r"\w?flair(?:w|tra|ax|sag|cor)?", "t2 f", "dark ?fluid", "da ?fl", "fluid attenuated"),
    PD: compile_phrases("pdw?i?", "proton ?density"),
}
_UNIFORM = compile_phrases("uni(?: ?den| images)?", "unit 1")  # the T1-weighted image of an MP2RAGE
_DENOISED = compile_phrases("uni ?den", "denoised")
_PLANE = compile_phrases("ax", "axi", "axial", "tra", "sag", "sagittal", "cor", "coronal")

# Phrases that resemble a contrast or a reason for exclusion, but are neither.
_IGNORED_PHRASES = compile_phrases(
    r"(?:in|on|reg|coreg|regto)(?: 2)? (?:t1|t2|flair)(?: w)?(?= space|$)",
    r"(?:to|onto) (?:t1|t2|flair)",
    r"space (?:t1|t2) w",
    r"pd \d+(?=.* (?:t1|t2|flair|mprage))",  # a participant with Parkinson's disease
    r"bias (?:field )?cor\w*",
    r"lesions? filled",
)
_EXCLUSION_PATTERNS = {
    MASK: compile_phrases(r"\w*masks?", "msk"),
    "a label map": compile_phrases(
        r"[adw]?seg", r"segm\w*", "(?:prob|pve|syn?th)seg", "truth", "groundtruth", "gt", r"label\w*", "lesions?",
        "roi", "consensus", "structures", "pve", "mixeltype", "atlas", "aparc", "wmh", "gm", "wm", "csf",
        r"^m?w?r?c [1-6](?= t[12])",
    ),
    LOCALISER: compile_phrases(
        r"locali[sz]\w+", "loc", r"\w*scout", "survey", r"3 pl(?:ane)?", r"calib\w*", "smartbrain",
    ),
    T2_STAR: compile_phrases(
        r"\*", r"star\w?", "t2 s", "swi", "swan", "hemo", "medic", "merge", r"t2 (?:\S+ )*(?:gre|ffe|fl [23] d|flash)",
    ),
    DERIVED: compile_phrases(
        r"\w*map", "ratio", r"divided\w*", "rho", "phase", "ph$", "real", "imag", "imaginary", "bias", "biasfield",
        "field", "warp", "jacobian", "mip", "minip", "subtraction", "(?:post|gd|ce|c) sub$", "template", "^mni 152",
        r"mp 2 rage (?:\S+ )*t1 images",
    ),
    "one inversion of an MP2RAGE": compile_phrases("inv [12]"),
    OTHER_KIND: compile_phrases(
        "dwi", "dti", "adc", "diff(?:usion)?", "bold", "fmri", "asl", r"perf\w*", "dsc", "dce", "tof", "mra", "stir",
        "psir", "ciss", "fiesta", r"[ctl]?spine", "cervical", "lumbar", "inplane", "angio",
        "(?:mts|mtr|mpm|vfa|megre|mese|irt 1)$",
    ),
}  # fmt: skip
_OTHER_MASK = compile_phrases(
    r"(?:les|lesions?|tumou?r|stroke|infarct|o?edema|wmh|wm|gm|csf|white|gr[ae]y|head|skull|scalp|face|deface|roi)(?:mask)?",
    r"ventricle\w*", r"hippo\w*", "seg", "truth", "gt", "label", "consensus", "dwi", "bold", "func",
)  # fmt: skip
_BRAIN_MASK = compile_phrases("brain ?mask", "mask brain", "(?:bet|icv|intracranial) mask")


@lru_cache(maxsize=1024)
def parse_weightings(name: str) -> tuple[str, ...]:
    """Return each of T1, T2, FLAIR and PD that `name` could denote, ignoring any contrast agent."""
    if get_exclusion_reason(name):
        return ()
    text = _normalize_name(name)
    named = [contrast for contrast, pattern in _WEIGHTING_PATTERNS.items() if pattern.search(text)]
    if not named and _UNIFORM.search(text):
        return (T1,)
    if named == [T2, FLAIR]:
        return (FLAIR,)
    if named == [T1, FLAIR] and "t1 flair" in text and _PLANE.search(text):
        return (T1,)  # "Ax T1 FLAIR" is a T1-weighted sequence; without the plane, T1 may as well be a visit
    if named == [T2] and "tirm" in text.split():
        return (T2, FLAIR)  # only the inversion time tells
    return tuple(named)


@lru_cache(maxsize=1024)
def parse_contrasts(name: str) -> tuple[str, ...]:
    """Return every contrast that `name` could denote: none, one, or several if it is ambiguous.

    >>> parse_contrasts("t2_tirm_tra_dark-fluid"), parse_contrasts("pd+t2_tse"), parse_contrasts("T1_post")
    (('FLAIR',), ('T2', 'PD'), ('T1c',))
    """
    named = parse_weightings(name)
    # The agent turns vessels bright on T1. On T2 and FLAIR it changes little, and they are often acquired after it.
    if T1 in named and is_post_contrast_name(name):
        return (T1C,) if len(named) == 1 else ()
    return named


def parse_unique_contrast(name: str) -> str | None:
    """Return the contrast if `name` denotes exactly one, and otherwise None.

    >>> parse_unique_contrast("BraTS-001-t2f"), parse_unique_contrast("x_mprage"), parse_unique_contrast("T2star")
    ('FLAIR', 'T1', None)
    """
    named = parse_contrasts(name)
    return named[0] if len(named) == 1 else None


def get_exclusion_reason(name: str) -> str | None:
    """Return why an image of this `name` is no input, in words that follow "it is", or None.

    >>> get_exclusion_reason("T1_seg"), get_exclusion_reason("T1 pre contrast")
    ('a label map', None)
    """
    text = _normalize_name(name)
    return next((reason for reason, pattern in _EXCLUSION_PATTERNS.items() if pattern.search(text)), None)


def is_uniform_image_name(name: str) -> bool:
    """Return whether `name` denotes an MP2RAGE's UNI image."""
    return bool(_UNIFORM.search(_normalize_name(name)))


def is_denoised_name(name: str) -> bool:
    """Return whether `name` denotes a UNI image with a denoised background."""
    return bool(_DENOISED.search(_normalize_name(name)))


def is_brain_mask_candidate(name: str) -> bool:
    """Return whether `name` contains "mask" and no term that rules out the brain."""
    text = _normalize_name(name)
    return bool(_EXCLUSION_PATTERNS[MASK].search(text)) and not _OTHER_MASK.search(text)


def is_brain_mask_name(name: str) -> bool:
    """Return whether `name` explicitly denotes a brain mask."""
    return is_brain_mask_candidate(name) and bool(_BRAIN_MASK.search(_normalize_name(name)))


def _normalize_name(name: str) -> str:
    text = " ".join(tokenize_name(name))
    filtered = " ".join(_IGNORED_PHRASES.sub("", text).split())
    # In "P01_reg_T1" the last word is the contrast itself, not the target of a registration.
    has_lost_contrast = any(pattern.search(text) for pattern in _WEIGHTING_PATTERNS.values()) and not any(
        pattern.search(filtered) for pattern in _WEIGHTING_PATTERNS.values()
    )
    return text if has_lost_contrast else filtered
