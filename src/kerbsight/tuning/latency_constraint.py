"""A search under a latency limit: which widths and input sizes are fast enough on this machine."""

from kerbsight.config.loader import FlatSettings, override_settings
from kerbsight.config.schema import MIN_INPUT_SIZE, CategoricalChoices, NumericRange, Settings
from kerbsight.exporters.onnx_export import CPU, serialize_detector
from kerbsight.hpo.search_space import CategoricalDimension, SearchSpace
from kerbsight.inference.backends.pytorch import TorchBackend
from kerbsight.inference.backends.registry import create_onnx_backend
from kerbsight.inference.latency import estimate_latency
from kerbsight.inference.predictor import Predictor
from kerbsight.models.base import Detector
from kerbsight.storage.model_metadata import ModelMetadata
from kerbsight.structures.boxes import MAX_STRIDE, round_up_to_stride
from kerbsight.training.training_data import TrainingData
from kerbsight.training.weight_init import create_initialized_detector
from kerbsight.tuning.summary import TrialSummary
from kerbsight.utils.arrays import Array
from kerbsight.utils.errors import KerbsightError
from kerbsight.utils.image_io import read_image

INPUT_SIZE_SETTING = "model.input_size"
INPUT_SIZE_FACTORS = (0.375, 0.5, 0.625, 0.75, 0.875, 1, 1.25)
LATENCY_MARGIN = 1.1
"""A trained model adds NMS time, which an untrained one does not have."""


def build_architecture_specs(
    settings: Settings, metadata: ModelMetadata
) -> dict[str, NumericRange | CategoricalChoices]:
    """Return the choices of width and input size that a search under a latency limit adds."""
    max_size = max(metadata.input_size, round_up_to_stride(max(metadata.frame_size)))
    scaled_sizes = (round_up_to_stride(factor * metadata.input_size) for factor in INPUT_SIZE_FACTORS)
    sizes = {min(max_size, max(MIN_INPUT_SIZE, size)) for size in scaled_sizes}
    width_setting, widths = settings.model.width_choices
    return {
        width_setting: CategoricalChoices(choices=widths),
        INPUT_SIZE_SETTING: CategoricalChoices(choices=tuple(sorted(sizes))),
    }


class LatencyTable:
    def __init__(self, settings: Settings, rows: list[list[float]]) -> None:
        """Each row is a width, an input size and their latency in milliseconds."""
        self.rows = rows
        self._width_setting, max_latency = settings.model.width_choices[0], settings.search.max_latency or 0
        self._latencies = {(width, size): LATENCY_MARGIN * latency for width, size, latency in rows}
        self._feasible = [key for key, latency in self._latencies.items() if latency <= max_latency]
        if not self._feasible:
            raise KerbsightError(
                f"no {settings.model.name} meets `max_latency` {max_latency:g}ms here: "
                f"the fastest takes {min(self._latencies.values()):.1f} ms"
            )

    def project_to_feasible(self, values: FlatSettings) -> FlatSettings:
        """Return `values` with the nearest width and input size that meet the limit."""
        width, size = values[self._width_setting], values[INPUT_SIZE_SETTING]
        nearest = min(self._feasible, key=lambda key: abs(1 - key[0] / width) + abs(1 - key[1] / size))
        return values | dict(zip((self._width_setting, INPUT_SIZE_SETTING), nearest, strict=True))

    def compute_pareto_front(self, trials: list[TrialSummary]) -> list[TrialSummary]:
        """Return the trials that outscore every faster one, fastest first, with their `milliseconds`."""

        def get_latency(trial: TrialSummary) -> float:
            return self._latencies[
                trial["settings"][self._width_setting], trial["settings"][INPUT_SIZE_SETTING]
            ]

        front: list[TrialSummary] = []
        for trial in sorted(trials, key=lambda trial: (get_latency(trial), -(trial["score"] or 0))):
            if trial["score"] is not None and (not front or trial["score"] > (front[-1]["score"] or 0)):
                front.append({**trial, "milliseconds": get_latency(trial)})
        return front


def create_deployment_predictor(
    detector: Detector, metadata: ModelMetadata, threads: int, backend: str
) -> Predictor:
    """Return a predictor for `detector` in `backend`. Only "cuda" uses a GPU."""
    if backend == "torch":
        return Predictor(TorchBackend(detector, CPU), metadata)
    model = serialize_detector(detector, metadata)
    return Predictor(create_onnx_backend(model, backend, "auto", threads), metadata)


def measure_latency_table(data: TrainingData, settings: Settings, space: SearchSpace) -> LatencyTable:
    """Time each width at increasing input sizes, up to the first that exceeds the limit."""
    width_setting = settings.model.width_choices[0]
    widths, sizes = space.dimensions[width_setting], space.dimensions[INPUT_SIZE_SETTING]
    if not isinstance(widths, CategoricalDimension) or not isinstance(sizes, CategoricalDimension):
        raise KerbsightError(f"with `max_latency`, search.space must give {width_setting} as choices")
    rows, images = [], list(data.images.values())
    pixels = read_image(images[0].path)
    for width in widths.choices:
        variant = override_settings(settings, {width_setting: width})
        detector = create_initialized_detector(variant, data.metadata.classes, images)
        metadata = data.with_model_settings(variant).metadata
        predictor = create_deployment_predictor(detector, metadata, data.threads, settings.search.backend)
        for size in sorted(sizes.choices):
            latency = _measure_latency_ms(predictor, size, pixels)
            rows.append([width, size, latency])
            if latency > (settings.search.max_latency or 0):
                break
    return LatencyTable(settings, rows)


def find_max_input_size(max_latency: float, predictor: Predictor, image: Array) -> int:
    """Return the predictor's input size, or the largest smaller one that meets `max_latency` (in ms)."""
    for size in range(predictor.metadata.input_size, MAX_STRIDE, -MAX_STRIDE):
        if min(_measure_latency_ms(predictor, size, image) for _ in range(3)) <= max_latency:
            break
    return size


def _measure_latency_ms(predictor: Predictor, input_size: int, image: Array) -> float:
    resized = Predictor(predictor.backend, predictor.metadata.model_copy(update={"input_size": input_size}))
    return estimate_latency(resized, image)["milliseconds"]["p50"]
