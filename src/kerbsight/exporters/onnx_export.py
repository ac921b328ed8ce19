"""Exporting a detector as one ONNX file that contains its metadata and accepts any image size."""

from collections.abc import Sequence

import numpy as np
import onnx
import torch

from kerbsight.exporters.half_precision import convert_to_fp16
from kerbsight.exporters.normalization_folding import fold_input_normalization
from kerbsight.exporters.tracing import trace_detector
from kerbsight.inference.backends.onnx_runtime import OnnxBackend, load_onnx_predictor
from kerbsight.inference.backends.pytorch import TorchBackend
from kerbsight.inference.predictor import Predictor
from kerbsight.inference.preprocessing import preprocess_image
from kerbsight.models.base import Detector
from kerbsight.models.runtime import move_to_device
from kerbsight.storage.model_metadata import ModelMetadata
from kerbsight.structures.sample import Sample
from kerbsight.utils.arrays import Array
from kerbsight.utils.errors import KerbsightError
from kerbsight.utils.image_io import read_image

PARITY_IMAGE_COUNT = 2
BOX_TOLERANCE = 0.5
SCORE_TOLERANCE = 0.005
FP16_TOLERANCE_FACTOR = 10
MIN_COMPARED_SCORE, MAX_MISMATCH_FRACTION = 0.2, 0.1
CPU = torch.device("cpu")

type Outputs = tuple[Array, Array]


def export_and_verify_onnx(
    detector: Detector, metadata: ModelMetadata, threads: int, samples: Sequence[Sample] = ()
) -> bytes:
    """Return the serialized ONNX model of `detector`, in FP16 if that is `metadata.precision`.

    Raise if its outputs differ from torch's on the first `samples`, or on a wide or a tall random image.
    """
    model = serialize_detector(detector, metadata)
    exported, reference = OnnxBackend(model, threads), TorchBackend(detector, CPU)
    factor = FP16_TOLERANCE_FACTOR if metadata.precision == "fp16" else 1
    pattern = np.random.default_rng(0).integers(0, 256, (6, 20, 3), dtype=np.uint8)
    images = [read_image(sample.path) for sample in samples[:PARITY_IMAGE_COUNT]]
    for image in (*images, pattern, pattern.transpose(1, 0, 2)):
        batch = preprocess_image(image, metadata)[0]
        if not outputs_match(exported(batch), reference(batch), detector.has_data_dependent_outputs, factor):
            raise KerbsightError("nothing was exported: the ONNX model's results differ from torch's")
    return model


def outputs_match(actual: Outputs, expected: Outputs, is_data_dependent: bool, factor: float = 1) -> bool:
    """Return whether two (boxes, scores) outputs are equal within `factor` times the tolerances.

    If `is_data_dependent`, rounding may reorder candidates and replace a few with near duplicates.
    """
    if not is_data_dependent:
        return bool(_compare_candidates(actual, expected, factor).all())
    is_matched = _compare_candidates(
        (actual[0][:, None], actual[1][:, None]), (expected[0][:, :, None], expected[1][:, :, None]), factor
    ).any(axis=-1)
    is_confident = expected[1].max(axis=-1) >= MIN_COMPARED_SCORE
    return bool((is_confident & ~is_matched).sum() <= 1 + MAX_MISMATCH_FRACTION * is_confident.sum())


def _compare_candidates(actual: Outputs, expected: Outputs, factor: float) -> Array:
    boxes_match = np.isclose(actual[0], expected[0], rtol=factor * 1e-3, atol=factor * BOX_TOLERANCE).all(
        axis=-1
    )
    return boxes_match & (np.abs(actual[1] - expected[1]) <= factor * SCORE_TOLERANCE).all(axis=-1)


def create_onnx_predictor(detector: Detector, metadata: ModelMetadata, threads: int) -> Predictor:
    """Return a predictor for an in-memory export of `detector`, without the parity check."""
    return load_onnx_predictor(serialize_detector(detector, metadata), threads)


def create_scoring_predictor(
    detector: Detector,
    metadata: ModelMetadata,
    device: torch.device,
    threads: int,
    exported: bytes | None = None,
) -> Predictor:
    """Return the fastest predictor on `device`: torch on a GPU, and ONNX Runtime on the CPU.

    `exported` is the serialized ONNX model of `detector`, if the caller has it already.
    """
    if device.type == "cuda":
        return Predictor(TorchBackend(detector, device), metadata)
    return load_onnx_predictor(exported or serialize_detector(detector, metadata), threads)


def serialize_detector(detector: Detector, metadata: ModelMetadata) -> bytes:
    model = trace_detector(move_to_device(detector, CPU).eval())
    fold_input_normalization(model)
    if metadata.precision == "fp16":
        convert_to_fp16(model)
    return serialize_with_metadata(model, metadata)


def serialize_with_metadata(model: onnx.ModelProto, metadata: ModelMetadata) -> bytes:
    """Store `metadata` in the properties of `model`, and return the serialized model."""
    onnx.helper.set_model_props(model, metadata.to_properties())
    return model.SerializeToString()
