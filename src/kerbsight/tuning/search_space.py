"""A detector's search space: `search.space`, validated against its settings."""

from typing import Any

from kerbsight.config.loader import flatten_settings, override_settings
from kerbsight.config.schema import CategoricalChoices, NumericRange, Settings
from kerbsight.hpo.search_space import SearchSpace
from kerbsight.storage.model_metadata import ModelMetadata
from kerbsight.tuning.latency_constraint import build_architecture_specs
from kerbsight.utils.errors import KerbsightError, create_unknown_name_error

SEARCHABLE_PREFIXES = ("train.", "augment.", "loss.", "model.")
FIXED_SETTINGS = ("train.time", "train.epochs", "model.name", "model.backbone", "model.pretrained")


def build_search_space(settings: Settings, metadata: ModelMetadata) -> SearchSpace:
    """Return the search space. Trial 0 uses `settings`, so each dimension is extended to include them."""
    settings = override_settings(settings, {"model.input_size": metadata.input_size})
    specs = build_architecture_specs(settings, metadata) if settings.search.max_latency else {}
    specs |= settings.search.space
    return SearchSpace({path: _validate_parameter_spec(settings, path, spec) for path, spec in specs.items()})


def get_max_input_size(space: SearchSpace, metadata: ModelMetadata) -> int:
    """Return the largest input size that a trial can use."""
    return max([metadata.input_size, *getattr(space.dimensions.get("model.input_size"), "choices", ())])


def _validate_parameter_spec(
    settings: Settings, path: str, spec: NumericRange | CategoricalChoices
) -> dict[str, Any]:
    flat_settings = flatten_settings(settings)
    if path not in flat_settings:
        raise create_unknown_name_error(f"{settings.model.name} setting in search.space", path, flat_settings)
    if (
        not path.startswith(SEARCHABLE_PREFIXES)
        or path in FIXED_SETTINGS
        or not isinstance(flat_settings[path], int | float | str)
    ):
        raise KerbsightError(f"search.space: {path} is not a searchable setting")
    raw_values = spec.choices if isinstance(spec, CategoricalChoices) else (spec.low, spec.high)
    raw_default = flat_settings[path] if spec.default is None else spec.default
    default, *values = (
        flatten_settings(override_settings(settings, {path: value}))[path]
        for value in (raw_default, *raw_values)
    )
    if isinstance(spec, CategoricalChoices):
        return {"choices": values, "default": default}
    if isinstance(default, bool) or (path.startswith("model.") and isinstance(default, int)):
        raise KerbsightError(f"search.space: {path} takes only discrete values; list them as choices")
    if spec.log and default == 0:
        raise KerbsightError(
            f"search.space: {path} is 0, but a log scale requires values > 0; set log: false"
        )
    return {"low": min(default, *values), "high": max(default, *values), "log": spec.log, "default": default}
