"""The position updates common to the whale and wolf optimizers. Equation numbers are WOG-YOLO's."""

import numpy as np

from kerbsight.utils.arrays import Array


def encircle(guide: Array, position: Array, a: Array, c: Array | float) -> Array:
    """Return the position after encircling `guide` with coefficients A and C (eqs. 2 and 7)."""
    return guide - a * np.abs(c * guide - position)


def spiral(guide: Array, position: Array, turn: Array) -> Array:
    """Return the position on a logarithmic spiral around `guide` (eq. 1, case 3: b = 1, l = `turn`)."""
    return guide + np.abs(guide - position) * (np.exp(turn) * np.cos(2 * np.pi * turn))
