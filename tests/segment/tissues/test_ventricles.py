from types import SimpleNamespace

import numpy as np
import pytest

from brainlvq.segment.spatial.grids import Grid
from brainlvq.segment.tissues.prior import Prior
from brainlvq.segment.tissues.ventricles import extend_ventricles

VENTRICLE, OUTER_CSF, WHITE = 43, 24, 41


@pytest.mark.parametrize(("wall_mm", "expected"), [(0, VENTRICLE), (1, OUTER_CSF)])
def test_unexpected_fluid_joins_ventricle_unless_a_wall_separates_them(wall_mm, expected):
    structures, csf_prior = np.full((60, 24, 27), WHITE, np.uint16), np.full((60, 24, 27), 0.05)
    structures[3:19, 3:21, 3:21], structures[19 + wall_mm : 36, 3:21, 3:21] = VENTRICLE, OUTER_CSF
    structures[45:], csf_prior[45:], csf_prior[3:19] = OUTER_CSF, 0.9, 0.9
    costs = Prior.from_tissues(np.tile(csf_prior.ravel(), (4, 1)))
    prior = Prior(costs.costs, costs.triple_index, costs.structure_triples, np.zeros(structures.size, bool))
    mask = np.ones(structures.shape, bool)
    brain = SimpleNamespace(grid=Grid(mask.shape, np.eye(4)), mask=mask, voxels=np.flatnonzero(mask))
    extended = extend_ventricles(structures.ravel(), brain, prior).reshape(mask.shape)
    assert (extended[22:36, 3:21, 3:21] == expected).all()
    np.testing.assert_array_equal(extended[36:], structures[36:])
