"""A timm model as a feature extractor, and the base class of the detectors that use one."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, Self

# Threads that first import torchvision through different submodules, as timm does, can deadlock.
import torchvision  # noqa: F401

# isort: split
import timm
import torch
from torch import Tensor, nn

from kerbsight.config.schema import BackboneSettings
from kerbsight.models.backbones.channel_pruning import (
    PRUNED_BACKBONES,
    PRUNED_OUTPUT_CHANNELS,
    SOURCE_BACKBONE,
    prune_backbone,
)
from kerbsight.models.backbones.download import download_weights
from kerbsight.models.base import Detector, convert_to_nchw
from kerbsight.utils.errors import KerbsightError


class Backbone(nn.Module):
    """Input normalization and a timm network. `channels` has the channel count at each of `strides`."""

    mean: Tensor
    scale: Tensor

    def __init__(self, settings: BackboneSettings, strides: Sequence[int]) -> None:
        super().__init__()
        self._hidden_widths = PRUNED_BACKBONES.get(settings.backbone)
        self._name = SOURCE_BACKBONE if self._hidden_widths else settings.backbone
        if not timm.is_model(self._name) or ":" in self._name:
            raise KerbsightError(f"setting model.backbone: timm has no model '{self._name}'")
        self.network = self._create_network()
        levels = self.network.feature_info
        if not set(strides) <= set(levels.reduction()):
            raise KerbsightError(
                f"setting model.backbone: '{self._name}' has no feature maps at strides {list(strides)}"
            )
        self._levels = [levels.reduction().index(stride) for stride in strides]
        channels = levels.channels()
        if self._hidden_widths:
            prune_backbone(self.network, self._hidden_widths)
            channels[-1] = PRUNED_OUTPUT_CHANNELS
        self.channels: list[int] = [channels[level] for level in self._levels]

        pretrained_config = self.network.pretrained_cfg
        self.register_buffer("mean", 255 * torch.tensor(pretrained_config["mean"]).view(1, 3, 1, 1))
        self.register_buffer("scale", 1 / (255 * torch.tensor(pretrained_config["std"]).view(1, 3, 1, 1)))

        frozen_stages = [
            level["module"] for level in levels.get_dicts() if level["reduction"] <= settings.frozen_stride
        ]
        self._frozen = (
            self._list_modules_through(frozen_stages[-1]) if frozen_stages and settings.pretrained else []
        )
        if strides[-1] < levels.reduction()[-1]:
            used_modules = self._list_modules_through(levels.get_dicts()[self._levels[-1]]["module"])
            self._frozen += [
                m for m in self.network.modules() if list(m.parameters(False)) and m not in used_modules
            ]
        for module in self._frozen:
            module.requires_grad_(False)
        if settings.frozen_depthwise and settings.pretrained:
            # Their gradients are the slowest part of a step on a CPU, and they have few weights.
            for layer in self.network.modules():
                if isinstance(layer, nn.Conv2d) and layer.groups == layer.in_channels:
                    layer.requires_grad_(False)

    def load_pretrained(self, get_images: Callable[[], Tensor]) -> None:
        repository = self.network.pretrained_cfg.get("hf_hub_id")
        if not repository:
            raise KerbsightError(
                f"backbone '{self._name}' has no pretrained weights; add `settings` model.pretrained=false"
            )
        weights_path = download_weights(repository)
        # timm warns that the classifier's weights are unused, which is intended.
        timm_logger = logging.getLogger("timm")
        previous_level = timm_logger.level
        timm_logger.setLevel(logging.ERROR)
        try:
            pretrained_network = self._create_network(
                pretrained=True, pretrained_cfg_overlay={"file": weights_path}
            )
        finally:
            timm_logger.setLevel(previous_level)
        if self._hidden_widths:
            prune_backbone(pretrained_network, self._hidden_widths, self._normalize_images(get_images()))
        self.network.load_state_dict(pretrained_network.state_dict())

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return one NCHW feature map per stride."""
        feature_maps = self.network(self._normalize_images(images))
        return [feature_maps[level] for level in self._levels]

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self._frozen:
            module.eval()
        return self

    def _normalize_images(self, images: Tensor) -> Tensor:
        return (convert_to_nchw(images).flip(1) - self.mean) * self.scale

    def _create_network(self, **options: Any) -> Any:
        try:
            return timm.create_model(self._name, features_only=True, **options)
        except RuntimeError as error:
            raise KerbsightError(f"setting model.backbone: {error}") from error

    def _list_modules_through(self, last_name: str) -> list[nn.Module]:
        """Return the modules that have parameters, up to and including the module named `last_name`."""
        # Some of timm's wrappers flatten `blocks.0` to `blocks_0`.
        prefix = last_name.replace(".", "_") + "_"
        layers = [
            (name, module) for name, module in self.network.named_modules() if list(module.parameters(False))
        ]
        names = [name.replace(".", "_") + "_" for name, _ in self.network.named_modules()]
        end = max(index for index, name in enumerate(names) if name.startswith(prefix))
        return [module for name, module in layers if name.replace(".", "_") + "_" in names[: end + 1]]


def describe_backbone_license(backbone: str) -> str:
    """Return a line that names the backbone and the license of its pretrained weights."""
    name = SOURCE_BACKBONE if backbone in PRUNED_BACKBONES else backbone
    config = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
    return f"Backbone {name}: {(config and config.license) or 'no license stated'}"


class BackboneDetector(Detector):
    """A detector on a timm backbone, which has a separate learning rate factor if it is pretrained."""

    def __init__(self, settings: BackboneSettings, strides: Sequence[int]) -> None:
        super().__init__()
        self.backbone = Backbone(settings, strides)
        self._pretrained, self._lr_factor = settings.pretrained, settings.backbone_lr_factor

    def load_pretrained(self, get_images: Callable[[], Tensor]) -> None:
        if self._pretrained:
            self.backbone.load_pretrained(get_images)

    def get_lr_factor(self, parameter_name: str) -> float:
        return self._lr_factor if self._pretrained and parameter_name.startswith("backbone.") else 1.0
