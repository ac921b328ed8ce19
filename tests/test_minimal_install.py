"""Environments that contain only the named packages, linked from this one so that nothing is downloaded."""

import json
import os
import re
import subprocess
import sys
import tomllib
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement

import kerbsight
from kerbsight.cli.messages import PACKAGES_BY_EXTRA
from kerbsight.utils.image_io import read_image, resize_longest_side

ROOT = Path(__file__).parent.parent
REQUIREMENTS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]


def link_packages(requirements, directory):
    for requirement in map(Requirement, requirements):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            package = distribution(requirement.name)
            for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
                if not (directory / name).exists():
                    (directory / name).symlink_to(package.locate_file(name))
            link_packages(package.requires or [], directory)


def run_isolated_python(directory, *arguments):
    command = [sys.executable, "-S", *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(directory), "ORT_DISABLE_TELEMETRY": "1"}
    (directory / "work").mkdir(exist_ok=True)
    return subprocess.run(command, cwd=directory / "work", env=environment, capture_output=True, text=True)


@pytest.fixture(scope="module")
def minimal_install(tmp_path_factory):
    directory = tmp_path_factory.mktemp("minimal")
    link_packages(REQUIREMENTS, directory)
    (directory / "kerbsight").symlink_to(Path(kerbsight.__file__).parent)
    return directory


def test_the_plain_install_has_no_training_package(minimal_install):
    assert not [name for name in PACKAGES_BY_EXTRA["train"] if (minimal_install / name).exists()]


def test_inference_commands_run_without_torch(synthetic_dataset, one_epoch_run, minimal_install):
    for command in (
        ["detect", synthetic_dataset / "training/image_2", "--model"],
        ["eval", synthetic_dataset, "--model"],
        ["bench"],
    ):
        result = run_isolated_python(minimal_install, "-m", "kerbsight", *command, one_epoch_run, "--json")
        assert json.loads(result.stdout)["frames"], result.stderr


def test_train_without_torch_names_the_extra(synthetic_dataset, minimal_install):
    result = run_isolated_python(minimal_install, "-m", "kerbsight", "train", synthetic_dataset)
    assert re.fullmatch(r"error: this needs \w+, .* pip install 'kerbsight\[train\]'\n", result.stderr)


def test_the_documented_numpy_example_matches_the_predictor(synthetic_dataset, converged_run, tmp_path):
    link_packages(["onnxruntime", "numpy"], tmp_path)
    predictor = kerbsight.load(converged_run).with_settings(vote=False)
    image = resize_longest_side(
        read_image(synthetic_dataset / "training/image_2/000000.jpg"), predictor.metadata.input_size
    )
    np.save(tmp_path / "image.npy", image)
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/export.md").read_text("utf-8"), re.S)[1]
    example = example.replace("runs/tuned", converged_run.as_posix())
    example += "print(json.dumps([(name, box.tolist()) for name, _, box in detect(np.load('../image.npy'))]))"
    names, boxes = zip(*json.loads(run_isolated_python(tmp_path, "-c", example).stdout), strict=True)
    detections = predictor(image)
    assert list(names) == detections.names
    assert np.clip(boxes, 0, image.shape[1::-1] * 2) == pytest.approx(detections.boxes, abs=0.01)
