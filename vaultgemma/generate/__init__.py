"""Text from a model. This file continues a text, and chat.py answers in a conversation.

Read it first. decoding.py runs the model with a key-value cache, sampling.py draws each token, and texts.py
spells them.
"""

from collections.abc import Iterator, Sequence

from vaultgemma.errors import InputError
from vaultgemma.generate import texts
from vaultgemma.generate.sampling import BATCH_SIZE, Settings
from vaultgemma.model.pretrained import Model


def generate(
    model: Model,
    prompt: str,
    *,
    max_tokens: int = 64,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    repetition_penalty: float | None = None,
    stop: Sequence[str] = (),
    seed: int | None = None,
) -> str:
    """The continuation of a prompt, up to the end of a document or a stop string.

    When the context is full, the older half of it is dropped.

    Args:
        max_tokens: The most tokens to add.
        temperature: What the logits are divided by. At 0, the likeliest token is always taken.
        top_k: Sample only among so many of the likeliest tokens.
        top_p: Sample only among the fewest likeliest tokens whose probabilities add up to this.
        repetition_penalty: Makes each token that the prompt or the text already has less likely, as in transformers.
        stop: Strings that end the text, and are left out of it.
        seed: The same seed gives the same text. Without one, each call samples afresh.
    """
    settings = Settings(max_tokens, temperature, top_k, top_p, stop, seed, repetition_penalty=repetition_penalty)
    return "".join(piece.text for piece in pieces(model, [prompt], settings))


def stream(
    model: Model,
    prompt: str,
    *,
    max_tokens: int = 64,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    repetition_penalty: float | None = None,
    stop: Sequence[str] = (),
    seed: int | None = None,
) -> Iterator[str]:
    """The text of `generate` as it comes, in pieces of whole characters. Bad input is refused at the call."""
    settings = Settings(max_tokens, temperature, top_k, top_p, stop, seed, repetition_penalty=repetition_penalty)
    return (piece.text for piece in pieces(model, [prompt], settings) if piece.text)


def generate_batch(
    model: Model,
    prompts: Sequence[str],
    *,
    max_tokens: int = 64,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    repetition_penalty: float | None = None,
    stop: Sequence[str] = (),
    seed: int | None = None,
    batch_size: int = BATCH_SIZE,
) -> list[str]:
    """`generate` for each prompt, `batch_size` at a time. Each is sampled independently, whatever the batch size."""
    if isinstance(prompts, str):
        raise InputError("generate_batch takes a list of prompts. For one, call generate.")
    settings = Settings(max_tokens, temperature, top_k, top_p, stop, seed, batch_size, repetition_penalty)
    return [completion.text for completion in texts.joined(pieces(model, prompts, settings), len(prompts))]


def pieces(model: Model, prompts: Sequence[str], settings: Settings) -> Iterator[texts.Piece]:
    """Bad input is refused at the call."""
    try:
        encoded = [model.tokenizer.encode(prompt.encode().decode()) for prompt in prompts]
    except UnicodeError:
        raise InputError("--prompt is not valid Unicode. Pass it as UTF-8.") from None
    return texts.pieces(model, encoded, settings)
