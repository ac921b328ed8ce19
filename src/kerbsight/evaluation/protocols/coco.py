"""COCO's box evaluation."""

from typing import Any

import numpy as np

from kerbsight.evaluation.average_precision import (
    MatchingMasks,
    MatchResults,
    average_over_classes,
    build_default_masks,
)
from kerbsight.evaluation.matching import OverlapTable
from kerbsight.structures.class_map import ClassMap
from kerbsight.utils.arrays import Array

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
RECALL_POINTS = np.linspace(0, 1, 101)
MAX_DETECTIONS = 100
"""The limit per class and image. It does not apply to a class with more objects than this in any image."""


def build_matching_masks(overlaps: OverlapTable, classes: ClassMap) -> dict[str, MatchingMasks]:
    """Return the default masks, limited to the MAX_DETECTIONS highest scores per class and image."""
    class_masks = build_default_masks(overlaps, classes, [IOU_THRESHOLDS] * len(classes.classes))
    for masks in class_masks.values():
        if not _is_crowded(overlaps.gt_image_indices[masks.gt_mask]):
            indices = np.flatnonzero(masks.detection_mask)
            indices = indices[np.argsort(-overlaps.scores[indices], kind="stable")]
            ranks = _rank_within_image(overlaps.image_indices[indices])
            masks.detection_mask[indices[ranks >= MAX_DETECTIONS]] = False
    return class_masks


def summarize_metrics(
    overlaps: OverlapTable, classes: ClassMap, match_results: dict[str, MatchResults]
) -> dict[str, Any]:
    """Return AP, AP50, AP75 and average recall in percent, by class and as means."""
    class_metrics = {}
    for name, result in match_results.items():
        ap, ranks = result.compute_average_precision(RECALL_POINTS), _rank_within_image(result.image_indices)
        class_metrics[name] = {"ap": float(ap.mean()), "ap50": float(ap[0]), "ap75": float(ap[5])}
        for key, limit in (("ar1", 1), ("ar10", 10), ("ar", np.inf)):
            tp_count = int(result.is_true_positive[ranks < limit].sum())
            class_metrics[name][key] = 100 * tp_count / (len(IOU_THRESHOLDS) * max(result.gt_count, 1))
        class_metrics[name]["objects"] = result.gt_count
    metrics: dict[str, Any] = average_over_classes(class_metrics)
    metrics["notes"] += [
        f"An image has over {MAX_DETECTIONS} {name} objects, so all detections of that class are scored."
        for name, result in match_results.items()
        if _is_crowded(result.gt_image_indices)
    ]
    return metrics


def _is_crowded(gt_image_indices: Array) -> bool:
    return bool(np.bincount(gt_image_indices).max(initial=0) > MAX_DETECTIONS)


def _rank_within_image(image_indices: Array) -> Array:
    """Return for every element the number of earlier elements with the same image index."""
    order = np.argsort(image_indices, kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(image_indices)) - np.searchsorted(image_indices[order], image_indices[order])
    return ranks
