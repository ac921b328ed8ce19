"""Learning curves of `yolo5-s` and of Ultralytics' YOLOv5, from random weights under the `wog-yolo` recipe.

python benchmarks/yolo_parity.py WORK DATA [--peer VENV] [--peer-set NAME=VALUE] [--set PATH=VALUE]

Both have equal width, images, mosaics, steps and optimizer settings. Both are scored by the `paper`
protocol, on at most 200 validation images. The peer's head is anchor-free, so each keeps its own loss gains.
"""

import argparse
import json
from pathlib import Path
from unittest.mock import patch

import numpy as np
import yaml
from measure import measure_command

import kerbsight
from kerbsight.config.loader import FlatSettings, flatten_settings, resolve_settings
from kerbsight.config.presets import PRESETS
from kerbsight.evaluation.protocols.registry import PROTOCOLS
from kerbsight.storage.run_directory import RunDirectory
from kerbsight.training import validation

PEER_OPTION_PATHS = {
    "width": "model.width",
    "imgsz": "model.input_size",
    "epochs": "train.epochs",
    "batch": "train.batch",
    "nbs": "train.batch",
    "lr0": "train.lr",
    "lrf": "train.final_lr_fraction",
    "momentum": "train.momentum",
    "weight_decay": "train.weight_decay",
    "warmup_epochs": "train.warmup_epochs",
    "warmup_momentum": "train.warmup_momentum",
    "warmup_bias_lr": "train.warmup_bias_lr",
    "scale": "augment.scale",
    "hsv_h": "augment.hue",
    "hsv_s": "augment.saturation",
    "hsv_v": "augment.brightness",
    "fliplr": "augment.flip",
    "seed": "seed",
}
PEER_OPTIONS = {"optimizer": "SGD", "pretrained": False, "translate": 0.0, "close_mosaic": 0}


def measure_curve(directory: Path, data: Path, settings: FlatSettings) -> list[float]:
    """Return the mAP after each fifth of a training run. A finished run is only read."""
    run = RunDirectory(directory)
    with patch.multiple(validation, TRAINING_SAMPLES_PER_IMAGE=1, SELECTION_PROTOCOL=PROTOCOLS["paper"]):
        kerbsight.train(data, out=directory, settings=settings, threads=1, device="cpu", resume=run.exists())
    return run.read_analysis()["validation"]["map"][1:]


def measure_peer_curve(directory: Path, data: Path, environment: Path, options: FlatSettings) -> list[float]:
    """Return the same for the peer."""
    epochs = [
        options["epochs"] * (index + 1) // validation.CHECK_COUNT for index in range(validation.CHECK_COUNT)
    ]
    if not (directory / f"epoch-{epochs[-1]}").exists():
        directory.mkdir(parents=True, exist_ok=True)
        script = Path(__file__).resolve().with_name("yolo_parity_peer.py")
        arguments = (json.dumps(options | {"data": str(data)}), *epochs)
        measure_command(environment / "bin/python", script, *arguments, working_directory=directory)
    return [
        kerbsight.evaluate(data, predictions=directory / f"epoch-{epoch}", protocol="paper")["map"]
        for epoch in epochs
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--peer", type=Path, help="a virtual environment with ultralytics")
    parser.add_argument("--imgsz", type=int, default=96)
    parser.add_argument("--width", type=float, default=0.125)
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--peer-set", action="append", default=[])
    arguments = parser.parse_args()
    overrides, peer_overrides = (
        yaml.safe_load("\n".join(pairs).replace("=", ": ")) or {}
        for pairs in (arguments.set, arguments.peer_set)
    )
    work = arguments.work.resolve()
    data = work / "yolo/data.yaml"
    if not data.exists():
        kerbsight.convert(arguments.data, "yolo", out=data.parent)
    recipe = {path: value for path, value in PRESETS["wog-yolo"].items() if not path.startswith("data.")} | {
        "model.name": "yolo5-s",
        "model.width": arguments.width,
        "model.input_size": arguments.imgsz,
        "train.epochs": arguments.epochs,
        "augment.stack": 1,
    }
    curves: dict[str, list[list[float]]] = {}
    for seed in range(arguments.seeds):
        settings, name = recipe | {"seed": seed}, " ".join(["yolo5-s", *arguments.set])
        curves.setdefault(name, []).append(measure_curve(work / name / str(seed), data, settings | overrides))
        if arguments.peer:
            values = flatten_settings(resolve_settings(settings)) | settings
            options = PEER_OPTIONS | {key: values[path] for key, path in PEER_OPTION_PATHS.items()}
            name = " ".join(["Ultralytics", *arguments.peer_set])
            curve = measure_peer_curve(
                work / name / str(seed), data, arguments.peer, options | peer_overrides
            )
            curves.setdefault(name, []).append(curve)
    print("| mAP after | 20% | 40% | 60% | 80% | 100% | Last, by seed |\n" + "|---" * 7 + "|")
    for name, rows in curves.items():
        cells = [f"{score:.1f}" for score in np.mean(rows, axis=0)]
        print(f"| {name} | {' | '.join(cells)} | {', '.join(f'{row[-1]:.1f}' for row in rows)} |")


if __name__ == "__main__":
    main()
