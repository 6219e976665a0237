"""The commands that decode text."""

import itertools
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from vaultgemma.cli.output import Json, say, show, wrap
from vaultgemma.errors import InputError

_Model = Annotated[str, typer.Argument(help="A run folder, a Hugging Face folder or a hub name.")]
_BatchSize = Annotated[int, typer.Option(help="Prompts that are decoded at once.")]
_Dtype = Annotated[
    Literal["float32", "bfloat16"] | None, typer.Option(help="Of the weights and the computation.", show_default=False)
]


def generate(
    model: _Model,
    prompt: Annotated[list[str] | None, typer.Option(help="The text to continue. Repeat it for a batch.")] = None,
    prompts_file: Annotated[Path | None, typer.Option(help="UTF-8 text, with a prompt on each line.")] = None,
    max_tokens: Annotated[int, typer.Option(help="The most tokens to add.")] = 64,
    temperature: Annotated[float, typer.Option(help="0 always takes the likeliest token.")] = 1.0,
    top_k: Annotated[int | None, typer.Option(help="Sample from this many of the likeliest tokens.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Sample from the likeliest tokens that sum to this.")] = None,
    stop: Annotated[list[str] | None, typer.Option(help="End before this text. It may be repeated.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    batch_size: _BatchSize = 8,
    dtype: _Dtype = None,
    as_json: Json = False,
) -> None:
    """Continue one prompt or many."""
    from vaultgemma import generate as generation
    from vaultgemma import runs

    prompts = [*(prompt or ()), *(_read_prompts(prompts_file) if prompts_file else ())]
    if not prompts:
        raise InputError("There is no text to continue. Give --prompt or --prompts-file.")
    options: dict[str, Any] = {"max_tokens": max_tokens, "temperature": temperature, "top_k": top_k, "top_p": top_p}
    options |= {"stop": stop or (), "seed": seed}
    generation.Settings(**options, batch_size=batch_size)  # Refuses a wrong one before a long download.
    loaded = runs.load_model(model, dtype=dtype)
    if len(prompts) == 1 and not as_json:
        pieces = generation.stream(loaded, prompts[0], **options)
        for piece in itertools.chain(prompts, pieces, "\n"):
            say(piece, sys.stdout, end="")
        return
    texts = generation.generate_batch(loaded, prompts, **options, batch_size=batch_size)
    results = [{"prompt": given, "text": text} for given, text in zip(prompts, texts, strict=True)]
    show(as_json, results[0] | {"results": results}, "\n---\n".join(map(str.__add__, prompts, texts)))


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
    try:
        lines = path.expanduser().read_text(encoding="utf-8-sig").split("\n")
    except OSError as error:
        raise InputError(f"--prompts-file {path} cannot be read: {error.strerror}. Give a text file.") from None
    except UnicodeError:
        lines = ["\0"]
    if any("\0" in line for line in lines):  # As in UTF-16.
        raise InputError(f"--prompts-file {path} is not UTF-8 text. Save it as UTF-8.")
    if prompts := [line for line in lines if line.strip()]:
        return prompts
    raise InputError(f"--prompts-file {path} is empty. Write a prompt on each line.")


COMMANDS = (generate, memorization)
