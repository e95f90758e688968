"""Cluster (samples, features) arrays with the papers' engines, and score partitions with validity indexes."""

from brainlvq.algorithms.competition import competition_functions, memberships, orness, rank_weights, reformulation
from brainlvq.algorithms.distances import nearest_prototype
from brainlvq.algorithms.estimator import Estimator
from brainlvq.algorithms.map_training import map_errors
from brainlvq.algorithms.maps import FMIG, GSOM, MIGSOM, GrowingMap
from brainlvq.algorithms.ordered import FKCN, FuzzyCMeans, OrderedWeightedClustering, OrderedWeightedLVQ
from brainlvq.algorithms.splitting import split_prototypes
from brainlvq.algorithms.sweep import Sweep, sweep_clusters, validity_indexes
from brainlvq.algorithms.validity import Partition, dunn, fvinos, pcaes, pcaesn, svi, vos, xbi

__all__ = [
    "FKCN",
    "FMIG",
    "GSOM",
    "MIGSOM",
    "Estimator",
    "FuzzyCMeans",
    "GrowingMap",
    "OrderedWeightedClustering",
    "OrderedWeightedLVQ",
    "Partition",
    "Sweep",
    "competition_functions",
    "dunn",
    "fvinos",
    "map_errors",
    "memberships",
    "nearest_prototype",
    "orness",
    "pcaes",
    "pcaesn",
    "rank_weights",
    "reformulation",
    "split_prototypes",
    "svi",
    "sweep_clusters",
    "validity_indexes",
    "vos",
    "xbi",
]
