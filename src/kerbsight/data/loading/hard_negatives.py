"""Hard-negative mining: the false positives of the model in training, for sampling as crops.

Object-centered crops contain little background, so most false positives would otherwise never be sampled.
"""

import math

import numpy as np

from kerbsight.data.loading.training_images import TrainingImage
from kerbsight.structures.boxes import compute_pairwise_iou, is_covered_by_regions
from kerbsight.structures.class_map import IGNORE_LABEL
from kerbsight.utils.arrays import Array

NEGATIVES_PER_IMAGE, MAX_CANDIDATES = 3, 300
MIN_SCORE = 0.15
MAX_GT_IOU, NMS_IOU = 0.3, 0.1
FIRST_MINING_STEP, MINING_INTERVAL_STEPS = 300, 50
MINED_PIXEL_RATIO = 0.5
"""Pixels mined per pixel trained on. Mining then takes under 10% of the training time."""
MAX_IMAGES_PER_ROUND = 128
"""Without this limit, a GPU with large batches would wait for the CPU to filter the boxes."""


class HardNegativePool:
    def __init__(self, images: list[TrainingImage], pixels_per_step: int, rng: np.random.Generator) -> None:
        self.images = images
        self._order = rng.permutation(len(images))
        mean_pixels = np.mean([math.prod(image.size) for image in images])
        image_count = math.ceil(MINED_PIXEL_RATIO * MINING_INTERVAL_STEPS * pixels_per_step / mean_pixels)
        self._images_per_round = min(image_count, len(images), MAX_IMAGES_PER_ROUND)
        self.set_scored_boxes(np.zeros((len(images), NEGATIVES_PER_IMAGE, 5), np.float32))

    def set_scored_boxes(self, scored_boxes: Array) -> None:
        """Replace the pool with an (images, NEGATIVES_PER_IMAGE, 5) array of (x1, y1, x2, y2, score)."""
        self.scored_boxes = scored_boxes
        self._cumulative_weights = np.cumsum(scored_boxes[..., 4] ** 3, dtype=float)

    def get_scheduled_indices(self, step: int) -> list[int]:
        """Return the indices of the images to mine after `step`, in round-robin order."""
        round_index, remainder = divmod(step - FIRST_MINING_STEP, MINING_INTERVAL_STEPS)
        if round_index < 0 or remainder:
            return []
        positions = round_index * self._images_per_round + np.arange(self._images_per_round)
        return self._order.take(positions, mode="wrap").tolist()

    @property
    def is_empty(self) -> bool:
        return not self._cumulative_weights[-1]

    def sample_negatives(self, count: int, rng: np.random.Generator) -> tuple[Array, Array]:
        """Return the image indices and boxes of `count` hard negatives, weighted by their score cubed."""
        flat_indices = sample_weighted(self._cumulative_weights, count, rng)
        image_indices, ranks = np.divmod(flat_indices, NEGATIVES_PER_IMAGE)
        return image_indices, self.scored_boxes[image_indices, ranks, :4]


def sample_weighted(cumulative_weights: Array, count: int, rng: np.random.Generator) -> Array:
    """Return `count` indices, sampled with replacement in proportion to their weights."""
    return np.searchsorted(cumulative_weights, rng.random(count) * cumulative_weights[-1], "right")


def select_hard_negatives(image: TrainingImage, boxes: Array, scores: Array) -> Array:
    """Return the top false positives after NMS, as zero-padded (NEGATIVES_PER_IMAGE, 5) boxes with scores.

    `boxes` is (n, 4) and `scores` is (n, classes): the network's output for `image`.
    """
    is_candidate = scores > MIN_SCORE
    is_candidate[:, list(image.unlabeled_classes)] = False
    box_indices, labels = np.nonzero(is_candidate)
    top_indices = np.argsort(-scores[box_indices, labels], kind="stable")[:MAX_CANDIDATES]
    box_indices, labels = box_indices[top_indices], labels[top_indices]
    boxes, scores = boxes[box_indices], scores[box_indices, labels]
    is_match = (compute_pairwise_iou(boxes, image.boxes) > MAX_GT_IOU) & (labels[:, None] == image.labels)
    is_ignored = is_covered_by_regions(boxes, image.boxes[image.labels == IGNORE_LABEL])
    is_negative = ~is_match.any(axis=1) & ~is_ignored
    negatives = np.zeros((NEGATIVES_PER_IMAGE, 5), np.float32)
    for row in negatives:
        if is_negative.any():
            index = is_negative.argmax()
            row[:] = (*boxes[index], scores[index])
            is_negative &= compute_pairwise_iou(boxes, boxes[index, None])[:, 0] < NMS_IOU
            is_negative[index] = False
    return negatives
