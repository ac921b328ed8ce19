"""Finding copies of images by pixel comparison, including re-encoded and resized copies."""

from collections.abc import Mapping, Sequence

import cv2
import numpy as np

from kerbsight.data.similarity import CHUNK_ROW_COUNT, THUMBNAIL_SIZE
from kerbsight.structures.sample import Sample
from kerbsight.utils.arrays import Array
from kerbsight.utils.concurrency import get_available_cpu_count, map_with_prefetch
from kerbsight.utils.image_io import read_gray_thumbnail, read_image
from kerbsight.utils.progress import track_progress

MAX_THUMBNAIL_RMS = 5
"""The largest root-mean-square difference in gray levels between the thumbnails of an image and its copy."""
CELL_SIZE, MAX_CELL_DIFFERENCE = 6, 24
"""The size of a comparison cell in pixels, and the maximum difference per cell in gray levels."""
EDGE_TOLERANCE = 0.25
"""The fraction of local contrast added to MAX_CELL_DIFFERENCE: resampling shifts edges by up to 1 px."""


def read_thumbnails(samples: Sequence[Sample]) -> dict[Sample, Array]:
    """Return each sample's flat grayscale thumbnail, which is cheaper than its whole descriptor."""
    thumbnails = {}
    decoded = map_with_prefetch(
        lambda sample: read_gray_thumbnail(sample.path, THUMBNAIL_SIZE), samples, get_available_cpu_count()
    )
    with track_progress("comparing images") as on_progress:
        for sample, thumbnail in zip(samples, decoded, strict=True):
            thumbnails[sample] = thumbnail.ravel()
            on_progress(len(thumbnails) / len(samples), "")
    return thumbnails


def find_copies(
    samples: Sequence[Sample], originals: Sequence[Sample], thumbnails: Mapping[Sample, Array]
) -> set[Sample]:
    """Return the `samples` that are copies of one of `originals`. Those without a thumbnail are skipped."""
    samples, originals = ([s for s in group if s in thumbnails] for group in (samples, originals))
    if not originals:
        return set()
    references = np.array([thumbnails[sample] for sample in originals], np.float64)
    squared_norms = np.square(references).sum(axis=1)
    pairs = []
    for start in range(0, len(samples), CHUNK_ROW_COUNT):
        batch = samples[start : start + CHUNK_ROW_COUNT]
        queries = np.array([thumbnails[sample] for sample in batch], np.float64)
        nearest = (squared_norms - 2 * queries @ references.T).argmin(axis=1)
        distances = np.sqrt(np.square(queries - references[nearest]).mean(axis=1))
        close_rows = np.flatnonzero(distances <= MAX_THUMBNAIL_RMS)
        pairs += [(batch[row], originals[nearest[row]]) for row in close_rows]
    matches = map_with_prefetch(lambda pair: _is_copy(*pair), pairs, get_available_cpu_count())
    return {sample for (sample, _), is_copy in zip(pairs, matches, strict=True) if is_copy}


def _is_copy(sample: Sample, original: Sample) -> bool:
    """Compare by cell: a static camera's images may differ only in an object too small for a thumbnail."""
    images = [read_image(sample.path), read_image(original.path)]
    height, width = np.maximum(np.minimum(images[0].shape, images[1].shape)[:2] // CELL_SIZE, 1).tolist()
    cells = [
        cv2.resize(cv2.cvtColor(image, cv2.COLOR_BGR2GRAY), (width, height), interpolation=cv2.INTER_AREA)
        for image in images
    ]
    contrasts = [cv2.morphologyEx(grid, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) for grid in cells]
    return bool((cv2.absdiff(*cells) <= MAX_CELL_DIFFERENCE + EDGE_TOLERANCE * np.minimum(*contrasts)).all())
