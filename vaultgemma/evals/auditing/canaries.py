"""The two kinds of canary. Each is a row of tokens with a loss, and its score is how far training lowers that loss."""

import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from vaultgemma.data.sources.inputs import find
from vaultgemma.data.sources.reading import documents
from vaultgemma.data.tokenizer import Tokenizer
from vaultgemma.errors import InputError
from vaultgemma.evals.auditing.settings import FEWEST_CANARIES, CanaryConfig
from vaultgemma.model import decoder, lora
from vaultgemma.model.settings import ModelConfig
from vaultgemma.privacy import bookkeeping
from vaultgemma.train.step import Loss


def make(config: CanaryConfig, tokenizer: Tokenizer, length: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Each canary's tokens. A gradient canary has one, which is its number."""
    if config.kind == "gradient":
        return list(np.arange(config.canaries)[:, None])
    if config.text is None:
        return list(rng.integers(tokenizer.vocab_size, size=(config.canaries, length)))
    texts = filter(str.strip, documents(find([config.text]), config.text_field))
    rows = [np.array(tokenizer.encode(text)[:length]) for text in itertools.islice(texts, config.canaries)]
    if len(rows) < FEWEST_CANARIES:
        raise InputError(
            f"audit.text ({config.text}) gives {len(rows)} of the {FEWEST_CANARIES} canaries that an audit needs at "
            "least. Give one in each record of a JSON Lines or CSV file; a plain text file counts as one."
        )
    return rows


def gradient_loss(norm: float, model: ModelConfig, weights: dict[str, Any], tokens: jax.Array) -> jax.Array:
    """A linear loss, whose gradient has this norm and a direction that the first token chooses. Zero for padding.

    Every trained matrix has an equal share of it, so that clipping each by itself would let too much through. A share
    is a product of two vectors of signs, repeated for each token, so that most of its norm is in the cross terms.
    """
    number, trained = tokens.ravel()[0], lora.split(model, decoder.weight_shapes(model))[0]
    shapes = {name: weight.shape for name, weight in trained.items() if not name.endswith(".scale")}
    matrices = sum(math.prod(shape[:-2]) for shape in shapes.values())
    ends = np.cumsum([math.prod(shape[:-2]) * sum(shape[-2:]) for shape in shapes.values()])
    all_signs = jax.random.rademacher(jax.random.fold_in(jax.random.key(0), number), (ends[-1],), jnp.float32)

    def along(inputs: int, weight: Any, signs: jax.Array) -> jax.Array:
        left, right = signs[:inputs].astype(model.dtype), signs[inputs:]
        # Through `matmul`, once, so that a weight that uses book-keeping gets its factors as it does from the decoder.
        outputs = bookkeeping.matmul(jnp.broadcast_to(left, (tokens.size, inputs)), weight)
        return jnp.sum(outputs * right) / math.sqrt(inputs * len(right))

    total = jnp.zeros(())
    for (name, shape), signs in zip(shapes.items(), jnp.split(all_signs, ends[:-1]), strict=True):
        share, weight, signs = functools.partial(along, shape[-2]), weights[name], signs.reshape(*shape[:-2], -1)
        if isinstance(weight, list):  # Unrolled layers.
            total += sum(map(share, weight, signs))
        else:
            total += jax.vmap(share)(weight, signs).sum() if len(shape) > 2 else share(weight, signs)
    return jnp.where(number >= 0, total * (norm / tokens.size / math.sqrt(matrices)), 0)


@functools.partial(jax.jit, static_argnames=("loss", "model"))
def losses(loss: Loss, model: ModelConfig, weights: decoder.Weights, rows: np.ndarray) -> jax.Array:
    """Each row's loss as a unit by itself."""
    return jax.lax.map(functools.partial(loss, model, weights), rows[:, None])
