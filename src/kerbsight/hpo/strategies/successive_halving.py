"""The default strategy: asynchronous successive halving, with swarm candidates ranked by a surrogate."""

import numpy as np

from kerbsight.hpo.history import SearchHistory, SearchPlan, Trial, TrialTask
from kerbsight.hpo.search_space import SearchSpace
from kerbsight.hpo.surrogate import Surrogate
from kerbsight.swarm.moves import encircle, spiral
from kerbsight.utils.arrays import Array

MAX_RUNG_COUNT = 3
REDUCTION_FACTOR = 3
"""The ratio between the steps of consecutive rungs."""
PROMOTION_DIVISOR = 3
"""One in this many trials of a rung is promoted."""
STARTUP_TRIAL_COUNT = 6
ELITE_COUNT = 3
CANDIDATE_COUNT = 150
UCB_KAPPA = 4.0
PRIOR_WEIGHT = 1.0
REFINEMENT_ROUNDS = 4
BOUNDARY_MARGIN = 0.3


class BayesianSuccessiveHalving:
    def __init__(self, space: SearchSpace, plan: SearchPlan) -> None:
        rung_steps = {round(plan.max_steps / REDUCTION_FACTOR**rung) for rung in range(MAX_RUNG_COUNT)}
        self._rungs = sorted({plan.max_steps} | {steps for steps in rung_steps if steps >= plan.min_steps})
        self._space, self._plan = space, plan
        self._surrogate = Surrogate(space, plan.max_steps)

    def propose_task(self, history: SearchHistory, remaining_steps: float) -> TrialTask | None:
        min_steps, max_steps = self._rungs[0], self._rungs[-1]
        if not history.started_tasks:
            return TrialTask(0, self._space.defaults, min_steps)
        scored_trials = [trial for trial in history.list_trials() if trial.score is not None]
        paused_trials = [
            trial
            for trial in scored_trials
            if trial.steps < max_steps and trial.number not in history.running_tasks
        ]
        if self._plan.complete_default_trial and paused_trials and paused_trials[0].number == 0:
            return self._promote_trial(paused_trials[0])
        rng = np.random.default_rng([self._plan.seed, len(history.started_tasks)])
        leaders = None
        if scored_trials:
            self._surrogate.fit(history.results, list(history.running_tasks.values()))
            points = self._space.encode([trial.settings for trial in scored_trials])
            order = np.argsort(-self._surrogate.predict_final_score(points), kind="stable")
            paused_numbers = {trial.number for trial in paused_trials}
            paused_trials = [
                scored_trials[row] for row in order if scored_trials[row].number in paused_numbers
            ]
            if len(history.latest_results) >= STARTUP_TRIAL_COUNT:
                leaders = points[order[:ELITE_COUNT]]

        task = self._select_promotion(history, paused_trials)
        # Reserve the steps to complete the finalists or, if none is paused, one running trial.
        finalists = paused_trials[: self._plan.finalist_count]
        reserved_steps = sum(max_steps - trial.steps for trial in finalists) or max_steps - min_steps
        if remaining_steps >= reserved_steps + (history.count_new_steps(task) if task else min_steps):
            task = task or self._propose_new_trial(history, leaders, rng)
            if task:
                return task
        for trial in paused_trials:
            if max_steps - trial.steps <= remaining_steps:
                return TrialTask(trial.number, trial.settings, max_steps)
        return None

    def _select_promotion(self, history: SearchHistory, paused_trials: list[Trial]) -> TrialTask | None:
        """Return the task that promotes the best paused trial of the highest rung with a promotion due."""
        for steps in reversed(self._rungs[:-1]):
            reached_count = sum(trial.steps >= steps for trial in history.latest_results.values())
            promoted_count = sum(task.steps > steps for task in history.started_tasks.values())
            candidates = [trial for trial in paused_trials if trial.steps == steps]
            if candidates and promoted_count < reached_count // PROMOTION_DIVISOR:
                return self._promote_trial(candidates[0])
        return None

    def _promote_trial(self, trial: Trial) -> TrialTask:
        next_rung = next(steps for steps in self._rungs if steps > trial.steps)
        return TrialTask(trial.number, trial.settings, next_rung)

    def _propose_new_trial(
        self, history: SearchHistory, leaders: Array | None, rng: np.random.Generator
    ) -> TrialTask | None:
        points = self._sample_uniform(rng)
        if leaders is not None:
            points = np.vstack([points, _perturb_candidates(leaders, points, rng)])
            acquisition = self._compute_acquisition(points, history)
            for _ in range(REFINEMENT_ROUNDS):
                elites = points[np.argsort(-acquisition)[:ELITE_COUNT]]
                new_points = _perturb_candidates(elites, self._sample_uniform(rng), rng)
                points = np.vstack([points, new_points])
                acquisition = np.append(acquisition, self._compute_acquisition(new_points, history))
            points = points[np.argsort(-acquisition)]
        tried_settings = [task.settings for task in history.started_tasks.values()]
        untried_settings = (
            settings for settings in map(self._space.decode, points) if settings not in tried_settings
        )
        return next(
            (TrialTask(len(tried_settings), settings, self._rungs[0]) for settings in untried_settings), None
        )

    def _sample_uniform(self, rng: np.random.Generator) -> Array:
        """Return random points. Clipping puts many coordinates on a bound, where optima often are."""
        shape = (CANDIDATE_COUNT, len(self._space.dimensions))
        return rng.uniform(-BOUNDARY_MARGIN, 1 + BOUNDARY_MARGIN, shape).clip(0, 1)

    def _compute_acquisition(self, points: Array, history: SearchHistory) -> Array:
        """Return the upper confidence bound, less a decaying penalty on the distance from the defaults."""
        std = self._surrogate.predict_std(points, self._rungs[0])
        upper_bound = self._surrogate.predict_final_score(points) + UCB_KAPPA * std
        distance = np.square(points - self._space.encode([self._space.defaults])).mean(axis=1)
        return upper_bound - PRIOR_WEIGHT * distance * STARTUP_TRIAL_COUNT / len(history.latest_results)


def _perturb_candidates(leaders: Array, population: Array, rng: np.random.Generator) -> Array:
    """Return a random leader per individual, with some coordinates from an encircle or spiral move."""
    guides = leaders[rng.integers(len(leaders), size=len(population))]
    step_sizes = rng.random((len(population), 1)) ** 2
    encircled = encircle(guides, population, step_sizes * rng.uniform(-2, 2, population.shape), 1.0)
    spiraled = spiral(
        guides, guides + step_sizes * (population - guides), rng.uniform(-1, 1, population.shape)
    )
    moved = np.where(rng.random((len(population), 1)) < 0.5, encircled, spiraled)
    return np.where(
        rng.random(population.shape) < rng.uniform(0.2, 1, (len(population), 1)), moved, guides
    ).clip(0, 1)
