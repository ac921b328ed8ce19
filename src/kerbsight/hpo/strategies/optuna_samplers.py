"""An Optuna sampler as a search strategy. Every trial trains for `max_steps`."""

import logging

import optuna
from optuna.trial import TrialState

from kerbsight.hpo.history import SearchHistory, SearchPlan, Trial, TrialTask
from kerbsight.hpo.journal import (
    build_distributions,
    convert_from_params,
    convert_to_params,
    override_optuna_log_level,
)
from kerbsight.hpo.search_space import SearchSpace

SAMPLERS = {
    "tpe": optuna.samplers.TPESampler,
    "gp": optuna.samplers.GPSampler,
    "cmaes": optuna.samplers.CmaEsSampler,
}
STARTUP_TRIAL_COUNT = 5


class OptunaSamplerStrategy:
    @override_optuna_log_level(logging.ERROR)
    def __init__(self, space: SearchSpace, plan: SearchPlan, method: str) -> None:
        self._space, self._max_steps = space, plan.max_steps
        self._distributions = build_distributions(space)
        sampler = SAMPLERS[method](seed=plan.seed, n_startup_trials=STARTUP_TRIAL_COUNT)
        self._study = optuna.create_study(direction="maximize", sampler=sampler)
        self._study.enqueue_trial(convert_to_params(space.defaults))
        self._pending_trials: dict[int, optuna.Trial] = {}
        self._reported_count = 0

    @override_optuna_log_level(logging.ERROR)
    def propose_task(self, history: SearchHistory, remaining_steps: float) -> TrialTask | None:
        for result in history.results[self._reported_count :]:
            self._report_result(result)
        self._reported_count = len(history.results)
        if remaining_steps < self._max_steps:
            return None
        number = len(history.started_tasks)
        self._pending_trials[number] = self._study.ask(self._distributions)
        settings = convert_from_params(self._space, self._pending_trials[number].params)
        return TrialTask(number, settings, self._max_steps)

    def _report_result(self, result: Trial) -> None:
        # On resume, repeating `ask` for each stored trial restores the sampler's internal state.
        trial = self._pending_trials.pop(result.number, None) or self._study.ask(self._distributions)
        params = convert_to_params(result.settings)
        if trial.params == params and result.score is not None:
            self._study.tell(trial, result.score)
            return
        self._study.tell(trial, state=TrialState.FAIL)
        if result.score is not None:
            self._study.add_trial(
                optuna.create_trial(params=params, distributions=self._distributions, value=result.score)
            )
