"""A labeled image. Boxes are (x1, y1, x2, y2) in the source image's pixels."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kerbsight.structures.class_map import IGNORE_LABEL, ClassMap
from kerbsight.utils.arrays import Array

REGULAR, DIFFICULT, CROWD = 0, 1, 2


@dataclass(frozen=True, eq=False)
class Sample:
    """One labeled image. Every array has one row per object, in the label file's order."""

    path: Path
    boxes: Array
    names: Array
    truncation: Array
    occlusion: Array
    object_types: Array
    """REGULAR, DIFFICULT or CROWD."""
    areas: Array
    """The segmentation area where the labels have one, otherwise the box area."""
    sequence_id: str | None = None
    key: str | None = None
    """The image's name in the label file or, for a video frame, its file name in the video's directory."""
    has_image: bool = True
    """False if `path` is not an existing image file."""
    temporary_directory: object = None
    """A reference that keeps the temporary directory of a video's frames from being deleted."""
    labeled_names: tuple[str, ...] | None = None
    """Among several datasets, the class names that this image's dataset labels. None means every class."""

    def encode_labels(self, classes: ClassMap) -> Array:
        """Return the training labels. A difficult object or a crowd of a selected class gets IGNORE_LABEL."""
        labels = classes.encode(self.names)
        return np.where((self.object_types != REGULAR) & (labels >= 0), IGNORE_LABEL, labels)

    def find_unlabeled_classes(self, classes: ClassMap) -> tuple[int, ...]:
        """Return the labels of the classes whose objects may be in the image without a box."""
        if self.labeled_names is None:
            return ()
        labeled = set(classes.encode(self.labeled_names).tolist())
        return tuple(label for label in range(len(classes.classes)) if label not in labeled)
