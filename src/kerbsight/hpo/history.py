"""The state of a search. A strategy's next task depends only on this state and the seed."""

from dataclasses import dataclass
from typing import Protocol

from kerbsight.config.loader import FlatSettings


@dataclass(frozen=True)
class TrialTask:
    """A request to train a new or paused trial to a total of `steps`, and to score it."""

    number: int
    settings: FlatSettings
    steps: int


@dataclass(frozen=True)
class Trial:
    """The result of a trial after a total of `steps`."""

    number: int
    settings: FlatSettings
    score: float | None
    """Higher is better; None if the trial failed."""
    steps: int


@dataclass(frozen=True)
class SearchPlan:
    full_training_count: float
    """The budget, in multiples of `max_steps`."""
    max_steps: int
    seed: int
    min_steps: int = 1
    """The minimum number of steps before a trial is scored."""
    complete_default_trial: bool = False
    """Whether trial 0 always trains for `max_steps`, as the baseline for the best trial."""
    finalist_count: int = 1
    """The number of trials whose completion is reserved in the budget. A time limit may allow fewer."""
    scores_are_percentages: bool = False
    """If true, a swarm minimizes 100 / score instead of -score."""


class SearchHistory:
    def __init__(self) -> None:
        self.results: list[Trial] = []
        """One result per finished task, in order of completion."""
        self.latest_results: dict[int, Trial] = {}
        self.running_tasks: dict[int, TrialTask] = {}
        self.started_tasks: dict[int, TrialTask] = {}
        """The most recently started task, by trial number."""

    def start_task(self, task: TrialTask) -> None:
        self.running_tasks[task.number] = self.started_tasks[task.number] = task

    def finish_task(self, task: TrialTask, score: float | None) -> None:
        self.results.append(Trial(task.number, task.settings, score, task.steps))
        self.latest_results[task.number] = self.results[-1]
        del self.running_tasks[task.number]

    def close(self) -> None:
        """Record that no trial will be continued."""

    @property
    def allocated_steps(self) -> int:
        """The total steps of all trials, including those of running tasks."""
        return sum(task.steps for task in self.started_tasks.values())

    def count_new_steps(self, task: TrialTask) -> int:
        """Return the steps that `task` adds to its trial's latest result."""
        previous = self.latest_results.get(task.number)
        return task.steps - (previous.steps if previous else 0)

    def list_trials(self) -> list[Trial]:
        return [self.latest_results[number] for number in sorted(self.latest_results)]

    def get_best_trial(self) -> Trial | None:
        """Return the first top-scoring trial among the longest trained; None if all failed or scored 0."""
        scored_trials = [trial for trial in self.list_trials() if trial.score is not None]
        if not any(trial.score for trial in scored_trials):
            return None
        return max(scored_trials, key=lambda trial: (trial.steps, trial.score))


class SearchStrategy(Protocol):
    def propose_task(self, history: SearchHistory, remaining_steps: float) -> TrialTask | None:
        """Return the next task, or None if the search is over or must wait for a running task."""
