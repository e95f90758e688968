"""Select a study's inputs from its listing, and account for everything that is passed over."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from brainlvq.errors import InputError
from brainlvq.io.dicom.listing import SeriesLister, list_series, make_series_choice_error
from brainlvq.io.dicom.series import DicomSeries
from brainlvq.io.discovery.selection import Candidate, Prefer, Selection, has_primary_scan, select_file, select_scans
from brainlvq.io.discovery.study import Listing, NamedImage, PassedOver, Study
from brainlvq.io.discovery.tree import format_no_scan_message, list_tree, validate_study_directory
from brainlvq.io.images.contrast_names import is_brain_mask_candidate, is_brain_mask_name, parse_contrasts
from brainlvq.io.images.sources import Source, check_path
from brainlvq.io.images.volume import decode_mask
from brainlvq.io.loading import check_header, load_volume, resolve_source
from brainlvq.names import ANY_CONTRAST, BRAIN_MASK, CONTRASTS, ROLES, T1, T1C

_MIN_BRAIN_EXTENT_MM = 100.0  # an adult brain exceeds 120 mm along every axis
_MIN_FIELD_OF_VIEW_FRACTION = 0.6  # applies instead where the scan is smaller: a slab, an infant
_MIN_BOX_FILL = 0.35  # a brain fills about half of its bounding box; scattered lesions or WM, a fifth or less
_MIN_ROW_SOLIDITY = 0.75  # the filled fraction between the mask's left and right edges


def select_inputs(
    listing: Listing, prefer: Prefer = None, *, read_masks: bool = True, output_directory: Path | None = None
) -> Study:
    """Select one source for each of the study's contrasts and masks.

    `prefer` contains parts of names that break ties between candidates. Without `read_masks` no voxel is read, so a
    mask that may be a lesion mask is kept. `output_directory` is not searched.
    """
    if listing.images is None:
        listing = _search_directory(listing, output_directory)
    if listing.problem:
        raise InputError(listing.problem)
    lister = cache(list_series)
    explicit = {role: resolve_source(source, role, lister) for role, source in listing.explicit_sources.items()}
    candidates = [
        candidate for candidate in _list_candidates(listing, lister) if not _is_explicit(candidate.source, explicit)
    ]
    selection = select_scans(candidates, explicit, prefer)
    study = _make_study(listing, explicit, selection)
    if not study.scans and not study.problem:
        raise _make_no_scan_error(listing, lister)
    if BRAIN_MASK not in explicit:
        images = [image for image in listing.images or () if not _is_explicit(image.path, explicit)]
        study = _add_brain_mask(study, images, prefer, read_masks)
    unused = [
        PassedOver.from_source(candidate.source, candidate.exclusion_reason or selection.reasons[candidate])
        for candidate in candidates
        if not any(candidate.source is source for source in study.inputs.values())
    ]
    unused += [*_list_outlier_frames(study.inputs), *_list_unused_entries(listing, explicit)]
    return replace(study, passed_over=tuple(unused))


def has_brain_shape(mask_source: Source, scan_source: Source) -> bool:
    """Return whether the mask is solid and as wide as a brain, or as most of a narrower scan."""
    volume = load_volume(mask_source, BRAIN_MASK)
    mask = decode_mask(volume.data)
    if not mask.any():
        return False
    extents = np.array([np.ptp(np.flatnonzero(mask.any(axis=axes))) + 1 for axes in ((1, 2), (0, 2), (0, 1))])
    grid = check_header(scan_source, "scan")
    field_of_view_mm = np.abs(grid.affine[:3, :3] * grid.shape).max(axis=1)  # along right, anterior and superior
    min_extents_mm = np.minimum(_MIN_BRAIN_EXTENT_MM, _MIN_FIELD_OF_VIEW_FRACTION * field_of_view_mm)
    row_widths = (len(mask) - mask.argmax(axis=0) - mask[::-1].argmax(axis=0))[mask.any(axis=0)]
    min_voxel_count = max(_MIN_BOX_FILL * extents.prod(), _MIN_ROW_SOLIDITY * row_widths.sum())
    return bool((extents * volume.spacing >= min_extents_mm).all() and np.count_nonzero(mask) >= min_voxel_count)


def _make_study(listing: Listing, explicit: Mapping[str, Source], selection: Selection) -> Study:
    sources = {**explicit, **{contrast: candidate.source for contrast, candidate in selection.selected.items()}}
    errors = dict(selection.errors)
    # A discovered post-contrast scan is optional: beside other scans, it never fails the study.
    has_other_scans = bool((sources.keys() | errors.keys()) & (CONTRASTS.keys() - {T1C}))
    notes = [f"no {T1C} is used: {errors.pop(T1C)}"] if has_other_scans and T1C in errors else []
    return Study(
        inputs={role: sources[role] for role in ROLES if role in sources},
        prefix=listing.prefix,
        notes=tuple(notes),
        optional=frozenset({T1C} & selection.selected.keys() if has_other_scans else ()),
        named=frozenset(() if listing.output_subdirectory else explicit),
        tied=tuple(candidate.source for candidate in selection.tied),
        problem=next(iter(errors.values()), None),
    )


def _search_directory(listing: Listing, output_directory: Path | None) -> Listing:
    """Return `listing` with the files of the one study in its directory."""
    directory = listing.directory or Path()
    validate_study_directory(directory)
    all_matches = matches = list_tree(directory, output_directory, one_study=True)[0]
    for is_preferred in (
        lambda match: not match.problem,
        lambda match: any(_is_explicit(image.path, listing.explicit_sources) for image in match.images),
        lambda match: has_primary_scan(match.images) or (match.is_dicom and match.directory.is_dir()),
    ):
        matches = list(filter(is_preferred, matches)) or matches
    if not matches:
        return replace(listing, images=())
    selected = matches[0]
    if len(matches) > 1 and not selected.problem:
        names = ", ".join(os.path.relpath(_get_example_path(match), directory) for match in matches[:5])
        raise InputError(
            f"{directory} contains {len(matches)} studies or visits ({names}{', …' if matches[5:] else ''}); "
            "give one of their directories, or one visit's scan with --t1, or run segment-batch on it"
        )
    unused = [
        PassedOver(str(_get_example_path(match)), "apart from the study's scans")
        for match in all_matches
        if match is not selected
    ]
    return replace(
        listing,
        directory=selected.directory,
        images=selected.images,
        is_dicom=selected.is_dicom,
        prefix="" if listing.output_subdirectory else selected.prefix,  # a manifest's studies are named by its IDs
        passed_over=(*selected.passed_over, *unused),
        problem=None if listing.explicit_sources.keys() & CONTRASTS else selected.problem,
    )


def _get_example_path(listing: Listing) -> Path:
    """Return one of the study's scans, or else its directory."""
    scans = (image.path for image in listing.images or () if parse_contrasts(image.description))
    return next(scans, listing.directory or Path())


def _list_candidates(listing: Listing, lister: SeriesLister) -> list[Candidate]:
    if listing.is_dicom and listing.directory:
        return [Candidate.from_series(series) for series in lister(listing.directory)]
    return [Candidate.from_image(image) for image in listing.images or ()]


def _is_explicit(source: Source, explicit: Mapping[str, Source]) -> bool:
    if isinstance(source, DicomSeries):
        return any(isinstance(other, DicomSeries) and source.is_same_as(other) for other in explicit.values())
    paths = [check_path(other, role) for role, other in explicit.items() if isinstance(other, str | os.PathLike)]
    return any(Path(str(source)).resolve() == path.resolve() for path in paths)


def _make_no_scan_error(listing: Listing, lister: SeriesLister) -> InputError:
    if listing.is_dicom and listing.directory:
        message = f"{listing.directory}: no {ANY_CONTRAST} series was recognised"
        return make_series_choice_error(message, lister(listing.directory), T1)
    return InputError(format_no_scan_message(listing.directory, [image.path.name for image in listing.images or ()]))


def _add_brain_mask(study: Study, images: list[NamedImage], prefer: Prefer, read_masks: bool) -> Study:
    """Add the file that is named as a brain mask, or else one that is named as a mask and has a brain's shape."""
    masks, notes = [image.path for image in images if is_brain_mask_name(image.description)], []
    candidates = [] if masks else [image.path for image in images if is_brain_mask_candidate(image.description)]
    if candidates and read_masks:
        scans = [source for role, source in study.scans.items() if role not in study.optional] or study.tied
        masks = [path for path in candidates if has_brain_shape(path, scans[0])]
        rejected = [path for path in candidates if path not in masks]
        notes = [f"{path} is not used as the brain mask: it lacks a brain's shape" for path in rejected]
    elif candidates:
        masks = candidates[:1]
        notes = [f"{path} will be used only if it has the shape of a brain" for path in candidates]
    sources = study.inputs | ({BRAIN_MASK: select_file(BRAIN_MASK, masks, prefer)} if masks else {})
    return replace(
        study, inputs={role: sources[role] for role in ROLES if role in sources}, notes=(*study.notes, *notes)
    )


def _list_outlier_frames(inputs: Mapping[str, Source]) -> Iterator[PassedOver]:
    for series in inputs.values():
        if isinstance(series, DicomSeries) and series.outlier_frames:
            name = f"{len(series.outlier_frames)} of the pictures in {series}"
            yield PassedOver(name, "in another plane, or of another kind")


def _list_unused_entries(listing: Listing, explicit: Mapping[str, Source]) -> list[PassedOver]:
    """Return the listing's passed-over entries, except those that are or contain an explicit source."""
    sources = [source.files[0].path if isinstance(source, DicomSeries) else source for source in explicit.values()]
    paths = [check_path(source, "input").resolve() for source in sources if isinstance(source, str | os.PathLike)]
    return [
        entry
        for entry in listing.passed_over
        if not any(path.is_relative_to(Path(entry.name).resolve()) for path in paths)
    ]
