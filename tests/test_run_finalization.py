"""A finished run's thresholds, validation curve and diagnosis."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import kerbsight
from kerbsight.config.schema import DetectSettings
from kerbsight.evaluation.average_precision import MatchResults
from kerbsight.evaluation.operating_point import fit_thresholds
from kerbsight.pipelines.options import TrainOptions
from kerbsight.training.diagnosis import diagnose_run


def make_match_results(true_scores, false_scores, object_count):
    scores = np.array([*true_scores, *false_scores])
    order = np.argsort(-scores)
    is_true = (order < len(true_scores))[:, None]
    return MatchResults(scores[order], order, is_true, np.ones_like(is_true), np.zeros(object_count, int))


LOW_SCORES = make_match_results([0.2] * 12, [0.1] * 30, 12)
HIGH_SCORES = make_match_results([0.8] * 12, [0.6] * 30, 12)


def test_each_class_gets_the_threshold_between_its_true_and_false_positives():
    settings = fit_thresholds(DetectSettings(), {"low": LOW_SCORES, "high": HIGH_SCORES})
    assert settings.class_confidence == pytest.approx({"low": 0.15, "high": 0.7}, abs=0.002)


def test_a_rare_class_takes_the_pooled_threshold():
    settings = fit_thresholds(DetectSettings(), {"low": LOW_SCORES, "rare": make_match_results([0.9], [], 1)})
    assert "rare" not in settings.class_confidence
    assert 0.1 < settings.confidence <= 0.2


def test_a_users_class_threshold_is_kept():
    settings = fit_thresholds(DetectSettings(class_confidence={"LOW": 0.5}), {"low": LOW_SCORES})
    assert settings.class_confidence == {"LOW": 0.5}


def test_no_true_positive_leaves_the_default_threshold():
    assert fit_thresholds(DetectSettings(), {"a": make_match_results([], [0.1], 20)}) == DetectSettings()


@pytest.mark.parametrize("options", [{"settings": {"detect.confidence": 0.5}}, {"preset": "wog-yolo"}])
def test_a_users_confidence_disables_threshold_fitting(options):
    assert not TrainOptions(**options).resolve_settings().train.fit_thresholds


def test_both_model_files_hold_the_reported_thresholds(converged_run):
    reported = list(json.loads((converged_run / "result.json").read_text())["confidence"].values())
    assert reported != [DetectSettings().confidence] * 3
    for name in ("model.onnx", "model.safetensors"):
        assert kerbsight.load(converged_run / name).thresholds == pytest.approx(reported)


def test_the_validation_curve_spans_the_run(converged_run):
    curve = json.loads((converged_run / "analysis.json").read_text())["validation"]
    assert (curve["epoch"][0], curve["epoch"][-1]) == (0, 100)
    assert curve["map"][-1] > curve["map"][0] + 5
    assert "Validation mAP by epoch" in (converged_run / "report.html").read_text()


def test_weights_that_training_made_worse_are_not_kept(synthetic_dataset, converged_run, tmp_path):
    settings = {"train.lr": 0.5, "train.batch": 2, "train.warmup_epochs": 0}
    result = kerbsight.train(
        synthetic_dataset, model=converged_run, out=tmp_path / "run", epochs=1, settings=settings
    )
    assert "the weights of epoch 0.0 are kept" in result["diagnosis"][0]
    torch.testing.assert_close(
        *(load_file(run / "model.safetensors") for run in (tmp_path / "run", converged_run))
    )


@pytest.mark.parametrize(
    ("step_count", "curve", "training_map", "object_count", "expected"),
    [
        (1000, [0, 40, 50, 52], 60, 500, []),
        (30, [0, 99], 99, 500, []),
        (30, [0, 10], 10, 500, ["The run was too short"]),
        (1000, [0, 10, 20, 40], 45, 500, ["The run was too short"]),
        (1000, [0, 40, 50, 50], 95, 500, ["The model overfitted"]),
        (1000, [0, 40, 50, 52], 60, 12, ["Too few labels"]),
    ],
)
def test_the_diagnosis_names_what_limited_the_run(step_count, curve, training_map, object_count, expected):
    messages = diagnose_run(step_count, curve, training_map, None, {"Car": object_count})
    assert [message.partition(":")[0] for message in messages] == expected
