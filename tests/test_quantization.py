import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import kerbsight
from kerbsight import KerbsightError
from kerbsight.data.formats.registry import load_dataset
from kerbsight.data.synthetic import render_street_scene
from kerbsight.exporters import quantization
from kerbsight.exporters.activations import compute_activations
from kerbsight.exporters.convolutions import find_convolutions
from kerbsight.exporters.equalization import equalize_channels
from kerbsight.exporters.normalization_folding import fold_input_normalization
from kerbsight.exporters.onnx_export import serialize_with_metadata
from kerbsight.exporters.weight_rounding import round_weights
from kerbsight.inference.backends.onnx_runtime import load_onnx_predictor
from kerbsight.inference.preprocessing import preprocess_image
from kerbsight.pipelines import export as export_pipeline
from kerbsight.utils.image_io import read_image
from onnx_runtimes import RUNTIMES, assert_tensorrt_rules
from support import make_sample

UNFOLDED_MODEL = Path(__file__).parent / "stored/format-1/model.onnx"


@pytest.fixture(scope="module")
def int8_export(synthetic_dataset, converged_run, tmp_path_factory):
    directory = tmp_path_factory.mktemp("int8")
    return kerbsight.export(converged_run, int8=True, data=synthetic_dataset, out=directory)


def test_int8_export_reports_both_map_values(synthetic_dataset, converged_run, int8_export):
    assert int8_export["int8"]["map"] == kerbsight.eval(synthetic_dataset, int8_export["onnx"])["map"]
    assert int8_export["int8"]["fp32_map"] == kerbsight.eval(synthetic_dataset, converged_run)["map"]


def test_int8_retains_the_accuracy(synthetic_dataset, converged_run, int8_export):
    fp32_map, int8_map = (
        kerbsight.eval(synthetic_dataset, model, split="train", protocol="paper")["map"]
        for model in (converged_run, int8_export["onnx"])
    )
    assert int8_map > 0.9 * fp32_map > 20


def test_int8_export_has_quantized_weights(int8_export):
    assert int8_export["card"]["precision"] == "int8"
    weights = onnx.load(int8_export["onnx"]).graph.initializer
    types = {weight.data_type for weight in weights if len(weight.dims) == 4}
    assert types == {onnx.TensorProto.INT8, onnx.TensorProto.FLOAT}


def test_a_symmetric_end_to_end_export_meets_the_tensorrt_import_rules(
    synthetic_dataset, converged_run, tmp_path, monkeypatch
):
    evaluate, evaluations = export_pipeline.evaluate_predictor, []
    monkeypatch.setattr(
        export_pipeline, "evaluate_predictor", lambda *args: evaluations.append(1) or evaluate(*args)
    )
    options = {"int8": True, "symmetric": True, "resolution": "320x96", "end_to_end": True}
    result = kerbsight.export(converged_run, data=synthetic_dataset, out=tmp_path, threads=1, **options)
    assert_tensorrt_rules(result["onnx"])
    assert "QuantizeLinear" in {node.op_type for node in onnx.load(result["onnx"]).graph.node}
    assert len(evaluations) == 2


@pytest.fixture(scope="module")
def bundled_export(tmp_path_factory):
    return Path(
        kerbsight.export("kerb-n", out=tmp_path_factory.mktemp("bundled"), imgsz=416, threads=1)["onnx"]
    )


def test_other_runtimes_return_the_same_int8_candidates(bundled_export, tmp_path):
    metadata, path = load_onnx_predictor(bundled_export, 1).metadata, tmp_path / "int8.onnx"
    sample = replace(make_sample(), path=Path(__file__).parents[1] / "docs/images/highway.jpg")
    path.write_bytes(quantization.quantize_model(bundled_export.read_bytes(), metadata, [sample]))
    images = preprocess_image(read_image(sample.path), metadata)[0]
    expected_boxes, expected_scores = load_onnx_predictor(path, 1).backend(images)
    is_object = expected_scores.max(axis=-1) > 0.5
    assert is_object.any()
    for runtime in ("openvino", "opencv"):
        boxes, scores = RUNTIMES[runtime](str(path))(images, ["boxes", "scores"])
        np.testing.assert_allclose(scores, expected_scores, atol=0.1, err_msg=runtime)
        np.testing.assert_allclose(boxes[is_object], expected_boxes[is_object], atol=2, err_msg=runtime)


def compute_scores(model, images):
    return RUNTIMES["onnxruntime"](model.SerializeToString())(images, ["scores"])[0]


def test_equalization_balances_the_channels_and_changes_no_output(bundled_export):
    model, images = onnx.load(bundled_export), render_street_scene(160, 64)[None]
    names = [node.output[0] for node in model.graph.node if node.op_type == "Add"]

    def measure_imbalance():
        """The worst among the residual sums."""
        sums = next(compute_activations(model, names, [images])).values()
        ranges = [tensor.abs().amax((0, 2, 3)) for tensor in sums if tensor.ndim == 4]
        return max(values.max() / values.min() for values in ranges)

    imbalance, expected = measure_imbalance(), compute_scores(model, images)
    equalize_channels(model, [images])
    assert measure_imbalance() < 0.8 * imbalance
    np.testing.assert_allclose(compute_scores(model, images), expected, atol=1e-4)


def test_compensated_rounding_has_less_error_than_rounding_to_nearest(bundled_export):
    compensated, nearest = (onnx.load(bundled_export) for _ in range(2))
    images = render_street_scene(320, 96)[None]
    expected, scales = (
        compute_scores(nearest, images),
        round_weights(compensated, [images[:, :, ::-1].copy()]),
    )
    for convolution in find_convolutions(nearest.graph).values():
        if convolution.weight.name in scales:
            weight, bias = convolution.read_parameters()
            scale = torch.from_numpy(scales[convolution.weight.name]).view(-1, 1, 1, 1)
            convolution.write_parameters((weight / scale).round() * scale, bias)
    errors = [np.square(compute_scores(model, images) - expected).sum() for model in (compensated, nearest)]
    assert 0 < errors[0] < errors[1] / 2


def test_a_model_calibrated_on_blank_images_is_rejected(
    synthetic_dataset, converged_run, tmp_path, monkeypatch
):
    monkeypatch.setattr(quantization, "CALIBRATION_IMAGE_COUNT", 2)  # the blank images are identical
    monkeypatch.setattr(quantization, "read_image", lambda path: 0 * read_image(path) + 120)
    with pytest.raises(KerbsightError, match="AP on the val split falls"):
        kerbsight.export(converged_run, int8=True, data=synthetic_dataset, out=tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("disabled_level", [logging.NOTSET, logging.DEBUG])
def test_quantization_leaves_logging_unchanged(synthetic_dataset, one_epoch_run, caplog, disabled_level):
    path = one_epoch_run / "model.onnx"
    logging.disable(disabled_level)
    try:
        quantization.quantize_model(
            path.read_bytes(),
            load_onnx_predictor(path, 1).metadata,
            load_dataset(synthetic_dataset).samples[:1],
        )
        assert logging.root.manager.disable == disabled_level
    finally:
        logging.disable(logging.NOTSET)
    assert not caplog.records


def test_normalization_is_folded_into_the_first_convolution():
    unfolded, model = load_onnx_predictor(UNFOLDED_MODEL, 1), onnx.load(UNFOLDED_MODEL)
    fold_input_normalization(model)
    assert [node.op_type for node in model.graph.node[:4]] == ["Cast", "Transpose", "Sub", "Conv"]
    images = render_street_scene(160, 64)[None]
    folded = load_onnx_predictor(serialize_with_metadata(model, unfolded.metadata), 1)
    np.testing.assert_allclose(folded.backend(images)[1], unfolded.backend(images)[1], rtol=1e-3)


def test_an_export_has_no_intermediate_uint8_tensor(one_epoch_run):
    """TensorRT rejects a graph that has one."""
    graph = onnx.shape_inference.infer_shapes(onnx.load(one_epoch_run / "model.onnx")).graph
    types = {value.type.tensor_type.elem_type for value in graph.value_info if value.name != "images"}
    assert onnx.TensorProto.FLOAT in types
    assert onnx.TensorProto.UINT8 not in types


def test_skipped_folding_is_logged(caplog):
    model = onnx.load(UNFOLDED_MODEL)
    next(node for node in model.graph.node if node.op_type == "Transpose").op_type = "Relu"
    original = model.SerializeToString()
    with caplog.at_level(logging.INFO, "kerbsight"):
        fold_input_normalization(model)
    assert model.SerializeToString() == original
    (message,) = caplog.messages
    assert message.startswith("Normalization folding skipped") and message.endswith("follows Relu")
