import errno
import json
import os
import signal
import socket
from functools import partial

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

import kerbsight
from kerbsight import KerbsightError
from kerbsight.config.loader import resolve_settings
from kerbsight.data.loading import hard_negatives
from kerbsight.data.loading.batch_loader import BatchLoader
from kerbsight.models.backbones import download
from kerbsight.models.kerb.network import Kerb
from kerbsight.models.registry import build_detector
from kerbsight.storage.run_directory import RunDirectory
from kerbsight.structures.boxes import compute_pairwise_iou
from kerbsight.training import trainer
from kerbsight.training.weight_init import create_initial_weights
from kerbsight.utils.image_io import write_image
from support import TINY_SETTINGS, Interruption, make_training_image, read_all_files, run_python, write_files

KILLED_WHILE_WRITING = """
import json, os, pathlib, signal, sys
import kerbsight
from kerbsight.training import checkpointing

checkpointing.CHECKPOINT_INTERVAL_SECONDS = 0
replace, writes = pathlib.Path.replace, []

def replace_or_terminate(temporary_path, path):
    writes.append(path.name)
    if writes.count("final.safetensors") == 4:
        os.truncate(temporary_path, 100)
        os.kill(os.getpid(), signal.SIGTERM)
    return replace(temporary_path, path)

pathlib.Path.replace = replace_or_terminate
data, out, settings = sys.argv[1:]
kerbsight.train(data, out=out, epochs=1, threads=1, device="cpu", settings=json.loads(settings))
"""


def run_training(data, out, settings=None, **options):
    options = {"epochs": 1, "threads": 1, "device": "cpu"} | options
    return kerbsight.train(data, out=out, settings=TINY_SETTINGS | (settings or {}), **options)


def have_same_weights(first, second):
    first, second = (load_file(run / "model.safetensors") for run in (first, second))
    return all(torch.equal(value, second[name]) for name, value in first.items())


@pytest.fixture(scope="module")
def reference_run(synthetic_dataset, tmp_path_factory):
    run = tmp_path_factory.mktemp("reference")
    run_training(synthetic_dataset, run)
    return run


def test_a_seed_repeats_exactly_without_the_image_cache(synthetic_dataset, reference_run, tmp_path):
    run_training(synthetic_dataset, tmp_path, {"data.cache_mb": 0})
    assert have_same_weights(reference_run, tmp_path)


def test_another_seed_gives_other_weights(synthetic_dataset, reference_run, tmp_path):
    run_training(synthetic_dataset, tmp_path, seed=1)
    assert not have_same_weights(reference_run, tmp_path)


def test_training_does_not_change_the_global_random_state(synthetic_dataset, tmp_path):
    torch_state, numpy_state = torch.get_rng_state(), np.random.get_state()[1]  # noqa: NPY002
    run_training(synthetic_dataset, tmp_path, epochs=0.3)
    assert torch.equal(torch_state, torch.get_rng_state())
    assert (numpy_state == np.random.get_state()[1]).all()  # noqa: NPY002


def test_a_run_killed_while_writing_resumes_to_the_same_weights(synthetic_dataset, reference_run, tmp_path):
    killed = run_python(KILLED_WHILE_WRITING, synthetic_dataset, tmp_path, json.dumps(TINY_SETTINGS))
    assert abs(killed.returncode) == signal.SIGTERM, killed.stderr
    assert kerbsight.load(tmp_path).classes == ("Car", "Pedestrian", "Cyclist")
    with pytest.raises(KerbsightError, match="`resume`"):
        run_training(synthetic_dataset, tmp_path)
    with pytest.raises(KerbsightError, match=r"cannot resume with train\.lr"):
        run_training(synthetic_dataset, tmp_path, {"train.lr": 0.1}, resume=True)
    with RunDirectory(tmp_path).lock(), pytest.raises(KerbsightError, match="in use"):
        run_training(synthetic_dataset, tmp_path, resume=True)
    kerbsight.train(synthetic_dataset, out=tmp_path, resume=True, threads=1, device="cpu")
    assert have_same_weights(reference_run, tmp_path)


@pytest.fixture
def mined_run(synthetic_dataset, tmp_path, monkeypatch):
    for name, value in {"FIRST_MINING_STEP": 1, "MINING_INTERVAL_STEPS": 2, "MIN_SCORE": 0}.items():
        monkeypatch.setattr(hard_negatives, name, value)
    run_training(synthetic_dataset, tmp_path / "mined")
    return tmp_path / "mined"


def test_hard_negatives_change_the_weights(synthetic_dataset, mined_run, tmp_path, monkeypatch):
    monkeypatch.setattr(hard_negatives, "MIN_SCORE", 1)
    run_training(synthetic_dataset, tmp_path / "run")
    assert not have_same_weights(mined_run, tmp_path / "run")


def test_hard_negatives_survive_an_interruption(
    synthetic_dataset, mined_run, tmp_path, checkpoint_every_step
):
    with pytest.raises(KeyboardInterrupt):
        run_training(synthetic_dataset, tmp_path / "run", callbacks=[Interruption(step=5)])
    run_training(synthetic_dataset, tmp_path / "run", resume=True)
    assert have_same_weights(mined_run, tmp_path / "run")


def test_a_float16_run_resumes_with_its_loss_scale(monkeypatch):
    monkeypatch.setattr(trainer, "select_autocast_dtype", lambda *arguments: torch.float16)
    # The scale doubles every second step, so both it and the step count since its last change matter.
    monkeypatch.setattr(torch, "GradScaler", partial(torch.GradScaler, init_scale=1.0, growth_interval=2))
    settings = resolve_settings({"model.name": "kerb-n"} | TINY_SETTINGS)
    images = [make_training_image((96, 64), (0, (8, 20, 44, 44)))]
    weights = create_initial_weights(settings, "a", images)
    uninterrupted, resumed = (
        trainer.Trainer(
            build_detector(settings, 1, weights),
            BatchLoader(images, settings),
            settings.train,
            torch.device("cpu"),
        )
        for _ in range(2)
    )
    uninterrupted.fit(trainer.TrainingBudget(max_steps=4, stop_step=3))
    resumed.load_state_dict({name: value.clone() for name, value in uninterrupted.state_dict().items()})
    for instance in (uninterrupted, resumed):
        instance.fit(trainer.TrainingBudget(max_steps=4))
    assert resumed.state_dict()["training/scaler/scale"] == 4
    torch.testing.assert_close(resumed.state_dict(), uninterrupted.state_dict(), rtol=0, atol=0)


def test_a_nan_loss_keeps_the_last_checkpoint(writable_dataset, tmp_path, monkeypatch, checkpoint_every_step):
    calls, losses = [], Kerb.compute_losses

    def compute_failing_losses(self, *batch):
        calls.append(1)
        return {
            name: term * (np.nan if len(calls) == 3 else 1) for name, term in losses(self, *batch).items()
        }

    monkeypatch.setattr(Kerb, "compute_losses", compute_failing_losses)
    run = RunDirectory(tmp_path / "run")
    with pytest.raises(KerbsightError, match="step 3: the loss is not finite"):
        run_training(writable_dataset, run.path)
    assert all(value.isfinite().all() for value in load_file(run.find_latest_weights()).values())
    assert "step 3" in run.read_progress()["stopped_because"]


def test_resuming_rejects_changed_labels(writable_dataset, tmp_path):
    run = RunDirectory(tmp_path / "run")
    with pytest.raises(KeyboardInterrupt):
        run_training(writable_dataset, run.path, callbacks=[Interruption(step=1)])
    (writable_dataset / "training/label_2/000000.txt").write_text("")
    with pytest.raises(KerbsightError, match=r"labels in .* have changed"):
        run_training(writable_dataset, run.path, resume=True)


def test_the_schedule_is_fitted_to_the_time_budget(synthetic_dataset, tmp_path, fake_clock):
    result = run_training(synthetic_dataset, tmp_path, epochs=None, time="12s")
    assert (result["steps"], result["seconds"]) == (12, 12)


def test_a_full_disk_keeps_the_last_checkpoint(
    synthetic_dataset, reference_run, tmp_path, monkeypatch, checkpoint_every_step
):
    def fail_after_first_checkpoint(descriptor):
        if RunDirectory(tmp_path).read_progress():
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr("os.fsync", fail_after_first_checkpoint)
        run_training(synthetic_dataset, tmp_path)
    run_training(synthetic_dataset, tmp_path, resume=True)
    assert have_same_weights(reference_run, tmp_path)


def test_a_label_edit_with_unchanged_file_status_changes_the_weights(
    writable_dataset, reference_run, tmp_path
):
    for path in (writable_dataset / "training/label_2").iterdir():
        status = path.stat()
        path.write_text(path.read_text().replace(".00 -1 ", ".90 -1 "))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    run_training(writable_dataset, tmp_path / "run")
    assert not have_same_weights(reference_run, tmp_path / "run")


def test_the_selection_set_can_be_held_out_of_training(synthetic_dataset, tmp_path):
    result = run_training(synthetic_dataset, tmp_path, {"data.hold_out_selection": True, "train.batch": 3})
    assert result["steps"] == (24 - 3) / 3
    assert kerbsight.load(tmp_path).metadata.held_out_share == 0.15


def test_one_huge_box_is_overfitted(tmp_path):
    image = np.zeros((375, 1242, 3), np.uint8)
    image[40:340, 20:1220] = (0, 160, 255)
    for split in ("train", "val"):
        write_files(tmp_path / "data", {f"{split}/a.txt": f"0 {620 / 1242} {190 / 375} {1200 / 1242} 0.8"})
        write_image(tmp_path / f"data/{split}/a.png", image + (split == "val"))
    settings = {"model.pretrained": False, "train.batch": 2, "augment.scale": 0}
    kerbsight.train(tmp_path / "data", out=tmp_path / "run", epochs=280, device="cpu", settings=settings)
    detections = kerbsight.load(tmp_path / "run")(image)
    assert compute_pairwise_iou(detections.boxes[:1], np.array([[20, 40, 1220, 340]])) > 0.9


def test_nothing_is_overwritten(synthetic_dataset, one_epoch_run, writable_dataset):
    for out in (one_epoch_run, writable_dataset, writable_dataset / "ImageSets/val.txt"):
        before = read_all_files(one_epoch_run) | read_all_files(writable_dataset)
        with pytest.raises(KerbsightError, match="choose another `out`"):
            run_training(synthetic_dataset, out)
        assert read_all_files(one_epoch_run) | read_all_files(writable_dataset) == before


@pytest.mark.parametrize("image_name", ["000000", "000012"])
def test_a_corrupt_image_stops_the_run_before_it_starts(writable_dataset, tmp_path, image_name):
    (writable_dataset / f"training/image_2/{image_name}.jpg").write_bytes(b"\xff\xd8")
    with pytest.raises(KerbsightError, match=rf"{image_name}\.jpg"):
        run_training(writable_dataset, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_val_images_do_not_affect_the_weights(writable_dataset, reference_run, tmp_path):
    for image_name in (writable_dataset / "ImageSets/val.txt").read_text().split():
        write_image(
            writable_dataset / f"training/image_2/{image_name}.jpg", np.zeros((192, 640, 3), np.uint8)
        )
        (writable_dataset / f"training/label_2/{image_name}.txt").write_text(
            "Car 0 0 0 9 9 99 99 0 0 0 0 0 0 0"
        )
    run_training(writable_dataset, tmp_path / "run")
    assert have_same_weights(reference_run, tmp_path / "run")


def test_fine_tuning_inherits_from_the_parent(synthetic_dataset, tmp_path):
    run_training(synthetic_dataset, tmp_path / "old", {"data.terms": "Non-commercial"})
    settings = {"data.classes": ["cyclist", "Bus", "Car"], "train.lr": 1e-12, "data.terms": "Ours"}
    kerbsight.train(
        synthetic_dataset, model=tmp_path / "old", out=tmp_path / "new", epochs=0.1, settings=settings
    )
    old, new = (load_file(tmp_path / run / "model.safetensors") for run in ("old", "new"))
    torch.testing.assert_close(new["laterals.0.0.weight"], old["laterals.0.0.weight"])
    torch.testing.assert_close(
        new["heads.2.weight"][[0, 1, 2, 3, 4, 6]], old["heads.2.weight"][[0, 1, 2, 3, 6, 4]]
    )
    assert kerbsight.load(tmp_path / "new").metadata.terms == ("Non-commercial", "Ours")
    assert RunDirectory(tmp_path / "new").read_manifest().settings["init.weights"] == str(
        RunDirectory(tmp_path.resolve() / "old").weights_path
    )


def test_fine_tuning_refuses_another_network(synthetic_dataset, reference_run, tmp_path):
    with pytest.raises(KerbsightError, match="another network"):
        run_training(synthetic_dataset, tmp_path, {"model.channels": 16}, model=reference_run)


def test_the_backbone_starts_from_its_published_weights(synthetic_dataset, tmp_path, monkeypatch):
    published = timm.create_model(TINY_SETTINGS["model.backbone"]).state_dict()
    save_file(published, tmp_path / "published.safetensors")
    monkeypatch.setattr(download, "try_to_load_from_cache", lambda *file: None)
    monkeypatch.setattr(download, "hf_hub_download", lambda *file: str(tmp_path / "published.safetensors"))
    run_training(synthetic_dataset, tmp_path / "run", {"model.pretrained": True, "model.frozen_stride": 4})
    weights = load_file(tmp_path / "run/model.safetensors")
    for name, is_frozen in [("conv_stem.weight", True), ("blocks.3.0.conv_pw.weight", False)]:
        assert torch.equal(weights[f"backbone.network.{name}"], published[name]) == is_frozen
    assert kerbsight.load(tmp_path / "run").metadata.terms == ("Backbone test_efficientnet: apache-2.0",)


def test_a_failed_download_names_the_workaround(synthetic_dataset, tmp_path, monkeypatch):
    def fail_to_connect(*file):
        raise ConnectionError("no route")

    monkeypatch.setattr(download, "try_to_load_from_cache", lambda *file: None)
    monkeypatch.setattr(download, "hf_hub_download", fail_to_connect)
    with pytest.raises(KerbsightError, match=r"ConnectionError: no route.*model\.pretrained=false"):
        run_training(synthetic_dataset, tmp_path / "run", {"model.pretrained": True})
    assert not (tmp_path / "run").exists()


def test_a_huge_hub_timeout_is_limited_to_what_a_socket_accepts(monkeypatch):
    def connect(*file):
        with socket.socket() as connection:
            connection.settimeout(download.constants.HF_HUB_ETAG_TIMEOUT)
            return connection.gettimeout()

    monkeypatch.setattr(download.constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    monkeypatch.setattr(download, "try_to_load_from_cache", lambda *file: None)
    monkeypatch.setattr(download, "hf_hub_download", connect)
    assert download.download_weights("timm/any") == 3600


def test_a_failed_first_checkpoint_does_not_block_the_directory(synthetic_dataset, tmp_path, monkeypatch):
    def fail_to_sync(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr("os.fsync", fail_to_sync)
        run_training(synthetic_dataset, tmp_path)
    assert run_training(synthetic_dataset, tmp_path)["steps"] == 6


def test_resuming_rejects_replaced_images(writable_dataset, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run_training(writable_dataset, tmp_path / "run", callbacks=[Interruption(step=1)])
    write_image(writable_dataset / "training/image_2/000000.jpg", np.zeros((192, 640, 3), np.uint8))
    with pytest.raises(KerbsightError, match=r"training images in .* have changed"):
        run_training(writable_dataset, tmp_path / "run", resume=True)


def test_an_unsupported_backbone_is_refused_before_training(synthetic_dataset, tmp_path):
    with pytest.raises(KerbsightError, match="'mambaout_femto' is not supported"):
        run_training(synthetic_dataset, tmp_path / "run", {"model.backbone": "mambaout_femto"})
    assert not (tmp_path / "run").exists()
