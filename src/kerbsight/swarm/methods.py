"""The optimizers by name, and the loop that runs one."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from kerbsight.swarm.ga import GA
from kerbsight.swarm.gwo import GWO
from kerbsight.swarm.mwoa import MWOA
from kerbsight.swarm.optimizer import Optimizer, RandomSearch
from kerbsight.swarm.pso import PSO
from kerbsight.swarm.woa import WOA, WhaleFOA
from kerbsight.utils.arrays import Array
from kerbsight.utils.errors import create_unknown_name_error

METHODS: dict[str, type[Optimizer]] = {
    "mwoa": MWOA,
    "woa": WOA,
    "gwo": GWO,
    "pso": PSO,
    "whalefoa": WhaleFOA,
    "ga": GA,
    "random": RandomSearch,
}


def get_optimizer_class(name: str) -> type[Optimizer]:
    if name.lower() not in METHODS:
        raise create_unknown_name_error("method", name, METHODS)
    return METHODS[name.lower()]


@dataclass(frozen=True, eq=False)
class Result:
    """The best point `x`, its value `fun`, and the counts of evaluations and iterations, as in SciPy."""

    x: Array
    fun: float
    history: Array
    """The best value so far, after the first generation and after each iteration."""
    nfev: int
    nit: int

    @property
    def success(self) -> bool:
        """Whether any evaluation gave a finite value."""
        return bool(np.isfinite(self.fun))


def minimize(
    fun: Callable[[Array], ArrayLike],
    bounds: ArrayLike,
    method: str = "mwoa",
    population: int = 50,
    iterations: int = 100,
    seed: int = 0,
    *,
    vectorized: bool = False,
    x0: ArrayLike | None = None,
) -> Result:
    """Minimize `fun` with `population * (iterations + 1)` evaluations.

    Args:
        fun: Returns the value of one point. A non-finite value marks a failed evaluation.
        bounds: One (low, high) pair per dimension.
        method: A key of `METHODS`.
        population: The number of individuals in a generation.
        iterations: The number of generations after the first.
        seed: The seed of the optimizer's random number generator.
        vectorized: Whether `fun` takes a (population, dimensions) array and returns one value per row.
        x0: An initial guess, which replaces one individual of the first generation.

    Returns:
        The best point and its value, with the convergence history.
    """
    swarm = get_optimizer_class(method)(bounds, population, iterations, seed, x0)
    history = []
    while not swarm.done:
        points = swarm.ask()
        swarm.tell(fun(points) if vectorized else np.ravel([fun(point) for point in points]))
        history.append(swarm.best_fitness.min())
    x = swarm.best_positions[swarm.best_fitness.argmin()]
    return Result(x, float(history[-1]), np.array(history), population * len(history), iterations)
