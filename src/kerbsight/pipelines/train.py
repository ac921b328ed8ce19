"""`train` and `tune`: starting or resuming a run."""

import logging
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any, NotRequired, cast

from kerbsight.callbacks import Callback
from kerbsight.config.loader import override_settings
from kerbsight.config.schema import Settings
from kerbsight.data.class_mapping import ClassOption, parse_class_option
from kerbsight.data.dataset import Dataset, compute_fingerprint
from kerbsight.data.formats.registry import load_dataset
from kerbsight.evaluation.summary import EvaluationSummary
from kerbsight.pipelines.options import TrainOptions, TuneOptions
from kerbsight.storage.migrations import EXACT_FINGERPRINT_FORMAT
from kerbsight.storage.model_metadata import read_metadata
from kerbsight.storage.run_directory import INITIAL_STAGE, RunDirectory, resolve_output_directory
from kerbsight.tuning.summary import SearchSummary
from kerbsight.utils.concurrency import is_under_torchrun
from kerbsight.utils.errors import KerbsightError
from kerbsight.utils.file_io import PathLike, PathOrPaths

logger = logging.getLogger(__name__)

DEFAULT_TUNE_TIME = "1h"


class TrainResult(EvaluationSummary):
    """The validation scores, and the run's own facts. Runs stored before format 4 lack the last four."""

    run: str
    onnx: str
    report: str
    model: str
    input_size: int
    steps: int
    epochs: float
    seconds: float
    speed: dict[str, Any]
    """What `bench` returns, from a few frames."""
    search: NotRequired[SearchSummary]
    """Only from `tune`."""
    band: dict[str, float] | None
    init: str | None
    confidence: dict[str, float]
    diagnosis: list[str]


def train(
    data: PathOrPaths,
    *,
    model: PathLike | None = None,
    preset: str | None = None,
    classes: ClassOption = None,
    time: str | float | None = None,
    epochs: float | None = None,
    imgsz: int | None = None,
    batch: int | None = None,
    out: PathLike | None = None,
    seed: int | None = None,
    device: str = "auto",
    threads: int | None = None,
    config: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    resume: bool = False,
    callbacks: Sequence[Callback] = (),
) -> TrainResult:
    """Train on the training split, export to ONNX, and score the validation split.

    Args:
        data: A directory of labeled images, or its label file; or a sequence of them.
        model: An architecture's name (default `kerb-n`), or a run or .safetensors file to fine-tune.
        preset: A named set of settings.
        classes: The classes to keep, merge or ignore, such as `"Car,Van=Car,Tram=ignore"`.
        time: The budget of the whole call, such as `"10m"`, or seconds.
        epochs: The training's length. With `time`, whichever ends first applies.
        imgsz: The input's long side, in pixels.
        batch: The number of augmented crops in a batch.
        out: The run directory. The default is a new one under `runs/`.
        seed: The random seed, 0 by default.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
        threads: The number of CPU threads. The default is every available core.
        config: A YAML file of settings.
        settings: Settings by dotted path, which override `config`.
        resume: Whether to continue the run in `out`.
        callbacks: Observers of the run.

    Returns:
        What `kerbsight train --json` prints. Under torchrun, it is empty on all ranks but 0.
    """
    return _start_or_resume_run(TrainOptions(**locals()))


def tune(
    data: PathOrPaths,
    *,
    model: PathLike | None = None,
    preset: str | None = None,
    classes: ClassOption = None,
    time: str | float | None = None,
    epochs: float | None = None,
    imgsz: int | None = None,
    batch: int | None = None,
    method: str | None = None,
    space: PathLike | Mapping[str, Any] | None = None,
    objective: str | None = None,
    max_latency: str | float | None = None,
    backend: str = "auto",
    workers: int = 1,
    cluster: str | None = None,
    out: PathLike | None = None,
    seed: int | None = None,
    device: str = "auto",
    threads: int | None = None,
    config: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    resume: bool = False,
    callbacks: Sequence[Callback] = (),
) -> TrainResult:
    """Search for hyperparameters on a selection set, then continue as `train` does with the best.

    The parameters that are not listed here are those of `train`.

    Args:
        method: The search strategy, `hybrid` by default.
        space: The search space, or a YAML file of it.
        objective: `ap` (the default), `ap:CLASS`, `paper` or `recall:CLASS@RATE`.
        max_latency: A limit such as `"15ms"`, or milliseconds, on the searched width and input size.
        backend: The runtime in which `max_latency` is measured, as in `load`.
        workers: The number of trials that run in parallel.
        cluster: The address of a Dask scheduler.

    Returns:
        What `kerbsight tune --json` prints: the result of `train`, with `search`.
    """
    return _start_or_resume_run(TuneOptions(**locals()))


def run_search(data: PathOrPaths, **options: Any) -> TrainResult:
    """Run `tune` with `options`, without the final model. The result has `search`, and no scores."""
    return _start_or_resume_run(TuneOptions(data, **options, search_only=True))


def _start_or_resume_run(options: TrainOptions) -> TrainResult:
    start_time = time.monotonic()
    if is_under_torchrun() and options.command == "tune":
        raise KerbsightError("tune does not run under torchrun; only train does")
    if is_under_torchrun() and os.environ["RANK"] != "0":
        from kerbsight.pipelines.training_pipeline import run_worker_rank

        run_worker_rank(options)
        return cast(TrainResult, {})
    run = RunDirectory(resolve_output_directory(options.out, options.command))
    if options.resume:
        settings = _resolve_resumed_settings(run, options)
    else:
        run.require_unused()
        options.resolve_settings()  # rejects invalid settings before the dataset is read
    if result := run.read_result():
        if is_under_torchrun():
            raise KerbsightError(f"{run.path} is already finished")  # an error stops the waiting ranks
        logger.info(f"{run.path} is already finished.")
        return cast(TrainResult, result)
    dataset = load_dataset(options.data)
    parse_class_option(options.classes, dataset.names)  # rejects a name that the labels do not have
    if options.resume:
        dataset = _match_resumed_dataset(run, dataset)
    else:
        settings = _resolve_new_settings(options, dataset)

    # torch takes seconds to import: the errors above come first, and the import counts against `time`.
    from kerbsight.pipelines.training_pipeline import run_training_pipeline

    run_training_pipeline(run, dataset, settings, options, start_time)
    result = run.read_result() or {}
    for callback in options.callbacks:
        callback.on_run_end(result)
    return cast(TrainResult, result)


def _resolve_new_settings(options: TrainOptions, dataset: Dataset) -> Settings:
    settings = options.resolve_settings(dataset)
    if options.command == "tune" and not settings.train.time and not settings.train.epochs:
        logger.info(f"Neither `time` nor `epochs` was given: tuning for {DEFAULT_TUNE_TIME}.")
        return override_settings(settings, {"train.time": DEFAULT_TUNE_TIME})
    return settings


def _resolve_resumed_settings(run: RunDirectory, options: TrainOptions) -> Settings:
    if not run.exists():
        raise KerbsightError(
            "`resume` needs `out` to name a run" + (f"; {run.path} holds none" if options.out else "")
        )
    manifest = run.read_manifest()
    if manifest.command != options.command:
        raise KerbsightError(f"{run.path} was started by {manifest.command}; resume it with that command")
    return options.resolve_resumed_settings(manifest.settings)


def _match_resumed_dataset(run: RunDirectory, dataset: Dataset) -> Dataset:
    """Return `dataset` with the run's split, unless its training images or labels have changed."""
    manifest = run.read_manifest()
    dataset = dataset.match_split_to([read_metadata(run.get_checkpoint_path(INITIAL_STAGE))])
    if compute_fingerprint(dataset.get_split("train")) != manifest.data_fingerprint:
        if manifest.format >= EXACT_FINGERPRINT_FORMAT:
            raise KerbsightError(
                f"cannot resume: the training images or labels in {dataset.path} have changed"
            )
        logger.warning(
            f"The labels in {dataset.path} changed, or this version reads them differently; resuming anyway."
        )
    return dataset
