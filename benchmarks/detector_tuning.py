"""`tune` and `train` at equal total time on KITTI, from the default learning rate and from 1/30 of it.

python benchmarks/detector_tuning.py WORK [--time 90m] [--retrain 10m] [--seeds 3] [--threads N] [--shared]

Completed runs in WORK are reused, and interrupted ones are resumed. `--only 'tune*'` selects runs by name.
"""

import argparse
from fnmatch import fnmatch
from pathlib import Path

from measure import complete_run

from kerbsight.config.schema import TrainSettings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--time", default="90m")
    parser.add_argument("--retrain", default="10m")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--threads")
    parser.add_argument("--shared", action="store_true", help="also with trials that inherit one checkpoint")
    parser.add_argument("--only", default="*", help="a pattern for the names of the runs")
    arguments = parser.parse_args()

    def run_benchmark(name: str, command: str, *options: object) -> None:
        if not fnmatch(name, arguments.only):
            return
        if arguments.threads:
            options += ("--threads", arguments.threads)
        result = complete_run(arguments.work / name, command, *options)
        print(f"| {name} | {result['seconds'] / 60:.1f} | {result['map']:.1f} |", flush=True)

    print("| Run | Minutes | mAP (AP40, moderate) |\n|---|---|---|")
    low_lr = ("--set", f"train.lr={TrainSettings().lr / 30:f}")
    for command in ("tune", "train"):
        run_benchmark(command, command, "--time", arguments.time)
        run_benchmark(f"{command}-low", command, "--time", arguments.time, *low_lr)
    if arguments.shared:
        shared_checkpoint = ("--set", "search.shared_checkpoint=true")
        run_benchmark("tune-shared", "tune", "--time", arguments.time, *shared_checkpoint)
        run_benchmark("tune-low-shared", "tune", "--time", arguments.time, *low_lr, *shared_checkpoint)
    for seed in range(arguments.seeds):
        retrain = ("--time", arguments.retrain, "--seed", seed)
        run_benchmark(f"defaults-{seed}", "train", *retrain)
        run_benchmark(f"winner-{seed}", "train", *retrain, "--config", arguments.work / "tune/best.yaml")


if __name__ == "__main__":
    main()
