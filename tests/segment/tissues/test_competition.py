"""A voxel's competition, against slow transcriptions of its formulas."""

import numpy as np
import pytest

from brainlvq import Settings
from brainlvq.names import ENGINES
from brainlvq.segment.tissues.codebook import ClassCodebook, Codebook, train_class_codebook
from brainlvq.segment.tissues.competition import Competition, average_prototypes
from brainlvq.segment.tissues.partial_volume import unmix_tissues


def test_class_mean_is_prototypes_weighted_by_membership():
    rng = np.random.default_rng(0)
    prototypes, features = rng.normal(0, 5, (9, 3)).astype(np.float32), rng.normal(0, 5, (3, 40)).astype(np.float32)
    weights = rng.dirichlet(np.ones(9)).astype(np.float32)
    means = average_prototypes(ClassCodebook(prototypes, weights), features)
    for voxel, mean in zip(features.T, means.T, strict=True):
        memberships = [1 / (np.sum((voxel - prototype) ** 2) + 3 * 2.5**2) for prototype in prototypes]
        np.testing.assert_allclose(mean, np.average(prototypes, axis=0, weights=weights * memberships), atol=1e-4)


@pytest.mark.parametrize("engine", ENGINES)
def test_class_codebook_finds_each_mode_with_its_weight(engine):
    rng, modes = np.random.default_rng(0), np.array([[0.0, 0], [20, 0], [0, 20]])
    features = (modes.repeat([1000, 600, 400], axis=0) + rng.normal(size=(2000, 2))).T.astype(np.float32)
    codebook = train_class_codebook(features, np.ones(2000), 3, Settings(engine=engine))
    order = np.argsort(-codebook.weights)
    np.testing.assert_allclose(codebook.weights[order], [0.5, 0.3, 0.2], atol=0.01)
    np.testing.assert_allclose(codebook.prototypes[order], modes, atol=2)


@pytest.mark.parametrize("channels", [1, 2, 4])
def test_no_mixture_of_two_tissues_costs_less_than_the_one_found(channels):
    rng = np.random.default_rng(channels)
    means, values, costs = (
        rng.normal(0, 4, (3, channels)),
        rng.normal(0, 4, (channels, 60)),
        rng.uniform(0, 3, (3, 60)),
    )
    steps = np.linspace(0, 1, 501)
    mixtures = np.vstack([np.roll([steps, 1 - steps, 0 * steps], shift, axis=0).T for shift in range(3)])
    all_costs = np.square((mixtures @ means)[..., None] - values).sum(axis=1) / 2 + mixtures @ costs
    fractions, cost = unmix_tissues(values, means[..., None], costs)
    np.testing.assert_allclose(cost, all_costs.min(axis=0), atol=1e-3)
    np.testing.assert_allclose(fractions.sum(axis=0), 1, atol=1e-6)


def test_a_known_mixture_is_recovered():
    means = np.array([[0.0, 30], [10, 12], [16, 8]])
    truth = np.array([[0.3, 0.7, 0], [0, 0.4, 0.6], [0.5, 0, 0.5], [0, 1, 0]])
    np.testing.assert_allclose(
        unmix_tissues((truth @ means).T, means[..., None], np.zeros((3, 4)))[0].T, truth, atol=1e-6
    )


def test_non_brain_is_csf_except_in_periventricular_white_matter():
    csf, grey, white, fat = (ClassCodebook(np.float32([[value]]), np.float32([1])) for value in (0, 10, 14, 40))
    competition = Competition(Codebook(None, (csf, grey, white, csf), fat), np.zeros(1), 1.0)
    features = np.float32([[40, 40]])
    costs = -np.log(np.float32([[0.9, 0.05, 0.05, 0.05], [0.05, 0.05, 0.9, 0.001]]).T)
    sulcal, ventricular = (competition.compute_fractions(features, np.array([index, 1, 2]), costs) for index in (0, 3))
    assert sulcal.T.tolist() == [[1, 0, 0], [1, 0, 0]]
    assert ventricular.T.tolist() == [[1, 0, 0], [0, 0, 1]]
