"""The tasks of a search, and running them in this process or on a worker."""

import logging
import os
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock

from kerbsight.config.loader import override_settings
from kerbsight.config.schema import Settings
from kerbsight.exporters.onnx_export import create_scoring_predictor
from kerbsight.hpo.executors import WORKER_INDEX_VARIABLE, InlineExecutor
from kerbsight.hpo.history import TrialTask
from kerbsight.models.runtime import configure_cpu_runtime, select_device
from kerbsight.storage.run_directory import INITIAL_STAGE, RunDirectory, RunTimer, get_trial_stage
from kerbsight.training.checkpointing import Checkpointer
from kerbsight.training.trainer import DivergenceError, TrainingBudget
from kerbsight.training.training_data import TrainingData
from kerbsight.tuning.objective import Objective
from kerbsight.utils.concurrency import resolve_thread_count
from kerbsight.utils.progress import ProgressCallback, ignore_progress

logger = logging.getLogger(__name__)

TIMING_STEP_COUNT = 4


@dataclass(frozen=True)
class WorkerConfig:
    """What a worker needs to open the run."""

    run_path: Path
    data_paths: tuple[Path, ...]
    max_input_size: int
    device: str
    threads: int | None
    driver_start_time: float
    """Part of the cache key: a cluster's workers outlive a run, and a later run may have the same paths."""


@dataclass(frozen=True)
class TrialRunner:
    data: TrainingData
    checkpointer: Checkpointer
    executor: InlineExecutor
    worker_config: WorkerConfig

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        """Schedule `function(data, checkpointer, *arguments)`. A remote worker loads its own data."""
        if self.executor.is_remote:
            return self.executor.submit(_run_on_worker, self.worker_config, function, *arguments)
        return self.executor.submit(function, self.data, self.checkpointer, *arguments)


def measure_step_time(data: TrainingData, checkpointer: Checkpointer, settings: Settings) -> float:
    """Return the median seconds of a training step."""
    # CUDA graphs start only after the momentum's warm-up.
    settings = override_settings(settings, {"train.warmup_momentum": settings.train.momentum})
    samples = data.get_selection_split(settings).train
    trainer = checkpointer.build_trainer(data.with_model_settings(settings), settings, samples, INITIAL_STAGE)
    timestamps: list[float] = []
    trainer.fit(TrainingBudget(stop_step=TIMING_STEP_COUNT), lambda *_: timestamps.append(time.monotonic()))
    return float(np.median(np.diff(timestamps)))


def run_trial(
    data: TrainingData,
    checkpointer: Checkpointer,
    settings: Settings,
    task: TrialTask,
    start_stage: str,
    budget: TrainingBudget,
    on_progress: ProgressCallback = ignore_progress,
) -> float | None:
    """Train or continue a trial. Return its score on the selection set, or None if it diverged."""
    settings, stage = override_settings(settings, task.settings), get_trial_stage(task.number)
    data = data.with_model_settings(settings)
    split = data.get_selection_split(settings)
    trainer = checkpointer.build_trainer(data, settings, split.train, start_stage)
    # A cluster's worker may still be running this trial for a driver that was killed.
    with FileLock(checkpointer.run.get_checkpoint_path(stage).with_suffix(".lock")):
        checkpointer.attach_stage(trainer, stage, data.metadata)
        try:
            trainer.fit(budget, on_progress)
        except DivergenceError as error:
            logger.warning(f"trial {task.number}: {error}")
            return None
    predictor = create_scoring_predictor(trainer.ema_model, data.metadata, data.device, data.threads)
    return Objective(settings.search.fitness, data.metadata).compute_score(predictor, split.holdout)


def _run_on_worker(config: WorkerConfig, function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*_open_run(config), *arguments)


@lru_cache(maxsize=1)
def _open_run(config: WorkerConfig) -> tuple[TrainingData, Checkpointer]:
    threads, device = resolve_thread_count(config.threads), select_device(config.device)
    configure_cpu_runtime(threads)
    if device.type == "cuda" and device.index is None:
        device = torch.device(
            "cuda", int(os.environ.get(WORKER_INDEX_VARIABLE, 0)) % torch.cuda.device_count()
        )
    run = RunDirectory(config.run_path)
    data = TrainingData.load_for_worker(run, config.data_paths, device, threads, config.max_input_size)
    return data, Checkpointer(run, RunTimer(run, time.monotonic(), is_main_process=False))
