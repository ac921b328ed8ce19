"""The evaluation protocols by name."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kerbsight.evaluation.average_precision import MatchingMasks, MatchResults, build_default_masks
from kerbsight.evaluation.matching import OverlapTable
from kerbsight.evaluation.protocols import coco, kitti, wog_yolo
from kerbsight.structures.class_map import ClassMap
from kerbsight.structures.kitti_classes import get_iou_threshold
from kerbsight.utils.arrays import Array
from kerbsight.utils.errors import create_unknown_name_error

type MetricSummarizer = Callable[[OverlapTable, ClassMap, dict[str, MatchResults]], dict[str, Any]]


@dataclass(frozen=True, eq=False)
class EvaluationProtocol:
    metric_name: str
    build_matching_masks: Callable[[OverlapTable, ClassMap], dict[str, MatchingMasks]]
    recall_points: Array | None
    detect_settings: dict[str, Any]
    """Overrides of the model's thresholds, since AP needs the low-confidence detections too."""
    summarize_metrics: MetricSummarizer | None = None
    """Computes the metrics of a protocol that has more than per-class AP."""
    compute_perfect_ap: Callable[[int], float] = lambda object_count: 100
    """The highest possible AP of a class with that many objects."""


def _build_voc_masks(overlaps: OverlapTable, classes: ClassMap) -> dict[str, MatchingMasks]:
    class_masks = build_default_masks(overlaps, classes, [np.array([0.5])] * len(classes.classes))
    return {name: replace(masks, match_best_only=True) for name, masks in class_masks.items()}


def _build_selection_masks(overlaps: OverlapTable, classes: ClassMap) -> dict[str, MatchingMasks]:
    return build_default_masks(
        overlaps, classes, [np.array([get_iou_threshold(name)]) for name in classes.classes]
    )


_EVALUATION_THRESHOLDS = {"confidence": 0.01}
PROTOCOLS = {
    "kitti": EvaluationProtocol(
        "Mean moderate R40",
        kitti.build_matching_masks,
        np.arange(1, 41) / 40,
        _EVALUATION_THRESHOLDS,
        kitti.summarize_metrics,
        kitti.compute_perfect_ap,
    ),
    "paper": EvaluationProtocol(
        "mAP at IoU 0.5",
        wog_yolo.build_matching_masks,
        None,
        {"confidence": 0.001, "nms_iou": wog_yolo.NMS_IOU},
        wog_yolo.summarize_metrics,
    ),
    "coco": EvaluationProtocol(
        "mAP at IoU 0.5 to 0.95",
        coco.build_matching_masks,
        coco.RECALL_POINTS,
        _EVALUATION_THRESHOLDS,
        coco.summarize_metrics,
    ),
    "voc": EvaluationProtocol("mAP at IoU 0.5", _build_voc_masks, None, _EVALUATION_THRESHOLDS),
    "voc07": EvaluationProtocol(
        "11-point mAP at IoU 0.5", _build_voc_masks, np.linspace(0, 1, 11), _EVALUATION_THRESHOLDS
    ),
}
SELECTION_PROTOCOL = EvaluationProtocol("All-points AP", _build_selection_masks, None, _EVALUATION_THRESHOLDS)
"""Used for model selection: unlike AP40, all-points AP is meaningful for a class with few objects."""


def get_protocol(name: str) -> EvaluationProtocol:
    if name not in PROTOCOLS:
        raise create_unknown_name_error("protocol", name, PROTOCOLS)
    return PROTOCOLS[name]
