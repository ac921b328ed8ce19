"""Loading a trained model as a `Predictor`."""

from collections.abc import Mapping
from typing import Any

from kerbsight.config.loader import flatten_sections, open_user_settings, resolve_settings
from kerbsight.config.presets import DEFAULT_MODEL
from kerbsight.config.schema import DetectSettings
from kerbsight.inference.backends.adaptive import AdaptiveBackend
from kerbsight.inference.backends.base import Backend
from kerbsight.inference.backends.registry import check_backend_name, create_onnx_backend
from kerbsight.inference.predictor import Predictor, get_class_thresholds
from kerbsight.storage.model_metadata import ModelMetadata
from kerbsight.storage.model_paths import find_model, is_onnx
from kerbsight.utils.concurrency import resolve_thread_count
from kerbsight.utils.errors import KerbsightError
from kerbsight.utils.file_io import PathLike


def load(
    model: PathLike = DEFAULT_MODEL,
    *,
    imgsz: int | None = None,
    backend: str = "auto",
    device: str = "auto",
    threads: int | None = None,
    config: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Predictor:
    """Load a trained model, and return a `Predictor` for it.

    Args:
        model: `"kerb-n"` (the bundled model), a run directory, or an .onnx or .safetensors file.
        imgsz: The long side of the network input in pixels. The default is stored in the model.
        backend: `"onnxruntime"`, `"openvino"` or `"cuda"` for the ONNX file of `model`, or `"torch"` for its
            weights. `"auto"` is ONNX Runtime, or torch if there is no ONNX file or `device` is a GPU.
        device: `"auto"`, `"cpu"`, `"cuda"` or `"cuda:N"`.
        threads: The number of CPU threads. The default is every available core, or for an ONNX file on
            Linux fewer while other processes use them.
        config: A YAML settings file, of which only the `detect` section applies.
        settings: Overrides of `detect.*` settings, such as `{"detect.confidence": 0.5}`. They take
            precedence over `config`, which takes precedence over the settings stored in the model.

    Raises:
        KerbsightError: If the model cannot be read, or an argument or setting is invalid.
    """
    runtime, metadata = _load_backend(model, backend, device, threads)
    return Predictor(
        runtime, metadata.with_input_size(imgsz), resolve_detect_settings(metadata, config, settings)
    )


def _load_backend(
    model: PathLike, name: str, device: str, threads: int | None
) -> tuple[Backend, ModelMetadata]:
    """Return the backend `name` for a model name, run directory or file, and the model's metadata."""
    check_backend_name(name)
    thread_count = resolve_thread_count(threads)
    needs_weights = name == "torch" or (name == "auto" and device not in ("auto", "cpu"))
    path = find_model(model, prefer_onnx=not needs_weights)
    if is_onnx(path):
        if needs_weights:
            raise KerbsightError(
                f"{path} needs `backend` onnxruntime, openvino or cuda; "
                "for torch, pass its run directory or .safetensors file"
            )
        backend = create_onnx_backend(path, name, device, thread_count)
        return backend if threads else AdaptiveBackend(backend), backend.metadata
    if name not in ("auto", "torch"):
        raise KerbsightError(f"`backend` {name} needs an ONNX model; export {path} first")
    from kerbsight.inference.backends.pytorch import TorchBackend
    from kerbsight.models.checkpoint import load_detector
    from kerbsight.models.runtime import select_device, set_thread_count

    set_thread_count(thread_count)
    detector, metadata = load_detector(path)
    return TorchBackend(detector, select_device(device)), metadata


def resolve_detect_settings(
    metadata: ModelMetadata, config: PathLike | None, settings: Mapping[str, Any] | None
) -> DetectSettings:
    """Return `metadata.detect`, overridden by the `detect` section of `config` and then by `settings`."""
    overrides = flatten_sections(settings or {})
    with open_user_settings(config, overrides) as user_settings:
        retained = metadata.detect.get_retained_values(
            [path.removeprefix("detect.") for path in user_settings]
        )
        resolved = resolve_settings(
            {"model.name": metadata.model["name"]} | flatten_sections({"detect": retained}) | user_settings
        )
    if inapplicable := [path for path in overrides if not path.startswith("detect.")]:
        raise KerbsightError(
            f"setting {inapplicable[0]} has no effect on a trained model; only detect.* settings do"
        )
    get_class_thresholds(metadata, resolved.detect)  # raises for an unknown class name
    return resolved.detect
