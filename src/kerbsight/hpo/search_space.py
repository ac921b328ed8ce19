"""Conversions between settings and points in [0, 1]^d, or in [-1, 1]^d with the defaults at the origin."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kerbsight.config.loader import FlatSettings, parse_parameter_spec
from kerbsight.config.schema import CategoricalChoices, NumericRange
from kerbsight.swarm.unit_interval import UnitIntervalMapping
from kerbsight.utils.arrays import Array
from kerbsight.utils.errors import KerbsightError


class NumericDimension:
    def __init__(self, spec: NumericRange) -> None:
        self.low, self.high, self.log = spec.low, spec.high, spec.log
        self.is_integer = isinstance(self.low, int) and isinstance(self.high, int)
        self._mapping = UnitIntervalMapping(self.low, self.high, int(self.is_integer), self.log)
        midpoint = self.decode(np.array([0.5]))[0]
        self.default = midpoint if spec.default is None else self._cast_value(spec.default)

    def decode(self, coordinates: Array) -> list[Any]:
        return [self._cast_value(number) for number in self._denormalize(coordinates).tolist()]

    def encode(self, values: Any) -> Array:
        return self._mapping.encode(values)

    def compute_features(self, coordinates: Array) -> Array:
        return self.encode(self._denormalize(coordinates))[:, None]

    def decode_centered(self, x: float) -> Any:
        default = self.default
        # If the default is on one bound, both halves of the axis lead to the other bound.
        end = self.high if default == self.low or (x > 0 and default != self.high) else self.low
        value = default * (end / default) ** abs(x) if self.log else default + (end - default) * abs(x)
        return self._cast_value(np.clip(value, self.low, self.high))

    def _denormalize(self, coordinates: Array) -> Array:
        numbers = self._mapping.decode(coordinates)
        return numbers.round() if self.is_integer else numbers

    def _cast_value(self, number: float) -> float:
        return round(number) if self.is_integer else float(number)


class CategoricalDimension:
    def __init__(self, spec: CategoricalChoices) -> None:
        self.default = spec.choices[0] if spec.default is None else spec.default
        choices = [self.default, *spec.choices]
        self.choices = [choice for index, choice in enumerate(choices) if choice not in choices[:index]]
        self._is_ordinal = all(isinstance(choice, int | float) for choice in self.choices)
        self._ordered_choices = sorted(self.choices) if self._is_ordinal else self.choices

    def decode(self, coordinates: Array) -> list[Any]:
        return [self._ordered_choices[index] for index in self._compute_indices(coordinates)]

    def encode(self, values: Any) -> Array:
        indices = np.array([self._ordered_choices.index(value) for value in values])
        return (indices + 0.5) / len(self._ordered_choices)

    def compute_features(self, coordinates: Array) -> Array:
        indices, count = self._compute_indices(coordinates), len(self._ordered_choices)
        return indices[:, None] / count if self._is_ordinal else np.eye(count)[indices] / 2

    def decode_centered(self, x: float) -> Any:
        # The choices occupy equal intervals of a periodic axis, with the default at the origin.
        return self.choices[round(x * len(self.choices) / 2) % len(self.choices)]

    def _compute_indices(self, coordinates: Array) -> Array:
        return (coordinates * len(self._ordered_choices)).astype(int).clip(max=len(self._ordered_choices) - 1)


class SearchSpace:
    def __init__(self, raw_specs: Mapping[str, Any]) -> None:
        specs = {name: parse_parameter_spec(name, spec) for name, spec in raw_specs.items()}
        if not specs:
            raise KerbsightError("`space` must contain at least one setting, got no settings")
        self.dimensions: dict[str, NumericDimension | CategoricalDimension] = {
            name: NumericDimension(spec) if isinstance(spec, NumericRange) else CategoricalDimension(spec)
            for name, spec in specs.items()
        }
        self.defaults: FlatSettings = {name: dimension.default for name, dimension in self.dimensions.items()}

    def decode(self, point: Array) -> FlatSettings:
        """Return the settings at `point` in [0, 1]^d."""
        pairs = zip(self.dimensions.items(), point[:, None], strict=True)
        return {name: dimension.decode(x)[0] for (name, dimension), x in pairs}

    def encode(self, settings: list[FlatSettings]) -> Array:
        """Return the points of `settings` in [0, 1]^d, with shape (len(settings), d)."""
        return np.column_stack(
            [dimension.encode([row[name] for row in settings]) for name, dimension in self.dimensions.items()]
        )

    def compute_features(self, points: Array) -> Array:
        """Return the surrogate's inputs: integers are rounded, and unordered choices are one-hot encoded."""
        pairs = zip(self.dimensions.values(), points.T, strict=True)
        return np.hstack([dimension.compute_features(x) for dimension, x in pairs])

    def decode_centered(self, position: Array) -> FlatSettings:
        """Return the settings at `position` in [-1, 1]^d. The defaults are at 0, where MWOA drifts."""
        pairs = zip(self.dimensions.items(), position.tolist(), strict=True)
        return {name: dimension.decode_centered(x) for (name, dimension), x in pairs}
