"""Choosing, from the labels, the band of rows that a second pass sees at a higher resolution."""

import itertools

import numpy as np

from kerbsight.data.dataset import subsample_evenly
from kerbsight.structures.boxes import MAX_STRIDE, compute_box_areas
from kerbsight.structures.class_map import ClassMap
from kerbsight.structures.input_layout import Band, BandLayout, create_layout, has_same_aspect_ratio
from kerbsight.structures.sample import Sample
from kerbsight.utils.arrays import Array
from kerbsight.utils.image_io import read_image_header

MAX_IMAGE_COUNT, MIN_OBJECT_COUNT = 1000, 100
HALF_RECALL_SIZE = 14
"""The root of the area, in input pixels, at which the proxy expects half of the objects to be found."""
HORIZON_SHIFTS = (-0.1, -0.05, 0, 0, 0, 0, 0.05, 0.1)
"""The proxy is averaged over these shifts, as fractions of the height, which gives the band its margin."""
MIN_PROXY_GAIN = 0.005
"""Low, since a useless band is turned off after training. KITTI gains 0.01 to 0.04; scattered boxes -0.1."""
MIN_ZOOM = 1.1
CENTER_COUNT = 51


def fit_band(samples: list[Sample], classes: ClassMap, input_size: int) -> Band | None:
    """Return the band with the best expected recall at the cost of one pass at `input_size`.

    Return None if one pass is expected to do about as well, or if the images differ in aspect ratio.
    """
    samples = subsample_evenly(samples, MAX_IMAGE_COUNT)
    image_sizes = [read_image_header(sample.path).size for sample in samples]
    width, height = image_size = image_sizes[0]
    labels = np.concatenate([sample.encode_labels(classes) for sample in samples])
    if (labels >= 0).sum() < MIN_OBJECT_COUNT or not all(
        has_same_aspect_ratio(size, image_size) for size in image_sizes
    ):
        return None
    boxes = np.concatenate(
        [sample.boxes * width / size[0] for sample, size in zip(samples, image_sizes, strict=True)]
    )
    boxes, labels = boxes[labels >= 0], labels[labels >= 0]
    object_sizes, weights = np.sqrt(compute_box_areas(boxes)), np.bincount(labels)[labels] ** -0.5

    def estimate_recall(scales: Array | float) -> float:
        cubes = (scales * object_sizes) ** 3
        return float(np.average(cubes / (cubes + HALF_RECALL_SIZE**3), weights=weights))

    def estimate_band_recall(band: Band) -> float:
        recalls = {}
        for shift in set(HORIZON_SHIFTS):
            layout = create_layout(image_size, input_size, band.adjust(shift, 1))
            assert isinstance(layout, BandLayout)
            scales = np.where(
                layout.contains_boxes(boxes), layout.band_width / width, layout.size[1] / height
            )
            recalls[shift] = estimate_recall(scales)
        return float(np.mean([recalls[shift] for shift in HORIZON_SHIFTS]))

    scale = input_size / max(image_size)
    bands = []
    for input_height, center in itertools.product(
        range(2 * MAX_STRIDE, round(scale * height), MAX_STRIDE), np.linspace(0, 1, CENTER_COUNT)
    ):
        # The band gets the pixels of one pass that the coarse copy leaves, up to its native resolution.
        band_scale = min(1, scale**2 * height / input_height - input_height / height)
        radius = input_height / max(band_scale, scale) / height / 2
        if band_scale >= MIN_ZOOM * scale and radius <= center <= 1 - radius:
            bands.append(Band(top=center - radius, bottom=center + radius, zoom=band_scale / scale))
    band = max(bands, key=estimate_band_recall, default=None)
    return band if band and estimate_band_recall(band) >= estimate_recall(scale) + MIN_PROXY_GAIN else None
