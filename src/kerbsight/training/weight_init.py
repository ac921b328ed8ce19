"""Weight initialization: random weights, an ImageNet backbone, or a trained detector."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from kerbsight.config.loader import override_settings
from kerbsight.config.presets import DEFAULT_MODEL, IMAGENET
from kerbsight.config.schema import Settings
from kerbsight.data.class_matching import match_outputs
from kerbsight.data.loading.batch_loader import BatchLoader
from kerbsight.data.loading.training_images import TrainingImage
from kerbsight.models.base import Detector
from kerbsight.models.checkpoint import load_detector
from kerbsight.models.registry import StateDict, build_detector
from kerbsight.storage.model_paths import BUNDLED_WEIGHTS, find_weights
from kerbsight.structures.boxes import compute_box_sizes
from kerbsight.utils.errors import KerbsightError

logger = logging.getLogger(__name__)

PRUNING_BATCH_OVERRIDES = {"train.batch": 40, "augment.layout": "crops", "augment.crop": (224, 128)}
"""A million pixels, whatever the training's own batches are."""


def find_parent_weights(settings: Settings) -> Path | None:
    """Return the detector's file that `init.weights` names, if it names one."""
    if settings.init.weights in (None, IMAGENET):
        return None
    return BUNDLED_WEIGHTS if settings.init.weights == DEFAULT_MODEL else find_weights(settings.init.weights)


def create_initial_weights(
    settings: Settings, classes: Sequence[str], images: list[TrainingImage]
) -> StateDict:
    detector = create_initialized_detector(settings, classes, images)
    if parent_path := find_parent_weights(settings):
        _load_parent(detector, settings, classes, parent_path)
    else:
        batch_loader = BatchLoader(images, override_settings(settings, PRUNING_BATCH_OVERRIDES))
        with torch.random.fork_rng(devices=[]):
            detector.load_pretrained(lambda: torch.from_numpy(batch_loader.get_batch(0).images))
    return detector.state_dict()


def build_with_compatible_weights(
    settings: Settings, classes: Sequence[str], images: list[TrainingImage], weights: StateDict
) -> Detector:
    """Return the network of `settings`, with each of `weights` that has the same name and shape."""
    detector = create_initialized_detector(settings, classes, images)
    for name, weight in detector.state_dict().items():
        if name in weights and weights[name].shape == weight.shape:
            weight.copy_(weights[name])
    return detector


def create_initialized_detector(
    settings: Settings, classes: Sequence[str], images: list[TrainingImage]
) -> Detector:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)
        detector = build_detector(settings, len(classes))
        detector.initialize_priors(
            np.concatenate([compute_box_sizes(image.boxes[image.labels >= 0]) for image in images])
        )
    return detector


def _load_parent(detector: Detector, settings: Settings, classes: Sequence[str], path: Path) -> None:
    """Copy all weights but the outputs of unmatched classes.

    Another architecture takes only the bundled model's backbone.
    """
    parent, parent_metadata = load_detector(path)
    parent_weights, weights = parent.state_dict(), detector.state_dict()

    def is_compatible(name: str) -> bool:
        first_axis = 1 if name.startswith("head") else 0
        parent_weight = parent_weights.get(name)
        return (
            parent_weight is not None and parent_weight.shape[first_axis:] == weights[name].shape[first_axis:]
        )

    if not all(map(is_compatible, weights)):
        if path != BUNDLED_WEIGHTS:
            raise KerbsightError(f"cannot fine-tune {path}: the model settings describe another network")
        logger.info(f"Starting from the backbone of {DEFAULT_MODEL}; the other layers are new.")
        detector.get_submodule("backbone").load_state_dict(parent.get_submodule("backbone").state_dict())
        return
    sources = match_outputs(classes, parent_metadata.classes, settings.init.classes)
    pairs = ", ".join(f"{name} from {source}" for name, source in sources.items())
    logger.info(f"Starting from {settings.init.weights}: {pairs or 'all class outputs are new'}.")
    parent_rows = {
        key: row for row, key in enumerate(parent.get_output_channel_keys(parent_metadata.classes))
    }
    keys = detector.get_output_channel_keys([sources.get(name, "") for name in classes])
    rows = [row for row, key in enumerate(keys) if key in parent_rows]
    for name, weight in weights.items():
        if name.startswith("head"):
            weight[rows] = parent_weights[name][[parent_rows[keys[row]] for row in rows]]
        else:
            weight.copy_(parent_weights[name])
