"""The peer, Ultralytics. The other benchmarks run this file in the peer's virtual environment.

Each command prints one JSON value as its last line.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
import torch
import yaml
from ultralytics import YOLO

TRAINING_OPTIONS = {
    "imgsz": 640,
    "batch": 8,
    "nbs": 8,
    "rect": True,
    "cache": "ram",
    "optimizer": "AdamW",
    "lr0": 3e-4,
}
RUNTIME_OPTIONS = {"val": False, "plots": False, "verbose": False, "device": "cpu", "exist_ok": True}


def parse_shape(size: str) -> list[int]:
    """Return [height, width] for "WIDTHxHEIGHT"."""
    return [int(side) for side in reversed(size.split("x"))]


def export_model(data: str, size: str, *options: str) -> str:
    """Return the path of an exported YOLO26n with the dataset's classes. Its weights are random."""
    class_count = len(yaml.safe_load(Path(data).read_text())["names"])
    architecture = YOLO("yolo26n.yaml").model.yaml | {"nc": class_count}
    Path("yolo26n-own.yaml").write_text(yaml.safe_dump(architecture))
    settings = yaml.safe_load("\n".join(option.replace("=", ": ") for option in options)) or {}
    return str(YOLO("yolo26n-own.yaml").export(imgsz=parse_shape(size), **settings))


def measure_latency(model: str, size: str, image_directory: str, iteration_count: str) -> float:
    """Return the median end-to-end latency in milliseconds, excluding image decoding."""
    predictor = YOLO(model, task="detect")
    images = [cv2.imread(str(path)) for path in sorted(Path(image_directory).iterdir())[:32]]
    seconds = []
    for index in range(10 + int(iteration_count)):
        start_time = time.perf_counter()
        predictor.predict(images[index % len(images)], imgsz=parse_shape(size), verbose=False)
        seconds.append(time.perf_counter() - start_time)
    return 1000 * float(np.median(seconds[10:]))


def train_model(data: str, weights: str, minutes: str, images: str, results: str) -> float:
    """Fine-tune `weights` for `minutes`, write YOLO results, and return the training loop's seconds."""
    model, timestamps = YOLO(weights), []
    model.add_callback("on_train_start", lambda trainer: torch.set_num_threads(os.cpu_count() or 1))
    for event in ("on_train_start", "on_train_epoch_end"):
        model.add_callback(event, lambda trainer: timestamps.append(time.monotonic()))
    model.train(
        data=data, time=float(minutes) / 60, project=str(Path.cwd()), **TRAINING_OPTIONS, **RUNTIME_OPTIONS
    )
    for result in model.predict(images, conf=0.001, imgsz=640, end2end=False, stream=True, verbose=False):
        result.save_txt(Path(results, Path(result.path).stem + ".txt"), save_conf=True)
    return timestamps[-1] - timestamps[0]


def main() -> None:
    commands: dict[str, Callable[..., object]] = {
        "export": export_model,
        "latency": measure_latency,
        "train": train_model,
    }
    print(json.dumps(commands[sys.argv[1]](*sys.argv[2:])))


if __name__ == "__main__":
    main()
