"""Runs on the synthetic dataset, as each released format stored them. The fixture files never change."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

import kerbsight
from kerbsight.config.loader import flatten_settings, resolve_settings
from kerbsight.data.synthetic import render_street_scene
from kerbsight.hpo.journal import JournalHistory
from kerbsight.models.checkpoint import load_detector, read_metadata, read_weights, save_weights
from kerbsight.storage.migrations import migrate_trial
from kerbsight.storage.run_directory import RunDirectory
from kerbsight.tuning.search_space import build_search_space

STORED = Path(__file__).parent / "stored"


@pytest.fixture(params=sorted(STORED.iterdir()), ids=lambda path: path.name)
def run(request, tmp_path):
    return RunDirectory(shutil.copytree(request.param, tmp_path / "run"))


def test_the_stored_weights_match_the_stored_onnx_model(run):
    images = render_street_scene(160, 64)[None]
    expected, actual = (
        kerbsight.load(path, device="cpu").backend(images) for path in (run.onnx_path, run.weights_path)
    )
    order = np.arange(actual[0].shape[1])
    if load_detector(run.weights_path)[0].has_data_dependent_outputs:
        # Rounding decides the order of proposals with nearly equal scores.
        order = linear_sum_assignment(cdist(expected[0][0], actual[0][0]))[1]
    np.testing.assert_allclose(actual[0][:, order], expected[0], atol=0.01)
    np.testing.assert_allclose(actual[1][:, order], expected[1], rtol=1e-3)


def read_trials(run):
    settings = resolve_settings(run.read_manifest().settings)
    space = build_search_space(settings, read_metadata(run.weights_path))
    return JournalHistory(run.journal_path, space).list_trials()


def test_stored_settings_resolve_unchanged(run):
    stored = run.read_manifest().settings
    assert flatten_settings(resolve_settings(stored)).items() >= stored.items()


def test_the_stored_journal_matches_the_stored_result(run):
    assert [vars(trial) for trial in read_trials(run)] == run.read_result()["search"]["trials"]


def test_a_stored_run_can_be_compared(run):
    assert kerbsight.compare([run.path] * 2)["runs"][1]["difference"] == 0


def test_a_stored_run_can_be_reported(run, synthetic_dataset):
    assert Path(kerbsight.report(run.path, data=synthetic_dataset)["files"][0]).exists()


def test_a_stored_model_loads_with_its_original_settings(run):
    settings, predictor = resolve_settings(run.read_manifest().settings), kerbsight.load(run.path)
    assert predictor.metadata.model == settings.model.model_dump(mode="json")
    assert predictor.settings == settings.detect
    assert settings.detect.vote == (run.read_manifest().format > 1)


def test_fine_tuning_preserves_the_stored_architecture(run, synthetic_dataset, tmp_path):
    kerbsight.train(synthetic_dataset, model=run.path, out=tmp_path / "tuned", epochs=0.1, threads=1)
    assert kerbsight.load(tmp_path / "tuned").metadata.model == kerbsight.load(run.path).metadata.model


@pytest.mark.parametrize(
    ("model_format", "expected_name"), [(1, "heads.0.weight"), (2, "head.weight"), (3, "head.weight")]
)
def test_only_format_1_weights_are_renamed(model_format, expected_name, tmp_path):
    metadata = read_metadata(STORED / "format-3/model.safetensors")
    metadata = metadata.model_copy(update={"format": model_format})
    save_weights(tmp_path / "model.safetensors", {"head.weight": torch.zeros(1)}, metadata)
    assert list(read_weights(tmp_path / "model.safetensors")[0]) == [expected_name]


def test_only_format_1_trials_are_migrated():
    assert migrate_trial({"steps": 6}, 2, 0.5, format=1) == {"steps": 6, "results": [[2, 6, 0.5]]}
    assert migrate_trial({"steps": 6}, 2, 0.5, format=2) == {"steps": 6}


def test_an_upgraded_journal_reopens_with_the_same_trials(run):
    expected_trials = read_trials(run)
    assert expected_trials and read_trials(run) == expected_trials


def test_a_newer_format_is_rejected(run):
    path = run.path / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    with pytest.raises(kerbsight.KerbsightError, match="newer kerbsight"):
        run.read_manifest()


@pytest.mark.parametrize(
    "stored", sorted(STORED.with_name("stored-unfinished").iterdir()), ids=lambda path: path.name
)
def test_an_unfinished_run_resumes(stored, synthetic_dataset, tmp_path):
    run = RunDirectory(shutil.copytree(stored, tmp_path / "run"))
    command = getattr(kerbsight, run.read_manifest().command)
    result = command(synthetic_dataset, out=run.path, resume=True, threads=1)
    assert result["steps"] == 6
    if "search" in result:
        trials = result["search"]["trials"]
        assert [trial["steps"] for trial in trials] == [6] * 6
        journal = (stored / "study.journal").read_text()
        assert all(str(trial["settings"]["train.lr"]) in journal for trial in trials[:4])


@pytest.mark.parametrize("name", ["format-1", "format-2", "format-3"])
def test_an_unfinished_fixture_was_interrupted_during_training(name):
    run = RunDirectory(STORED.with_name("stored-unfinished") / name)
    step_count, _ = load_file(run.find_latest_weights())["training/position"]
    assert 0 < step_count < 6
