"""A genetic algorithm on real-valued genes, with BRPN's crossover and mutation rates."""

import numpy as np

from kerbsight.swarm.optimizer import Optimizer
from kerbsight.utils.arrays import Array

CROSSOVER_RATE = 0.8
MUTATION_RATE = 0.05


class GA(Optimizer):
    """Uses binary tournaments, blend crossover, uniform mutation and elitist (mu + lambda) survival."""

    _survivors: tuple[Array, Array] | None = None

    def update_positions(self, fitness: Array) -> Array:
        population, shape = len(fitness), self.positions.shape
        genes = self.positions
        if self._survivors:
            genes, fitness = np.vstack([self._survivors[0], genes]), np.hstack([self._survivors[1], fitness])
        ranked_indices = np.argsort(fitness, kind="stable")[:population]
        self._survivors = genes[ranked_indices], fitness[ranked_indices]
        # The survivors are sorted by fitness, so the lower of two indices wins its tournament.
        parent_ranks = self.rng.integers(population, size=(2, 2, population)).min(axis=0)
        first_parents, second_parents = genes[ranked_indices[parent_ranks]]
        is_crossed = self.rng.uniform(0, 1, (population, 1)) < CROSSOVER_RATE
        blend_weights = np.where(is_crossed, self.rng.uniform(-0.5, 1.5, shape), 0)
        children = first_parents + blend_weights * (second_parents - first_parents)
        return np.where(self.rng.uniform(0, 1, shape) < MUTATION_RATE, self.sample_uniform(), children)
