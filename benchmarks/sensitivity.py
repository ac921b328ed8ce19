"""The sensitivity of KITTI mAP to each setting: 16 short runs in a two-level fractional factorial design.

python benchmarks/sensitivity.py WORK [--epochs 4]

Each setting is low in eight runs and high in eight. The unassigned columns estimate the standard error.
"""

import argparse
from pathlib import Path

import numpy as np
from measure import complete_run
from scipy.linalg import hadamard

from kerbsight.utils.concurrency import get_available_cpu_count, map_with_prefetch

LEVELS = {
    "train.lr": (0.0015, 0.006),
    "train.weight_decay": (0.005, 0.1),
    "train.momentum": (0.8, 0.95),
    "train.decay_share": (0.3, 1.0),
    "model.backbone_lr_factor": (0.08, 0.5),
    "loss.box": (1, 4),
    "loss.positives": (5, 15),
    "augment.balance": (0.25, 0.9),
    "augment.scale": (0.3, 0.8),
    "augment.false_alarms": (0.1, 0.5),
    "augment.saturation": (0.2, 1.0),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--epochs", default="4")
    arguments = parser.parse_args()
    design_matrix = hadamard(16)[:, 1:]

    def train_and_evaluate(row: int) -> float:
        levels = zip(LEVELS.items(), design_matrix[row], strict=False)
        options = [f"--set={name}={high if sign > 0 else low}" for (name, (low, high)), sign in levels]
        options += ["--epochs", arguments.epochs, "--seed", str(row), "--threads", "1"]
        return complete_run(arguments.work / str(row), "train", *options)["map"]

    scores = np.array(
        list(map_with_prefetch(train_and_evaluate, range(len(design_matrix)), get_available_cpu_count()))
    )
    effects = 2 * scores @ design_matrix / len(design_matrix)
    print("| Setting | From | To | Change in mAP (AP40, moderate) |\n|---|---|---|---|")
    for (name, (low, high)), effect in zip(LEVELS.items(), effects, strict=False):
        print(f"| `{name}` | {low} | {high} | {effect:+.1f} |")
    standard_error = np.sqrt(np.square(effects[len(LEVELS) :]).mean())
    print(f"Mean {scores.mean():.1f}; standard error {standard_error:.1f}")


if __name__ == "__main__":
    main()
