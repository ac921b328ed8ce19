"""The library's log records, notes and errors as the command line shows them."""

import logging
import re
import sys
from collections.abc import Mapping

PACKAGES_BY_EXTRA = {
    "train": (
        *("cmaes", "cycler", "huggingface_hub", "jinja2", "loky", "matplotlib", "onnx", "onnxscript"),
        *("optuna", "psutil", "scipy", "sklearn", "timm", "torch", "torchvision"),
    ),
    "cluster": ("dask", "distributed"),
    "openvino": ("openvino",),
    "tensorboard": ("tensorboard",),
    "transformers": ("transformers",),
}
"""The import names of the optional dependencies."""


def describe_missing_package(name: str) -> str:
    """Return how to install the optional package `name`, or "" for any other module."""
    for extra, packages in PACKAGES_BY_EXTRA.items():
        if name in packages:
            return f"this needs {name}, which is not installed; run pip install 'kerbsight[{extra}]'"
    return ""


def translate_parameters(message: str, flags: Mapping[str, str]) -> str:
    """Return `message` with each backquoted key of `flags` replaced: `max_latency` by --max-latency."""
    return re.sub(r"`(\w+)`", lambda match: flags.get(match[1], match[0]), message)


class StderrHandler(logging.Handler):
    """Looks `sys.stderr` up for each record, since a progress bar replaces it."""

    def __init__(self, flags: Mapping[str, str]) -> None:
        super().__init__()
        self._flags = flags

    def emit(self, record: logging.LogRecord) -> None:
        print(translate_parameters(self.format(record), self._flags), file=sys.stderr, flush=True)


def configure_logging(flags: Mapping[str, str] | None = None) -> None:
    """Send the library's log records to stderr, with the parameter names in `flags` translated."""
    logger = logging.getLogger("kerbsight")
    logger.setLevel(logging.INFO)
    logger.handlers = [StderrHandler(flags or {})]
