import pytest
import torch

from kerbsight.config.loader import resolve_settings
from kerbsight.data.loading.batch_loader import BatchLoader
from kerbsight.models.base import Targets
from kerbsight.models.registry import build_detector
from kerbsight.training.trainer import Trainer, TrainingBudget
from kerbsight.training.weight_init import create_initial_weights
from support import TINY_SETTINGS, make_training_image

IMAGES = [make_training_image((96, 64), (0, (8, 20, 44, 44)))]


@pytest.fixture(autouse=True)
def two_threads():
    previous_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(previous_count)


def create_trainer(batch_size=25):
    overrides = {"train.batch": batch_size, "train.mixed_on_cpu": False}
    settings = resolve_settings({"model.name": "kerb-n"} | TINY_SETTINGS | overrides)
    detector = build_detector(settings, 1, create_initial_weights(settings, "a", IMAGES))
    return Trainer(detector, BatchLoader(IMAGES, settings), settings.train, torch.device("cpu"))


def test_a_slice_of_targets_has_its_own_batch_indices():
    class_masks = torch.arange(4).view(4, 1, 1, 1)
    targets = Targets(torch.eye(4), torch.tensor([5, 6, 7, 8]), torch.tensor([0, 1, 2, 3]), class_masks)
    expected = (torch.eye(4)[1:3], torch.tensor([6, 7]), torch.tensor([0, 1]), class_masks[1:3])
    torch.testing.assert_close(tuple(targets.slice_batch(1, 3)), expected)


def test_the_gradient_is_the_mean_over_the_shards():
    sharded, reference = create_trainer(), create_trainer()
    images, targets = sharded.load_batch(0)
    losses = sharded._sharded_backward(sharded._run_backward, images, targets)
    expected_loss = sum(
        sum(reference.detector.compute_losses(images[start:end], targets.slice_batch(start, end)).values())
        / 2
        for start, end in [(0, 12), (12, 25)]
    )
    expected_loss.backward()
    torch.testing.assert_close(sum(losses.values()), expected_loss)
    actual, expected = (
        [weight.grad for weight in trainer.detector.parameters()] for trainer in (sharded, reference)
    )
    torch.testing.assert_close(actual, expected, rtol=1e-2, atol=1e-3)
    assert torch.get_num_threads() == 2


def test_a_sharded_run_resumes_to_the_same_weights():
    uninterrupted, interrupted, resumed = (create_trainer() for _ in range(3))
    interrupted.fit(TrainingBudget(max_steps=4, stop_step=2))
    resumed.load_state_dict(interrupted.state_dict())
    for trainer in (uninterrupted, resumed):
        trainer.fit(TrainingBudget(max_steps=4))
    torch.testing.assert_close(resumed.state_dict(), uninterrupted.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("threads", "batch_size", "expected"), [(1, 24, 24), (2, 23, 23), (2, 24, 12)])
def test_only_a_large_batch_on_several_threads_is_sharded(threads, batch_size, expected):
    torch.set_num_threads(threads)
    trainer, sizes = create_trainer(batch_size), set()
    trainer.detector.backbone.register_forward_pre_hook(lambda _, inputs: sizes.add(len(inputs[0])))
    trainer.fit(TrainingBudget(max_steps=1))
    assert sizes == {expected}
