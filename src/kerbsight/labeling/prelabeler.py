"""The models that propose labels, and the mapping of their classes to the user's."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from kerbsight.config.schema import DataSettings, DetectSettings
from kerbsight.data.class_mapping import ClassOption, parse_class_option, remap_classes
from kerbsight.data.class_matching import rename_classes
from kerbsight.inference.loading import load
from kerbsight.inference.postprocessing import apply_nms
from kerbsight.structures.class_map import BACKGROUND_LABEL, ClassMap
from kerbsight.structures.detections import Detections
from kerbsight.utils.arrays import Array
from kerbsight.utils.errors import KerbsightError
from kerbsight.utils.file_io import PathLike

HUB_PREFIX = "hf:"
PROPOSAL_THRESHOLD_RATIO = 0.5
"""Detections down to this fraction of their class's threshold count toward a frame's uncertainty."""
MERGE_SETTINGS = DetectSettings(vote=False, nms_iou=0.8)
"""Removes the second box of an object that was detected as two merged classes."""


@dataclass(frozen=True, eq=False)
class Prelabeler:
    detect: Callable[[Array], Detections]
    """Returns the detections in a BGR image, including those somewhat below `thresholds`."""
    model_classes: tuple[str, ...]
    thresholds: Array
    worker_count: int
    classes: tuple[str, ...]
    """The output classes."""
    output_labels: Array
    """The index in `classes` of each model class. It is negative for one that is dropped."""

    def select_prelabels(self, detections: Detections) -> Detections:
        """Return the `detections` that reach their threshold, with the output classes."""
        labels = self.output_labels[detections.labels]
        is_selected = (labels >= 0) & (detections.scores >= self.thresholds[detections.labels])
        selected = replace(detections, labels=labels, classes=self.classes)[is_selected]
        return apply_nms(selected, np.zeros(len(self.classes), np.float32), MERGE_SETTINGS)

    def list_undetectable_classes(self) -> list[str]:
        return [name for label, name in enumerate(self.classes) if label not in self.output_labels]


def is_hugging_face_model(model: PathLike) -> bool:
    """Return whether `model` is `hf:OWNER/NAME`, or the directory of a downloaded model."""
    return str(model).startswith(HUB_PREFIX) or Path(model, "preprocessor_config.json").is_file()


def load_prelabeler(
    model: PathLike,
    classes: ClassOption,
    *,
    conf: float | None = None,
    imgsz: int | None = None,
    threads: int,
    image_count: int,
) -> Prelabeler:
    """Load any model, for about `image_count` images. The other parameters are those of `label`."""
    detect: Callable[[Array], Detections]
    if is_hugging_face_model(model):
        if imgsz:
            raise KerbsightError("`imgsz` has no effect on a Hugging Face model")
        from kerbsight.labeling.hugging_face import HuggingFaceDetector

        detect = detector = HuggingFaceDetector(str(model).removeprefix(HUB_PREFIX), conf, threads)
        names, thresholds, worker_count = detector.classes, np.zeros(len(detector.classes)), 0
    else:
        # A mistyped run directory looks like a repository's name, and must not cause a network request.
        if re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(model)) and not Path(model).parent.exists():
            raise KerbsightError(
                f"{model}: no such run directory or model file; for Hugging Face, use {HUB_PREFIX}{model}"
            )
        settings = None if conf is None else {"detect.confidence": conf}
        predictor = load(model, imgsz=imgsz, threads=threads, settings=settings)
        names, thresholds = predictor.classes, predictor.thresholds
        lowered = dict(zip(names, (PROPOSAL_THRESHOLD_RATIO * thresholds).tolist(), strict=True))
        predictor = predictor.with_settings(class_confidence=lowered)
        detect, worker_count = predictor.create_parallel_predictor(image_count)
    return Prelabeler(detect, names, thresholds, worker_count, *_map_classes(names, classes))


def _map_classes(model_classes: tuple[str, ...], option: ClassOption) -> tuple[tuple[str, ...], Array]:
    """Return the output classes, and each model class's label. A selected name also matches its synonyms."""
    selected = parse_class_option(option).get("classes", [])
    settings = DataSettings(**parse_class_option(option, [*model_classes, *selected]))
    class_map = remap_classes(ClassMap(tuple(dict.fromkeys(filter(None, model_classes)))), settings)
    labels = class_map.encode(model_classes)
    synonym_labels = class_map.encode(rename_classes(model_classes, selected))
    return class_map.classes, np.where(labels == BACKGROUND_LABEL, synonym_labels, labels)
