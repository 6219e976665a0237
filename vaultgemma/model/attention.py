"""Causal attention for one example: written out, or by a backend's fused kernel, which never stores the scores.

Axes: T queries, S attended tokens, H query heads, K key-value heads, R rows of a group's queries, E head size.
"""

from __future__ import annotations

import functools
import logging
import math
from typing import TYPE_CHECKING, Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from vaultgemma.errors import InputError
from vaultgemma.model.settings import Kernel, ModelConfig

if TYPE_CHECKING:
    from jaxtyping import Array, Float

Window: TypeAlias = jax.Array | np.ndarray | int | None  # How many tokens a query sees, counting its own; or all.

_log = logging.getLogger(__name__)
_LEAST_BLOCK = 128
_FUSED: dict[str, Kernel] = {"tpu": "splash", "gpu": "cudnn"}


def plain(
    queries: Float[Array, "T H E"], keys: Float[Array, "T K E"], values: Float[Array, "T K E"], window: Window = None
) -> Float[Array, "T H E"]:
    """Attention written out, in up to four blocks of queries, each of which skips the keys after it."""
    block = max(math.ceil(len(queries) / 4), _LEAST_BLOCK)
    attended = []
    for start in range(0, len(queries), block):
        end = start + block
        attended.append(from_position(queries[start:end], keys[:end], values[:end], start, window))
    return jnp.concatenate(attended)


def from_position(
    queries: Float[Array, "T H E"],
    keys: Float[Array, "S K E"],
    values: Float[Array, "S K E"],
    start: Array | int,
    window: Window = None,
) -> Float[Array, "T H E"]:
    """For queries that begin at position `start`, and keys at 0. Consecutive query heads share a key-value head."""
    length, heads, head_size = queries.shape
    kv_heads = keys.shape[1]
    # A group's queries are the rows of one matrix, so that the scores are never transposed.
    rows = (queries * head_size**-0.5).reshape(length, kv_heads, -1).swapaxes(0, 1).reshape(kv_heads, -1, head_size)
    positions = start + jnp.arange(rows.shape[1]) // (heads // kv_heads)
    scores = jnp.einsum("kre,ske->krs", rows, keys, preferred_element_type=jnp.float32)
    is_seen = jnp.arange(len(keys)) <= positions[:, None]
    if window is not None:
        # Padding may lie past the last key. It must still see one, or its softmax would be NaN.
        newest = jnp.minimum(positions, len(keys) - 1)
        is_seen &= newest[:, None] - jnp.arange(len(keys)) < window
    scores = jnp.where(is_seen, scores, -jnp.inf)
    # Dividing the output instead of the weights saves a pass over the scores, each way.
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
    mixed = jnp.einsum("krs,ske->kre", weights.astype(values.dtype), values) / weights.sum(-1, keepdims=True)
    return mixed.astype(values.dtype).reshape(kv_heads, length, -1).swapaxes(0, 1).reshape(queries.shape)


def cudnn(queries: Array, keys: Array, values: Array) -> Array:
    """NVIDIA's kernel for GPUs."""
    return jax.nn.dot_product_attention(queries, keys, values, is_causal=True, implementation="cudnn")


def splash(queries: Array, keys: Array, values: Array, *, interpret: bool = False) -> Array:
    """JAX's Pallas kernel for TPUs. `interpret` runs it anywhere, slowly."""
    from jax.experimental.pallas.ops.tpu import splash_attention as kernels

    length, heads, head_size = queries.shape
    block = math.gcd(length, 512)
    kernel = kernels.make_splash_mha_single_device(
        kernels.MultiHeadMask([kernels.CausalMask((length, length))] * heads),
        block_sizes=kernels.BlockSizes(block, block, block_q_dkv=block, block_kv_dkv=block, use_fused_bwd_kernel=True),
        interpret=interpret,
    )
    scaled = queries * head_size**-0.5
    return kernel(scaled.swapaxes(0, 1), keys.swapaxes(0, 1), values.swapaxes(0, 1)).swapaxes(0, 1)


KERNELS: dict[str, Any] = {"auto": plain, "plain": plain, "cudnn": cudnn, "splash": splash}


@functools.cache
def choose(config: ModelConfig, platform: str) -> Kernel:
    """The kernel to train with: a fused one where it fits, unless the config names one."""
    if config.attention == "plain":
        return "plain"
    obstacle = _obstacle(config, platform)
    if not obstacle:
        return _FUSED[platform]
    if config.attention != "auto":
        raise InputError(f"model.attention={config.attention} cannot be used: {obstacle}. Set it to auto.")
    if platform in _FUSED:
        _log.info("Attention is not fused: %s.", obstacle)
    return "plain"


def _obstacle(config: ModelConfig, platform: str) -> str:
    """Why the platform's fused kernel cannot be used, or an empty string."""
    fused = _FUSED.get(platform)
    if fused is None or config.attention not in ("auto", fused):
        return f"the devices are {platform.upper()}s"
    if config.dtype != "bfloat16":
        return "it needs model.dtype=bfloat16"
    if any(layer.slides_within(config.sequence_length) for layer in config.attention_pattern()):
        return "a layer has a sliding window that is shorter than the sequence"
    if fused == "cudnn":
        return _try_cudnn(config.sequence_length, config.heads, config.kv_heads, config.head_size)
    if config.sequence_length % 128 or config.head_size % 128:
        return "it needs a sequence length and a head size that are multiples of 128"
    return ""


def _try_cudnn(length: int, heads: int, kv_heads: int, head_size: int) -> str:
    """What stops cuDNN, if anything. Its support varies by GPU, version and shape, so it is tried on random input."""
    queries, keys, values = (
        jax.random.normal(jax.random.key(seed), (2, length, count, head_size), jnp.bfloat16)
        for seed, count in enumerate((heads, kv_heads, kv_heads))
    )

    def gradients(kernel: Any) -> Array:
        grad = jax.grad(lambda inputs: jnp.square(kernel(*inputs).astype(jnp.float32)).sum())
        return jnp.concatenate(jax.jit(jax.vmap(grad))((queries, keys, values)), axis=2, dtype=jnp.float32).ravel()

    expected = gradients(plain)
    try:
        error = float(jnp.linalg.norm(gradients(cudnn) - expected) / jnp.linalg.norm(expected))
    except Exception as refusal:  # JAX, XLA and cuDNN each refuse with a type of their own.
        return f"cuDNN refused ({str(refusal).strip().splitlines()[0][:200]})"
    return "" if error < 0.05 else "cuDNN's gradients differ from the plain ones"
