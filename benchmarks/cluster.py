"""The default search on LCBench with 64 simulated workers, where a task's duration is its new epochs."""

import heapq
import time

import numpy as np
from lcbench import EPOCHS, Problem, list_task_ids

from kerbsight.hpo.history import SearchHistory, SearchPlan
from kerbsight.hpo.search_space import SearchSpace
from kerbsight.hpo.strategies.successive_halving import BayesianSuccessiveHalving

WORKER_COUNT = 64
BUDGETS = (20, 128)


def simulate_search(problem: Problem, budget: int, worker_count: int) -> tuple[float, float, float]:
    """Return the duration in full training runs, the best accuracy, and the driver's seconds per trial."""
    history = SearchHistory()
    strategy = BayesianSuccessiveHalving(SearchSpace(problem.space), SearchPlan(budget, EPOCHS, seed=0))
    now, start_time = 0, time.process_time()
    end_events: list[tuple[int, int]] = []
    while True:
        while len(end_events) < worker_count and (
            task := strategy.propose_task(history, budget * EPOCHS - history.allocated_steps)
        ):
            heapq.heappush(end_events, (now + history.count_new_steps(task), task.number))
            history.start_task(task)
        if not end_events:
            break
        now, number = heapq.heappop(end_events)
        task = history.running_tasks[number]
        history.finish_task(task, problem(task.settings, task.steps))
    best_trial = history.get_best_trial()
    assert best_trial and best_trial.score is not None
    return now / EPOCHS, best_trial.score, (time.process_time() - start_time) / len(history.started_tasks)


def main() -> None:
    problems = [Problem(task_id, "centred", 0) for task_id in list_task_ids("report")[::6]]
    print("| Budget | Workers | Time, in full runs | Speedup | Accuracy | Seconds per trial |")
    print("|---" * 6 + "|")
    for budget in BUDGETS:
        for worker_count in (1, WORKER_COUNT) if budget < BUDGETS[-1] else (WORKER_COUNT,):
            results = [simulate_search(problem, budget, worker_count) for problem in problems]
            duration, accuracy, overhead = np.mean(results, axis=0)
            cells = f"{duration:.2f} | {budget / duration:.1f} | {accuracy:.2f} | {overhead:.3f}"
            print(f"| {budget} | {worker_count} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
