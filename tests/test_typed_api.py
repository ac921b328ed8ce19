import inspect
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from typing import is_typeddict

import pytest

import kerbsight

PUBLIC_FUNCTIONS = [name for name in dir(kerbsight) if name.islower() and not name.startswith("_")]
# Only the modules that `train`'s signature needs are analyzed.
MYPY_CONFIG = f"""
[mypy]
mypy_path = {Path(kerbsight.__file__).parent.parent}
no_site_packages = true
ignore_missing_imports = true
follow_imports = skip
[mypy-kerbsight,kerbsight.pipelines.train,kerbsight.evaluation.summary]
follow_imports = silent
"""
USER_PROGRAM = """import kerbsight
score: float = kerbsight.train("data", time="10m")["map"]
kerbsight.trian("data")
kerbsight.train("data", tiem="10m")
kerbsight.train("data")["mpa"]
"""


def test_mypy_rejects_only_the_misspelled_calls(tmp_path):
    (tmp_path / "mypy.ini").write_text(MYPY_CONFIG)
    (tmp_path / "program.py").write_text(USER_PROGRAM)
    command = [sys.executable, "-m", "mypy", "program.py"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    errors = re.findall(r"^(.+): error: .*\[(.+)\]$", process.stdout, re.M)
    assert errors == [
        ("program.py:3", "attr-defined"),
        ("program.py:4", "call-arg"),
        ("program.py:5", "typeddict-item"),
    ], process.stdout + process.stderr


@pytest.mark.parametrize("name", PUBLIC_FUNCTIONS)
def test_public_function_has_explicit_keywords(name):
    assert inspect.getfullargspec(getattr(kerbsight, name)).varkw is None


@pytest.mark.parametrize("name", PUBLIC_FUNCTIONS)
def test_result_type_is_exported(name):
    result_type = getattr(kerbsight, name).__annotations__["return"]
    assert getattr(kerbsight, result_type.__name__) is result_type


@pytest.mark.parametrize("name", ["Callback", "TensorBoardCallback", "Detections", "KerbsightError"])
def test_class_is_exported(name):
    assert getattr(kerbsight, name).__name__ == name


def test_eval_is_an_alias_of_evaluate():
    assert kerbsight.eval is kerbsight.evaluate


def test_version_is_the_installed_version():
    assert kerbsight.__version__ == version("kerbsight")


def test_unknown_name_raises_attribute_error():
    assert not hasattr(kerbsight, "trian")


def assert_keys_match(result, result_type):
    assert is_typeddict(result_type)
    assert result_type.__required_keys__ <= result.keys() <= result_type.__annotations__.keys()


@pytest.mark.parametrize("protocol", ["kitti", "coco", "paper", "voc"])
def test_evaluate_returns_the_declared_keys(synthetic_dataset, one_epoch_run, protocol):
    result = kerbsight.evaluate(synthetic_dataset, one_epoch_run, protocol=protocol, recall=0.5)
    assert_keys_match(result, kerbsight.EvaluateResult)


def test_bench_returns_the_declared_keys(one_epoch_run):
    assert_keys_match(kerbsight.bench(one_epoch_run, frames=1), kerbsight.BenchResult)


def test_check_returns_the_declared_keys_without_readable_images(writable_dataset):
    for path in writable_dataset.rglob("*.jpg"):
        path.write_bytes(b"not an image")
    result = kerbsight.check(writable_dataset)
    assert_keys_match(result, kerbsight.CheckResult)
    assert result["band"] is None
