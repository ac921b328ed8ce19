"""The detections of one image. Boxes are (x1, y1, x2, y2) in the source image's pixels."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from kerbsight.structures.drawing import draw_detections
from kerbsight.utils.arrays import Array
from kerbsight.utils.image_input import ImageInput, convert_to_bgr


@dataclass(frozen=True, eq=False)
class Detections:
    """The detections of one image: (n, 4) `boxes`, (n,) `scores`, and (n,) `labels` that index `classes`."""

    boxes: Array
    scores: Array
    labels: Array
    classes: tuple[str, ...]
    track_ids: Array | None = None
    """(n,) positive integers, or None without tracking."""

    @property
    def names(self) -> list[str]:
        """The class name of each detection."""
        return [self.classes[label] for label in self.labels.tolist()]

    def plot(self, image: ImageInput) -> Array:
        """Return a BGR copy of `image`, the predictor's input, with the detections drawn on it."""
        return draw_detections(convert_to_bgr(image), self)

    def to_supervision(self) -> Any:
        """Return a `supervision.Detections`, for that library's trackers and annotators."""
        import supervision

        names: Any = {"class_name": np.array(self.names, dtype=str)}
        return supervision.Detections(
            self.boxes, confidence=self.scores, class_id=self.labels, tracker_id=self.track_ids, data=names
        )

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: int | slice | Array) -> Detections:
        indices = np.atleast_1d(np.arange(len(self))[rows])
        track_ids = None if self.track_ids is None else self.track_ids[indices]
        return Detections(
            self.boxes.take(indices, axis=0),
            self.scores[indices],
            self.labels[indices],
            self.classes,
            track_ids,
        )
