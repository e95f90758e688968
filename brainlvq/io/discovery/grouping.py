"""Group the image files of one directory into visits by their names."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import pairwise
from pathlib import Path

from brainlvq.io.discovery.study import NamedImage
from brainlvq.io.images.bids_names import PARTICIPANT, BidsName, strip_non_visit_entities
from brainlvq.io.images.contrast_names import parse_contrasts, parse_unique_contrast, parse_weightings, tokenize_name
from brainlvq.io.images.itk import ITK_EXTENSIONS
from brainlvq.names import T1C

_EXTENSION = re.compile(
    rf"(?:\.(?:nii|img|hdr|mgh|mnc)(?:\.gz|\.bz2)?|\.mgz|{'|'.join(map(re.escape, ITK_EXTENSIONS))})$", re.IGNORECASE
)
_DATE = re.compile(r"(?<!\d)(?:19|20)\d\d-?(?:0[1-9]|1[0-2])-?[0-3]\d")
_SESSION = re.compile(
    r"(?<![a-z])(?:ses-[a-z0-9]+(?=_)|(?:ses|session|visit|study|tp|timepoint|month|week|year)[-_ ]?\d+|v\d+(?=[-_ ])"
    r"|baseline|follow[-_ ]?up\d*|(?:pre|post)[-_ ]?op(?![a-z]))",
    re.IGNORECASE,
)
_TIME_POINT = re.compile(r"t\d")
_REPEAT = re.compile(r"\b(?:run|acq|rec|echo|series|scan|copy|repeat|old|new|orig|raw|reg)\b")

type Tokens = dict[Path, list[str]]  # of each file's stem
type Groups = dict[str, list[Path]]


def get_image_stem(name: str) -> str | None:
    """Return the file name without its image extension, or None if it has none."""
    match = _EXTENSION.search(name)
    return name[: match.start()] if match else None


def filter_image_files(paths: Iterable[Path]) -> list[Path]:
    """Return the image files among `paths`, with each .hdr/.img pair represented by its header."""
    images = [path for path in paths if get_image_stem(path.name)]
    names = {path.name.lower() for path in images}
    return [
        path for path in images if not (".img" in (name := path.name.lower()) and name.replace(".img", ".hdr") in names)
    ]


def contains_visit_name(name: str) -> bool:
    """Return whether a directory's name contains a session or a date."""
    return bool(_SESSION.search(f"{name}_") or _DATE.search(name))


def group_by_visit(paths: list[Path], many_participants: bool = False) -> dict[str, list[NamedImage]]:
    """Group `paths` by the part of their names that distinguishes visits, which is "" if there is one group.

    With `many_participants`, the text before the contrast in a name may be a participant's ID.
    """
    tokens = {path: tokenize_name(get_image_stem(path.name) or "") for path in paths}
    time_points, tokens = _extract_time_points(tokens)
    groups = _split_groups({"": paths}, lambda path: BidsName.parse(path.name).format_entities(PARTICIPANT).rstrip("_"))
    if many_participants and len(groups) == 1 and not time_points:
        groups = _split_by_leading_id(tokens)
    groups = _split_groups(groups, time_points.get)
    groups = _split_groups(groups, lambda path: _join_matches(_DATE, path))
    groups = _split_groups(groups, lambda path: _join_matches(_SESSION, path), keyless_is_visit=True)
    return {key: _describe_images({path: tokens[path] for path in group}) for key, group in groups.items()}


def _join_matches(pattern: re.Pattern[str], path: Path) -> str:
    return "_".join(pattern.findall(strip_non_visit_entities(path.name)))


def _split_groups(groups: Groups, get_key: Callable[[Path], str | None], keyless_is_visit: bool = False) -> Groups:
    """Split each group whose files have different keys. With `keyless_is_visit`, scans without one count as a key."""
    result = {}
    for group_key, paths in groups.items():
        subgroups = defaultdict(list)
        for path in paths:
            subgroups[get_key(path) or ""].append(path)
        has_keyless_scan = keyless_is_visit and any(
            {*parse_contrasts(path.name)} - {T1C} for path in subgroups.get("", ())
        )
        if len(subgroups.keys() - {""}) + has_keyless_scan < 2:
            result[group_key] = paths
        else:
            result |= {f"{group_key}_{key}".strip("_"): subgroup for key, subgroup in subgroups.items()}
    return result


def _extract_time_points(tokens: Tokens) -> tuple[dict[Path, str], Tokens]:
    """Return the visit of each file that is named like P14_T2_FLAIR, and `tokens` without those visits.

    P14_T2_FLAIR alone could be a T2-FLAIR. T2 is a time point only beside P14_T2_T1, P14_T2_T2 or P14_T3_T1.
    """
    contrasts_by_prefix: dict[tuple[str, ...], set[str]] = defaultdict(set)
    id_patterns = set()
    for name in tokens.values():
        for index, (token, next_token) in enumerate(pairwise(name)):
            if _TIME_POINT.fullmatch(token) and next_token in ("t1", "t2", "flair", "pd"):
                contrasts = contrasts_by_prefix[tuple(name[: index + 1])]
                contrasts.add(next_token)
                is_certain = index > 0 and index + 2 == len(name) and token in (next_token, "t0", "t3", "t4", "t5")
                if is_certain or len(contrasts) > 1:
                    id_patterns.add(_mask_numbers(name[:index]))
    visits, remaining_tokens = {}, dict(tokens)
    for path, name in tokens.items():
        for index, token in enumerate(name[:-1]):
            if _TIME_POINT.fullmatch(token) and _mask_numbers(name[:index]) in id_patterns:
                visits[path], remaining_tokens[path] = _get_name_prefix(path, name[: index + 1]), name[index + 1 :]
                break
    return visits, remaining_tokens


def _mask_numbers(tokens: Iterable[str]) -> tuple[str, ...]:
    return tuple("#" if token.isdigit() else token for token in tokens)


def _get_name_prefix(path: Path, tokens: Iterable[str]) -> str:
    """Return the start of the file's name from which `tokens` were parsed."""
    match = re.search(r"[\W_]*".join(map(re.escape, tokens)), path.name, re.IGNORECASE)
    return path.name[: match.end()] if match else "_".join(tokens)


def _split_by_leading_id(tokens: Tokens) -> Groups:
    """Split a flat directory of s01_T1, s01_T2, s02_T1 and so on. Repeats such as run-1_T1 stay in one group."""
    contrasts_by_id: dict[tuple[str, ...], set[str]] = defaultdict(set)
    post_contrast_ids: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for name in tokens.values():
        if contrast := parse_unique_contrast(" ".join(name)):
            length = next(index for index in range(len(name)) if parse_weightings(" ".join(name[: index + 1])))
            (post_contrast_ids if contrast == T1C else contrasts_by_id)[tuple(name[:length])].add(contrast)
    contrasts_by_id = contrasts_by_id or post_contrast_ids
    is_cohort = len(contrasts_by_id) > 1 and () not in contrasts_by_id and set.intersection(*contrasts_by_id.values())
    if not is_cohort or any(_REPEAT.search(" ".join(prefix)) for prefix in contrasts_by_id):
        return {"": list(tokens)}
    groups = defaultdict(list)
    for path, name in tokens.items():
        # The ID of s01_post_T1 is s01 if another scan has that ID.
        prefixes = [tuple(name[:length]) for length in range(len(name), 0, -1)]
        known = (prefix for ids in (contrasts_by_id, post_contrast_ids) for prefix in prefixes if prefix in ids)
        groups[_get_name_prefix(path, prefix) if (prefix := next(known, None)) else ""].append(path)
    return groups


def _describe_images(tokens: Tokens) -> list[NamedImage]:
    """Drop the names' common prefix if it is an ID, such as "post_07" or "lesion_study_3"."""
    names = list(tokens.values())
    length = 0
    while len(names) > 1 and all(len(name) > length + 1 and name[length] == names[0][length] for name in names):
        if parse_contrasts(names[0][length]):
            break
        length += 1
    descriptions = [" ".join(name[length:]) for name in names]
    if len(set(map(parse_unique_contrast, descriptions)) - {None, T1C}) < 2:
        descriptions = [" ".join(name) for name in names]
    return [NamedImage(path, description) for path, description in zip(tokens, descriptions, strict=True)]
