"""Causal attention for one example: written out, or by a backend's fused kernel, which never stores the scores.

With `segments`, which number each token's document, a token sees only its own document.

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
from jax.sharding import PartitionSpec as P

from vaultgemma.errors import InputError
from vaultgemma.model.settings import Kernel, ModelConfig
from vaultgemma.runtime import sharding

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, Int

Window: TypeAlias = jax.Array | np.ndarray | int | None  # How many tokens a query sees, counting its own; or all.

_log = logging.getLogger(__name__)
_LEAST_BLOCK = 128
_FUSED: dict[str, Kernel] = {"tpu": "splash", "gpu": "cudnn"}


def soft_capped(x: Array, cap: float | None) -> Array:
    """Scores or logits, bent smoothly so that they stay within ±`cap`."""
    return x if cap is None else cap * jnp.tanh(x / cap)


def plain(
    queries: Float[Array, "T H E"],
    keys: Float[Array, "T K E"],
    values: Float[Array, "T K E"],
    segments: Int[Array, " T"] | None = None,
    window: Window = None,
    cap: float | None = None,
) -> Float[Array, "T H E"]:
    """Attention written out, in up to four blocks of queries, each of which skips the keys after it."""
    block = max(math.ceil(len(queries) / 4), _LEAST_BLOCK)
    attended = []
    for start in range(0, len(queries), block):
        end = start + block
        allowed = None if segments is None else segments[start:end, None] == segments[:end]
        attended.append(from_position(queries[start:end], keys[:end], values[:end], start, window, allowed, cap))
    return jnp.concatenate(attended)


def from_position(
    queries: Float[Array, "T H E"],
    keys: Float[Array, "S K E"],
    values: Float[Array, "S K E"],
    start: Array | int,
    window: Window = None,
    allowed: Bool[Array, "T S"] | None = None,
    cap: float | None = None,
) -> Float[Array, "T H E"]:
    """For queries that begin at position `start`, and keys at 0. Consecutive query heads share a key-value head."""
    length, heads, head_size = queries.shape
    kv_heads = keys.shape[1]
    # A group's queries are the rows of one matrix, so that the scores are never transposed.
    rows = (queries * head_size**-0.5).reshape(length, kv_heads, -1).swapaxes(0, 1).reshape(kv_heads, -1, head_size)
    positions = start + jnp.arange(rows.shape[1]) // (heads // kv_heads)
    scores = soft_capped(jnp.einsum("kre,ske->krs", rows, keys, preferred_element_type=jnp.float32), cap)
    is_seen = jnp.arange(len(keys)) <= positions[:, None]
    if window is not None:
        # Padding may lie past the last key. It must still see one, or its softmax would be NaN.
        newest = jnp.minimum(positions, len(keys) - 1)
        is_seen &= newest[:, None] - jnp.arange(len(keys)) < window
    if allowed is not None:
        is_seen &= jnp.repeat(allowed, heads // kv_heads, axis=0)
    scores = jnp.where(is_seen, scores, -jnp.inf)
    # Dividing the output instead of the weights saves a pass over the scores, each way.
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
    mixed = jnp.einsum("krs,ske->kre", weights.astype(values.dtype), values)
    # As a plain matrix: with one key-value head, a CPU's backward pass would otherwise sum ten times as slowly.
    mixed = mixed.reshape(-1, head_size) / weights.sum(-1).reshape(-1, 1)
    return mixed.astype(values.dtype).reshape(kv_heads, length, -1).swapaxes(0, 1).reshape(queries.shape)


def cudnn(queries: Array, keys: Array, values: Array, segments: Array | None = None) -> Array:
    """NVIDIA's kernel for GPUs."""
    length, heads, _ = queries.shape
    mask = None
    if segments is not None:
        # Under vmap, JAX cannot take one mask for all the heads.
        mask = jnp.broadcast_to(segments[:, None] == segments, (heads, length, length))
    return jax.nn.dot_product_attention(queries, keys, values, mask=mask, is_causal=True, implementation="cudnn")


def splash(
    queries: Array, keys: Array, values: Array, segments: Array | None = None, *, interpret: bool = False
) -> Array:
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
    ids = None if segments is None else kernels.SegmentIds(q=segments, kv=segments)
    return kernel(scaled.swapaxes(0, 1), keys.swapaxes(0, 1), values.swapaxes(0, 1), ids).swapaxes(0, 1)


KERNELS: dict[str, Any] = {"auto": plain, "plain": plain, "cudnn": cudnn, "splash": splash}


def with_kernel(name: Kernel, queries: Array, keys: Array, values: Array, segments: Array | None = None) -> Array:
    """GSPMD cannot split a fused kernel, so each device of a model axis runs it on heads of its own."""
    kernel, mesh = KERNELS[name], jax.sharding.get_abstract_mesh()
    if kernel is plain or sharding.MODEL not in mesh.auto_axes:
        return kernel(queries, keys, values, segments)
    # Each device needs a whole key-value head, so those that share one get a copy each.
    copies = math.lcm(keys.shape[1], mesh.shape[sharding.MODEL]) // keys.shape[1]
    keys, values = (jnp.repeat(part, copies, axis=1) for part in (keys, values))
    by_head = P(None, sharding.MODEL)
    specs: dict[str, Any] = {"in_specs": (by_head, by_head, by_head, P()), "out_specs": by_head}
    return jax.shard_map(kernel, axis_names={sharding.MODEL}, check_vma=False, **specs)(queries, keys, values, segments)


@functools.cache
def choose(config: ModelConfig, platform: str, model_axis: int = 1, *, tries: bool = True) -> Kernel:
    """The kernel to train with: a fused one where it fits, unless the config names one. A dry run `tries` none."""
    if config.attention == "plain":
        return "plain"
    obstacle = _obstacle(config, platform, model_axis, tries)
    if not obstacle:
        return _FUSED[platform]
    if config.attention != "auto":
        raise InputError(f"model.attention={config.attention} cannot be used: {obstacle}. Set it to auto.")
    if platform in _FUSED:
        _log.info("Attention is not fused: %s.", obstacle)
    return "plain"


def _obstacle(config: ModelConfig, platform: str, model_axis: int, tries: bool) -> str:
    """Why the platform's fused kernel cannot be used, or an empty string."""
    fused = _FUSED.get(platform)
    if fused is None or config.attention not in ("auto", fused):
        return f"the devices are {platform.upper()}s"
    if config.dtype != "bfloat16":
        return "it needs model.dtype=bfloat16"
    if any(layer.slides_within(config.sequence_length) for layer in config.attention_pattern()):
        return "a layer has a sliding window that is shorter than the sequence"
    if config.attention_cap is not None:
        return "the scores have a soft-cap"
    if fused == "splash":
        if config.sequence_length % 128 or config.head_size % 128:
            return "it needs a sequence length and a head size that are multiples of 128"
        if jax.default_backend() != "tpu":  # A program for TPUs that are not attached is only compiled.
            return ""
    return _trial(fused, config, model_axis) if tries else ""


def _trial(name: Kernel, config: ModelConfig, model_axis: int = 1) -> str:
    """What stops a kernel, if anything. Support varies by device, version and shape, so it is tried on random input."""
    length, rng = config.sequence_length, np.random.default_rng(0)
    inputs = [
        rng.standard_normal((2, length, heads, config.head_size), np.float32).astype(jnp.bfloat16)
        for heads in (config.heads, config.kv_heads, config.kv_heads)
    ]
    # The two rows are cut differently, so a kernel that gave one unit another's mask would fail.
    segments = (np.arange(length) * [[2], [5]] // length + 1).astype(np.int32) if config.document_masking else None
    # As in the step, but on this host's devices alone, so that a refusal leaves no other host waiting.
    devices = jax.local_devices()[: math.gcd(model_axis, jax.local_device_count())]
    mesh = jax.sharding.Mesh(np.array([[devices]]), (*sharding.ROWS, sharding.MODEL))
    manual = set(mesh.axis_names if len(devices) == 1 else sharding.ROWS)

    def gradients(kernel: Kernel) -> np.ndarray:
        def squares(inputs: tuple[Array, Array, Array], segments: Array | None) -> Array:
            return jnp.square(with_kernel(kernel, *inputs, segments).astype(jnp.float32)).sum()

        of_rows = jax.vmap(jax.grad(squares))
        in_a_lane = jax.shard_map(of_rows, mesh=mesh, in_specs=P(), out_specs=P(), axis_names=manual, check_vma=False)
        # Compiled apart, or a trial that is asked for while a step is traced would become part of that step.
        compiled = jax.jit(in_a_lane).lower(inputs, segments).compile()
        return np.concatenate(compiled(inputs, segments), axis=2).astype(np.float32)

    expected = gradients("plain")
    try:
        error = np.linalg.norm(gradients(name) - expected) / np.linalg.norm(expected)
    except Exception as refusal:  # JAX, XLA and the kernels each refuse with a type of their own.
        reason = str(refusal).strip().partition("\n")[0]
        return f"{name} refused ({reason[:200]})"
    return "" if error < 0.05 else f"{name}'s gradients differ from the plain ones"
