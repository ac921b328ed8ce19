"""The registry of detector classes, keyed by settings class."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from kerbsight.config.schema import BrpnSettings, KerbSettings, Settings, YoloSettings
from kerbsight.models.base import Detector
from kerbsight.models.brpn.network import Brpn
from kerbsight.models.gyolo.network import GYolo
from kerbsight.models.kerb.network import Kerb

StateDict = Mapping[str, Tensor]
DETECTOR_REGISTRY: dict[type[Settings], Callable[[Any, int], Detector]] = {
    KerbSettings: Kerb,
    YoloSettings: GYolo,
    BrpnSettings: Brpn,
}
TRAINING_STATE_PREFIX = "training/"
"""A checkpoint is a model file with more tensors under this prefix."""


def build_detector(settings: Settings, class_count: int, weights: StateDict | None = None) -> Detector:
    """Return the detector that `settings` describes, with `weights` or else randomly initialized."""
    # An initialization that `weights` overwrites must not advance the caller's random state.
    with torch.random.fork_rng(devices=[], enabled=weights is not None):
        detector = DETECTOR_REGISTRY[type(settings)](settings, class_count)
    if weights is not None:
        detector.load_state_dict(
            {name: value for name, value in weights.items() if TRAINING_STATE_PREFIX not in name}
        )
    return detector
