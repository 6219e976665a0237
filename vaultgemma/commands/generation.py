"""The commands that decode text."""

from typing import Annotated

import typer

from vaultgemma.commands.output import Json, show


def generate(
    model: Annotated[str, typer.Argument(help="A run folder.")],
    prompt: Annotated[str, typer.Option(help="The text to continue.")],
    max_tokens: Annotated[int, typer.Option(help="The most tokens to add.")] = 64,
    temperature: Annotated[float, typer.Option(help="0 always takes the likeliest token.")] = 1.0,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    as_json: Json = False,
) -> None:
    """Continue a prompt with a run's newest checkpoint."""
    from vaultgemma import generate as generation
    from vaultgemma import runs

    loaded = runs.load_model(model)
    text = generation.generate(loaded, prompt, max_tokens=max_tokens, temperature=temperature, seed=seed)
    show(as_json, {"prompt": prompt, "text": text}, prompt + text)


COMMANDS = (generate,)
