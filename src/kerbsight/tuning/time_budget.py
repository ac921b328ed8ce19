"""Allocation of a run's time budget between the search and the final training."""

import math
from dataclasses import dataclass

from kerbsight.config.schema import SearchSettings

# Fractions of the time budget at which each stage ends. The final training uses the remainder.
SHARED_STAGE_END_FRACTION = 0.25
SEARCH_END_FRACTION = 0.5
SEARCH_CUTOFF_FRACTION = 0.7
TRIAL_DEADLINE_FRACTION = 0.9
"""Stops a trial whose settings, such as a larger batch, make its steps slower than estimated."""
HYBRID_TRAINING_COUNT = 8
DEFAULT_TRAINING_COUNT = 16
MAX_TRAINING_COUNT = 60
MIN_TRIAL_TO_EVALUATION_RATIO = 2
"""The minimum ratio of a trial's training time to its evaluation time."""


@dataclass(frozen=True)
class TrialCosts:
    step_seconds: float
    evaluation_seconds: float
    full_steps: int
    """The steps of a training run that the time limit does not shorten."""
    worker_count: int


@dataclass(frozen=True)
class SearchBudget:
    """The size of a search. The journal stores these fields by name."""

    shared: bool
    """Whether the trials continue from one partly trained checkpoint."""
    steps: int
    """The steps of a trial that is not stopped early."""
    trainings: float | None
    """The budget in multiples of `steps`; None if only the time limit ends the search."""
    min_steps: int = 1
    shortened: bool = False
    """Whether the time limit made the trials shorter than the final training."""


def allocate_search_budget(
    settings: SearchSettings, costs: TrialCosts, now: float, deadline: float
) -> SearchBudget:
    """Return the budget that fits between `now` and `deadline`, both in seconds on the run's timer."""
    is_hybrid, requested_count = settings.method == "hybrid", settings.full_training_count
    run_count = requested_count or (HYBRID_TRAINING_COUNT if is_hybrid else DEFAULT_TRAINING_COUNT)
    full_seconds = costs.full_steps * costs.step_seconds + costs.evaluation_seconds
    round_count: float = math.ceil(run_count / costs.worker_count) + 2
    if math.isinf(deadline) or (not is_hybrid and now + round_count * full_seconds < deadline):
        return SearchBudget(bool(settings.shared_checkpoint), costs.full_steps, run_count)

    shared = not is_hybrid if settings.shared_checkpoint is None else settings.shared_checkpoint
    start_seconds = max(now, SHARED_STAGE_END_FRACTION * deadline) if shared else now
    search_seconds = SEARCH_END_FRACTION * deadline - start_seconds
    min_trial_seconds = min(MIN_TRIAL_TO_EVALUATION_RATIO * costs.evaluation_seconds, 0.05 * deadline)
    if not is_hybrid and not requested_count:
        seconds_per_trial = 2 * min_trial_seconds + costs.evaluation_seconds + costs.step_seconds
        affordable_count = min(MAX_TRAINING_COUNT, search_seconds / seconds_per_trial) * costs.worker_count
        run_count = settings.population * max(2, int(affordable_count / settings.population))
    # Unless search.budget is set, more workers give the hybrid method more trials, not longer ones.
    is_open_ended = is_hybrid and not requested_count
    round_count = run_count if is_open_ended else math.ceil(run_count / costs.worker_count)
    trial_seconds = max(search_seconds / round_count - costs.evaluation_seconds, min_trial_seconds)
    steps = max(1, min(costs.full_steps, round(trial_seconds / costs.step_seconds)))
    min_steps = math.ceil(min_trial_seconds / costs.step_seconds)
    return SearchBudget(shared, steps, requested_count if is_hybrid else run_count, min_steps, shortened=True)


def compute_remaining_steps(
    budget: SearchBudget, costs: TrialCosts, is_hybrid: bool, now: float, deadline: float
) -> float:
    """Return the total steps that the workers can run before the final training must start."""
    if math.isinf(deadline):
        return math.inf
    end_seconds = (SEARCH_END_FRACTION if is_hybrid else SEARCH_CUTOFF_FRACTION) * deadline
    if not budget.shortened:
        end_seconds = deadline - budget.steps * costs.step_seconds - costs.evaluation_seconds
    return costs.worker_count * (end_seconds - now - costs.evaluation_seconds) / costs.step_seconds
