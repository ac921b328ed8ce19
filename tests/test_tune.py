from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.stats import ttest_rel

import kerbsight
from kerbsight import KerbsightError
from kerbsight.config.loader import flatten_settings, override_settings, resolve_settings
from kerbsight.config.presets import PRESETS
from kerbsight.data.formats.registry import load_dataset
from kerbsight.data.loading.batch_loader import BatchLoader
from kerbsight.data.splits import split_by_sequence
from kerbsight.evaluation.evaluator import Evaluation
from kerbsight.evaluation.protocols.registry import SELECTION_PROTOCOL
from kerbsight.hpo.history import Trial
from kerbsight.inference.predictor import Predictor
from kerbsight.models.registry import build_detector
from kerbsight.pipelines.options import TrainOptions
from kerbsight.reporting.search_gain import describe_search_gain
from kerbsight.structures.class_map import ClassMap
from kerbsight.training.checkpointing import Checkpointer
from kerbsight.training.trainer import Trainer, TrainingBudget
from kerbsight.training.weight_init import create_initial_weights
from kerbsight.tuning.extrapolation import extrapolate_settings
from kerbsight.tuning.gain import estimate_gain
from kerbsight.tuning.objective import Objective
from kerbsight.tuning.trial_runner import TIMING_STEP_COUNT
from support import TINY_SETTINGS, make_detections, make_sample, make_training_image

SMALL_SEARCH = TINY_SETTINGS | {"search.budget": 3}
IMAGES = [make_training_image((96, 64), (0, (8, 20, 44, 44)), (1, (64, 12, 76, 48)), (0, (20, 50, 30, 60)))]


@pytest.fixture
def scored_by_weights(monkeypatch):
    """A few steps do not change AP, so a trial's score is a digest of its weights."""

    def compute_digest(self, predictor, samples):
        return 1000 * float(predictor.backend(IMAGES[0].load_pixels()[None])[1].mean())

    monkeypatch.setattr(Objective, "compute_score", compute_digest)


def run_tuning(data, out, settings=None, **options):
    return kerbsight.tune(
        data, out=out, threads=1, device="cpu", settings=SMALL_SEARCH | (settings or {}), **options
    )


def test_trials_are_scored_on_held_out_training_sequences(synthetic_dataset, tmp_path, monkeypatch):
    trained_on, scored_on = [], []
    build_trainer, predict_samples = Checkpointer.build_trainer, Predictor.predict_samples

    def record_training(self, data, settings, samples, start_stage):
        trained_on.append({sample.sequence_id for sample in samples})
        return build_trainer(self, data, settings, samples, start_stage)

    def record_scoring(self, samples, *arguments):
        scored_on.append({sample.sequence_id for sample in samples})
        return predict_samples(self, samples, *arguments)

    monkeypatch.setattr(Checkpointer, "build_trainer", record_training)
    monkeypatch.setattr(Predictor, "predict_samples", record_scoring)
    result = run_tuning(synthetic_dataset, tmp_path, epochs=0.3, method="tpe")
    assert len(result["search"]["trials"]) == 3
    assert not result["search"]["shared_checkpoint"]
    # The final training's validation curve is scored between the trials and the final score.
    (*trial_sequences, all_sequences), selections, val = trained_on, scored_on[:3], scored_on[-1]
    assert val == {"drive_0004", "drive_0009"} and val.isdisjoint(all_sequences)
    for sequences, selection in zip(trial_sequences, selections, strict=True):
        assert selection and selection == all_sequences - sequences


def test_an_interrupted_search_resumes_to_the_same_result(
    synthetic_dataset, tmp_path, monkeypatch, scored_by_weights
):
    expected = run_tuning(synthetic_dataset, tmp_path / "uninterrupted", epochs=0.5)["search"]
    score, calls = Objective.compute_score, []

    def score_or_interrupt(*arguments):
        calls.append(arguments)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return score(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Objective, "compute_score", score_or_interrupt)
        run_tuning(synthetic_dataset, tmp_path / "run", epochs=0.5)
    assert run_tuning(synthetic_dataset, tmp_path / "run", resume=True)["search"] == expected
    best_settings = flatten_settings(TrainOptions(config=tmp_path / "run/best.yaml").resolve_settings())
    assert best_settings.items() >= expected["best"]["settings"].items()
    assert sum(expected["importances"].values()) == pytest.approx(1)
    assert "train.lr" in (tmp_path / "run/search-importance.svg").read_text()


def test_the_best_trial_continues_for_the_remaining_time(
    synthetic_dataset, tmp_path, monkeypatch, fake_clock, scored_by_weights
):
    starts, build_trainer = [], Checkpointer.build_trainer
    monkeypatch.setattr(
        Checkpointer,
        "build_trainer",
        lambda *arguments: starts.append(arguments[-1]) or build_trainer(*arguments),
    )
    result = run_tuning(synthetic_dataset, tmp_path, {"search.budget": 5}, time="100s")
    search = result["search"]
    steps = [trial["steps"] for trial in search["trials"]]
    assert len(steps) > 3 and min(steps) < steps[0] == search["best"]["steps"]
    assert starts[-1] == f"trial-{search['best']['number']}"
    assert TIMING_STEP_COUNT + sum(steps) + result["steps"] == result["seconds"] == 100


def test_a_mixed_space_is_searched_within_the_time_budget(
    synthetic_dataset, tmp_path, fake_clock, scored_by_weights
):
    (tmp_path / "space.yaml").write_text(
        "train.lr: {low: 1e-4, high: 0.1, log: true, default: 0.002}\n"
        "loss:\n  positives: {low: 1, high: 20}\n"
        "train.optimizer: {choices: [sgd, adamw]}\n"
    )
    result = run_tuning(
        synthetic_dataset,
        tmp_path / "run",
        {"search.budget": 6},
        time="30s",
        space=tmp_path / "space.yaml",
        method="gwo",
    )
    trial_settings = [trial["settings"] for trial in result["search"]["trials"]]
    assert trial_settings[0] == {"train.lr": 0.002, "loss.positives": 9, "train.optimizer": "muon"}
    for name, default in trial_settings[0].items():
        assert len({values[name] for values in trial_settings}) > 1 and {
            type(values[name]) for values in trial_settings
        } == {type(default)}
    assert result["seconds"] == pytest.approx(30, rel=0.05)


def test_a_short_budget_uses_a_shared_checkpoint(
    synthetic_dataset, tmp_path, capsys, fake_clock, scored_by_weights
):
    result = run_tuning(synthetic_dataset, tmp_path, {"search.budget": 4}, time="60s", method="mwoa")
    trials = result["search"]["trials"]
    assert "shared, partly trained checkpoint" in capsys.readouterr().err
    assert len({trial["score"] for trial in trials}) > 3
    assert len({trial["steps"] for trial in trials}) == 1
    assert result["seconds"] == pytest.approx(60, rel=0.05)


@pytest.mark.parametrize(
    ("default_score", "best_lr", "expected_lr"),
    [
        (39, 0.01, 0.001),
        (30, 0.01, 0.01 / 8**0.32),
        (30, 0.0015, 0.001),
        (30, 0.0005, 0.0005),
        (None, 1e-4, 1e-4),
    ],
)
def test_the_learning_rate_is_extrapolated_only_from_a_significant_gain(default_score, best_lr, expected_lr):
    default = Trial(0, {"train.lr": 0.001, "model.channels": 8}, default_score, 9)
    best = Trial(1, {"train.lr": best_lr, "model.channels": 16}, 40, 9)
    surrogate = SimpleNamespace(revert_insignificant_changes=lambda settings, names: settings)
    assert extrapolate_settings(best, default, surrogate) == {
        "train.lr": pytest.approx(expected_lr),
        "model.channels": 16,
    }


def test_repeated_settings_are_not_trained_again(synthetic_dataset, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(Objective, "compute_score", lambda *arguments: calls.append(arguments) or len(calls))
    swarm = {"search.population": 3, "search.budget": 6}
    trials = run_tuning(synthetic_dataset, tmp_path, swarm, epochs=0.1, method="gwo")["search"]["trials"]
    assert [trial["score"] for trial in trials] == [1, 2, 3, 4, 4, 4]


def test_a_recall_objective_stores_its_threshold(unseen_dataset, converged_run, tmp_path):
    options = {"model": converged_run, "epochs": 0.1, "settings": {"search.budget": 1}}
    result = kerbsight.tune(unseen_dataset, out=tmp_path, objective="recall:car@0.5", **options)
    predictor = kerbsight.load(tmp_path / "model.onnx")
    class_map = predictor.metadata.class_map
    assert predictor.metadata.held_out_share and list(predictor.settings.class_confidence) == ["Car"]
    selection = split_by_sequence(load_dataset(unseen_dataset).get_split("train"), class_map, 0.15).holdout
    evaluation = Evaluation(SELECTION_PROTOCOL, selection, predictor.predict_samples(selection), class_map)
    cars = evaluation.match_results["Car"]
    assert cars.is_true_positive.sum() > 0
    assert (cars.is_evaluated & ~cars.is_true_positive).sum() <= 0.5 * len(selection)
    assert result["search"]["best"]["score"] > 0


def test_the_real_objective_replaces_a_harmful_learning_rate(
    synthetic_dataset, unseen_dataset, converged_run, tmp_path
):
    settings = {"train.lr": 0.3, "train.warmup_epochs": 0, "train.batch": 8, "search.budget": 2}
    options = {"model": converged_run, "epochs": 1, "threads": 1, "device": "cpu", "settings": settings}
    search = kerbsight.tune(
        unseen_dataset, out=tmp_path, space={"train.lr": {"choices": [0.3, 1e-4]}}, **options
    )["search"]
    assert search["best"]["settings"] == {"train.lr": 1e-4}
    assert search["best"]["score"] > search["trials"][0]["score"] + 20
    assert (
        search["gain"]["value"] > 20 and "over the initial settings" in (tmp_path / "report.html").read_text()
    )
    assert kerbsight.eval(synthetic_dataset, tmp_path, split="train", protocol="paper", threads=1)["map"] > 20


def test_a_latency_limit_searches_only_feasible_architectures(
    synthetic_dataset, tmp_path, monkeypatch, scored_by_weights
):
    def compute_latency(predictor, size, image):
        assert type(predictor.backend).__name__ == "OpenVinoBackend"
        return size * predictor.metadata.model["channels"] / 100

    monkeypatch.setattr("kerbsight.tuning.latency_constraint._measure_latency_ms", compute_latency)
    search = run_tuning(
        synthetic_dataset, tmp_path, {"search.budget": 6}, epochs=0.1, max_latency="12ms", backend="openvino"
    )["search"]
    architectures = {
        (trial["settings"]["model.channels"], trial["settings"]["model.input_size"])
        for trial in search["trials"]
    }
    assert len(architectures) > 1 and all(width * size <= 1200 for width, size in architectures)
    for key in ("milliseconds", "score"):
        assert [row[key] for row in search["front"]] == sorted({row[key] for row in search["front"]})
    metadata, best = kerbsight.load(tmp_path / "model.safetensors").metadata, search["best"]["settings"]
    assert (metadata.model["channels"], metadata.input_size) == (
        best["model.channels"],
        best["model.input_size"],
    )
    assert "Accuracy against latency" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"space": {"train.lrr": {"low": 0, "high": 1}}}, "nearest is 'train.lr'"),
        ({"space": {"detect.confidence": {"low": 0, "high": 1}}}, "detect.confidence"),
        ({"space": {"train.momentum": {"low": 0.5, "high": 2}}}, "train.momentum = 2"),
        ({"space": {"model.channels": {"low": 8, "high": 32}}}, "list them as choices"),
        ({"space": "\ntrain.lr: {low: 1, high: 0.1}"}, "space.yaml:2: train.lr: low must be below high"),
        ({"objective": "ap:Cyclst"}, "nearest is 'Cyclist'"),
        ({"objective": "recall:Car"}, "recall:CLASS@RATE"),
        ({"backend": "openvino"}, "no effect without `max_latency`"),
        ({"max_latency": "fast"}, "max_latency"),
        ({"max_latency": "0.001ms"}, "the fastest takes"),
        ({"objective": "ap:Tram", "settings": {"data.classes": ["Car", "Tram"]}}, "set has no Tram"),
    ],
)
def test_an_invalid_search_leaves_no_run(synthetic_dataset, tmp_path, options, message):
    if isinstance(options.get("space"), str):
        (tmp_path / "space.yaml").write_text(options["space"])
        options = {"space": tmp_path / "space.yaml"}
    with pytest.raises(KerbsightError, match=message):
        run_tuning(synthetic_dataset, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "overrides",
    [
        {"model.name": "kerb-n"} | TINY_SETTINGS,
        PRESETS["wog-yolo"] | {"model.width": 0.125, "train.batch": 2, "train.warmup_epochs": 15},
    ],
    ids=["default", "wog-yolo"],
)
def test_every_searched_setting_changes_the_weights(overrides):
    defaults = resolve_settings(overrides)
    initial_weights = create_initial_weights(defaults, "ab", IMAGES)

    def train_weights(settings):
        detector = build_detector(settings, 2, initial_weights)
        Trainer(detector, BatchLoader(IMAGES, settings), settings.train, torch.device("cpu")).fit(
            TrainingBudget(max_steps=3)
        )
        return torch.cat([weight.flatten() for weight in detector.parameters()])

    default_weights = train_weights(defaults)
    for path, spec in defaults.search.space.items():
        assert not torch.equal(
            train_weights(override_settings(defaults, {path: 0.9 * spec.high})), default_weights
        ), path


def evaluate_hits(hits):
    """Return an evaluation of one object per image, which is detected where `hits` is true."""
    box = (0, 0, 50, 50)
    samples = [make_sample(("cone", box), name=str(index)) for index in range(len(hits))]
    detections = [make_detections(("cone", box, 0.9))[np.array([hit])] for hit in hits]
    return Evaluation(SELECTION_PROTOCOL, samples, detections, ClassMap(("cone",)))


@pytest.mark.parametrize(("gained_count", "verdict"), [(1, "No significant gain"), (8, "Gain")])
def test_the_gain_has_the_interval_of_a_paired_t_test(gained_count, verdict):
    best_hits, baseline_hits = np.arange(10) <= gained_count, np.arange(10) == 0
    gain = estimate_gain(evaluate_hits(best_hits), evaluate_hits(baseline_hits), lambda e: e.metrics["map"])
    expected = ttest_rel(100.0 * best_hits, 100.0 * baseline_hits).confidence_interval()
    assert gain["value"] == pytest.approx(10 * gained_count)
    assert gain["interval"] == pytest.approx(list(expected))
    assert describe_search_gain({"best": {"number": 3}, "gain": gain}).startswith(verdict)
