"""The command line's entry point: its commands, its log and its exit status."""

import atexit
import gc
import logging
import sys
import traceback
import warnings
from pathlib import Path
from typing import Any

import typer

from vaultgemma.cli import (
    auditing,
    cache,
    checking,
    data,
    deployment,
    evaluation,
    exporting,
    federation,
    flags,
    generation,
    output,
    planning,
    results,
    training,
)
from vaultgemma.errors import InputError, RunError
from vaultgemma.runtime import signals

# Typer's own tracebacks can print local variables, which hold private text and noise keys.
app = typer.Typer(
    help="Train language models with differential privacy.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for group in (
    data,
    planning,
    training,
    checking,
    results,
    generation,
    exporting,
    evaluation,
    auditing,
    federation,
    deployment,
):
    for command in group.COMMANDS:
        app.command(cls=flags.OneValueEach if group is data else None)(command)


def main() -> None:
    signals.forbid_core_dumps()
    cache.use_default()
    _collect_garbage_seldom()
    _log_to_standard_error()
    _hide_abandoned_io()
    try:
        app()
    except (InputError, RunError, OSError) as error:
        sys.exit(output.explain(error))


def _collect_garbage_seldom() -> None:
    """Imports and tracing make a million objects that stay, and Python would spend seconds looking through them."""
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looks sys.stderr up each time, because the progress bar replaces it to keep lines above itself.
        output.say(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage(), sys.stderr)


def _log_to_standard_error() -> None:
    logging.root.handlers = [_Handler()]
    logging.getLogger("vaultgemma").setLevel(logging.INFO)


def _hide_abandoned_io() -> None:
    """When one read or write fails, Orbax abandons the others, and each would print a traceback beside our message."""

    def report_unless_abandoned(unraisable: Any) -> None:
        frames = traceback.extract_tb(unraisable.exc_traceback)
        if not any({"asyncio", "orbax"} & set(Path(frame.filename).parts) for frame in frames):
            sys.__unraisablehook__(unraisable)

    sys.unraisablehook = report_unless_abandoned
    logging.root.handlers[0].addFilter(lambda record: not (record.exc_info and record.name in ("absl", "asyncio")))
    warnings.filterwarnings("ignore", "coroutine .* was never awaited", RuntimeWarning)
