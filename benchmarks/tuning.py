"""kerbsight.search compared with Optuna on LCBench, where Optuna has twice the budget.

python benchmarks/tuning.py WORK [--seeds 5] [--space centred] [--half report] [--methods ...]

Completed runs are cached in WORK.
"""

import argparse
import json
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import optuna
from lcbench import EPOCHS, SPACES, TASK_SPLITS, Problem, list_task_ids

import kerbsight

BUDGETS = (5, 10, 20)
RUNGS = (2, 6, 18, EPOCHS)
STARTUP_TRIAL_COUNT = 5
"""With Optuna's default of 10, the smallest budget would be a random search."""
METHODS = ("kerbsight", "gp", "tpe", "tpe+asha")


def run_kerbsight(problem: Problem, seed: int) -> list[float]:
    """Return the best accuracy at each budget, then the seconds per trial at the largest."""
    values = []
    for budget in BUDGETS:
        start_time = time.process_time()
        result = kerbsight.search(problem, problem.space, budget=budget, max_steps=EPOCHS, seed=seed)
        assert result.settings
        values.append(problem(result.settings, EPOCHS))
    return [*values, (time.process_time() - start_time) / len(result.trials)]


def run_optuna(method: str, problem: Problem, seed: int) -> list[float]:
    """Return the same values as `run_kerbsight` at twice the budgets, all from one Optuna study."""
    options: dict[str, Any] = {"seed": seed, "n_startup_trials": STARTUP_TRIAL_COUNT}
    study = optuna.create_study(
        direction="maximize",
        sampler=optuna.samplers.GPSampler(**options)
        if method == "gp"
        else optuna.samplers.TPESampler(**options, multivariate=True),
        pruner=optuna.pruners.SuccessiveHalvingPruner(min_resource=RUNGS[0], reduction_factor=3),
    )
    study.enqueue_trial(problem.defaults)
    start_time, total_epochs, completed_trials = time.process_time(), 0, []
    while total_epochs < 2 * BUDGETS[-1] * EPOCHS:
        trial = study.ask()
        settings = {}
        for name, spec in problem.space.items():
            suggest: Any = trial.suggest_int if isinstance(spec["low"], int) else trial.suggest_float
            settings[name] = suggest(name, spec["low"], spec["high"], log=spec["log"])
        for epochs in RUNGS if method == "tpe+asha" else (EPOCHS,):
            value = problem(settings, epochs)
            trial.report(value, epochs)
            if epochs < EPOCHS and trial.should_prune():
                break
        total_epochs += epochs
        if epochs == EPOCHS:
            study.tell(trial, value)
            completed_trials.append((total_epochs, value))
        else:
            study.tell(trial, state=optuna.trial.TrialState.PRUNED)
    best = [
        max(value for end_epoch, value in completed_trials if end_epoch <= 2 * budget * EPOCHS)
        for budget in BUDGETS
    ]
    return [*best, (time.process_time() - start_time) / len(study.trials)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--space", choices=SPACES, default=SPACES[0])
    parser.add_argument("--half", choices=TASK_SPLITS, default="report")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    arguments = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
    arguments.work.mkdir(parents=True, exist_ok=True)
    print("| Method | Budget, in full runs | Mean accuracy | Seconds per trial |\n|---|---|---|---|")
    for method in arguments.methods:
        rows = []
        for seed in range(arguments.seeds):
            for task_id in list_task_ids(arguments.half):
                path = arguments.work / f"{arguments.space} {method} {task_id} {seed}.json"
                if not path.exists():
                    problem = Problem(task_id, arguments.space, seed)
                    row = (
                        run_kerbsight(problem, seed)
                        if method == "kerbsight"
                        else run_optuna(method, problem, seed)
                    )
                    path.write_text(json.dumps(row))
                rows.append(json.loads(path.read_text()))
        *values, seconds = np.mean(rows, axis=0)
        budgets = ", ".join(str(budget * (1 if method == "kerbsight" else 2)) for budget in BUDGETS)
        accuracies = ", ".join(f"{value:.2f}" for value in values)
        print(f"| {method} | {budgets} | {accuracies} | {seconds:.3f} |")


if __name__ == "__main__":
    main()
