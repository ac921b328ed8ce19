"""`kerbsight.search`, and its scheduler, journal and surrogate."""

import logging
import math
import random
from functools import cache
from typing import get_args

import numpy as np
import optuna
import pytest
from optuna.storages.journal import JournalFileBackend, JournalStorage

import kerbsight
from kerbsight import KerbsightError
from kerbsight.config.schema import SearchMethod, SearchSettings
from kerbsight.hpo.executors import InlineExecutor
from kerbsight.hpo.history import SearchPlan
from kerbsight.hpo.journal import JournalHistory
from kerbsight.hpo.scheduler import run_trial_tasks
from kerbsight.hpo.search_space import SearchSpace
from kerbsight.hpo.strategies.registry import create_strategy
from kerbsight.hpo.surrogate import Surrogate

SPACE = {
    "lr": {"low": 3e-5, "high": 3e-2, "default": 3e-3, "log": True},
    "dropout": {"low": 0, "high": 0.2, "default": 0},
    "layers": {"low": 1, "high": 5},
    "activation": {"choices": ["relu", "gelu", None]},
}
DEFAULTS = {"lr": 3e-3, "dropout": 0, "layers": 3, "activation": "relu"}


def compute_accuracy(settings, steps):
    """Return a score whose maximum is 90, at lr 2e-4 with gelu."""
    final_accuracy = 90 - 4 * math.log10(settings["lr"] / 2e-4) ** 2 - 2 * (settings["activation"] != "gelu")
    return final_accuracy * (steps / 9) ** 0.2


def run_journaled_search(path, method="hybrid", objective=compute_accuracy):
    space, executor = SearchSpace(SPACE), InlineExecutor()
    history = JournalHistory(path, space)
    strategy = create_strategy(SearchSettings(method=method), space, SearchPlan(8, 9, 0))
    run_trial_tasks(
        lambda: strategy.propose_task(history, 72 - history.allocated_steps),
        lambda task: executor.submit(objective, task.settings, task.steps),
        history,
        executor,
    )
    return history


@pytest.fixture(scope="module")
def get_completed_search(tmp_path_factory):
    """A function that returns the journal path and the history of one search per method. Read-only."""

    @cache
    def run_search(method):
        path = tmp_path_factory.mktemp(method) / "journal"
        return path, run_journaled_search(path, method)

    return run_search


@pytest.fixture(scope="module")
def fitted_surrogate(get_completed_search):
    _, history = get_completed_search("hybrid")
    surrogate = Surrogate(SearchSpace(SPACE), 9)
    surrogate.fit(history.results)
    return surrogate


def test_log_scale_endpoints_decode_to_exact_bounds():
    space = SearchSpace({"decay": {"low": 0.002, "high": 0.2, "log": True}})
    assert [space.decode(np.array([end]))["decay"] for end in (0.0, 1.0)] == [0.002, 0.2]


@pytest.fixture(scope="module", params=get_args(SearchMethod))
def recorded_search(request):
    """The result of a search with negative scores, and the (settings, steps) of its objective calls."""
    calls = []

    def objective(settings, steps):
        calls.append((settings, steps))
        return compute_accuracy(settings, steps) - 200

    return kerbsight.search(objective, SPACE, budget=7, max_steps=9, method=request.param), calls


def test_first_trial_uses_defaults(recorded_search):
    result, _ = recorded_search
    assert result.trials[0].settings == DEFAULTS


def test_trials_stay_within_space(recorded_search):
    _, calls = recorded_search
    for settings, _ in calls:
        assert 3e-5 <= settings["lr"] <= 3e-2 and 0 <= settings["dropout"] <= 0.2
        assert type(settings["layers"]) is int and 1 <= settings["layers"] <= 5


def test_total_steps_match_budget(recorded_search):
    result, _ = recorded_search
    assert 6 * 9 < sum(trial.steps for trial in result.trials) <= 7 * 9


def test_result_is_best_fully_trained_trial(recorded_search):
    result, calls = recorded_search
    max_score = max(trial.score for trial in result.trials if trial.steps == 9)
    assert result.value == compute_accuracy(result.settings, 9) - 200 == max_score
    assert [steps for settings, steps in calls if settings == result.settings][-1] == 9


def test_setting_with_default_on_bound_is_varied(recorded_search):
    result, _ = recorded_search
    assert len({trial.settings["dropout"] for trial in result.trials}) > 1


@pytest.fixture(scope="module")
def hybrid_result():
    return kerbsight.search(compute_accuracy, SPACE, budget=10, max_steps=9)


def test_early_stopping_yields_more_trials_than_budget(hybrid_result):
    assert len(hybrid_result.trials) > 20


def test_default_method_finds_optimum(hybrid_result):
    assert hybrid_result.value > 89.5


@pytest.mark.parametrize(("budget", "max_steps"), [(1, 1), (1, 52), (1.5, 9), (2, 2), (3, 1000)])
def test_best_trial_is_fully_trained_with_small_budget(budget, max_steps):
    result = kerbsight.search(compute_accuracy, SPACE, budget, max_steps)
    assert result.value == compute_accuracy(result.settings, max_steps)
    assert sum(trial.steps for trial in result.trials) <= budget * max_steps


def test_small_space_has_no_duplicate_trials():
    result = kerbsight.search(lambda settings, steps: settings["n"], {"n": {"low": 1, "high": 3}}, 20, 9)
    assert sorted(trial.settings["n"] for trial in result.trials) == [1, 2, 3]
    assert result.settings == {"n": 3}


def test_seed_determines_result():
    first, repeated, other_seed = (
        kerbsight.search(compute_accuracy, SPACE, 4, 9, seed) for seed in (0, 0, 1)
    )
    assert first == repeated != other_seed


def test_global_random_state_is_unchanged():
    state_before = random.getstate(), np.random.get_state()[1].tolist()  # noqa: NPY002
    kerbsight.search(compute_accuracy, SPACE, 4, 9)
    assert state_before == (random.getstate(), np.random.get_state()[1].tolist())  # noqa: NPY002


def test_optuna_log_level_is_unchanged(tmp_path, caplog):
    with caplog.at_level(logging.DEBUG, logger="optuna"):
        run_journaled_search(tmp_path / "journal", "tpe")
        assert logging.getLogger("optuna").level == logging.DEBUG


@pytest.mark.parametrize("method", ["hybrid", "mwoa", "tpe"])
@pytest.mark.parametrize("score", [0.0, math.nan])
def test_no_best_trial_if_all_fail_or_score_zero(method, score, capsys):
    result = kerbsight.search(lambda settings, steps: score, SPACE, 5, 9, method=method)
    assert (result.settings, result.value) == (None, None)
    assert "there is no best trial" in capsys.readouterr().err


def test_search_tolerates_invalid_or_outlier_scores():
    def objective(settings, steps):
        return {1: math.nan, 2: -1e12}.get(settings["layers"], compute_accuracy(settings, steps))

    assert kerbsight.search(objective, SPACE, 10, 9).value > 87


def test_objective_exception_propagates():
    def objective(settings, steps):
        raise RuntimeError("objective failed")

    with pytest.raises(RuntimeError, match="objective failed"):
        kerbsight.search(objective, SPACE)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"space": {"lr": {"low": 1, "high": 0.1}}}, "lr: low must be below high"),
        ({"space": {"lr": {"low": 0, "high": 1, "default": 2}}}, "default must lie between"),
        ({"space": {"lr": {"low": 0}}}, "lr high: Field required"),
        ({"space": {}}, "no setting"),
        ({"budget": 0}, "`budget` must be finite and >= 1, got 0"),
        ({"budget": math.inf}, "`budget` .* got inf"),
        ({"max_steps": 0}, "`max_steps` must be an integer >= 1, got 0"),
        ({"max_steps": 2.5}, "`max_steps` .* got 2.5"),
        ({"seed": -1}, "`seed` must be >= 0, got -1"),
        ({"method": "twpe"}, "nearest is 'tpe'"),
        ({"workers": 0}, "`workers` must be >= 1, got 0"),
        ({"workers": 2, "cluster": "nonsense://"}, "`workers` must be 1 when `cluster` is set, got 2"),
    ],
)
def test_invalid_arguments_raise(arguments, message):
    with pytest.raises(KerbsightError, match=message):
        kerbsight.search(compute_accuracy, **{"space": SPACE} | arguments)


@pytest.mark.parametrize(
    ("x", "lr", "dropout"), [(0, 3e-3, 0), (1, 3e-2, 0.2), (-1, 3e-5, 0.2), (-0.5, 3e-4, 0.1)]
)
def test_centered_coordinates_decode_relative_to_defaults(x, lr, dropout):
    settings = SearchSpace(SPACE).decode_centered(np.full(4, x))
    assert (settings["lr"], settings["dropout"]) == pytest.approx((lr, dropout))


def test_optuna_loads_journal(get_completed_search):
    path, history = get_completed_search("hybrid")
    study = optuna.load_study(study_name="kerbsight", storage=JournalStorage(JournalFileBackend(str(path))))
    best_trial = history.get_best_trial()
    assert (study.best_params, study.best_value) == (best_trial.settings, best_trial.score)
    assert list(study.best_trial.intermediate_values) == [1, 3, 9]
    assert {trial.state.name for trial in study.trials} == {"COMPLETE", "PRUNED"}


def test_importances_identify_dominant_setting(fitted_surrogate):
    assert fitted_surrogate.compute_importances()["lr"] > 0.7


def test_insignificant_changes_revert_to_defaults(fitted_surrogate):
    settings = {"lr": 2e-4, "dropout": 0.2, "layers": 5, "activation": "relu"}
    assert fitted_surrogate.revert_insignificant_changes(settings, SPACE) == DEFAULTS | {"lr": 2e-4}


@pytest.mark.parametrize("method", ["hybrid", "mwoa", "tpe", "cmaes"])
@pytest.mark.parametrize("fraction", [0.55, 0.7])
def test_journal_truncated_mid_line_resumes_to_same_trials(get_completed_search, tmp_path, method, fraction):
    complete_path, expected = get_completed_search(method)
    lines = complete_path.read_bytes().splitlines(keepends=True)
    line_count, path = int(fraction * len(lines)), tmp_path / "journal"
    path.write_bytes(b"".join(lines[:line_count]) + lines[line_count][:40])
    (tmp_path / "journal.lock").touch()
    stored_count, calls = len(JournalHistory(path, SearchSpace(SPACE)).results), []
    resumed = run_journaled_search(path, method, lambda *call: calls.append(call) or compute_accuracy(*call))
    assert resumed.results == expected.results
    assert 0 < stored_count < len(expected.results)
    assert calls == [(trial.settings, trial.steps) for trial in expected.results[stored_count:]]
