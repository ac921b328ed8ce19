"""The mapping from class names to integer labels."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from kerbsight.utils.arrays import Array

IGNORE_LABEL = -1
"""The label of a region that counts neither as an object nor as background."""
BACKGROUND_LABEL = -2
"""The label of an object whose class is not selected."""
CLASS_MASK_STRIDE = 8
"""The cell size, in input pixels, of the masks that say where in a batch a class is labeled."""


def find_case_variants(names: Iterable[str]) -> set[str]:
    """Return the names that differ from another one only in letter case, such as `P` and `p`."""
    distinct = set(names)
    spelling_counts = Counter(name.casefold() for name in distinct)
    return {name for name in distinct if spelling_counts[name.casefold()] > 1}


def create_name_key(names: Iterable[str]) -> Callable[[str], str]:
    """Return a comparison key for class names: case-insensitive, except for the case variants in `names`."""
    case_variants = find_case_variants(names)
    return lambda name: name if name in case_variants else name.casefold()


@dataclass(frozen=True)
class ClassMap:
    """The class names that are trained on, merged into another class, or ignored.

    An exact match takes precedence over a case-insensitive one. A name merged into "" is background.
    """

    classes: tuple[str, ...]
    merge: Mapping[str, str] = field(default_factory=dict)
    ignore: tuple[str, ...] = ()

    def encode(self, names: Array | list[str] | tuple[str, ...]) -> Array:
        """Return each name's index in `classes`, or IGNORE_LABEL, or BACKGROUND_LABEL."""
        exact, folded = self._labels
        labels = [
            exact[name] if name in exact else folded.get(name.casefold(), BACKGROUND_LABEL) for name in names
        ]
        return np.array(labels, dtype=np.int64)

    @cached_property
    def _labels(self) -> tuple[dict[str, int], dict[str, int]]:
        """Labels by exact name and by case-folded name."""
        exact = {name: index for index, name in enumerate(self.classes)}
        folded = {name.casefold(): IGNORE_LABEL for name in self.ignore}
        folded |= {name.casefold(): label for name, label in exact.items()}
        merged = {
            old: exact.get(new, folded.get(new.casefold(), BACKGROUND_LABEL))
            for old, new in self.merge.items()
        }
        return exact | merged, folded | {name.casefold(): label for name, label in merged.items()}
