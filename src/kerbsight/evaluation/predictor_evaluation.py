"""Evaluating a predictor on labeled images."""

from collections.abc import Sequence
from dataclasses import replace

from kerbsight.data.class_matching import rename_classes
from kerbsight.evaluation.evaluator import Evaluation
from kerbsight.evaluation.protocols.registry import EvaluationProtocol
from kerbsight.inference.predictor import Predictor
from kerbsight.structures.class_map import ClassMap
from kerbsight.structures.sample import Sample
from kerbsight.utils.progress import track_progress

MIN_DETECTION_LIMIT, DETECTIONS_PER_OBJECT = 200, 4
"""At a protocol's low threshold, NMS over all candidates would take longer than the network does."""


def evaluate_predictor(
    predictor: Predictor,
    samples: Sequence[Sample],
    protocol: EvaluationProtocol,
    classes: ClassMap | None = None,
) -> Evaluation:
    """Evaluate `predictor` at the protocol's thresholds, for `classes` or else the model's classes."""
    max_object_count = max(len(sample.boxes) for sample in samples)
    detection_limit = max(MIN_DETECTION_LIMIT, DETECTIONS_PER_OBJECT * max_object_count)
    max_detections = min(detection_limit, predictor.settings.max_detections)
    predictor = predictor.with_settings(**protocol.detect_settings, max_detections=max_detections)
    with track_progress("scoring") as on_progress:
        results = predictor.predict_samples(samples, on_progress)
    if classes and predictor.metadata.general_purpose:
        names = rename_classes(predictor.classes, classes.classes)
        results = [replace(result, classes=names) for result in results]
    return Evaluation(protocol, samples, results, classes or predictor.metadata.class_map)
