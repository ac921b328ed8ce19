"""Duplicate images, and leakage between the train split and a holdout split."""

import filecmp
from pathlib import Path

import cv2
import numpy as np

from kerbsight.data.issues import IssueCollector
from kerbsight.data.similarity import SimilarityGraph
from kerbsight.structures.sample import Sample
from kerbsight.utils.arrays import Array
from kerbsight.utils.errors import FileError
from kerbsight.utils.image_io import read_image

THUMBNAIL_TOLERANCE, DETAIL_TOLERANCE = 1, 20
"""The maximum difference in gray levels between two encodings of one image, at 32x16 and at 128x64."""
MAX_SIMILAR_FRACTION = 0.1
"""Different sequences can show the same location, so this fraction of similar images is not leakage."""


def find_duplicates(samples: list[Sample], graph: SimilarityGraph) -> dict[Sample, Sample]:
    """Map each duplicate to an earlier sample with the same content."""
    pairs = np.unique(np.sort(graph.edges), axis=0)
    first, second = graph.thumbnails[pairs.T]
    is_equal = (np.maximum(first, second) - np.minimum(first, second)).max(axis=1) <= THUMBNAIL_TOLERANCE
    candidates = {samples[copy]: samples[original] for original, copy in pairs[is_equal][::-1]}
    return {
        copy: original for copy, original in candidates.items() if _is_duplicate(copy.path, original.path)
    }


def _is_duplicate(first: Path, second: Path) -> bool:
    """Compare at a higher resolution: a static camera's images may differ only below thumbnail scale."""
    if filecmp.cmp(first, second, shallow=False):
        return True
    images = [read_image(first), read_image(second)]
    if images[0].shape != images[1].shape:
        return True
    downscaled = [cv2.resize(image, (128, 64), interpolation=cv2.INTER_AREA) for image in images]
    return bool(cv2.absdiff(*downscaled).max() <= DETAIL_TOLERANCE)


def check_sequence_leakage(
    train: list[Sample], holdout: list[Sample], split: str, collector: IssueCollector
) -> None:
    """Add an error for each image and each sequence that is in both `train` and `holdout`, named `split`."""
    train_samples, train_sequences = set(train), {sample.sequence_id for sample in train} - {None}
    for sample in holdout:
        if sample in train_samples:
            collector.add_error("leak", FileError(sample.path, None, f"is listed in both train and {split}"))
        elif sample.sequence_id in train_sequences:
            train_sequences.remove(sample.sequence_id)
            reason = f"its sequence, {sample.sequence_id}, has images in both train and {split}"
            collector.add_error("leak", FileError(sample.path, None, reason))


def find_cross_split_matches(
    samples: list[Sample], graph: SimilarityGraph, is_train: Array, is_holdout: Array
) -> dict[Sample, Sample]:
    """Map each holdout sample that is similar to a training sample to that sample."""
    matches = graph.find_similar(is_holdout, is_train)
    return {samples[query]: samples[reference] for query, reference in matches.items()}
