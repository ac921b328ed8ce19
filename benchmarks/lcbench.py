"""Tuning problems from YAHPO Gym's surrogate of LCBench (Zimmer et al., 2021; Pfisterer et al., 2022)."""

import json
import math
import os
from functools import cache
from typing import Any

import numpy as np
from measure import get_data_path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

EPOCHS = 52
INPUTS = ("batch_size", "learning_rate", "momentum", "weight_decay", "num_layers", "max_units", "max_dropout")
SECOND_PREFIX = "second_"
SPACES = ("centred", "off-centre", "12 settings")
TASK_SPLITS = ("development", "report")
"""Alternate OpenML tasks: those used to develop the search, and those whose results are published."""


def list_task_ids(split: str) -> list[str]:
    return _get_task_ids()[TASK_SPLITS.index(split) :: 2]


class Problem:
    """The objective of one OpenML task, with its search `space` and `defaults`.

    In the space `off-centre`, each default is 10% of its range from a random bound. In `12 settings`, the
    score is the mean accuracy of two networks, and the second has five separate settings.
    """

    def __init__(self, task_id: str, space_name: str, seed: int) -> None:
        self._task_id, self._has_second_network = task_id, space_name == "12 settings"
        self.space = {name: _build_parameter_spec(name) for name in INPUTS}
        if self._has_second_network:
            names = [name for name in INPUTS if name not in ("momentum", "weight_decay")]
            self.space |= {SECOND_PREFIX + name: _build_parameter_spec(name) for name in names}
        if space_name == "off-centre":
            rng = np.random.default_rng([int(task_id), seed])
            for spec in self.space.values():
                bounds, fraction = [spec["low"], spec["high"]], float(rng.choice([0.1, 0.9]))
                bounds = [math.log(bound) for bound in bounds] if spec["log"] else bounds
                value = bounds[0] + fraction * (bounds[1] - bounds[0])
                value = math.exp(value) if spec["log"] else value
                spec["default"] = round(value) if isinstance(spec["low"], int) else value
        self.defaults = {name: spec["default"] for name, spec in self.space.items()}

    def __call__(self, settings: dict[str, Any], epochs: int) -> float:
        """Return the validation accuracy in percent."""
        first_accuracy = _predict_accuracy(self._task_id, [epochs, *(settings[name] for name in INPUTS)])
        if not self._has_second_network:
            return first_accuracy
        second_inputs = [settings.get(SECOND_PREFIX + name, self.defaults[name]) for name in INPUTS]
        task_ids = _get_task_ids()
        second_task_id = task_ids[task_ids.index(self._task_id) - 2]
        return (first_accuracy + _predict_accuracy(second_task_id, [epochs, *second_inputs])) / 2


@cache
def _read_json(name: str) -> Any:
    return json.loads((get_data_path("lcbench") / name).read_text())


def _get_hyperparameter(name: str) -> dict[str, Any]:
    return next(
        entry for entry in _read_json("config_space.json")["hyperparameters"] if entry["name"] == name
    )


def _get_task_ids() -> list[str]:
    return _get_hyperparameter("OpenML_task_id")["choices"]


def _build_parameter_spec(name: str) -> dict[str, Any]:
    entry = _get_hyperparameter(name)
    return {"low": entry["lower"], "high": entry["upper"], "default": entry["default"], "log": entry["log"]}


def _predict_accuracy(task_id: str, inputs: list[float]) -> float:
    task_code = _read_json("encoding.json")["OpenML_task_id"][task_id]
    feed = {"x_cat": np.array([[task_code]], np.int32), "x_cont": np.array([inputs], np.float32)}
    return float(_load_session().run(None, feed)[0][0, 1])


@cache
def _load_session() -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(get_data_path("lcbench") / "model.onnx", options)
