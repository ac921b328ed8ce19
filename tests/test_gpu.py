"""These run only where there is a CUDA device."""

import numpy as np
import pytest
import torch

import kerbsight
from kerbsight.config.loader import resolve_settings
from kerbsight.data.loading.batch_loader import BatchLoader
from kerbsight.models.registry import build_detector
from kerbsight.training.trainer import Trainer, TrainingBudget, convert_to_tensors
from kerbsight.training.weight_init import create_initial_weights
from support import TINY_SETTINGS, Interruption, make_training_image

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

CPU, GPU = torch.device("cpu"), torch.device("cuda")
SETTINGS = resolve_settings({"model.name": "kerb-n", "train.warmup_epochs": 0} | TINY_SETTINGS)
SPARSE = [make_training_image((96, 64), (0, (8, 20, 44, 44)), (1, (64, 12, 76, 48)))]
CROWDED = [make_training_image((96, 64), *((x % 3, (x, 20, x + 9, 50)) for x in range(0, 84, 7)))]


class VaryingDensityLoader:
    steps_per_epoch, hard_negatives = 1, None

    def get_batch(self, step):
        return BatchLoader(CROWDED if step % 5 == 4 else SPARSE, SETTINGS).get_batch(step)


def create_detector():
    return build_detector(SETTINGS, 3, create_initial_weights(SETTINGS, "abc", SPARSE))


def test_padded_targets_do_not_change_the_loss():
    batch, detector = VaryingDensityLoader().get_batch(4), create_detector()
    expected = detector.compute_losses(*convert_to_tensors(batch, CPU))
    images, targets = convert_to_tensors(batch, GPU)
    actual = detector.to(GPU).compute_losses(images, targets.pad_rows(200))
    torch.testing.assert_close(actual, expected, check_device=False, rtol=0.01, atol=0)


def test_cuda_graph_steps_match_eager_steps():
    def run_training(use_cuda_graph):
        detector = create_detector()
        detector.supports_cuda_graph = use_cuda_graph
        trainer = Trainer(detector, VaryingDensityLoader(), SETTINGS.train, GPU)
        trainer.fit(TrainingBudget(max_steps=12))
        return trainer.metric_history.series["box"], detector.heads[0].bias.detach().cpu()

    (losses, bias), (eager_losses, eager_bias) = run_training(True), run_training(False)
    assert losses == pytest.approx(eager_losses, rel=0.05)
    assert (bias - eager_bias).norm() < 0.1 * (eager_bias - create_detector().heads[0].bias).norm()


@pytest.mark.parametrize("devices", [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")])
def test_an_interrupted_run_resumes_on_either_device(
    synthetic_dataset, tmp_path, checkpoint_every_step, devices
):
    with pytest.raises(KeyboardInterrupt):
        options = {"epochs": 2, "settings": TINY_SETTINGS, "callbacks": [Interruption(step=7)]}
        kerbsight.train(synthetic_dataset, out=tmp_path, device=devices[0], **options)
    assert kerbsight.train(synthetic_dataset, out=tmp_path, resume=True, device=devices[1])["steps"] == 12
    images = SPARSE[0].load_pixels()[None]
    on_cpu, on_gpu = (kerbsight.load(tmp_path, device=name).backend(images)[1] for name in ("cpu", "cuda"))
    np.testing.assert_allclose(on_gpu, on_cpu, rtol=0.02)


@pytest.mark.parametrize("workers", [1, 2])
def test_trials_train_on_the_gpu(synthetic_dataset, tmp_path, workers):
    settings = TINY_SETTINGS | {"search.budget": 3}
    result = kerbsight.tune(
        synthetic_dataset, out=tmp_path, epochs=2, device="cuda", workers=workers, settings=settings
    )
    trials = result["search"]["trials"]
    assert [trial["number"] for trial in trials] == list(range(len(trials))) and len(trials) >= 3
    assert len({str(trial["settings"]) for trial in trials}) == len(trials)
    assert all(trial["steps"] > 0 and 0 <= trial["score"] <= 100 for trial in trials)
    assert max(trial["steps"] for trial in trials) == 12
