"""The modified whale optimization algorithm, as published.

Xu, Yan and Ji, Scientific Reports 13, 3699 (2023), eqs. 8-14. Its position weights sum to less than
1, so it drifts toward the origin: make the best known point the origin. See docs/methods.md.
"""

import numpy as np
from numpy.typing import ArrayLike

from kerbsight.swarm.moves import encircle, spiral
from kerbsight.swarm.optimizer import Optimizer
from kerbsight.utils.arrays import Array

LEADER_COUNT = 3
WARMUP_SCALING = 0.1


class MWOA(Optimizer):
    def __init__(
        self,
        bounds: ArrayLike,
        population: int = 50,
        iterations: int = 100,
        seed: int = 0,
        start: ArrayLike | None = None,
        warmup: int = 2,
    ) -> None:
        super().__init__(bounds, population, iterations, seed, start)
        self.warmup = warmup
        self._previous_fitness = np.full(population, np.inf)

    def update_positions(self, fitness: Array) -> Array:
        a = self._compute_scaling_factor(fitness)
        self._previous_fitness = fitness
        leaders = self.select_leaders(LEADER_COUNT)
        encircled = self._encircle_leaders(leaders, a)
        turn = self.rng.uniform(-1, 1, (len(fitness), 1))
        spiraled = spiral(self.best_positions[leaders[0]], self.positions, turn)
        spiral_probability = _compute_concentration(fitness) * a / 2  # eq. 13
        return np.where(self.rng.uniform(0, 1, (len(fitness), 1)) < spiral_probability, spiraled, encircled)

    def _compute_scaling_factor(self, fitness: Array) -> float:
        """Return the scaling factor a (eq. 8), which is constant during the warm-up."""
        if self.completed_generations <= self.warmup:
            return WARMUP_SCALING
        costs = _shift_to_positive(np.stack([self._previous_fitness, fitness]))
        previous, current = costs.min(axis=1).tolist()
        ratio = previous / current if np.isfinite([previous, current]).all() else 1.0
        return 2 - min(2, ratio * (1 - float(np.cos(np.pi * self.progress))))

    def _encircle_leaders(self, leaders: Array, a: float) -> Array:
        """Return the weighted positions of eqs. 9-12. The guides are the leaders and the personal best."""
        individuals = np.arange(len(self.positions))
        guides = np.stack(np.broadcast_arrays(*leaders, individuals))
        influence = np.array([abs(1 - a)] * len(leaders) + [1 - abs(1 - a)])
        targets = influence[:, None, None] * self.best_positions[guides]
        vectors = encircle(targets, self.positions, a * self.rng.uniform(-1, 1, targets.shape), 1.0)
        costs = _shift_to_positive(self.best_fitness)
        weights = costs.min() / costs[guides]  # eq. 10, scaled so that it cannot overflow
        return ((weights / weights.sum(axis=0))[..., None] * vectors).sum(axis=0)


def _compute_concentration(fitness: Array) -> float:
    """Return the concentration (eq. 14) of the individuals with a finite fitness."""
    costs = _shift_to_positive(fitness[np.isfinite(fitness)])
    return float(costs.min() / costs.mean()) if len(costs) else 0.0


def _shift_to_positive(fitness: Array) -> Array:
    """Return `fitness`, shifted to be positive if it is not, since the paper divides by it."""
    finite = fitness[np.isfinite(fitness)]
    if (finite > 0).all():
        return fitness
    return fitness - finite.min() + (finite - finite.min()).mean() + np.finfo(np.float64).tiny
