"""The command line's entry point: its commands, its log and its exit status."""

import atexit
import copy
import gc
import logging
import sys
import traceback
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup, TyperOption

import vaultgemma
from vaultgemma.cli import (
    compilation_cache,
    data,
    deployment,
    federation,
    finetuning,
    models,
    output,
    privacy,
    scaling,
    training,
    tuning,
)
from vaultgemma.errors import InputError, RunError, naming_flags
from vaultgemma.runtime import markup, signals


class _OneValueEach(TyperCommand):
    """A command that refuses a flag with two values, of which the parser would keep the last in silence."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        params = [copy.copy(param) for param in self.params]
        single = [param for param in params if isinstance(param, TyperOption) and not (param.multiple or param.is_flag)]
        for param in single:
            param.multiple = True
        given, _, _ = TyperCommand(self.name, params=params).make_parser(ctx).parse_args(list(args))
        for param in single:
            if len(set(given.get(param.name or "", ()))) > 1:
                raise InputError(f"{param.opts[0]} is given more than once, and takes one value. Give it once.")
        return super().parse_args(ctx, args)


class _Commands(TyperGroup):
    """Typer prints a usage error itself, with the arguments that it quotes as they were given."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:
            if isinstance(message := getattr(error, "message", None), str) and sys.stderr.isatty():
                error.message = markup.in_terminal(message)  # type: ignore[attr-defined]
            raise


# Typer's own tracebacks can print local variables, which hold private text and noise keys.
app = typer.Typer(
    cls=_Commands,
    help="Train language models with differential privacy.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for group in (data, scaling, training, finetuning, tuning, privacy, models, federation, deployment):
    for command in group.COMMANDS:
        app.command(cls=_OneValueEach if group in (data, finetuning) else None)(command)


def _show_version(asked: bool) -> None:
    if asked:
        output.say(f"vaultgemma {vaultgemma.__version__}", sys.stdout)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """The options that come before any command."""


def main() -> None:
    signals.forbid_core_dumps()
    compilation_cache.use_default()
    _collect_garbage_seldom()
    _log_to_standard_error()
    _hide_abandoned_io()
    with naming_flags():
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
    repeaters = ("absl", "asyncio", "gcsfs")
    logging.root.handlers[0].addFilter(lambda record: not (record.exc_info and record.name in repeaters))
    warnings.filterwarnings("ignore", "coroutine .* was never awaited", RuntimeWarning)
