"""WOG-YOLO's six test functions (eqs. 15-20). Each takes points along its last axis."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kerbsight.utils.arrays import Array


def ackley(x: Array) -> Array:
    d = x.shape[-1]
    return d - d * np.exp(-0.2 * np.sqrt((x * x).mean(-1))) + np.e - np.exp(np.cos(2 * np.pi * x).mean(-1))


def griewank(x: Array) -> Array:
    return (x * x).sum(-1) / 4000 - np.cos(x / np.sqrt(_make_indices(x))).prod(-1) + 1


def zakharov(x: Array) -> Array:
    weighted_sum = (0.5 * _make_indices(x) * x).sum(-1)
    return (x * x).sum(-1) + weighted_sum**2 + weighted_sum**4


def different_powers(x: Array) -> Array:
    return (np.abs(x) ** (_make_indices(x) + 2)).sum(-1)


def styblinski_tang(x: Array) -> Array:
    return (x * (x * (x * x - 16) + 5)).sum(-1) / 2


def shubert(x: Array) -> Array:
    j = np.arange(1, 7)
    return (j * np.cos((j + 1) * x[..., None] + j)).sum(-1).prod(-1)


class Problem(NamedTuple):
    function: Callable[[Array], Array]
    low: float
    high: float


# The paper gives no domains, so these are the customary ones.
PROBLEMS = {
    "F1 Ackley": Problem(ackley, -32.768, 32.768),
    "F2 Griewank": Problem(griewank, -600, 600),
    "F3 Zakharov": Problem(zakharov, -5, 10),
    "F4 Different powers": Problem(different_powers, -1, 1),
    "F5 Styblinski-Tang": Problem(styblinski_tang, -5, 5),
    "F6 Shubert": Problem(shubert, -10, 10),
}


def _make_indices(x: Array) -> Array:
    return np.arange(1, x.shape[-1] + 1)
