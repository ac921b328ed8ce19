import logging
import math

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_model
from torchvision.ops import complete_box_iou_loss

from kerbsight.config.loader import resolve_settings
from kerbsight.config.presets import PRESETS
from kerbsight.config.schema import KerbLossSettings
from kerbsight.data.loading.batch_loader import BatchLoader
from kerbsight.models.anchors import cluster_anchors
from kerbsight.models.backbones import timm_backbone
from kerbsight.models.base import Targets
from kerbsight.models.gyolo.blocks import SKConv
from kerbsight.models.kerb.loss import compute_kerb_losses
from kerbsight.models.losses.iou import compute_ciou_loss
from kerbsight.models.mixed_precision import exclude_convs_from_autocast
from kerbsight.models.registry import build_detector
from kerbsight.structures.class_map import IGNORE_LABEL
from kerbsight.training import trainer
from kerbsight.training.muon import orthogonalize_matrices
from kerbsight.training.weight_init import create_initial_weights
from support import make_training_image


def test_ciou_matches_a_hand_computed_value():
    # IoU 1/3; center distance 1 in a 3 x 2 enclosing box; equal aspect ratios.
    loss = compute_ciou_loss(torch.tensor([[0.0, 0, 2, 2]]), torch.tensor([[1.0, 0, 3, 2]]))
    assert loss.item() == pytest.approx(2 / 3 + 1 / 13)


def test_ciou_matches_torchvision_to_first_order():
    corners = 20 * torch.rand(2, 50, 4, generator=torch.Generator().manual_seed(0))
    boxes, gt_boxes = torch.cat([corners[..., :2], corners[..., :2] + corners[..., 2:] + 1], dim=-1)
    actual, expected = (
        loss(boxes.requires_grad_(), gt_boxes) for loss in (compute_ciou_loss, complete_box_iou_loss)
    )
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss.sum(), boxes) for loss in (actual, expected)))


@pytest.mark.parametrize("row_count", [4, 9], ids=["unpadded", "padded"])
def test_valid_mask_excludes_exactly_the_cells_in_ignore_regions(row_count):
    boxes = torch.tensor([[3.0, 0, 8, 4], [5, -9, 99, 5], [0, 0, 16, 12], [0, 9, 1, 10]])
    targets = Targets(
        boxes, torch.tensor([IGNORE_LABEL, IGNORE_LABEL, 0, IGNORE_LABEL]), torch.tensor([0, 0, 0, 1])
    )
    assert targets.pad_rows(row_count).compute_valid_mask(2, 3, 4, stride=4).tolist() == [
        [[0, 0, 0, 0], [1, 0, 0, 0], [1, 1, 1, 1]],
        [[1, 1, 1, 1], [1, 1, 1, 1], [0, 1, 1, 1]],
    ]


def test_ciou_of_a_zero_height_box_has_a_finite_gradient():
    boxes = torch.tensor([[600.0, 600, 610, 600]], requires_grad=True)
    compute_ciou_loss(boxes, torch.tensor([[590.0, 590, 620, 620]])).backward()
    assert boxes.grad.isfinite().all()


def test_kerb_losses_match_hand_computed_values():
    # Two cells that each predict their extent as a box with score 0.5. The object is the first cell.
    head_output = torch.zeros(1, 1, 2, 5)
    targets = Targets(torch.tensor([[0.0, 0, 4, 4]]), torch.tensor([0]), torch.tensor([0]))
    losses = compute_kerb_losses([head_output], [4], targets, KerbLossSettings(positives=1))
    assert losses["class"].item() == pytest.approx(2 * math.log(2) * 0.5**2)
    assert losses["box"].item() == pytest.approx(0, abs=1e-5)


def test_nominal_batch_scales_the_sgd_update(monkeypatch):
    monkeypatch.setattr(trainer, "MAX_GRADIENT_NORM", math.inf)
    images = [make_training_image((64, 64), (0, (8, 20, 44, 44)))]
    recipe = PRESETS["wog-yolo"] | {"model.name": "yolo5-s", "model.width": 0.125}
    weights = create_initial_weights(resolve_settings(recipe), "a", images)

    def compute_update(overrides):
        settings = resolve_settings(recipe | overrides)
        detector = build_detector(settings, 1, weights)
        instance = trainer.Trainer(
            detector, BatchLoader(images, settings), settings.train, torch.device("cpu")
        )
        instance.fit(trainer.TrainingBudget(max_steps=1))
        return detector.state_dict()["heads.0.bias"] - weights["heads.0.bias"]

    unscaled = compute_update({"train.nominal_batch": None})
    assert unscaled.abs().max() > 1e-3
    torch.testing.assert_close(compute_update({}), 32 * unscaled)


def test_anchor_clustering_accepts_fewer_distinct_sizes_than_anchors(recwarn):
    anchors = cluster_anchors(np.array([[40.0, 20], [4, 8], [4, 8]]), 3)
    np.testing.assert_allclose(anchors, [[4, 8], [4, 8], [40, 20]])
    assert not recwarn


def test_loading_a_pretrained_backbone_restores_the_timm_log_level(monkeypatch, tmp_path, caplog):
    save_model(timm.create_model("test_efficientnet"), tmp_path / "model.safetensors")
    monkeypatch.setattr(timm_backbone, "download_weights", lambda _: str(tmp_path / "model.safetensors"))
    caplog.set_level(logging.DEBUG, "timm")
    settings = resolve_settings({"model.name": "kerb-n", "model.backbone": "test_efficientnet"})
    timm_backbone.Backbone(settings.model, [8, 16, 32]).load_pretrained(get_images=None)
    assert logging.getLogger("timm").level == logging.DEBUG


def test_selective_kernel_is_a_softmax_over_its_branches():
    block, features = SKConv(8).eval(), torch.linspace(-1, 1, 8 * 25).view(1, 8, 5, 5)
    branches = torch.stack([block.near(features), block.far(features)])
    logit = block.choose(branches.sum(0).mean((2, 3), keepdim=True))
    weights = torch.stack([logit, torch.zeros_like(logit)]).softmax(0)
    torch.testing.assert_close(block(features), (weights * branches).sum(0))


def test_selective_kernel_gradient_in_bfloat16_does_not_depend_on_freed_memory():
    block = SKConv(16).to(memory_format=torch.channels_last)
    exclude_convs_from_autocast(block)
    features = torch.linspace(-1, 1, 4 * 32 * 56 * 16).view(4, 32, 56, 16).permute(0, 3, 1, 2)
    for _ in range(5):
        with torch.autocast("cpu", torch.bfloat16):
            loss = block(features).square().mean()
        freed = [torch.full((int(1.2**power),), -1, dtype=torch.int32) for power in range(20, 72)]  # NaN
        del freed
        loss.backward()
    assert all(weight.grad.isfinite().all() for weight in block.parameters())


@pytest.mark.parametrize("shape", [(2, 16, 48), (2, 48, 16)])
def test_muon_update_is_near_the_orthogonal_factor(shape):
    matrices = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    error = torch.linalg.matrix_norm(orthogonalize_matrices(matrices) - left @ right, ord=2)
    assert error.max() < 0.35
