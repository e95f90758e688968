"""Select one scan for each contrast from a study's files and DICOM series."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from brainlvq.errors import InputError
from brainlvq.io.dicom.listing import format_series_option, make_series_choice_error
from brainlvq.io.dicom.series import DicomSeries
from brainlvq.io.discovery.study import NamedImage
from brainlvq.io.images.bids_names import BidsName
from brainlvq.io.images.contrast_names import (
    UNKNOWN,
    get_exclusion_reason,
    is_denoised_name,
    is_post_contrast_name,
    is_uniform_image_name,
    parse_contrasts,
)
from brainlvq.io.images.itk import ITK_EXTENSIONS
from brainlvq.io.images.sources import Source, select_minima
from brainlvq.names import CONTRASTS, T1C, get_option_name

type Prefer = Sequence[str] | None  # the texts of --prefer; None outside a batch, where options select files

_MANIFEST_HINT = "; in a batch, put FOLDER#NUMBER in a manifest"


@dataclass(frozen=True, eq=False)
class Candidate:
    """A file or a DICOM series, with the properties by which it is ranked."""

    source: Source
    contrasts: tuple[str, ...]  # several if its name is ambiguous
    exclusion_reason: str | None  # why it has no contrast; completes the sentence "it is ..."
    label: str  # the text that --prefer searches; a series' contains header text, and is never written
    is_fallback: bool  # selected only if its contrast has no other candidate
    rank_key: tuple[bool, ...]  # the lowest wins a tie

    @classmethod
    def from_series(cls, series: DicomSeries) -> Self:
        """Describe a DICOM series by its headers."""
        return cls(
            source=series,
            contrasts=(series.contrast,) if series.contrast else (),
            exclusion_reason=series.exclusion_reason,
            label=f"#{series.number} {series.header.description}",
            is_fallback=series.is_fallback,
            rank_key=series.rank_key,
        )

    @classmethod
    def from_image(cls, image: NamedImage) -> Self:
        """Describe an image file by its name."""
        text, name = image.description, BidsName.parse(image.path.name)
        contrasts, is_uniform = parse_contrasts(text), is_uniform_image_name(text)
        entities = name.descriptive_entities if name.is_bids else ""
        # A BIDS label excludes nothing, but T1w ranks above acq-scout_T1w.
        is_suspect = bool(entities) and bool(get_exclusion_reason(entities) or is_post_contrast_name(entities))
        is_fallback = is_uniform or is_suspect or image.path.suffix.lower() in ITK_EXTENSIONS
        unknown_reason = f"post-contrast, but {UNKNOWN}" if is_post_contrast_name(text) else UNKNOWN
        return cls(
            source=image.path,
            contrasts=contrasts,
            exclusion_reason=None if contrasts else get_exclusion_reason(text) or unknown_reason,
            label=image.path.name,
            is_fallback=is_fallback,
            rank_key=(is_uniform and not is_denoised_name(text),),
        )

    @property
    def is_primary(self) -> bool:
        """Whether it is enough to define a study, which a fallback or a post-contrast scan is not."""
        return bool(self.contrasts) and not self.is_fallback and T1C not in self.contrasts

    @property
    def study_uid(self) -> str | None:
        return self.source.header.study_uid if isinstance(self.source, DicomSeries) else None


@dataclass
class Selection:
    """The result of `select_scans`."""

    selected: dict[str, Candidate] = field(default_factory=dict)  # by contrast
    tied: list[Candidate] = field(default_factory=list)  # equally ranked, so that none was selected
    reasons: dict[Candidate, str] = field(default_factory=dict)  # why a candidate with a contrast was not selected
    errors: dict[str, InputError] = field(default_factory=dict)  # by ambiguous contrast


def has_primary_scan(images: tuple[NamedImage, ...] | None) -> bool:
    """Return whether any of `images` is enough to define a study."""
    return any(Candidate.from_image(image).is_primary for image in images or ())


def select_scans(candidates: list[Candidate], explicit_sources: Mapping[str, Source], prefer: Prefer) -> Selection:
    """Select a scan for each contrast that is not in `explicit_sources`. Ambiguity is an error, never a guess."""
    selection, study_uids = Selection(), _find_primary_study_uids(candidates, explicit_sources, prefer)
    for contrast in CONTRASTS:
        eligible = []
        for candidate in (candidate for candidate in candidates if contrast in candidate.contrasts):
            if study_uids and not candidate.is_primary and candidate.study_uid not in study_uids:
                selection.reasons[candidate] = "of another visit"
            else:
                selection.reasons[candidate] = f"not the chosen {contrast}"
                eligible.append(candidate)
        best = [] if contrast in explicit_sources else _select_best(eligible, prefer)
        if len(best) == 1 and len(best[0].contrasts) == 1:
            selection.selected[contrast] = best[0]
        elif best:
            selection.tied += best
            selection.reasons |= dict.fromkeys(best, f"one of {len(best)} that could be the {contrast}")
            selection.errors[contrast] = _make_ambiguity_error(contrast, best, prefer)
    if len({candidate.study_uid for candidate in selection.selected.values()}) > 1:
        selection.errors["visit"] = _make_visit_mismatch_error(selection.selected, prefer)
    return selection


def select_file(role: str, paths: list[Path], prefer: Prefer) -> Path:
    """Return the only one of `paths` that remains after applying `prefer`, or raise InputError."""
    paths = [paths[index] for index in _filter_preferred([path.name for path in paths], prefer)]
    if len(paths) > 1:
        raise _make_multiple_files_error(role, paths, prefer)
    return paths[0]


def _find_primary_study_uids(
    candidates: list[Candidate], explicit_sources: Mapping[str, Source], prefer: Prefer
) -> set[str]:
    """Return the DICOM study UIDs of the explicit sources and of the best primary candidates."""
    uids = {source.header.study_uid for source in explicit_sources.values() if isinstance(source, DicomSeries)}
    for contrast in CONTRASTS.keys() - explicit_sources.keys() - {T1C}:
        primary = [candidate for candidate in candidates if candidate.is_primary and contrast in candidate.contrasts]
        uids |= {candidate.study_uid for candidate in _select_best(primary, prefer) if candidate.study_uid is not None}
    return uids if any(candidate.study_uid is not None for candidate in candidates) else set()


def _select_best(candidates: list[Candidate], prefer: Prefer) -> list[Candidate]:
    candidates = select_minima(candidates, lambda candidate: candidate.is_fallback)
    indices = _filter_preferred([candidate.label for candidate in candidates], prefer)
    return select_minima([candidates[index] for index in indices], lambda candidate: candidate.rank_key)


def _filter_preferred(labels: list[str], prefer: Prefer) -> list[int]:
    """Return the indices of `labels` that each text of `prefer` in turn retains. "run-1" does not match "run-10"."""
    indices = list(range(len(labels)))
    for text in prefer or ():
        pattern = re.compile(re.escape(text) + (r"(?!\d)" if text[-1:].isdigit() else ""), re.IGNORECASE)
        indices = [index for index in indices if pattern.search(labels[index])] or indices
    return indices


def _make_ambiguity_error(contrast: str, tied: list[Candidate], prefer: Prefer) -> InputError:
    if series := [candidate.source for candidate in tied if isinstance(candidate.source, DicomSeries)]:
        hint = "" if prefer is None else f"{_MANIFEST_HINT}, or give --prefer with part of a description"
        message = f"{series[0].path}: {len(series)} series could be the {contrast}"
        return make_series_choice_error(message, series, contrast, hint)
    paths = [Path(str(candidate.source)) for candidate in tied]
    if len(paths) > 1:
        return _make_multiple_files_error(contrast, paths, prefer)
    contrasts = tied[0].contrasts
    hint = f"give it with {' or '.join(map(get_option_name, contrasts))}" if prefer is None else "list it in a manifest"
    return InputError(
        f"{paths[0]}: the name is ambiguous, as it could be {' or '.join(contrasts)}; rename it, or {hint}"
    )


def _make_multiple_files_error(role: str, paths: list[Path], prefer: Prefer) -> InputError:
    directory = Path(os.path.commonpath(paths))
    names = ", ".join(path.relative_to(directory).as_posix() for path in paths)
    hint = f"{get_option_name(role)} FILE"
    if prefer is not None:
        run = re.search(r"run-\d+", names)
        hint = f"--prefer {run[0] if run else 'PART_OF_ITS_NAME'}, or in a manifest's {role.lower()} column"
    return InputError(f"{directory}: {len(paths)} files could be the {role} ({names}); choose one with {hint}")


def _make_visit_mismatch_error(selected: Mapping[str, Candidate], prefer: Prefer) -> InputError:
    series_by_role = {
        role: candidate.source for role, candidate in selected.items() if isinstance(candidate.source, DicomSeries)
    }
    options = " ".join(format_series_option(series, role) for role, series in series_by_role.items())
    return InputError(
        f"{next(iter(series_by_role.values())).path}: its series come from different visits or people; "
        f"to pair them, give {options}{'' if prefer is None else _MANIFEST_HINT}"
    )
