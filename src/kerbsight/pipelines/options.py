"""The options of `train` and `tune`, and the settings that they resolve to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from kerbsight.callbacks import Callback
from kerbsight.config.loader import (
    FlatSettings,
    SettingError,
    flatten_sections,
    flatten_settings,
    open_user_settings,
    override_settings,
    read_search_space,
    resolve_settings,
)
from kerbsight.config.presets import DEFAULT_MODEL, IMAGENET, MODELS, NEW_CLASS_DEFAULTS, PRESETS
from kerbsight.config.schema import BUNDLED_BACKBONE, BackboneSettings, Settings
from kerbsight.data.class_mapping import ClassOption, parse_class_option
from kerbsight.data.class_matching import match_outputs
from kerbsight.data.dataset import Dataset
from kerbsight.evaluation.protocols import wog_yolo
from kerbsight.storage.model_metadata import read_metadata
from kerbsight.storage.model_paths import BUNDLED_WEIGHTS, find_weights
from kerbsight.utils.errors import KerbsightError, create_unknown_name_error
from kerbsight.utils.file_io import PathLike, PathOrPaths


@dataclass(frozen=True)
class TrainOptions:
    """The parameters of `kerbsight.train`."""

    command: ClassVar[Literal["train", "tune"]] = "train"
    data: PathOrPaths = ""
    model: PathLike | None = None
    preset: str | None = None
    classes: ClassOption = None
    time: str | float | None = None
    epochs: float | None = None
    imgsz: int | None = None
    batch: int | None = None
    out: PathLike | None = None
    seed: int | None = None
    device: str = "auto"
    threads: int | None = None
    config: PathLike | None = None
    settings: Mapping[str, Any] | None = None
    resume: bool = False
    callbacks: Sequence[Callback] = ()

    def resolve_settings(self, dataset: Dataset | None = None) -> Settings:
        """Return the settings of a new run, with `init.weights` resolved and the defaults for `dataset`."""
        base = {"model.name": DEFAULT_MODEL}
        settings = self._merge_overrides(base)
        if dataset is not None and _has_mostly_new_classes(settings, dataset):
            return self._merge_overrides(base | NEW_CLASS_DEFAULTS)
        return settings

    def resolve_resumed_settings(self, stored: FlatSettings) -> Settings:
        """Return the `stored` settings. Options may repeat them, but not change them."""
        settings = resolve_settings(stored)
        stored_values, new_values = (
            flatten_settings(settings),
            flatten_settings(self._merge_overrides(stored)),
        )
        if stored_values["init.weights"] is None:
            del stored_values["init.weights"]  # unused, or not recorded by the run's format
        if changed_paths := [path for path in stored_values if new_values.get(path) != stored_values[path]]:
            path = changed_paths[0]
            raise KerbsightError(
                f"cannot resume with {path} = {new_values.get(path)}: "
                f"the run began with {stored_values[path]}"
            )
        return settings

    def _get_option_overrides(self) -> FlatSettings:
        return {
            "model.name": self.model,
            "model.input_size": self.imgsz,
            "train.time": self.time,
            "train.epochs": self.epochs,
            "train.batch": self.batch,
            "seed": self.seed,
        }

    def _merge_overrides(self, base: FlatSettings) -> Settings:
        if self.preset:
            if self.preset not in PRESETS:
                raise create_unknown_name_error("preset", self.preset, PRESETS)
            base = base | PRESETS[self.preset]
        overrides = flatten_sections(self.settings or {}) | flatten_sections(
            {"data": parse_class_option(self.classes)}
        )
        overrides |= {
            path: value for path, value in self._get_option_overrides().items() if value is not None
        }
        with open_user_settings(self.config, overrides) as user_settings:
            base = base | _get_implied_settings(user_settings)
            model = str(user_settings.get("model.name", DEFAULT_MODEL))
            if model not in MODELS and (Path(model).name != model or Path(model).exists()):
                weights = find_weights(user_settings.pop("model.name"))
                architecture = {
                    name: value for name, value in read_metadata(weights).model.items() if value is not None
                }
                base, user_settings["init.weights"] = (
                    base | flatten_sections({"model": architecture}),
                    str(weights),
                )
            settings = resolve_settings(base | user_settings)
            return override_settings(settings, {"init.weights": _resolve_initial_weights(settings)})


@dataclass(frozen=True)
class TuneOptions(TrainOptions):
    """The parameters of `kerbsight.tune`."""

    command = "tune"
    method: str | None = None
    space: PathLike | Mapping[str, Any] | None = None
    objective: str | None = None
    max_latency: str | float | None = None
    backend: str = "auto"
    workers: int = 1
    cluster: str | None = None
    search_only: bool = False
    """Internal: end the run after its search, without a final model. Its result has only `search`."""

    def _get_option_overrides(self) -> FlatSettings:
        return super()._get_option_overrides() | {
            "search.method": self.method,
            "search.space": self.space
            if isinstance(self.space, Mapping | None)
            else read_search_space(Path(self.space)),
            "search.fitness": self.objective,
            "search.max_latency": self.max_latency,
            "search.backend": None if self.backend == "auto" else self.backend,
        }


def _has_mostly_new_classes(settings: Settings, dataset: Dataset) -> bool:
    """Whether the default recipe applies, and the bundled model has under half of the classes."""
    recipe = (settings.model.name, settings.init.weights, settings.train.optimizer)
    if recipe != (DEFAULT_MODEL, DEFAULT_MODEL, "muon"):
        return False
    classes = dataset.build_class_map(settings.data).classes
    sources = match_outputs(classes, read_metadata(BUNDLED_WEIGHTS).classes, settings.init.classes)
    return 2 * len(sources) < len(classes)


def _get_implied_settings(user_settings: FlatSettings) -> FlatSettings:
    """Return the defaults that follow from the user's settings."""
    fitness = str(user_settings.get("search.fitness"))
    implied: FlatSettings = {"detect.confidence": wog_yolo.CONFIDENCE_THRESHOLD} if fitness == "paper" else {}
    if "detect.confidence" in user_settings | implied:
        implied["train.fit_thresholds"] = False
    if fitness.startswith("recall"):
        # A threshold chosen on images that the model trained on would pass too many false positives.
        implied["data.hold_out_selection"] = True
    return implied


def _resolve_initial_weights(settings: Settings) -> str | None:
    """Return `init.weights` as a name or an absolute path, or None for random weights."""
    model, weights = settings.model, settings.init.weights
    if weights not in (None, DEFAULT_MODEL, IMAGENET):
        return str(Path(weights).resolve())
    if not isinstance(model, BackboneSettings) or not model.pretrained:
        return None
    if model.backbone == BUNDLED_BACKBONE:
        return weights or DEFAULT_MODEL
    if weights == DEFAULT_MODEL:
        raise SettingError(
            "init.weights",
            f"init.weights = {weights} needs model.backbone = {BUNDLED_BACKBONE}, got {model.backbone}; "
            f"set init.weights={IMAGENET}",
        )
    return IMAGENET
