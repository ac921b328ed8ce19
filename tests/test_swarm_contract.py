"""The contract of every swarm optimizer."""

import numpy as np
import optuna
import pytest

from kerbsight import KerbsightError
from kerbsight.swarm import METHODS, minimize
from kerbsight.swarm.sampler import SwarmSampler

BOUNDS = [(-5, 5), (0, 2), (-1, 7), (3, 3)]
parametrize_methods = pytest.mark.parametrize("method", METHODS)


def sphere_function(x):
    return np.square(x - (1, 1, 1, 3)).sum(axis=-1)


def compute_history(method, seed=0, vectorized=True):
    return minimize(sphere_function, BOUNDS, method, 20, 40, seed, vectorized=vectorized).history.tolist()


@parametrize_methods
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "objective",
    [
        sphere_function,
        lambda x: 0.0,
        lambda x: sphere_function(x) - 20,
        lambda x: max(0, sphere_function(x) - 9),
        lambda x: 1e300 * sphere_function(x) if x[0] > 0 else 1e-300,
        lambda x: sphere_function(x) if x[0] > 3 else np.inf,
        lambda x: sphere_function(x) if x[0] > 0 else np.nan,
        lambda x: np.nan,
    ],
    ids=["plain", "zero", "negative", "floor", "extreme", "infinite", "nan", "all failed"],
)
def test_result_is_best_evaluated_point_within_bounds(method, objective):
    points = []
    result = minimize(lambda x: points.append(x) or objective(x), BOUNDS, method, population=6, iterations=9)
    low, high = np.transpose(BOUNDS)
    assert ((low <= points) & (points <= high)).all()
    assert (result.nfev, len(result.history)) == (len(points), 10) == (60, 10)
    finite_values = [value for value in map(objective, points) if np.isfinite(value)]
    assert result.fun == min(finite_values, default=np.inf) == result.history.min() == result.history[-1]
    assert result.success == bool(finite_values)
    assert not finite_values or objective(result.x) == result.fun


@parametrize_methods
def test_vectorized_evaluation_gives_same_history(method):
    assert compute_history(method, vectorized=False) == compute_history(method)


@parametrize_methods
def test_different_seed_gives_different_history(method):
    assert compute_history(method, seed=1) != compute_history(method)


@parametrize_methods
def test_result_improves_on_first_generation(method):
    history = compute_history(method)
    assert history[-1] < history[0]


@pytest.mark.parametrize("method", [method for method in METHODS if method != "random"])
def test_outperforms_random_search_with_same_budget(method):
    def get_median_result(name):
        return np.median([compute_history(name, seed)[-1] for seed in range(9)])

    assert get_median_result(method) < get_median_result("random") / 3


@parametrize_methods
def test_single_individual_starts_at_x0(method):
    assert minimize(sphere_function, BOUNDS, method, population=1, iterations=3, x0=(1, 1, 1, 3)).fun == 0


@pytest.mark.parametrize("bounds", [[(1, 0)], [(0, np.inf)], [0, 1], []])
def test_invalid_bounds_raise(bounds):
    with pytest.raises(ValueError, match="bounds"):
        minimize(sphere_function, bounds)


def test_unknown_method_raises():
    with pytest.raises(KerbsightError, match="nearest is 'gwo'"):
        minimize(sphere_function, BOUNDS, "gw0")


def mixed_objective(trial):
    rate = trial.suggest_float("rate", 1e-4, 1, log=True)
    depth = trial.suggest_int("depth", 1, 9, step=2)
    category = trial.suggest_categorical("category", ["a", None, "c"])
    if trial.number == 2:
        raise optuna.TrialPruned
    return -abs(np.log10(rate) + 1.5) - abs(depth - 7) - (category != "c")


@parametrize_methods
def test_sampler_resumes_to_same_trials(method):
    def run_study(*trial_counts):
        storage = optuna.storages.InMemoryStorage()
        for trial_count in trial_counts:
            sampler = SwarmSampler(method, population=4, iterations=3)
            options = {"storage": storage, "study_name": "s", "direction": "maximize", "load_if_exists": True}
            study = optuna.create_study(sampler=sampler, **options)
            study.optimize(mixed_objective, n_trials=trial_count)
        return [trial.params for trial in study.trials]

    assert run_study(20) == run_study(9, 11)


def test_sampler_follows_study_direction():
    study = optuna.create_study(sampler=SwarmSampler("pso", 8, 12), direction="maximize")
    study.optimize(mixed_objective, n_trials=104)
    assert np.median([trial.params["depth"] for trial in study.trials[-8:]]) == 7
    assert study.best_params["rate"] == pytest.approx(10**-1.5, rel=0.02)
