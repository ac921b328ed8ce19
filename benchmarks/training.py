"""Accuracy against training time, compared with YOLO26n fine-tuned from its COCO weights.

Each result is stored in the work directory, so a second call runs only what is missing.
"""

import argparse
import itertools
import json
from pathlib import Path
from statistics import mean

from measure import (
    KERBSIGHT_COMMAND,
    complete_run,
    convert_kitti_to_yolo,
    get_data_path,
    measure_command,
    run_peer,
)


def train_peer(work_directory: Path, peer: Path, weights: Path, minutes: float) -> dict:
    """Return the peer's scores on KITTI. Its seconds cover only the training loop."""
    results, seconds_path = work_directory / f"peer-{minutes:g}m", work_directory / f"peer-{minutes:g}m.json"
    if not seconds_path.exists():
        dataset_yaml = convert_kitti_to_yolo(work_directory)
        images = dataset_yaml.parent / "images/val"
        seconds = run_peer(peer, work_directory, "train", dataset_yaml, weights, minutes, images, results)
        (results / "classes.txt").write_text("Car\nPedestrian\nCyclist\n")
        seconds_path.write_text(json.dumps(seconds))
    scores = measure_command(
        *KERBSIGHT_COMMAND, "eval", get_data_path("kitti"), "--predictions", results, "--json"
    )
    return json.loads(scores.output) | {"seconds": json.loads(seconds_path.read_text())}


def print_row(name: str, results: list[dict]) -> None:
    minutes = mean(result["seconds"] for result in results) / 60
    class_aps = ", ".join(
        f"{name} {mean(result['classes'][name]['ap'] for result in results):.1f}"
        for name in results[0]["classes"]
    )
    maps = [result["map"] for result in results]
    by_seed = ", ".join(f"{value:.1f}" for value in maps)
    print(f"| {name} | {minutes:.1f} | {class_aps} | {mean(maps):.1f} | {by_seed} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a directory for converted data and runs")
    parser.add_argument("--data", type=Path, nargs="+", help="default: KITTI")
    parser.add_argument("--budgets", nargs="*", default=["6", "10m"], help="epochs, or times with a unit")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--init", default="kerb-n", help="init.weights")
    parser.add_argument(
        "--peer", type=Path, nargs=2, metavar=("ENVIRONMENT", "YOLO26N_PT"), help="KITTI only"
    )
    parser.add_argument("--peer-minutes", type=float, nargs="*", default=[2, 10])
    arguments = parser.parse_args()
    work_directory, datasets = arguments.work.absolute(), arguments.data or [get_data_path("kitti")]
    print("| Trainer | Minutes | AP by class | mAP | By seed |\n" + "|---" * 5 + "|")
    for dataset, budget in itertools.product(datasets, arguments.budgets):
        options = [
            "--epochs" if budget.isdigit() else "--time",
            budget,
            f"--set=init.weights={arguments.init}",
        ]
        prefix = f"{dataset.name}-{Path(arguments.init).stem}-{budget}"
        results = [
            complete_run(
                work_directory / f"{prefix}-{seed}", "train", *options, f"--seed={seed}", dataset=dataset
            )
            for seed in range(arguments.seeds)
        ]
        print_row(" ".join([dataset.name, *options]), results)
    for minutes in arguments.peer_minutes if arguments.peer else ():
        environment, weights = map(Path.absolute, arguments.peer)
        print_row("YOLO26n", [train_peer(work_directory, environment, weights, minutes)])


if __name__ == "__main__":
    main()
