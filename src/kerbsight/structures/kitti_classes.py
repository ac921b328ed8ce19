"""KITTI's class names and IoU thresholds, used by both the reader and the metrics."""

from collections.abc import Iterable

from kerbsight.structures.class_map import ClassMap

CLASSES = ("Car", "Pedestrian", "Cyclist")
DONT_CARE = "DontCare"
NEIGHBOR_CLASSES = {"Car": "Van", "Pedestrian": "Person_sitting"}
"""A detection that matches an object of the neighbor class is neither a true nor a false positive."""
ALL_CLASSES = (*CLASSES, *NEIGHBOR_CLASSES.values(), "Truck", "Tram", "Misc", DONT_CARE)

WOG_YOLO_CLASS_MAP = ClassMap(
    CLASSES, {"Van": "Car", "Truck": "Car"}, ("Tram", "Misc", "Person_sitting", DONT_CARE)
)
"""WOG-YOLO's mapping of KITTI's labels."""


def get_iou_threshold(class_name: str) -> float:
    return 0.7 if class_name.casefold() == "car" else 0.5


def get_neighbor_classes(classes: Iterable[str]) -> tuple[str, ...]:
    selected = {name.casefold() for name in classes}
    return tuple(neighbor for name, neighbor in NEIGHBOR_CLASSES.items() if name.casefold() in selected)
