"""A swarm optimizer as a search strategy. Every individual is a trial that trains for `max_steps`."""

import math

import numpy as np

from kerbsight.config.schema import SearchSettings
from kerbsight.hpo.history import SearchHistory, SearchPlan, TrialTask
from kerbsight.hpo.search_space import SearchSpace
from kerbsight.swarm import METHODS, MWOA


class SwarmStrategy:
    def __init__(self, space: SearchSpace, plan: SearchPlan, settings: SearchSettings) -> None:
        self._space, self._plan, self._population = space, plan, settings.population
        bounds, origin = [(-1, 1)] * len(space.dimensions), np.zeros(len(space.dimensions))
        iterations = math.ceil(plan.full_training_count / settings.population) - 1
        self._swarm = METHODS[settings.method](bounds, settings.population, iterations, plan.seed, origin)
        if isinstance(self._swarm, MWOA):
            self._swarm.warmup = settings.warmup

    def propose_task(self, history: SearchHistory, remaining_steps: float) -> TrialTask | None:
        number = len(history.started_tasks)
        generation, individual = divmod(number, self._population)
        while self._swarm.completed_generations < generation:
            first_number = self._swarm.completed_generations * self._population
            members = range(first_number, first_number + self._population)
            if any(member in history.running_tasks for member in members):
                return None
            scores = [history.latest_results[member].score for member in members]
            self._swarm.tell([self._compute_fitness(score) for score in scores])
        if self._swarm.done or remaining_steps < self._plan.max_steps:
            return None
        settings = self._space.decode_centered(self._swarm.ask()[individual])
        return TrialTask(number, settings, self._plan.max_steps)

    def _compute_fitness(self, score: float | None) -> float:
        if self._plan.scores_are_percentages:
            return 100 / score if score else math.inf  # WOG-YOLO's eq. 26
        return math.inf if score is None else -score
