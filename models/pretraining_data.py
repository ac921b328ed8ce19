"""Write the bundled model's training set: VOC trainval, with the classes `cyclist` and `truck` added.

    python models/pretraining_data.py VOCDEVKIT OUTPUT_DIRECTORY

It needs `transformers`. docs/pretrained.md describes the labels.
"""

import argparse
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from kerbsight.data.formats.coco import CocoDocument
from kerbsight.data.formats.records import BoxAnnotation
from kerbsight.data.formats.registry import load_dataset
from kerbsight.structures.boxes import compute_pairwise_iou
from kerbsight.structures.sample import DIFFICULT, REGULAR, Sample
from kerbsight.utils.arrays import Array
from kerbsight.utils.concurrency import get_available_cpu_count
from kerbsight.utils.file_io import create_directory_atomically
from kerbsight.utils.image_io import read_image, read_image_header

VALIDATION_INTERVAL = 25
"""Every 25th image is held out, for the validation curve and the confidence thresholds."""
TRUCK_MODEL = "facebook/detr-resnet-50"
TRUCK_INPUT_SIZE = {"shortest_edge": 400, "longest_edge": 533}
TRAFFIC_CLASSES = {"car", "bus"}
"""Only images with one of these classes are searched for trucks."""
MIN_TRUCK_SCORE, CONFIDENT_TRUCK_SCORE = 0.5, 0.85
VEHICLE_CLASSES = ("car", "bus", "train", "truck")
SAME_VEHICLE_IOU = 0.4


def derive_cyclists(annotations: list[BoxAnnotation]) -> list[BoxAnnotation]:
    """Replace each person astride a bicycle by a `cyclist` box over both. The bicycle's box remains."""
    annotations = list(annotations)
    for bicycle in [annotation for annotation in annotations if annotation.name == "bicycle"]:
        left, top, right, bottom = bicycle.box
        offsets = {
            index: abs(annotation.box[0] + annotation.box[2] - left - right) / 2
            for index, annotation in enumerate(annotations)
            if annotation.name == "person"
            and annotation.box[1] < top
            and 0.3 < (annotation.box[3] - top) / (bottom - top) <= 1.05
        }
        if offsets and min(offsets.values()) <= (right - left) / 4:
            index = min(offsets, key=offsets.__getitem__)
            corners = np.reshape([annotations[index].box, bicycle.box], (4, 2))
            box = [*corners.min(axis=0).tolist(), *corners.max(axis=0).tolist()]
            annotations[index] = annotations[index]._replace(name="cyclist", box=box)
    return annotations


def add_trucks(annotations: list[BoxAnnotation], boxes: Array, scores: Array) -> list[BoxAnnotation]:
    """Add the detections that overlap no labeled vehicle. Uncertain ones are marked as difficult."""
    annotations = list(annotations)
    for index in np.argsort(-scores):
        vehicles = np.reshape(
            [annotation.box for annotation in annotations if annotation.name in VEHICLE_CLASSES], (-1, 4)
        )
        if compute_pairwise_iou(boxes[index, None], vehicles).max(initial=0) < SAME_VEHICLE_IOU:
            object_type = REGULAR if scores[index] >= CONFIDENT_TRUCK_SCORE else DIFFICULT
            annotations.append(BoxAnnotation("truck", boxes[index].tolist(), object_type=object_type))
    return annotations


def detect_trucks(samples: list[Sample], model_name: str) -> Iterator[tuple[Array, Array]]:
    """Yield the boxes and scores of the trucks in each sample."""
    from kerbsight.labeling.hugging_face import HuggingFaceDetector

    detect = HuggingFaceDetector(
        model_name, MIN_TRUCK_SCORE, get_available_cpu_count(), size=TRUCK_INPUT_SIZE
    )
    for sample in samples:
        if TRAFFIC_CLASSES.isdisjoint(sample.names):
            yield np.empty((0, 4)), np.empty(0)
            continue
        detections = detect(read_image(sample.path))
        trucks = detections[detections.labels == detect.classes.index("truck")]
        yield trucks.boxes, trucks.scores


def write_dataset(devkit: Path, output_directory: Path, truck_model: str) -> None:
    dataset = load_dataset(devkit)
    samples = dataset.get_split("trainval")
    documents = {split: CocoDocument([*dataset.names, "cyclist", "truck"]) for split in ("train", "val")}
    detections = detect_trucks(samples, truck_model)
    with create_directory_atomically(output_directory) as directory:
        for index, (sample, trucks) in enumerate(zip(samples, detections, strict=True)):
            columns = zip(
                sample.names.tolist(), sample.boxes.tolist(), sample.object_types.tolist(), strict=True
            )
            annotations = [
                BoxAnnotation(name, box, object_type=object_type) for name, box, object_type in columns
            ]
            split = "train" if index % VALIDATION_INTERVAL else "val"
            (directory / split).mkdir(exist_ok=True)
            shutil.copy(sample.path, directory / split)
            size = read_image_header(sample.path).size
            documents[split].add_image(
                sample.path.name, size, add_trucks(derive_cyclists(annotations), *trucks)
            )
        for split, document in documents.items():
            (directory / split / "_annotations.coco.json").write_text(document.to_json())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("devkit", type=Path, help="A VOCdevkit with VOC2007 and VOC2012.")
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--truck-model", default=TRUCK_MODEL, help="A Hugging Face detector with `truck`.")
    arguments = parser.parse_args()
    write_dataset(arguments.devkit, arguments.output_directory, arguments.truck_model)


if __name__ == "__main__":
    main()
