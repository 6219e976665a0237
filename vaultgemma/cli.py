"""The command line: parse, call, print. Imports are late, so that `--help` needs no JAX."""

from __future__ import annotations

import dataclasses
import errno
import json
import logging
import os
import sys
import textwrap
import traceback
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from vaultgemma import signals
from vaultgemma.errors import InputError, RunError

if TYPE_CHECKING:
    from vaultgemma.train.loop import Result

# Typer's own tracebacks can print local variables, which hold private text and noise keys.
app = typer.Typer(
    help="Train language models with differential privacy.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

_WRONG_PATH = (errno.ENOENT, errno.EEXIST, errno.ENOTDIR, errno.EISDIR, errno.EACCES, errno.ENAMETOOLONG, errno.EROFS)
_Json = Annotated[bool, typer.Option("--json", help="Print one JSON object. Progress goes to standard error.")]
_Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Changes to the config.")]
_TextField = Annotated[str, typer.Option(help="The field of each record that holds its text.")]


@app.command()
def demo(
    overrides: _Overrides = None,
    out: Annotated[Path, typer.Option(help="Where the data and the run go.")] = Path("runs/demo"),
    as_json: _Json = False,
) -> None:
    """Pretrain a small private model on State of the Union speeches, in a few minutes."""
    with signals.stop_requests() as stop:
        from vaultgemma import demo as demos

        result = demos.demo(out, overrides or [], stop=stop)
    baseline = f"A unigram model fitted on the held-out text scores {result.unigram_loss:.3f}."
    _show(as_json, dataclasses.asdict(result), _outcome(result, baseline, f"\nSample: {result.sample}"))


@app.command()
def tokenizer(
    public_inputs: Annotated[list[Path], typer.Argument(help="Files or folders of text that you declare public.")],
    vocab_size: Annotated[int, typer.Option(help="Pieces, with 256 bytes and 4 special ones.")],
    out: Annotated[Path, typer.Option(help="The model file to create.")],
    text_field: _TextField = "text",
    as_json: _Json = False,
) -> None:
    """Train a lossless SentencePiece tokenizer. Its pieces quote the inputs, so never give it private text."""
    from vaultgemma.data import tokenizer as tokenizers

    size = tokenizers.train(public_inputs, out, vocab_size, text_field).vocab_size
    _show(as_json, {"vocab_size": size, "path": str(out)}, f"Wrote a tokenizer of {size:,} pieces to {out}.")


@app.command()
def prepare(
    inputs: Annotated[list[Path], typer.Argument(help="Text or JSON Lines files, or folders of them.")],
    out: Annotated[Path, typer.Option(help="The folder to create.")],
    seq_len: Annotated[int, typer.Option(help="Tokens in a sequence.")],
    tokenizer: Annotated[str, typer.Option(metavar="FILE|bytes", help="From `vaultgemma tokenizer`, or plain bytes.")],
    text_field: _TextField = "text",
    no_filters: Annotated[bool, typer.Option("--no-filters", help="Keep every document, blank ones too.")] = False,
    unit: Annotated[str, typer.Option(help="The unit of privacy.")] = "sequence",
    as_json: _Json = False,
) -> None:
    """Tokenize text and pack it into the sequences that `train` samples."""
    from vaultgemma.data import prepare as preparation
    from vaultgemma.data import tokenizer as tokenizers

    if unit != "sequence":
        raise InputError(f"--unit {unit} is not supported. The unit of privacy is the sequence: use --unit sequence.")
    prepared = preparation.prepare(
        inputs,
        out,
        sequence_length=seq_len,
        tokenizer=tokenizers.load(tokenizer),
        text_field=text_field,
        filters=not no_filters,
    )
    dropped = "".join(f" Dropped as {reason}: {count:,}." for reason, count in prepared.dropped.items())
    words = (
        f"Wrote {prepared.sequences:,} sequences ({prepared.tokens:,} tokens) to {out}, from "
        f"{prepared.documents_kept:,} of {prepared.documents_read:,} documents.{dropped}"
    )
    _show(as_json, dataclasses.asdict(prepared), words)


@app.command()
def train(
    config: Annotated[str, typer.Argument(help="A YAML file, or the name of a shipped config such as tiny.")],
    overrides: _Overrides = None,
    as_json: _Json = False,
) -> None:
    """Train with DP-SGD, or resume the run in run.dir. SIGTERM and Ctrl-C save and exit."""
    with signals.stop_requests() as stop:
        from vaultgemma import config as configs
        from vaultgemma.train.settings import RunConfig

        settings = configs.load(RunConfig, config, overrides or [])
        from vaultgemma.train import loop

        result = loop.train(settings, stop=stop)
    _show(as_json, dataclasses.asdict(result), _outcome(result))


@app.command()
def epsilon(
    dataset_size: Annotated[int, typer.Option(help="Units in the data set.")],
    batch_size: Annotated[int, typer.Option(help="Expected units in a step.")],
    steps: Annotated[int, typer.Option(help="Steps in the run.")],
    delta: Annotated[float, typer.Option(help="Usually about 1 / dataset size, or less.")],
    max_batch_size: Annotated[int | None, typer.Option(help="The cap at which a batch is truncated.")] = None,
    noise_multiplier: Annotated[float | None, typer.Option(help="Compute the ε of this noise.")] = None,
    epsilon: Annotated[float | None, typer.Option(help="Calibrate the noise and the cap to this ε.")] = None,
    as_json: _Json = False,
) -> None:
    """Compute ε for a noise multiplier, or the noise multiplier for an ε."""
    from vaultgemma.privacy import calibration
    from vaultgemma.privacy.report import format_epsilon

    answer = calibration.solve(
        dataset_size=dataset_size,
        batch_size=batch_size,
        steps=steps,
        delta=delta,
        max_batch_size=max_batch_size,
        noise_multiplier=noise_multiplier,
        epsilon=epsilon,
    )
    cap = f"batches capped at {answer.max_batch_size:,}" if answer.max_batch_size else "plain Poisson sampling"
    words = f"ε = {format_epsilon(answer.epsilon)} at δ = {delta}, with noise multiplier {answer.noise_multiplier}"
    _show(as_json, {**dataclasses.asdict(answer), "delta": delta}, f"{words} and {cap}.")


@app.command()
def report(run: Annotated[Path, typer.Argument(help="A run folder.")], as_json: _Json = False) -> None:
    """State a run's guarantee, computed afresh from its ledger."""
    from vaultgemma import runs
    from vaultgemma.privacy.report import in_words

    guarantee = runs.read_report(run)
    _show(as_json, guarantee, _wrap(in_words(guarantee)))


@app.command()
def generate(
    model: Annotated[Path, typer.Argument(help="A run folder.")],
    prompt: Annotated[str, typer.Option(help="The text to continue.")],
    max_tokens: Annotated[int, typer.Option(help="The most tokens to add.")] = 64,
    temperature: Annotated[float, typer.Option(help="0 always takes the likeliest token.")] = 1.0,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    as_json: _Json = False,
) -> None:
    """Continue a prompt with a run's newest checkpoint."""
    from vaultgemma import generate as generation
    from vaultgemma import runs

    loaded = runs.load_model(model)
    text = generation.generate(loaded, prompt, max_tokens=max_tokens, temperature=temperature, seed=seed)
    _show(as_json, {"prompt": prompt, "text": text}, prompt + text)


@app.command()
def bench(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[CONFIG]... [KEY=VALUE]...", help="By default short, long and tiny."),
    ] = None,
    batch_size: Annotated[int, typer.Option(help="Expected sequences in a step.")] = 64,
    pairs: Annotated[int, typer.Option(help="Private and non-private steps to time, in turn.")] = 5,
    profile: Annotated[Path | None, typer.Option(help="Trace one more private step into this folder.")] = None,
    as_json: _Json = False,
) -> None:
    """Measure what privacy costs in time and memory, on random tokens."""
    from vaultgemma import bench as benchmarks

    names = [argument for argument in arguments or [] if "=" not in argument]
    overrides = [argument for argument in arguments or [] if "=" in argument]
    cases = benchmarks.bench(names, overrides, batch_size=batch_size, pairs=pairs, profile=profile)
    _show(as_json, {"cases": [dataclasses.asdict(case) for case in cases]}, "\n".join(map(str, cases)))


def main() -> None:
    # Keys are arguments of the step, so a compiled program holds nothing secret. An empty value turns the cache off.
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(caches / "vaultgemma" / "jax"))
    _log_to_standard_error()
    _hide_abandoned_io()
    try:
        app()
    except (InputError, RunError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) or getattr(error, "errno", None) in _WRONG_PATH else 1)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looks sys.stderr up each time, because the progress bar replaces it to keep lines above itself.
        print(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage(), file=sys.stderr)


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


def _outcome(result: Result, *more: str) -> str:
    from vaultgemma import runs
    from vaultgemma.privacy.report import in_words

    ending = "The budget is spent." if result.finished else "Run `train` or `demo` on it again to resume."
    loss = [] if result.heldout_loss is None else [f"Held-out loss: {result.heldout_loss:.3f} nats per token."]
    lines = [f"\nStep {result.step:,} is saved in {result.run_dir}. {ending}", *loss, *more]
    return _wrap("\n".join([*lines, "", in_words(runs.read_report(result.run_dir))]))


def _wrap(text: str) -> str:
    return "\n".join(
        textwrap.fill(
            line, 100, subsequent_indent="  " * line.startswith("- "), break_long_words=False, break_on_hyphens=False
        )
        for line in text.split("\n")
    )


def _show(as_json: bool, values: dict[str, Any], words: str) -> None:
    print(json.dumps(values, allow_nan=False) if as_json else words)
