"""The seconds and peak memory of every command and its Python function, on unusual datasets.

python benchmarks/features.py WORK [--inputs small large 4k crowded] [--features check train ...] [--ways cli]

The inputs are cached in WORK. Later features use the outputs of `convert`, `train` and `detect`.
A Python call is timed in a new process, after its imports.
"""

import argparse
import json
import shutil
import sys
from pathlib import Path
from typing import Any

from inputs import SHAPES, VALIDATION_INTERVAL
from measure import KERBSIGHT_COMMAND, measure_command

from kerbsight.config.schema import TrainSettings

TRAIN_STEPS = 200
TUNE_STEPS = 30
PYTHON_CALL = """
import json, sys, time, kerbsight
function, (arguments, options) = getattr(kerbsight, sys.argv[1]), json.loads(sys.argv[2])
if sys.argv[1] in ("train", "tune"):
    import kerbsight.pipelines.training_pipeline
started = time.perf_counter()
function(*arguments, **options)
print(time.perf_counter() - started)
"""

Call = tuple[str, list[Any], dict[str, Any]]


def build_calls(directory: Path, image_count: int) -> dict[str, Call]:
    """Return (command, arguments, options) by feature. `measure_call` fills in an empty `out`."""
    data, coco, model = (str(directory / name) for name in ("data", "convert", "train"))
    steps_per_epoch = image_count * (1 - 1 / VALIDATION_INTERVAL) / TrainSettings().batch
    return {
        "check": ("check", [data], {}),
        "convert": ("convert", [data], {"to": "coco", "out": ""}),
        "train": ("train", [data], {"epochs": TRAIN_STEPS / steps_per_epoch, "out": ""}),
        "tune": (
            "tune",
            [data],
            {"epochs": TUNE_STEPS / steps_per_epoch, "config": str(directory / "tune.yaml"), "out": ""},
        ),
        "detect": ("detect", [f"{data}/images/val"], {"model": model, "out": ""}),
        "eval": ("eval", [coco], {"model": model}),
        "eval-files": ("eval", [coco], {"predictions": str(directory / "detect/detections.jsonl")}),
        "int8": ("export", [], {"model": model, "int8": True, "data": data, "out": ""}),
        "report": ("report", [model], {"out": ""}),
        "compare": ("compare", [[model, model]], {}),
        "bench": ("bench", [model], {}),
    }


def measure_call(interface: str, call: Call, output_path: Path) -> str:
    command, arguments, options = call
    if "out" in options:
        options = options | {"out": str(output_path)}
        shutil.rmtree(output_path, ignore_errors=True)
    if interface == "python":
        measurement = measure_command(
            sys.executable, "-c", PYTHON_CALL, command, json.dumps([arguments, options])
        )
        return f"{float(measurement.output):.1f} s, {measurement.peak_memory_gb:.1f} GB"
    positionals = [item for value in arguments for item in (value if isinstance(value, list) else [value])]
    flags = [f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items()]
    measurement = measure_command(*KERBSIGHT_COMMAND, command, *positionals, *flags)
    return f"{measurement.seconds:.1f} s, {measurement.peak_memory_gb:.1f} GB"


def main() -> None:
    features = list(build_calls(Path(), 1))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--inputs", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--features", nargs="+", choices=features, default=features)
    parser.add_argument("--ways", nargs="+", choices=["cli", "python"], default=["cli", "python"])
    arguments = parser.parse_args()
    print(f"| Input | Feature | {' | '.join(arguments.ways)} |")
    print("|---" * (2 + len(arguments.ways)) + "|")
    for name in arguments.inputs:
        directory = arguments.work.resolve() / name
        # A separate process, since a child's peak memory starts at its parent's.
        script = Path(__file__).with_name("inputs.py")
        decode_seconds = measure_command(sys.executable, script, name, directory / "data").output
        print(f"| {name} | decoding every image | {float(decode_seconds):.1f} s |", flush=True)
        (directory / "tune.yaml").write_text("search.budget: 2")
        for feature in arguments.features:
            call = build_calls(directory, SHAPES[name].image_count)[feature]
            cells = [measure_call(interface, call, directory / feature) for interface in arguments.ways]
            print(f"| {name} | {feature} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
