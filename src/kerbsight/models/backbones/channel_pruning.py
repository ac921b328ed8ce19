"""Channel pruning of MobileNetV4-small that preserves its ImageNet features.

A hidden layer retains the channels that best predict the others. The convolution that consumes it is refitted
by least squares to reconstruct its original output (after He, Zhang and Sun, ICCV 2017).
"""

from typing import Any

import torch
from torch import Tensor, nn

SOURCE_BACKBONE = "mobilenetv4_conv_small.e2400_r224_in1k"
PRUNED_OUTPUT_CHANNELS = 128
"""The output channel count of the last retained block."""
_SHALLOW_WIDTHS = {
    "blocks.0.0.conv": 16,
    "blocks.1.1.conv": 64,
    **{f"blocks.2.{block}.pw_proj.conv": 128 for block in range(5)},
    "blocks.2.5.pw_proj.conv": 192,
    "blocks.3.0.pw_proj.conv": 192,
}
PRUNED_BACKBONES = {
    "mobilenetv4_slim": _SHALLOW_WIDTHS,
    "mobilenetv4_pruned": _SHALLOW_WIDTHS | {f"blocks.3.{block}.pw_proj.conv": 192 for block in (1, 2, 3)},
}
"""Hidden widths by consumer convolution. ONNX Runtime processes channels in blocks of 16.

Only the listed blocks at stride 32 are retained. They are cheap, and enlarge the receptive field.
"""
RIDGE_PENALTY = 1e-4

ConvNormPair = tuple[nn.Conv2d, nn.BatchNorm2d]


@torch.no_grad()
def prune_backbone(network: Any, hidden_widths: dict[str, int], inputs: Tensor | None = None) -> None:
    """Prune `network` in place to `hidden_widths`, and refit it on the normalized NCHW batch `inputs`.

    Without `inputs`, only the shapes change, so that pruned weights can be loaded.
    """
    block_count = sum(name.startswith("blocks.3.") for name in hidden_widths)
    network.blocks[3], network.blocks[4] = network.blocks[3][:block_count], nn.Identity()
    convs, norms = _find_modules(network, nn.Conv2d), _find_modules(network, nn.BatchNorm2d)
    layers: list[ConvNormPair] = list(zip(convs, norms, strict=True))
    for name, width in hidden_widths.items():
        index = convs.index(network.get_submodule(name))
        consumer = layers[index]
        if inputs is None:
            keep_indices = list(range(width))
            consumer[0].weight = nn.Parameter(consumer[0].weight[:, keep_indices])
        else:
            hidden = _capture_input(consumer[0], network, inputs)
            keep_indices = _select_channels(hidden, consumer, width)
            _refit_consumer(consumer, hidden, keep_indices)
        consumer[0].in_channels = width
        # A depthwise convolution preserves channels, so the layer before it is pruned too.
        producer_count = 2 if convs[index - 1].groups > 1 else 1
        for producer in layers[index - producer_count : index]:
            _prune_output_channels(producer, keep_indices)


def _find_modules(network: nn.Module, module_type: type[nn.Module]) -> list[Any]:
    return [module for module in network.modules() if isinstance(module, module_type)]


def _capture_input(layer: nn.Module, network: nn.Module, inputs: Tensor) -> Tensor:
    captured: list[Tensor] = []
    with layer.register_forward_pre_hook(lambda _, arguments: captured.extend(arguments)):
        network.eval()(inputs)
    return captured[0]


def _select_channels(hidden: Tensor, consumer: ConvNormPair, count: int) -> list[int]:
    """Greedily select `count` channels, each minimizing the residual variance of the consumer's output."""
    conv, norm = consumer
    assert norm.running_var is not None
    gains = norm.weight / (norm.running_var + norm.eps).sqrt()
    scaled_weights = (conv.weight.transpose(0, 1) * gains[:, None, None]).flatten(1).double()
    covariance = hidden.transpose(0, 1).flatten(1).cov().double()
    weighted = covariance @ scaled_weights @ scaled_weights.T
    keep_indices: list[int] = []
    for _ in range(count):
        variances = covariance.diag().clamp(min=0) + 1e-6
        variance_reductions = (weighted * covariance).sum(dim=1) / variances
        variance_reductions[keep_indices] = -torch.inf
        keep_indices.append(channel := int(variance_reductions.argmax()))
        coefficients = covariance[channel] / variances[channel]
        covariance = covariance - coefficients.outer(covariance[channel])
        weighted = weighted - coefficients.outer(weighted[channel])
    return keep_indices


def _refit_consumer(consumer: ConvNormPair, hidden: Tensor, keep_indices: list[int]) -> None:
    conv, norm = consumer
    assert norm.running_mean is not None and not isinstance(conv.padding, str)
    weights = conv.weight[:, keep_indices].flatten(1)
    patches = nn.functional.unfold(hidden[:, keep_indices], conv.kernel_size, 1, conv.padding, conv.stride)
    patches = patches.transpose(0, 1).flatten(1)
    residual = conv(hidden).transpose(0, 1).flatten(1) - weights @ patches
    centered = patches - patches.mean(dim=1, keepdim=True)
    gram = (centered @ centered.T).double()
    # The ridge penalty preserves the pretrained weights in directions that the inputs do not constrain.
    gram += (RIDGE_PENALTY * gram.diag().mean() + 1) * torch.eye(len(gram))
    weight_delta = torch.linalg.solve(gram, (centered @ residual.T).double()).T.float()
    conv.weight = nn.Parameter((weights + weight_delta).view(-1, len(keep_indices), *conv.kernel_size))
    norm.running_mean.sub_(residual.mean(dim=1) - weight_delta @ patches.mean(dim=1))


def _prune_output_channels(producer: ConvNormPair, keep_indices: list[int]) -> None:
    conv, norm = producer
    conv.out_channels = norm.num_features = len(keep_indices)
    if conv.groups > 1:
        conv.groups = conv.in_channels = len(keep_indices)
    for module, name in ((conv, "weight"), (norm, "weight"), (norm, "bias")):
        setattr(module, name, nn.Parameter(getattr(module, name)[keep_indices]))
    for name in ("running_mean", "running_var"):
        setattr(norm, name, getattr(norm, name)[keep_indices])
