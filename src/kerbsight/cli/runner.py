"""Calling the Python API from a command, and printing its result or error."""

import json
import sys
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from typing import Any

import typer

from kerbsight.cli.messages import configure_logging, describe_missing_package, translate_parameters
from kerbsight.utils.errors import KerbsightError

INTERRUPTED_EXIT_CODE = 130


def parse_settings(assignments: list[str] | None) -> dict[str, Any] | None:
    """Return the `--set NAME=VALUE` options as the API's `settings`."""
    from kerbsight.config.loader import parse_assignments

    return parse_assignments(assignments) if assignments else None


def run_command(
    context: typer.Context,
    call_api: Callable[[], Mapping[str, Any]],
    format_result: Callable[[Any], str],
    as_json: bool,
    streams_to_stdout: bool = False,
) -> None:
    """Print the result of `call_api` or its error, and exit with the corresponding code.

    With `streams_to_stdout`, stdout belongs to `call_api`, and the result goes to stderr.
    """
    flags = {
        parameter.name: parameter.opts[0] if parameter.param_type_name == "option" else parameter.name.upper()
        for parameter in context.command.params
        if parameter.name
    }
    configure_logging(flags)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    exit_code = 1
    api_file, result_file = (sys.stdout, sys.stderr) if streams_to_stdout else (sys.stderr, sys.stdout)
    try:
        with redirect_stdout(api_file):
            result = dict(call_api())
    except (KerbsightError, OSError) as error:
        if streams_to_stdout and isinstance(error, BrokenPipeError):
            raise  # Typer exits silently
        message = translate_parameters(str(error), flags)
    except MemoryError:
        message = "out of memory"
    except ModuleNotFoundError as error:
        if not (message := describe_missing_package(error.name or "")):
            raise
    except KeyboardInterrupt:
        message = "interrupted; continue with --resume" if "resume" in flags else "interrupted"
        exit_code = INTERRUPTED_EXIT_CODE
    else:
        for key in result.keys() & {"notes", "diagnosis"}:
            result[key] = [translate_parameters(note, flags) for note in result[key]]
        if result:  # empty under torchrun, except on rank 0
            print(json.dumps(result) if as_json else format_result(result), file=result_file)
        raise typer.Exit(0 if result.get("ok", True) else 1)
    print(f"error: {message}", file=sys.stderr)
    if as_json:
        print(json.dumps({"error": message}), file=result_file)
    raise typer.Exit(exit_code)
