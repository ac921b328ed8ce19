import pytest

from kerbsight import KerbsightError
from kerbsight.config.loader import parse_assignments
from kerbsight.pipelines.options import TrainOptions


def resolve_options(**options):
    return TrainOptions(**options).resolve_settings()


def test_precedence_is_options_then_settings_then_config_then_preset(tmp_path):
    file = tmp_path / "settings.yaml"
    file.write_bytes(b"\xef\xbb\xbftrain:\r\n  lr: 1e-3\r\n  batch: 2\r\n  epochs: 2\r\n")
    overrides = parse_assignments(["train.batch=3", "train.epochs=3"])
    resolved = resolve_options(preset="wog-yolo", model="gyolo-n", config=file, settings=overrides, epochs=4)
    train = resolved.train
    assert (train.optimizer, train.lr, train.batch, train.epochs) == ("sgd", 0.001, 3, 4)
    assert resolved.model.width == 0.25


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"settings": {"train.bach": 1}}, "nearest is 'train.batch'"),
        ({"settings": {"lr": 1}}, "nearest is 'train.lr'"),
        ({"settings": {"model.fourth_head": False}}, "unknown kerb-n setting"),
        ({"settings": {"train.lr": -1}}, "train.lr = -1"),
        ({"model": "gyolo_s"}, "nearest is 'gyolo-s'"),
        ({"preset": "wog"}, "nearest is 'wog-yolo'"),
        ({"time": "10"}, "with its unit"),
        ({"time": "0s"}, "greater than 0"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(KerbsightError, match=message):
        resolve_options(**options)


@pytest.mark.parametrize(("text", "seconds"), [("90s", 90), ("10m", 600), ("1h30m", 5400), ("1.5 H", 5400)])
def test_a_duration_is_parsed_to_seconds(text, seconds):
    assert resolve_options(time=text).train.time == seconds


@pytest.mark.parametrize(
    "last_line",
    [" batch: 2", "  bach: 2", "  batch: many", "  lr: 2", "train: {}", "model: x", "seed:", "agument:"],
)
def test_an_error_in_a_config_file_names_its_line(tmp_path, last_line):
    (tmp_path / "bad.yaml").write_text(f"train:\n  lr: 1\n{last_line}\n")
    with pytest.raises(KerbsightError, match=r"bad\.yaml:3"):
        resolve_options(config=tmp_path / "bad.yaml")


def test_an_empty_section_changes_nothing(tmp_path):
    (tmp_path / "settings.yaml").write_text("model:\n  # name: gyolo-n\ntrain:\n  batch: 2\naugment:\n")
    assert resolve_options(config=tmp_path / "settings.yaml") == resolve_options(settings={"train.batch": 2})


def test_the_papers_search_has_twelve_settings_and_55_trials():
    search = resolve_options(preset="wog-yolo").search
    assert (len(search.space), search.population, search.iterations, search.fitness) == (12, 5, 10, "paper")
