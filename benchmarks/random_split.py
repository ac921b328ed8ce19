"""The inflation of mAP by a random split, measured within KITTI's training images.

python benchmarks/random_split.py WORK [--folds 3] [--epochs 15]

A fold holds out some sequences, and evaluates on every third image of them. One model trains on the other
sequences, and one on equally many images sampled randomly from all that are not evaluated.
"""

import argparse
from collections import Counter
from pathlib import Path

import numpy as np
from measure import complete_run, get_data_path, write_kitti_split

from kerbsight.data.formats.registry import load_dataset
from kerbsight.structures.sample import Sample
from kerbsight.utils.concurrency import get_available_cpu_count, map_with_prefetch


def train_and_evaluate(directory: Path, epochs: str, train: list[Sample], val: list[Sample]) -> float:
    """Return the mAP on `val` of a model trained on `train`."""
    data_directory = write_kitti_split(directory / "data", train, val)
    options = ("--epochs", epochs, "--threads", 1, "--set", "model.input_size=832")
    return complete_run(directory / "run", "train", *options, dataset=data_directory)["map"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--folds", type=int, default=3)
    parser.add_argument("--epochs", default="15")
    arguments = parser.parse_args()
    samples = load_dataset(get_data_path("kitti")).get_split("train")
    person_counts: Counter[str] = Counter()
    for sample in samples:
        person_counts[str(sample.sequence_id)] += int(np.isin(sample.names, ["Pedestrian", "Cyclist"]).sum())
    # Few sequences contain people, so they are assigned to the folds round-robin in descending count.
    sequence_ids = sorted(person_counts, key=lambda name: (-person_counts[name], name))
    runs = []
    for fold in range(arguments.folds):
        holdout_ids = sequence_ids[fold :: arguments.folds]
        grouped_train = [sample for sample in samples if sample.sequence_id not in holdout_ids]
        val = [sample for sample in samples if sample.sequence_id in holdout_ids][::3]
        candidates = [sample for sample in samples if sample not in val]
        indices = np.random.default_rng(fold).permutation(len(candidates))[: len(grouped_train)]
        for name, train in (("by-drive", grouped_train), ("random", [candidates[row] for row in indices])):
            runs.append((arguments.work / f"{fold}-{name}", arguments.epochs, train, val))
    results = map_with_prefetch(lambda run: train_and_evaluate(*run), runs, get_available_cpu_count())
    scores = np.reshape(list(results), (-1, 2))
    print("| Fold | Split by sequence | Random split | Inflation |\n|---|---|---|---|")
    for label, (grouped_map, random_map) in (*enumerate(scores, 1), ("Mean", scores.mean(axis=0))):
        print(f"| {label} | {grouped_map:.1f} | {random_map:.1f} | {random_map - grouped_map:+.1f} |")


if __name__ == "__main__":
    main()
