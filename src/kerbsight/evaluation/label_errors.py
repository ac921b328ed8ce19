"""Ranking probable label errors by a trained model's disagreement with the labels."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from kerbsight.evaluation.error_analysis import (
    BACKGROUND_ERROR,
    CLASSIFICATION_ERROR,
    MATCH_IOU,
    TRUE_POSITIVE,
    ImageErrors,
    classify_errors,
)
from kerbsight.evaluation.evaluator import Evaluation
from kerbsight.structures.boxes import compute_pairwise_iou
from kerbsight.structures.sample import Sample
from kerbsight.utils.arrays import Array

MIN_CONFIDENCE = 0.3
MAX_LABEL_ERRORS = 200
MISSED_OBJECT_WEIGHT = 0.5
"""A missed object is weaker evidence of a label error than a confident detection."""
MISSED_OBJECT_CONFIDENCE = 0.05


def rank_label_errors(evaluation: Evaluation) -> list[dict[str, Any]]:
    """Return up to MAX_LABEL_ERRORS probable label errors, by descending `suspicion`."""
    image_errors = [
        classify_errors(sample, detections, evaluation.classes)
        for sample, detections in zip(evaluation.samples, evaluation.detections, strict=True)
    ]
    areas = np.concatenate([errors.sample.areas[errors.gt_labels >= 0] for errors in image_errors])
    median_area = float(np.median(areas)) if len(areas) else 1
    candidates = [error for errors in image_errors for error in _find_image_label_errors(errors, median_area)]
    return sorted(candidates, key=lambda error: -error["suspicion"])[:MAX_LABEL_ERRORS]


def _find_image_label_errors(errors: ImageErrors, median_area: float) -> Iterator[dict[str, Any]]:
    sample, detections = errors.sample, errors.detections
    is_tp = errors.error_types == TRUE_POSITIVE
    gt_scores = dict(zip(errors.matched_gt_indices[is_tp], detections.scores[is_tp], strict=True))
    for index in np.flatnonzero(detections.scores >= MIN_CONFIDENCE):
        name, score = detections.classes[detections.labels[index]], float(detections.scores[index])
        error_type, gt_index = errors.error_types[index], errors.matched_gt_indices[index]
        if error_type == BACKGROUND_ERROR:
            # The object may be labeled with a class that the model is not trained on.
            if compute_pairwise_iou(detections.boxes[[index]], sample.boxes).max(initial=0) < MATCH_IOU:
                yield _create_label_error(sample, "missing label", score, detections.boxes[index], None, name)
        elif gt_index >= 0 and (margin := score - gt_scores.get(gt_index, 0)) >= MIN_CONFIDENCE:
            issue_type = "wrong class" if error_type == CLASSIFICATION_ERROR else "misplaced box"
            gt_scores[gt_index] = 1  # limits the errors to one per object
            box, gt_name = sample.boxes[gt_index], sample.names[gt_index]
            yield _create_label_error(sample, issue_type, margin, box, gt_name, name)
    for index in errors.find_missed_objects(np.full(len(detections.classes), MISSED_OBJECT_CONFIDENCE)):
        # Small, occluded and truncated objects are missed even when their labels are correct.
        difficulty = 1 + max(0, sample.occlusion[index] + sample.truncation[index])
        score = MISSED_OBJECT_WEIGHT * (min(1, sample.areas[index] / median_area) / difficulty)
        box, gt_name = sample.boxes[index], sample.names[index]
        yield _create_label_error(sample, "nothing there", score, box, gt_name, None)


def _create_label_error(
    sample: Sample, issue_type: str, score: float, box: Array, gt_name: str | None, predicted_name: str | None
) -> dict[str, Any]:
    return {
        "image": str(sample.path),
        "kind": issue_type,
        "suspicion": round(float(score), 3),
        "box": box.astype(float).round(1).tolist(),
        "labelled": gt_name and str(gt_name),
        "seen": predicted_name,
    }
