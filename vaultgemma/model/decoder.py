"""The decoder, its weights by name, and its per-example loss."""

from __future__ import annotations

import dataclasses
import functools
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from flax import nnx, traverse_util

from vaultgemma.data.example import Example
from vaultgemma.model import lora
from vaultgemma.model.layers import Attention, Cache, Embedding, GatedMLP, RMSNorm
from vaultgemma.model.loss import cross_entropy
from vaultgemma.model.settings import ModelConfig
from vaultgemma.runtime.declarations import Declarations

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Float32, Int, PRNGKeyArray

Weights = dict[str, jax.Array]  # By dotted name. Those under "blocks." lead with a layer axis.


class Block(nnx.Module):
    def __init__(self, config: ModelConfig, key: PRNGKeyArray) -> None:
        keys = jax.random.split(key)
        self.attention_norm, self.attention = RMSNorm(config), Attention(config, keys[0])
        self.mlp_norm, self.mlp = RMSNorm(config), GatedMLP(config, keys[1])

    def __call__(
        self, x: Float[Array, "T D"], cache: Cache | None, positions: Int[Array, "U T"]
    ) -> tuple[Float[Array, "T D"], Cache | None]:
        attended, cache = self.attention(self.attention_norm(x), cache, positions)
        x = x + attended
        return x + self.mlp(self.mlp_norm(x)), cache


class Decoder(nnx.Module):
    def __init__(self, config: ModelConfig, key: PRNGKeyArray) -> None:
        self.config = config
        keys = jax.random.split(key, 1 + config.layers)
        self.embedding = Embedding(config, keys[0])
        self.blocks = jax.vmap(lambda key: Block(config, key))(keys[1:])
        self.final_norm = RMSNorm(config)
        if not config.tied_embeddings:
            self.head = Embedding(config, jax.random.fold_in(keys[0], 1))

    @property
    def output(self) -> Embedding:
        """The table that turns hidden states into logits."""
        return self.embedding if self.config.tied_embeddings else self.head

    def __call__(
        self, tokens: Int[Array, "*U T"], caches: list[Cache] | None = None, start: Int[Array, "*U 1"] | int = 0
    ) -> tuple[Float[Array, "T D"], list[Cache] | None]:
        """The final hidden states of tokens that begin at position `start`, and the caches with those tokens in them.

        There may be U sequences. They go end to end, and only attention tells them apart.
        """
        positions = jnp.broadcast_to(start + jnp.arange(tokens.shape[-1]), jnp.atleast_2d(tokens).shape)

        def apply(x: Array, block: Block) -> tuple[Array, Cache | None]:
            return block(x, None, positions)

        if self.config.remat:
            apply = jax.checkpoint(apply, prevent_cse=not self.config.scan_layers)
        x = self.embedding.look_up(tokens.ravel())
        if caches is not None:
            x, caches = self._through_caches(x, caches, positions)
        elif self.config.scan_layers:
            x, _ = jax.lax.scan(apply, x, self.blocks)
        else:
            for index in range(self.config.layers):
                x, _ = apply(x, self._block(index))
        return self.final_norm(x), caches

    def _through_caches(self, x: Array, caches: list[Cache], positions: Array) -> tuple[Array, list[Cache]]:
        @jax.jit  # So that unrolled layers are traced once.
        def apply(state: tuple[Array, Cache], layer: tuple[Block, Array | int]) -> tuple[Any, None]:
            (x, cache), (block, index) = state, layer
            return block(x, cache._replace(layer=index), positions), None

        if self.config.scan_layers:
            # As the scan's input and output instead of its state, the whole cache would be copied for every token.
            (x, cache), _ = jax.lax.scan(apply, (x, caches[0]), (self.blocks, jnp.arange(self.config.layers)))
            return x, [cache]
        extended = []
        for index, cache in enumerate(caches):
            (x, cache), _ = apply((x, cache), (self._block(index), 0))
            extended.append(cache)
        return x, extended

    def _block(self, index: int) -> Block:
        return jax.tree.map(itemgetter(index), self.blocks, is_leaf=_is_list)


def init_weights(config: ModelConfig, seed: int) -> Weights:
    """Float32 weights. They are public: the seed has nothing to do with the secret."""
    return traverse_util.flatten_dict(nnx.to_pure_dict(nnx.state(Decoder(config, jax.random.key(seed)))), sep=".")


def weight_shapes(config: ModelConfig) -> dict[str, jax.ShapeDtypeStruct]:
    return jax.eval_shape(lambda: init_weights(config, 0))


@functools.cache
def declarations(config: ModelConfig) -> Declarations:
    """The role and the axes of each weight, as the layer that makes it declares them."""
    declared = {}
    for path, weight in nnx.to_flat_state(nnx.state(_without_values(config))):
        declaration = weight.get_metadata()["declaration"]
        if path[0] == "blocks":
            declaration = dataclasses.replace(declaration, axes=("layers", *declaration.axes))
        declared[".".join(map(str, path))] = declaration
    return declared


def count_parameters(config: ModelConfig) -> int:
    return sum(weight.size for weight in weight_shapes(config).values())


def operations_per_token(config: ModelConfig) -> int:
    """The matmuls of a plain forward and backward pass, without masked attention, clipping or rematerialisation."""
    idle = ".scale" if config.tied_embeddings else (".scale", "embedding.table")
    trained, frozen = (
        sum(weight.size for name, weight in part.items() if not name.endswith(idle))
        for part in lora.split(config, weight_shapes(config))
    )
    return 6 * trained + 4 * frozen + 6 * config.layers * config.heads * config.head_size * config.sequence_length


def for_compute(config: ModelConfig, weights: Weights) -> Weights:
    """The weights in the dtype of the computation, which the decoder takes from them."""
    return {name: weight.astype(config.dtype) for name, weight in weights.items()}


def by_layer(config: ModelConfig, weights: Weights) -> dict[str, Any]:
    """For unrolled layers, block weights as lists, so that no pass has to slice them or stack their gradients."""
    split = not config.scan_layers
    return {name: list(weight) if split and name.startswith("blocks.") else weight for name, weight in weights.items()}


def stacked(weights: dict[str, Any], axis: int = 0) -> Weights:
    """The inverse of `by_layer`."""
    return {name: jnp.stack(weight, axis) if _is_list(weight) else weight for name, weight in weights.items()}


def assemble(config: ModelConfig, weights: Weights) -> Decoder:
    return nnx.merge(_structure(config), traverse_util.unflatten_dict(weights, sep="."))


def empty_caches(config: ModelConfig, sequences: int, length: int, dtype: str) -> list[Cache]:
    """One for all layers if they are scanned, and otherwise one for each."""
    count = 1 if config.scan_layers else config.layers
    shape = (config.layers // count, sequences, config.kv_heads, length, config.head_size)
    return [Cache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)) for _ in range(count)]


def token_losses(config: ModelConfig, weights: Weights, example: Example) -> Float32[Array, "*U T"]:
    """Nats for each token, given the start token and those before it. A token outside the loss mask costs zero."""
    model, targets = assemble(config, weights), example.tokens
    start = jnp.full((*targets.shape[:-1], 1), config.bos_id)
    hidden, _ = model(jnp.concatenate([start, targets[..., :-1]], axis=-1))
    losses = cross_entropy(hidden, model.output.table.get_value(), targets.ravel(), config.max_logits)
    return jnp.where(example.loss_mask, losses.reshape(targets.shape), 0)


def unit_loss(config: ModelConfig, weights: Weights, example: Example) -> Float32[Array, ""]:
    """The mean over a unit's U sequences of the mean over their scored tokens.

    It reads no other unit, even for a count, so clipping its gradient bounds all that the unit can change.
    """
    counts = example.loss_mask.sum(-1)
    losses = token_losses(config, weights, example).sum(-1) / jnp.maximum(counts, 1)
    return losses.sum() / jnp.maximum((counts > 0).sum(), 1)


def _is_list(node: Any) -> bool:
    return isinstance(node, list)


@functools.cache
def _structure(config: ModelConfig) -> Any:
    return nnx.graphdef(_without_values(config))


@functools.cache
def _without_values(config: ModelConfig) -> Decoder:
    return jax.eval_shape(lambda: Decoder(config, jax.random.key(0)))
