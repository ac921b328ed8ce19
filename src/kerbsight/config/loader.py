"""Loading and validating Settings from a model's defaults, a YAML file and overrides.

Flat settings are keyed by dotted path, so that `|` merges them.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from pydantic import TypeAdapter, ValidationError

from kerbsight.config.presets import MODELS
from kerbsight.config.schema import CategoricalChoices, NumericRange, ParameterSpec, Settings, SettingsSection
from kerbsight.utils import limits
from kerbsight.utils.errors import KerbsightError, create_unknown_name_error
from kerbsight.utils.file_io import PathLike, read_text
from kerbsight.utils.parsing import parse_yaml

FlatSettings = dict[str, Any]


class SettingError(KerbsightError):
    """An invalid or unknown setting. `path` is its dotted path."""

    def __init__(self, path: str, message: object) -> None:
        super().__init__(message)
        self.path = path


def flatten_sections(nested: Mapping[Any, Any]) -> FlatSettings:
    """Return `nested` keyed by dotted path. A setting's value is not flattened, even if it is a mapping."""
    flat_settings: FlatSettings = {}
    for key, value in nested.items():
        if isinstance(value, Mapping) and "." not in str(key):
            flat_settings |= {f"{key}.{name}": inner for name, inner in value.items()}
        else:
            flat_settings["model.name" if key == "model" else str(key)] = value
    return flat_settings


def nest_sections(flat_settings: FlatSettings) -> dict[str, Any]:
    """Return the inverse of `flatten_sections`."""
    nested: dict[str, Any] = {}
    for path, value in flat_settings.items():
        section, _, name = path.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[name] = value
    return nested


def flatten_settings(settings: Settings) -> FlatSettings:
    return flatten_sections(settings.model_dump(mode="json"))


@contextmanager
def open_user_settings(
    config: PathLike | None, overrides: Mapping[str, Any] | None
) -> Iterator[FlatSettings]:
    """Yield the settings in `config`, updated with `overrides`.

    A SettingError that the file causes inside the block is re-raised with the file name and line.
    """
    expected = "settings as 'name: value' lines"
    content, lines = _read_flat_settings(Path(config), expected) if config else ({}, {})
    flat_overrides = flatten_sections(overrides or {})
    try:
        yield content | flat_overrides
    except SettingError as error:
        if error.path in flat_overrides or error.path not in lines:
            raise
        raise KerbsightError(f"{config}:{lines[error.path]}: {error}") from None


def read_search_space(path: Path) -> dict[str, Any]:
    """Return the range or choices of each setting in a search space file, by dotted path."""
    space, lines = _read_flat_settings(path, "lines such as 'train.lr: {low: 0.001, high: 0.01, log: true}'")
    if not space:
        raise KerbsightError(f"{path}:1: names no setting")
    for name, spec in space.items():
        try:
            parse_parameter_spec(name, spec)
        except KerbsightError as error:
            raise KerbsightError(f"{path}:{lines.get(name, 1)}: {error}") from None
    return space


def parse_parameter_spec(name: str, spec: Any) -> NumericRange | CategoricalChoices:
    """Return the validated range or choices of the parameter `name`."""
    try:
        return TypeAdapter(ParameterSpec).validate_python(spec)
    except ValidationError as error:
        detail = error.errors()[0]
        field = " ".join(map(str, (name, *detail["loc"][1:2])))
        raise KerbsightError(f"{field}: {detail['msg'].removeprefix('Value error, ')}") from None


def parse_assignments(assignments: Iterable[str]) -> FlatSettings:
    """Return the flat settings for assignments such as `train.lr=0.001`. Values are parsed as YAML."""
    flat_settings: FlatSettings = {}
    for assignment in assignments:
        path, separator, value = assignment.partition("=")
        if not separator:
            raise KerbsightError(f"`settings` {assignment}: expected NAME=VALUE, such as train.lr=0.001")
        flat_settings |= flatten_sections({path.strip(): parse_yaml(value, f"`settings` {path}")})
    return flat_settings


def resolve_settings(overrides: FlatSettings) -> Settings:
    """Return the defaults of the model `overrides["model.name"]`, updated with `overrides` and validated."""
    name = str(overrides["model.name"])
    if name not in MODELS:
        raise SettingError("model.name", create_unknown_name_error("model", name, MODELS))
    settings_type, defaults = MODELS[name]
    return _validate_settings(settings_type, defaults | overrides)


def override_settings[AnySettings: Settings](settings: AnySettings, overrides: FlatSettings) -> AnySettings:
    """Return a validated copy of `settings`, updated with `overrides`."""
    return _validate_settings(type(settings), flatten_settings(settings) | overrides)


def _validate_settings[AnySettings: Settings](
    settings_type: type[AnySettings], flat_settings: FlatSettings
) -> AnySettings:
    known_paths = list(_iter_setting_paths(settings_type))
    for path in flat_settings:
        if path not in known_paths:
            raise SettingError(
                path, create_unknown_name_error(f"{flat_settings['model.name']} setting", path, known_paths)
            )
    try:
        return settings_type.model_validate(nest_sections(flat_settings))
    except ValidationError as error:
        detail = error.errors()[0]
        path, location = (".".join(map(str, parts)) for parts in (detail["loc"][:2], detail["loc"]))
        reason = detail["msg"].removeprefix("Value error, ")
        raise SettingError(path, f"setting {location} = {detail['input']!r:.80}: {reason}") from None


def _iter_setting_paths(settings_type: type[Settings]) -> Iterable[str]:
    for name, field in settings_type.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, SettingsSection):
            yield from (f"{name}.{inner}" for inner in field.annotation.model_fields)
        else:
            yield name


def _read_flat_settings(path: Path, expected: str) -> tuple[FlatSettings, dict[str, int]]:
    """Return a YAML file's values and line numbers, by dotted path."""
    text = read_text(path, limits.MAX_IMAGE_LABEL_BYTES)
    content = parse_yaml(text, path)
    if not isinstance(content, dict | None):
        raise KerbsightError(f"{path}:1: expected {expected}")
    lines = _find_key_lines(yaml.compose(text, yaml.SafeLoader), str(path))
    # YAML reads a section whose lines are all commented out as null.
    sections = {
        name.rpartition(".")[0]
        for settings_type, _ in MODELS.values()
        for name in _iter_setting_paths(settings_type)
    } - {""}
    non_empty = {
        key: value for key, value in (content or {}).items() if not (value is None and key in sections)
    }
    return flatten_sections(non_empty), flatten_sections(lines)


def _find_key_lines(node: yaml.Node | None, source: str, section: str = "") -> dict[str, int]:
    """Return the line of each section and setting. Reject duplicate keys, which YAML silently overwrites."""
    lines: dict[str, int] = {}
    for key, value in node.value if isinstance(node, yaml.MappingNode) else []:
        path, line = f"{section}{key.value}", key.start_mark.line + 1
        if path in lines:
            raise KerbsightError(f"{source}:{line}: '{path}' was already set on line {lines[path]}")
        lines |= {path: line} | ({} if section else _find_key_lines(value, source, f"{path}."))
    return lines
