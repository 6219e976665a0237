"""Gradient canaries: linear losses, whose gradient has a fixed norm and a direction that the first token chooses."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from vaultgemma.data.example import Example
from vaultgemma.model import decoder, lora
from vaultgemma.model.settings import ModelConfig
from vaultgemma.privacy.options import bookkeeping

Shapes = dict[str, tuple[int, ...]]  # Each ends in a matrix's two sizes, behind any axis of layers.

_SIGNS_AT_A_TIME = 2**19


def loss(norm: float, model: ModelConfig, weights: dict[str, Any], example: Example) -> jax.Array:
    """Even canaries spread over all trained matrices, and odd ones lie in one matrix or norm scale. Zero for padding.

    The first show weights that are clipped apart, and the second a weight whose part of the norm is too small. Shares
    and chances follow the weights' sizes, or canaries would crowd into the small ones and drown each other.
    """
    number, shapes = example.tokens.ravel()[0], _shapes(model)
    layers = [math.prod(shape[:-2]) for shape in shapes.values()]
    sizes = np.repeat([float(math.prod(shape[-2:])) for shape in shapes.values()], layers)
    matrix_sizes = np.where(np.repeat([_is_vector(model, name) for name in shapes], layers), 0, sizes)

    words = jax.random.bits(_key(number), (2 + _count_signs(shapes) // 32,), jnp.uint32)
    bits = (words[1:, None] >> jnp.arange(32, dtype=jnp.uint32)) & 1
    signs = jnp.where(bits, 1.0, -1.0).ravel()[: _count_signs(shapes)]
    chosen = jnp.sum(words[0] * 2.0**-32 >= np.cumsum(sizes[:-1]) / sizes.sum())
    spread = np.sqrt(matrix_sizes / matrix_sizes.sum())
    shares = jnp.where(number % 2, jnp.arange(len(sizes)) == chosen, spread)
    return _along(model, weights, example, shapes, signs, norm * shares)


def loss_of_version_1(norm: float, model: ModelConfig, weights: dict[str, Any], example: Example) -> jax.Array:
    """The canaries of a folder in that format: each has an equal share in every trained matrix."""
    shapes = {name: shape for name, shape in _shapes(model).items() if not _is_vector(model, name)}
    matrices = sum(math.prod(shape[:-2]) for shape in shapes.values())
    signs = jax.random.rademacher(_key(example.tokens.ravel()[0]), (_count_signs(shapes),), jnp.float32)
    return _along(model, weights, example, shapes, signs, jnp.full(matrices, norm / math.sqrt(matrices)))


def at_a_time(model: ModelConfig) -> int:
    """How many canaries to score together."""
    return max(_SIGNS_AT_A_TIME // _count_signs(_shapes(model)), 1)


def _along(
    model: ModelConfig, weights: dict[str, Any], example: Example, shapes: Shapes, signs: jax.Array, norms: jax.Array
) -> jax.Array:
    """A loss whose gradient in each matrix has its norm, and is a product of two vectors of signs.

    The product is repeated for each token, so that most of its squared norm is in the terms between tokens.
    """

    def of_matrix(name: str, weight: Any, signs: jax.Array) -> jax.Array:
        inputs, outputs = shapes[name][-2:]
        left = jnp.broadcast_to(signs[:inputs].astype(model.dtype), (example.tokens.size, inputs))
        # Through `matmul`, once, so that a weight that uses book-keeping gets its factors as it does from the decoder.
        products = bookkeeping.matmul(left, weight[None] if _is_vector(model, name) else weight)
        return jnp.sum(products * signs[inputs:]) / (example.tokens.size * math.sqrt(inputs * outputs))

    parts: list[jax.Array] = []
    for name, shape in shapes.items():
        own, signs = jnp.split(signs, [_count_signs({name: shape})])
        part, weight, own = functools.partial(of_matrix, name), weights[name], own.reshape(*shape[:-2], -1)
        if isinstance(weight, list):  # Unrolled layers.
            parts.extend(map(part, weight, own))
        else:
            parts.append(jax.vmap(part)(weight, own) if len(shape) > 2 else part(weight, own))
    return jnp.where(example.loss_mask.ravel()[0], jnp.sum(jnp.hstack(parts) * norms), 0)


@functools.cache
def _shapes(model: ModelConfig) -> Shapes:
    """Of the trained weights. A norm scale is a matrix of one row."""
    trained = lora.split(model, decoder.weight_shapes(model))[0]
    return {
        name: (*weight.shape[:-1], 1, weight.shape[-1]) if _is_vector(model, name) else weight.shape
        for name, weight in trained.items()
    }


def _count_signs(shapes: Shapes) -> int:
    return sum(math.prod(shape[:-2]) * sum(shape[-2:]) for shape in shapes.values())


def _is_vector(model: ModelConfig, name: str) -> bool:
    return decoder.declarations(model)[name].is_vector


def _key(number: jax.Array) -> jax.Array:
    return jax.random.fold_in(jax.random.key(0), number)
