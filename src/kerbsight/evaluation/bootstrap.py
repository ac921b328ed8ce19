"""Confidence intervals of mAP from a cluster bootstrap over sequences or images."""

import math
from collections.abc import Sequence

import numpy as np

from kerbsight.evaluation.average_precision import MatchResults, compute_precision_envelope
from kerbsight.evaluation.evaluator import Evaluation
from kerbsight.structures.sample import Sample
from kerbsight.utils.arrays import Array

RESAMPLE_COUNT = 500
MIN_SEQUENCE_COUNT = 5
MAX_UNITS, MAX_BINS = 256, 64
"""Units are pooled at random, and ranks are binned, so that the cost does not grow with the data."""


def get_resampling_units(samples: Sequence[Sample]) -> tuple[str, Array]:
    """Return the unit's name in results ("drives" or "images"), and the unit index of every sample.

    The images of one sequence are correlated, so sequences are resampled if there are enough of them.
    """
    sequence_ids = [sample.sequence_id for sample in samples if sample.sequence_id]
    if len(sequence_ids) == len(samples) and len(set(sequence_ids)) >= MIN_SEQUENCE_COUNT:
        return "drives", np.unique(sequence_ids, return_inverse=True)[1]
    return "images", np.arange(len(samples))


def compute_bootstrap_deltas(evaluation: Evaluation) -> Array:
    """Return the mAP of every resample minus that of the whole split.

    The resamples depend only on the samples, so the deltas of two models on one split are paired.
    """
    rng = np.random.default_rng(0)
    unit_ids = get_resampling_units(evaluation.samples)[1]
    unit_ids = (rng.permutation(unit_ids.max() + 1) % MAX_UNITS)[unit_ids]
    unit_count = unit_ids.max() + 1
    resamples = rng.multinomial(unit_count, np.full(unit_count, 1 / unit_count), RESAMPLE_COUNT)
    weights = np.vstack([np.ones(unit_count), resamples])
    ap_sums, class_counts = np.zeros(len(weights)), np.zeros(len(weights))
    for name, result in evaluation.match_results.items():
        gt_counts = weights @ np.bincount(unit_ids[result.gt_image_indices], minlength=unit_count)
        areas = [
            _compute_weighted_pr_area(result, threshold_index, unit_ids, weights)
            for threshold_index in range(result.is_true_positive.shape[1])
        ]
        aps = np.mean(areas, axis=0) / gt_counts.clip(min=1)
        # The first row is the whole split, whose AP under the protocol sets the scale.
        ap_sums += aps * evaluation.metrics["classes"][name]["ap"] / (aps[0] or 1)
        class_counts += gt_counts > 0
    means = ap_sums / class_counts.clip(min=1)
    # A resample that lacks a rare class, or repeats its objects, can exceed the whole split's perfect score.
    max_delta = max(0, evaluation.max_achievable_map - evaluation.metrics["map"])
    return (means[1:] - means[0])[class_counts[1:] > 0].clip(max=max_delta)


def compute_confidence_interval(score: float, deltas: Array, lower_bound: float = 0) -> list[float]:
    """Return the 95% percentile interval of `score`, clipped to [`lower_bound`, 100]."""
    quantiles = np.quantile(deltas, [0.025, 0.975]) if len(deltas) else np.zeros(2)
    return (score + quantiles).clip(lower_bound, 100).tolist()


def compute_gain_interval(evaluation: Evaluation, baseline: Evaluation) -> list[float]:
    """Return the paired 95% interval of the mAP of `evaluation` minus that of `baseline`, on one split."""
    deltas = compute_bootstrap_deltas(evaluation) - compute_bootstrap_deltas(baseline)
    return compute_confidence_interval(evaluation.metrics["map"] - baseline.metrics["map"], deltas, -100)


def _compute_weighted_pr_area(
    result: MatchResults, threshold_index: int, unit_ids: Array, weights: Array
) -> Array:
    """Return the sum of interpolated precision over the true positives, for every row of `weights`."""
    is_evaluated = result.is_evaluated[:, threshold_index]
    is_tp = result.is_true_positive[is_evaluated, threshold_index]
    detection_units = unit_ids[result.image_indices[is_evaluated]]
    if not is_tp.any():
        return np.zeros(len(weights))
    # Every bin ends with a true positive. Detections after the last one do not affect AP.
    bin_size = math.ceil(is_tp.sum() / MAX_BINS)
    bins = (is_tp.cumsum() - is_tp) // bin_size
    keep_mask = np.arange(len(is_tp)) <= np.flatnonzero(is_tp)[-1]
    counts = np.zeros((2, weights.shape[1], bins[keep_mask].max() + 1))
    np.add.at(counts, (is_tp[keep_mask].astype(int), detection_units[keep_mask], bins[keep_mask]), 1)
    fp_counts, tp_counts = weights @ counts
    precision = tp_counts.cumsum(axis=1) / (tp_counts + fp_counts).cumsum(axis=1).clip(min=1)
    return (compute_precision_envelope(precision) * tp_counts).sum(axis=1)
