"""Training batches. A batch depends only on the seed, its step and the hard negatives mined so far."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from kerbsight.config.schema import Settings
from kerbsight.data.loading.augmentation import (
    BatchPlan,
    render_on_cpu,
    sample_color_matrices,
    sample_gamma_luts,
)
from kerbsight.data.loading.class_masks import render_class_masks
from kerbsight.data.loading.hard_negatives import HardNegativePool
from kerbsight.data.loading.image_table import ImageTable
from kerbsight.data.loading.samplers import MosaicSampler, ObjectCropSampler, choose_crop_size
from kerbsight.data.loading.training_images import TrainingImage
from kerbsight.structures.class_map import ClassMap
from kerbsight.utils.arrays import Array
from kerbsight.utils.errors import create_unknown_name_error

BatchRenderer = Callable[[BatchPlan], Any]
"""Returns the pixels of a batch, as an array or a tensor."""


class Batch(NamedTuple):
    """`images` is (batch, height, width, 3). The next three have a row per box."""

    images: Array
    boxes: Array
    labels: Array
    batch_indices: Array
    class_masks: Array | None = None
    """The result of `render_class_masks`. None if every training image labels every class."""


class BatchLoader:
    def __init__(
        self,
        images: list[TrainingImage],
        settings: Settings,
        stream: tuple[int, ...] = (),
        world_size: int = 1,
        renderer: BatchRenderer = render_on_cpu,
        classes: Sequence[str] = (),
    ) -> None:
        """`stream` extends the seed. It differs for every stage and rank, so that their batches differ.

        `augment.class_weights` and class masks apply only if `classes` names the labels.
        """
        self._images = images
        self._settings = settings
        self._stream = stream
        self._renderer = renderer
        self._masked_class_count = len(classes) if any(image.unlabeled_classes for image in images) else 0
        self._table = ImageTable(images)
        self._sampler: MosaicSampler | ObjectCropSampler
        self.hard_negatives = None
        self.steps_per_epoch = settings.train.get_steps_per_epoch(len(images), world_size)
        augment = settings.augment
        if augment.layout == "mosaic":
            self._sampler = MosaicSampler(self._table, augment)
            return
        size = augment.crop or choose_crop_size(self._table)
        if augment.false_alarms:
            rng = np.random.default_rng([settings.seed, *stream])
            self.hard_negatives = HardNegativePool(images, settings.train.batch * math.prod(size), rng)
        class_weights = get_class_weights(augment.class_weights, classes) if classes else None
        self._sampler = ObjectCropSampler(self._table, augment, size, class_weights, self.hard_negatives)

    def get_batch(self, step: int) -> Batch:
        rng = np.random.default_rng([self._settings.seed, *self._stream, step])
        augment, batch_size, size = self._settings.augment, self._settings.train.batch, self._sampler.size
        plan = BatchPlan(
            size,
            self._images,
            self._table.clip_tiles(self._sampler.sample_tiles(batch_size, rng)),
            rng.random(batch_size) < augment.flip,
            sample_color_matrices(augment, batch_size, rng),
            sample_gamma_luts(augment, batch_size, rng),
        )
        boxes, labels, batch_indices = self._table.project_boxes(plan.tiles)
        is_flipped = plan.flipped[batch_indices]
        boxes[is_flipped, ::2] = size[0] - boxes[is_flipped, 2::-2]
        class_masks = render_class_masks(plan, self._masked_class_count) if self._masked_class_count else None
        return Batch(self._renderer(plan), boxes.astype(np.float32), labels, batch_indices, class_masks)


def get_class_weights(weights_by_name: dict[str, float], classes: Sequence[str]) -> Array:
    """Return the (len(classes),) sampling weights; 1 for a class that `weights_by_name` omits."""
    weights = np.ones(len(classes))
    for name, weight in weights_by_name.items():
        (label,) = ClassMap(tuple(classes)).encode([name])
        if label < 0:
            raise create_unknown_name_error("class in augment.class_weights", name, classes)
        weights[label] = weight
    return weights
