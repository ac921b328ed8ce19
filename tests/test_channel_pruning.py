import copy

import pytest
import timm
import torch

from kerbsight.models.backbones import channel_pruning


def test_refitting_preserves_the_output_if_the_pruned_channels_are_redundant():
    torch.manual_seed(0)
    network = timm.create_model(channel_pruning.SOURCE_BACKBONE, features_only=True).eval()
    # The stem's channels come in pairs, of which one is twice the other.
    network.conv_stem.weight.data[1::2] = 2 * network.conv_stem.weight.data[::2]
    widths = {"blocks.0.0.conv": 16, "blocks.3.0.pw_proj.conv": 576}
    fitted, unfitted = copy.deepcopy(network), copy.deepcopy(network)
    channel_pruning.prune_backbone(fitted, widths, 5 * torch.randn(4, 3, 96, 96))
    channel_pruning.prune_backbone(unfitted, widths)
    test_inputs = 5 * torch.randn(1, 3, 64, 64)
    expected = network(test_inputs)[1]
    errors = [(pruned(test_inputs)[1] - expected).norm() / expected.norm() for pruned in (fitted, unfitted)]
    assert fitted.conv_stem.weight.shape[0] == 16
    assert errors[0] < 0.01 and errors[1] > 0.3


@pytest.mark.parametrize(
    "widths", channel_pruning.PRUNED_BACKBONES.values(), ids=channel_pruning.PRUNED_BACKBONES
)
def test_pruning_on_blank_images_gives_finite_loadable_weights(widths):
    fitted, unfitted = (
        timm.create_model(channel_pruning.SOURCE_BACKBONE, features_only=True) for _ in range(2)
    )
    channel_pruning.prune_backbone(fitted, widths, torch.zeros(2, 3, 64, 64))
    channel_pruning.prune_backbone(unfitted, widths)
    unfitted.load_state_dict(fitted.state_dict())
    assert all(weight.isfinite().all() for weight in unfitted.state_dict().values())
    assert unfitted(torch.zeros(2, 3, 64, 64))[-1].shape[1] == channel_pruning.PRUNED_OUTPUT_CHANNELS
