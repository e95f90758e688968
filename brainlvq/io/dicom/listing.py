"""Group the files of a directory or a zip into series, and resolve a user's path to one of them."""

import os
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from brainlvq.errors import InputError
from brainlvq.io.dicom.files import DicomFile, is_dicom, is_zip, list_files, may_contain_dicom
from brainlvq.io.dicom.frames import Frame, Header, find_missing_slices
from brainlvq.io.dicom.recognition import (
    FIELD_MAP,
    get_header_exclusion_reason,
    is_field_map,
    recognise_contrast,
    redact_description,
)
from brainlvq.io.dicom.series import DicomSeries
from brainlvq.io.images.contrast_names import LOCALISER, parse_weightings
from brainlvq.io.images.sources import select_minima
from brainlvq.names import get_option_name

UNKNOWN_STUDY_UID = "unknown"
_MIN_SLICES = 10  # an undescribed or derived series with fewer is a localiser or a snapshot
_MIN_SLICES_PER_OUTLIER = 8  # a series with more frames in other planes is a localiser
_NUMBERED_PATH = re.compile(r"(.+)#(\d+(?:\.\d+)?)", re.DOTALL)

type SeriesLister = Callable[[Path], list[DicomSeries]]


def list_series(path: Path) -> list[DicomSeries]:
    """List every image under a directory or in a zip, by series number, from the headers alone."""
    groups: dict[tuple, dict[tuple, Frame]] = defaultdict(dict)
    field_maps = set()
    for frame in _read_frames(list_files(path)):
        # A duplicated file counts once.
        groups[_get_image_key(frame.header)].setdefault((frame.instance_uid, frame.index, frame.depth), frame)
        if is_field_map(frame.header):
            field_maps.add(_get_series_key(frame.header))
    stacks = [_split_outlier_frames(list(groups[key].values())) for key in sorted(groups)]
    headers = [slices[0].header for slices, _ in stacks]
    frame_counts = Counter[tuple]()
    for header, (slices, outliers) in zip(headers, stacks, strict=True):
        frame_counts[_get_acquisition_key(header)] += len(slices) + len(outliers)
    # Some exporters and anonymisers mark every series as derived, so that the mark distinguishes nothing.
    has_originals = not all(header.is_derived for header in headers)
    series = []
    for number, header, (slices, outliers) in zip(_assign_series_numbers(headers), headers, stacks, strict=True):
        frame_count = frame_counts[_get_acquisition_key(header)]
        contrast, reason, defect = _classify_stack(slices, frame_count, has_originals and header.is_derived)
        if _get_series_key(header) in field_maps:
            contrast, reason = None, FIELD_MAP
        series.append(DicomSeries(path, number, tuple(slices), tuple(outliers), contrast, reason, frame_count, defect))
    return series


def read_study_uid(paths: Iterable[Path]) -> str | None:
    """Return the Study Instance UID of the first DICOM image among `paths`, or None. It is a key, and never shown."""
    study_uid = None
    for path in paths:
        try:
            if is_zip(path) or is_dicom(path):
                files = list_files(path) if is_zip(path) else [DicomFile(path, path.stat().st_size)]
                if frames := _read_frames(files, first_only=True):
                    return frames[0].header.study_uid or UNKNOWN_STUDY_UID
        except InputError:
            study_uid = UNKNOWN_STUDY_UID  # raised again when its study is read, so that it cannot stop a whole batch
    return study_uid


def resolve_dicom_series(
    path: str | os.PathLike[str], role: str, lister: SeriesLister = list_series
) -> DicomSeries | None:
    """Return the series that a directory, a zip, PATH#NUMBER or a DICOM file denotes, or None for any other path."""
    path = Path(path)
    if is_dicom(path):
        candidates = [
            series
            for series in lister(path.parent)
            if any(frame.file.path == path for frame in series.frames + series.outlier_frames)
        ]
        return _select_series(path, candidates, role) if candidates else None
    if not path.exists() and (match := _NUMBERED_PATH.fullmatch(str(path))) and may_contain_dicom(Path(match[1])):
        candidates = lister(Path(match[1]))
        if series := next((series for series in candidates if series.number == match[2]), None):
            return series
        raise make_series_choice_error(f"{match[1]} has no series {match[2]}", candidates, role)
    return _select_series(path, lister(path), role) if may_contain_dicom(path) else None


def make_series_choice_error(
    problem: str, candidates: Sequence[DicomSeries], role: str, advice: str = ""
) -> InputError:
    """Return an error that lists `candidates` by number, shape and timing. Their descriptions go in its note."""
    if not candidates:
        return InputError(f"{problem}. It holds no DICOM image")
    choices = ", ".join(
        f"#{series.number} ({series.summary}; {series.contrast or series.exclusion_reason})" for series in candidates
    )
    option = format_series_option(candidates[0], role)
    error = InputError(f"{problem}. Choose from {choices} with an option such as {option}{advice}")
    descriptions = ", ".join(f'#{series.number} "{redact_description(series.header)}"' for series in candidates)
    error.add_note(f"(described as {descriptions})")
    return error


def format_series_option(series: DicomSeries, role: str) -> str:
    return f"{get_option_name(role)} {shlex.quote(str(series))}"


def _select_series(path: Path, candidates: list[DicomSeries], role: str) -> DicomSeries:
    matching = candidates if len(candidates) == 1 else [series for series in candidates if series.contrast == role]
    if not matching:
        raise make_series_choice_error(f"{path}: no {role} series was recognised", candidates, role)
    best = select_minima(matching, lambda series: (series.is_fallback, series.rank_key))
    if len(best) > 1:
        raise make_series_choice_error(f"{path}: {len(best)} series could be the {role}", best, role)
    return best[0]


def _read_frames(files: list[DicomFile], *, first_only: bool = False) -> list[Frame]:
    if not files:
        return []
    from brainlvq.io.dicom.headers import read_frames

    return read_frames(files, first_only=first_only)


def _get_series_key(header: Header) -> tuple:
    return header.number, header.study_uid, header.series_uid


def _get_image_key(header: Header) -> tuple:
    return *_get_series_key(header), not header.is_magnitude, round(header.echo_time)


def _get_acquisition_key(header: Header) -> tuple:
    """Return what the echoes of one scan share, even where each is a separate series."""
    return header.study_uid, header.description, header.stated_slice_count


def _get_frame_key(header: Header) -> tuple:
    return tuple(round(abs(cosine), 1) for cosine in header.normal), header.size, get_header_exclusion_reason(header)


def _assign_series_numbers(headers: list[Header]) -> list[str]:
    totals, seen, numbers = Counter(header.number for header in headers), Counter[int](), []
    for header in headers:
        seen[header.number] += 1
        numbers.append(f"{header.number}.{seen[header.number]}" if totals[header.number] > 1 else str(header.number))
    return numbers


def _split_outlier_frames(frames: list[Frame]) -> tuple[list[Frame], list[Frame]]:
    """Separate the slices from the few frames of another plane, size or image type."""
    header_counts = Counter(frame.header for frame in frames)
    keys, key_counts = {header: _get_frame_key(header) for header in header_counts}, Counter[tuple]()
    for header, count in header_counts.items():
        key_counts[keys[header]] += count
    modal = max(keys, key=lambda header: key_counts[keys[header]])
    inliers = {header for header, key in keys.items() if key[1:] == keys[modal][1:] and _is_parallel(header, modal)}
    outliers = [frame for frame in frames if frame.header not in inliers]
    if _MIN_SLICES_PER_OUTLIER * len(outliers) > len(frames) - len(outliers):
        return frames, []
    return [frame for frame in frames if frame.header in inliers], outliers


def _is_parallel(first: Header, second: Header) -> bool:
    return first.normal == second.normal or abs(np.dot(first.normal, second.normal)) > 0.999


def _classify_stack(
    slices: list[Frame], acquisition_frame_count: int, is_reformat: bool
) -> tuple[str | None, str | None, str | None]:
    """Return the `contrast`, `exclusion_reason` and `defect` of a DicomSeries."""
    header = slices[0].header
    if not all(_is_parallel(frame.header, header) for frame in slices):
        return None, LOCALISER, None
    contrast, reason = recognise_contrast(header)
    defect, is_short = find_missing_slices(slices, acquisition_frame_count), len(slices) < _MIN_SLICES
    if contrast and is_short and not parse_weightings(header.description):
        contrast, reason = None, LOCALISER
    elif contrast and is_reformat and (is_short or defect):
        contrast, reason = None, "a derived image of only a few slices" if is_short else "a derived image with gaps"
    return contrast, reason, defect
