"""The grey wolf optimizer: Mirjalili, Mirjalili and Lewis (2014); WOG-YOLO's eqs. 3-7."""

from kerbsight.swarm.moves import encircle
from kerbsight.swarm.optimizer import Optimizer
from kerbsight.utils.arrays import Array


class GWO(Optimizer):
    """Each wolf encircles the three leaders, starting from its personal best."""

    def update_positions(self, fitness: Array) -> Array:
        wolves = self.best_positions
        leaders = wolves[self.select_leaders(3), None]
        shape = (len(leaders), *wolves.shape)
        a = 2 * (1 - self.progress) * self.rng.uniform(-1, 1, shape)
        return encircle(leaders, wolves, a, self.rng.uniform(0, 2, shape)).mean(axis=0)
