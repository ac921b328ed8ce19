"""Common benchmark functions: data paths, process measurement, and running the peer (Ultralytics)."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from kerbsight.structures.sample import Sample

KERBSIGHT_COMMAND = [sys.executable, "-m", "kerbsight"]
OFFLINE_ENVIRONMENT = {
    "YOLO_OFFLINE": "1",
    "YOLO_AUTOINSTALL": "0",
    "HF_HUB_OFFLINE": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "ORT_DISABLE_TELEMETRY": "1",
}


class Measurement(NamedTuple):
    seconds: float
    peak_memory_gb: float
    output: str


def get_data_path(name: str) -> Path:
    if "KERBSIGHT_DATA" not in os.environ:
        sys.exit(f"set KERBSIGHT_DATA to a directory that contains {name}")
    return Path(os.environ["KERBSIGHT_DATA"], name).resolve()


def write_kitti_split(data_directory: Path, train: list[Sample], val: list[Sample]) -> Path:
    """Replace `data_directory` with these splits of KITTI, and return it.

    Only their files are linked, since labeled images in no split would train too.
    """
    shutil.rmtree(data_directory, ignore_errors=True)
    for name in ("ImageSets", "training/image_2", "training/label_2"):
        (data_directory / name).mkdir(parents=True)
    kitti = get_data_path("kitti")
    (data_directory / "mapping").symlink_to(kitti / "mapping")
    for sample in train + val:
        for name in (f"training/image_2/{sample.path.name}", f"training/label_2/{sample.path.stem}.txt"):
            (data_directory / name).symlink_to(kitti / name)
    for split, samples in (("train", train), ("val", val)):
        stems = [sample.path.stem for sample in samples]
        (data_directory / f"ImageSets/{split}.txt").write_text("\n".join(stems))
    return data_directory


def measure_command(*command: object, working_directory: Path | None = None) -> Measurement:
    start_time = time.perf_counter()
    with subprocess.Popen(
        list(map(str, command)),
        cwd=working_directory,
        env=os.environ | OFFLINE_ENVIRONMENT,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{output[-2000:]}\nfailed: {command}")
    return Measurement(time.perf_counter() - start_time, usage.ru_maxrss * 1024 / 1e9, output)


def complete_run(
    run_directory: Path, command: str, *options: object, dataset: Path | None = None
) -> dict[str, Any]:
    """Return the result of `train` or `tune`, by default on KITTI. An existing run is resumed or read."""
    if (run_directory / "run.json").exists():
        options += ("--resume",)
    arguments = (command, dataset or get_data_path("kitti"), *options, "--out", run_directory, "--json")
    return json.loads(measure_command(*KERBSIGHT_COMMAND, *arguments).output)


def run_peer(environment: Path, work_directory: Path, *arguments: object) -> Any:
    """Run a command of peer.py in the virtual `environment`, and return its result."""
    script = Path(__file__).resolve().with_name("peer.py")
    measurement = measure_command(
        environment / "bin/python", script, *arguments, working_directory=work_directory
    )
    return json.loads(measurement.output.splitlines()[-1])


def convert_kitti_to_yolo(work_directory: Path) -> Path:
    """Write KITTI's three evaluated classes in YOLO format, if absent, and return the YAML file's path."""
    if not (work_directory / "yolo").exists():
        options = ("--to=yolo", "--classes=Car,Pedestrian,Cyclist", "--out", work_directory / "yolo")
        measure_command(*KERBSIGHT_COMMAND, "convert", get_data_path("kitti"), *options)
    return work_directory / "yolo/data.yaml"
