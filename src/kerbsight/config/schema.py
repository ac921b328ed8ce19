"""Every setting, with its default and its limits. docs/settings.md says what each does."""

import math
import re
from abc import abstractmethod
from collections.abc import Container
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationInfo,
    field_validator,
    model_validator,
)

UnitInterval = Annotated[float, Field(ge=0, le=1)]
Momentum = Annotated[float, Field(ge=0, lt=1)]
PositiveFloat = Annotated[float, Field(gt=0)]
NonNegativeFloat = Annotated[float, Field(ge=0)]
MIN_INPUT_SIZE, MAX_INPUT_SIZE = 64, 8192
ImageDimension = Annotated[int, Field(ge=MIN_INPUT_SIZE, le=MAX_INPUT_SIZE, multiple_of=32)]
Stride = Literal[4, 8, 16, 32]
PoolDimension = Annotated[int, Field(ge=1, le=32)]

UNFUSED_STRIDE = 16
DEFAULT_EPOCHS = 100
BUNDLED_BACKBONE = "mobilenetv4_pruned"
MAX_MOSAIC_SCALE = 0.9
WIDTH_FACTORS = (0.5, 0.75, 1, 1.5, 2)


def _parse_seconds(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    number = r"(\d+(?:\.\d+)?)"
    parts = re.fullmatch(f"(?:{number}h)?(?:{number}m(?:in)?)?(?:{number}s)?", value.lower().replace(" ", ""))
    if not parts:
        raise ValueError("give a time with its unit, such as 90s, 10m or 1h30m")
    return sum(float(part or 0) * unit for part, unit in zip(parts.groups(), (3600, 60, 1), strict=True))


class SettingsSection(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True
    )


class DataSettings(SettingsSection):
    classes: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    merge: dict[str, str] = {}
    ignore: tuple[str, ...] = ()
    terms: str | None = None
    selection_share: Annotated[float, Field(gt=0, lt=1)] = 0.15
    hold_out_selection: bool = False
    cache_mb: Annotated[int, Field(ge=0)] = 2400


class InitSettings(SettingsSection):
    weights: str | None = None
    classes: dict[str, str | None] = {}


class AugmentSettings(SettingsSection):
    layout: Literal["crops", "mosaic"] = "crops"
    crop: tuple[ImageDimension, ImageDimension] | None = None
    false_alarms: UnitInterval = 0.3
    object_share: UnitInterval = 0.9
    balance: UnitInterval = 0.5
    class_weights: dict[str, PositiveFloat] = {}
    mosaic: UnitInterval = 0.0
    aspect: UnitInterval = 0.0
    stack: Annotated[int, Field(ge=1, le=8)] = 1
    scale: Annotated[float, Field(ge=0, le=3)] = 0.6
    zoom_out: UnitInterval = 0.2
    flip: UnitInterval = 0.5
    brightness: UnitInterval = 0.3
    saturation: UnitInterval = 0.7
    hue: Annotated[float, Field(ge=0, le=0.5)] = 0.05
    gamma: UnitInterval = 0.5

    @field_validator("scale")
    @classmethod
    def _check_mosaic_scale(cls, scale: float, info: ValidationInfo) -> float:
        if info.data.get("layout") == "mosaic" and scale > MAX_MOSAIC_SCALE:
            raise ValueError(f"must be at most {MAX_MOSAIC_SCALE} with augment.layout = mosaic")
        return scale


class TrainSettings(SettingsSection):
    time: Annotated[PositiveFloat, BeforeValidator(_parse_seconds)] | None = None
    epochs: PositiveFloat | None = None
    batch: Annotated[int, Field(ge=1, le=4096)] = 24
    nominal_batch: Annotated[int, Field(ge=1, le=4096)] | None = None
    optimizer: Literal["muon", "adamw", "sgd"] = "muon"
    lr: PositiveFloat = 3e-3
    final_lr_fraction: UnitInterval = 0.01
    decay: Literal["linear", "step"] = "linear"
    decay_share: Annotated[float, Field(gt=0, le=1)] = 0.6
    momentum: Momentum = 0.9
    weight_decay: NonNegativeFloat = 0.02
    warmup_epochs: NonNegativeFloat = 0.5
    warmup_momentum: Momentum = 0.8
    warmup_bias_lr: NonNegativeFloat = 0.0
    average: Momentum = 0.995
    mixed_on_cpu: bool = True
    fit_thresholds: bool = True

    def get_steps_per_epoch(self, image_count: int, world_size: int = 1) -> int:
        return math.ceil(image_count / (world_size * self.batch))

    def get_epoch_steps(self, steps_per_epoch: int) -> int:
        """Return the steps of `epochs`, or of the default number of epochs."""
        return math.ceil((self.epochs or DEFAULT_EPOCHS) * steps_per_epoch)

    def get_max_steps(self, steps_per_epoch: int) -> float:
        """Return the step limit, which is infinite if only `time` is set."""
        return math.inf if self.time and not self.epochs else self.get_epoch_steps(steps_per_epoch)


class DetectSettings(SettingsSection):
    confidence: UnitInterval = 0.4
    class_confidence: dict[str, UnitInterval] = {}
    nms_iou: Annotated[float, Field(gt=0, le=1)] = 0.5
    vote: bool = True
    max_detections: Annotated[int, Field(ge=1)] = 1000
    tile: Annotated[int, Field(ge=64)] | None = None
    band: bool = True

    def get_retained_values(self, changed: Container[str]) -> dict[str, Any]:
        """Return the values that remain after a change. A new `confidence` clears the per-class ones."""
        return self.model_dump(exclude={"class_confidence"} if "confidence" in changed else None)


def _is_none(value: Any) -> bool:
    return value is None


class NumericRange(SettingsSection):
    low: int | float
    high: int | float
    log: bool = False
    default: Annotated[int | float | None, Field(exclude_if=_is_none)] = None

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self.low >= self.high or (self.log and self.low <= 0):
            raise ValueError("low must be below high, and above 0 on a log scale")
        if self.default is not None and not self.low <= self.default <= self.high:
            raise ValueError("default must lie between low and high")
        return self


class CategoricalChoices(SettingsSection):
    choices: Annotated[tuple[Any, ...], Field(min_length=1)]
    default: Annotated[Any, Field(exclude_if=_is_none)] = None


def _get_spec_type(axis: Any) -> str:
    has_choices = isinstance(axis, CategoricalChoices) or (isinstance(axis, dict) and "choices" in axis)
    return "choices" if has_choices else "range"


ParameterSpec = Annotated[
    Annotated[NumericRange, Tag("range")] | Annotated[CategoricalChoices, Tag("choices")],
    Discriminator(_get_spec_type),
]


BackendName = Literal["auto", "onnxruntime", "openvino", "cuda", "torch"]
SearchMethod = Literal[
    "hybrid", "mwoa", "woa", "gwo", "pso", "whalefoa", "ga", "random", "tpe", "gp", "cmaes"
]


def parse_fitness(text: str) -> tuple[str, str, float]:
    """Return the metric, its class if any, and the false positives per image."""
    if parts := re.fullmatch(r"(recall):(.+)@(\d*\.?\d+)", text):
        return parts[1], parts[2], float(parts[3])
    if text in ("ap", "paper") or re.fullmatch("ap:.+", text):
        return text.partition(":")[0], text.partition(":")[2], 0
    raise ValueError("give ap, ap:CLASS, paper, or recall:CLASS@RATE with the false positives per image")


def _parse_milliseconds(value: Any) -> Any:
    return value.lower().removesuffix("ms") if isinstance(value, str) else value


class SearchSettings(SettingsSection):
    method: Annotated[SearchMethod, BeforeValidator(lambda name: str(name).lower())] = "hybrid"
    budget: Annotated[float, Field(ge=1)] | None = None
    population: Annotated[int, Field(ge=3)] = 4
    iterations: Annotated[int, Field(ge=0)] | None = None
    warmup: Annotated[int, Field(ge=0)] = 0
    shared_checkpoint: bool | None = None
    fitness: Annotated[str, AfterValidator(lambda text: parse_fitness(text) and text)] = "ap"
    max_latency: Annotated[PositiveFloat, BeforeValidator(_parse_milliseconds)] | None = None
    backend: BackendName = "auto"
    space: Annotated[dict[str, ParameterSpec], Field(min_length=1)] = {
        "train.lr": NumericRange(low=3e-4, high=1e-2, log=True),
        "train.weight_decay": NumericRange(low=2e-3, high=0.2, log=True),
        "loss.box": NumericRange(low=0.7, high=6, log=True),
    }

    @property
    def full_training_count(self) -> float | None:
        return self.budget or (None if self.iterations is None else self.population * (self.iterations + 1))


class ModelSettings(SettingsSection):
    name: str
    input_size: ImageDimension | None = None

    @property
    @abstractmethod
    def finest_stride(self) -> int: ...

    @property
    @abstractmethod
    def width_choices(self) -> tuple[str, tuple[float, ...]]:
        """Return the setting that scales the network's width, and its choices under a latency limit."""


class BackboneSettings(ModelSettings):
    backbone: str = BUNDLED_BACKBONE
    pretrained: bool = True
    frozen_stride: Literal[0, 2, 4, 8, 16] = 0
    frozen_depthwise: bool = True
    backbone_lr_factor: PositiveFloat = 0.2
    channels: Annotated[int, Field(ge=8, multiple_of=2)] = 64

    @property
    def width_choices(self) -> tuple[str, tuple[float, ...]]:
        return "model.channels", tuple(
            8 * max(1, round(factor * self.channels / 8)) for factor in WIDTH_FACTORS
        )


class KerbModelSettings(BackboneSettings):
    stride: Literal[4, 8] = 8
    heads: Annotated[int, Field(ge=1, le=3)] = 3

    @property
    def finest_stride(self) -> int:
        return self.stride


class KerbLossSettings(SettingsSection):
    box: PositiveFloat = 2.0
    positives: Annotated[int, Field(ge=1, le=25)] = 9


class YoloModelSettings(ModelSettings):
    width: Annotated[float, Field(ge=0.125, le=2)] = 0.5
    fourth_head: bool = True
    ghost_backbone: bool = True
    ghost_neck: bool = True

    @property
    def finest_stride(self) -> int:
        return 4 if self.fourth_head else 8

    @property
    def width_choices(self) -> tuple[str, tuple[float, ...]]:
        return "model.width", tuple(min(2, max(0.125, factor * self.width)) for factor in WIDTH_FACTORS)


class YoloLossSettings(SettingsSection):
    box: PositiveFloat = 0.05
    cls: PositiveFloat = 0.5
    cls_positive: PositiveFloat = 1.0
    objectness: PositiveFloat = 1.0
    objectness_positive: PositiveFloat = 1.0


class BrpnModelSettings(BackboneSettings):
    fusion: bool = True
    fused: tuple[Stride, ...] = Field((8, 16, 32), min_length=1)
    stride: Literal[8, 16] = 8
    depthwise: bool = True
    classifier: Literal["softmax", "svm", "ga-svm"] = "ga-svm"
    svm_fitness: UnitInterval = 0.995
    shortlist: Annotated[int, Field(ge=1, le=30_000)] = 800
    proposal_nms: Annotated[float, Field(gt=0, le=1)] = 0.65
    proposals: Annotated[int, Field(ge=1, le=5000)] = 150
    pools: tuple[tuple[PoolDimension, PoolDimension], ...] = Field(((7, 7), (10, 4), (4, 10)), min_length=1)
    roi_align: bool = True
    pool_channels: Annotated[int, Field(ge=1)] = 8
    joint_scores: bool = True
    hidden: Annotated[int, Field(ge=8)] = 192

    @property
    def fused_strides(self) -> tuple[int, ...]:
        return tuple(sorted(set(self.fused))) if self.fusion else (UNFUSED_STRIDE,)

    @property
    def finest_stride(self) -> int:
        return self.stride if self.fusion else UNFUSED_STRIDE


class BrpnLossSettings(SettingsSection):
    lam: NonNegativeFloat = 1.0
    theta: NonNegativeFloat = 0.5
    eta: NonNegativeFloat = 1.0
    printed_signs: bool = False
    objectness: PositiveFloat = 4.0
    box: PositiveFloat = 0.25
    cls: PositiveFloat = 2.0
    iou_scores: bool = True
    anchors: Annotated[int, Field(ge=1)] = 1024
    regions: Annotated[int, Field(ge=1, le=2000)] = 32


class Settings(SettingsSection):
    model: ModelSettings
    init: InitSettings = InitSettings()
    data: DataSettings = DataSettings()
    augment: AugmentSettings = AugmentSettings()
    train: TrainSettings = TrainSettings()
    detect: DetectSettings = DetectSettings()
    search: SearchSettings = SearchSettings()
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0


class KerbSettings(Settings):
    model: KerbModelSettings
    loss: KerbLossSettings = KerbLossSettings()


class YoloSettings(Settings):
    model: YoloModelSettings
    loss: YoloLossSettings = YoloLossSettings()


class BrpnSettings(Settings):
    model: BrpnModelSettings
    loss: BrpnLossSettings = BrpnLossSettings()
