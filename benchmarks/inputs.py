"""Synthetic datasets of unusual shapes, in YOLO's format: numbered rectangles on blurred noise.

python benchmarks/inputs.py SHAPE DIRECTORY

Writes the dataset if it does not exist, and prints the seconds to decode its images.
"""

import sys
import time
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import yaml

from kerbsight.data.formats.yolo import format_annotation
from kerbsight.utils.concurrency import get_available_cpu_count, map_with_prefetch
from kerbsight.utils.image_io import read_image, write_image

VALIDATION_INTERVAL = 4


class DatasetShape(NamedTuple):
    image_count: int
    image_size: tuple[int, int]
    class_count: int
    boxes_per_image: int
    typical_box_size: int


SHAPES = {
    "small": DatasetShape(120, (500, 375), 3, 3, 80),
    "large": DatasetShape(34_000, (500, 375), 80, 7, 60),
    "4k": DatasetShape(340, (3840, 2160), 3, 10, 120),
    "crowded": DatasetShape(680, (1280, 720), 80, 500, 24),
}


def write_dataset(shape: DatasetShape, directory: Path) -> None:
    colors = np.random.default_rng(0).integers(0, 256, (shape.class_count, 3)).tolist()

    def write_sample(index: int) -> None:
        rng, split = np.random.default_rng([1, index]), "train" if index % VALIDATION_INTERVAL else "val"
        image = cv2.resize(rng.integers(60, 200, (24, 32, 3), dtype=np.uint8), shape.image_size)
        lines = []
        for label in rng.integers(shape.class_count, size=shape.boxes_per_image).tolist():
            box_size = (shape.typical_box_size * rng.uniform(0.6, 1.5, 2)).astype(int)
            left, top = corner = rng.integers(shape.image_size - box_size)
            right, bottom = corner + box_size
            cv2.rectangle(image, (left, top), (right, bottom), colors[label], cv2.FILLED)
            font_scale = shape.typical_box_size / 70
            cv2.putText(image, str(label), (left, bottom), cv2.FONT_HERSHEY_SIMPLEX, font_scale, (0, 0, 0))
            lines.append(format_annotation(label, (left, top, right, bottom), shape.image_size))
        write_image(directory / f"images/{split}/{index}.jpg", image)
        (directory / f"labels/{split}/{index}.txt").write_text("".join(lines))

    for subdirectory in ("images/train", "images/val", "labels/train", "labels/val"):
        (directory / subdirectory).mkdir(parents=True, exist_ok=True)
    list(map_with_prefetch(write_sample, range(shape.image_count), get_available_cpu_count()))
    names = [f"class{label}" for label in range(shape.class_count)]
    config = {"train": "images/train", "val": "images/val", "names": names}
    (directory / "data.yaml").write_text(yaml.safe_dump(config))


def main() -> None:
    directory = Path(sys.argv[2])
    if not (directory / "data.yaml").exists():
        write_dataset(SHAPES[sys.argv[1]], directory)
    start_time = time.perf_counter()
    for _ in map_with_prefetch(read_image, directory.glob("images/*/*.jpg"), get_available_cpu_count()):
        pass
    print(time.perf_counter() - start_time)


if __name__ == "__main__":
    main()
