import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np

from kerbsight.callbacks import Callback
from kerbsight.data.loading.training_images import TrainingImage
from kerbsight.structures.boxes import compute_box_areas
from kerbsight.structures.detections import Detections
from kerbsight.structures.input_layout import ResizeLayout
from kerbsight.structures.sample import Sample
from kerbsight.utils.image_io import write_image

TINY_SETTINGS = {
    "model.backbone": "test_efficientnet",
    "model.pretrained": False,
    "model.channels": 8,
    "model.input_size": 160,
    "augment.crop": [64, 64],
    "train.batch": 4,
}
"""Settings under which a training step takes milliseconds, and nothing is downloaded."""


class Interruption(Callback):
    """Raises KeyboardInterrupt after step `step`, before that step's checkpoint."""

    def __init__(self, step):
        self._step = step

    def on_step_end(self, step, metrics):
        if step == self._step:
            raise KeyboardInterrupt


def make_sample(*objects, name="0", sequence_id=None):
    """Objects are (class, box), optionally followed by occlusion, truncation and object type."""
    rows = [(*row, 0, 0, 0)[:5] for row in objects]
    boxes = np.array([row[1] for row in rows], dtype=float).reshape(-1, 4)
    return Sample(
        path=Path(f"{name}.png"),
        boxes=boxes,
        names=np.array([row[0] for row in rows], dtype=str),
        occlusion=np.array([row[2] for row in rows], dtype=float),
        truncation=np.array([row[3] for row in rows], dtype=float),
        object_types=np.array([row[4] for row in rows], dtype=int),
        areas=compute_box_areas(boxes),
        sequence_id=sequence_id,
    )


def make_detections(*rows):
    """Rows are (class, box, score)."""
    classes = tuple(dict.fromkeys(row[0] for row in rows))
    return Detections(
        boxes=np.array([row[1] for row in rows], dtype=float).reshape(-1, 4),
        scores=np.array([row[2] for row in rows], dtype=float),
        labels=np.array([classes.index(row[0]) for row in rows], dtype=int),
        classes=classes,
    )


def make_training_image(size, *objects):
    """A black image on which each (label, box) is a rectangle in its label's color channel."""
    image = np.zeros((size[1], size[0], 3), np.uint8)
    for label, (left, top, right, bottom) in objects:
        image[top:bottom, left:right, label] = 255
    boxes = np.array([box for _, box in objects], dtype=float).reshape(-1, 4)
    return TrainingImage(
        Path("painted.png"),
        size,
        boxes,
        np.array([row[0] for row in objects], dtype=int),
        image,
        max(size),
        ResizeLayout(size, size),
    )


def run_python(code, *arguments):
    return subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True)


def read_all_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def write_files(root, files):
    """Text files by relative path. None means a 200 x 100 image of noise."""
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if text is None:
            rng = np.random.default_rng(list(name.encode()))
            write_image(
                root / name, cv2.resize(rng.integers(0, 256, (10, 20, 3), dtype=np.uint8), (200, 100))
            )
        else:
            (root / name).write_bytes(text.encode())
    return root


def write_video(path, frames):
    video = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), 10, frames[0].shape[1::-1])
    for frame in frames:
        video.write(frame)
    video.release()
    return path
