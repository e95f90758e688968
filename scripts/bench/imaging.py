"""Image a simulated subject: signal equations, texture, artefacts, partial volume, noise and skull stripping."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from bench import anatomy
from bench.anatomy import Subject, select_labels
from bench.fields import (
    apply_separable,
    build_gaussian_matrix,
    dilate_mask,
    fill_holes,
    sample_random_field,
    smooth_volume,
)

STRIPPING_TYPES = ("tight", "loose", "resampled", "noisy")

_FLUID = (anatomy.OUTER_CSF, 4, 5, 43, 44, 14, 15, 506)
# Typical T1 and T2 in ms at 3 T, proton density, the R1 in 1/s that gadolinium adds, and the relative SD of texture.
_TISSUE_PROPERTIES = {
    _FLUID: (4200, 1800, 1.0, 0, 0.02),
    anatomy.CEREBRAL_WM: (850, 74, 0.69, 0.02, 0.025),
    (7, 46): (920, 77, 0.71, 0.02, 0.025),  # cerebellar WM
    (anatomy.BRAINSTEM, anatomy.CORD, 530): (960, 78, 0.72, 0.02, 0.04),
    (3, 42): (1350, 90, 0.82, 0.04, 0.04),  # cortex
    (8, 47): (1330, 92, 0.83, 0.04, 0.05),  # cerebellar cortex
    (10, 49): (1080, 77, 0.76, 0.03, 0.05),  # thalamus
    (11, 50, 26, 58): (1280, 83, 0.82, 0.04, 0.03),  # caudate and accumbens
    (12, 51): (1150, 74, 0.80, 0.04, 0.03),  # putamen
    (13, 52): (930, 58, 0.73, 0.02, 0.04),  # pallidum
    (17, 53, 18, 54): (1420, 97, 0.84, 0.04, 0.04),  # hippocampus and amygdala
    (28, 60): (950, 70, 0.73, 0.02, 0.05),  # ventral diencephalon
    anatomy.PLEXUS: (2000, 180, 0.85, 0.8, 0.2),
    (anatomy.BONE,): (600, 30, 0.07, 0, 0.4),
    (anatomy.MARROW,): (520, 70, 0.75, 0.1, 0.25),
    (anatomy.FAT,): (380, 100, 0.9, 0, 0.12),
    (anatomy.MUSCLE, 508): (1250, 42, 0.72, 0.1, 0.2),
    (anatomy.SKIN,): (900, 55, 0.6, 0.2, 0.15),
    (509,): (1400, 130, 0.85, 1.5, 0.15),  # mucosa
    (anatomy.DURA, anatomy.VEIN, anatomy.ARTERY): (1700, 100, 0.85, 2.5, 0.15),
    (anatomy.LESION,): (1400, 135, 0.86, 0.02, 0.05),
    (anatomy.OEDEMA,): (1400, 140, 0.85, 0.02, 0.06),
    (anatomy.NECROSIS,): (2500, 330, 0.95, 0.03, 0.12),
    (anatomy.NON_ENHANCING,): (1750, 180, 0.88, 0.03, 0.08),
    (anatomy.ENHANCING,): (1550, 120, 0.86, 1.6, 0.1),
}
_CORTEX, _CEREBRAL_WM = 3, 2


@dataclass(frozen=True)
class Protocol:
    """The conditions that all contrasts of one study share."""

    field_tesla: float
    bright_dura: bool
    bright_sinuses: bool
    bright_marrow: bool
    flow_artefact: bool
    noise_fraction: float  # sigma over the brighter of cortex and WM, at 1 mm
    pathology_contrast: float  # 1 gives the relaxation times of _TISSUE_PROPERTIES, and 0 those of WM


@dataclass(frozen=True)
class Slicing:
    """The slice axis and thickness of one scan, whose pixels are 1 mm wide."""

    axis: int
    thickness_mm: int

    def transform_affine(self, affine: np.ndarray) -> np.ndarray:
        """Return the affine of the slices, given the `affine` of the 1 mm grid."""
        to_fine = np.eye(4)
        to_fine[self.axis, [self.axis, 3]] = self.thickness_mm, (self.thickness_mm - 1) / 2
        return affine @ to_fine

    def split_slices(self, volume: np.ndarray) -> np.ndarray:
        """Return (thickness_mm, x, y, z): the 1 mm layers of every complete slice."""
        stop = volume.shape[self.axis] // self.thickness_mm * self.thickness_mm
        prefix = (slice(None),) * self.axis
        return np.stack([volume[*prefix, layer : stop : self.thickness_mm] for layer in range(self.thickness_mm)])


class Scanner:
    """Acquire any contrast of one subject, with one draw of the tissues' properties."""

    def __init__(self, rng: np.random.Generator, subject: Subject, protocol: Protocol) -> None:
        self._rng, self._subject, self._protocol = rng, subject, protocol
        self._properties = _sample_properties(rng, protocol)
        labels, shape = subject.labels, subject.labels.shape
        self._labels = np.where(subject.pathology > anatomy.OEDEMA, subject.pathology, labels)
        texture = 0.8 * sample_random_field(rng, shape, 3) + 0.6 * sample_random_field(rng, shape, 18)
        self._texture = texture * self._properties[4].astype(np.float32)[self._labels]

        # Lesions and oedema have soft margins and vary in severity, and a normal ventricle has a faintly bright lining.
        is_white = select_labels(self._labels, anatomy.WHITE_MATTER)
        lining = smooth_volume(select_labels(labels, anatomy.LATERAL_VENTRICLES), 1) * rng.uniform(0, 1.2)
        severity = np.clip(0.85 + 0.15 * sample_random_field(rng, shape, 9), 0.5, 1.1)
        abnormal = smooth_volume(subject.pathology > 0, 0.6) if subject.pathology.any() else 0
        self._lesion_fraction = np.maximum(abnormal, lining) * severity * is_white

        self._inflow = np.zeros(shape, np.float32)
        if protocol.flow_artefact:
            cisterns = select_labels(labels, (anatomy.OUTER_CSF, 14, 15)) & dilate_mask(labels == anatomy.BRAINSTEM, 6)
            self._inflow = cisterns * np.clip(0.4 + 0.6 * sample_random_field(rng, shape, 6), 0, 1)

    def acquire(self, contrast: str, slicing: Slicing) -> np.ndarray:
        """Return the magnitude image of `contrast`, scaled so that the brighter of cortex and WM is about 1."""
        rng, protocol = self._rng, self._protocol
        signals = self._compute_signals(contrast, is_2d=slicing.thickness_mm > 1)
        image = signals[self._labels]
        image += self._lesion_fraction * (signals[anatomy.LESION] - image)
        image *= np.maximum(1 + (self._texture if contrast.startswith("T1") else -self._texture), 0)
        if protocol.flow_artefact and contrast == "FLAIR":
            inflow = self._inflow * np.float32(rng.uniform(1.2, 1.9))
            image += inflow + 0.08 * (np.roll(inflow, 24, axis=0) + np.roll(inflow, -24, axis=0))  # pulsation ghosts
        elif protocol.flow_artefact and contrast == "T2":
            image *= 1 - 0.7 * self._inflow
        image *= self._sample_bias_field()
        sigma = rng.uniform(0.42, 0.62)
        matrices = [build_gaussian_matrix(length, sigma) for length in image.shape]
        matrices[slicing.axis] = Slicing(0, slicing.thickness_mm).split_slices(matrices[slicing.axis]).mean(axis=0)
        image = apply_separable(image, matrices)
        noise = rng.standard_normal((2, *image.shape), np.float32)
        noise *= protocol.noise_fraction * {"FLAIR": 1.4, "PD": 0.6}.get(contrast, 1) / slicing.thickness_mm**0.25
        return np.sqrt(np.square(image + noise[0]) + np.square(noise[1]))

    def _compute_signals(self, contrast: str, is_2d: bool) -> np.ndarray:
        """Return the signal of each label under a randomly drawn sequence."""
        rng, protocol = self._rng, self._protocol
        t1, t2, density, added_r1, _ = self._properties
        if contrast == "T1c":
            t1 = 1 / (1 / t1 + added_r1 / 1000)
        is_gradient_echo = contrast.startswith("T1") and (not is_2d or protocol.field_tesla > 3)
        if is_gradient_echo:
            signals = _compute_mprage(rng, t1, protocol) if rng.random() < 0.7 else _compute_spgr(rng, t1)
        elif contrast == "FLAIR":
            repetition, csf_t1 = rng.uniform(8000, 11000), t1[anatomy.OUTER_CSF]
            inversion = csf_t1 * np.log(2 / (1 + np.exp(-repetition / csf_t1))) * rng.uniform(0.97, 1.07)
            recovery = np.abs(1 - 2 * np.exp(-inversion / t1) + np.exp(-repetition / t1))
            signals = recovery * np.exp(-rng.uniform(90, 140) / t2)
        else:
            ranges = {"T2": ((3000, 6000), (80, 115)), "PD": ((2400, 4000), (10, 25))}
            repetition, echo = (rng.uniform(*limits) for limits in ranges.get(contrast, ((450, 650), (8, 14))))
            signals = (1 - np.exp(-repetition / t1)) * np.exp(-echo / t2)
        signals = signals * density
        if contrast != "T1c":  # flow and magnetisation transfer, not relaxation, set these
            cortex = signals[_CORTEX]
            signals[anatomy.DURA] = cortex * rng.uniform(*((0.85, 1.2) if protocol.bright_dura else (0.25, 0.55)))
            signals[anatomy.VEIN] = cortex * rng.uniform(*((0.85, 1.25) if protocol.bright_sinuses else (0.1, 0.5)))
            signals[anatomy.ARTERY] = cortex * rng.uniform(*((0.8, 3) if is_gradient_echo else (0.05, 0.3)))
        return (signals / signals[[_CORTEX, _CEREBRAL_WM]].max()).astype(np.float32)

    def _sample_bias_field(self) -> np.ndarray:
        """Combine a random smooth gain with a radial one: surface coils darken the centre, and 7 T brightens it."""
        rng, intracranial, tesla = self._rng, self._subject.intracranial, self._protocol.field_tesla
        centre = 4 * np.argwhere(intracranial[::4, ::4, ::4]).mean(axis=0) + rng.normal(0, 6, 3)
        x, y, z = np.ix_(
            *(
                np.exp(-((np.arange(length) - middle) ** 2) / (2 * 45**2)).astype(np.float32)
                for length, middle in zip(intracranial.shape, centre, strict=True)
            )
        )
        peak_ratio = rng.uniform(*{1.5: (0.8, 1.05), 3: (0.7, 1.3), 7: (1.5, 2.2)}[tesla])
        log_sigma = rng.uniform(*{1.5: (0.02, 0.08), 3: (0.04, 0.12), 7: (0.1, 0.18)}[tesla])
        return (1 + (peak_ratio - 1) * x * y * z) * np.exp(log_sigma * sample_random_field(rng, intracranial.shape, 80))


def _sample_properties(rng: np.random.Generator, protocol: Protocol) -> np.ndarray:
    """Return (5, LABEL_COUNT): the columns of _TISSUE_PROPERTIES for one subject at one field strength."""
    properties = np.tile(np.array([[1000.0], [100], [0], [0], [0]]), anatomy.LABEL_COUNT)
    for labels, values in _TISSUE_PROPERTIES.items():
        sampled = values * np.exp(rng.normal(0, (0.03, 0.025, 0.01, 0.2, 0.2)))
        if labels != _FLUID:
            sampled[:2] *= (protocol.field_tesla / 3) ** np.array([0.3, -0.15])
        properties[:, labels] = sampled[:, None]
    white = properties[:3, [_CEREBRAL_WM]]
    abnormal = [anatomy.LESION, anatomy.OEDEMA, anatomy.NON_ENHANCING]
    properties[:3, abnormal] = white + protocol.pathology_contrast * (properties[:3, abnormal] - white)
    properties[2, anatomy.MARROW] *= rng.uniform(*((0.7, 1.1) if protocol.bright_marrow else (0.15, 0.4)))
    if not protocol.bright_marrow and rng.random() < 0.4:  # fat suppression
        properties[2, anatomy.FAT] *= 0.25
    return properties


def _compute_spgr(rng: np.random.Generator, t1: np.ndarray) -> np.ndarray:
    """Evaluate the steady state of a spoiled gradient echo."""
    decay, flip = np.exp(-rng.uniform(15, 30) / t1), np.radians(rng.uniform(22, 35))
    return (1 - decay) / (1 - np.cos(flip) * decay)


def _compute_mprage(rng: np.random.Generator, t1: np.ndarray, protocol: Protocol) -> np.ndarray:
    """Evaluate the steady state of an MPRAGE at the centre of its readout."""
    scale = (protocol.field_tesla / 3) ** 0.15
    inversion, repetition = scale * rng.uniform(900, 1100), scale * rng.uniform(1900, 2500)
    echo_spacing, readout, flip = 7, 1100, np.radians(rng.uniform(8, 10))
    apparent_t1 = 1 / (1 / t1 - np.log(np.cos(flip)) / echo_spacing)

    def relax(magnetisation: np.ndarray, duration: float, time_constant: np.ndarray) -> np.ndarray:
        equilibrium = time_constant / t1
        return equilibrium + (magnetisation - equilibrium) * np.exp(-duration / time_constant)

    before_inversion = np.ones_like(t1)
    for _ in range(8):
        centre = relax(relax(-before_inversion, inversion - readout / 2, t1), readout / 2, apparent_t1)
        before_inversion = relax(relax(centre, readout / 2, apparent_t1), repetition - inversion - readout / 2, t1)
    return np.abs(centre)


def simulate_brain_mask(rng: np.random.Generator, subject: Subject, stripping: str) -> np.ndarray:
    """Return the 1 mm mask of a skull stripper: along the pia, along the skull, or unevenly beyond it."""
    roughness = sample_random_field(rng, subject.labels.shape, 25)
    if stripping == "loose":
        return smooth_volume(subject.intracranial, 4) > np.clip(0.3 + 0.12 * roughness, 0.08, 0.5)
    brain = select_labels(subject.labels, anatomy.PARENCHYMA + anatomy.VENTRICLES) | (subject.pathology > 0)
    sigma, threshold = (2, 0.42) if stripping == "tight" else (4, 0.25)
    mask = brain | ((smooth_volume(brain, sigma) > threshold + 0.04 * roughness) & subject.intracranial)
    return fill_holes(mask)


def strip_image(rng: np.random.Generator, image: np.ndarray, mask: np.ndarray, stripping: str) -> np.ndarray:
    """Apply `mask`, then blur its edge by interpolation or fill the background with noise, as `stripping` says."""
    image = image * mask
    if stripping == "resampled":
        for axis in range(3):
            image = ndimage.correlate1d(image, [0.2, 0.6, 0.2], axis)
    elif stripping == "noisy":
        image += ~mask * np.abs(rng.standard_normal(image.shape, np.float32)) * rng.uniform(0.005, 0.02)
    return image
