"""Every stage of comparing two visits, in order."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from brainlvq.errors import InputError
from brainlvq.names import FLAIR
from brainlvq.segment.longitudinal.anatomy import JointAnatomy, resample_anatomy
from brainlvq.segment.longitudinal.atrophy import Atrophy, measure_atrophy
from brainlvq.segment.longitudinal.detection import ChangeEvidence, compute_evidence
from brainlvq.segment.longitudinal.halfway import Halfway, estimate_head_pose
from brainlvq.segment.longitudinal.lesions import PairedLesions, delineate_changes, pair_lesions
from brainlvq.segment.longitudinal.registration import Registration, compute_shared_mask, register_scans
from brainlvq.segment.longitudinal.visit import Scan, Visit
from brainlvq.segment.spatial.grids import Grid, take_nearest
from brainlvq.segment.spatial.morphology import compute_overlap_fraction, dilate_mask
from brainlvq.segment.tissues.clustering import TrainedEngine
from brainlvq.settings import Settings
from brainlvq.threads import map_in_threads, run_in_background

type ScanPairs = dict[str, tuple[Scan, Scan]]  # by contrast

_MIN_SHARED_COVERAGE = 0.25


@dataclass(frozen=True)
class Comparison:
    visits: tuple[Visit, Visit]
    grid: Grid  # in the halfway space
    registrations: dict[str, Registration]  # by contrast
    shared_coverage: dict[str, float]  # by contrast: the fraction of either visit's brain that both scans cover
    highpass_ncc: float
    atrophy: Atrophy
    evidence: ChangeEvidence | None = None  # these are None without FLAIR
    lesions: PairedLesions | None = None
    engine: TrainedEngine | None = None  # also None where no change was significant

    @property
    def display_contrast(self) -> str:
        return FLAIR if FLAIR in self.registrations else next(iter(self.registrations))


def compare_visits(visits: tuple[Visit, Visit], settings: Settings, progress: Callable[[str], None]) -> Comparison:
    """Compare the earlier and the later of `visits`, which have the same contrasts."""
    earlier, later = visits
    progress("registering")
    pose = estimate_head_pose(earlier, later)
    initial = Halfway.from_pose(pose.matrix, (earlier.brain, later.brain))
    scans = {contrast: (earlier.scans[contrast], later.scans[contrast]) for contrast in earlier.scans}
    brain_mask, shared_coverage = _intersect_brains(visits, scans, initial)
    grid = initial.build_grid(min(max(scan.resolution_mm for scan in pair) for pair in scans.values()))
    registrations, anatomy = _register_contrasts(visits, scans, initial, brain_mask, grid)

    progress("comparing")
    get_atrophy = run_in_background(lambda: measure_atrophy(registrations, anatomy))
    evidence = lesions = engine = None
    if FLAIR in registrations:
        evidence = compute_evidence(registrations, anatomy)
        changes, engine = delineate_changes(evidence, anatomy, settings)
        to_earlier = next(iter(registrations.values())).halfway.compose_to_earlier(later.brain.grid)
        lesions = pair_lesions(changes, evidence.is_valid, grid, registrations[FLAIR].halfway.later, visits, to_earlier)
    return Comparison(
        visits, grid, registrations, shared_coverage, pose.highpass_ncc, get_atrophy(), evidence, lesions, engine
    )


def _intersect_brains(
    visits: tuple[Visit, Visit], scans: ScanPairs, halfway: Halfway
) -> tuple[np.ndarray, dict[str, float]]:
    """Return the coarse voxels in both brain masks, and `Comparison.shared_coverage`."""
    earlier, later = (
        take_nearest(visit.brain.mask, transform.compute_source_indices(halfway.coarse_grid, visit.brain.grid))
        for visit, transform in zip(visits, halfway.transforms, strict=True)
    )
    coverage = {}
    for contrast, pair in scans.items():
        shared_mask = dilate_mask(earlier & later & compute_shared_mask(pair, halfway), 2)  # masks differ by a rim
        coverage[contrast] = compute_overlap_fraction(shared_mask, earlier | later)
        if coverage[contrast] < _MIN_SHARED_COVERAGE:
            raise InputError(
                f"{visits[0].name} and {visits[1].name} have only {coverage[contrast]:.0%} of the brain in common on "
                f"{contrast} (minimum {_MIN_SHARED_COVERAGE:.0%})"
            )
    return earlier & later, coverage


def _register_contrasts(
    visits: tuple[Visit, Visit], scans: ScanPairs, initial: Halfway, brain_mask: np.ndarray, grid: Grid
) -> tuple[dict[str, Registration], JointAnatomy]:
    """Register each contrast separately, as each has its own motion. The first also resamples the segmentations."""
    reference, *others = scans.values()

    def register_reference() -> tuple[Registration, JointAnatomy]:
        registration = register_scans(reference, initial, brain_mask)
        return registration, resample_anatomy(visits, registration.halfway, grid)

    get_reference = run_in_background(register_reference)
    registrations = map_in_threads(lambda pair: register_scans(pair, initial, brain_mask), others)
    reference_registration, anatomy = get_reference()
    return dict(zip(scans, (reference_registration, *registrations), strict=True)), anatomy
