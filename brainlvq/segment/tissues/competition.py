"""Each voxel's competition among the prototypes of its candidate classes, under the atlas's prior."""

from dataclasses import dataclass

import numpy as np

from brainlvq.segment.tissues.codebook import ClassCodebook, Codebook
from brainlvq.segment.tissues.partial_volume import add_third_tissue, attenuate_csf, unmix_tissues

_FOLD_WIDTH_MM = 28.0  # of a gyrus and its sulcus; a voxel holds a third tissue in proportion to its length over this
_MENINGES_FRACTION = 0.2  # of the space around the brain holds membranes and vessels, which give no signal
_MEMBERSHIP_RADIUS = 2.5  # standard deviations in each channel, within which prototypes have about equal membership
_NON_BRAIN_SCATTER = 3.0  # relative to that of a tissue


@dataclass(frozen=True)
class Competition:
    """Features are (channels, n) in the codebook's units, and costs are minus log priors."""

    codebook: Codebook
    bone: np.ndarray  # (channels,)
    voxel_mm: float  # the longest side

    def compute_fractions(self, features: np.ndarray, classes: np.ndarray, costs: np.ndarray) -> np.ndarray:
        """Return the (3, n) fractions of a CSF, a GM and a WM class, given (4, n) `costs` of those and of non-brain.

        Non-brain counts as CSF.
        """
        means = self.compute_class_means(features, classes)
        fractions, cost = unmix_tissues(features, means, costs[:3])
        if len(features) > 1 and self.voxel_mm > 2:
            fractions = add_third_tissue(fractions, features, means, self.voxel_mm / _FOLD_WIDTH_MM)
        non_brain, min_cost = self.codebook.non_brain, costs[3] + np.float32(len(features) * np.log(_NON_BRAIN_SCATTER))
        columns = np.flatnonzero(cost > min_cost)
        distances = non_brain.compute_squared_distances(features[:, columns])
        likelihood = non_brain.weights @ np.exp(distances / np.float32(-2 * _NON_BRAIN_SCATTER**2))
        columns = columns[likelihood > np.exp((min_cost - cost)[columns])]
        # Periventricular white matter holds no dura or large vessel, so an outlier there is abnormal tissue.
        is_white = (np.exp(-costs[:2, columns]).sum(axis=0) < 0.5) & (classes[0] != 0)
        fractions[:, columns] = ~is_white, np.zeros_like(is_white), is_white
        return fractions

    def compute_class_means(self, features: np.ndarray, classes: np.ndarray) -> np.ndarray:
        """Return (3, channels, n): each class's prototypes, averaged by the voxel's memberships in them."""
        codebooks = [self.codebook.classes[index] for index in classes]
        if len(features) > 1:
            csf = attenuate_csf(
                features, np.array([codebook.mean for codebook in self.codebook.classes[:2]]), self.bone
            )
        else:
            csf = average_prototypes(codebooks[0], features)
            if classes[0] == 0:  # one channel cannot measure the attenuation, so it is taken to be typical
                csf += np.float32(_MENINGES_FRACTION) * (self.bone[:, None] - csf)
        return np.stack([csf, *(average_prototypes(codebook, features) for codebook in codebooks[1:])])


def average_prototypes(codebook: ClassCodebook, features: np.ndarray) -> np.ndarray:
    """Return (channels, n) averages, weighted by the papers' memberships at m = 2: inverse squared distances."""
    memberships = codebook.compute_squared_distances(features)
    memberships += np.float32(len(features) * _MEMBERSHIP_RADIUS**2)
    np.reciprocal(memberships, out=memberships)
    return (codebook.prototypes.T * codebook.weights) @ memberships / (codebook.weights @ memberships)
