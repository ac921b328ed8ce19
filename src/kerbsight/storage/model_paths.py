"""Resolving the `model` argument to a model file."""

import logging
from pathlib import Path

from kerbsight.config.presets import DEFAULT_MODEL, MODELS
from kerbsight.storage.run_directory import RunDirectory
from kerbsight.utils.errors import KerbsightError
from kerbsight.utils.file_io import PathLike

logger = logging.getLogger(__name__)

BUNDLED_WEIGHTS = Path(__file__).parent.parent / "weights" / f"{DEFAULT_MODEL}.safetensors"


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def find_model(model: PathLike, prefer_onnx: bool) -> Path:
    """Return the ONNX or safetensors file for a model name, run directory or file path.

    Any other file type, such as a pickle, is rejected without being read.
    """
    path = Path(model)
    if str(model) == DEFAULT_MODEL and not RunDirectory(path).exists():
        return BUNDLED_WEIGHTS.with_suffix(".onnx") if prefer_onnx else BUNDLED_WEIGHTS
    if path.is_dir():
        run = RunDirectory(path)
        if not run.exists():
            raise KerbsightError(f"{path} is not a run directory")
        if prefer_onnx and run.onnx_path.exists():
            return run.onnx_path
        weights = run.find_latest_weights()
        if weights != run.weights_path:
            logger.warning(f"{path} is not finished: using its last checkpoint.")
        return weights
    if not path.exists():
        if str(model) in MODELS:
            raise KerbsightError(
                f"'{model}' is an untrained architecture; train it, then pass the run directory as `model`"
            )
        raise KerbsightError(f"{path}: no such run directory or model file")
    if not is_onnx(path) and path.suffix.lower() != ".safetensors":
        raise KerbsightError(
            f"{path}: only .onnx and .safetensors models are opened; a pickle could run any code"
        )
    return path


def find_weights(model: PathLike) -> Path:
    """Return the safetensors file for `model`. An ONNX file is rejected."""
    path = find_model(model, prefer_onnx=False)
    if is_onnx(path):
        raise KerbsightError(f"{path} can only detect; pass its run directory or .safetensors file")
    return path
