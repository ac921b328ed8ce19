"""Trials in worker processes, and on a Dask cluster on the loopback interface."""

import json
import os
import subprocess
import sys
import time
from contextlib import closing, contextmanager

import psutil
import pytest
from safetensors.numpy import load_file

import kerbsight
from kerbsight import KerbsightError
from kerbsight.experiments.runner import ExperimentRunner, Variant
from kerbsight.hpo.executors import DaskExecutor
from kerbsight.hpo.history import SearchHistory, TrialTask
from kerbsight.hpo.scheduler import run_trial_tasks
from support import TINY_SETTINGS

SPACE = {"x": {"low": 0.0, "high": 1.0}}
LOOPBACK_OPTIONS = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


def make_recording_objective(directory, crash_after_calls, worker_count):
    """Return an objective that writes a file per completed call, and crashes its process once.

    A process's first call waits at a barrier for `worker_count` processes, and never crashes.
    """

    def objective(settings, steps):
        if not (marker := directory / f"{os.getpid()}.ready").exists():
            marker.touch()
            deadline = time.monotonic() + 120
            while len(list(directory.glob("*.ready"))) < worker_count:
                assert time.monotonic() < deadline, f"fewer than {worker_count} workers received a task"
                time.sleep(0.05)
        elif len(list(directory.glob("*.call"))) >= crash_after_calls:
            try:
                (directory / "crashed").touch(exist_ok=False)
                os._exit(1)
            except FileExistsError:
                pass
        with (directory / f"{settings['x']} {steps}.call").open("x") as file:
            print(os.getpid(), file=file)
        return settings["x"] * steps

    return objective


def assert_tasks_ran_once(result, directory):
    """A repeated task would have raised FileExistsError in the objective."""
    calls = sorted(tuple(map(float, path.stem.split())) for path in directory.glob("*.call"))
    assert dict(calls) == {trial.settings["x"]: trial.steps for trial in result.trials}
    assert [trial.number for trial in result.trials] == list(range(len(result.trials)))
    assert None not in [trial.score for trial in result.trials]
    assert result.value == 9 * result.settings["x"]


def wait_until(condition, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"condition is still false after {timeout_seconds} s")
        time.sleep(0.05)


def filter_running_pids(pids):
    return [pid for pid in pids if psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie"]


def read_worker_pids(directory):
    return {int(text) for path in directory.glob("*.call") if (text := path.read_text())}


@contextmanager
def start_cluster(directory, worker_count):
    """Yield the scheduler's address and process, once all workers have connected."""
    scheduler_file = directory / "dask.json"

    def start_process(*arguments):
        command = [
            sys.executable,
            "-m",
            "dask",
            *arguments,
            *LOOPBACK_OPTIONS,
            "--scheduler-file",
            scheduler_file,
        ]
        return subprocess.Popen(command, cwd=directory, stderr=subprocess.DEVNULL)

    worker_options = ("--nthreads", "1", "--no-nanny", "--memory-limit", "0")
    processes = [start_process("scheduler", "--port", "0")]
    processes += [start_process("worker", *worker_options) for _ in range(worker_count)]
    try:
        wait_until(lambda: scheduler_file.exists() and scheduler_file.read_text().endswith("}"))
        address = json.loads(scheduler_file.read_text())["address"]
        with closing(DaskExecutor(address)) as executor:
            wait_until(lambda: executor.get_worker_count() == worker_count)
        yield address, processes[0]
    finally:
        for process in processes:
            process.kill()
            process.wait()


@pytest.fixture(scope="module")
def cluster_address(tmp_path_factory):
    """A cluster whose two workers import torch only once. Tests must not kill its processes."""
    with start_cluster(tmp_path_factory.mktemp("dask"), worker_count=2) as (address, _):
        yield address


def test_process_worker_crash_loses_no_trial(tmp_path):
    objective = make_recording_objective(tmp_path, crash_after_calls=10, worker_count=8)
    result = kerbsight.search(objective, SPACE, 8, 9, workers=8)
    assert (tmp_path / "crashed").exists()
    assert_tasks_ran_once(result, tmp_path)
    assert len(read_worker_pids(tmp_path)) >= 8 and not filter_running_pids(read_worker_pids(tmp_path))


def test_repeated_worker_crashes_fail_only_that_trial():
    def objective(settings, steps):
        return os._exit(1) if settings["x"] == 0.5 else settings["x"]

    result = kerbsight.search(objective, SPACE, 4, workers=2)
    assert [trial.score is None for trial in result.trials] == [True, False, False, False]


def test_workers_exit_when_driver_is_killed(tmp_path):
    code = f"""
import kerbsight, os, pathlib, time
def objective(settings, steps):
    pathlib.Path({str(tmp_path)!r}, f"{{os.getpid()}}.call").write_text(str(os.getpid()))
    time.sleep(300)
kerbsight.search(objective, {SPACE}, workers=2)"""
    with subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.DEVNULL) as driver:
        wait_until(lambda: len(read_worker_pids(tmp_path)) == 2)
        driver.kill()
    wait_until(lambda: not filter_running_pids(read_worker_pids(tmp_path)))


def test_cluster_worker_crash_loses_no_trial(tmp_path):
    objective = make_recording_objective(tmp_path, crash_after_calls=5, worker_count=2)
    with start_cluster(tmp_path, worker_count=2) as (address, _):
        result = kerbsight.search(objective, SPACE, 6, 9, cluster=address)
    assert (tmp_path / "crashed").exists() and len(read_worker_pids(tmp_path)) == 2
    assert_tasks_ran_once(result, tmp_path)


def read_task_results(journal):
    """Return (trial number, steps, score) for each finished task. A kill may truncate the last line."""
    records = map(json.loads, journal.read_text().split("\n")[:-1])
    return [
        (record["trial_id"], record["step"], record["intermediate_value"])
        for record in records
        if "intermediate_value" in record
    ]


def test_killed_tune_resumes_on_cluster(cluster_address, synthetic_dataset, tmp_path):
    options = {"out": str(tmp_path / "run"), "cluster": cluster_address, "threads": 1, "device": "cpu"}
    arguments = options | {"epochs": 0.5, "settings": TINY_SETTINGS | {"search.budget": 3}}
    journal = tmp_path / "run/study.journal"
    code = f"import kerbsight; kerbsight.tune({str(synthetic_dataset)!r}, **{arguments})"
    with subprocess.Popen([sys.executable, "-c", code]) as driver:
        wait_until(lambda: journal.exists() and journal.read_text().count('"intermediate_value":') >= 2)
        driver.kill()
    assert not (tmp_path / "run/result.json").exists()
    results_before = read_task_results(journal)
    trials = kerbsight.tune(synthetic_dataset, resume=True, **options)["search"]["trials"]
    assert [trial["number"] for trial in trials] == list(range(len(trials))) and len(trials) >= 3
    assert None not in [trial["score"] for trial in trials]
    results = read_task_results(journal)
    assert results[: len(results_before)] == results_before and len(results) > len(results_before)
    assert len({(number, steps) for number, steps, _ in results}) == len(results), "a task was repeated"
    last_results = {number: (steps, score) for number, steps, score in results}
    assert last_results == {trial["number"]: (trial["steps"], trial["score"]) for trial in trials}


def test_scheduler_crash_raises_without_failing_trials(tmp_path, monkeypatch):
    history, tasks = SearchHistory(), iter([TrialTask(0, {"x": 0.5}, 1)])

    def submit_task(task):
        future = executor.submit(time.sleep, 60)
        scheduler.kill()
        return future

    with start_cluster(tmp_path, worker_count=1) as (address, scheduler):
        # The client tries to reconnect for this long.
        monkeypatch.setattr("kerbsight.hpo.executors.CONNECT_TIMEOUT_SECONDS", 3)
        with closing(DaskExecutor(address)) as executor:
            with pytest.raises(KerbsightError, match=f"lost the connection .* {address}.*`resume`"):
                run_trial_tasks(lambda: next(tasks, None), submit_task, history, executor)
            with pytest.raises(KerbsightError, match="lost the connection"):
                executor.submit(time.sleep, 0).result(60)
    assert list(history.running_tasks) == [0] and not history.results


def test_experiment_trains_on_cluster(cluster_address, synthetic_dataset, tmp_path):
    variants = [
        Variant(name, name, TINY_SETTINGS | {"model.name": "kerb-n"}, is_tuned=name == "tuned")
        for name in ("plain", "tuned")
    ]
    settings, options = {"train.epochs": 0.2, "search.budget": 1}, {"threads": 1, "device": "cpu"}
    with closing(DaskExecutor(cluster_address)) as executor:
        runner = ExperimentRunner(
            synthetic_dataset,
            tmp_path,
            None,
            range(2),
            executor,
            cluster_address,
            settings,
            options,
        )
        results = runner.run_variants(variants)
    assert results["plain"].search is None
    (trial,) = results["tuned"].search["trials"]
    plain_run = results["plain"].get_run_directory(0)
    assert trial["settings"].items() <= plain_run.read_manifest().settings.items()
    assert trial["steps"] == plain_run.read_result()["steps"] > 0
    assert trial["score"] is not None
    for name in ("plain", "tuned"):
        runs = [results[name].get_run_directory(seed) for seed in (0, 1)]
        assert [run.read_manifest().settings["seed"] for run in runs] == [0, 1]
        first, second = (load_file(run.weights_path)["heads.0.weight"] for run in runs)
        assert (first != second).any()


def test_invalid_cluster_address_raises_before_run_is_created(synthetic_dataset, tmp_path):
    with pytest.raises(KerbsightError, match="no Dask scheduler"):
        kerbsight.tune(synthetic_dataset, out=tmp_path / "run", cluster="nonsense://", settings=TINY_SETTINGS)
    assert not (tmp_path / "run").exists()
