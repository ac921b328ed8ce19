import os
import pickle
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from hypothesis import settings

import kerbsight
from kerbsight.cli.messages import configure_logging
from kerbsight.data.similarity import compute_descriptor
from kerbsight.data.synthetic import write_synthetic_dataset
from kerbsight.training.trainer import Trainer
from kerbsight.utils.image_io import read_image
from support import TINY_SETTINGS

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")

# Workers that each took every core would spend their time waiting on each other's threads.
if "PYTEST_XDIST_WORKER" in os.environ and hasattr(os, "sched_setaffinity"):
    cores, worker_index = (
        sorted(os.sched_getaffinity(0)),
        int(os.environ["PYTEST_XDIST_WORKER"].removeprefix("gw")),
    )
    worker_cores = cores[worker_index % len(cores) :: int(os.environ["PYTEST_XDIST_WORKER_COUNT"])]
    os.sched_setaffinity(0, worker_cores)
    os.environ["OMP_NUM_THREADS"] = str(len(worker_cores))
    torch.set_num_threads(len(worker_cores))


@pytest.fixture(autouse=True)
def stderr_logging():
    """Send the library's log records to stderr, where `capsys` captures them."""
    configure_logging()


@pytest.fixture(scope="session")
def build_shared_path(tmp_path_factory):
    """Return a function that calls `build(path)` in the first xdist worker that asks for `name`."""
    root = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        root = root.parent

    def build_path(name, build):
        path = root / "shared" / name
        with FileLock(f"{path}.lock"):
            if not (marker := path.with_suffix(".complete")).exists():
                build(path)
                marker.touch()
        return path

    return build_path


@pytest.fixture(scope="session")
def synthetic_dataset(build_shared_path):
    """Ten synthetic sequences of three images; sequences 4 and 9 are val. Read-only."""
    return build_shared_path(
        "synthetic", partial(write_synthetic_dataset, sequence_count=10, frames_per_sequence=3, seed=0)
    )


@pytest.fixture(scope="session")
def unseen_dataset(tmp_path_factory):
    """Like `synthetic_dataset`, with images that no fixture's run has trained on. Read-only."""
    root = tmp_path_factory.mktemp("unseen")
    write_synthetic_dataset(root, sequence_count=10, frames_per_sequence=3, seed=1)
    return root


@pytest.fixture
def writable_dataset(synthetic_dataset, tmp_path):
    return Path(shutil.copytree(synthetic_dataset, tmp_path / "data"))


@pytest.fixture(scope="session")
def one_epoch_run(synthetic_dataset, tmp_path_factory):
    """A finished run that detects something in every image, though only false positives. Read-only."""
    run = tmp_path_factory.mktemp("one-epoch") / "run"
    settings = TINY_SETTINGS | {"detect.confidence": 0.001, "detect.max_detections": 5}
    kerbsight.train(synthetic_dataset, out=run, epochs=1, threads=1, settings=settings)
    return run


@pytest.fixture(scope="session")
def converged_run(synthetic_dataset, build_shared_path):
    """A finished run that finds many of its training objects. Read-only."""
    settings = TINY_SETTINGS | {
        "model.input_size": 320,
        "model.channels": 16,
        "train.batch": 8,
        "train.lr": 0.01,
    }
    options = {"epochs": 100, "threads": 1, "device": "cpu", "settings": settings}
    return build_shared_path(
        "converged/run", lambda run: kerbsight.train(synthetic_dataset, out=run, **options)
    )


@pytest.fixture(scope="session")
def find_real_data():
    def find_path(name):
        path = Path(os.environ.get("KERBSIGHT_DATA", "unset"), name)
        if not path.exists():
            pytest.skip(f"KERBSIGHT_DATA does not name a directory that holds {name}")
        return path

    return find_path


@pytest.fixture(scope="session")
def kitti_descriptors(find_real_data, build_shared_path):
    """The similarity descriptor of each KITTI image, by file name. Decoding the images takes 30 s."""
    image_paths = find_real_data("kitti/training/image_2").iterdir()

    def write_descriptors(path):
        descriptors = {image.name: compute_descriptor(read_image(image)) for image in image_paths}
        path.write_bytes(pickle.dumps(descriptors))

    return pickle.loads(build_shared_path("kitti-descriptors", write_descriptors).read_bytes())


@pytest.fixture
def checkpoint_every_step(monkeypatch):
    monkeypatch.setattr("kerbsight.training.checkpointing.CHECKPOINT_INTERVAL_SECONDS", 0)


@pytest.fixture
def fake_clock(monkeypatch):
    """Make `time.monotonic` advance by one second per training step, and not otherwise."""
    now, step = [0.0], Trainer._run_step

    def run_timed_step(self, batch):
        now[0] += 1
        return step(self, batch)

    monkeypatch.setattr(Trainer, "_run_step", run_timed_step)
    monkeypatch.setattr("time.monotonic", lambda: now[0])
