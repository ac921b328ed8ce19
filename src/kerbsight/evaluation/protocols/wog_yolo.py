"""The metrics of the WOG-YOLO paper (eqs. 21-26)."""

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
from kerbsight.structures.kitti_classes import WOG_YOLO_CLASS_MAP

IOU_THRESHOLD, CONFIDENCE_THRESHOLD, NMS_IOU = 0.5, 0.25, 0.5


def build_matching_masks(overlaps: OverlapTable, classes: ClassMap) -> dict[str, MatchingMasks]:
    """Return the default masks, with the paper's class map for names that `classes` does not map."""
    mapped_names = {name.casefold() for name in (*classes.classes, *classes.merge)}
    targets = {name.casefold() for name in classes.classes}
    merge = {
        old: new
        for old, new in WOG_YOLO_CLASS_MAP.merge.items()
        if old.casefold() not in mapped_names and new.casefold() in targets
    }
    merged = ClassMap(
        classes.classes, {**merge, **classes.merge}, (*WOG_YOLO_CLASS_MAP.ignore, *classes.ignore)
    )
    return build_default_masks(overlaps, merged, [np.array([IOU_THRESHOLD])] * len(classes.classes))


def summarize_metrics(
    overlaps: OverlapTable, classes: ClassMap, match_results: dict[str, MatchResults]
) -> dict[str, Any]:
    """Return all-points AP, and precision, recall and F1 at CONFIDENCE_THRESHOLD, in percent."""
    return average_over_classes(
        {
            name: {
                "ap": float(result.compute_average_precision(None)[0]),
                **result.compute_metrics_at(CONFIDENCE_THRESHOLD),
                "objects": result.gt_count,
            }
            for name, result in match_results.items()
        }
    )


def compute_compound_score(metrics: dict[str, Any]) -> float:
    """Return the denominator of eq. 26, in percent."""
    return 0.1 * metrics["precision"] + 0.1 * metrics["recall"] + 0.2 * metrics["f1"] + 0.6 * metrics["map"]
