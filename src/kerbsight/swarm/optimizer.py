"""The base class of the swarm optimizers. The caller runs the loop: `ask`, evaluate, `tell`."""

from abc import ABC, abstractmethod

import numpy as np
from numpy.typing import ArrayLike

from kerbsight.utils.arrays import Array


class Optimizer(ABC):
    def __init__(
        self,
        bounds: ArrayLike,
        population: int = 50,
        iterations: int = 100,
        seed: int = 0,
        start: ArrayLike | None = None,
    ) -> None:
        """`bounds` has a (low, high) row per dimension. `start` replaces one random initial position."""
        pairs = np.asarray(bounds, dtype=np.float64)
        if pairs.ndim != 2 or pairs.shape[1] != 2:
            raise ValueError(f"`bounds` must have shape (dimensions, 2), got {pairs.shape}")
        self.low, self.high = pairs.T
        if not (self.low <= self.high).all() or not np.isfinite(self.high - self.low).all():
            raise ValueError(f"`bounds` must be finite, with low <= high, got {pairs.tolist()}")
        if population < 1:
            raise ValueError(f"`population` must be >= 1, got {population!r}")
        if iterations < 0:
            raise ValueError(f"`iterations` must be >= 0, got {iterations!r}")
        self.iterations = iterations
        self.completed_generations = 0
        self.rng = np.random.default_rng(seed)
        self.best_fitness = np.full(population, np.inf)
        self.positions = self.sample_uniform()
        if start is not None:
            self.positions[0] = np.clip(start, self.low, self.high)
        self.best_positions = self.positions.copy()

    @property
    def done(self) -> bool:
        """Whether `tell` has been called for the first generation and all `iterations` after it."""
        return self.completed_generations > self.iterations

    def ask(self) -> Array:
        """Return the (population, dimensions) positions to evaluate, which only `tell` changes."""
        return self.positions.copy()

    def tell(self, fitness: ArrayLike) -> None:
        """Record one value per position, and advance. Lower is better; a non-finite value is a failure."""
        values = np.asarray(fitness, dtype=np.float64)
        if values.shape != self.best_fitness.shape:
            raise ValueError(f"`fitness` must have shape {self.best_fitness.shape}, got {values.shape}")
        values = np.where(np.isfinite(values), values, np.inf)
        is_improved = values < self.best_fitness
        self.best_positions[is_improved] = self.positions[is_improved]
        self.best_fitness[is_improved] = values[is_improved]
        self.completed_generations += 1
        if not self.done:
            has_leader = self.best_fitness.min() < np.inf
            positions = self.update_positions(values) if has_leader else self.sample_uniform()
            self.positions = positions.clip(self.low, self.high)

    @property
    def progress(self) -> float:
        """The completed fraction of the iterations: t / T in the papers."""
        return self.completed_generations / self.iterations

    def select_leaders(self, count: int) -> Array:
        """Return the indices of up to `count` individuals with the best finite personal bests, in order."""
        ranked_indices = self.best_fitness.argsort(kind="stable")[:count]
        return ranked_indices[self.best_fitness[ranked_indices] < np.inf]

    def sample_uniform(self) -> Array:
        """Return uniformly random positions, with shape (population, dimensions)."""
        shape = (len(self.best_fitness), len(self.low))
        return self.low + (self.high - self.low) * self.rng.uniform(0, 1, shape)

    @abstractmethod
    def update_positions(self, fitness: Array) -> Array:
        """Return the next generation's positions from the current `fitness`. At least one leader exists."""


class RandomSearch(Optimizer):
    def update_positions(self, fitness: Array) -> Array:
        return self.sample_uniform()
