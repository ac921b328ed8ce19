"""The swarm optimizers as an Optuna sampler. Only this module of the package requires Optuna."""

import threading
from typing import Any

import numpy as np
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.samplers import BaseSampler, RandomSampler
from optuna.search_space import intersection_search_space
from optuna.study import Study, StudyDirection
from optuna.trial import FrozenTrial, TrialState

from kerbsight.swarm.methods import get_optimizer_class
from kerbsight.swarm.optimizer import Optimizer
from kerbsight.swarm.unit_interval import UnitIntervalMapping

Distributions = dict[str, BaseDistribution]


class SwarmSampler(BaseSampler):
    """Trials are the swarm's individuals, in order. Trial 0 defines the space, so it is sampled randomly.

    A trial that failed, was pruned or is still running when its generation is needed counts as a failure.
    After `iterations`, the swarm restarts with the next seed.
    """

    _lock = threading.Lock()  # on the class, so that a sampler can be pickled

    def __init__(
        self, method: str = "mwoa", population: int = 5, iterations: int = 10, seed: int = 0
    ) -> None:
        self._optimizer_class = get_optimizer_class(method)
        self._population, self._iterations, self._seed = population, iterations, seed
        self._random_sampler = RandomSampler(seed)
        self._swarm: tuple[tuple[str, int, Distributions], Optimizer] | None = None

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> Distributions:
        if len(study.directions) > 1:
            raise ValueError(f"`study` must have exactly one objective, got {len(study.directions)}")
        space = intersection_search_space(study.get_trials(deepcopy=False))
        return {name: distribution for name, distribution in space.items() if not distribution.single()}

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: Distributions
    ) -> dict[str, Any]:
        if not search_space:
            return {}
        restart_count, number = divmod(trial.number, self._population * (self._iterations + 1))
        generation, individual = divmod(number, self._population)
        with self._lock:
            key = (study.study_name, restart_count, search_space)
            if not self._swarm or self._swarm[0] != key or self._swarm[1].completed_generations > generation:
                bounds = [(-1, 1)] * len(search_space)
                seed = self._seed + restart_count
                self._swarm = key, self._optimizer_class(bounds, self._population, self._iterations, seed)
            swarm = self._swarm[1]
            while swarm.completed_generations < generation:
                first_number = trial.number - number + swarm.completed_generations * self._population
                _tell_generation(swarm, study, study.get_trials(deepcopy=False)[first_number:], search_space)
            position = swarm.ask()[individual].tolist()
        return {
            name: _decode_coordinate(search_space[name], x)
            for name, x in zip(search_space, position, strict=True)
        }

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        return self._random_sampler.sample_independent(study, trial, param_name, param_distribution)


def _tell_generation(swarm: Optimizer, study: Study, trials: list[FrozenTrial], space: Distributions) -> None:
    sign = -1 if study.direction == StudyDirection.MAXIMIZE else 1
    fitness = np.full(len(swarm.positions), np.inf)
    for row, trial in enumerate(trials[: len(fitness)]):
        if trial.state == TrialState.COMPLETE and trial.value is not None:
            fitness[row] = sign * trial.value
            # An enqueued or randomly sampled trial is not at the position that the swarm proposed.
            for column, (name, distribution) in enumerate(space.items()):
                if _decode_coordinate(distribution, swarm.positions[row, column]) != trial.params[name]:
                    swarm.positions[row, column] = _encode_value(distribution, trial.params[name])
    swarm.tell(fitness)


def _create_mapping(distribution: BaseDistribution) -> UnitIntervalMapping:
    if isinstance(distribution, CategoricalDistribution):
        return UnitIntervalMapping(0, len(distribution.choices) - 1, step=1, log=False)
    assert isinstance(distribution, FloatDistribution | IntDistribution)
    return UnitIntervalMapping(distribution.low, distribution.high, distribution.step or 0, distribution.log)


def _decode_coordinate(distribution: BaseDistribution, x: float) -> Any:
    """Return the parameter value at `x` in [-1, 1]."""
    mapping = _create_mapping(distribution)
    number = float(mapping.decode((x + 1) / 2))
    if mapping.step:
        number = mapping.low + mapping.step * round((number - mapping.low) / mapping.step)
    return distribution.to_external_repr(min(number, mapping.high))


def _encode_value(distribution: BaseDistribution, value: Any) -> float:
    """Return the coordinate of `value`, clipped to [-1, 1]."""
    coordinate = _create_mapping(distribution).encode(distribution.to_internal_repr(value))
    return float(np.clip(2 * coordinate - 1, -1, 1))
