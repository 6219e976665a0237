"""The commands that score a model."""

import dataclasses
import os
import sys
from typing import Annotated, Any, Literal

import typer

from vaultgemma.cli.output import Json, libraries_to_standard_error, show
from vaultgemma.errors import InputError, check_range


def eval(
    model: Annotated[str, typer.Argument(help="A run folder, a Hugging Face folder or a hub name.")],
    data: Annotated[str | None, typer.Option(help="A prepared folder to take the loss on.")] = None,
    loss_on: Annotated[Literal["all", "completions"], typer.Option(help="Which tokens of --data count.")] = "all",
    tasks: Annotated[str | None, typer.Option(help="Benchmarks, as A,B. vaultgemma is the published suite.")] = None,
    task_files: Annotated[str | None, typer.Option(help="A folder of TASK.jsonl files, so as not to download.")] = None,
    shots: Annotated[int | None, typer.Option(help="Examples before each question, in every task.")] = None,
    limit: Annotated[int | None, typer.Option(help="The most sequences, or rows of each task, to score.")] = None,
    dtype: Annotated[Literal["float32", "bfloat16"] | None, typer.Option(help="Of weights and computation.")] = None,
    as_json: Json = False,
) -> None:
    """Score a model: its loss on prepared data, or benchmarks."""
    if (data is None) == (tasks is None):
        raise InputError("Give either --data FOLDER, for the loss, or --tasks A,B, for benchmarks.")
    if tasks is None and (task_files, shots) != (None, None):
        raise InputError("--task-files and --shots go with --tasks. Leave them out with --data.")
    if data is None and loss_on != "all":
        raise InputError("--loss-on goes with --data. Leave it out with --tasks.")
    check_range("--limit", limit, at_least=1)
    if not sys.stderr.isatty():  # The harness's bars would fill a log. Each variable is read at its library's import.
        os.environ.setdefault("TQDM_DISABLE", "1")
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    from vaultgemma import runs

    if data is not None:
        from vaultgemma.evals.loss import evaluate_loss

        loaded = runs.load_model(model, dtype=dtype)
        loss = evaluate_loss(loaded, data, limit=limit, completions_only=loss_on == "completions")
        show(as_json, dataclasses.asdict(loss), _loss_in_words(loss))
    if tasks is not None:
        from vaultgemma.evals.benchmarks import Benchmarks

        with libraries_to_standard_error():
            benchmarks = Benchmarks(tasks, task_files=task_files, shots=shots)
            scores = benchmarks.score(runs.load_model(model, dtype=dtype), limit=limit)
        show(as_json, dataclasses.asdict(scores), _table(scores))


def _loss_in_words(loss: Any) -> str:
    per_byte = "" if loss.bits_per_byte is None else f" and {loss.bits_per_byte:.4f} bits per byte"
    words = f"Loss {loss.loss:.4f} nats per token{per_byte}, on {loss.tokens:,} tokens ({loss.bytes:,} bytes)."
    return words + "\nThis is the model's training data, so the figures are outside its guarantee." * bool(
        loss.training_data
    )


def _table(scores: Any) -> str:
    lines = [["task", "shots", "rows", "metric", "value"]]
    for task, metrics in scores.results.items():
        for metric in (metric for metric in metrics if "_stderr" not in metric):
            name, comma, rest = metric.partition(",")
            error = metrics.get(f"{name}_stderr{comma}{rest}")
            value = f"{metrics[metric]:.4f}" + ("" if error is None else f" ± {error:.4f}")
            lines.append([task, str(scores.shots.get(task, "")), str(scores.rows.get(task, "")), metric, value])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


COMMANDS = (eval,)
