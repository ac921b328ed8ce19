"""The mapping between a parameter's range and the unit interval."""

import numpy as np
from numpy.typing import ArrayLike

from kerbsight.utils.arrays import Array


class UnitIntervalMapping:
    def __init__(self, low: float, high: float, step: float, log: bool) -> None:
        """`step` is 0 for a continuous parameter."""
        self.low, self.high, self.step, self.log = low, high, step, log
        # Padding by half a step makes the first and last values as probable as the others.
        bounds = np.array([low - step / 2, high + step / 2])
        self._start, self._end = np.log(bounds) if log else bounds

    def encode(self, values: ArrayLike) -> Array:
        """Return the coordinates of `values`, which are in [0, 1] for values within the range."""
        numbers = np.log(np.asarray(values)) if self.log else np.asarray(values)
        return (numbers - self._start) / (self._end - self._start)

    def decode(self, coordinates: ArrayLike) -> Array:
        """Return the numbers in [`low`, `high`] at `coordinates`. The caller rounds them to `step`."""
        coordinates = np.asarray(coordinates)
        numbers = self._start + coordinates * (self._end - self._start)
        numbers = (np.exp(numbers) if self.log else numbers).clip(self.low, self.high)
        # exp(log(x)) would turn a bound of 0.2 into 0.19999999999999998.
        return np.select([coordinates <= 0, coordinates >= 1], [self.low, self.high], numbers)
