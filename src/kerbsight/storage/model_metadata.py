"""The model metadata that is stored in safetensors and ONNX files."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open

from kerbsight.config.schema import MAX_INPUT_SIZE, MIN_INPUT_SIZE, DetectSettings
from kerbsight.storage.migrations import migrate_metadata
from kerbsight.structures.boxes import choose_adaptive_size, round_up_to_stride
from kerbsight.structures.class_map import ClassMap, create_name_key
from kerbsight.structures.input_layout import (
    Band,
    BandLayout,
    InputLayout,
    create_layout,
    has_same_aspect_ratio,
)
from kerbsight.utils.errors import KerbsightError

METADATA_KEY = "kerbsight"
MODEL_FORMAT = 3


def check_format_version(version: int, max_version: int, path: Path) -> None:
    if version > max_version:
        raise KerbsightError(f"{path} has format {version}, from a newer kerbsight; upgrade to open it")


class ModelMetadata(BaseModel, frozen=True):
    format: int = MODEL_FORMAT
    classes: tuple[str, ...]
    merge: dict[str, str] = {}
    ignore: tuple[str, ...] = ()
    input_size: int
    """Images are resized to this long side, then padded right and below to multiples of 32."""
    band: Band | None = None
    """If set, images with the aspect ratio of `frame_size` get two passes, at the cost of one."""
    max_input_pixels: int | None = None
    """If set, the long side is chosen for each image instead; see `get_input_size`."""
    general_purpose: bool = False
    """Whether evaluation scores the dataset's classes, matched by meaning, instead of the model's."""
    frame_size: tuple[int, int]
    """The width and height of a training image, or of the images that a static model is for."""
    detect: DetectSettings
    model: dict[str, Any]
    """The `model` settings, from which the network is rebuilt."""
    held_out_share: float = 0
    """The selection set's fraction of the training split, or 0 if the model trained on that set."""
    precision: Literal["fp32", "fp16", "int8"] = "fp32"
    static_size: tuple[int, int] | None = None
    """If set, the network accepts only one input of this width and height."""
    end_to_end: bool = False
    """Whether the graph includes resizing and NMS, and so has no outputs for a `Predictor`."""
    terms: tuple[str, ...] = ()
    """The licenses of all data that it was trained on, in earlier runs too."""
    training_images: str = ""
    """The `image_hashes` of all images that it was trained on, in earlier runs too."""

    @property
    def class_map(self) -> ClassMap:
        return ClassMap(self.classes, self.merge, self.ignore)

    def get_input_size(self, width: int, height: int) -> int:
        """Return the long side at which the network sees an image of this size."""
        if self.max_input_pixels is None:
            return self.input_size
        return choose_adaptive_size(width, height, self.max_input_pixels)

    def get_layout(self, image_size: tuple[int, int], use_band: bool = True) -> InputLayout:
        """Return the input layout for an image of (width, height)."""
        use_band = use_band and has_same_aspect_ratio(image_size, self.frame_size)
        layout = create_layout(image_size, self.get_input_size(*image_size), self.band if use_band else None)
        if self.static_size and self.static_size != tuple(map(round_up_to_stride, layout.size)):
            raise KerbsightError(
                "the model has static shapes, for {}x{} images with its stored `imgsz`, detect.band and "
                "detect.tile; this {}x{} image needs another export".format(*self.frame_size, *image_size)
            )
        return layout

    def with_static_size(self, image_size: tuple[int, int]) -> ModelMetadata:
        """Return a copy whose network has only the input size of images of (width, height)."""
        layout = self.get_layout(image_size, self.detect.band)
        band = self.band if isinstance(layout, BandLayout) else None
        static_size = tuple(map(round_up_to_stride, layout.size))
        return self.model_copy(update={"frame_size": image_size, "band": band, "static_size": static_size})

    def with_input_size(self, input_size: int | None) -> ModelMetadata:
        """Return a copy for single-pass inference at this long side, or `self` if `input_size` is None."""
        if input_size is None:
            return self
        if not MIN_INPUT_SIZE <= input_size <= MAX_INPUT_SIZE or input_size % 1:
            raise KerbsightError(
                f"`imgsz` must be an integer from {MIN_INPUT_SIZE} to {MAX_INPUT_SIZE}, got {input_size!r}"
            )
        return self.model_copy(update={"input_size": int(input_size), "max_input_pixels": None, "band": None})

    def with_thresholds(self, thresholds: Mapping[str, float]) -> ModelMetadata:
        """Return a copy with these per-class confidence thresholds. Other classes are unchanged."""
        name_key = create_name_key(self.classes)
        changed = set(map(name_key, thresholds))
        current = self.detect.class_confidence
        unchanged = {name: value for name, value in current.items() if name_key(name) not in changed}
        detect = self.detect.model_copy(update={"class_confidence": unchanged | dict(thresholds)})
        return self.model_copy(update={"detect": detect})

    def to_properties(self) -> dict[str, str]:
        return {METADATA_KEY: self.model_dump_json()}

    @staticmethod
    def from_properties(properties: Mapping[str, str] | None, path: Path) -> ModelMetadata:
        """Return the migrated metadata from the string `properties` of the model file at `path`."""
        try:
            content = json.loads((properties or {})[METADATA_KEY])
            check_format_version(content["format"], MODEL_FORMAT, path)
            metadata = ModelMetadata.model_validate(migrate_metadata(content) | {"format": MODEL_FORMAT})
        except KeyError, TypeError, AttributeError, json.JSONDecodeError, ValidationError:
            raise KerbsightError(f"{path} is not a kerbsight model: it has no valid model metadata") from None
        if metadata.end_to_end:
            raise KerbsightError(
                f"{path} is an end-to-end graph, which only other programs run; use a plain export"
            )
        return metadata


def read_metadata(path: Path) -> ModelMetadata:
    """Return the metadata in the header of a safetensors file, without importing torch."""
    try:
        with safe_open(path, framework="numpy") as file:
            return ModelMetadata.from_properties(file.metadata(), path)
    except SafetensorError:
        raise KerbsightError(f"{path} is not a safetensors file") from None
