"""Identification of a JSON file's annotation format from its structure."""

import re
from collections.abc import Iterator

SIGNATURE_BYTES = 1_000_000
JSON_TOKEN = re.compile(rb'"((?:[^"\\]++|\\.)*+)"\s*(:)?|([\[{])|[\]}]')
JSON_SIGNATURE = re.compile(
    rb"""
    (?P<coco> \{(images|annotations)\[ )
    | (?P<labelme> \{shapes\[ )
    | (?P<bdd100k> (\{frames)?\[\{(labels|objects)\[\{box2d\{ )
    | (?P<label_studio> \[\{(annotations|completions)\[\{result\[
        | \[\{[^\[{]*\[\{(rectangle|polygon|ellipse)labels\[ )
    """,
    re.VERBOSE,
)
"""Each format's path from the root to a container that only this format has."""
MAX_SIGNATURE_DEPTH = 6


def identify_json_format(prefix: bytes) -> str | None:
    """Return the name of the JSON_SIGNATURE group that `prefix` matches, or None.

    Only a prefix is scanned, so large files are not parsed twice, and a truncated file is still identified.
    """
    matches = map(JSON_SIGNATURE.fullmatch, _iterate_container_paths(prefix))
    return next((match.lastgroup for match in matches if match), None)


def _iterate_container_paths(prefix: bytes) -> Iterator[bytes]:
    """For `{"a": [{"b": {}}]}`, the paths are `{`, `{a[`, `{a[{` and `{a[{b{`."""
    stack: list[bytes] = []
    key = b""
    for token in JSON_TOKEN.finditer(prefix):
        if token[2]:
            key = token[1]
        elif token[3]:
            is_value_of_key = bool(stack) and stack[-1].endswith(b"{")
            stack.append((key if is_value_of_key else b"") + token[3])
            if len(stack) <= MAX_SIGNATURE_DEPTH:
                yield b"".join(stack)
        elif token[1] is None and stack:
            stack.pop()
