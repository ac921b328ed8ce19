import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import kerbsight
from kerbsight.callbacks import Callback, TensorBoardCallback
from support import TINY_SETTINGS


class Recorder(Callback):
    def __init__(self):
        self.steps, self.validations, self.trials, self.results = {}, {}, {}, []

    def on_step_end(self, step, metrics):
        self.steps[step] = metrics

    def on_validation_end(self, step, map):
        self.validations[step] = map

    def on_trial_end(self, number, settings, score):
        self.trials[number] = (settings, score)

    def on_run_end(self, result):
        self.results.append(result)


@pytest.fixture(scope="module")
def observed_run(synthetic_dataset, tmp_path_factory):
    directory, recorder = tmp_path_factory.mktemp("observed"), Recorder()
    result = kerbsight.tune(
        synthetic_dataset,
        out=directory / "run",
        epochs=1,
        batch=8,
        threads=1,
        settings=TINY_SETTINGS | {"search.budget": 2},
        callbacks=[recorder, TensorBoardCallback(directory / "logs")],
    )
    return result, recorder, directory / "logs"


def test_each_step_of_the_final_training_is_reported(observed_run):
    _, recorder, _ = observed_run
    assert list(recorder.steps) == [1, 2, 3]
    assert recorder.steps[3].keys() == {"epoch", "lr", "loss/class", "loss/box"}


def test_the_initial_and_final_weights_are_validated(observed_run):
    result, recorder, _ = observed_run
    assert list(recorder.validations) == [0, result["steps"]]


def test_each_trial_is_reported(observed_run):
    result, recorder, _ = observed_run
    trials = result["search"]["trials"]
    assert recorder.trials == {trial["number"]: (trial["settings"], trial["score"]) for trial in trials}


def test_the_result_is_reported_once(observed_run):
    result, recorder, _ = observed_run
    assert recorder.results == [result]


def test_tensorboard_reads_the_losses(observed_run):
    _, recorder, log_directory = observed_run
    events = EventAccumulator(str(log_directory)).Reload().Scalars("loss/box")
    expected = {step: metrics["loss/box"] for step, metrics in recorder.steps.items()}
    assert {event.step: event.value for event in events} == pytest.approx(expected)
