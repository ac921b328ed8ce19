"""The components specific to BRPN. The contract of all models is in test_model_contract.py."""

import math
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torchvision.ops import roi_align

import kerbsight
from kerbsight.config.loader import resolve_settings
from kerbsight.config.presets import PRESETS
from kerbsight.config.schema import BrpnLossSettings
from kerbsight.data.loading.batch_loader import BatchLoader
from kerbsight.models.base import Targets
from kerbsight.models.brpn import svm
from kerbsight.models.brpn.loss import (
    compute_scaled_huber_loss,
    compute_weighted_cross_entropy,
    is_in_ignore_region,
)
from kerbsight.models.brpn.pooling import EnhancedPooling
from kerbsight.models.checkpoint import read_weights
from kerbsight.models.registry import build_detector
from kerbsight.structures.class_map import IGNORE_LABEL
from kerbsight.swarm import minimize
from kerbsight.training.optimizer import OptimizerGroup
from kerbsight.training.trainer import Trainer, TrainingBudget
from kerbsight.training.weight_init import create_initial_weights
from support import TINY_SETTINGS, make_training_image

CPU = torch.device("cpu")
IMAGES = [make_training_image((96, 64), (0, (8, 20, 44, 44)), (1, (64, 12, 76, 48)))]
SMALL_SETTINGS = TINY_SETTINGS | {"model.hidden": 16, "model.pool_channels": 2}


def make_trainer(overrides):
    settings = resolve_settings({"model.name": "brpn-lite"} | SMALL_SETTINGS | overrides)
    detector = build_detector(settings, 2, create_initial_weights(settings, "ab", IMAGES))
    return Trainer(detector, BatchLoader(IMAGES, settings), settings.train, CPU)


def make_circle_dataset(count):
    """Return 2D points and labels that are not linearly separable: positives lie in the unit circle."""
    points = np.random.default_rng(0).normal(size=(count, 2))
    return points, np.square(points).sum(axis=1) < 1


@pytest.mark.parametrize(
    ("settings", "weights"),
    [({"eta": 0}, (0, 0)), ({"eta": 2}, (-1.6, 1.6)), ({"eta": 2, "printed_signs": True}, (1.6, -1.6))],
)
def test_weighted_cross_entropy_matches_eq_6(settings, weights):
    actual = compute_weighted_cross_entropy(
        torch.full((2,), math.log(4)), torch.tensor([1.0, 0.0]), BrpnLossSettings(**settings)
    )
    expected = [-math.exp(weights[0]) * math.log(0.8), -math.exp(weights[1]) * math.log(0.2)]
    assert actual.tolist() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"lam": 1.5, "theta": 0.8}, pytest.approx([0.2, 1.5 * (4.8 - 1.2)])),
        ({}, [0.125, 2.5]),
        ({"lam": 0}, [0, 0]),
    ],
    ids=["scaled", "smooth-l1", "disabled"],
)
def test_scaled_huber_loss_matches_eq_9(settings, expected):
    errors = torch.tensor([0.5, -3.0])
    assert compute_scaled_huber_loss(errors, BrpnLossSettings(**settings)).tolist() == expected


def test_rois_are_ignored_above_half_coverage_or_if_empty():
    targets = Targets(torch.tensor([[0.0, 0, 10, 10]]), torch.tensor([IGNORE_LABEL]), torch.tensor([0]))
    rois = torch.tensor([[0.0, 4, 0, 14, 10], [0, 5, 0, 15, 10], [1, 0, 0, 10, 10], [0, 5, 5, 5, 9]])
    assert is_in_ignore_region(rois, targets).tolist() == [True, False, False, True]


def test_generation_count_matches_eq_4():
    assert [svm.compute_generation_count(progress) for progress in (0, 0.25, 0.9, 1)] == [100, 75, 10, 1]


def test_published_fitness_is_minimized_by_disabling_regression():
    """The errors are constant, yet GWO reduces the regression loss by over 99%."""
    errors = torch.linspace(-3, 3, 50)

    def compute_fitness(position):
        return (
            compute_scaled_huber_loss(errors, BrpnLossSettings(lam=position[0], theta=position[1]))
            .mean()
            .item()
        )

    best = minimize(compute_fitness, [(0.05, 2)] * 2, "gwo", population=6, iterations=20)
    assert best.x.tolist() == pytest.approx([0.05, 0.05], abs=0.01)
    assert best.fun < compute_fitness([1, 0.5]) / 100


def test_svm_module_matches_scikit_learn():
    points, is_object = make_circle_dataset(300)
    classifier, module = svm.fit_svm(points, is_object, np.log([30, 0.7])), svm.Svm(2)
    assert not module(torch.tensor(points)).any()
    module.load_state_dict(svm.convert_to_state_dict(classifier))
    np.testing.assert_allclose(module(torch.tensor(points)), classifier.decision_function(points), atol=1e-3)


def test_svm_samples_are_balanced():
    _, is_object = make_circle_dataset(2000)
    indices = svm.sample_balanced_indices(is_object)
    assert is_object[indices].sum() == (~is_object[indices]).sum() == svm.MAX_SAMPLES / 2


def test_svm_search_stops_at_target_auc(monkeypatch):
    points, is_object = make_circle_dataset(2000)
    indices = svm.sample_balanced_indices(is_object)
    fit, start = svm.fit_svm, np.log([0.01, 0.0001])
    monkeypatch.setattr(svm, "fit_svm", Mock(wraps=fit))
    log_parameters = svm.search_svm_hyperparameters(
        points[indices], is_object[indices], indices // 10, start, 100, target_auc=0.99
    )
    assert svm.fit_svm.call_count == svm.POPULATION_SIZE
    assert fit(points[indices], is_object[indices], log_parameters).score(points, is_object) > 0.9
    assert fit(points[indices], is_object[indices], start).score(points, is_object) < 0.7


def test_svm_search_rejects_large_dual_coefficients():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(svm.MAX_SAMPLES, 16))
    is_object, start = points[:, 0] + rng.normal(size=len(points)) > 0, np.log([4000, 0.00015])
    log_parameters = svm.search_svm_hyperparameters(
        points, is_object, np.arange(len(points)), start, 2, target_auc=1
    )
    before, after = (
        np.abs(svm.fit_svm(points, is_object, parameters).dual_coef_).sum()
        for parameters in (start, log_parameters)
    )
    assert after < svm.MAX_DUAL_COEFFICIENT_SUM and before > 3 * svm.MAX_DUAL_COEFFICIENT_SUM


def test_pooling_matches_the_published_order_of_operations():
    pooling = EnhancedPooling(resolve_settings({"model.name": "brpn-lite", "model.pools": [[10, 4]]}).model)
    features = torch.rand(1, 64, 8, 12, generator=torch.Generator().manual_seed(0))
    rois = torch.tensor([[0, 10.0, 8, 80, 40]])
    expected = pooling.reductions[0](roi_align(features, rois, (4, 10), 1 / 8, 1, aligned=True)).relu()
    torch.testing.assert_close(pooling(features, rois), expected.flatten(1))


def test_ema_update_preserves_a_fitted_svm():
    trainer = make_trainer({"model.classifier": "svm"})
    trainer.fit(TrainingBudget(max_steps=80, stop_step=45))
    fitted = {name: value.clone() for name, value in trainer.ema_model.proposer.svm.state_dict().items()}
    trainer._run_step(trainer._batch_loader.get_batch(0))
    assert fitted["weights"].any()
    torch.testing.assert_close(trainer.ema_model.proposer.svm.state_dict(), fitted, rtol=0, atol=0)


def test_every_loss_coefficient_changes_the_loss():
    def compute_total_loss(overrides):
        trainer = make_trainer(overrides)
        return sum(trainer.detector.compute_losses(*trainer.load_batch(0)).values()).item()

    cases = [{}, {"loss.printed_signs": True}, *({path: 1.7} for path in PRESETS["brpn"]["search.space"])]
    assert len({compute_total_loss(overrides) for overrides in cases}) == 5


def test_published_lr_drops_to_a_tenth_after_five_sevenths():
    optimizers = OptimizerGroup(make_trainer({}).detector, resolve_settings(PRESETS["brpn-voc"]).train)
    rates = [optimizers.update_schedule(progress, 0) or optimizers.lr for progress in (0, 0.71, 0.72, 1)]
    assert rates == pytest.approx([1e-3, 1e-3, 1e-4, 1e-4])


def test_roi_pool_model_exports_with_its_fitted_svm(synthetic_dataset, tmp_path):
    settings = SMALL_SETTINGS | {"model.roi_align": False}
    kerbsight.train(
        synthetic_dataset, model="brpn-lite", epochs=6, out=tmp_path, threads=1, settings=settings
    )
    assert read_weights(tmp_path / "model.safetensors")[0]["proposer.svm.weights"].any()
    image = synthetic_dataset / "training/image_2/000000.jpg"
    detect_settings = {"detect.confidence": 0.001}
    exported, expected = (
        kerbsight.load(tmp_path / f"model.{suffix}", settings=detect_settings)(image)
        for suffix in ("onnx", "safetensors")
    )
    np.testing.assert_allclose(exported.boxes[0], expected.boxes[0], atol=0.5)
