"""The commands that use a trained model: to decode text, to score it, and to write it for other libraries."""

import dataclasses
import enum
import logging
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from vaultgemma.cli.output import Json, libraries_to_standard_error, say, show, wrap
from vaultgemma.errors import InputError, check_range
from vaultgemma.storage.text import read_text

_log = logging.getLogger(__name__)
_Model = Annotated[str, typer.Argument(help="A run folder, a Hugging Face folder or a hub name.")]
_BatchSize = Annotated[int, typer.Option(help="Prompts that are decoded at once.")]
_Dtype = Annotated[
    Literal["float32", "bfloat16"] | None, typer.Option(help="Of the weights and the computation.", show_default=False)
]


def generate(
    model: _Model,
    prompt: Annotated[list[str] | None, typer.Option(help="The text to continue. Repeat it for a batch.")] = None,
    prompts_file: Annotated[Path | None, typer.Option(help="UTF-8 text, with a prompt on each line.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Answer each prompt as a user's message.")] = False,
    system: Annotated[str | None, typer.Option(help="With --chat: the system's message.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="The most tokens to add: 64, or with --chat 512.")] = None,
    temperature: Annotated[
        float | None, typer.Option(help="0 always takes the likeliest token. It is 1, or with --chat the model's own.")
    ] = None,
    top_k: Annotated[int | None, typer.Option(help="Sample from this many of the likeliest tokens.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Sample from the likeliest tokens that sum to this.")] = None,
    repetition_penalty: Annotated[float | None, typer.Option(help="Above 1, tokens are repeated less.")] = None,
    stop: Annotated[list[str] | None, typer.Option(help="End before this text. It may be repeated.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    batch_size: _BatchSize = 8,
    dtype: _Dtype = None,
    as_json: Json = False,
) -> None:
    """Continue one prompt or many, or answer them."""
    from vaultgemma import generate as generation
    from vaultgemma import runs
    from vaultgemma.generate import chat as chatting
    from vaultgemma.generate import texts

    prompts = [*(prompt or ()), *(_read_prompts(prompts_file) if prompts_file else ())]
    if not prompts:
        raise InputError("There is no text to continue. Give --prompt or --prompts-file.")
    if system is not None and not chat:
        raise InputError("--system goes with --chat. Give that too, or leave it out.")
    if max_tokens is None:
        max_tokens = chatting.MAX_TOKENS if chat else 64
    options: dict[str, Any] = {"max_tokens": max_tokens, "top_k": top_k, "top_p": top_p, "stop": stop or ()}
    options |= {"repetition_penalty": repetition_penalty, "seed": seed, "batch_size": batch_size}
    # This refuses a wrong one before a long download.
    settings = generation.Settings(temperature=1.0 if temperature is None else temperature, **options)
    loaded = runs.load_model(model, dtype=dtype)
    if chat:
        settings = chatting.settings_for(loaded, temperature=temperature, **options)
        opening = [] if system is None else [{"role": "system", "content": system}]
        pieces = chatting.pieces(loaded, [[*opening, {"role": "user", "content": text}] for text in prompts], settings)
    else:
        pieces = generation.pieces(loaded, prompts, settings)
    shown = [""] * len(prompts) if chat else prompts
    if len(prompts) == 1 and not as_json:
        completions = texts.joined(_streamed(shown[0], pieces), 1)
    else:
        completions = texts.joined(pieces, len(prompts))
        results = [{"prompt": given, **done._asdict()} for given, done in zip(prompts, completions, strict=True)]
        words = "\n---\n".join(start + done.text for start, done in zip(shown, completions, strict=True))
        show(as_json, results[0] | {"results": results}, words)
    if chat and (cut := [done.finish_reason for done in completions].count("length")):
        which = "The answer was" if len(prompts) == 1 else f"{cut} of {len(prompts)} answers were"
        _log.warning(f"{which} cut off by --max-tokens ({max_tokens:,}), or by the end of the model's context.")


def _streamed(start: str, pieces: Iterable[Any]) -> Iterator[Any]:
    say(start, sys.stdout, end="")
    for piece in pieces:
        say(piece.text, sys.stdout, end="")
        yield piece
    say("", sys.stdout)


def memorization(
    model: _Model,
    data: Annotated[str, typer.Option(help="The prepared folder that the model was trained on.")],
    heldout: Annotated[str | None, typer.Option(help="Prepared text that it never saw. By default, the run's.")] = None,
    samples: Annotated[int, typer.Option(help="The most excerpts to try, from each folder.")] = 1000,
    prompt_tokens: Annotated[int | None, typer.Option(help="By default 50, or fewer in short sequences.")] = None,
    continuation_tokens: Annotated[int | None, typer.Option(help="By default 50, or fewer in short sequences.")] = None,
    seed: Annotated[int, typer.Option(help="Chooses the excerpts.")] = 0,
    batch_size: _BatchSize = 16,
    dtype: _Dtype = None,
    as_json: Json = False,
) -> None:
    """Count the training excerpts that a model can finish from their start."""
    from vaultgemma import runs
    from vaultgemma.evals.memorization import MemorizationConfig, in_words, measure

    settings = MemorizationConfig(
        samples=samples,
        prompt_tokens=prompt_tokens,
        continuation_tokens=continuation_tokens,
        seed=seed,
        batch_size=batch_size,
    )
    result = measure(runs.load_model(model, dtype=dtype), data, heldout, settings, run=model)
    show(as_json, result, wrap(in_words(result)))


def _read_prompts(path: Path) -> list[str]:
    lines = read_text(path.expanduser(), f"--prompts-file {path}").split("\n")
    if prompts := [line for line in lines if line.strip()]:
        return prompts
    raise InputError(f"--prompts-file {path} is empty. Write a prompt on each line.")


class Dtype(enum.StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


def export(
    model: Annotated[
        str, typer.Argument(help="A run folder, RUN@STEP, RUN@best, a Hugging Face folder or a hub name.")
    ],
    out: Annotated[str, typer.Option(help="A new or empty folder.")],
    adapter: Annotated[bool, typer.Option("--adapter", help="Write only the LoRA adapter, for PEFT.")] = False,
    dtype: Annotated[
        Dtype | None, typer.Option(help="Of the weights. By default the base model's, and float32 for an adapter.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Write a model as a folder that transformers loads, with its privacy report."""
    from vaultgemma import runs
    from vaultgemma.huggingface import exporting
    from vaultgemma.privacy.statement import claim

    folder = exporting.destination(out)
    weights = runs.read_model(model)
    write = exporting.export_adapter if adapter else exporting.export
    report = write(weights, folder, dtype=dtype.value if dtype else None)
    verdict = "These weights are NOT PRIVATE; README.md there says why."
    if report["private"]:
        verdict = f"{claim(report['planned_epsilon'], report['delta'])}, for each {report['unit']}."
    values = {key: report[key] for key in ("private", "epsilon", "planned_epsilon", "delta", "unit")}
    show(as_json, {"path": str(folder), "step": weights.step, **values}, f"Exported to {out}. {verdict}")


def eval(
    model: _Model,
    data: Annotated[str | None, typer.Option(help="A prepared folder to take the loss on.")] = None,
    epsilon: Annotated[
        float | None, typer.Option(help="Add noise for this ε, so that the loss on private --data may be shown.")
    ] = None,
    delta: Annotated[float | None, typer.Option(help="The δ for --epsilon. By default, as for a run.")] = None,
    account: Annotated[str | None, typer.Option(help="With --epsilon: where read-only data keeps its account.")] = None,
    loss_on: Annotated[
        Literal["all", "completions"],
        typer.Option(help="Which tokens of --data count. In conversations, only the assistant's do."),
    ] = "all",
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
    if epsilon is None and (delta, account) != (None, None):
        raise InputError("--delta and --account go with --epsilon. Give that too, or leave them out.")
    if epsilon is not None and (data is None or limit is not None):
        raise InputError("--epsilon scores all the units of --data. Leave out --tasks and --limit.")
    check_range("--limit", limit, at_least=1)
    check_range("--epsilon", epsilon, at_least=1e-3)
    if not sys.stderr.isatty():  # The harness's bars would fill a log. Each variable is read at its library's import.
        os.environ.setdefault("TQDM_DISABLE", "1")
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    from vaultgemma import runs

    if data is not None and epsilon is not None:
        from vaultgemma.evals.scores import private_loss

        score = private_loss(
            runs.load_model(model, dtype=dtype),
            data,
            epsilon=epsilon,
            delta=delta,
            completions_only=loss_on == "completions",
            name=f"of {model}",
            account=account,
        )
        values = {name: value for name, value in vars(score).items() if name != "votes"}
        show(as_json, values, wrap(_score_in_words(score, data)))
    elif data is not None:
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
    if loss.training_data:
        words += "\nThis is the model's training data, so the figures are outside its guarantee."
    if loss.as_private_as_text:
        words += "\nNo noise was added: keep this as private as the text. For a loss that may be shown, give --epsilon."
    return words


def _score_in_words(score: Any, folder: str) -> str:
    from vaultgemma.data import public
    from vaultgemma.data.sequences import Sequences
    from vaultgemma.privacy.statement import claim

    (least, most), (low, high) = score.interval, score.clipped_to
    entered = f"`vaultgemma report {folder}` has the total."
    if public.is_declared(Sequences(folder)):
        entered = "The data is declared public, so this is in no account, and its exact loss is free."
    return (
        f"Loss {score.loss:.3f} nats per token, and with 95% confidence between {least:.3f} and {most:.3f}. It is the "
        f"mean over {score.unit}s, each of which counts as between {low:.2f} and {high:.2f}.\n"
        f"This score has {claim(score.epsilon, score.delta)}, for each {score.unit}. {entered}"
    )


def _table(scores: Any) -> str:
    lines = [["task", "shots", "rows", "metric", "value"]]
    for task, metrics in scores.results.items():
        for metric in metrics:
            if "_stderr" in metric:
                continue
            name, comma, rest = metric.partition(",")
            error = metrics.get(f"{name}_stderr{comma}{rest}")
            value = f"{metrics[metric]:.4f}" + ("" if error is None else f" ± {error:.4f}")
            lines.append([task, str(scores.shots.get(task, "")), str(scores.rows.get(task, "")), metric, value])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


COMMANDS = (generate, export, eval, memorization)
