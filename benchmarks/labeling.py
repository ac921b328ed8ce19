"""Frames that `label` selects against evenly spaced ones, and the fraction of pre-labels that need no edit.

python benchmarks/labeling.py WORK [--data DATA] [--count 200] [--seeds 3] [--epochs 24] [--teacher MODEL]

The training split, by default KITTI's, is the unlabeled pool, and its labels are the corrections. The
validation split is only scored. With `--seeds 0`, nothing is trained.
"""

import argparse
import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from measure import complete_run, get_data_path, write_kitti_split

import kerbsight
from kerbsight.data.dataset import subsample_evenly
from kerbsight.data.formats.coco import CocoDocument
from kerbsight.data.formats.records import BoxAnnotation
from kerbsight.data.formats.registry import load_dataset
from kerbsight.data.prelabel_manifest import PrelabeledFrame, read_manifest
from kerbsight.structures.boxes import compute_pairwise_iou, is_covered_by_regions
from kerbsight.structures.kitti_classes import CLASSES, DONT_CARE
from kerbsight.structures.sample import Sample
from kerbsight.utils.image_io import read_image_header

TEACHER_FRAME_COUNT, TEACHER_CLASSES = 300, ("Car", "Pedestrian")
KITTI_INPUT_SIZE = 832
"""The automatic input size would differ between the subsets."""
NO_EDIT_IOU = 0.7
"""A pre-label needs no edit if it has this IoU with a label of its class."""


def link_images(directory: Path, samples: list[Sample]) -> Path:
    """Replace `directory` with links to the images of `samples`, and return it."""
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    for sample in samples:
        (directory / sample.path.name).symlink_to(sample.path)
    return directory


def select_samples(
    pool: list[Sample], batch: Path, count: int, classes: Sequence[str]
) -> dict[Sample, PrelabeledFrame]:
    """Run `label` on the images of `pool`, unless `batch` exists. Return the selection's pre-labels."""
    if not batch.exists():
        kerbsight.label(link_images(batch.with_name("pool"), pool), count=count, classes=classes, out=batch)
    manifest = read_manifest(batch)
    assert manifest
    frames = {Path(frame.source).name: frame for frame in manifest.frames.values()}
    return {sample: frames[sample.path.name] for sample in pool if sample.path.name in frames}


def count_prelabels(sample: Sample, frame: PrelabeledFrame) -> Counter[str]:
    """Count the `correct` and `incorrect` pre-labels. An unmatched one in a DontCare region is neither."""
    boxes = np.reshape(frame.boxes, (-1, 4))
    ious = compute_pairwise_iou(boxes, sample.boxes) * (np.array(frame.names, str)[:, None] == sample.names)
    is_ignored = is_covered_by_regions(boxes, sample.boxes[sample.names == DONT_CARE])
    counts: Counter[str] = Counter()
    for index, row in enumerate(ious):
        if row.max(initial=0) >= NO_EDIT_IOU:
            ious[:, row.argmax()] = 0
            counts["correct"] += 1
        elif not is_ignored[index]:
            counts["incorrect"] += 1
    return counts


def sort_by_time(samples: list[Sample]) -> list[Sample]:
    """KITTI's file names are shuffled. Its mapping has each image's sequence and frame number."""
    mapping = get_data_path("kitti") / "mapping"
    origins = (mapping / "train_mapping.txt").read_text().splitlines()
    line_numbers = (mapping / "train_rand.txt").read_text().split(",")
    return sorted(samples, key=lambda sample: origins[int(line_numbers[int(sample.path.stem)]) - 1])


def write_coco_split(data_directory: Path, train: list[Sample], val: list[Sample]) -> Path:
    """Replace `data_directory` with a COCO dataset of these splits, and return it."""
    shutil.rmtree(data_directory, ignore_errors=True)
    names = sorted({name for sample in train + val for name in sample.names.tolist()})
    for split, samples in (("train", train), ("val", val)):
        document = CocoDocument(names)
        link_images(data_directory / split, samples)
        for sample in samples:
            annotations = list(map(BoxAnnotation, sample.names.tolist(), sample.boxes.tolist(), strict=True))
            document.add_image(sample.path.name, read_image_header(sample.path).size, annotations)
        (data_directory / split / "_annotations.coco.json").write_text(document.to_json())
    return data_directory


def count_boxes(samples: list[Sample], classes: Sequence[str]) -> list[int]:
    return [sum(int((sample.names == name).sum()) for sample in samples) for name in classes]


def measure_self_training(arguments: argparse.Namespace, unlabeled: list[Sample], val_data: Path) -> None:
    """Print the KITTI mAP of the selected frames with frames that only the teacher labeled."""
    batch = arguments.work / "teacher"
    if not batch.exists():
        pool_directory = link_images(arguments.work / "pool", unlabeled)
        options = {"count": TEACHER_FRAME_COUNT, "classes": TEACHER_CLASSES, "to": "coco", "out": batch}
        kerbsight.label(pool_directory, arguments.teacher, **options)
    epochs = arguments.epochs * arguments.count / (arguments.count + TEACHER_FRAME_COUNT)
    for seed in range(arguments.seeds):
        run = arguments.work / f"self-training-{seed}"
        options = (batch, "--epochs", epochs, "--imgsz", KITTI_INPUT_SIZE, "--seed", seed)
        complete_run(run, "train", *options, dataset=val_data)
        print(f"Self-training, seed {seed}: {kerbsight.eval(val_data, run)['map']:.1f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--data", type=Path, help="a dataset whose file names are in temporal order")
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epochs", type=float, default=24, help="for --count frames; all runs get its steps")
    parser.add_argument("--teacher", help="on KITTI, measure only self-training, with this `label` model")
    arguments = parser.parse_args()
    work, count, is_kitti = arguments.work, arguments.count, not arguments.data
    dataset = load_dataset(arguments.data or get_data_path("kitti"))
    pool, val = dataset.get_split("train"), dataset.get_split("val")
    classes, write_split = (CLASSES, write_kitti_split) if is_kitti else (dataset.names, write_coco_split)
    prelabels = select_samples(pool, work / "batch", count, classes)
    selected = list(prelabels)
    if arguments.teacher:
        unlabeled = [sample for sample in pool if sample not in prelabels]
        measure_self_training(arguments, unlabeled, write_split(work / "corrected", selected, val))
        return
    counts = sum((count_prelabels(*pair) for pair in prelabels.items()), Counter[str]())
    correct_count, box_count = counts["correct"], sum(count_boxes(selected, classes))
    print(
        f"Pool: {len(pool)} frames. {correct_count} of {counts.total()} pre-labels need no edit "
        f"({correct_count / max(1, counts.total()):.0%}): {correct_count / box_count:.0%} of the boxes.\n"
    )
    pool = sort_by_time(pool) if is_kitti else sorted(pool, key=lambda sample: sample.path)
    subsets = {
        "selected": selected,
        "even-double": subsample_evenly(pool, 2 * count),
        "even": subsample_evenly(pool, count),
    }
    print(
        f"| Subset | Frames | Boxes | {' | '.join(classes)} | mAP by seed |\n{'|---' * (len(classes) + 4)}|"
    )
    for name, samples in subsets.items():
        data = write_split(work / name / "data", samples, val)
        options = ["--epochs", arguments.epochs * count / len(samples)]
        options += ["--imgsz", KITTI_INPUT_SIZE] if is_kitti else []
        results = [
            complete_run(work / name / str(seed), "train", *options, "--seed", seed, dataset=data)
            for seed in range(arguments.seeds)
        ]
        class_counts, scores = count_boxes(samples, classes), [f"{result['map']:.1f}" for result in results]
        cells = (name, len(samples), sum(class_counts), *class_counts, ", ".join(scores))
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
