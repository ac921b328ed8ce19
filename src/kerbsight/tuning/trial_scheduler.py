"""Running a search strategy's trials within a time budget."""

import logging
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

from kerbsight.callbacks import Callback
from kerbsight.config.loader import FlatSettings
from kerbsight.config.schema import Settings
from kerbsight.hpo.executors import make_completed_future
from kerbsight.hpo.history import SearchPlan, TrialTask
from kerbsight.hpo.journal import JournalHistory
from kerbsight.hpo.scheduler import run_trial_tasks
from kerbsight.hpo.search_space import SearchSpace
from kerbsight.hpo.strategies.registry import create_strategy
from kerbsight.storage.run_directory import get_trial_stage
from kerbsight.training.trainer import TrainingBudget
from kerbsight.tuning.time_budget import (
    TRIAL_DEADLINE_FRACTION,
    SearchBudget,
    TrialCosts,
    compute_remaining_steps,
)
from kerbsight.tuning.trial_runner import TrialRunner, run_trial
from kerbsight.utils.progress import format_value, track_progress

logger = logging.getLogger(__name__)


@dataclass
class TrialScheduler:
    runner: TrialRunner
    history: JournalHistory
    settings: Settings
    budget: SearchBudget
    costs: TrialCosts
    deadline: float
    start_stage: str
    project_settings: Callable[[FlatSettings], FlatSettings]
    """Maps a proposal to the nearest feasible settings."""
    callbacks: Sequence[Callback]

    def run_trials(self, space: SearchSpace) -> None:
        plan = SearchPlan(
            self.budget.trainings or math.inf,
            self.budget.steps,
            self.settings.seed,
            self.budget.min_steps,
            complete_default_trial=True,
            finalist_count=2,
            scores_are_percentages=True,
        )
        self._strategy = create_strategy(self.settings.search, space, plan)
        self._total_steps = max(1, self._count_remaining_steps())
        with track_progress("searching") as self._on_progress:
            run_trial_tasks(
                self._propose_task, self._submit_task, self.history, self.runner.executor, self._finish_task
            )

    def _count_remaining_steps(self) -> float:
        costs = replace(self.costs, worker_count=self.runner.executor.get_worker_count())
        now, is_hybrid = (
            self.runner.checkpointer.timer.get_elapsed_seconds(),
            self.settings.search.method == "hybrid",
        )
        steps_in_time = compute_remaining_steps(self.budget, costs, is_hybrid, now, self.deadline)
        # The running tasks are half complete, on average.
        steps_in_time -= sum(map(self.history.count_new_steps, self.history.running_tasks.values())) / 2
        max_steps = (self.budget.trainings or math.inf) * self.budget.steps
        return min(max_steps - self.history.allocated_steps, steps_in_time)

    def _report_progress(self, status: str) -> None:
        self._on_progress(min(1, max(0, 1 - self._count_remaining_steps() / self._total_steps)), status)

    def _propose_task(self) -> TrialTask | None:
        available_steps = self._count_remaining_steps() if self.history.started_tasks else self.budget.steps
        task = self._strategy.propose_task(self.history, available_steps)
        return task and replace(task, settings=self.project_settings(task.settings))

    def _submit_task(self, task: TrialTask) -> Future[Any]:
        for result in self.history.results:
            # A swarm's last generation often converges to one point, and training is deterministic.
            if (result.settings, result.steps) == (task.settings, task.steps):
                return make_completed_future(result.score)
        timeout_seconds = (
            TRIAL_DEADLINE_FRACTION * self.deadline - self.runner.checkpointer.timer.get_elapsed_seconds()
        )
        arguments = (
            self.settings,
            task,
            self.start_stage,
            TrainingBudget(self.budget.steps, timeout_seconds, task.steps),
        )
        if self.runner.executor.is_remote:
            return self.runner.submit(run_trial, *arguments)
        return self.runner.submit(
            run_trial, *arguments, lambda _, status: self._report_progress(f"trial {task.number}, {status}")
        )

    def _finish_task(self, task: TrialTask) -> None:
        self.runner.checkpointer.timer.save_progress()
        score = self.history.latest_results[task.number].score
        outcome = "failed" if score is None else f"{score:.2f}"
        values = "  ".join(f"{name}={format_value(value)}" for name, value in task.settings.items())
        logger.info(f"trial {task.number}, {task.steps} steps: {outcome}  {values}")
        self._report_progress("")
        # A checkpoint is kept only while its trial may be continued. Trial 0 is the baseline of the gain.
        best = self.history.get_best_trial()
        for trial in self.history.list_trials():
            if trial.number and trial != best and (trial.steps == self.budget.steps or trial.score is None):
                self.runner.checkpointer.run.get_checkpoint_path(get_trial_stage(trial.number)).unlink(
                    missing_ok=True
                )
        for callback in self.callbacks:
            callback.on_trial_end(task.number, task.settings, score)
