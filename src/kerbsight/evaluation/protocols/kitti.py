"""KITTI's official 2D evaluation. docs/evaluation.md lists its rules."""

from typing import Any, NamedTuple

import numpy as np

from kerbsight.evaluation.average_precision import MatchingMasks, MatchResults, compute_precision_envelope
from kerbsight.evaluation.matching import OverlapTable, match_greedily
from kerbsight.structures import kitti_classes
from kerbsight.structures.boxes import compute_box_sizes
from kerbsight.structures.class_map import IGNORE_LABEL, ClassMap, find_case_variants
from kerbsight.structures.sample import CROWD, REGULAR
from kerbsight.utils.arrays import Array

RECALL_STEPS = 40


class Difficulty(NamedTuple):
    min_height: float
    max_occlusion: int
    max_truncation: float


DIFFICULTIES = {
    "easy": Difficulty(40, 0, 0.15),
    "moderate": Difficulty(25, 1, 0.30),
    "hard": Difficulty(25, 2, 0.50),
}


def build_matching_masks(
    overlaps: OverlapTable, classes: ClassMap, level: str = "moderate"
) -> dict[str, MatchingMasks]:
    """Return masks by class name for the difficulty `level`."""
    difficulty, detection_labels = DIFFICULTIES[level], overlaps.encode_labels(ClassMap(classes.classes))
    # The official rules decide for KITTI's class names, and `classes` for all others.
    official = {name.casefold() for name in kitti_classes.ALL_CLASSES}
    merge = {
        old: new for old, new in classes.merge.items() if not {old.casefold(), new.casefold()} <= official
    }
    ignore = (kitti_classes.DONT_CARE, *(name for name in classes.ignore if name.casefold() not in official))
    names, name_indices = np.unique(overlaps.gt_names, return_inverse=True)
    is_dont_care = ClassMap((), ignore=ignore).encode(names)[name_indices] == IGNORE_LABEL
    meets_difficulty = (
        (overlaps.gt_object_types == REGULAR)
        & (compute_box_sizes(overlaps.gt_boxes)[:, 1] > difficulty.min_height)
        & (overlaps.occlusion <= difficulty.max_occlusion)
        & (overlaps.truncation <= difficulty.max_truncation)
    )
    has_min_height = compute_box_sizes(overlaps.boxes)[:, 1] >= difficulty.min_height
    case_variants = find_case_variants(classes.classes)
    class_masks = {}
    for label, name in enumerate(classes.classes):
        distinct = dict.fromkeys(case_variants - {name}, "")
        class_map = ClassMap((name,), distinct | merge, kitti_classes.get_neighbor_classes([name]))
        gt_labels = class_map.encode(names)[name_indices]
        is_object = (gt_labels == 0) & meets_difficulty
        is_crowd = (gt_labels == 0) & (overlaps.gt_object_types == CROWD)
        class_masks[name] = MatchingMasks(
            detection_mask=(detection_labels == label) & has_min_height,
            gt_mask=is_object,
            ignored_gt_mask=(gt_labels >= IGNORE_LABEL) & ~is_object & ~is_crowd,
            crowd_mask=is_dont_care | is_crowd,
            iou_thresholds=np.array([kitti_classes.get_iou_threshold(name)]),
        )
    return class_masks


def summarize_metrics(
    overlaps: OverlapTable, classes: ClassMap, match_results: dict[str, MatchResults]
) -> dict[str, Any]:
    """Return AP40 and AP11 in percent by KITTI's matching. `map` is the mean moderate AP40."""
    metrics: dict[str, Any] = {
        name: {"ap": 0, "r40": {}, "r11": {}, "objects": {}} for name in classes.classes
    }
    for level, difficulty in DIFFICULTIES.items():
        for name, masks in build_matching_masks(overlaps, classes, level).items():
            precision = _compute_precision(overlaps, masks, difficulty.min_height)
            metrics[name]["r40"][level] = 100 * float(precision[1:].mean())
            metrics[name]["r11"][level] = 100 * float(precision[::4].mean())
            metrics[name]["objects"][level] = int(masks.gt_mask.sum())
    for row in metrics.values():
        row["ap"] = row["r40"]["moderate"]
    counts = {name: row["objects"]["moderate"] for name, row in metrics.items()}
    present = [metrics[name]["ap"] for name, count in counts.items() if count]
    return {
        "map": float(np.mean(present)) if present else 0.0,
        "classes": metrics,
        "notes": [
            _describe_low_object_count(name, count) for name, count in counts.items() if count <= RECALL_STEPS
        ],
    }


def compute_perfect_ap(object_count: int) -> float:
    """Return the AP40 of a perfect detector: n objects fill only n - 1 of the 40 recall steps."""
    return 100 * min(object_count - 1, RECALL_STEPS) / RECALL_STEPS


def _describe_low_object_count(name: str, count: int) -> str:
    if not count:
        return f"{name} has no moderate objects and is left out of the mean."
    max_ap = compute_perfect_ap(count)
    return f"{name} has only {count} moderate objects: a perfect detector would score {max_ap:.1f} R40."


def _compute_precision(overlaps: OverlapTable, masks: MatchingMasks, min_height: float) -> Array:
    """Return the interpolated precision at the 41 recall positions."""
    is_too_small = compute_box_sizes(overlaps.boxes)[:, 1] < min_height
    pair_mask = (
        (overlaps.pair_iou > masks.iou_thresholds[0])
        & (masks.gt_mask | masks.ignored_gt_mask)[overlaps.pair_gt_indices]
        & (masks.detection_mask | is_too_small)[overlaps.pair_detection_indices]
    )
    gt_indices = overlaps.pair_gt_indices[pair_mask]
    detection_indices = overlaps.pair_detection_indices[pair_mask]
    scores, is_evaluated = overlaps.scores[detection_indices], masks.detection_mask[detection_indices]
    is_tp = masks.gt_mask[gt_indices] & is_evaluated

    def match_pairs(preference: Array, thresholds: Array) -> Array:
        order = np.lexsort((detection_indices, -preference, gt_indices))
        image_indices = overlaps.gt_image_indices[gt_indices[order]]
        is_allowed = scores[order, None] >= thresholds
        is_matched = match_greedily(gt_indices[order], detection_indices[order], image_indices, is_allowed)
        return is_matched[np.argsort(order)]

    first_pass = match_pairs(scores, np.array([-np.inf]))[:, 0]
    thresholds = _select_score_thresholds(scores[first_pass & is_tp], int(masks.gt_mask.sum()))
    is_matched = match_pairs(np.where(is_evaluated, overlaps.pair_iou[pair_mask], 0), thresholds)
    tp_counts = is_matched[is_tp].sum(axis=0)
    can_be_fp = masks.detection_mask & ~overlaps.is_inside_regions(masks.crowd_mask, masks.iou_thresholds[0])
    confident_counts = can_be_fp.sum() - np.searchsorted(np.sort(overlaps.scores[can_be_fp]), thresholds)
    fp_counts = confident_counts - is_matched[can_be_fp[detection_indices]].sum(axis=0)
    precision = np.zeros(RECALL_STEPS + 1)
    precision[: len(thresholds)] = tp_counts / np.maximum(tp_counts + fp_counts, 1)
    return compute_precision_envelope(precision)


def _select_score_thresholds(tp_scores: Array, gt_count: int) -> Array:
    """Return the scores whose recall is nearest to every multiple of 1/40."""
    thresholds = []
    target_recall = 0.0
    for rank, score in enumerate(np.sort(tp_scores)[::-1].tolist(), 1):
        if rank == len(tp_scores) or (rank + 1) / gt_count - target_recall >= target_recall - rank / gt_count:
            thresholds.append(score)
            target_recall += 1 / RECALL_STEPS
    return np.array(thresholds)
