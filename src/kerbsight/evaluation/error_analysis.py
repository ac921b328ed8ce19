"""Classifying detection errors by type, and the confusion matrix."""

from dataclasses import dataclass

import numpy as np

from kerbsight.evaluation.matching import match_by_iou
from kerbsight.structures.boxes import compute_pairwise_iou, is_covered_by_regions
from kerbsight.structures.class_map import IGNORE_LABEL, ClassMap
from kerbsight.structures.detections import Detections
from kerbsight.structures.sample import Sample
from kerbsight.utils.arrays import Array

TRUE_POSITIVE = "hit"
LOCALIZATION_ERROR = "mislocated"
CLASSIFICATION_ERROR = "wrong class"
BACKGROUND_ERROR = "background"
IGNORED = "ignored"
MATCH_IOU, LOCALIZATION_IOU = 0.5, 0.1


@dataclass(frozen=True, eq=False)
class ImageErrors:
    """The errors in one image. A type never depends on lower scores, so it is valid at any threshold."""

    sample: Sample
    gt_labels: Array
    detections: Detections
    """Sorted by descending score, with the labels of the class map."""
    error_types: Array
    matched_gt_indices: Array
    """The object assigned to every detection, whether correct or not, or -1."""

    def compute_margins(self, thresholds: Array) -> Array:
        """Return each detection's score minus its class's entry in `thresholds`."""
        return self.detections.scores - thresholds[self.detections.labels]

    def find_missed_objects(self, thresholds: Array) -> Array:
        """Return the indices of the objects that no detection at the classes' `thresholds` is assigned to."""
        matched_indices = self.matched_gt_indices[self.compute_margins(thresholds) >= 0]
        return np.setdiff1d(np.flatnonzero(self.gt_labels >= 0), matched_indices)


def classify_errors(sample: Sample, detections: Detections, classes: ClassMap) -> ImageErrors:
    """Return the error type of every detection in `sample`. A duplicate is a localization error."""
    labels = classes.encode(detections.classes)[detections.labels]
    detections = Detections(detections.boxes, detections.scores, labels, classes.classes)[labels >= 0]
    detections = detections[np.argsort(-detections.scores, kind="stable")]
    gt_labels = sample.encode_labels(classes)
    # A final column of zeros lets argmax work on an image without objects.
    ious = np.pad(compute_pairwise_iou(detections.boxes, sample.boxes) * (gt_labels >= 0), ((0, 0), (0, 1)))
    same_class_ious = ious * (detections.labels[:, None] == np.append(gt_labels, IGNORE_LABEL))
    other_class_ious = ious - same_class_ious
    cases = [
        is_covered_by_regions(detections.boxes, sample.boxes[gt_labels == IGNORE_LABEL]),
        other_class_ious.max(axis=1) >= np.maximum(MATCH_IOU, same_class_ious.max(axis=1)),
        same_class_ious.max(axis=1) >= LOCALIZATION_IOU,
    ]
    error_types = np.select(cases, [IGNORED, CLASSIFICATION_ERROR, LOCALIZATION_ERROR], BACKGROUND_ERROR)
    gt_indices = np.select(cases, [-1, other_class_ious.argmax(axis=1), same_class_ious.argmax(axis=1)], -1)
    tp_indices, tp_gt_indices = match_by_iou(same_class_ious, MATCH_IOU)
    error_types[tp_indices], gt_indices[tp_indices] = TRUE_POSITIVE, tp_gt_indices
    return ImageErrors(sample, gt_labels, detections, error_types, gt_indices)


def count_errors(
    image_errors: list[ImageErrors], classes: ClassMap, thresholds: Array
) -> dict[str, dict[str, int]]:
    """Return counts by class and error type. Misses use the true class, all others the predicted one."""
    error_types = (TRUE_POSITIVE, "missed", LOCALIZATION_ERROR, CLASSIFICATION_ERROR, BACKGROUND_ERROR)
    counts = {name: dict.fromkeys(error_types, 0) for name in classes.classes}
    for errors in image_errors:
        is_counted = (errors.compute_margins(thresholds) >= 0) & (errors.error_types != IGNORED)
        labels = errors.detections.labels[is_counted]
        for label, error_type in zip(labels, errors.error_types[is_counted], strict=True):
            counts[classes.classes[label]][error_type] += 1
        for label in errors.gt_labels[errors.find_missed_objects(thresholds)]:
            counts[classes.classes[label]]["missed"] += 1
    return counts


def compute_confusion_matrix(image_errors: list[ImageErrors], classes: ClassMap, thresholds: Array) -> Array:
    """Return counts with true classes as rows and predicted classes as columns. Background is last."""
    matrix = np.zeros((len(classes.classes) + 1,) * 2, dtype=int)
    for errors in image_errors:
        is_confident = errors.compute_margins(thresholds) >= 0
        predicted_labels = np.full(len(errors.gt_labels), -1)
        for error_type in (CLASSIFICATION_ERROR, TRUE_POSITIVE):
            indices = np.flatnonzero(is_confident & (errors.error_types == error_type))[::-1]
            predicted_labels[errors.matched_gt_indices[indices]] = errors.detections.labels[indices]
        is_object = errors.gt_labels >= 0
        np.add.at(matrix, (errors.gt_labels[is_object], predicted_labels[is_object]), 1)
        is_background = is_confident & (errors.error_types == BACKGROUND_ERROR)
        np.add.at(matrix, (-1, errors.detections.labels[is_background]), 1)
    return matrix
