"""Text from a model. docs/models.md describes the settings."""

from collections.abc import Iterator, Sequence

from vaultgemma.errors import InputError
from vaultgemma.generate import decoding
from vaultgemma.generate.continuation import Continuation
from vaultgemma.generate.settings import BATCH_SIZE, Settings
from vaultgemma.model.pretrained import Model


def generate(
    model: Model,
    prompt: str,
    *,
    max_tokens: int = 64,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    stop: Sequence[str] = (),
    seed: int | None = None,
) -> str:
    """The continuation of a prompt, up to the end of a document or a stop string. Temperature 0 is greedy.

    When the context is full, the older half of it is dropped.
    """
    settings = Settings(max_tokens, temperature, top_k, top_p, stop, seed)
    return "".join(piece for _, piece in _pieces(model, _encode(model, [prompt]), settings))


def stream(
    model: Model,
    prompt: str,
    *,
    max_tokens: int = 64,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    stop: Sequence[str] = (),
    seed: int | None = None,
) -> Iterator[str]:
    """The text of `generate` as it comes, in pieces of whole characters. Bad input is refused at the call."""
    settings = Settings(max_tokens, temperature, top_k, top_p, stop, seed)
    return (piece for _, piece in _pieces(model, _encode(model, [prompt]), settings) if piece)


def generate_batch(
    model: Model,
    prompts: Sequence[str],
    *,
    max_tokens: int = 64,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    stop: Sequence[str] = (),
    seed: int | None = None,
    batch_size: int = BATCH_SIZE,
) -> list[str]:
    """`generate` for each prompt, `batch_size` at a time. Each is sampled independently, whatever the batch size."""
    if isinstance(prompts, str):
        raise InputError("generate_batch takes a list of prompts. For one, call generate.")
    settings = Settings(max_tokens, temperature, top_k, top_p, stop, seed, batch_size)
    texts = [""] * len(prompts)
    for index, piece in _pieces(model, _encode(model, prompts), settings):
        texts[index] += piece
    return texts


def _encode(model: Model, prompts: Sequence[str]) -> list[list[int]]:
    try:
        return [model.tokenizer.encode(prompt.encode().decode()) for prompt in prompts]
    except UnicodeError:
        raise InputError("--prompt is not valid Unicode. Pass it as UTF-8.") from None


def _pieces(model: Model, prompts: list[list[int]], settings: Settings) -> Iterator[tuple[int, str]]:
    """Text, and the number of the prompt that it continues."""
    texts = [Continuation(model.tokenizer, prompt, settings.stop_strings) for prompt in prompts]
    finished: set[int] = set()
    for index, token in decoding.decode(model, prompts, settings, finished):
        is_end = token == model.tokenizer.eos_id or token in model.stop_ids
        if not is_end:
            yield index, texts[index].add(token)
        if is_end or texts[index].is_stopped:
            finished.add(index)
    yield from enumerate(text.finish() for text in texts)
