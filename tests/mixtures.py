"""Seeded Gaussian mixtures with a known number of clusters, for the tests and the experiments."""

import numpy as np


def make_mixture(seed, noise=0.05, gaps=(3.5, 4, 5, 6)):
    """Return samples and their labels (−1 for noise): 2 to 8 clusters in 2 to 6 features.

    The closest two centres are at least one of `gaps` apart, in units of a cluster's standard deviation of about 1.
    Clusters differ up to 2.5-fold in size and 1.6-fold in width, and the noise is uniform over their bounding box.
    """
    rng = np.random.default_rng(seed)
    cluster_count, feature_count = 2 + seed % 7, rng.choice([2, 2, 3, 3, 4, 6])
    gap, size = rng.choice(gaps), rng.choice([500, 1000, 2000])
    side, centers = gap * cluster_count ** (1 / feature_count) * rng.uniform(1.1, 2), []
    while len(centers) < cluster_count:
        center = rng.random(feature_count) * side
        if all(np.linalg.norm(center - other) >= gap for other in centers):
            centers.append(center)
        else:
            side *= 1.002
    proportions, widths = rng.uniform(1, 2.5, cluster_count), rng.uniform(0.75, 1.2, cluster_count)
    labels = rng.choice(cluster_count, round(size * (1 - noise)), p=proportions / proportions.sum())
    X = np.array(centers)[labels] + rng.normal(size=(len(labels), feature_count)) * widths[labels, None]
    noise_samples = rng.uniform(X.min(axis=0), X.max(axis=0), (size - len(X), feature_count))
    return np.vstack([X, noise_samples]).astype(np.float32), np.append(labels, [-1] * len(noise_samples)).astype(int)
