"""Static post-training INT8 quantization of an ONNX model."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static
from onnxruntime.quantization.quant_utils import add_pre_process_metadata

from kerbsight.data.dataset import subsample_evenly
from kerbsight.evaluation.evaluator import Evaluation
from kerbsight.evaluation.protocols.registry import SELECTION_PROTOCOL
from kerbsight.exporters.convolutions import select_hidden_nodes
from kerbsight.exporters.equalization import equalize_channels
from kerbsight.exporters.onnx_export import serialize_with_metadata
from kerbsight.exporters.weight_rounding import round_weights
from kerbsight.inference.backends.base import INPUT_NAME
from kerbsight.inference.preprocessing import preprocess_image
from kerbsight.storage.model_metadata import ModelMetadata
from kerbsight.structures.sample import Sample
from kerbsight.utils.arrays import Array
from kerbsight.utils.errors import KerbsightError
from kerbsight.utils.image_io import read_image

CALIBRATION_IMAGE_COUNT = 64
WEIGHT_CALIBRATION_IMAGE_COUNT = 16
MIN_AP_RATIO = 0.9
"""The minimum ratio of the INT8 model's AP to the FP32 model's."""
SYMMETRIC_OPTIONS = {
    "ActivationSymmetric": True,
    "QuantizeBias": False,  # TensorRT cannot dequantize int32
    "OpTypesToExcludeOutputQuantization": ["Conv"],  # so that a convolution fuses with its activation
}


class _CalibrationReader(CalibrationDataReader):
    def __init__(self, batches: Sequence[Array]) -> None:
        self._inputs = ({INPUT_NAME: batch} for batch in batches)

    def get_next(self) -> dict[str, Array] | None:
        return next(self._inputs, None)


def quantize_model(
    model: bytes, metadata: ModelMetadata, samples: Sequence[Sample], symmetric: bool = False
) -> bytes:
    """Return the serialized INT8 model, calibrated on a subset of `samples`.

    Activations are uint8 with a zero point, or int8 without one if `symmetric`.
    """
    batches = [
        preprocess_image(read_image(sample.path), metadata, metadata.detect.band)[0]
        for sample in subsample_evenly(samples, CALIBRATION_IMAGE_COUNT)
    ]
    weight_batches = subsample_evenly(batches, WEIGHT_CALIBRATION_IMAGE_COUNT)
    proto = onnx.load_from_string(model)
    equalize_channels(proto, weight_batches)
    overrides = {
        name: [{"axis": 0, "scale": np.array(scale), "zero_point": np.array(0, np.int8)} for scale in scales]
        for name, scales in round_weights(proto, weight_batches).items()
    }
    # Without this, the quantizer logs advice to run preprocessing that the exporter makes unnecessary.
    add_pre_process_metadata(proto)
    with tempfile.TemporaryDirectory() as directory:
        quantize_static(
            proto,
            Path(directory, "int8.onnx"),
            _CalibrationReader(batches),
            nodes_to_quantize=select_hidden_nodes(proto.graph),
            per_channel=True,
            reduce_range=True,  # to weight_rounding.MAX_LEVEL, for the weights without an override
            activation_type=QuantType.QInt8 if symmetric else QuantType.QUInt8,
            extra_options={"CalibMovingAverage": True, "TensorQuantOverrides": overrides}
            | (SYMMETRIC_OPTIONS if symmetric else {}),
        )
        quantized = onnx.load(Path(directory, "int8.onnx"))
    return serialize_with_metadata(quantized, metadata.model_copy(update={"precision": "int8"}))


def verify_accuracy(fp32: Evaluation, int8: Evaluation) -> None:
    """Raise if the detections of `int8` have under MIN_AP_RATIO of the AP of those of `fp32`."""
    fp32_ap, int8_ap = (
        Evaluation(SELECTION_PROTOCOL, version.samples, version.detections, version.classes).metrics["map"]
        for version in (fp32, int8)
    )
    if not fp32_ap:
        raise KerbsightError("the model's AP on `data` is 0, so an INT8 model cannot be verified on it")
    if int8_ap < MIN_AP_RATIO * fp32_ap:
        raise KerbsightError(
            f"nothing was exported: in INT8, AP on the val split falls from {fp32_ap:.1f} to {int8_ap:.1f}"
        )
