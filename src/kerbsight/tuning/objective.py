"""The metric that a search maximizes, in percent, and the confidence threshold that it implies."""

from collections.abc import Sequence

from kerbsight.config.schema import parse_fitness
from kerbsight.evaluation.evaluator import Evaluation
from kerbsight.evaluation.operating_point import OperatingPointTarget
from kerbsight.evaluation.predictor_evaluation import evaluate_predictor
from kerbsight.evaluation.protocols.registry import PROTOCOLS, SELECTION_PROTOCOL
from kerbsight.evaluation.protocols.wog_yolo import compute_compound_score
from kerbsight.inference.predictor import Predictor
from kerbsight.storage.model_metadata import ModelMetadata
from kerbsight.structures.sample import Sample
from kerbsight.utils.errors import KerbsightError, create_unknown_name_error


class Objective:
    def __init__(self, fitness: str, metadata: ModelMetadata) -> None:
        self._metric, name, self._false_positives_per_image = parse_fitness(fitness)
        self._label = int(metadata.class_map.encode([name])[0]) if name else None
        if name and (self._label or 0) < 0:
            raise create_unknown_name_error("class in `objective`", name, metadata.classes)
        self._metadata = metadata
        self.has_thresholds = self._metric == "recall"
        self._class_name = "" if self._label is None else metadata.classes[self._label]

    def require_objects(self, selection: Sequence[Sample]) -> None:
        """Raise if the objective names a class that has no object in `selection`."""
        labels = (sample.encode_labels(self._metadata.class_map) for sample in selection)
        if self._class_name and not any(self._label in sample_labels for sample_labels in labels):
            raise KerbsightError(
                f"the selection set has no {self._class_name}, which `objective` requires: "
                "too few sequences contain that class"
            )

    def compute_score(self, predictor: Predictor, samples: Sequence[Sample]) -> float:
        return self.score_evaluation(self.evaluate_predictor(predictor, samples))

    def evaluate_predictor(self, predictor: Predictor, samples: Sequence[Sample]) -> Evaluation:
        protocol = PROTOCOLS["paper"] if self._metric == "paper" else SELECTION_PROTOCOL
        return evaluate_predictor(predictor, samples, protocol)

    def score_evaluation(self, evaluation: Evaluation) -> float:
        if self._metric == "recall":
            return self._find_operating_point(evaluation)[1]
        metrics = evaluation.metrics
        if self._metric == "paper":
            return compute_compound_score(metrics)
        return metrics["classes"][self._class_name]["ap"] if self._class_name else metrics["map"]

    def select_thresholds(self, predictor: Predictor, samples: Sequence[Sample]) -> dict[str, float]:
        """Return the confidence threshold by class name. Only a recall objective has one."""
        if not self.has_thresholds:
            return {}
        return {self._class_name: self._find_operating_point(self.evaluate_predictor(predictor, samples))[0]}

    def _find_operating_point(self, evaluation: Evaluation) -> tuple[float, float]:
        """Return the threshold that meets the false-positive limit, and the recall at that threshold."""
        match_results, samples = evaluation.match_results[self._class_name], evaluation.samples
        image_count = sum(self._label not in s.find_unlabeled_classes(evaluation.classes) for s in samples)
        target = OperatingPointTarget("false_positives", self._false_positives_per_image * image_count)
        threshold = target.find_threshold(match_results) or 1.0
        return threshold, match_results.compute_metrics_at(threshold)["recall"]
