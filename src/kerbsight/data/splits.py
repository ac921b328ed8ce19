"""Train/holdout splits that keep every sequence within one subset."""

import bisect
import hashlib
import logging
from collections.abc import Callable, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from kerbsight.data.image_hashes import exclude_images, hash_images
from kerbsight.data.similarity import ImageDescriptor, SimilarityGraph, compute_descriptors
from kerbsight.structures.class_map import ClassMap
from kerbsight.structures.sample import Sample
from kerbsight.utils.arrays import Array
from kerbsight.utils.errors import KerbsightError
from kerbsight.utils.sorting import pad_numbers

logger = logging.getLogger(__name__)

MAX_PERMUTATIONS = 2000
TIME_BLOCK_COUNT, GAP_FRACTION = 10, 0.02
MIN_HOLDOUT_FRACTION, MAX_HOLDOUT_FRACTION = 0.05, 0.5
"""The bounds of the holdout fraction, where the requested fraction cannot be met."""
MIN_PERIOD = 50
"""The number of frames in each of the first periods of a single recording."""

DescriptorSource = Callable[[Sequence[Sample]], list[ImageDescriptor]]


class HoldoutSplit(NamedTuple):
    train: list[Sample]
    holdout: list[Sample]


def split_by_stable_hash(
    samples: list[Sample],
    classes: ClassMap,
    holdout_fraction: float,
    get_descriptors: DescriptorSource = compute_descriptors,
) -> HoldoutSplit:
    """Return a split in which adding samples does not reassign the existing ones.

    A group is held out if the hash of its sequence id, or of its first image, is below `holdout_fraction`.
    A dataset that is too small for that gets the result of `split_by_sequence`.
    """
    if len(samples) < 2:
        return split_by_sequence(samples, classes, holdout_fraction)
    time_order = _sort_by_time(samples)
    groups, is_continuous = _find_groups(samples, time_order, get_descriptors, is_stable=True)
    if _is_one_recording(groups, is_continuous):
        masks = _split_recording(len(samples), holdout_fraction)
        train_mask, holdout_mask = (mask[np.argsort(time_order)] for mask in masks)
    else:
        first_indices = time_order[np.unique(groups[time_order], return_index=True)[1]]
        hashes = _hash_groups(samples, [samples[index] for index in first_indices])
        counts = _count_by_group(samples, groups, classes)
        holdout_mask = np.isin(groups, _select_by_hash(counts, hashes, holdout_fraction))
        train_mask = _exclude_gaps(holdout_mask, time_order, is_continuous)
    split = _select_subsets(samples, train_mask, holdout_mask)
    if all(any((sample.encode_labels(classes) >= 0).any() for sample in subset) for subset in split):
        return split
    return split_by_sequence(samples, classes, holdout_fraction)


def split_by_sequence(samples: list[Sample], classes: ClassMap, holdout_fraction: float) -> HoldoutSplit:
    """Return a split that holds out about `holdout_fraction` of the images and of every class's objects.

    The split depends only on the data, so it is the same for every command and seed.
    """
    if len(samples) < 2:
        raise KerbsightError(f"at least two labeled images are needed to hold one out, got {len(samples)}")
    time_order = _sort_by_time(samples)
    groups, is_continuous = _find_groups(samples, time_order, compute_descriptors)
    if _is_one_recording(groups, is_continuous):
        groups = np.argsort(time_order) * min(TIME_BLOCK_COUNT, len(samples)) // len(samples)
        is_continuous = np.ones_like(is_continuous)
    counts = _count_by_group(samples, groups, classes)
    holdout_mask = np.isin(groups, _select_holdout_groups(counts, holdout_fraction))
    return _select_subsets(samples, _exclude_gaps(holdout_mask, time_order, is_continuous), holdout_mask)


def split_off_unseen_samples(
    samples: list[Sample], classes: ClassMap, holdout_fraction: float, training_hashes: set[bytes]
) -> HoldoutSplit:
    """Like `split_by_sequence`, but hold out no sequence with an image in `training_hashes`.

    `holdout` is empty if fewer than two images qualify.
    """
    split = split_by_sequence(samples, classes, holdout_fraction)
    unseen = set(exclude_images(samples, training_hashes))
    if unseen.issuperset(split.holdout):
        return split
    seen_sequences = {sample.sequence_id for sample in samples if sample not in unseen} - {None}
    candidates = [
        sample for sample in samples if sample in unseen and sample.sequence_id not in seen_sequences
    ]
    if len(candidates) < 2:
        return HoldoutSplit(samples, [])
    candidate_fraction = min(holdout_fraction * len(samples) / len(candidates), MAX_HOLDOUT_FRACTION)
    split = split_by_sequence(candidates, classes, candidate_fraction)
    excluded = set(candidates) - set(split.train)
    return HoldoutSplit([sample for sample in samples if sample not in excluded], split.holdout)


def extend_split(split: HoldoutSplit, addition: HoldoutSplit) -> HoldoutSplit:
    """Return both splits as one. An added sample of a sequence in `split` goes to that sequence's subset.

    In a recording that is split into time blocks, it joins the block that surrounds it in file name order.
    It is omitted if it lies between two blocks.
    """
    frames: dict[str | None, list[tuple[str, int]]] = {}
    for subset_index, subset in enumerate(split):
        for sample in subset:
            if sample.sequence_id:
                frames.setdefault(sample.sequence_id, []).append(
                    (pad_numbers(sample.path.name), subset_index)
                )
    for sequence_frames in frames.values():
        sequence_frames.sort()
    extended = HoldoutSplit(list(split.train), list(split.holdout))
    for subset_index, subset in enumerate(addition):
        for sample in subset:
            sequence_frames = frames.get(sample.sequence_id, [])
            position = bisect.bisect(sequence_frames, (pad_numbers(sample.path.name),))
            neighbors = sequence_frames[max(0, position - 1) : position + 1]
            subset_indices = {index for _, index in neighbors} or {subset_index}
            if len(subset_indices) == 1:
                extended[subset_indices.pop()].append(sample)
    return extended


def _sort_by_time(samples: list[Sample]) -> Array:
    return np.array(sorted(range(len(samples)), key=lambda index: pad_numbers(str(samples[index].path))))


def _find_groups(
    samples: list[Sample], time_order: Array, get_descriptors: DescriptorSource, is_stable: bool = False
) -> tuple[Array, Array]:
    """Return each sample's group id, and whether each consecutive pair in `time_order` is continuous."""
    sequence_ids = [sample.sequence_id for sample in samples if sample.sequence_id]
    if len(sequence_ids) == len(samples):
        groups = np.unique(sequence_ids, return_inverse=True)[1]
        return groups, np.diff(groups[time_order]) == 0
    logger.info("The images have no sequence ids, so they are grouped by visual similarity.")
    graph = SimilarityGraph(get_descriptors(samples))
    edge_mask = graph.select_stable_links(np.argsort(time_order)) if is_stable else None
    groups = graph.compute_group_ids(edge_mask)
    return groups, graph.are_similar(np.column_stack([time_order[:-1], time_order[1:]]))


def _is_one_recording(groups: Array, is_continuous: Array) -> bool:
    if is_one := bool(groups.max() == 0 or is_continuous.all()):
        logger.info("All images are from one recording: it is split into time blocks with gaps between them.")
    return is_one


def _count_by_group(samples: list[Sample], groups: Array, classes: ClassMap) -> Array:
    """Return a (groups, 1 + classes) array: the image count, then the object count of each class."""
    counts = np.zeros((groups.max() + 1, 1 + len(classes.classes)))
    for sample, group in zip(samples, groups, strict=True):
        labels = sample.encode_labels(classes)
        counts[group] += [1, *np.bincount(labels[labels >= 0], minlength=len(classes.classes))]
    return counts


def _exclude_gaps(holdout_mask: Array, time_order: Array, is_continuous: Array) -> Array:
    """Return the mask of images that are neither held out nor next to a split boundary in a recording."""
    train_mask, gap = ~holdout_mask, round(GAP_FRACTION * len(holdout_mask))
    for boundary in np.flatnonzero(is_continuous & np.diff(holdout_mask[time_order])) + 1:
        train_mask[time_order[max(0, boundary - gap) : boundary + gap]] = False
    return train_mask


def _select_subsets(samples: list[Sample], train_mask: Array, holdout_mask: Array) -> HoldoutSplit:
    return HoldoutSplit(list(compress(samples, train_mask)), list(compress(samples, holdout_mask)))


def _split_recording(frame_count: int, holdout_fraction: float) -> tuple[Array, Array]:
    """Return the train and holdout masks in time order. The middle of each period is held out.

    A period's length depends only on its start, so appending frames reassigns no earlier frame.
    """
    train_mask, holdout_mask = np.ones(frame_count, bool), np.zeros(frame_count, bool)
    start = 0
    while start < frame_count:
        length = max(MIN_PERIOD, start // 2)
        first, last = (start + round(length * (1 + sign * holdout_fraction) / 2) for sign in (-1, 1))
        gap = round(2 * GAP_FRACTION * length)
        holdout_mask[first:last], train_mask[first - gap : last + gap] = True, False
        start += length
    return train_mask, holdout_mask


def _hash_groups(samples: list[Sample], first_samples: list[Sample]) -> Array:
    """Return a number in [0, 1) for each group, from its first sample's sequence id or image file."""
    if all(sample.sequence_id for sample in samples):
        keys = [str(sample.sequence_id).encode(errors="surrogateescape") for sample in first_samples]
    else:
        keys = hash_images(first_samples)
    return np.array([int.from_bytes(hashlib.sha256(key).digest()[:6]) / 2**48 for key in keys])


def _select_by_hash(counts: Array, hashes: Array, holdout_fraction: float) -> list[int]:
    """Return the groups with a hash below `holdout_fraction`, and more until MIN_HOLDOUT_FRACTION is reached.

    A group is skipped if it would exceed MAX_HOLDOUT_FRACTION, or take the last training objects of a class.
    """
    counts = counts[:, counts.sum(axis=0) > 0]
    totals, holdout_counts, selected = counts.sum(axis=0), np.zeros(counts.shape[1]), []
    for group in np.argsort(hashes, kind="stable").tolist():
        is_sufficient = holdout_counts[0] >= MIN_HOLDOUT_FRACTION * totals[0] and holdout_counts[1:].any()
        if hashes[group] >= holdout_fraction and is_sufficient:
            break
        new_counts = holdout_counts + counts[group]
        if new_counts[0] <= MAX_HOLDOUT_FRACTION * totals[0] and (new_counts < totals).all():
            holdout_counts = new_counts
            selected.append(group)
    return selected


def _select_holdout_groups(counts: Array, holdout_fraction: float) -> Array:
    """Return the lowest-cost prefix among random permutations of the groups."""
    counts = counts[:, counts.sum(axis=0) > 0]
    fractions = counts / counts.sum(axis=0)
    rng = np.random.default_rng(0)
    best_cost, best_groups = np.inf, np.array([0])
    # Many small groups balance themselves, so they need fewer permutations.
    for _ in range(int(np.clip(2e7 / fractions.size, 10, MAX_PERMUTATIONS))):
        order = rng.permutation(len(counts))
        cumulative = fractions[order].cumsum(axis=0)[:-1]
        # A class that is missing from training is worse than one that is missing from the holdout set.
        penalties = np.select([cumulative == 0, cumulative > 1 - 1e-9], [2, 4])
        costs = (np.abs(cumulative - holdout_fraction) + penalties).sum(axis=1)
        if costs.min() < best_cost:
            best_cost, best_groups = costs.min(), order[: costs.argmin() + 1]
    return best_groups
