"""The training runs of an experiment: every variant with every seed, in resumable run directories."""

import logging
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from kerbsight.config.loader import FlatSettings, flatten_settings, resolve_settings
from kerbsight.data.formats.registry import load_dataset
from kerbsight.experiments.confirmation import Confirmation, compare_on_selection_set
from kerbsight.hpo.executors import InlineExecutor
from kerbsight.inference.loading import load
from kerbsight.pipelines.train import TrainResult, run_search, train
from kerbsight.storage.run_directory import RunDirectory, get_selected_settings
from kerbsight.utils.errors import create_unknown_name_error

logger = logging.getLogger(__name__)

SEARCH_TIME_SLICES = 5
"""The duration of a search. One time slice is the duration of a training run."""
TRIAL_TIME_SLICES = 4
"""The part of a search for training its trials. The rest is for their evaluation."""
CONFIRMATION_RUNS = ("confirm-starting", "confirm-selected")


@dataclass(frozen=True)
class Variant:
    title: str
    directory_name: str
    settings: FlatSettings
    is_tuned: bool = False
    """Whether one search selects the settings for all seeds."""
    needs_confirmation: bool = False
    """Whether the selected settings apply only if they beat the starting ones in full-length runs."""
    match_epochs: bool = True
    """Whether its budget is the first variant's epoch count. Otherwise it is one time slice."""


@dataclass(frozen=True)
class VariantResult:
    runs: Sequence[Mapping[str, Any]]
    """The result of `train` for each seed."""
    search: dict[str, Any] | None = None
    confirmation: Confirmation | None = None

    def get_run_directory(self, seed_index: int = 0) -> RunDirectory:
        return RunDirectory(Path(self.runs[seed_index]["run"]))


@dataclass(frozen=True)
class ExperimentRunner:
    data: Path
    output_directory: Path
    seconds: float | None
    """The time budget of all runs together. With None, every run completes its schedule."""
    seeds: range
    executor: InlineExecutor
    cluster: str | None = None
    settings: FlatSettings = field(default_factory=dict)
    """The user's overrides. Each applies to the variants that have that setting."""
    options: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for `train` and `tune`."""

    def check_settings(self, variants: Sequence[Variant]) -> None:
        """Raise KerbsightError if an override is invalid, or applies to none of `variants`."""
        resolved = [resolve_settings(self._merge_settings(variant)) for variant in variants]
        known_paths = {path for settings in resolved for path in flatten_settings(settings)}
        if unknown_paths := [path for path in self.settings if path not in known_paths]:
            raise create_unknown_name_error("setting", unknown_paths[0], known_paths)

    def run_variants(self, variants: Sequence[Variant]) -> dict[str, VariantResult]:
        """Return the results by title. The first variant should be the slowest: it sets the epoch count."""
        tuned_count = sum(variant.is_tuned for variant in variants)
        slice_count = len(variants) * len(self.seeds) + tuned_count * SEARCH_TIME_SLICES
        slice_count += len(CONFIRMATION_RUNS) * sum(variant.needs_confirmation for variant in variants)
        time_slice = (self.seconds or 0) / slice_count
        time_budget: FlatSettings = {"train.time": time_slice, "train.epochs": None} if time_slice else {}
        first_run = self._submit_training(variants[0], self.seeds[0], time_budget)
        epoch_budget = {"train.epochs": max(0.01, first_run.result()["epochs"])} if time_slice else {}
        searches: dict[str, dict[str, Any]] = {}
        confirmations: dict[str, Confirmation | None] = {}
        futures: dict[str, list[Future[TrainResult]]] = {}
        for variant in sorted(variants, key=lambda variant: variant.is_tuned):
            overrides = epoch_budget if variant.match_epochs else time_budget
            if variant.is_tuned:
                search_budget: FlatSettings = {}
                if time_slice:
                    search_budget = self._compute_search_budget(
                        variant, epoch_budget["train.epochs"], time_slice
                    )
                    # Pending runs would delay the trials, and consume the time budget of the search.
                    for future in chain.from_iterable(futures.values()):
                        future.result()
                searches[variant.title] = self._run_search(variant, search_budget)
                confirmation = self._confirm_search(variant, searches[variant.title], overrides)
                confirmations[variant.title] = confirmation
                if confirmation is None or confirmation.is_significant:
                    overrides = overrides | get_selected_settings(searches[variant.title])
            submitted = [first_run] if variant is variants[0] else []
            submitted += [
                self._submit_training(variant, seed, overrides) for seed in self.seeds[len(submitted) :]
            ]
            futures[variant.title] = submitted
        return {
            title: VariantResult(
                [future.result() for future in futures[title]], searches.get(title), confirmations.get(title)
            )
            for title in (variant.title for variant in variants)
        }

    def _compute_search_budget(self, variant: Variant, epochs: float, time_slice: float) -> FlatSettings:
        """Return budget overrides under which a fixed number of trials have equal epochs in every variant."""
        trial_count = resolve_settings(self._merge_settings(variant)).search.full_training_count or 1
        return {
            "train.epochs": epochs * min(1, TRIAL_TIME_SLICES / trial_count),
            "train.time": SEARCH_TIME_SLICES * time_slice,
        }

    def _run_search(self, variant: Variant, overrides: FlatSettings) -> dict[str, Any]:
        logger.info(f"== {variant.title}: hyperparameter search")
        options = self._build_options(variant, "search", overrides | {"seed": self.seeds[0]})
        return dict(
            _start_or_resume_run(run_search, self.data, options | {"cluster": self.cluster})["search"]
        )

    def _confirm_search(
        self, variant: Variant, search: dict[str, Any], budget: FlatSettings
    ) -> Confirmation | None:
        """Train both settings for `budget` without the selection set, and compare them on it."""
        selected_settings = get_selected_settings(search)
        if not variant.needs_confirmation or selected_settings in ({}, search["default"]["settings"]):
            return None
        directory = self.output_directory / variant.directory_name
        if any(directory.glob("seed-*")) and not (directory / CONFIRMATION_RUNS[0]).exists():
            return None  # an earlier release began the final runs with `selected_settings`
        budget = budget | {"data.hold_out_selection": True}
        futures = [
            self._submit_training(variant, self.seeds[0], budget | settings, run_name)
            for run_name, settings in zip(CONFIRMATION_RUNS, ({}, selected_settings), strict=True)
        ]
        predictors = [load(future.result()["run"], **self.options) for future in futures]
        return compare_on_selection_set(load_dataset(self.data), *predictors)

    def _submit_training(
        self, variant: Variant, seed: int, overrides: FlatSettings, run_name: str | None = None
    ) -> Future[TrainResult]:
        run_name = run_name or f"seed-{seed}"
        logger.info(f"== {variant.title}, {run_name}")
        options = self._build_options(variant, run_name, overrides | {"seed": seed})
        return self.executor.submit(_start_or_resume_run, train, self.data, options)

    def _build_options(self, variant: Variant, run_name: str, overrides: FlatSettings) -> dict[str, Any]:
        return self.options | {
            "out": self.output_directory / variant.directory_name / run_name,
            "settings": self._merge_settings(variant) | overrides,
        }

    def _merge_settings(self, variant: Variant) -> FlatSettings:
        known_paths = flatten_settings(resolve_settings(variant.settings))
        user_settings = {path: value for path, value in self.settings.items() if path in known_paths}
        # The papers use single-pass detection.
        return variant.settings | {"detect.band": False} | user_settings


def _start_or_resume_run(
    pipeline: Callable[..., TrainResult], data: Path, options: dict[str, Any]
) -> TrainResult:
    """Resume the run if it exists. The worker checks this, since a cluster retries a failed worker's task."""
    if RunDirectory(options["out"]).exists():
        options = options | {"resume": True, "settings": None}  # a resumed run uses its stored settings
    return pipeline(data, **options)
