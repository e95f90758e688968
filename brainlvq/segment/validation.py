"""Reject scans that are not the adult brain MRI contrast that they were given as, and implausible labels.

The decision is by fit. After a high-pass filter has removed the bias field, a scan is regressed robustly on the atlas's
CSF and WM maps. The two coefficients, CSF minus GM and WM minus GM, form a vector whose angle identifies the contrast,
whatever the scale and offset of the intensities. Tumours and lesions are outliers of that regression.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from nibabel.affines import from_matvec

from brainlvq.errors import FitError, InputError
from brainlvq.io.images.volume import Volume
from brainlvq.names import CONTRASTS, CSF, FLAIR, GM, LABEL_NAMES, LESION, PD, T1, T2, WM
from brainlvq.segment.preprocessing.brain import Brain
from brainlvq.segment.spatial.atlas import Transform, get_atlas_grid, load_atlas_maps
from brainlvq.segment.spatial.grids import Grid, resize_volumes
from brainlvq.segment.spatial.morphology import compute_bounding_box, dilate_mm, select_largest_components
from brainlvq.segment.tissues.anatomy import Anatomy

# The angle of (CSF - GM, WM - GM) in degrees. Measured: T1 134-168, FLAIR 166-211, PD 194-299, T2 335-350.
_CONTRAST_ANGLES = {T1: (80, 176), FLAIR: (172, 240), T2: (310, 370), PD: (190, 350)}
_MIN_PARTIAL_CORRELATION = 0.25  # by which another contrast must fit better; true names give up to 0.2
_MIN_ATLAS_FIT = 0.2  # noise gives under 0.1, and a FLAIR with a very large tumour 0.32
_VOXEL_MM = 4.0
_HIGHPASS_SIGMA_MM = 8.0
_CAUCHY_SCALE = 2.385 * 1.4826  # times the median absolute residual: 95% efficiency for Gaussian noise
_TAIL_RATIO_LIMITS = (0.8, 2.0)  # of the bright tail to the dark one: T1 gives 0.3 to 0.9, and T2 2.0 to 4.3

_MIN_BRAIN_SECTION_CM2 = 5  # the spinal canal has 2, and a slice near the vertex 20
_INFANT_ML = (100, 850)  # from a fetus of 24 weeks to one year of age; small adults have 1,000 mL
_MAX_BRAIN_ELONGATION = 1.7  # of a whole brain's bounding box; a hemisphere's or a slab's is over 2
_MIN_WHITE_MATTER_VARIANCE = 0.01  # the fraction that WM explains beyond CSF
_MIN_BRAIN_WIDTH_MM = 90
_MIN_INTERIOR_FRACTION = 0.3  # of a whole brain's mask; one of white matter or lesions has less

_MAX_CT_TISSUE_SPREAD = 0.02  # of the step from air to soft tissue, or 20 HU; any MRI has several times that
_MIN_CT_BONE_STEP = 0.25  # of the same, or 250 HU
_MIN_DWI_PIXEL_MM = 1.6
_MAX_DWI_EXTRACRANIAL_SIGNAL = 0.5  # of the brain's; FLAIR has brighter fat or mucosa

_MIN_TISSUE_FRACTION = 0.02  # of the mask, for GM and for WM
_MAX_LESION_FRACTION = 0.45
_MIN_NEIGHBOUR_KAPPA = 0.15  # the agreement of neighbouring labels beyond chance: 0 for noise, 1 at most
_MAX_TISSUE_OFFSET = 0.8  # between the centroids of CSF and WM, over the mask's radius of gyration
_SAMPLE_SIZE = 50_000


@dataclass(frozen=True)
class _ContrastFit:
    """The squared correlation of one channel with the atlas, for each whole-degree angle of (CSF - GM, WM - GM)."""

    explained: np.ndarray  # (360,), and 0 where the correlation is negative

    @property
    def correlation(self) -> float:
        return float(np.sqrt(self.explained.max()))

    def get_explained(self, contrast: str) -> float:
        return float(self.explained.take(range(*_CONTRAST_ANGLES[contrast]), mode="wrap").max())

    def compute_deficit(self, contrast: str) -> float:
        """Return the partial correlation that the best angle gains over the best one that `contrast` allows."""
        allowed = self.get_explained(contrast)
        return float(np.sqrt((self.explained.max() - allowed) / (1 - allowed)))

    def describe_signals(self) -> str:
        angle = np.radians(self.explained.argmax())
        csf, white = ("brighter" if step > 0 else "darker" for step in (np.cos(angle), np.sin(angle)))
        return f"white matter is {white} than grey matter in it, and fluid is {csf}"


@dataclass(frozen=True)
class _Samples:
    """The high-pass intensities of a brain's interior, on a coarse grid."""

    grid: Grid
    mask: np.ndarray
    values: np.ndarray  # (channels, voxels of `mask`)

    @classmethod
    def from_anatomy(cls, anatomy: Anatomy) -> _Samples:
        grid = anatomy.coarse.grid.with_spacing(_VOXEL_MM)
        mask = resize_volumes(anatomy.coarse.interior_weight, grid.shape) > 0.5
        return cls(grid, mask, _filter_highpass(resize_volumes(anatomy.images, grid.shape), mask, grid))

    def fit_contrasts(self, transform: Transform) -> list[_ContrastFit]:
        """Regress each channel on the atlas's CSF and WM by iteratively reweighted least squares."""
        grey, white = transform.resample_maps(load_atlas_maps("gm", "wm"), self.grid)
        design, angles = _filter_highpass(np.stack([1 - grey - white, white]), self.mask, self.grid), np.arange(360)
        directions, fits = np.stack([np.cos(np.radians(angles)), np.sin(np.radians(angles))]), []
        for values in self.values:
            weights = np.ones_like(values)
            for _ in range(3 if values.size else 0):
                coefficients = np.linalg.lstsq((design * weights) @ design.T, design @ (weights * values))[0]
                residuals = np.abs(values - coefficients @ design)
                weights = 1 / (1 + (residuals / (_CAUCHY_SCALE * np.median(residuals) + 1e-12)) ** 2)
            covariances = np.maximum((design @ (weights * values)) @ directions, 0)
            variances = np.sum(directions * ((design * weights) @ design.T @ directions), axis=0)
            fits.append(_ContrastFit(covariances**2 / (variances * (weights @ values**2) + 1e-12)))
        return fits


def validate_modality(inputs: Mapping[str, Volume]) -> None:
    """Raise InputError if a scan of `inputs`, keyed by role, is a CT, or if the FLAIR is a diffusion-weighted image."""
    for role, volume in inputs.items():
        if role in CONTRASTS and _is_ct(volume):
            cause = "a CT: its soft tissue is uniform, and its bone is bright. Only MRI is supported"
        elif role == FLAIR and _is_diffusion_weighted(volume):
            cause = (
                f"a diffusion-weighted image: its pixels are {np.sort(volume.spacing)[1]:.2g} mm wide, "
                "and nothing outside the brain is bright. Give the FLAIR"
            )
        else:
            continue
        raise InputError(f"{volume.name} does not look like a {role} but like {cause}", inputs={role: volume.name})


def validate_placement(brain: Brain, anatomy: Anatomy) -> None:
    """Raise unless the mask could be an adult brain's, and each channel is of the contrast that it was given as.

    `anatomy` must not yet depend on the contrasts' names, since a fit under a wrong name bends the atlas to confirm it.
    """
    coarse, transform, samples = anatomy.coarse, anatomy.transform, _Samples.from_anatomy(anatomy)
    _validate_size(brain, samples)
    interior_fraction = np.average(coarse.interior_weight, weights=coarse.mask_fraction)
    if np.median(brain.grid.extent) > _MIN_BRAIN_WIDTH_MM and interior_fraction < _MIN_INTERIOR_FRACTION:
        raise _build_fit_error(brain, "the mask is too ragged or hollow to be a whole brain's")
    if transform is None:
        validate_fluid_signal(brain)
    else:
        _validate_contrasts(brain, samples.fit_contrasts(transform))


def validate_fit(brain: Brain, anatomy: Anatomy, reference: Volume) -> float | None:
    """Raise unless the fitted `anatomy` is an adult brain that lies as the header of `reference` says.

    Return the atlas fit, the best channel's correlation with the atlas, or None without the atlas. Only the smooth
    part of the warp counts toward it, since the fine part can be bent to match anything.
    """
    if (transform := anatomy.transform) is None:
        return None
    samples = _Samples.from_anatomy(anatomy)
    atlas_fit = max(fit.correlation for fit in samples.fit_contrasts(transform.smooth_field(_HIGHPASS_SIGMA_MM)))
    if atlas_fit < _MIN_ATLAS_FIT:
        raise _build_no_brain_error(brain, f"the atlas fit is {atlas_fit:.2f} (minimum {_MIN_ATLAS_FIT})")
    has_orientation = reference.sides_known and reference.affine[:3, 3].any()  # no origin: a placeholder header
    if has_orientation and (reversal := _describe_reversal(transform.matrix)):
        message = f"{reference.name}: {reversal}, so left and right are unknown. Convert the scan again"
        raise InputError(message, inputs={brain.contrasts[0]: reference.name})
    _validate_contrasts(brain, samples.fit_contrasts(transform))  # only the full warp separates a T1 from a FLAIR
    return atlas_fit


def validate_fluid_signal(brain: Brain) -> None:
    """Raise InputError if a T1 has bright fluid or a T2 dark fluid. This needs no atlas.

    Fluid forms the longer tail of the high-pass intensities.
    """
    grid = brain.grid.with_spacing(_VOXEL_MM / 2)
    is_inside = resize_volumes(brain.mask, grid.shape) > 0.99
    if not is_inside.any():
        return
    values = _filter_highpass(resize_volumes(brain.images, grid.shape), is_inside, grid)
    causes = {}
    for contrast, (low, median, high) in zip(
        brain.contrasts, np.percentile(values, [2, 50, 98], axis=1).T, strict=True
    ):
        if contrast == T1 and high - median > _TAIL_RATIO_LIMITS[1] * (median - low):
            causes[contrast] = "fluid is bright in it"
        elif contrast == T2 and high - median < _TAIL_RATIO_LIMITS[0] * (median - low):
            causes[contrast] = "fluid is dark in it"
    _reject_contrasts(brain, causes)


def validate_labels(brain: Brain, labels: np.ndarray, has_atlas: bool) -> None:
    """Raise FitError if `labels`, on the brain's grid, have collapsed or, without the atlas, show no anatomy."""
    voxels = brain.sample_voxels(_SAMPLE_SIZE, 0)
    voxels = voxels[labels.take(voxels) > 0]
    sampled = labels.take(voxels)
    fractions = np.bincount(sampled, minlength=LESION + 1) / max(len(sampled), 1)
    for label in (GM, WM):
        if fractions[label] < _MIN_TISSUE_FRACTION:
            raise _build_fit_error(brain, f"{LABEL_NAMES[label]} would be only {fractions[label]:.1%} of the brain")
    if fractions[LESION] > _MAX_LESION_FRACTION:
        raise _build_fit_error(brain, f"lesions would be {fractions[LESION]:.0%} of the brain")
    if has_atlas:
        return
    if not fractions[CSF]:
        raise _build_fit_error(brain, "no voxel would be CSF")
    finest_axis = int(np.argmin(np.where(np.array(brain.grid.shape) > 2, brain.grid.spacing, np.inf)))
    neighbours = labels.take(voxels + brain.grid.strides[finest_axis], mode="wrap")
    chance = np.square(fractions).sum()
    if (np.mean((sampled == neighbours)[neighbours > 0]) - chance) / (1 - chance) < _MIN_NEIGHBOUR_KAPPA:
        raise _build_fit_error(brain, "the labels are scattered like noise")
    points = brain.grid.get_coordinates(voxels)
    offset = points[:, sampled == CSF].mean(axis=1) - points[:, sampled == WM].mean(axis=1)
    if np.linalg.norm(offset) > _MAX_TISSUE_OFFSET * np.sqrt(points.var(axis=1).sum()):
        raise _build_fit_error(brain, "CSF lies on one side and white matter on the other")


def _filter_highpass(volumes: np.ndarray, mask: np.ndarray, grid: Grid) -> np.ndarray:
    """Return (volumes, voxels of `mask`): each value less its local mean within `mask`."""
    sums = grid.smooth_volumes(np.concatenate([volumes * mask, mask[None]]), _HIGHPASS_SIGMA_MM)[:, mask]
    return (volumes[:, mask] - sums[:-1] / sums[-1]).astype(float)


def _validate_contrasts(brain: Brain, fits: list[_ContrastFit]) -> None:
    causes = {}
    for contrast, fit in zip(brain.contrasts, fits, strict=True):
        if fit.compute_deficit(contrast) > _MIN_PARTIAL_CORRELATION:
            matches = [f"a {name}" for name in _CONTRAST_ANGLES if fit.compute_deficit(name) == 0]
            causes[contrast] = f"{fit.describe_signals()}, as in {' or '.join(matches) or 'an unmyelinated brain'}"
    _reject_contrasts(brain, causes)


def _reject_contrasts(brain: Brain, causes: dict[str, str]) -> None:
    if causes:
        names = {role: name for role, name in _get_inputs(brain).items() if role in causes}
        message = "; ".join(f"{name} does not look like a {role}: {causes[role]}" for role, name in names.items())
        hint = "Are they swapped?" if len(causes) > 1 else "Give each scan as its own contrast"
        raise InputError(f"{message}. {hint}", inputs=names)


def _validate_size(brain: Brain, samples: _Samples) -> None:
    """Reject a mask that is too small for a part of a brain, and a whole brain of an infant's size and contrast."""
    volume_ml = len(brain.voxels) * brain.grid.voxel_ml
    if volume_ml / (brain.grid.extent.min() / 10) < _MIN_BRAIN_SECTION_CM2:
        raise _build_no_brain_error(brain, f"only {volume_ml:.1f} mL could be one")
    is_ellipsoidal = np.isclose(len(brain.voxels) / brain.mask.size, 0.5, atol=0.15)
    is_whole = is_ellipsoidal and brain.grid.extent.max() < _MAX_BRAIN_ELONGATION * brain.grid.extent.min()
    if not (is_whole and _INFANT_ML[0] < volume_ml < _INFANT_ML[1]):
        return
    placements = [_fit_atlas_to_box(brain.grid, signs) for signs in ((1, 1, 1), (-1, -1, 1))]
    fits = [samples.fit_contrasts(placement) for placement in placements]
    best = int(np.argmax([max(fit.correlation for fit in channel_fits) for channel_fits in fits]))
    # An adult's scan with too small a voxel size in its header has this volume too, but shows myelinated WM.
    for contrast, fit in zip(brain.contrasts, fits[best], strict=True):
        without_white_matter = fit.explained[[0, 180]].max()
        if fit.get_explained(contrast) - without_white_matter > _MIN_WHITE_MATTER_VARIANCE:
            return
    reversal = _describe_reversal(placements[best].matrix)
    raise InputError(
        f"{' + '.join(brain.names)}: the brain has {volume_ml:.0f} mL and no adult grey-white contrast, like an "
        f"infant's unmyelinated brain, which is not supported{f'. Also, {reversal}' if reversal else ''}",
        inputs=_get_inputs(brain),
    )


def _fit_atlas_to_box(grid: Grid, signs: tuple[int, int, int]) -> Transform:
    """Return the transform that maps `grid` onto the atlas brain's bounding box, with axes reversed by `signs`."""
    atlas_grid = get_atlas_grid()
    box = compute_bounding_box(load_atlas_maps("gm")[0] > 0.5)
    low, high = np.array([(span.start, span.stop) for span in box]).T
    linear = np.diag(signs * (high - low) * atlas_grid.spacing / grid.extent)
    centre = atlas_grid.affine[:3] @ [*(low + high - 1) / 2, 1]
    return Transform.from_affine(from_matvec(linear, centre - linear @ grid.centre), grid)


def _describe_reversal(matrix: np.ndarray) -> str | None:
    """Name the anatomical axes that a transform to the atlas reverses. Left and right cannot be told from anatomy."""
    cosines = np.diag(matrix)[:3] / np.linalg.norm(matrix[:3, :3], axis=0)
    axes = [
        name for name, cosine in zip(("front and back", "top and bottom"), cosines[1:], strict=True) if cosine < -0.5
    ]
    return f"its header has {', and '.join(axes)} reversed" if axes else None


def _get_inputs(brain: Brain) -> dict[str, str]:
    return dict(zip(brain.contrasts, brain.names, strict=True))


def _build_no_brain_error(brain: Brain, cause: str) -> InputError:
    return InputError(
        f"{' + '.join(brain.names)}: no brain was found, as {cause}. Check that each scan is an MRI of an adult "
        "head, given as its own contrast, and that any mask lies on the brain",
        inputs=_get_inputs(brain),
    )


def _build_fit_error(brain: Brain, cause: str) -> FitError:
    return FitError(
        f"no plausible segmentation of {' + '.join(brain.names)}: {cause}. Check the scans and the mask",
        inputs=_get_inputs(brain),
    )


def _is_ct(volume: Volume) -> bool:
    """Return whether the centre of `volume` is uniform soft tissue, with 1% of the image as bright as bone."""
    values = volume.data[tuple(slice(None, None, max(length // 24, 1)) for length in volume.data.shape)]
    centre = values[tuple(slice(length // 3, length - length // 3) for length in values.shape)]
    if not np.isfinite(centre).any():
        return False
    (air, bone), tissue = np.nanpercentile(values.astype(float), [1, 99]), float(np.nanmedian(centre))
    is_uniform = 0 < np.nanmedian(np.abs(centre - tissue)) < _MAX_CT_TISSUE_SPREAD * (tissue - air)  # 0 is a phantom
    return bool(is_uniform and bone - tissue > _MIN_CT_BONE_STEP * (tissue - air))


def _is_diffusion_weighted(volume: Volume) -> bool:
    """Return whether `volume` is a coarse image of a whole head in which only the brain is bright."""
    if np.sort(volume.spacing)[1] < _MIN_DWI_PIXEL_MM or volume.nonfinite_voxels:
        return False
    grid = Grid(volume.data.shape, volume.affine).with_spacing(_VOXEL_MM)
    values = resize_volumes(volume.data, grid.shape)
    is_bright = values > np.percentile(values, 99) / 3
    if not is_bright.any():
        return False
    brain = select_largest_components(is_bright)
    near, far = (dilate_mm(brain, grid, steps * _VOXEL_MM) for steps in (2, 4))
    if far.all() or (far == near).all():
        return False
    has_scalp = np.median(values[far & ~near]) > 1.25 * np.median(values[~far]) > 0  # a stripped scan has none
    return bool(has_scalp and values[~near].max() < _MAX_DWI_EXTRACRANIAL_SIGNAL * np.median(values[brain]))
