"""The translation of torch calls to ONNX. Whole detectors are exported in test_model_contract.py."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional

from kerbsight.config.loader import resolve_settings
from kerbsight.exporters import operators
from kerbsight.exporters.graph_builder import UnsupportedOperationError
from kerbsight.exporters.onnx_export import outputs_match
from kerbsight.exporters.tracing import trace_detector
from kerbsight.models.base import convert_to_nchw
from kerbsight.models.registry import build_detector
from support import TINY_SETTINGS


class FunctionDetector(nn.Module):
    """Applies `function` to (batch, 3, height, width) floats, and returns the result as both outputs."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, images):
        result = self.function(convert_to_nchw(images) / 32 - 4).flatten(1)[..., None]
        return result, result


def assert_export_matches(detector):
    """Compare at another batch size and image size than the trace's, and return the ONNX model."""
    model = trace_detector(detector.eval())
    onnx.checker.check_model(model)
    images = np.random.default_rng(0).integers(0, 256, (3, 96, 32, 3), dtype=np.uint8)
    actual = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"images": images})
    with torch.no_grad():
        for output, expected in zip(actual, detector(torch.from_numpy(images)), strict=True):
            np.testing.assert_allclose(output, expected.numpy(), rtol=1e-4, atol=1e-4)
    return model


def create_batch_norm():
    layer = nn.BatchNorm2d(3)
    for offset, values in enumerate((layer.weight, layer.bias, layer.running_mean, layer.running_var)):
        values.data = torch.tensor([0.5, 1, 2]) + offset
    return layer


FUNCTIONS = {
    "gelu": nn.GELU(),
    "hardswish": nn.Hardswish(),
    "hardsigmoid": nn.Hardsigmoid(),
    "leaky_relu": nn.LeakyReLU(0.2),
    "mish": nn.Mish(),
    "relu6": nn.ReLU6(),
    "tanh": lambda x: -(x.tanh() ** 2),
    "dropout": nn.Dropout(),
    "batch_norm": create_batch_norm(),
    "layer_norm": lambda x: functional.layer_norm(x.permute(0, 2, 3, 1), (3,), torch.arange(3.0)),
    "avg_pool": nn.AvgPool2d(3, 2, 1, count_include_pad=False),
    "max_pool": nn.MaxPool2d(3, 2, ceil_mode=True),
    "mean": lambda x: x * x.mean((2, 3), keepdim=True),
    "pad": lambda x: functional.pad(x, (1, 2, 3, 0), value=5),
    "split": lambda x: torch.cat(x.split(2, 1)[::-1], 1),
    "index": lambda x: x[:, None, -1, ..., 1::2],
    "in_place": lambda x: x.clone().relu_().add_(x),
    "size_arithmetic": lambda x: x[:, :, : x.size(2) // 2 - 1, 100 - 3 * x.shape[3] % 7 - 93 :] * x.shape[0],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_translation_matches_torch(name):
    assert_export_matches(FunctionDetector(FUNCTIONS[name]))


def test_batch_norm_is_fused_without_changing_other_uses_of_the_convolution():
    conv, norm = nn.Conv2d(3, 3, 3), create_batch_norm().eval()
    model = assert_export_matches(FunctionDetector(lambda x: norm(features := conv(x)) + features))
    assert "BatchNormalization" not in {node.op_type for node in model.graph.node}


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.cumsum(1),
        lambda x: x.add(x, alpha=2),
        lambda x: x * x.max().item(),
        lambda x: x * (x.shape[2] / 2),
        lambda x: functional.avg_pool2d(x, x.shape[2:]),
        lambda x: torch.zeros(1, 3, 64, 96).add_(x),
    ],
    ids=["function", "argument", "value", "size_ratio", "size_attribute", "in_place_constant"],
)
def test_an_untranslatable_call_is_rejected(function):
    with pytest.raises(UnsupportedOperationError):
        trace_detector(FunctionDetector(function))


def test_an_untranslatable_backbone_is_exported_by_torch():
    class PoolingNetwork(nn.Module):
        def forward(self, images):
            pooled = [functional.max_pool2d(images[:, :1], 2**level).sin() for level in range(1, 6)]
            return [level.repeat(1, width, 1, 1) for level, width in zip(pooled, widths, strict=True)]

    detector = build_detector(resolve_settings({"model.name": "kerb-n"} | TINY_SETTINGS), 2)
    widths = detector.backbone.network.feature_info.channels()
    detector.backbone.network = PoolingNetwork()
    assert "sin" not in operators.TRANSLATIONS
    assert "Sin" in {node.op_type for node in assert_export_matches(detector).graph.node}


@pytest.mark.parametrize("is_two_stage", [False, True])
@pytest.mark.parametrize(("box_error", "score_error"), [(1, 0), (0, 0.01)])
def test_the_parity_check_rejects_small_errors(is_two_stage, box_error, score_error):
    boxes, scores = np.arange(0.0, 200, 5).reshape(1, 10, 4), np.full((1, 10, 3), 0.5)
    assert outputs_match((boxes, scores), (boxes, scores), is_two_stage)
    assert not outputs_match((boxes + box_error, scores + score_error), (boxes, scores), is_two_stage)
