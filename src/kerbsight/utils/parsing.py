"""JSON, YAML and XML parsing within the input limits, with line numbers in errors."""

import json
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

import yaml

from kerbsight.utils import limits
from kerbsight.utils.errors import FileError
from kerbsight.utils.file_io import read_bytes, read_text

TOO_DEEP_MESSAGE = f"nested more than {limits.MAX_NESTING_DEPTH} deep"
TOO_MANY_ALIASES_MESSAGE = f"more than {limits.MAX_YAML_ALIASES} aliases"


def read_json(path: Path) -> Any:
    return parse_json(read_text(path), path)


def parse_json(text: str, path: Path, first_line: int = 1) -> Any:
    """Return the value of `text`, which starts at `first_line` of `path`."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise FileError(path, first_line + error.lineno - 1, f"not valid JSON: {error.msg}") from None
    except RecursionError:
        raise FileError(path, None, TOO_DEEP_MESSAGE) from None
    except ValueError:
        raise FileError(path, None, "not valid JSON: a number is too long") from None


def parse_yaml(text: str, source: Path | str, loader: Any = yaml.SafeLoader) -> Any:
    """Return the value of `text`. `source` names it in errors."""
    try:
        depth = alias_count = 0
        for event in yaml.parse(text, loader):
            if isinstance(event, yaml.CollectionStartEvent):
                depth += 1
            elif isinstance(event, yaml.CollectionEndEvent):
                depth -= 1
            elif isinstance(event, yaml.AliasEvent):
                alias_count += 1
            if depth > limits.MAX_NESTING_DEPTH or alias_count > limits.MAX_YAML_ALIASES:
                reason = TOO_DEEP_MESSAGE if depth > limits.MAX_NESTING_DEPTH else TOO_MANY_ALIASES_MESSAGE
                raise FileError(source, event.start_mark.line + 1 if event.start_mark else None, reason)
        return yaml.load(text, loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise FileError(source, line, f"not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise FileError(source, None, f"not valid YAML: {str(error).splitlines()[0]}") from None


class XmlElement(Element):
    line = 0

    def find_all(self, path: str) -> list[XmlElement]:
        return self.findall(path)  # type: ignore[return-value]

    def get_text(self, path: str) -> str:
        return self.findtext(path, "").strip()


def read_xml(path: Path, limit: int) -> XmlElement:
    """Return the root element, with lowercase tags. Entity declarations are rejected, never expanded."""
    parser, builder, depth = expat.ParserCreate(), TreeBuilder(XmlElement), 0

    def start_element(tag: str, attributes: dict[str, str]) -> None:
        nonlocal depth
        depth += 1
        if depth > limits.MAX_NESTING_DEPTH:
            raise FileError(path, parser.CurrentLineNumber, TOO_DEEP_MESSAGE)
        builder.start(tag.lower(), attributes).line = parser.CurrentLineNumber  # type: ignore[attr-defined]

    def end_element(tag: str) -> None:
        nonlocal depth
        depth -= 1
        builder.end(tag.lower())

    def reject_entity(*declaration: Any) -> None:
        raise FileError(path, parser.CurrentLineNumber, "XML entities are not accepted")

    parser.StartElementHandler, parser.EndElementHandler = start_element, end_element
    parser.CharacterDataHandler, parser.EntityDeclHandler = builder.data, reject_entity
    try:
        parser.Parse(read_bytes(path, limit), True)
    except expat.ExpatError as error:
        raise FileError(path, error.lineno, f"not valid XML: {expat.ErrorString(error.code)}") from None
    except LookupError, ValueError:
        raise FileError(path, 1, "its encoding cannot be read; save it as UTF-8") from None
    return builder.close()  # type: ignore[return-value]
