"""`kerbsight.search`: hyperparameter optimization of a user-defined objective."""

import logging
import math
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, get_args

from kerbsight.config.schema import SearchMethod, SearchSettings
from kerbsight.hpo.executors import create_executor
from kerbsight.hpo.history import SearchHistory, SearchPlan, Trial
from kerbsight.hpo.scheduler import NO_BEST_TRIAL_MESSAGE, run_trial_tasks
from kerbsight.hpo.search_space import SearchSpace
from kerbsight.hpo.strategies.registry import create_strategy
from kerbsight.utils.concurrency import get_available_cpu_count
from kerbsight.utils.errors import KerbsightError, create_unknown_name_error

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SearchResult:
    """The best trial's `settings` and score (`value`), both None if every trial failed or scored 0."""

    settings: dict[str, Any] | None
    value: float | None
    trials: list[Trial] = field(repr=False)


def search(
    objective: Callable[[dict[str, Any], int], float],
    space: Mapping[str, Any],
    budget: float = 10,
    max_steps: int = 1,
    seed: int = 0,
    *,
    method: str = "hybrid",
    workers: int = 1,
    cluster: str | None = None,
) -> SearchResult:
    """Find the settings that maximize `objective(settings, max_steps)`.

    Args:
        objective: Returns the score of `settings` after a total of `steps`. A continued trial is called
            again with the same settings and more steps. A non-finite score marks the trial as failed;
            an exception ends the search.
        space: Maps each setting's name to `{"low", "high", "log", "default"}` or `{"choices", "default"}`.
            `log` and `default` are optional. Two integer bounds give integer values.
        budget: The total number of steps, in multiples of `max_steps`. A continued trial counts only its
            additional steps.
        max_steps: The number of steps of a full training run.
        seed: The seed of the search strategy.
        method: `hybrid` (Bayesian successive halving), a swarm optimizer such as `mwoa`, or Optuna's
            `tpe`, `gp` or `cmaes`.
        workers: The number of trials that run in parallel. Above 1, each runs in a worker process.
        cluster: The address of a Dask scheduler, as an alternative to `workers`.

    Returns:
        The best trial's `settings` and `value`, and the latest result of all `trials`, by trial number.

    Raises:
        KerbsightError: If an argument is invalid, or the Dask scheduler is unreachable.
    """
    if method not in get_args(SearchMethod):
        raise create_unknown_name_error("method", method, get_args(SearchMethod))
    if not 1 <= budget < math.inf:
        raise KerbsightError(f"`budget` must be finite and >= 1, got {budget!r}")
    if max_steps < 1 or max_steps % 1:
        raise KerbsightError(f"`max_steps` must be an integer >= 1, got {max_steps!r}")
    if not seed >= 0:
        raise KerbsightError(f"`seed` must be >= 0, got {seed!r}")
    search_space, history = SearchSpace(space), SearchHistory()
    plan = SearchPlan(budget, int(max_steps), seed)
    strategy = create_strategy(SearchSettings.model_validate({"method": method}), search_space, plan)
    with closing(create_executor(workers, cluster, get_available_cpu_count())) as executor:
        run_trial_tasks(
            lambda: strategy.propose_task(history, budget * max_steps - history.allocated_steps),
            lambda task: executor.submit(objective, dict(task.settings), task.steps),
            history,
            executor,
        )
    if best_trial := history.get_best_trial():
        return SearchResult(best_trial.settings, best_trial.score, history.list_trials())
    logger.warning(NO_BEST_TRIAL_MESSAGE)
    return SearchResult(None, None, history.list_trials())
