"""Particle swarm optimization: Kennedy and Eberhart (1995), with WOG-YOLO's coefficients."""

import numpy as np

from kerbsight.swarm.optimizer import Optimizer
from kerbsight.utils.arrays import Array

ACCELERATION_COEFFICIENT = 2.05
INITIAL_INERTIA = 0.8
FINAL_INERTIA = 0.4
MAX_VELOCITY_FRACTION = 0.2
"""The velocity limit, as a fraction of each dimension's range."""


class PSO(Optimizer):
    _velocities: Array | float = 0.0

    def update_positions(self, fitness: Array) -> Array:
        inertia = INITIAL_INERTIA + (FINAL_INERTIA - INITIAL_INERTIA) * self.progress
        cognitive, social = ACCELERATION_COEFFICIENT * self.rng.uniform(0, 1, (2, *self.positions.shape))
        velocities = (
            inertia * self._velocities
            + cognitive * (self.best_positions - self.positions)
            + social * (self.best_positions[self.select_leaders(1)] - self.positions)
        )
        max_velocity = MAX_VELOCITY_FRACTION * (self.high - self.low)
        self._velocities = np.clip(velocities, -max_velocity, max_velocity)
        return self.positions + self._velocities
