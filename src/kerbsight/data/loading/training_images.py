"""Training images, decoded once and resized to the network's input size."""

from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np

from kerbsight.structures.boxes import MAX_STRIDE, compute_box_areas, round_up_to_stride
from kerbsight.structures.class_map import BACKGROUND_LABEL, ClassMap
from kerbsight.structures.input_layout import Band, InputLayout, create_layout
from kerbsight.structures.sample import Sample
from kerbsight.utils.arrays import Array
from kerbsight.utils.concurrency import map_with_prefetch
from kerbsight.utils.image_io import compute_resized_shape, read_image, read_image_header
from kerbsight.utils.progress import track_progress

SMALL_OBJECT_PIXELS = 18
"""The input size is chosen so that 90% of the objects have at least about this square root of area."""
INPUT_SIZE_LIMITS = (320, 1280)
MAX_MEASURED_IMAGES = 1000
TRAINING_BAND_HEIGHT_FACTOR = 1.25
"""Leaves rows for the crops that zoom out."""
MAX_BAND_SHIFT = 0.05
"""The maximum vertical offset of the band, as a fraction of the image height."""


@dataclass(frozen=True, eq=False)
class TrainingImage:
    """`boxes` are in the resized image's pixels. `labels` are class indices or IGNORE_LABEL."""

    path: Path
    size: tuple[int, int]
    boxes: Array
    labels: Array
    cached_pixels: Array | None
    input_size: int
    layout: InputLayout
    unlabeled_classes: tuple[int, ...] = ()
    """The labels of the classes for which the image is not background."""

    def load_pixels(self) -> Array:
        """Return the (height, width, 3) pixels at `size`, decoding the file if they are not cached."""
        image = self.cached_pixels
        if image is None:
            image = self.layout.render(read_image(self.path))
        return image if image.shape[1::-1] == self.size else cv2.resize(image, self.size)

    def with_input_size(self, input_size: int) -> TrainingImage:
        """Return a copy rescaled to `input_size`, which references the same `cached_pixels`."""
        if input_size == self.input_size:
            return self
        size = compute_resized_shape(*self.size, round(max(self.size) * input_size / self.input_size))
        boxes = self.boxes * np.tile(np.divide(size, self.size), 2)
        return replace(self, size=size, boxes=boxes, input_size=input_size)


def select_samples_with_objects(samples: list[Sample], classes: ClassMap) -> list[Sample]:
    return [sample for sample in samples if (sample.encode_labels(classes) >= 0).any()]


def choose_input_size(labeled_samples: list[Sample], classes: ClassMap) -> int:
    """Return a long side that just resolves the small objects, without upscaling a typical image."""
    image_sizes, relative_sizes = [], []
    for index in np.random.default_rng(0).permutation(len(labeled_samples))[:MAX_MEASURED_IMAGES]:
        sample = labeled_samples[index]
        image_sizes.append(read_image_header(sample.path).size)
        object_sizes = np.sqrt(compute_box_areas(sample.boxes[sample.encode_labels(classes) >= 0]))
        relative_sizes += list(object_sizes / max(image_sizes[-1]))
    target_size = np.clip(SMALL_OBJECT_PIXELS / np.quantile(relative_sizes, 0.1), *INPUT_SIZE_LIMITS)
    long_side, short_side = np.median(np.sort(image_sizes)[:, ::-1], axis=0)
    min_size, max_size = (max(64, round_up_to_stride(min(limit, long_side))) for limit in INPUT_SIZE_LIMITS)
    choices = range(min_size, max_size + 1, MAX_STRIDE)
    # Rows of padding cost as much as rows of image, so a size that nearly fills its rows is preferred.
    heights = [compute_resized_shape(long_side, short_side, size)[1] for size in choices]
    padding_ratios = [round_up_to_stride(height) / height for height in heights]
    return choices[np.argmin(np.abs(np.log(np.divide(choices, target_size))) + np.log(padding_ratios))]


def load_training_images(
    samples: list[Sample],
    classes: ClassMap,
    input_size: int,
    cache_mb: int,
    threads: int,
    band: Band | None = None,
) -> dict[Sample, TrainingImage]:
    """Decode every image, so that a corrupt file fails early, and cache up to `cache_mb` of pixels.

    With a `band`, each image has the two-pass layout, with a taller band at a random offset.
    """

    def load_image(sample_and_shift: tuple[Sample, float]) -> tuple[Array, InputLayout]:
        sample, shift = sample_and_shift
        image = read_image(sample.path)
        training_band = band.adjust(shift, TRAINING_BAND_HEIGHT_FACTOR) if band else None
        layout = create_layout((image.shape[1], image.shape[0]), input_size, training_band)
        return layout.render(image), layout

    images = {}
    remaining_bytes = cache_mb * 2**20
    shifts = np.random.default_rng(0).uniform(-MAX_BAND_SHIFT, MAX_BAND_SHIFT, len(samples)).tolist()
    decoded = map_with_prefetch(load_image, zip(samples, shifts, strict=True), threads)
    with track_progress("reading images") as on_progress:
        for count, (sample, (image, layout)) in enumerate(zip(samples, decoded, strict=True), 1):
            labels = sample.encode_labels(classes)
            keep_mask = labels != BACKGROUND_LABEL
            boxes, labels = layout.project_boxes(sample.boxes[keep_mask], labels[keep_mask])
            remaining_bytes -= image.nbytes
            cached = image if remaining_bytes >= 0 else None
            images[sample] = TrainingImage(
                sample.path,
                layout.size,
                boxes,
                labels,
                cached,
                input_size,
                layout,
                sample.find_unlabeled_classes(classes),
            )
            on_progress(count / len(samples), "")
    return images
