import pytest

from kerbsight.data.class_matching import match_classes, rename_classes

SOURCES = ("bicycle", "bus", "car", "motorbike", "person", "cyclist", "truck")


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("Pedestrian", "person"),
        ("Person_sitting", "person"),
        ("Van", "car"),
        ("CARS", "car"),
        ("rider", "cyclist"),
        ("motor-cycle", "motorbike"),
        ("Bus", "bus"),
        ("traffic cone", None),
        ("bus stop", None),
    ],
)
def test_a_class_matches_by_meaning(target, expected):
    assert match_classes([target], SOURCES).get(target) == expected


def test_an_equal_name_precedes_a_synonym():
    matches = match_classes(["rider", "van"], ["cyclist", "Rider", "car", "Van"])
    assert matches == {"rider": "Rider", "van": "Van"}


def test_a_source_is_renamed_to_its_closest_target():
    renamed = rename_classes(["car", "person", "dog"], ["Van", "Car", "Pedestrian"])
    assert renamed == ("Car", "Pedestrian", "dog")
