"""Matching the class names of two label sets by meaning."""

import re
from collections.abc import Iterable, Mapping, Sequence

from kerbsight.structures.class_map import ClassMap
from kerbsight.utils.errors import create_unknown_name_error

SYNONYMS = (
    ("person", "pedestrian", "people", "human", "ped", "walker"),
    ("car", "automobile", "auto", "passengercar"),
    ("cyclist", "rider", "bicyclist", "biker"),
    ("bicycle", "bike"),
    ("motorbike", "motorcycle", "motor", "moto", "moped"),
    ("truck", "lorry"),
    ("bus", "buses", "coach"),
    ("aeroplane", "airplane", "plane", "aircraft"),
    ("boat", "ship"),
    ("sofa", "couch"),
    ("diningtable", "table"),
    ("tvmonitor", "tv", "monitor"),
)
NEAREST_CLASSES = {
    **dict.fromkeys(("van", "minivan", "suv", "sedan", "taxi", "vehicle", "othervehicle"), "car"),
    **dict.fromkeys(("personsitting", "otherperson", "worker", "child", "adult"), "person"),
    **dict.fromkeys(("pickup", "trailer"), "truck"),
    "motorcyclist": "cyclist",
    "tram": "train",
}
"""Used only where the source has neither the name itself nor a synonym."""
_CANONICAL_NAMES = {name: group[0] for group in SYNONYMS for name in group}


def match_classes(targets: Iterable[str], sources: Sequence[str]) -> dict[str, str]:
    """Return the source class of each target class that has one, closest matches first."""
    matches = [
        (distance, target, source)
        for target in targets
        for source in sources
        if (distance := _compute_distance(target, source)) is not None
    ]
    closest: dict[str, str] = {}
    for _, target, source in sorted(matches, key=lambda match: match[0]):
        closest.setdefault(target, source)
    return closest


def match_outputs(
    classes: Sequence[str], parent_classes: Sequence[str], overrides: Mapping[str, str | None]
) -> dict[str, str]:
    """Return the parent's class for each of `classes` that has one. `overrides` is `init.classes`."""

    def find_class(name: str, known_classes: Sequence[str]) -> str:
        (label,) = ClassMap(tuple(known_classes)).encode([name])
        if label < 0:
            raise create_unknown_name_error("class in init.classes", name, known_classes)
        return known_classes[label]

    sources = match_classes(classes, parent_classes) | {
        find_class(name, classes): source and find_class(source, parent_classes)
        for name, source in overrides.items()
    }
    return {name: source for name in classes if (source := sources.get(name))}


def rename_classes(sources: Sequence[str], targets: Iterable[str]) -> tuple[str, ...]:
    """Return `sources`, each replaced by its closest target class if it has one."""
    new_names = {source: target for target, source in reversed(match_classes(targets, sources).items())}
    return tuple(new_names.get(source, source) for source in sources)


def _compute_distance(target: str, source: str) -> int | None:
    """Return 0 for equal names, 1 for case variants, 2 for synonyms, 3 for NEAREST_CLASSES, else None."""
    if target.casefold() == source.casefold():
        return 0 if target == source else 1
    target, source = _canonicalize_name(target), _canonicalize_name(source)
    if target == source:
        return 2
    return 3 if NEAREST_CLASSES.get(target) == source else None


def _canonicalize_name(name: str) -> str:
    compact = re.sub(r"[\s_-]", "", name.casefold())
    for form in (compact, compact.removesuffix("s")):
        if form in _CANONICAL_NAMES or form in NEAREST_CLASSES:
            return _CANONICAL_NAMES.get(form, form)
    return compact
