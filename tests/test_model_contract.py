"""The contract of every model in MODELS: it trains, reloads, exports and runs in every backend."""

from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from torchvision.ops import box_iou

import kerbsight
from kerbsight.config.loader import flatten_settings, resolve_settings
from kerbsight.config.presets import MODELS, PRESETS
from kerbsight.data.loading.batch_loader import Batch
from kerbsight.exporters.quantization import quantize_model
from kerbsight.inference.backends.pytorch import TorchBackend
from kerbsight.inference.predictor import Predictor
from kerbsight.models.base import Detector, Targets
from kerbsight.models.checkpoint import save_weights
from kerbsight.models.registry import build_detector
from kerbsight.models.runtime import select_device
from kerbsight.storage.model_metadata import ModelMetadata
from kerbsight.structures.class_map import IGNORE_LABEL
from kerbsight.structures.input_layout import Band, ResizeLayout
from kerbsight.training.trainer import Trainer, TrainingBudget, convert_to_tensors
from kerbsight.training.weight_init import create_initial_weights
from kerbsight.utils.image_io import write_image
from support import make_sample, make_training_image

CPU = torch.device("cpu")
IMAGE_SIZE = (96, 64)
IMAGES = [
    make_training_image(IMAGE_SIZE, (0, (8, 20, 44, 44)), (1, (64, 12, 76, 48))),
    make_training_image(IMAGE_SIZE, (1, (10, 30, 18, 54)), (2, (50, 8, 78, 40))),
    make_training_image(IMAGE_SIZE, (0, (4, 6, 92, 58))),
    make_training_image(IMAGE_SIZE, (2, (30, 24, 44, 42)), (0, (66, 40, 86, 54))),
]
BATCH = Batch(
    images=np.stack([image.load_pixels() for image in IMAGES]),
    boxes=np.concatenate([image.boxes for image in IMAGES]).astype(np.float32),
    labels=np.concatenate([image.labels for image in IMAGES]),
    batch_indices=np.repeat(np.arange(len(IMAGES)), [len(image.labels) for image in IMAGES]),
)
NARROW_BRPN = {"model.channels": 32, "model.pool_channels": 4, "model.hidden": 64}
NARROW_OVERRIDES = {
    "kerb-s": {"model.channels": 32},
    "kerb-l": {"model.channels": 32, "train.lr": 0.003},
    "gyolo-s": {"model.width": 0.15},
    "gyolo-n": {"model.width": 0.125},
    "yolo5-s": {"model.width": 0.125},
    "brpn-lite": NARROW_BRPN,
    "faster-rcnn": NARROW_BRPN,
    "brpn-vgg16": NARROW_BRPN | {"model.hidden": 128, "train.lr": 0.002},
}
"""The same layers with fewer channels. The default model keeps its size."""


class ConstantBatchLoader:
    steps_per_epoch = 1
    hard_negatives = None

    def get_batch(self, step):
        return BATCH


class TrainedModel(NamedTuple):
    detector: Detector
    predictor: Predictor
    weights_path: Path


@pytest.fixture(scope="module", autouse=True)
def narrow_backbones():
    """Reduce the channels of VGG-16, ResNet-18 and ConvNeXt, which no setting controls."""
    vgg_layers = [layer if layer == "M" else layer // 8 for layer in timm.models.vgg.cfgs["vgg16"]]
    create_resnet = partial(timm.models.resnet._create_resnet, channels=(16, 32, 48, 64))
    create_convnext = timm.models.convnext._create_convnext

    def create_narrow_convnext(*arguments, **options):
        return create_convnext(*arguments, **options | {"depths": (1, 1, 1, 1), "dims": (16, 32, 48, 64)})

    with (
        patch.object(timm.models.convnext, "_create_convnext", create_narrow_convnext),
        patch.dict(timm.models.vgg.cfgs, vgg16=vgg_layers),
        patch.object(timm.models.resnet, "_create_resnet", create_resnet),
    ):
        yield


@pytest.fixture(scope="module", params=MODELS)
def settings(request):
    overrides = {"model.name": request.param} | NARROW_OVERRIDES.get(request.param, {})
    if "model.pretrained" in flatten_settings(resolve_settings(overrides)):
        overrides["model.pretrained"] = False
    return resolve_settings(overrides)


@pytest.fixture(scope="module")
def untrained_detector(settings):
    return build_initial_detector(settings)


@pytest.fixture(scope="module")
def trained_model(settings, tmp_path_factory):
    trainer = Trainer(
        build_initial_detector(settings), ConstantBatchLoader(), settings.train, select_device("auto")
    )
    trainer.fit(TrainingBudget(max_steps=120))
    metadata = ModelMetadata(
        classes=("a", "b", "c"),
        input_size=96,
        frame_size=IMAGE_SIZE,
        detect=settings.detect,
        model=dict(settings.model),
    )
    predictor = Predictor(TorchBackend(trainer.ema_model, CPU), metadata)
    weights_path = tmp_path_factory.mktemp("model") / "model.safetensors"
    save_weights(weights_path, trainer.ema_model.state_dict(), metadata)
    return TrainedModel(trainer.ema_model, predictor, weights_path)


@pytest.fixture(scope="module")
def onnx_path(trained_model):
    return Path(kerbsight.export(trained_model.weights_path, threads=1)["onnx"])


def build_initial_detector(settings):
    return build_detector(settings, 3, create_initial_weights(settings, "abc", IMAGES))


def compute_losses(detector, *objects):
    """Return the loss terms for the first image, labeled with `objects` of (label, box)."""
    boxes = torch.tensor([box for _, box in objects], dtype=torch.float32).reshape(-1, 4)
    labels = torch.tensor([label for label, _ in objects], dtype=torch.long)
    images = torch.from_numpy(BATCH.images[:1])
    return detector.compute_losses(images, Targets(boxes, labels, torch.zeros_like(labels)))


def compute_total_loss(detector, *objects):
    return sum(compute_losses(detector, *objects).values())


def iter_input_batches():
    for shape in [(1, 64, 96, 3), (1, 160, 32, 3), (2, 32, 160, 3)]:
        # Noise prevents score ties between identical patches, where either proposal would be correct.
        noise = np.random.default_rng(0).integers(0, 16, shape, dtype=np.uint8)
        yield np.resize(BATCH.images[0], shape) ^ noise


def assert_outputs_close(actual, expected, is_two_stage):
    """Compare every candidate. The tolerances are this test's, independent of the exporter's check."""
    for boxes, scores, expected_boxes, expected_scores in zip(*actual, *expected, strict=True):
        if is_two_stage:
            # Padding rows have arbitrary boxes and zero scores.
            boxes, scores = boxes[scores.any(axis=1)], scores[scores.any(axis=1)]
            is_present = expected_scores.any(axis=1)
            expected_boxes, expected_scores = expected_boxes[is_present], expected_scores[is_present]
            assert len(boxes) == len(expected_boxes) > 0
            # Rounding decides the order of proposals with nearly equal scores.
            rows, expected_rows = np.hstack([boxes, scores]), np.hstack([expected_boxes, expected_scores])
            order = linear_sum_assignment(cdist(expected_rows, rows))[1]
            boxes, scores = boxes[order], scores[order]
        np.testing.assert_allclose(boxes, expected_boxes, rtol=1e-3, atol=0.5)
        np.testing.assert_allclose(scores, expected_scores, rtol=0, atol=1e-3)


def test_model_overfits_one_batch(trained_model):
    predictor = trained_model.predictor.with_settings(confidence=0.05)
    for image in IMAGES:
        detections = predictor(image.load_pixels())[: len(image.boxes)]
        ious, matched_indices = box_iou(torch.tensor(image.boxes), torch.tensor(detections.boxes)).max(dim=1)
        assert ious.min() > 0.75
        assert detections.labels[matched_indices.numpy()].tolist() == image.labels.tolist()


def test_reloaded_model_has_identical_outputs(trained_model):
    reloaded = kerbsight.load(trained_model.weights_path, device="cpu", threads=1)
    for images in iter_input_batches():
        np.testing.assert_equal(reloaded.backend(images), trained_model.predictor.backend(images))


def test_exported_model_matches_torch(trained_model, onnx_path):
    exported = kerbsight.load(onnx_path, threads=1)
    is_two_stage = trained_model.detector.has_data_dependent_outputs
    for images in iter_input_batches():
        (boxes, scores), expected = exported.backend(images), trained_model.predictor.backend(images)
        assert_outputs_close((boxes, scores), expected, is_two_stage)
        with pytest.raises(AssertionError):
            assert_outputs_close((boxes + 1, scores), expected, is_two_stage)


@pytest.mark.parametrize("settings", ["kerb-n", "gyolo-n", "brpn-lite"], indirect=True)  # one per family
@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_backends_agree_in_one_and_two_passes(trained_model, onnx_path, precision, tmp_path):
    metadata, image = trained_model.predictor.metadata, next(iter_input_batches())[0]
    paths = {"torch": trained_model.weights_path, "onnxruntime": onnx_path, "openvino": onnx_path}
    if precision == "int8":
        write_image(tmp_path / "0.png", image)
        int8_path, sample = tmp_path / "int8.onnx", make_sample(name=tmp_path / "0")
        int8_path.write_bytes(quantize_model(onnx_path.read_bytes(), metadata, [sample]))
        paths = {"onnxruntime": int8_path, "openvino": int8_path}
    if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        paths["cuda"] = paths["onnxruntime"]
    predictors = [kerbsight.load(path, backend=name, threads=1) for name, path in paths.items()]
    assert {predictor.metadata.precision for predictor in predictors} == {precision}
    box_tolerance, score_tolerance = (0.01, 1e-3) if precision == "fp32" else (2, 0.1)
    for band in (None, Band(top=0.1, bottom=0.9, zoom=1)):
        variant = metadata.model_copy(update={"band": band})
        assert isinstance(variant.get_layout(IMAGE_SIZE), ResizeLayout) == (band is None)
        expected, *results = (
            Predictor(predictor.backend, variant).with_settings(confidence=0.01)(image)
            for predictor in predictors
        )
        expected = expected[:2]
        assert len(expected)
        for actual in results:
            is_other_class = expected.labels[:, None] != actual.labels
            matches = actual[np.where(is_other_class, np.inf, cdist(expected.boxes, actual.boxes)).argmin(1)]
            np.testing.assert_allclose(matches.boxes, expected.boxes, atol=box_tolerance)
            np.testing.assert_allclose(matches.scores, expected.scores, atol=score_tolerance)
            np.testing.assert_equal(matches.labels, expected.labels)


def test_image_without_objects_has_a_finite_positive_loss(untrained_detector):
    loss = compute_total_loss(untrained_detector)
    assert loss.isfinite() and loss > 0


def test_ignore_regions_are_excluded_from_the_loss(untrained_detector):
    assert compute_total_loss(untrained_detector, (IGNORE_LABEL, (0, 0, *IMAGE_SIZE))) == 0
    partial_loss = compute_total_loss(untrained_detector, (IGNORE_LABEL, (0, 0, 32, 64)))
    assert 0 < partial_loss < compute_total_loss(untrained_detector)


def test_narrow_box_has_a_positive_sample(untrained_detector):
    assert compute_losses(untrained_detector, (0, (30.5, 20, 33.5, 40)))["box"] > 0


def test_padded_targets_change_no_loss():
    detector = build_initial_detector(resolve_settings({"model.name": "kerb-n", "model.pretrained": False}))
    images, targets = convert_to_tensors(BATCH, CPU)
    torch.testing.assert_close(
        detector.compute_losses(images, targets.pad_rows(200)), detector.compute_losses(images, targets)
    )


def test_gyolo_s_is_near_its_baselines_seven_million_parameters():
    def count_parameters(overrides):
        return sum(weight.numel() for weight in build_detector(resolve_settings(overrides), 3).parameters())

    baseline_count = count_parameters({"model.name": "yolo5-s"})
    assert baseline_count == pytest.approx(7e6, abs=1e5)
    assert count_parameters(PRESETS["wog-yolo"]) == pytest.approx(baseline_count, rel=0.05)
