"""`export`: ONNX export, INT8 quantization and threshold selection."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict

import onnx

from kerbsight.config.loader import flatten_sections
from kerbsight.config.schema import DataSettings
from kerbsight.data.dataset import Dataset
from kerbsight.data.formats.registry import load_dataset
from kerbsight.data.image_hashes import decode_hashes
from kerbsight.data.splits import split_off_unseen_samples
from kerbsight.evaluation.operating_point import OperatingPointTarget
from kerbsight.evaluation.predictor_evaluation import evaluate_predictor
from kerbsight.evaluation.protocols.registry import PROTOCOLS
from kerbsight.exporters.end_to_end import build_end_to_end_model
from kerbsight.exporters.onnx_export import export_and_verify_onnx, serialize_with_metadata
from kerbsight.exporters.quantization import quantize_model, verify_accuracy
from kerbsight.exporters.static_shapes import fix_shapes
from kerbsight.inference.backends.onnx_runtime import load_onnx_predictor
from kerbsight.inference.latency import estimate_latency
from kerbsight.inference.live_sources import parse_resolution
from kerbsight.inference.loading import resolve_detect_settings
from kerbsight.models.checkpoint import load_detector
from kerbsight.models.runtime import set_thread_count
from kerbsight.storage.model_metadata import ModelMetadata
from kerbsight.storage.model_paths import BUNDLED_WEIGHTS, find_weights, is_onnx
from kerbsight.storage.run_directory import RunDirectory
from kerbsight.utils.concurrency import resolve_thread_count
from kerbsight.utils.errors import KerbsightError
from kerbsight.utils.file_io import PathLike, require_new_path, write_atomically
from kerbsight.utils.image_io import read_image

logger = logging.getLogger(__name__)


class QuantizationSummary(TypedDict):
    """The validation mAP and the throughput, before and after quantization."""

    protocol: str
    fp32_map: float
    map: float
    change: float
    fp32_fps: float
    fps: float


class ExportMetrics(TypedDict, total=False):
    notes: list[str]
    int8: QuantizationSummary
    thresholds: dict[str, dict[str, float]]
    """Each class's `confidence`, with the validation metrics at it."""


class ExportResult(ExportMetrics):
    """The inherited keys are present only with `int8`, `precision` or `recall`."""

    onnx: str
    bytes: int
    card: dict[str, Any]
    """The model metadata stored in the file."""


def export(
    model: PathLike,
    *,
    out: PathLike | None = None,
    imgsz: int | None = None,
    conf: float | None = None,
    int8: bool = False,
    symmetric: bool = False,
    fp16: bool = False,
    resolution: str | None = None,
    end_to_end: bool = False,
    precision: float | None = None,
    recall: float | None = None,
    data: PathLike | None = None,
    threads: int | None = None,
    config: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
) -> ExportResult:
    """Write a model as one ONNX file, and verify its outputs against torch.

    Args:
        model: `kerb-n` (the bundled model), a run directory or a .safetensors file.
        out: A new .onnx file, or a directory. The default is the directory of the weights.
        imgsz: The input's long side to store, in pixels. The default is the model's.
        conf: The confidence threshold to store for all classes (`detect.confidence`).
        int8: Whether to quantize to INT8. Requires `data`.
        symmetric: Whether INT8 is signed and without zero points, as TensorRT requires. Requires `int8`.
        fp16: Whether to convert to half precision, instead of `int8`.
        resolution: An image size such as `"1280x720"`, for which all shapes become static.
        end_to_end: Whether the graph includes resizing, thresholds and NMS. Requires `resolution`.
        precision: A target precision in (0, 1], which sets each class's threshold. Requires `data`.
        recall: A target recall in (0, 1], instead of `precision`. Requires `data`.
        data: The model's dataset, for verification, calibration and threshold selection.
        threads: The number of CPU threads. The default is every available core.
        config: A YAML file of settings, of which only `detect.*` are stored.
        settings: `detect.*` settings by dotted path, which override `config`.

    Returns:
        What `kerbsight export --json` prints.
    """
    target = OperatingPointTarget.from_options(precision, recall)
    needs_data = int8 or target is not None
    if needs_data and not data:
        raise KerbsightError(f"`{target.metric if target else 'int8'}` needs `data`: the model's dataset")
    if symmetric and not int8:
        raise KerbsightError("`symmetric` needs `int8`")
    if int8 and fp16:
        raise KerbsightError("pass either `int8` or `fp16`, not both")
    if end_to_end and resolution is None:
        raise KerbsightError("`end_to_end` needs `resolution`: the size of the images, such as 1280x720")
    image_size = None if resolution is None else parse_resolution(resolution)
    if conf is not None:
        settings = flatten_sections(settings or {}) | {"detect.confidence": conf}
    weights = find_weights(model)
    is_run_output = not out and Path(model).is_dir()
    if is_run_output and weights != RunDirectory(Path(model)).weights_path:
        raise KerbsightError(f"{model} is not finished; pass `out` to export its last checkpoint")
    suffixes = {
        "int8": int8,
        "symmetric": symmetric,
        "fp16": fp16,
        f"{resolution}": image_size,
        "end-to-end": end_to_end,
    }
    path = _resolve_onnx_path(out, weights, [suffix for suffix, value in suffixes.items() if value], target)
    threads = resolve_thread_count(threads)
    set_thread_count(threads)
    detector, metadata = load_detector(weights)
    detect_settings = resolve_detect_settings(metadata, config, settings)
    metadata = metadata.with_input_size(imgsz).model_copy(
        update={"detect": detect_settings, "precision": "fp16" if fp16 else "fp32"}
    )
    if image_size and detect_settings.tile:
        raise KerbsightError("`resolution` needs detect.tile=null: tiles have other shapes than the image")
    metrics = ExportMetrics()
    is_reusable = is_run_output and not needs_data and not image_size and path.exists()
    if is_reusable and load_onnx_predictor(path, threads).metadata == metadata:
        logger.info(f"{path} is up to date.")
    else:
        require_new_path(path)
        dataset = load_dataset(data).match_split_to([metadata]) if data else None
        onnx_bytes = export_and_verify_onnx(detector, metadata, threads, dataset.samples if dataset else ())
        if dataset and needs_data:
            onnx_bytes, metadata, metrics = _quantize_and_select_thresholds(
                dataset, onnx_bytes, int8, symmetric, target, threads
            )
        if image_size:
            metadata = metadata.with_static_size(image_size).model_copy(update={"end_to_end": end_to_end})
            onnx_bytes = _convert_to_static(onnx_bytes, metadata)
        write_atomically(path, onnx_bytes)
    stored = metadata.model_dump(mode="json", exclude={"training_images"})
    return {"onnx": str(path), "bytes": path.stat().st_size, "card": stored, **metrics}


def _convert_to_static(onnx_bytes: bytes, metadata: ModelMetadata) -> bytes:
    assert metadata.static_size
    model = fix_shapes(onnx.load_from_string(onnx_bytes), metadata.static_size)
    if metadata.end_to_end:
        model = build_end_to_end_model(model, metadata)
    return serialize_with_metadata(model, metadata)


def _resolve_onnx_path(
    out: PathLike | None, weights: Path, suffixes: list[str], target: OperatingPointTarget | None
) -> Path:
    path = Path(out or ("." if weights == BUNDLED_WEIGHTS else weights.parent))
    if is_onnx(path):
        return path
    if out and path.suffix[1:2].isalpha() and not path.is_dir():
        raise KerbsightError(f"{path}: export writes only ONNX; `out` must be an .onnx file or a directory")
    target_suffix = f"-{target.metric}{100 * target.value:g}" if target else ""
    return path / f"{'-'.join([weights.stem, *suffixes])}{target_suffix}.onnx"


def _quantize_and_select_thresholds(
    dataset: Dataset,
    onnx_bytes: bytes,
    int8: bool,
    symmetric: bool,
    target: OperatingPointTarget | None,
    threads: int,
) -> tuple[bytes, ModelMetadata, ExportMetrics]:
    """Return the model, calibrated on the training split and with thresholds from held-out images."""
    predictor, protocol = load_onnx_predictor(onnx_bytes, threads), PROTOCOLS[dataset.protocol]
    metadata, class_map = predictor.metadata, predictor.metadata.class_map
    holdout_fraction = metadata.held_out_share or DataSettings().selection_share
    train_samples = dataset.get_split("train")
    scorable = dataset.select_scorable("val", [metadata])
    metrics = ExportMetrics(notes=scorable.describe_exclusions() + dataset.describe_common_sequences())
    validation = evaluate_predictor(predictor, scorable.samples, protocol)
    if int8:
        image = read_image(train_samples[0].path)
        fp32_map, fp32_fps = validation.metrics["map"], estimate_latency(predictor, image)["fps"]
        onnx_bytes = quantize_model(onnx_bytes, metadata, train_samples, symmetric)
        predictor, fp32_validation = load_onnx_predictor(onnx_bytes, threads), validation
        metadata, validation = predictor.metadata, evaluate_predictor(predictor, scorable.samples, protocol)
        verify_accuracy(fp32_validation, validation)
        metrics["int8"] = {
            "protocol": dataset.protocol,
            "fp32_map": fp32_map,
            "map": validation.metrics["map"],
            "change": validation.metrics["map"] - fp32_map,
            "fp32_fps": fp32_fps,
            "fps": estimate_latency(predictor, image)["fps"],
        }
    if target:
        hashes = decode_hashes(metadata.training_images)
        if metadata.held_out_share and (
            holdout := split_off_unseen_samples(train_samples, class_map, holdout_fraction, hashes)[1]
        ):
            split_name, evaluation = "selection set", evaluate_predictor(predictor, holdout, protocol)
        else:
            split_name, evaluation = "val split", validation
            logger.warning(
                "The model trained on the selection set, so the thresholds are chosen on the val split."
            )
        present = {name: matches for name, matches in evaluation.match_results.items() if matches.gt_count}
        if absent := ", ".join(name for name in metadata.classes if name not in present):
            logger.warning(f"The {split_name} has no objects of these, which keep their threshold: {absent}")
        table = metrics["thresholds"] = target.tabulate_thresholds(present, validation.match_results)
        if unreachable := [name for name, row in table.items() if row is None]:
            raise KerbsightError(
                f"nothing was exported: {unreachable[0]} cannot reach `{target.metric}` {target.value:g}"
            )
        thresholds = {name: row["confidence"] for name, row in table.items()}
        metadata = metadata.with_thresholds(thresholds)
        onnx_bytes = serialize_with_metadata(onnx.load_from_string(onnx_bytes), metadata)
    return onnx_bytes, metadata, metrics
