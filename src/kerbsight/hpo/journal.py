"""A search history stored in an Optuna journal. Each change is one line, so it is applied atomically."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock, JournalStorage
from optuna.trial import TrialState

from kerbsight.config.loader import FlatSettings
from kerbsight.hpo.history import SearchHistory, TrialTask
from kerbsight.hpo.search_space import CategoricalDimension, NumericDimension, SearchSpace
from kerbsight.storage.migrations import migrate_budget, migrate_trial
from kerbsight.storage.model_metadata import check_format_version

STUDY_NAME = "kerbsight"
STUDY_FORMAT = 2


@contextmanager
def override_optuna_log_level(level: int) -> Iterator[None]:
    """Set the level of Optuna's logger, and restore the host process's level on exit."""
    optuna_logger = logging.getLogger("optuna")
    previous_level = optuna_logger.level
    optuna_logger.setLevel(level)
    try:
        yield
    finally:
        optuna_logger.setLevel(previous_level)


class JournalHistory(SearchHistory):
    """A persistent history. The caller must hold the lock of the journal's directory.

    A trial's user attribute `steps` is that of its last task, and `results` has one row of (index among all
    results, steps, score) per finished task. Trial states and values are written only for Optuna's tools.
    """

    def __init__(self, path: Path, space: SearchSpace) -> None:
        super().__init__()
        _repair_journal(path)
        self._space = space
        backend = JournalFileBackend(str(path), JournalFileOpenLock(str(path)))
        self._storage = JournalStorage(backend)
        with override_optuna_log_level(logging.WARNING):
            self._study = optuna.create_study(
                storage=self._storage, study_name=STUDY_NAME, direction="maximize", load_if_exists=True
            )
        check_format_version(self.get_user_attr("format") or STUDY_FORMAT, STUDY_FORMAT, path)
        if self.get_user_attr("format") == 1 and self._study.trials:
            budget = migrate_budget(self._study.user_attrs, self._study.trials[0].user_attrs)
            self.set_user_attr("budget", budget)
        if self.get_user_attr("format") != STUDY_FORMAT:
            self.set_user_attr("format", STUDY_FORMAT)
        self._replay_journal(_read_initial_format(backend))

    def get_user_attr(self, name: str) -> Any:
        return self._study.user_attrs.get(name)

    def set_user_attr(self, name: str, value: Any) -> None:
        self._study.set_user_attr(name, value)

    def start_task(self, task: TrialTask) -> None:
        if task.number in self.started_tasks:
            self._storage.set_trial_user_attr(task.number, "steps", task.steps)
        else:
            self._study.add_trial(
                optuna.create_trial(
                    state=TrialState.RUNNING,
                    params=convert_to_params(task.settings),
                    distributions=build_distributions(self._space),
                    user_attrs={"steps": task.steps, "results": []},
                )
            )
        super().start_task(task)

    def finish_task(self, task: TrialTask, score: float | None) -> None:
        previous_results = self._storage.get_trial(task.number).user_attrs["results"]
        results = [*previous_results, [len(self.results), task.steps, score]]
        self._storage.set_trial_user_attr(task.number, "results", results)
        if score is not None:
            self._storage.set_trial_intermediate_value(task.number, task.steps, score)
        super().finish_task(task, score)

    def close(self) -> None:
        self.set_user_attr("closed", True)
        max_steps = max((trial.steps for trial in self.results if trial.score is not None), default=0)
        for stored_trial in self._study.get_trials(deepcopy=False, states=[TrialState.RUNNING]):
            trial = self.latest_results.get(stored_trial.number)
            if trial is None or trial.score is None:
                self._storage.set_trial_state_values(stored_trial.number, TrialState.FAIL)
            else:
                state = TrialState.COMPLETE if trial.steps == max_steps else TrialState.PRUNED
                self._storage.set_trial_state_values(stored_trial.number, state, [trial.score])

    def _replay_journal(self, initial_format: int) -> None:
        finished_tasks, last_tasks = [], []
        for trial in self._study.trials:
            settings = convert_from_params(self._space, trial.params)
            attributes = migrate_trial(trial.user_attrs, trial.number, trial.value, initial_format)
            for index, steps, score in attributes["results"]:
                finished_tasks.append((index, TrialTask(trial.number, settings, steps), score))
            last_tasks.append(TrialTask(trial.number, settings, attributes["steps"]))
        for _, task, score in sorted(finished_tasks, key=lambda row: row[0]):
            super().start_task(task)
            super().finish_task(task, score)
        for task in last_tasks:
            if self.started_tasks.get(task.number) != task:
                super().start_task(task)


def build_distributions(space: SearchSpace) -> dict[str, BaseDistribution]:
    return {name: _build_distribution(dimension) for name, dimension in space.dimensions.items()}


def convert_to_params(settings: FlatSettings) -> FlatSettings:
    """Return `settings` as Optuna parameters. A value that Optuna cannot store becomes its `repr`."""
    return {name: _serialize_value(value) for name, value in settings.items()}


def convert_from_params(space: SearchSpace, params: FlatSettings) -> FlatSettings:
    """Return the settings that `convert_to_params` converted to `params`."""
    return {
        name: next(choice for choice in dimension.choices if _serialize_value(choice) == params[name])
        if isinstance(dimension, CategoricalDimension)
        else params[name]
        for name, dimension in space.dimensions.items()
    }


def _serialize_value(value: Any) -> Any:
    return value if isinstance(value, int | float | str | None) else repr(value)


def _build_distribution(dimension: NumericDimension | CategoricalDimension) -> BaseDistribution:
    if isinstance(dimension, CategoricalDimension):
        return CategoricalDistribution([_serialize_value(choice) for choice in dimension.choices])
    if dimension.is_integer:
        return IntDistribution(int(dimension.low), int(dimension.high), log=dimension.log)
    return FloatDistribution(dimension.low, dimension.high, log=dimension.log)


def _read_initial_format(backend: JournalFileBackend) -> int:
    """Return the journal's first `format`. An upgrade cannot rewrite the trials that had finished by then."""
    attributes = (record.get("user_attr", {}) for record in backend.read_logs(0))
    return next(attribute["format"] for attribute in attributes if "format" in attribute)


def _repair_journal(path: Path) -> None:
    """Remove a killed writer's lock and incomplete last line, which Optuna would wait on and append to."""
    path.with_name(f"{path.name}.lock").unlink(missing_ok=True)
    if path.exists():
        os.truncate(path, path.read_bytes().rfind(b"\n") + 1)
