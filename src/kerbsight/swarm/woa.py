"""The whale optimization algorithm, and its hybrid with the fruit fly algorithm."""

import numpy as np

from kerbsight.swarm.moves import encircle, spiral
from kerbsight.swarm.optimizer import Optimizer
from kerbsight.utils.arrays import Array


class WOA(Optimizer):
    """Mirjalili and Lewis (2016); WOG-YOLO's eqs. 1-5. Each whale moves from its personal best."""

    def update_positions(self, fitness: Array) -> Array:
        whales, column_shape = self.best_positions, (len(fitness), 1)
        best = whales[self.select_leaders(1)]
        a = 2 * (1 - self.progress) * self.rng.uniform(-1, 1, column_shape)
        guides = np.where(np.abs(a) < 1, best, whales[self.rng.integers(len(whales), size=len(whales))])
        encircled = encircle(guides, whales, a, self.rng.uniform(0, 2, column_shape))
        spiraled = spiral(best, whales, self.rng.uniform(-1, 1, column_shape))
        return np.where(self.rng.uniform(0, 1, column_shape) < 0.5, encircled, spiraled)


class WhaleFOA(WOA):
    """Fan et al. (2020): a whale's move, then a fruit fly's distance from the origin.

    A fly's two coordinates are a dimension and the next one, so no result is negative.
    """

    def update_positions(self, fitness: Array) -> Array:
        return _compute_distances(super().update_positions(fitness))

    def sample_uniform(self) -> Array:
        return _compute_distances(super().sample_uniform()).clip(self.low, self.high)


def _compute_distances(flies: Array) -> Array:
    return np.hypot(flies, np.roll(flies, -1, axis=1))
