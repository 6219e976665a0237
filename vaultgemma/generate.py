"""Text from a model: prefill, decode with a key-value cache, sample."""

import functools
import secrets

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from vaultgemma.errors import InputError, check_range
from vaultgemma.model import decoder
from vaultgemma.model.layers import Cache
from vaultgemma.model.settings import ModelConfig
from vaultgemma.runs import Model


def generate(
    model: Model, prompt: str, *, max_tokens: int = 64, temperature: float = 1.0, seed: int | None = None
) -> str:
    """The continuation of a prompt, up to the end of a document. Temperature 0 is greedy.

    When the context is full, the older half of it is dropped.
    """
    check_range("--max-tokens", max_tokens, at_least=0)
    check_range("--temperature", temperature, at_least=0)
    check_range("--seed", seed, at_least=0, below=2**32)
    try:
        prompt.encode()
    except UnicodeError:
        raise InputError("--prompt is not valid Unicode. Pass it as UTF-8.") from None
    config, tokens = model.config, model.tokenizer.encode(prompt)
    weights, cache = decoder.for_compute(config, model.weights), decoder.empty_cache(config)
    key = jax.random.key(secrets.randbits(32) if seed is None else seed)
    prompt_length, window = len(tokens), config.sequence_length

    pending, position = [config.bos_id, *tokens[-(window - 1) :]], 0
    for index in range(max_tokens):
        # A prefill is padded to a power of two, so that few lengths are compiled. Later tokens overwrite the padding.
        padded = np.pad(pending, (0, min(1 << (len(pending) - 1).bit_length(), window) - len(pending)))
        logits, cache = _next_logits(config, weights, cache, padded, position, len(pending) - 1)
        token = _sample(logits, temperature, jax.random.fold_in(key, index))
        if token == model.tokenizer.eos_id:
            break
        tokens.append(token)
        pending, position = [token], position + len(pending)
        if position == window:
            pending, position = [config.bos_id, *tokens[-(window // 2) :]], 0
    return model.tokenizer.decode(tokens[prompt_length:])


@functools.partial(jax.jit, static_argnames="config", donate_argnames="cache")
def _next_logits(
    config: ModelConfig, weights: decoder.Weights, cache: Cache, tokens: Int[Array, " T"], start: int, last: int
) -> tuple[Float[Array, " V"], Cache | None]:
    model = decoder.assemble(config, weights)
    hidden, extended = model(tokens, cache, start)
    return model.output.logits(hidden[last][None])[0], extended


def _sample(logits: Float[Array, " V"], temperature: float, key: Array) -> int:
    return int(jnp.argmax(logits + temperature * jax.random.gumbel(key, logits.shape)))
