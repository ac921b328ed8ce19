"""Drawing detections on images."""

from typing import TYPE_CHECKING

import cv2

from kerbsight.utils.arrays import Array

if TYPE_CHECKING:
    from kerbsight.structures.detections import Detections

# The colorblind-safe Okabe-Ito palette, in BGR.
CLASS_COLORS = ((233, 180, 86), (0, 159, 230), (115, 158, 0), (167, 121, 204), (66, 228, 240), (0, 94, 213))
FONT = cv2.FONT_HERSHEY_SIMPLEX


def draw_detections(image: Array, detections: Detections) -> Array:
    """Return a copy of the BGR `image` with the box, track ID, class name and score of every detection."""
    canvas = image.copy()
    scale = max(1.0, min(image.shape[:2]) / 600)
    # The highest score is drawn last, so that it is on top.
    for index in reversed(range(len(detections))):
        left, top, right, bottom = detections.boxes[index].round().astype(int).tolist()
        label = int(detections.labels[index])
        color = CLASS_COLORS[label % len(CLASS_COLORS)]
        text = f"{detections.classes[label]} {detections.scores[index]:.2f}"
        if detections.track_ids is not None:
            text = f"#{detections.track_ids[index]} {text}"
        (width, height), baseline = cv2.getTextSize(text, FONT, 0.4 * scale, round(scale))
        x, y = max(0, min(left, image.shape[1] - width)), max(top, height + baseline)
        cv2.rectangle(canvas, (left, top), (right, bottom), color, round(2 * scale))
        cv2.rectangle(canvas, (x, y - height - baseline), (x + width, y), color, cv2.FILLED)
        cv2.putText(canvas, text, (x, y - baseline), FONT, 0.4 * scale, (0, 0, 0), round(scale), cv2.LINE_AA)
    return canvas
