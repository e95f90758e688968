"""Report a study's inputs and problems from names and headers alone."""

from collections.abc import Callable, Sequence

from brainlvq.errors import InputError
from brainlvq.io.dicom.series import DicomSeries
from brainlvq.io.discovery.inputs import select_inputs
from brainlvq.io.discovery.study import Listing, Study
from brainlvq.io.images.sources import Source
from brainlvq.io.loading import check_header
from brainlvq.io.writers.batch_files import Row
from brainlvq.names import ROLES


def check_study(listing: Listing, prefer: Sequence[str], format_error: Callable[[InputError], str]) -> Row:
    """Return a row with the status "ready" or "problem", each role's file and grid, and what is passed over."""
    try:
        study = select_inputs(listing, prefer, read_masks=False)
    except InputError as error:
        study = Study({}, problem=error)
    errors = [study.problem] if study.problem else _find_duplicate_inputs(study)
    grids: dict[str, str] = {}
    warnings: list[str] = []
    for role, source in study.inputs.items():
        try:
            grids[role], header_warnings = _describe_grid(source, role)
            warnings += header_warnings
        except InputError as error:
            if role in study.optional:
                study = study.drop_input(role, error)
            else:
                errors.append(error)
    row = {
        "study": listing.name,
        "status": "problem" if errors else "ready",
        "cause": " | ".join(map(format_error, errors)) or None,
    }
    for role in ROLES:
        row |= {role: str(study.inputs[role]) if role in study.inputs else None, f"{role}_grid": grids.get(role)}
    return row | {
        "warnings": " | ".join([*study.notes, *warnings]) or None,
        "passed_over": [entry.to_dict() for entry in study.passed_over],
        "folder": listing.output_subdirectory,
    }


def _find_duplicate_inputs(study: Study) -> list[InputError]:
    first_roles: dict[str, str] = {}
    return [
        InputError(f"{source}: given as both the {first_roles[str(source)]} and the {role}")
        for role, source in study.scans.items()
        if first_roles.setdefault(str(source), role) != role
    ]


def _describe_grid(source: Source, role: str) -> tuple[str, list[str]]:
    """Return the shape and voxel size as text, and the header's warnings. A DICOM series is not converted."""
    if isinstance(source, DicomSeries):
        source.check()
        shape, spacing, warnings = source.shape, source.spacing, []
    else:
        geometry = check_header(source, role)
        shape, spacing, warnings = geometry.shape, tuple(geometry.spacing), geometry.warnings
    return f"{'x'.join(map(str, shape))} voxels of {'x'.join(f'{side:.3g}' for side in spacing)} mm", warnings
