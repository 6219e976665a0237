"""`model.init=local`: first weights that suit noisy gradients. They read no text, and so cost no ε.

From random weights, attention is spread over the whole context and brings in little but noise. Its own gradient is then
too faint to correct that under the mechanism's noise, and training turns it down instead: the model stays close to a
table of token pairs. Here the first layer attends to the token before from the start, so its values are worth learning.

Queries and keys get the same constant vector as their bias, and the queries' is turned back by one position. The rotary
embedding then lines the two up exactly where the key is one token earlier. Nothing is frozen.
"""

import jax
import jax.numpy as jnp
import numpy as np

from vaultgemma.model.layers import rotation_speeds
from vaultgemma.model.settings import ModelConfig

# Of the score of the token before, over those of its two neighbours. Random and noisy kernels would drown a small one.
_LEAD = 32.0
_SLOWEST = 1 / 20  # Of the fastest rotation. Slower pairs hardly tell neighbours apart, and are left to match content.


def applied(config: ModelConfig, weights: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """From the plain first weights of a model with biases in attention."""
    query, key = _looking_back(config)
    weights = dict(weights)
    for name, bias in (("query", np.tile(query, config.heads)), ("key", np.tile(key, config.kv_heads))):
        name = f"blocks.attention.{name}.bias"
        weights[name] = weights[name].at[0].set(bias)
    if not config.tied_embeddings:
        # A random head is an error in every logit, which a rare token's few gradients never undo.
        weights["head.table"] = jnp.zeros_like(weights["head.table"])
    return weights


def _looking_back(config: ModelConfig) -> tuple[np.ndarray, np.ndarray]:
    """One head's query and key. At a distance d, a pair of coordinates scores in proportion to cos(speed (d - 1))."""
    speeds = rotation_speeds(config, config.attention_pattern()[0].rope_theta).astype(np.float64)
    used = speeds >= _SLOWEST * speeds.max()
    lead = np.sum(1 - np.cos(speeds[used])) / config.head_size**0.5
    lengths = used * (_LEAD / lead) ** 0.5
    query = np.concatenate([lengths * np.cos(speeds), -lengths * np.sin(speeds)])
    key = np.concatenate([lengths, np.zeros_like(lengths)])
    return query.astype(np.float32), key.astype(np.float32)
