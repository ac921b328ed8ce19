"""Matching the detections of one class to the ground truth, and average precision (AP)."""

from dataclasses import dataclass

import numpy as np

from kerbsight.evaluation.matching import OverlapTable, match_greedily
from kerbsight.structures.boxes import compute_box_areas
from kerbsight.structures.class_map import IGNORE_LABEL, ClassMap
from kerbsight.structures.sample import CROWD, DIFFICULT, REGULAR
from kerbsight.utils.arrays import Array

AREA_RANGES = {"small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, np.inf)}
"""COCO's ranges of area, in source pixels."""


@dataclass(frozen=True, eq=False)
class MatchingMasks:
    """A protocol's rules for one class, as masks over the rows of an `OverlapTable`."""

    detection_mask: Array
    """The detections to evaluate."""
    gt_mask: Array
    """The ground truth that counts toward recall."""
    ignored_gt_mask: Array
    """A detection that matches one of these is neither a true nor a false positive."""
    crowd_mask: Array
    """Ignore regions, which match any number of detections by intersection over the detection's area."""
    iou_thresholds: Array
    match_best_only: bool = False
    """VOC's rule: a detection can match only its highest-IoU box, and ignored boxes can be reused."""


@dataclass(frozen=True, eq=False)
class MatchResults:
    """The matching of one class, by descending score.

    `is_true_positive` and `is_evaluated` have shape (detection_count, iou_threshold_count).
    """

    scores: Array
    image_indices: Array
    is_true_positive: Array
    is_evaluated: Array
    gt_image_indices: Array

    @property
    def gt_count(self) -> int:
        return len(self.gt_image_indices)

    def compute_pr_curve(self, threshold_index: int = 0) -> tuple[Array, Array, Array]:
        """Return the score, precision and recall at every evaluated detection, for one IoU threshold."""
        is_evaluated = self.is_evaluated[:, threshold_index]
        tp_count = self.is_true_positive[is_evaluated, threshold_index].cumsum()
        precision = tp_count / np.arange(1, len(tp_count) + 1)
        return self.scores[is_evaluated], precision, tp_count / max(self.gt_count, 1)

    def compute_average_precision(self, recall_points: Array | None) -> Array:
        """Return the AP in percent for every IoU threshold. See `integrate_pr_curve`."""
        curves = map(self.compute_pr_curve, range(self.is_true_positive.shape[1]))
        return np.array(
            [integrate_pr_curve(precision, recall, recall_points) for _, precision, recall in curves]
        )

    def compute_metrics_at(self, confidence: float) -> dict[str, float]:
        """Return precision, recall and F1 in percent, at `confidence` and the first IoU threshold."""
        is_confident = self.scores >= confidence
        tp_count = int(self.is_true_positive[is_confident, 0].sum())
        prediction_count = int(self.is_evaluated[is_confident, 0].sum())
        return {
            "precision": 100 * tp_count / max(prediction_count, 1),
            "recall": 100 * tp_count / max(self.gt_count, 1),
            "f1": 200 * tp_count / max(prediction_count + self.gt_count, 1),
        }


def compute_precision_envelope(precision: Array) -> Array:
    """Return the interpolated precision: the maximum at the same or a higher recall, on the last axis."""
    return np.maximum.accumulate(precision[..., ::-1], axis=-1)[..., ::-1]


def integrate_pr_curve(precision: Array, recall: Array, recall_points: Array | None) -> float:
    """Return the interpolated AP in percent, sampled at `recall_points`, or at all points if it is None."""
    envelope = compute_precision_envelope(precision)
    if recall_points is None:
        return 100 * float(envelope @ np.diff(recall, prepend=0))
    return 100 * float(np.append(envelope, 0)[np.searchsorted(recall, recall_points)].mean())


def build_default_masks(
    overlaps: OverlapTable, classes: ClassMap, iou_thresholds: list[Array]
) -> dict[str, MatchingMasks]:
    """Return masks by class name, for `iou_thresholds` by label.

    Difficult objects are ignored. Crowds of the class and ignored class names are ignore regions.
    """
    gt_labels, object_types = classes.encode(overlaps.gt_names), overlaps.gt_object_types
    detection_labels = overlaps.encode_labels(classes)
    return {
        name: MatchingMasks(
            detection_mask=detection_labels == label,
            gt_mask=(gt_labels == label) & (object_types == REGULAR),
            ignored_gt_mask=(gt_labels == label) & (object_types == DIFFICULT),
            crowd_mask=(gt_labels == IGNORE_LABEL) | ((gt_labels == label) & (object_types == CROWD)),
            iou_thresholds=iou_thresholds[label],
        )
        for label, name in enumerate(classes.classes)
    }


def match_detections(
    overlaps: OverlapTable, masks: MatchingMasks, area_range: tuple[float, float] = (0, np.inf)
) -> MatchResults:
    """Match detections by descending score, each to the unmatched ground truth with the highest IoU.

    Objects and unmatched detections whose area is outside `area_range` are ignored.
    """
    min_area, max_area = area_range
    is_object = masks.gt_mask & (min_area <= overlaps.gt_areas) & (overlaps.gt_areas <= max_area)
    gt_indices, detection_indices, pair_overlaps = _rank_pairs(overlaps, masks, is_object)
    is_reusable = masks.crowd_mask | (masks.ignored_gt_mask & masks.match_best_only)
    is_matched = match_greedily(
        detection_indices,
        gt_indices,
        overlaps.image_indices[detection_indices],
        pair_overlaps[:, None] >= masks.iou_thresholds,
        is_reusable[gt_indices],
    )

    indices = np.flatnonzero(masks.detection_mask)
    areas = compute_box_areas(overlaps.boxes[indices])[:, None]
    is_evaluated = np.tile((min_area <= areas) & (areas <= max_area), len(masks.iou_thresholds))
    is_true_positive = np.zeros_like(is_evaluated)
    pair_indices, threshold_indices = np.nonzero(is_matched)
    matches = np.searchsorted(indices, detection_indices[pair_indices]), threshold_indices
    is_evaluated[matches] = is_true_positive[matches] = is_object[gt_indices[pair_indices]]
    order = np.argsort(-overlaps.scores[indices], kind="stable")
    return MatchResults(
        overlaps.scores[indices[order]],
        overlaps.image_indices[indices[order]],
        is_true_positive[order],
        is_evaluated[order],
        overlaps.gt_image_indices[is_object],
    )


def _rank_pairs(overlaps: OverlapTable, masks: MatchingMasks, is_object: Array) -> tuple[Array, Array, Array]:
    """Return the ground-truth indices, detection indices and overlaps of the pairs, in matching order."""
    is_matchable = masks.gt_mask | masks.ignored_gt_mask | masks.crowd_mask
    gt_indices, detection_indices = overlaps.pair_gt_indices, overlaps.pair_detection_indices
    pairs = np.flatnonzero(is_matchable[gt_indices] & masks.detection_mask[detection_indices])
    gt_indices, detection_indices = gt_indices[pairs], detection_indices[pairs]
    is_crowd = masks.crowd_mask[gt_indices]
    pair_overlaps = np.where(is_crowd, overlaps.pair_ioa[pairs], overlaps.pair_iou[pairs])
    # On a tie, COCO's evaluator takes the later box and VOC's the earlier.
    tie_breaker = gt_indices if masks.match_best_only else -gt_indices
    is_fallback = is_crowd if masks.match_best_only else ~is_object[gt_indices]
    scores, image_indices = overlaps.scores[detection_indices], overlaps.image_indices[detection_indices]
    order = np.lexsort((tie_breaker, -pair_overlaps, is_fallback, detection_indices, -scores, image_indices))
    if masks.match_best_only:
        is_best = np.diff(detection_indices[order], prepend=-1) != 0
        order = order[is_best | is_crowd[order]]
    return gt_indices[order], detection_indices[order], pair_overlaps[order]


def average_over_classes(class_metrics: dict[str, dict[str, float]]) -> dict[str, object]:
    """Return the mean of every metric over the classes that have objects. The mean of `ap` is `map`."""
    present_metrics = [metrics for metrics in class_metrics.values() if metrics["objects"]]
    keys = [key for key in next(iter(class_metrics.values())) if key != "objects"]
    means = {
        key: sum(metrics[key] for metrics in present_metrics) / max(len(present_metrics), 1) for key in keys
    }
    absent = [name for name, metrics in class_metrics.items() if not metrics["objects"]]
    notes = [f"Left out of the means for lack of objects: {', '.join(absent)}."] if absent else []
    return {"map": means.pop("ap"), **means, "classes": class_metrics, "notes": notes}
