"""Find one study, or all the studies of a directory tree or a manifest."""

import os
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from brainlvq.errors import InputError
from brainlvq.io.dicom.files import is_zip
from brainlvq.io.discovery.entries import make_natural_sort_key
from brainlvq.io.discovery.inputs import select_inputs
from brainlvq.io.discovery.manifest import read_manifest
from brainlvq.io.discovery.metadata import BIDS_DATE_COLUMN, attach_metadata, read_bids_metadata
from brainlvq.io.discovery.study import Listing, Study
from brainlvq.io.discovery.tree import format_no_scan_message, list_tree
from brainlvq.io.discovery.visits import is_visit_name, split_visit_suffix
from brainlvq.io.images.bids_names import get_output_prefix
from brainlvq.io.images.sources import Source, check_path, get_source_name
from brainlvq.io.writers.batch_files import BATCH_NAMES, DATASET_DESCRIPTION
from brainlvq.names import CONTRASTS, T1C

_RESERVED_NAMES = {name.casefold() for name in (*BATCH_NAMES, DATASET_DESCRIPTION)}


def find_study(
    directory: str | os.PathLike[str] | None,
    explicit_sources: Mapping[str, Source | None] | None = None,
    out: Path | None = None,
) -> Study:
    """Return the study of `explicit_sources`, completed from a directory or a zip in which `out` is not searched."""
    sources = {role: source for role, source in (explicit_sources or {}).items() if source is not None}
    if directory is None and not sources.keys() & CONTRASTS:
        raise InputError(f"give a study directory, or at least one of {', '.join(CONTRASTS)} and optionally a mask")
    listing = Listing("", "", "", explicit_sources=sources)
    if directory is not None:
        listing = replace(listing, directory=_check_study_path(directory), images=None)
    study = select_inputs(listing, output_directory=out)
    return study if study.prefix else replace(study, prefix=_infer_prefix(study))


def find_studies(
    source: str | os.PathLike[str], out: Path | None = None, covariates: Sequence[str] = ()
) -> tuple[list[Listing], list[str]]:
    """Return the studies of a directory tree or a manifest in order of name, and warnings. No image is opened.

    Each listing has the default covariates that its metadata provide, and those named in `covariates`.
    """
    source = check_path(source, "studies")
    is_tree = source.is_dir() or is_zip(source)
    if not is_tree and not source.is_file():
        raise InputError(f"{source}: no such directory or manifest")
    listings, warnings = list_tree(source, out) if is_tree else read_manifest(source, covariates)
    if all(listing.problem for listing in listings):
        raise InputError(listings[0].problem if listings else format_no_scan_message(source, []))
    _validate_output_names(listings)
    listings = [_split_participant(listing) if is_tree or not listing.session else listing for listing in listings]
    if is_tree:
        rows, table_warnings = read_bids_metadata(source, listings)
        listings, date_warnings = attach_metadata(listings, rows, covariates, BIDS_DATE_COLUMN, source)
        warnings += table_warnings + date_warnings
    return sorted(listings, key=lambda listing: make_natural_sort_key(listing.name)), warnings


def select_participants(listings: list[Listing], labels: Sequence[str]) -> list[Listing]:
    """Return the studies whose participant or name is in `labels`. "01" and "sub-01" are equivalent."""
    if not labels:
        raise InputError("participant_label is empty")
    requested = {label.removeprefix("sub-").rstrip("/"): label for label in labels}
    aliases = [
        {name.removeprefix("sub-") for name in (listing.participant, listing.name, _get_first_part(listing))}
        for listing in listings
    ]
    if missing := [requested[label] for label in sorted(requested.keys() - set().union(*aliases))]:
        known = list(dict.fromkeys(listing.participant for listing in listings))
        raise InputError(
            f"no participant is called {', '.join(missing)}; there are {', '.join(known[:5])}"
            + (f" and {len(known) - 5} more" if len(known) > 5 else "")
        )
    return [listing for listing, names in zip(listings, aliases, strict=True) if names & requested.keys()]


def _get_first_part(listing: Listing) -> str:
    return listing.participant if listing.prefix else listing.name.partition("/")[0]


def _check_study_path(value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or (Path(value).is_file() and not is_zip(Path(value))):
        name = value if isinstance(value, str | os.PathLike) else f"a {type(value).__name__}"
        raise InputError(f"{name}: not a study directory; give an image by its contrast, as in --t1 FILE or t1=FILE")
    return check_path(value, "study")


def _infer_prefix(study: Study) -> str:
    """Return the BIDS prefix of the first scan's name. A T1c comes last, so adding one renames no result."""
    scans = [study.inputs[role] for role in sorted(study.scans, key=lambda role: role == T1C)] or study.tied
    return get_output_prefix(Path(get_source_name(scans[0], "first")).name)


def _split_participant(listing: Listing) -> Listing:
    """Split a participant such as p02_visit2 into p02 and its session, unless the session already names a visit."""
    participant, visit = split_visit_suffix(listing.participant)
    if not visit or listing.prefix or any(map(is_visit_name, listing.session.split("/"))):
        return listing
    return replace(listing, participant=participant, session=f"{visit}/{listing.session}".rstrip("/"))


def _validate_output_names(listings: list[Listing]) -> None:
    """Raise InputError if names collide, ignoring case as macOS and Windows do, since results get copied there."""
    owners: dict[str, Listing] = {}
    for listing in listings:
        subdirectory = unicodedata.normalize("NFC", listing.output_subdirectory).casefold()
        if subdirectory.partition("/")[0] in _RESERVED_NAMES:
            raise InputError(f"the study {listing.name!r} has the name of one of the batch's own files; rename it")
        for key in (subdirectory, f"/{listing.name}"):
            if (other := owners.setdefault(key, listing)) is not listing:
                raise InputError(
                    f"the studies {other.name!r} and {listing.name!r} would share the output name "
                    f"{listing.output_subdirectory!r}; give them different names"
                )
