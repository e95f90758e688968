"""Cortical parcels whose borders follow the folds."""

import numpy as np

from brainlvq.segment.cortex.surface import WhiteSurface
from brainlvq.segment.spatial.parcel_atlas import HEMISPHERE_PARCEL_COUNT

_DIFFUSION_STEPS = 6  # a standard deviation of about 3 mm


def regularize_parcels(surface: WhiteSurface, nodes: np.ndarray, atlas_parcels: np.ndarray) -> np.ndarray:
    """Return an index in PARCELS for each cortical voxel, given its nearest node and the atlas's index for it.

    Voxels vote at their nodes, the votes diffuse along the white surface, and each voxel takes its node's majority.
    So a column of cortex has one parcel, and the banks of a sulcus communicate only through its fundus. A gyral crown
    has more voxels to a node than a fundus has, which moves borders into the fundi.
    """
    hemispheres, parcels = np.divmod(atlas_parcels, HEMISPHERE_PARCEL_COUNT)
    # The last column is the right hemisphere's lead in votes, and the last row collects the voxels without a node.
    shape = (surface.node_count + 1, HEMISPHERE_PARCEL_COUNT + 1)
    votes = np.bincount(nodes * shape[1] + parcels, minlength=shape[0] * shape[1]).astype(np.float32).reshape(shape)
    votes[:, -1] = np.bincount(nodes, 2.0 * hemispheres - 1, shape[0])
    votes[:-1] = surface.diffuse_values(votes[:-1], _DIFFUSION_STEPS)
    majority = votes[:, :-1].argmax(axis=1) + HEMISPHERE_PARCEL_COUNT * (votes[:, -1] > 0)
    return np.where(nodes < surface.node_count, majority[nodes], atlas_parcels)
