import json
import logging
import re
from importlib.metadata import version
from types import SimpleNamespace
from typing import get_args
from unittest.mock import Mock

import pytest
import yaml
from typer.testing import CliRunner

from kerbsight.cli.formatting import format_comparison_result
from kerbsight.cli.main import app
from kerbsight.config.schema import SearchMethod
from kerbsight.data.synthetic import write_synthetic_dataset
from kerbsight.evaluation import band_evaluation
from kerbsight.inference import latency
from support import TINY_SETTINGS, run_python

CLI_WITH_BLOCKED_IMPORTS = """
import sys
sys.modules.update(dict.fromkeys(sys.argv.pop(1).split(",")))
from kerbsight.cli.main import app
app()
"""


def invoke_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def invoke_json(*arguments):
    result = invoke_cli(*arguments, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def test_version_flag_prints_the_installed_version():
    assert invoke_cli("--version").stdout == f"kerbsight {version('kerbsight')}\n"


@pytest.fixture(scope="module")
def train_result(synthetic_dataset, tmp_path_factory):
    directory = tmp_path_factory.mktemp("cli")
    config = directory / "tiny.yaml"
    config.write_text(yaml.safe_dump(TINY_SETTINGS))
    options = ["--config", config, "--batch", 6, "--set", "train.epochs=1", "--out", directory / "run"]
    return invoke_json("train", synthetic_dataset, *options)


@pytest.fixture(scope="module")
def export_result(train_result, tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "car.onnx"
    return invoke_json("export", "--model", train_result["run"], "--conf", 0.123, "--out", path)


def test_train_applies_its_options(train_result):
    assert train_result["steps"] == 4


def test_eval_repeats_the_training_metrics(synthetic_dataset, train_result):
    options = ["--model", train_result["run"], "--split", "val", "--protocol", "kitti"]
    result = invoke_json("eval", synthetic_dataset, *options)
    assert (result["map"], result["classes"]) == (train_result["map"], train_result["classes"])


def test_eval_prints_the_metric_name(synthetic_dataset, train_result):
    result = invoke_cli("eval", synthetic_dataset, "--model", train_result["run"], "--protocol", "paper")
    assert "mAP at IoU 0.5" in result.stdout


def test_resuming_a_finished_run_prints_its_result(synthetic_dataset, train_result):
    result = invoke_cli("train", synthetic_dataset, "--out", train_result["run"], "--resume")
    assert "Mean moderate R40" in result.stdout


def test_export_stores_conf_for_all_classes(export_result):
    settings = export_result["card"]["detect"]
    assert (settings["confidence"], settings["class_confidence"]) == (0.123, {})


def test_detect_runs_the_exported_model(synthetic_dataset, export_result, tmp_path):
    options = ["--model", export_result["onnx"], "--out", tmp_path, "--no-draw"]
    assert invoke_json("detect", synthetic_dataset / "training/image_2", *options)["frames"] == 30


@pytest.mark.parametrize(("confidence", "expected_count"), [(0, 5), (1, 0)])
def test_detect_applies_conf(synthetic_dataset, one_epoch_run, tmp_path, confidence, expected_count):
    image = synthetic_dataset / "training/image_2/000000.jpg"
    result = invoke_json("detect", image, "--model", one_epoch_run, "--conf", confidence, "--out", tmp_path)
    assert result["detections"] == expected_count


def test_eval_includes_the_band_coverage_note(synthetic_dataset, one_epoch_run, monkeypatch):
    monkeypatch.setattr(band_evaluation, "describe_band_coverage", lambda predictor, evaluation: ["coverage"])
    assert invoke_json("eval", synthetic_dataset, "--model", one_epoch_run)["notes"][-1] == "coverage"


def test_demo_writes_all_outputs(tmp_path, monkeypatch):
    def write_small_dataset(directory, sequence_count, **options):
        return write_synthetic_dataset(directory, sequence_count=min(sequence_count, 10), **options)

    monkeypatch.setattr("kerbsight.pipelines.demo.write_synthetic_dataset", write_small_dataset)
    settings = TINY_SETTINGS | {"train.epochs": 0.1}
    assignments = [f"--set={name}={value}" for name, value in settings.items()]
    result = invoke_cli("demo", "--out", tmp_path / "demo", *assignments)
    assert "synthetic" in result.stdout and "Mean moderate R40" in result.stdout
    assert (tmp_path / "demo/run/model.onnx").exists()
    assert len(list((tmp_path / "demo/pictures").glob("*.jpg"))) == 8


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "nowhere"], "nowhere: no such file or directory"),
        (["train", ".", "--set", "train.epoch=1"], "nearest is 'train.epochs'"),
        (["tune", ".", "--resume"], "--resume needs --out"),
        (["train", "."], "contains no labels of a known format"),
        (["eval", ".", "--protocol", "kiti"], "nearest is 'kitti'"),
        (["detect", "nothing.jpg", "--model", "kerb-n"], "no such file"),
        (["export", "--model", "kerb-s"], "untrained"),
    ],
)
def test_invalid_input_fails_cleanly(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = invoke_cli(*arguments, "--json")
    assert result.exit_code == 1
    assert message in result.stderr and result.stderr.count("\n") == 1
    assert message in json.loads(result.stdout)["error"]
    assert not list(tmp_path.iterdir())


def test_parameters_in_logs_and_notes_become_flags(monkeypatch):
    message = "`max_latency`, `settings`, `data`, `other`"

    def tune(data, **options):
        logging.getLogger("kerbsight.tuning").warning(message)
        return {"notes": [message]}

    monkeypatch.setattr("kerbsight.tune", tune)
    result = invoke_cli("tune", ".", "--json")
    expected = "--max-latency, --set, DATA, `other`"
    assert (result.stderr, json.loads(result.stdout)["notes"]) == (f"{expected}\n", [expected])


@pytest.mark.parametrize(
    ("package", "hint"), [("torch", "kerbsight[train]"), ("distributed", "kerbsight[cluster]")]
)
def test_missing_optional_package_gets_an_install_hint(package, hint, monkeypatch):
    monkeypatch.setattr("kerbsight.tune", Mock(side_effect=ModuleNotFoundError(name=package)))
    assert hint in invoke_cli("tune", ".").stderr


def test_other_import_errors_propagate(monkeypatch):
    monkeypatch.setattr("kerbsight.tune", Mock(side_effect=ModuleNotFoundError(name="kerbsight.moved")))
    with pytest.raises(ModuleNotFoundError):
        invoke_cli("tune", ".")


def test_table_is_aligned_literal_text():
    name = "[bold]:car:[/]" + "x" * 200
    row = {"map": 5.0, "difference": 0.0, "interval": [0, 0], "verdict": "baseline"}
    rows = [row | {"run": name}, row | {"run": "b", "map": 12.5, "verdict": "better"}]
    text = format_comparison_result({"runs": rows, "headline": "mAP", "resampled": "images", "notes": []})
    assert text.splitlines()[:3] == [
        f"{'':{len(name)}}  score  difference    95% interval   verdict",
        f"{name}   5.00        0.00  +0.00 to +0.00  baseline",
        f"{'b':{len(name)}}  12.50        0.00  +0.00 to +0.00    better",
    ]


def test_tune_help_lists_every_search_method():
    assert set(get_args(SearchMethod)) <= set(re.findall(r"\w+", invoke_cli("tune", "--help").stdout))


def test_help_loads_no_heavy_library():
    result = run_python(CLI_WITH_BLOCKED_IMPORTS, "torch,numpy,cv2,onnxruntime", "train", "--help")
    assert "--resume" in result.stdout, result.stderr


def test_bench_reports_percentiles_without_the_warm_up(synthetic_dataset, one_epoch_run, monkeypatch):
    durations = [9.0] * latency.WARMUP_ITERATIONS + [milliseconds / 1000 for milliseconds in range(21, 0, -1)]
    readings = (reading for duration in durations for reading in (0.0, duration))
    with monkeypatch.context() as patch:
        patch.setattr(latency, "time", SimpleNamespace(perf_counter=lambda: next(readings)))
        result = invoke_json(
            "bench", one_epoch_run, "--frames", 21, "--source", synthetic_dataset / "training/image_2"
        )
    assert result["milliseconds"] == {"p50": 11, "p90": 19, "p99": 20.8, "max": 21}
    assert result["fps"] == round(1000 / 11, 2)


def test_bench_defaults_to_the_training_image_size(one_epoch_run):
    assert "640x192" in invoke_cli("bench", one_epoch_run, "--frames", 1).stdout
