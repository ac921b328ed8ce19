"""Saving and loading weights with their metadata as safetensors files."""

import json
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from kerbsight.config.loader import flatten_sections, resolve_settings
from kerbsight.models.base import Detector
from kerbsight.models.registry import StateDict, build_detector
from kerbsight.storage.migrations import migrate_weight_name
from kerbsight.storage.model_metadata import METADATA_KEY, ModelMetadata, read_metadata
from kerbsight.utils.file_io import write_atomically


def add_prefix(weights: StateDict, prefix: str) -> dict[str, Tensor]:
    return {prefix + name: value for name, value in weights.items()}


def select_prefix(weights: StateDict, prefix: str) -> dict[str, Tensor]:
    """Return the tensors whose names start with `prefix`, without it."""
    return {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}


def save_weights(path: Path, weights: StateDict, metadata: ModelMetadata) -> None:
    tensors = {name: value.detach().cpu().contiguous() for name, value in weights.items()}
    write_atomically(path, save(tensors, metadata.to_properties()))


def read_weights(path: Path) -> tuple[dict[str, Tensor], ModelMetadata]:
    """Return the state dict and the metadata of a safetensors file, migrated to the current format."""
    metadata = read_metadata(path)
    with safe_open(path, framework="pt") as file:
        stored_format = json.loads(file.metadata()[METADATA_KEY])["format"]  # `metadata` is already migrated
        names = file.keys()
        # The tensors are cloned, since a memory-mapped file cannot be replaced on Windows.
        weights = {migrate_weight_name(name, stored_format): file.get_tensor(name).clone() for name in names}
    return weights, metadata


def load_detector(path: Path) -> tuple[Detector, ModelMetadata]:
    """Return the detector of a safetensors file, in eval mode, and its metadata."""
    weights, metadata = read_weights(path)
    settings = resolve_settings(flatten_sections({"model": metadata.model}))
    return build_detector(settings, len(metadata.classes), weights).eval(), metadata
