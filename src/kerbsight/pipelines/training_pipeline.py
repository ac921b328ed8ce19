"""The stages of a run: prepare, search, train, finalize."""

import logging
import math
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from kerbsight.callbacks import Callback
from kerbsight.config.loader import resolve_settings
from kerbsight.config.schema import Settings
from kerbsight.data.dataset import Dataset
from kerbsight.models.checkpoint import save_weights
from kerbsight.models.runtime import configure_cpu_runtime, select_device
from kerbsight.pipelines.finalization import TrainedModel, estimate_finalization_cost, finalize_run
from kerbsight.pipelines.options import TrainOptions, TuneOptions
from kerbsight.pipelines.preparation import RunPlan, plan_run, prepare_training_data, write_initial_files
from kerbsight.storage.run_directory import FINAL_STAGE, INITIAL_STAGE, RunDirectory, RunTimer
from kerbsight.training import distributed
from kerbsight.training.checkpointing import Checkpointer
from kerbsight.training.diagnosis import diagnose_run
from kerbsight.training.hooks import Hook
from kerbsight.training.trainer import DivergenceError, Trainer, TrainingBudget
from kerbsight.training.training_data import TrainingData
from kerbsight.training.validation import ValidationHook
from kerbsight.tuning.search_stage import EvaluationCost, SearchStage, TuningResult
from kerbsight.utils.concurrency import resolve_thread_count
from kerbsight.utils.progress import track_progress

logger = logging.getLogger(__name__)


def run_training_pipeline(
    run: RunDirectory, dataset: Dataset, settings: Settings, options: TrainOptions, start_time: float
) -> None:
    """Bring `run` to its end. `start_time` is the `time.monotonic()` from which `train.time` counts."""
    threads, device = resolve_thread_count(options.threads), select_device(options.device)
    configure_cpu_runtime(threads)
    plan = plan_run(run, dataset, settings, options.resume, device)
    with closing(_create_search_stage(run, plan, options)) as search:
        # No file is written before the lock, so an invalid request leaves no run behind.
        data, initial_weights = prepare_training_data(plan, search, device, threads)
        with run.lock(), distributed.init_distributed(device) as rank_device:
            if initial_weights is not None:
                write_initial_files(run, options.command, plan, data.metadata, initial_weights)
            distributed.broadcast_object(str(run.path))
            checkpointer = Checkpointer(run, RunTimer(run, start_time))
            try:
                _run_stages(plan, replace(data, device=rank_device), checkpointer, search, options)
            except DivergenceError as error:
                checkpointer.timer.save_progress(stopped_because=str(error))
                raise


def run_worker_rank(options: TrainOptions) -> None:
    """Under torchrun, train along with rank 0, which owns the run."""
    threads = resolve_thread_count(options.threads)
    configure_cpu_runtime(threads)
    with distributed.init_distributed(select_device(options.device)) as device:
        run = RunDirectory(Path(distributed.broadcast_object()))
        data = TrainingData.load_for_worker(run, options.data, device, threads)
        settings = resolve_settings(run.read_manifest().settings)
        checkpointer = Checkpointer(run, RunTimer(run, time.monotonic(), is_main_process=False))
        trainer = checkpointer.build_trainer(data, settings, data.get_final_samples(settings), INITIAL_STAGE)
        checkpointer.attach_stage(trainer, FINAL_STAGE, data.metadata)
        trainer.fit(TrainingBudget(settings.train.get_max_steps(trainer.steps_per_epoch)))


def _create_search_stage(run: RunDirectory, plan: RunPlan, options: TrainOptions) -> SearchStage:
    if not isinstance(options, TuneOptions):
        return SearchStage(plan.settings)
    from kerbsight.tuning.tuner import Tuner  # `train` does not wait for Optuna's import

    return Tuner(
        plan.settings,
        plan.metadata,
        run.path,
        tuple(path.resolve() for path in plan.dataset.source_paths),
        plan.val_samples,
        worker_count=options.workers,
        cluster_address=options.cluster,
        device=options.device,
        threads=options.threads,
        callbacks=options.callbacks,
    )


def _run_stages(
    plan: RunPlan,
    data: TrainingData,
    checkpointer: Checkpointer,
    search: SearchStage,
    options: TrainOptions,
) -> None:
    deadline, evaluation_cost = math.inf, EvaluationCost()
    if plan.settings.train.time:
        evaluation_cost, finalization_seconds = estimate_finalization_cost(
            checkpointer.run, data, plan.val_samples
        )
        deadline = plan.settings.train.time - finalization_seconds
        if deadline < checkpointer.timer.get_elapsed_seconds() and not checkpointer.run.read_progress():
            logger.warning(
                "`time` is too short even to read the data and score the model; training for one step only."
            )
    tuning = search.run_search(data, checkpointer, deadline, evaluation_cost)
    if isinstance(options, TuneOptions) and options.search_only:
        checkpointer.run.write_final_results({"search": tuning.summary}, {})
        return
    data = data.with_model_settings(tuning.settings)
    model = _train_final_model(
        plan, data, checkpointer, tuning, deadline - tuning.reserved_seconds, options.callbacks
    )
    metadata = search.apply_deployment_constraints(data, model.detector)
    finalize_run(plan, replace(data, metadata=metadata), checkpointer, tuning, model)


def _train_final_model(
    plan: RunPlan,
    data: TrainingData,
    checkpointer: Checkpointer,
    tuning: TuningResult,
    deadline: float,
    callbacks: Sequence[Callback],
) -> TrainedModel:
    settings, samples = tuning.settings, data.get_final_samples(tuning.settings)
    trainer = checkpointer.build_trainer(data, settings, samples, tuning.start_stage)
    validation = ValidationHook(
        trainer.ema_model, plan.val_samples, data.metadata, settings.train.batch, callbacks
    )
    trainer.hooks += [_CallbackHook(callbacks), validation]
    checkpointer.attach_stage(trainer, FINAL_STAGE, data.metadata)
    max_steps = settings.train.get_max_steps(trainer.steps_per_epoch)
    with track_progress("training") as on_progress:
        trainer.fit(
            TrainingBudget(max_steps, deadline - checkpointer.timer.get_elapsed_seconds()), on_progress
        )
    detector, restored_epoch = validation.select_model()
    # Finalization saves the weights again with the final metadata. This copy survives its failure.
    save_weights(checkpointer.run.weights_path, detector.state_dict(), data.metadata)
    class_map = data.metadata.class_map
    label_counts = Counter(label for sample in samples for label in sample.encode_labels(class_map).tolist())
    diagnosis = diagnose_run(
        trainer.completed_steps,
        validation.curve["map"],
        validation.compute_map(trainer.ema_model, samples),
        restored_epoch,
        {name: label_counts[label] for label, name in enumerate(class_map.classes)},
    )
    curves = {"curves": trainer.metric_history.series, "validation": validation.curve}
    return TrainedModel(detector, trainer.completed_steps, trainer.completed_epochs, diagnosis, curves)


@dataclass
class _CallbackHook(Hook):
    callbacks: Sequence[Callback]

    def after_step(self, trainer: Trainer) -> None:
        losses = {f"loss/{name}": value for name, value in trainer.losses.items()}
        for callback in self.callbacks:
            callback.on_step_end(
                trainer.completed_steps, {"epoch": trainer.completed_epochs, "lr": trainer.lr} | losses
            )
