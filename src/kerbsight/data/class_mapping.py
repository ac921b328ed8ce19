"""Selecting, merging and ignoring classes, from settings or from the `classes` option."""

from collections.abc import Iterable, Sequence
from typing import Any

from kerbsight.config.schema import DataSettings
from kerbsight.structures import kitti_classes
from kerbsight.structures.class_map import ClassMap, create_name_key, find_case_variants
from kerbsight.utils.errors import KerbsightError, create_unknown_name_error

ClassOption = str | Sequence[str] | None


def remap_classes(base: ClassMap, settings: DataSettings) -> ClassMap:
    """Return `base` with `data.classes`, `data.merge` and `data.ignore` applied."""
    classes, name_key = settings.classes, create_name_key(base.classes)
    if classes is None:
        respelled = {
            name_key(new): new for old, new in settings.merge.items() if name_key(old) == name_key(new)
        }
        excluded = {name_key(name) for name in (*settings.merge, *settings.ignore, kitti_classes.DONT_CARE)}
        spellings: dict[str, str] = {}
        for name in (*base.classes, *settings.merge.values()):
            spellings.setdefault(name_key(name), respelled.get(name_key(name), name))
        classes = tuple(name for k, name in spellings.items() if k not in excluded or k in respelled)
    if not classes:
        raise KerbsightError("the labels contain no objects to learn")
    if len(set(map(name_key, classes))) < len(classes):
        raise KerbsightError(f"setting data.classes names a class twice: {', '.join(classes)}")
    neighbor_classes = kitti_classes.get_neighbor_classes(classes)
    ignore = dict.fromkeys([*base.ignore, *settings.ignore, *neighbor_classes, kitti_classes.DONT_CARE])
    # Without an exact entry, a deselected `p` would match the selected `P` case-insensitively.
    case_variants = find_case_variants(base.classes)
    deselected = {
        name: kitti_classes.DONT_CARE if name in ignore else ""
        for name in base.classes
        if name not in classes and name in case_variants
    }
    return ClassMap(classes, {**deselected, **base.merge, **settings.merge}, tuple(ignore))


def parse_class_option(option: ClassOption, known_names: Iterable[str] | None = None) -> dict[str, Any]:
    """Return the `data` settings for an option such as `Car,Van=Car,Tram=ignore`.

    If `known_names` is not None, each name must be among them or be the target of a merge.
    """
    selected, merge, ignore = [], {}, []
    for item in option.split(",") if isinstance(option, str) else option or []:
        name, separator, target = map(str.strip, item.partition("="))
        if not name or (separator and not target):
            raise KerbsightError(f"`classes`: '{item}' is not NAME, NAME=OTHER or NAME=ignore")
        if target.lower() == "ignore":
            ignore.append(name)
        elif target and target != name:
            merge[name] = target
        else:
            selected.append(target or name)
    if known_names is not None:
        known_names = list(known_names)
        for name in (*merge, *ignore, *(name for name in selected if name not in merge.values())):
            if name.casefold() not in map(str.casefold, known_names):
                raise create_unknown_name_error("class", name, known_names)
    name_key = create_name_key(selected)
    classes = {name_key(name): name for name in (*selected, *merge.values())}
    overrides = {"classes": list(classes.values()) if selected else None, "merge": merge, "ignore": ignore}
    return {name: value for name, value in overrides.items() if value}
