"""Detection latency and training speed, on idle cores and beside another process. Run it on two idle cores.

Each measurement runs in a new process, and the settings alternate within each round.
Target: the default is within 5% of the fastest setting when idle, and of one thread when shared.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from measure import measure_command

import kerbsight
from kerbsight.callbacks import Callback
from kerbsight.data.synthetic import render_street_scene, write_synthetic_dataset
from kerbsight.inference.backends import onnx_runtime
from kerbsight.utils.concurrency import get_available_cpu_count

type Setting = dict[str, Any]

WARMUP_SECONDS, WARMUP_STEPS = 2, 3
TOLERANCE = 1.05
ALL_CORES = {"threads": get_available_cpu_count()}
BASELINES: dict[str, Setting] = {"default": {}, "one thread": {"threads": 1}}
SPIN_CANDIDATES = {
    f"GOMP_SPINCOUNT={count}": {"spin_count": count} for count in (0, 1000, 3000, 10_000, 300_000)
}
"""libgomp's own default is 300,000."""
CANDIDATES: dict[str, dict[str, Setting]] = {
    "onnxruntime": {
        "all cores, the runtime's spinning": ALL_CORES | {"session": {}},
        "all cores, 100 us of spinning": ALL_CORES
        | {"session": {"session.intra_op.spin_duration_us": "100"}},
        "all cores, no spinning": ALL_CORES | {"session": {"session.intra_op.allow_spinning": "0"}},
    },
    "openvino": {"all cores": ALL_CORES},
    "torch": SPIN_CANDIDATES,
    "training": SPIN_CANDIDATES,
}


class StepTimer(Callback):
    def __init__(self, seconds: float) -> None:
        self.timestamps: list[float] = []
        self._seconds = seconds

    def on_step_end(self, step: int, metrics: Mapping[str, float]) -> None:
        if step >= WARMUP_STEPS:
            self.timestamps.append(time.perf_counter())
            if self.timestamps[-1] - self.timestamps[0] > self._seconds:
                raise TimeoutError


def measure_training(threads: int | None, seconds: float) -> float:
    """Return the mean step time of the default model in milliseconds."""
    timer = StepTimer(seconds)
    with tempfile.TemporaryDirectory() as directory, suppress(TimeoutError):
        data, run = Path(directory, "data"), Path(directory, "run")
        write_synthetic_dataset(data, sequence_count=10, frames_per_sequence=3, seed=0)
        kerbsight.train(data, out=run, epochs=10_000, device="cpu", threads=threads, callbacks=[timer])
    return 1000 * (timer.timestamps[-1] - timer.timestamps[0]) / (len(timer.timestamps) - 1)


def measure_detection(model: str, backend: str, threads: int | None, seconds: float) -> float:
    """Return the mean latency in milliseconds. A median would hide the preempted frames."""
    predictor = kerbsight.load(model, backend=backend, device="cpu", threads=threads)
    image = render_street_scene(*predictor.metadata.frame_size)
    predictor(image)
    for duration in (WARMUP_SECONDS, seconds):
        start_time, frame_count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start_time) < duration:
            predictor(image)
            frame_count += 1
    return 1000 * elapsed / frame_count


def measure_in_process(workload: str, model: str, seconds: float, setting: Setting) -> float:
    onnx_runtime.SESSION_CONFIG = setting.get("session", onnx_runtime.SESSION_CONFIG)
    if "spin_count" in setting:
        os.environ["GOMP_SPINCOUNT"] = str(setting["spin_count"])  # torch is not imported yet
    if workload == "training":
        return measure_training(setting.get("threads"), seconds)
    return measure_detection(model, workload, setting.get("threads"), seconds)


def build_command(*arguments: object) -> list[str]:
    return [sys.executable, __file__, "--child", json.dumps(arguments)]


@contextmanager
def run_in_background(command: list[str]) -> Iterator[None]:
    with subprocess.Popen(command) as process:
        try:
            yield
        finally:
            process.terminate()


def compare_settings(
    workload: str, settings: dict[str, Setting], model: str, seconds: float, round_count: int
) -> None:
    competitor = [sys.executable, "-c", "while True: pass"]
    if workload == "training":
        competitor = build_command("onnxruntime", model, float("inf"), {})
    rounds: dict[str, list[tuple[float, float]]] = {name: [] for name in settings}
    for _ in range(round_count):
        for name, setting in settings.items():
            command = build_command(workload, model, seconds, setting)
            idle_time = float(measure_command(*command).output)
            with run_in_background(competitor):
                rounds[name].append((idle_time, float(measure_command(*command).output)))
    times = {name: [*map(statistics.median, zip(*rows, strict=True))] for name, rows in rounds.items()}
    for name, (idle_time, shared_time) in times.items():
        print(f"| {workload} | {name} | {idle_time:.1f} | {shared_time:.1f} |")
    ratios = (
        times["default"][0] / min(idle_time for idle_time, _ in times.values()),
        times["default"][1] / times["one thread"][1],
    )
    verdicts = (f"{ratio:.2f}, {'met' if ratio <= TOLERANCE else 'MISSED'}" for ratio in ratios)
    print(f"| {workload} | default / target | {' | '.join(verdicts)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="kerb-n", help="kerb-n or a run directory")
    parser.add_argument("--workloads", nargs="+", choices=CANDIDATES, default=list(CANDIDATES))
    parser.add_argument("--candidates", action="store_true", help="also measure other spinning settings")
    parser.add_argument("--seconds", type=float, default=4, help="the duration of one measurement")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--child", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        print(measure_in_process(*arguments.child))
        return
    print("| Workload | Setting | Idle, ms | Shared, ms |\n|---|---|---|---|")
    for workload in arguments.workloads:
        settings = BASELINES | (CANDIDATES[workload] if arguments.candidates else {})
        compare_settings(workload, settings, arguments.model, arguments.seconds, arguments.rounds)


if __name__ == "__main__":
    main()
