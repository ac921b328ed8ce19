"""Hyperparameter optimization of a detector: the search stage of `tune`."""

import logging
import math
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import cast

from kerbsight.callbacks import Callback
from kerbsight.config.loader import FlatSettings, flatten_settings, override_settings
from kerbsight.config.schema import Settings
from kerbsight.data.dataset import subsample_evenly
from kerbsight.exporters.onnx_export import create_scoring_predictor
from kerbsight.hpo.executors import create_executor
from kerbsight.hpo.journal import JournalHistory
from kerbsight.hpo.scheduler import NO_BEST_TRIAL_MESSAGE
from kerbsight.hpo.surrogate import Surrogate
from kerbsight.inference.predictor import Predictor
from kerbsight.models.base import Detector
from kerbsight.models.checkpoint import load_detector
from kerbsight.reporting.charts import plot_search_charts
from kerbsight.storage.model_metadata import ModelMetadata
from kerbsight.storage.run_directory import (
    FINAL_STAGE,
    INITIAL_STAGE,
    SHARED_STAGE,
    RunDirectory,
    get_trial_stage,
)
from kerbsight.structures.sample import Sample
from kerbsight.training.checkpointing import Checkpointer
from kerbsight.training.trainer import TrainingBudget
from kerbsight.training.training_data import TrainingData
from kerbsight.tuning.extrapolation import extrapolate_settings
from kerbsight.tuning.gain import estimate_gain
from kerbsight.tuning.latency_constraint import (
    LatencyTable,
    create_deployment_predictor,
    find_max_input_size,
    measure_latency_table,
)
from kerbsight.tuning.objective import Objective
from kerbsight.tuning.search_space import build_search_space, get_max_input_size
from kerbsight.tuning.search_stage import EvaluationCost, SearchStage, TuningResult
from kerbsight.tuning.summary import SearchGain, SearchSummary, TrialSummary
from kerbsight.tuning.time_budget import (
    SHARED_STAGE_END_FRACTION,
    SearchBudget,
    TrialCosts,
    allocate_search_budget,
)
from kerbsight.tuning.trial_runner import TrialRunner, WorkerConfig, measure_step_time
from kerbsight.tuning.trial_scheduler import TrialScheduler
from kerbsight.utils.concurrency import resolve_thread_count
from kerbsight.utils.errors import KerbsightError
from kerbsight.utils.image_io import read_image
from kerbsight.utils.progress import track_progress

logger = logging.getLogger(__name__)

MIN_GAIN_IMAGE_COUNT = 100
RUN_SPECIFIC_SETTINGS = ("search.", "train.time", "train.epochs", "seed")
"""The prefixes that best.yaml omits."""


class Tuner(SearchStage):
    """The constructor validates the search space and the objective, and connects to the workers."""

    def __init__(
        self,
        settings: Settings,
        metadata: ModelMetadata,
        run_path: Path,
        data_paths: tuple[Path, ...],
        val_samples: list[Sample],
        *,
        worker_count: int,
        cluster_address: str | None,
        device: str,
        threads: int | None,
        callbacks: Sequence[Callback],
    ) -> None:
        super().__init__(settings)
        if settings.search.backend != "auto" and not settings.search.max_latency:
            raise KerbsightError("`backend` has no effect without `max_latency`")
        self._callbacks, self._val_samples = callbacks, val_samples
        self._objective = Objective(settings.search.fitness, metadata)
        self._space = build_search_space(settings, metadata)
        self._latency_table: LatencyTable | None = None
        self._has_constraints = self._objective.has_thresholds or bool(settings.search.max_latency)
        self.max_input_size = input_size = get_max_input_size(self._space, metadata)
        self._executor = create_executor(worker_count, cluster_address, resolve_thread_count(threads))
        threads = self._executor.threads_per_worker or threads
        self._worker_config = WorkerConfig(
            run_path.resolve(), data_paths, input_size, device, threads, time.time()
        )

    def check_feasibility(self, data: TrainingData) -> None:
        self._objective.require_objects(data.get_selection_split(self._settings).holdout)
        if self._settings.search.max_latency:
            self._latency_table = measure_latency_table(data, self._settings, self._space)

    def run_search(
        self, data: TrainingData, checkpointer: Checkpointer, deadline: float, cost: EvaluationCost
    ) -> TuningResult:
        run, split = checkpointer.run, data.get_selection_split(self._settings)
        history = JournalHistory(run.journal_path, self._space)
        if self._settings.search.max_latency:
            # A resumed search keeps the latencies that it began with.
            if not history.get_user_attr("latencies"):
                table = self._latency_table or measure_latency_table(data, self._settings, self._space)
                history.set_user_attr("latencies", table.rows)
            self._latency_table = LatencyTable(self._settings, history.get_user_attr("latencies"))
        defaults = override_settings(self._settings, self._apply_latency_constraint(self._space.defaults))
        logger.info(f"Trials train on {len(split.train)} images, and {len(split.holdout)} others score them.")
        runner = TrialRunner(data, checkpointer, self._executor, self._worker_config)
        costs = TrialCosts(
            0.0 if math.isinf(deadline) else self._measure_step_time(runner, defaults),
            cost.export_seconds + cost.image_seconds * len(split.holdout),
            defaults.train.get_epoch_steps(defaults.train.get_steps_per_epoch(len(split.train))),
            self._executor.get_worker_count(),
        )
        budget = allocate_search_budget(
            self._settings.search, costs, checkpointer.timer.get_elapsed_seconds(), deadline
        )
        budget = replace(budget, **(history.get_user_attr("budget") or {}))
        history.set_user_attr("budget", asdict(budget))
        if budget.shared:
            _train_shared_checkpoint(data, checkpointer, defaults, deadline)
        start_stage = SHARED_STAGE if budget.shared else INITIAL_STAGE
        if history.get_user_attr("closed") or run.get_checkpoint_path(FINAL_STAGE).exists():
            history.close()
        else:
            scheduler = TrialScheduler(
                runner,
                history,
                self._settings,
                budget,
                costs,
                deadline,
                start_stage,
                self._apply_latency_constraint,
                self._callbacks,
            )
            scheduler.run_trials(self._space)
        self.close()
        result = self._select_settings(
            run, history, budget, TuningResult(defaults, start_stage), len(split.holdout)
        )
        if result.summary and (gain := self._measure_gain(data, run, history, len(split.holdout))):
            result.summary["gain"] = gain
        return replace(result, reserved_seconds=costs.evaluation_seconds if self._has_constraints else 0)

    def apply_deployment_constraints(self, data: TrainingData, detector: Detector) -> ModelMetadata:
        metadata = data.metadata
        if not self._has_constraints:
            return metadata
        predictor = create_deployment_predictor(
            detector, metadata, data.threads, self._settings.search.backend
        )
        selection_samples = data.get_selection_split(self._settings).holdout
        if max_latency := self._settings.search.max_latency:
            input_size = find_max_input_size(max_latency, predictor, read_image(selection_samples[0].path))
            if input_size < metadata.input_size:
                logger.info(
                    f"At {metadata.input_size} px the model takes over {max_latency:g} ms, "
                    f"so it detects at {input_size} px."
                )
                metadata = metadata.model_copy(update={"input_size": input_size})
                predictor = Predictor(predictor.backend, metadata)
        return metadata.with_thresholds(self._objective.select_thresholds(predictor, selection_samples))

    def close(self) -> None:
        self._executor.close()

    def _measure_step_time(self, runner: TrialRunner, settings: Settings) -> float:
        try:
            return runner.submit(measure_step_time, settings).result()
        except self._executor.crash_exceptions:
            raise KerbsightError(
                "a worker died as it began; if it ran out of memory, lower data.cache_mb"
            ) from None

    def _apply_latency_constraint(self, values: FlatSettings) -> FlatSettings:
        return self._latency_table.project_to_feasible(values) if self._latency_table else values

    def _measure_gain(
        self, data: TrainingData, run: RunDirectory, history: JournalHistory, image_count: int
    ) -> SearchGain | None:
        """Compare the best trial with trial 0 on validation images: its selection score is optimistic."""
        best, baseline = history.get_best_trial(), history.latest_results[0]
        if best is None or best == baseline or baseline.score is None or baseline.steps != best.steps:
            return None
        paths = [run.get_checkpoint_path(get_trial_stage(trial.number)) for trial in (best, baseline)]
        if not all(path.exists() for path in paths):  # runs before format 4 deleted trial 0's
            return None
        samples = subsample_evenly(self._val_samples, max(image_count, MIN_GAIN_IMAGE_COUNT))
        best_evaluation, baseline_evaluation = (
            self._objective.evaluate_predictor(
                create_scoring_predictor(*load_detector(path), data.device, data.threads), samples
            )
            for path in paths
        )
        return estimate_gain(best_evaluation, baseline_evaluation, self._objective.score_evaluation)

    def _select_settings(
        self,
        run: RunDirectory,
        history: JournalHistory,
        budget: SearchBudget,
        fallback: TuningResult,
        selection_count: int,
    ) -> TuningResult:
        """Return the best trial's settings, or else `fallback`. Write best.yaml and the charts."""
        search, best = self._settings.search, history.get_best_trial()
        trials = [cast(TrialSummary, asdict(trial)) for trial in history.list_trials()]
        summary = SearchSummary(
            method=search.method,
            fitness=search.fitness,
            shared_checkpoint=budget.shared,
            selection_frames=selection_count,
            default=trials[0],
            best=cast(TrialSummary, asdict(best)) if best else None,
            trials=trials,
        )
        if self._latency_table:
            summary["max_latency"] = search.max_latency
            summary["front"] = self._latency_table.compute_pareto_front(trials)
        settings, start_stage = fallback.settings, fallback.start_stage
        if best is None:
            logger.warning(f"{NO_BEST_TRIAL_MESSAGE} The final model keeps the given settings.")
        else:
            if budget.shortened and run.get_checkpoint_path(get_trial_stage(best.number)).exists():
                start_stage = get_trial_stage(best.number)
            surrogate, values = Surrogate(self._space, budget.steps), best.settings
            surrogate.fit(history.results)
            if budget.shortened and search.method == "hybrid":
                values = extrapolate_settings(best, history.latest_results[0], surrogate)
            summary["chosen"], summary["importances"] = values, surrogate.compute_importances()
            settings = override_settings(self._settings, values)
            items = flatten_settings(settings).items()
            run.write_best_settings(
                {path: value for path, value in items if not path.startswith(RUN_SPECIFIC_SETTINGS)}
            )
        run.write_charts(plot_search_charts(summary))
        return TuningResult(settings, start_stage, summary)


def _train_shared_checkpoint(
    data: TrainingData, checkpointer: Checkpointer, settings: Settings, deadline: float
) -> None:
    logger.info("The trials continue from one shared, partly trained checkpoint.")
    # The learning rate does not decay here: each trial, and the final model, has its own decay.
    settings = override_settings(settings, {"train.final_lr_fraction": 1})
    data = data.with_model_settings(settings)
    trainer = checkpointer.build_trainer(
        data, settings, data.get_selection_split(settings).train, INITIAL_STAGE
    )
    checkpointer.attach_stage(trainer, SHARED_STAGE, data.metadata)
    max_steps = SHARED_STAGE_END_FRACTION * settings.train.get_max_steps(trainer.steps_per_epoch)
    timeout_seconds = SHARED_STAGE_END_FRACTION * deadline - checkpointer.timer.get_elapsed_seconds()
    with track_progress("shared checkpoint") as on_progress:
        trainer.fit(TrainingBudget(max_steps, timeout_seconds), on_progress)
