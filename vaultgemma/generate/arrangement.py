"""How a model's weights and cache are held for decoding, where a token's work is little more than reading them.

An accelerator takes them as they are, in a scan over the layers. XLA's CPU backend would then copy them for every
token: the scan copies each layer out of its stack, and JAX 0.10 widens what is in bfloat16.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from vaultgemma.model import decoder
from vaultgemma.model.settings import ModelConfig


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Narrow:
    """A bfloat16 matrix that a CPU multiplies as it is: into float32, and by two rows or more."""

    matrix: jax.Array

    def __rmatmul__(self, x: jax.Array) -> jax.Array:
        return jnp.matmul(_two_or_more(x), self.matrix, preferred_element_type=jnp.float32)[: len(x)].astype(x.dtype)


def arrange(config: ModelConfig, weights: decoder.Weights, platform: str) -> tuple[ModelConfig, dict[str, Any]]:
    """The config and the weights to decode with. Layers are unrolled only on a CPU, as views of their stack."""
    config = dataclasses.replace(config, scan_layers=platform != "cpu")
    weights = decoder.for_compute(config, weights)
    if config.scan_layers:
        return config, jax.device_put(weights)
    layers = jax.device_put(decoder.by_layer(config, jax.device_get(weights)))
    declared = decoder.declarations(config)
    narrow = [name for name in layers if declared[name].role == "matrix" and config.dtype == "bfloat16"]
    return config, layers | {name: list(map(_Narrow, layers[name])) for name in narrow}


def cache_dtype(config: ModelConfig) -> str:
    """For an arranged config."""
    return config.dtype if config.scan_layers else "float32"


def logits(hidden: jax.Array, table: jax.Array) -> jax.Array:
    """In float32. A CPU is faster with the table on the left, and without the barrier XLA would swap the two."""
    rows = _two_or_more(hidden) if table.dtype == jnp.bfloat16 else hidden
    columns = jnp.einsum("vd,ud->vu", table, rows, preferred_element_type=jnp.float32)
    return jax.lax.optimization_barrier(columns).T[: len(hidden)]


def _two_or_more(rows: jax.Array) -> jax.Array:
    return rows if len(rows) > 1 else jnp.concatenate([rows, rows])
