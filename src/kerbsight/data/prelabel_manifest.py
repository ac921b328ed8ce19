"""The record of a batch's pre-labels, which shows later whether anyone has edited them."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
from pydantic import BaseModel, ValidationError

from kerbsight.structures.sample import Sample
from kerbsight.utils.errors import FileError
from kerbsight.utils.file_io import read_text

MANIFEST_FILE = "kerbsight-prelabels.json"
MAX_PARENT_LEVELS = 3
TOLERANCE_PIXELS = 0.51
"""Labeling tools and formats round coordinates, at most to whole pixels."""


class PrelabeledFrame(BaseModel):
    source: str
    seconds: float | None
    names: list[str]
    boxes: list[tuple[float, float, float, float]]
    scores: list[float]


class PrelabelManifest(BaseModel):
    model: str
    frames: dict[str, PrelabeledFrame]
    """Keyed by the stem of the image file."""


def read_manifest(directory: Path) -> PrelabelManifest | None:
    """Return the manifest in `directory`, or None if it has none."""
    path = directory / MANIFEST_FILE
    try:
        return PrelabelManifest.model_validate_json(read_text(path)) if path.is_file() else None
    except ValidationError:
        raise FileError(path, None, "not a valid record of pre-labels; restore or delete it") from None


def describe_unedited_labels(samples: Sequence[Sample]) -> list[str]:
    """Return a note if any of the scored `samples` still has exactly its pre-labels."""
    get_manifest, count = cache(read_manifest), 0
    for sample in samples:
        manifests = filter(None, map(get_manifest, sample.path.absolute().parents[:MAX_PARENT_LEVELS]))
        frames = (manifest.frames.get(sample.path.stem) for manifest in manifests)
        if any(frame and _has_same_labels(sample, frame) for frame in frames):
            count += 1
    note = (
        f"The labels of {count} of the {len(samples)} scored images are identical to a model's pre-labels. "
        "Unless they were reviewed, the score measures agreement with that model, not accuracy."
    )
    return [note] if count else []


def _has_same_labels(sample: Sample, frame: PrelabeledFrame) -> bool:
    if len(sample.names) != len(frame.names):
        return False
    distances = np.abs(sample.boxes[:, None] - np.reshape(frame.boxes, (-1, 4))).max(axis=2)
    is_match = (distances <= TOLERANCE_PIXELS) & (sample.names[:, None] == np.array(frame.names, dtype=str))
    return bool(is_match.any(axis=0).all())
