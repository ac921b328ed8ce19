"""The derived labels of models/pretraining_data.py."""

import runpy
from pathlib import Path

import numpy as np
import pytest

from kerbsight.data.formats.records import BoxAnnotation
from kerbsight.structures.sample import DIFFICULT, REGULAR

SCRIPT = runpy.run_path(Path(__file__).parent.parent / "models/pretraining_data.py")
BICYCLE = BoxAnnotation("bicycle", [100, 100, 200, 200])


def test_a_person_astride_a_bicycle_becomes_a_cyclist():
    annotations = SCRIPT["derive_cyclists"]([BoxAnnotation("person", [130, 20, 180, 180]), BICYCLE])
    assert annotations == [BoxAnnotation("cyclist", [100, 20, 200, 200]), BICYCLE]


@pytest.mark.parametrize("box", [[180, 20, 230, 195], [130, 20, 170, 110], [110, 0, 190, 300]])
def test_a_person_beside_behind_or_in_front_of_a_bicycle_stays_a_person(box):
    annotations = [BoxAnnotation("person", box), BICYCLE]
    assert SCRIPT["derive_cyclists"](annotations) == annotations


def test_trucks_are_added_only_where_no_vehicle_is_labeled():
    boxes = np.array([[0, 0, 52, 50], [100, 0, 150, 50], [101, 0, 150, 50], [200, 0, 250, 50]])
    annotations = SCRIPT["add_trucks"](
        [BoxAnnotation("car", [0, 0, 50, 50])], boxes, np.array([0.99, 0.95, 0.9, 0.6])
    )
    assert annotations[1:] == [
        BoxAnnotation("truck", [100, 0, 150, 50], object_type=REGULAR),
        BoxAnnotation("truck", [200, 0, 250, 50], object_type=DIFFICULT),
    ]
