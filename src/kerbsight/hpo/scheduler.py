"""The asynchronous search loop, which assigns the next task to a worker as soon as it is idle."""

import logging
import math
from collections import Counter
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from kerbsight.hpo.executors import InlineExecutor
from kerbsight.hpo.history import SearchHistory, TrialTask

logger = logging.getLogger(__name__)

MAX_WORKER_CRASHES = 3
WORKER_POLL_SECONDS = 5
NO_BEST_TRIAL_MESSAGE = "Every trial failed or scored 0, so there is no best trial."


def run_trial_tasks(
    propose_task: Callable[[], TrialTask | None],
    submit_task: Callable[[TrialTask], Future[Any]],
    history: SearchHistory,
    executor: InlineExecutor,
    on_task_end: Callable[[TrialTask], None] = lambda task: None,
) -> None:
    """Run the proposed tasks until none remains, and record their scores in `history`.

    Tasks that `history` lists as running were interrupted, and run first. A non-finite score is a failure.
    """
    pending_tasks = list(history.running_tasks.values())
    tasks_by_future: dict[Future[Any], TrialTask] = {}
    crash_counts: Counter[int] = Counter()
    while True:
        for _ in range(executor.get_worker_count() - len(tasks_by_future)):
            if not pending_tasks and (proposed_task := propose_task()):
                history.start_task(proposed_task)
                pending_tasks.append(proposed_task)
            if not pending_tasks:
                break
            task = pending_tasks.pop(0)
            tasks_by_future[submit_task(task)] = task
        if not tasks_by_future:
            history.close()
            return
        completed_futures = wait(tasks_by_future, WORKER_POLL_SECONDS, FIRST_COMPLETED).done
        for future in [future for future in tasks_by_future if future in completed_futures]:
            task = tasks_by_future.pop(future)
            try:
                score = future.result()
            except executor.crash_exceptions:
                crash_counts[task.number] += 1
                if crash_counts[task.number] < MAX_WORKER_CRASHES:
                    logger.info(f"trial {task.number}: its worker crashed; retrying on another worker")
                    pending_tasks.append(task)
                    continue
                logger.warning(f"trial {task.number} failed: its worker crashed {MAX_WORKER_CRASHES} times")
                score = None
            history.finish_task(task, float(score) if score is not None and math.isfinite(score) else None)
            on_task_end(task)
