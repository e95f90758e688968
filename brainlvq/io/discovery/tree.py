"""Find and name the studies in a directory tree: plain, BIDS or DICOM."""

import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from brainlvq.errors import InputError
from brainlvq.io.dicom.files import contains_dicom, is_zip
from brainlvq.io.dicom.listing import UNKNOWN_STUDY_UID, read_study_uid
from brainlvq.io.discovery.entries import (
    UNSUPPORTED_EXTENSIONS,
    Entries,
    list_entries,
    list_unused_directories,
    list_unused_files,
)
from brainlvq.io.discovery.grouping import contains_visit_name, filter_image_files, get_image_stem, group_by_visit
from brainlvq.io.discovery.selection import has_primary_scan
from brainlvq.io.discovery.study import Listing, NamedImage, PassedOver, sanitize_directory_name
from brainlvq.io.images.bids_names import is_participant_directory, parse_visit_directory
from brainlvq.io.images.contrast_names import (
    LOCALISER,
    get_exclusion_reason,
    is_post_contrast_name,
    parse_contrasts,
    parse_unique_contrast,
    tokenize_name,
)
from brainlvq.io.writers.batch_files import REVIEW_DIRECTORY
from brainlvq.names import ANY_CONTRAST, CONTRASTS, T1C, get_option_name

_SERIES_TOKENS = {"se", "ser", "series", "scans", "dicom", "dicoms", "dcm", "resources", "files"}
_MAX_CONTRAST_LENGTH = max(map(len, CONTRASTS))


@dataclass(frozen=True)
class StudyMatch:
    """A study, or with a `problem` a directory that was expected to be one."""

    directory: Path  # or a zip
    key: str = ""  # distinguishes the studies of one directory
    images: tuple[NamedImage, ...] = ()
    study_uid: str | None = None  # of a DICOM study
    passed_over: tuple[PassedOver, ...] = ()
    problem: str | None = None

    @property
    def has_scan(self) -> bool:
        return any(parse_contrasts(image.description) for image in self.images)


def list_tree(
    root: Path, output_directory: Path | None = None, *, one_study: bool = False
) -> tuple[list[Listing], list[str]]:
    """Return the studies in or below `root`, excluding `output_directory`, and warnings.

    With `one_study`, scans in `root` itself end the search.
    """
    search = _TreeSearch(root, output_directory and output_directory.resolve(), one_study)
    matches = [StudyMatch(root, study_uid=UNKNOWN_STUDY_UID)] if is_zip(root) else search.find_matches(root, ())
    unused = {"scans in a study's subdirectories": search.unused_nested, "zips beside the studies": search.unused_zips}
    warnings = []
    for kind, paths in unused.items():
        more = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
        warnings += [f"{kind} are not used ({path}{more}); a manifest can list them" for path in paths[:1]]
    return [_make_listing(root, match) for match in matches], warnings


def validate_study_directory(directory: Path) -> None:
    """Raise InputError unless `directory` is a directory or a zip."""
    if not (directory.is_dir() or is_zip(directory)):
        cause = f"a file, not a study directory; give a scan with one of {', '.join(map(get_option_name, CONTRASTS))}"
        raise InputError(f"{directory}: {cause if directory.exists() else 'no such directory'}")


def format_no_scan_message(directory: Path | None, file_names: list[str]) -> str:
    """Return the error message for a directory in which none of `file_names` is a recognised scan."""
    among = f" among {', '.join(file_names[:8])}{', …' if len(file_names) > 8 else ''}" if file_names else ""
    return (
        f"{directory}: no {ANY_CONTRAST} scan was recognised{among}; "
        "name image files after their contrast, or give them with --t1 and so on, or in a manifest"
    )


@dataclass(frozen=True)
class _TreeSearch:
    root: Path
    output_directory: Path | None
    one_study: bool
    unused_nested: list[Path] = field(default_factory=list)  # directories of scans inside a study
    unused_zips: list[Path] = field(default_factory=list)

    def find_matches(self, directory: Path, ancestors: tuple[Path, ...]) -> list[StudyMatch]:
        """Search `directory` recursively. `ancestors` are resolved paths, which detect symbolic link cycles."""
        resolved = directory.resolve()
        try:
            is_results = resolved == self.output_directory or (directory / REVIEW_DIRECTORY).is_dir()
            if resolved in ancestors or (ancestors and is_results):
                return []
            entries = list_entries(directory, self.output_directory, self._is_cohort_root(directory))
            local_matches, entries = self._find_local_matches(directory, entries)
        except OSError as error:
            return [StudyMatch(directory, problem=f"{error.filename}: cannot be listed: {error.strerror}")]
        matches = self._add_nested_matches(directory, local_matches, entries, (*ancestors, resolved))
        return self._attach_unused_entries(directory, matches, entries)

    def _is_cohort_root(self, directory: Path) -> bool:
        return directory == self.root and not self.one_study

    def _add_nested_matches(
        self, directory: Path, local_matches: list[StudyMatch], entries: Entries, ancestors: tuple[Path, ...]
    ) -> list[StudyMatch]:
        is_root, local = directory == self.root, [match for match in local_matches if match.has_scan]
        if local and not any(has_primary_scan(match.images) for match in local) and contains_dicom(directory):
            local = []  # a viewer's export beside its DICOM source
        if local and self.one_study and is_root:
            return local
        nested = [match for subdirectory in entries.directories for match in self.find_matches(subdirectory, ancestors)]
        if local and (not is_root or len(nested) < 2):  # in the root of a cohort, scans are one more study
            return local + self._select_nested_visits(directory, nested)
        if not local and (study_uid := read_study_uid([file for file in entries.files if not is_zip(file)])):
            nested = [match for match in nested if not is_zip(match.directory)]
            nested.append(StudyMatch(directory, study_uid=study_uid))
        else:
            nested += self._find_zipped_studies(directory, [file for file in entries.files if is_zip(file)], nested)
        if is_root:
            nested += _find_empty_studies(directory, entries.directories, nested)
        if local:
            merged = _merge_series_directories(directory, nested, is_cohort_root=True)
            return local + [match for match in merged if match.directory != directory]
        if any(not match.problem for match in nested):
            return _merge_series_directories(directory, nested, self._is_cohort_root(directory))
        return _report_unusable_images(directory, local_matches, entries.files) or nested

    def _find_zipped_studies(self, directory: Path, zips: list[Path], siblings: list[StudyMatch]) -> list[StudyMatch]:
        """Return the zips that are studies. Beside unpacked studies, one is a copy unless it is named like another."""
        names = _get_child_names(directory, [match for match in siblings if not match.problem])
        selected = [path for path in zips if not names or (_is_named_like(path.stem, names) and path.stem not in names)]
        if self._is_cohort_root(directory):
            self.unused_zips.extend(path for path in zips if path not in selected and path.stem not in names)
        return [StudyMatch(path, study_uid=study_uid) for path in selected if (study_uid := read_study_uid([path]))]

    def _attach_unused_entries(self, directory: Path, matches: list[StudyMatch], entries: Entries) -> list[StudyMatch]:
        """Add the directory's unused entries to its own studies, or else to the only study below it."""
        usable = [match for match in matches if not match.problem]
        local = [match for match in usable if match.directory == directory]
        if not (owners := local or (usable if len(usable) == 1 and not self._is_cohort_root(directory) else [])):
            return matches
        used = [image.path for match in matches for image in match.images] + [match.directory for match in matches]
        uses_dicom = any(match.study_uid for match in local)
        if uses_dicom and not contains_dicom(directory):
            used += filter(is_zip, entries.files)
        used_children = {path.relative_to(directory).parts[:1] for path in used}
        subdirectories = [] if uses_dicom else entries.directories + entries.excluded_directories
        subdirectories = [path for path in subdirectories if (path.name,) not in used_children]
        unused = (
            *list_unused_files(entries.files, used, uses_dicom),
            *list_unused_directories(subdirectories, self.output_directory),
        )
        return [
            replace(match, passed_over=match.passed_over + unused) if match.directory == owners[0].directory else match
            for match in matches
        ]

    def _select_nested_visits(self, directory: Path, nested: list[StudyMatch]) -> list[StudyMatch]:
        """Return the matches below a study that are named as visits. The others are its source or derivatives."""
        scans = [match for match in nested if match.has_scan]
        visits = [match for match in scans if contains_visit_name(match.directory.relative_to(directory).parts[0])]
        self.unused_nested.extend(match.directory for match in scans if match not in visits)
        return visits

    def _find_local_matches(self, directory: Path, entries: Entries) -> tuple[list[StudyMatch], Entries]:
        """Return the directory's own groups of images, and `entries` without the subdirectories that they consume."""
        files, subdirectories, _ = entries
        if images := self._list_contrast_directories(files, subdirectories):
            return [StudyMatch(directory, images=images)], entries._replace(directories=[])
        for anat_directory in [path for path in subdirectories if path.name.lower() == "anat"]:
            if anat_images := filter_image_files(list_entries(anat_directory, self.output_directory).files):
                files, subdirectories = files + anat_images, [path for path in subdirectories if path != anat_directory]
        groups = group_by_visit(filter_image_files(files), many_participants=directory == self.root)
        matches = [StudyMatch(directory, key, tuple(images)) for key, images in groups.items() if images]
        return matches, entries._replace(files=files, directories=subdirectories)

    def _list_contrast_directories(self, files: list[Path], subdirectories: list[Path]) -> tuple[NamedImage, ...]:
        """Return the images of a study stored as T1/x.nii and T2/x.nii, or none if T1 and T2 are visits."""
        named = {path: contrast for path in subdirectories if (contrast := parse_unique_contrast(path.name))}
        if len(set(named.values())) < 2:
            return ()
        max_length = max(len(path.name) for path, contrast in named.items() if contrast != T1C)
        if self._is_cohort_root(subdirectories[0].parent) and max_length > _MAX_CONTRAST_LENGTH:
            return ()  # studies named t1_only and flair_only
        images = [NamedImage(path, get_image_stem(path.name) or "") for path in filter_image_files(files)]
        for subdirectory in subdirectories:
            entries, name = list_entries(subdirectory, self.output_directory), subdirectory.name
            paths, contrasts = filter_image_files(entries.files), parse_contrasts(name)
            if not (get_exclusion_reason(name) or (is_post_contrast_name(name) and contrasts in ((), (T1C,)))):
                has_other_contrast = any({*parse_contrasts(path.name)} - {*contrasts, T1C} for path in paths)
                if entries.directories or has_other_contrast or (contrasts and not paths):
                    return ()
            images += [NamedImage(path, f"{name} {get_image_stem(path.name)}") for path in paths]
        return tuple(images)


def _merge_series_directories(directory: Path, matches: list[StudyMatch], is_cohort_root: bool) -> list[StudyMatch]:
    """Merge the series directories of one DICOM visit into one study, and drop auxiliary directories."""
    series = [match for match in matches if match.study_uid]
    study_uids = {match.study_uid for match in series} - {UNKNOWN_STUDY_UID}
    named_as_series = [_is_series_name(match.directory.relative_to(directory)) for match in series]
    is_one_visit = len(series) > 1 and len(study_uids) <= 1
    # Anonymised or copied studies may share a UID, so in the root of a cohort the UID alone is not enough.
    is_one_study = is_one_visit and any(named_as_series) if is_cohort_root else is_one_visit or all(named_as_series)
    scans = [match for match in matches if match.has_scan]
    if series and is_one_study and not scans:
        passed_over = tuple(entry for match in series for entry in match.passed_over)
        return [StudyMatch(directory, study_uid=series[0].study_uid, passed_over=passed_over)]
    if not is_cohort_root and len(scans) == 1 == len(study_uids) and is_one_study:
        return scans  # nifti/ beside dicom/
    return [match for match in matches if not match.problem or not _is_auxiliary_directory(match.directory)]


def _is_series_name(relative_path: Path) -> bool:
    name = relative_path.parts[0] if relative_path.parts else ""
    return bool(
        parse_contrasts(name) or get_exclusion_reason(name) == LOCALISER or _SERIES_TOKENS & {*tokenize_name(name)}
    )


def _is_auxiliary_directory(directory: Path) -> bool:
    """Return whether it is named like labels/ or masks/. A participant may be named lesion_03."""
    return get_exclusion_reason(directory.name) is not None and not re.search(r"\d", directory.name)


def _report_unusable_images(directory: Path, local_matches: list[StudyMatch], files: list[Path]) -> list[StudyMatch]:
    """Return a failed match for a directory with images but no usable scan, so that it still gets a row."""
    images = tuple(image for match in local_matches for image in match.images)
    extensions = (*UNSUPPORTED_EXTENSIONS, ".zip", ".dcm", ".ima")
    names = [image.path.name for image in images] + [
        file.name for file in files if file.name.lower().endswith(extensions)
    ]
    return [StudyMatch(directory, images=images, problem=format_no_scan_message(directory, names))] if names else []


def _find_empty_studies(directory: Path, subdirectories: list[Path], matches: list[StudyMatch]) -> list[StudyMatch]:
    """Return a failed match for each subdirectory without a study that is named like one, such as an empty sub-07."""
    names = _get_child_names(directory, matches)
    patterns = set(map(_mask_digits, names))
    return [
        StudyMatch(path, problem=format_no_scan_message(path, []))
        for path in subdirectories
        if path.name not in names and (_mask_digits(path.name) in patterns or is_participant_directory(path.name))
    ]


def _get_child_names(directory: Path, matches: list[StudyMatch]) -> set[str]:
    """Return the names of the entries of `directory` that contain `matches`."""
    return {name for match in matches for name in match.directory.relative_to(directory).parts[:1]}


def _is_named_like(name: str, other_names: set[str]) -> bool:
    """Return whether `name` differs from one of `other_names` at most in its numbers."""
    return _mask_digits(name) in map(_mask_digits, other_names)


def _mask_digits(name: str) -> str:
    return re.sub(r"\d+", "0", name)


def _make_listing(root: Path, match: StudyMatch) -> Listing:
    """Name a study after its path below `root`, with BIDS names if its images are in sub-X[/ses-Y]/anat."""
    relative, name = match.directory.relative_to(root).parts, sanitize_directory_name(match.directory.resolve().name)
    if is_zip(match.directory):
        name = sanitize_directory_name(match.directory.stem)
        relative = relative and (*relative[:-1], name)
    parts = (*relative, sanitize_directory_name(match.key)) if match.key else relative or (name,)
    listing = Listing(
        name="/".join(parts),
        output_subdirectory="/".join(parts),
        participant=parts[0],
        session="/".join(parts[1:]),
        directory=match.directory,
        images=match.images,
        is_dicom=match.study_uid is not None,
        passed_over=match.passed_over,
        problem=match.problem,
    )
    entities = parse_visit_directory(Path(os.path.abspath(match.directory)))  # noqa: PTH100  keeps symbolic links
    is_in_anat = all(image.path.absolute().parent.name == "anat" for image in match.images)
    if not entities or not is_in_anat or match.key or listing.is_dicom:
        return listing
    site = relative[: -len(entities)]
    return replace(
        listing,
        name="/".join((*site, "_".join(entities))),
        output_subdirectory="/".join((*site, *entities, "anat")),
        participant=entities[0],
        session="".join(entities[1:]),
        prefix="_".join(entities) + "_",
    )
