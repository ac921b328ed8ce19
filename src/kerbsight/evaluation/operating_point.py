"""Confidence thresholds for the best F1, or for a target precision, recall or false-positive count."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from kerbsight.config.schema import DetectSettings
from kerbsight.evaluation.average_precision import MatchResults
from kerbsight.structures.class_map import ClassMap
from kerbsight.utils.errors import KerbsightError

MIN_OBJECT_COUNT = 10
"""A class with fewer objects uses the global threshold."""
F1_TOLERANCE = 0.98
"""F1 is flat and noisy at its peak, so a threshold is the middle of the range within this fraction of it."""


def find_f1_threshold(match_results: Collection[MatchResults]) -> float | None:
    """Return the confidence with the best F1 over these classes, or None if they have no true positive."""
    scores = np.concatenate([result.scores[result.is_evaluated[:, 0]] for result in match_results])
    is_true_positive = np.concatenate(
        [result.is_true_positive[result.is_evaluated[:, 0], 0] for result in match_results]
    )
    if not is_true_positive.any():
        return None
    order = np.argsort(-scores, kind="stable")
    object_count = sum(result.gt_count for result in match_results)
    f1 = is_true_positive[order].cumsum() / (np.arange(1, len(order) + 1) + object_count)
    # Every threshold down to the next score keeps the same detections.
    bounds = np.append(scores[order], scores.min())
    ranks = np.flatnonzero(f1 >= F1_TOLERANCE * f1.max())
    return math.floor(1000 * float(bounds[ranks[0]] + bounds[ranks[-1] + 1]) / 2) / 1000


def fit_thresholds(settings: DetectSettings, match_results: dict[str, MatchResults]) -> DetectSettings:
    """Return `settings` with the best-F1 thresholds. Those in `settings.class_confidence` are kept."""
    fixed_labels = ClassMap(tuple(match_results)).encode(list(settings.class_confidence))
    thresholds = {
        name: threshold
        for label, (name, result) in enumerate(match_results.items())
        if result.gt_count >= MIN_OBJECT_COUNT
        and label not in fixed_labels
        and (threshold := find_f1_threshold([result]))
    }
    confidence = find_f1_threshold(match_results.values()) or settings.confidence
    return settings.model_copy(
        update={"confidence": confidence, "class_confidence": thresholds | settings.class_confidence}
    )


@dataclass(frozen=True)
class OperatingPointTarget:
    metric: str
    value: float
    """The minimum precision or recall as a fraction, or the maximum number of false positives."""

    @staticmethod
    def from_options(precision: float | None, recall: float | None) -> OperatingPointTarget | None:
        """Return the target that one of the arguments sets, or None if both are None."""
        if precision is not None and recall is not None:
            raise KerbsightError(f"set either `precision` or `recall`, got {precision} and {recall}")
        metric, value = ("recall", recall) if precision is None else ("precision", precision)
        if value is not None and not 0 < value <= 1:
            raise KerbsightError(f"`{metric}` must be a fraction in (0, 1], got {value}")
        return None if value is None else OperatingPointTarget(metric, value)

    def find_threshold(self, match_results: MatchResults) -> float | None:
        """Return the threshold that meets the target with the highest recall, or None if none meets it.

        For a recall target, precision is maximized instead.
        """
        scores, precision, recall = match_results.compute_pr_curve()
        # A threshold cannot separate equal scores.
        is_last_tie = np.diff(scores, append=-np.inf) != 0
        fp_counts = np.arange(1, len(scores) + 1) - (recall * match_results.gt_count).round()
        is_met, objective = {
            "precision": (precision >= self.value, recall),
            "recall": (recall >= self.value, precision),
            "false_positives": (fp_counts <= self.value, recall),
        }[self.metric]
        indices = np.flatnonzero(is_last_tie & is_met)
        return float(scores[indices[objective[indices].argmax()]]) if len(indices) else None

    def tabulate_thresholds(
        self, selection_results: dict[str, MatchResults], evaluation_results: dict[str, MatchResults]
    ) -> dict[str, Any]:
        """Return by class the threshold from `selection_results` and its metrics on `evaluation_results`."""
        table: dict[str, Any] = dict.fromkeys(selection_results)
        for name, result in selection_results.items():
            if (threshold := self.find_threshold(result)) is not None:
                table[name] = {
                    "confidence": threshold,
                    **evaluation_results[name].compute_metrics_at(threshold),
                }
        return table
