"""Evaluating the detections of a split under a protocol."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from kerbsight.evaluation.average_precision import (
    AREA_RANGES,
    MatchResults,
    average_over_classes,
    match_detections,
)
from kerbsight.evaluation.matching import OverlapTable
from kerbsight.evaluation.protocols.registry import EvaluationProtocol
from kerbsight.structures.class_map import ClassMap
from kerbsight.structures.detections import Detections
from kerbsight.structures.kitti_classes import DONT_CARE
from kerbsight.structures.sample import Sample
from kerbsight.utils.arrays import Array
from kerbsight.utils.errors import KerbsightError


class Evaluation:
    """The matching and metrics of `detections`, which has one element per sample.

    Detections of a class that a sample's dataset does not label are discarded.
    """

    def __init__(
        self,
        protocol: EvaluationProtocol,
        samples: Sequence[Sample],
        detections: Sequence[Detections],
        classes: ClassMap,
    ) -> None:
        detections = [
            _drop_unlabeled_classes(*pair, classes) for pair in zip(samples, detections, strict=True)
        ]
        self.protocol, self.samples, self.detections, self.classes = protocol, samples, detections, classes
        self._overlaps = OverlapTable(samples, detections)
        self._matching_masks = protocol.build_matching_masks(self._overlaps, classes)
        self.match_results = {
            name: match_detections(self._overlaps, masks) for name, masks in self._matching_masks.items()
        }

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """The protocol's metrics in percent: at least `map`, `classes` and `notes`."""
        if self.protocol.summarize_metrics:
            metrics = self.protocol.summarize_metrics(self._overlaps, self.classes, self.match_results)
        else:
            metrics = self._compute_default_metrics(self.match_results)
        return metrics | {"notes": metrics["notes"] + self._describe_unscored_classes()}

    @property
    def max_achievable_map(self) -> float:
        """The `map` of a perfect detector."""
        counts = [result.gt_count for result in self.match_results.values() if result.gt_count]
        return float(np.mean([self.protocol.compute_perfect_ap(count) for count in counts])) if counts else 0

    def select_images(self, indices: Sequence[int]) -> Evaluation:
        """Return the evaluation of the samples at `indices`."""
        samples, detections = [self.samples[i] for i in indices], [self.detections[i] for i in indices]
        return Evaluation(self.protocol, samples, detections, self.classes)

    def require_objects(self) -> None:
        """Raise if no object counts under the protocol, since AP is then undefined."""
        if not any(result.gt_count for result in self.match_results.values()):
            label_names = ", ".join(np.unique(self._overlaps.gt_names)) or "no objects"
            raise KerbsightError(
                f"no object to score: the scored classes are {', '.join(self.classes.classes)}, and the "
                f"labels have {label_names}. `classes` LABEL=CLASS maps a name; "
                "crowds and objects too difficult for the protocol do not count"
            )

    def _describe_unscored_classes(self) -> list[str]:
        is_scored = np.any([masks.gt_mask for masks in self._matching_masks.values()], axis=0)
        names, counts = np.unique(self._overlaps.gt_names, return_counts=True)
        scored_names = {*self._overlaps.gt_names[is_scored].tolist(), DONT_CARE}
        unscored = [
            f"{name} ({count})"
            for name, count, label in zip(names, counts, self.classes.encode(names), strict=True)
            if label < 0 and name not in scored_names
        ]
        return [f"Labeled objects outside the scored classes: {', '.join(unscored)}."] if unscored else []

    def compute_ap_by_size(self) -> dict[str, dict[str, Any]]:
        """Return `ap` and `objects` by COCO area range. `ap` is None for a range without objects."""
        table = {}
        for size_name, area_range in AREA_RANGES.items():
            match_results = {
                name: match_detections(self._overlaps, masks, area_range)
                for name, masks in self._matching_masks.items()
            }
            gt_count = sum(result.gt_count for result in match_results.values())
            table[size_name] = {
                "ap": self._compute_default_metrics(match_results)["map"] if gt_count else None,
                "objects": gt_count,
            }
        return table

    def _compute_default_metrics(self, match_results: dict[str, MatchResults]) -> dict[str, Any]:
        class_metrics = {}
        for name, result in match_results.items():
            aps = result.compute_average_precision(self.protocol.recall_points)
            class_metrics[name] = {"ap": float(aps.mean()), "objects": result.gt_count}
        return average_over_classes(class_metrics)


def get_evaluated_gt_boxes(
    protocol: EvaluationProtocol, samples: Sequence[Sample], classes: ClassMap
) -> list[Array]:
    """Return the (n, 4) boxes of every sample that count toward recall under `protocol`."""
    overlaps = OverlapTable(samples, _create_empty_results(samples))
    class_masks = protocol.build_matching_masks(overlaps, classes).values()
    is_object = np.any([masks.gt_mask for masks in class_masks], axis=0)
    sample_masks = np.split(is_object, np.cumsum([len(sample.boxes) for sample in samples])[:-1])
    return [sample.boxes[mask] for sample, mask in zip(samples, sample_masks, strict=True)]


def require_scorable_objects(
    protocol: EvaluationProtocol, samples: Sequence[Sample], classes: ClassMap
) -> None:
    """Raise as `Evaluation.require_objects` does, before any detections exist."""
    Evaluation(protocol, samples, _create_empty_results(samples), classes).require_objects()


def _drop_unlabeled_classes(sample: Sample, detections: Detections, classes: ClassMap) -> Detections:
    if not (unlabeled := sample.find_unlabeled_classes(classes)):
        return detections
    return detections[~np.isin(classes.encode(detections.classes), unlabeled)[detections.labels]]


def _create_empty_results(samples: Sequence[Sample]) -> list[Detections]:
    return [Detections(np.zeros((0, 4)), np.zeros(0), np.zeros(0, int), ())] * len(samples)
