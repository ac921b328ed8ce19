"""Migrations from the stored formats of earlier releases to the current ones."""

import re
from typing import Any

FORMAT_1_KERB_MODEL = "kerb-n"
"""The only kerb model in format 1."""
DEFAULTS_BEFORE_FORMAT_2 = {
    "detect.vote": False,
    "train.mixed_on_cpu": False,
    "augment.gamma": 0.0,
    "augment.zoom_out": 0.0,
    "augment.false_alarms": 0.0,
}
KERB_DEFAULTS_BEFORE_FORMAT_2 = {"model.heads": 1, "model.frozen_depthwise": False}
"""The settings that format 2 added, with the values that reproduce format 1's behavior."""


DEFAULTS_BEFORE_RUN_FORMAT_4 = {"augment.mosaic": 0.0, "augment.aspect": 0.0, "train.fit_thresholds": False}
"""Such a run did not record `init.weights`, which stays None."""
EXACT_FINGERPRINT_FORMAT = 4
"""Earlier runs fingerprinted labels as their readers returned them, such as VOC's 1-based boxes."""


def migrate_settings(settings: dict[str, Any], format: int) -> dict[str, Any]:
    """Return the flat `settings` of a run in `format`, with the settings that later formats added."""
    if format < 2:
        kerb_defaults = KERB_DEFAULTS_BEFORE_FORMAT_2 if settings["model.name"] == FORMAT_1_KERB_MODEL else {}
        settings = DEFAULTS_BEFORE_FORMAT_2 | kerb_defaults | settings
    return DEFAULTS_BEFORE_RUN_FORMAT_4 | settings if format < 4 else settings


def migrate_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    """Add the settings that later formats added to `metadata`, in place, and return it."""
    for path, value in migrate_settings(
        {"model.name": metadata["model"]["name"]}, metadata["format"]
    ).items():
        section, _, name = path.partition(".")
        if section in metadata:
            metadata[section].setdefault(name, value)
    return metadata


def migrate_weight_name(name: str, format: int) -> str:
    """Return the current state dict key. In format 1, a kerb model had one `tower` and one `head`."""
    return re.sub(r"^(training/live/)?(tower|head)\.", r"\1\2s.0.", name) if format < 2 else name


def migrate_trial(
    attributes: dict[str, Any], number: int, score: float | None, format: int
) -> dict[str, Any]:
    """Return a trial's current attributes. In a study created in `format` 1, each trial was one job."""
    return {"results": [[number, attributes["steps"], score]]} | attributes if format < 2 else attributes


def migrate_budget(study: dict[str, Any], first_trial: dict[str, Any]) -> dict[str, Any]:
    """Return the budget fields of a format 1 study, from its attributes and those of its first trial."""
    shared = study["start"] == "shared"
    return {"shared": shared, "shortened": shared, "steps": first_trial["steps"]}
