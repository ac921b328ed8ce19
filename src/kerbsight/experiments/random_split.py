"""The random split that WOG-YOLO probably used. It leaks: similar frames of a sequence are on both sides."""

from pathlib import Path

import numpy as np

from kerbsight.data.dataset import VAL_FRACTION, Dataset
from kerbsight.data.formats.writers import write_dataset
from kerbsight.structures.class_map import ClassMap
from kerbsight.utils.file_io import create_directory_atomically

LEAKY_TITLE_SUFFIX = " (leaky: random split)"


def write_random_split(dataset: Dataset, output_directory: Path) -> None:
    """Copy the training split of `dataset`, divided at random into train and val. The val split is unused."""
    samples = dataset.get_split("train")
    ranks = np.random.default_rng(0).permutation(len(samples))
    splits = {
        sample: {"val" if rank < VAL_FRACTION * len(samples) else "train"}
        for sample, rank in zip(samples, ranks, strict=True)
    }
    resplit = Dataset(dataset.path, splits, dataset.format, dataset.protocol, dataset.declared_names, (), {})
    format_name = dataset.format if dataset.format in ("kitti", "voc") else "coco"
    with create_directory_atomically(output_directory) as temporary_directory:
        write_dataset(resplit, ClassMap(dataset.numbered_names), format_name, temporary_directory)
