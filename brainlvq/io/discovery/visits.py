"""Group a batch's studies by participant, and order each participant's visits by date or by name."""

import datetime
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from brainlvq.errors import InputError
from brainlvq.io.discovery.study import Listing

_STAGES = {
    **dict.fromkeys(("screening", "screen"), -2),
    **dict.fromkeys(("", "baseline", "base", "bl", "initial", "pre", "preop", "before", "earlier"), -1),
    **dict.fromkeys(("post", "postop", "after", "later"), 0),
}
_FOLLOW_UP = r"follow-?up|fu"
_COUNTER_WORDS = rf"ses|session|visit|v|tp|timepoint|t|wave|scan|study|exam|{_FOLLOW_UP}"
_DAYS_PER_UNIT = {
    word: days
    for stem, days in (("day", 1.0), ("week", 7.0), ("month", 365.25 / 12), ("year", 365.25))
    for word in (stem, f"{stem}s", stem[0], {"day": "d", "week": "wk", "month": "mo", "year": "yr"}[stem])
}
_DATE = re.compile(
    rf"(?:(?:{_COUNTER_WORDS})-?)?((?:19|20)\d\d)-?(\d\d)(?:-?(\d\d)(?:[-t]?(\d\d)-?(\d\d)(?:-?(\d\d))?)?)?"
)
# A visit's name after the participant's. The pattern is stricter than that of a visit's own directory.
_VISIT_SUFFIX = re.compile(
    r"(.+?)[-_ .]+((?:ses|session|visit|tp|timepoint|month|week|year)[-_ ]?\d+|ses-\w+|v\d+|baseline|screening"
    r"|follow[-_ ]?up[-_ ]?\d*|(?:pre|post)[-_ ]?op|(?:19|20)\d\d-?(?:0[1-9]|1[0-2])-?[0-3]\d)",
    re.IGNORECASE,
)
_NAMING_HINT = (
    "name the visits by number (ses-1, ses-2) or by date (2024-01-31), in their directories or in a manifest's "
    "session column, or give a manifest a date column"
)

type SortKey = tuple[str, tuple[float, ...]]  # a naming scheme, and the visit's position under it


@dataclass(frozen=True)
class VisitPair:
    later: Listing
    earlier: Listing | None  # None if the order is unclear
    problem: str | None = None


def find_visit_pairs(listed: list[Listing], selected: list[Listing]) -> list[VisitPair]:
    """Return the pairs of consecutive visits among `listed` whose later study is `selected`."""
    groups: dict[tuple[str, ...], list[Listing]] = defaultdict(list)
    for listing in listed:
        groups[_split_listing(listing)[0]].append(listing)
    pairs = [pair for listings in groups.values() if len(listings) > 1 for pair in _pair_consecutive(listings)]
    if not pairs:
        raise InputError(f"no participant has two visits to compare; give each participant one ID, and {_NAMING_HINT}")
    names = {listing.name for listing in selected}
    return [pair for pair in pairs if pair.later.name in names]


def split_visit_suffix(name: str) -> tuple[str, str]:
    """Return `name` without the visit that it ends with, and that visit or "".

    >>> split_visit_suffix("p01_followup"), split_visit_suffix("p_01")
    (('p01', 'followup'), ('p_01', ''))
    """
    match = _VISIT_SUFFIX.fullmatch(name)
    return (match[1], match[2]) if match else (name, "")


def is_visit_name(name: str) -> bool:
    """Return whether `order_visits` recognises `name`."""
    return bool(name) and _parse_sort_key(name) is not None


def order_visits(names: Sequence[str]) -> list[int] | None:
    """Return the indices of `names` from the earliest to the latest, or None if the order is unclear.

    >>> order_visits(["ses-10", "ses-2", "ses-baseline"]), order_visits(["1year", "6months"]), order_visits(["a", "b"])
    ([2, 1, 0], [1, 0], None)
    """
    keys = [key for name in names if (key := _parse_sort_key(name))]
    if len(keys) < len(names) or len({scheme for scheme, _ in keys} - {"start"}) > 1:
        return None
    positions = [position for _, position in keys]
    # An unnamed visit is the first only if no other can be.
    has_two_firsts = "" in names and any(_can_be_first(*key) for name, key in zip(names, keys, strict=True) if name)
    if len(set(positions)) < len(positions) or has_two_firsts:
        return None
    return sorted(range(len(names)), key=positions.__getitem__)


def parse_visit_date(name: str) -> datetime.date | None:
    """Return the date that `name` is or ends with, if it includes the day.

    >>> parse_visit_date("p01_2024-01-31"), parse_visit_date("ses-202401")
    (datetime.date(2024, 1, 31), None)
    """
    for text in (name, split_visit_suffix(name)[1]):
        scheme, position = _parse_sort_key(text) or ("", ())
        if scheme == "date" and position[2]:
            return datetime.date(*map(int, position[:3]))
    return None


def find_listing_date(listing: Listing) -> datetime.date | None:
    """Return the date of a study's metadata, or else that of its visit's name."""
    return listing.date or parse_visit_date(_split_listing(listing)[1])


def _split_listing(listing: Listing) -> tuple[tuple[str, ...], str]:
    """Return the participant's key and the visit: the last part that names one, as in site/p01/visit2/nifti."""
    parts = (listing.participant, *filter(None, listing.session.split("/")))
    if listing.session and (listing.directory is None or listing.images is None or listing.prefix):
        parts = (listing.participant, listing.session)  # a manifest or BIDS states both
    for index in range(len(parts) - 1, 0, -1):
        if is_visit_name(parts[index]):
            return parts[:index], parts[index]
    participant, visit = split_visit_suffix(parts[-1])
    if visit:
        return (*parts[:-1], participant), visit
    return (parts[:-1], parts[-1]) if parts[1:] else (parts, "")


def _pair_consecutive(listings: list[Listing]) -> Iterator[VisitPair]:
    dates = [listing.date for listing in listings if listing.date]
    order: list[int] | None = sorted(range(len(dates)), key=dates.__getitem__)
    if len(set(dates)) < len(listings):
        order = order_visits([_split_listing(listing)[1] for listing in listings])
    if order is None:
        problem = f"the order of {', '.join(listing.name for listing in listings)} is unclear; {_NAMING_HINT}"
        return (VisitPair(listing, None, problem) for listing in listings[1:])
    return (VisitPair(listings[later], listings[earlier]) for earlier, later in pairwise(order))


def _can_be_first(scheme: str, position: tuple[float, ...]) -> bool:
    return scheme in ("start", "date") or position[0] < (1 if scheme in ("days", "followup") else 2)


def _parse_sort_key(name: str) -> SortKey | None:
    text = re.sub(r"[_ ./]+", "-", name.lower()).removeprefix("ses-")
    if (stage := _STAGES.get(text.replace("-", ""))) is not None:
        return "start" if stage < 0 else "after", (stage,)
    if match := _DATE.fullmatch(text):
        try:
            datetime.date(*(int(part or 1) for part in match.groups()[:3]))
        except ValueError:
            return None
        return "date", tuple(int(part or 0) for part in match.groups())
    if re.fullmatch(_FOLLOW_UP, text):
        return "followup", (1,)
    if not (match := re.fullmatch(r"([a-z-]*?)-?(\d{1,4})-?([a-z]*)", text)):
        return None
    prefix, number, suffix = match[1], int(match[2]), match[3]
    unit = re.sub(rf"^(?:{_FOLLOW_UP}|visit)-?", "", prefix) + suffix
    if unit in _DAYS_PER_UNIT:
        return "days", (round(number * _DAYS_PER_UNIT[unit]),)
    if suffix or not re.fullmatch(f"(?:{_COUNTER_WORDS})?", prefix):
        return None
    return "followup" if re.fullmatch(_FOLLOW_UP, prefix) else "count", (number,)
