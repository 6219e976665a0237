"""The decoder, its weights by name, and its per-example loss.

The rest of the product holds a model as a config and a flat dict of weights. `assemble` makes a `Decoder` of the two.

Axes: U sequences, T tokens, D width, V vocabulary.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, traverse_util

from vaultgemma.data.example import Example
from vaultgemma.model import families, frozen, local_start
from vaultgemma.model.layers import (
    PROJECTED,
    Attention,
    AttentionSettings,
    Cache,
    Embedding,
    GatedMLP,
    RMSNorm,
    rotation_speeds,
)
from vaultgemma.model.loss import cross_entropy
from vaultgemma.model.settings import ModelConfig
from vaultgemma.runtime.declarations import Declarations

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Float32, Int, PRNGKeyArray

Weights = dict[str, jax.Array]  # By dotted name. Those under "blocks." lead with a layer axis.


class Block(nnx.Module):
    def __init__(self, config: ModelConfig, key: PRNGKeyArray) -> None:
        keys = jax.random.split(key)
        self.attention_norm = RMSNorm(config)
        self.attention = Attention(config, keys[0])
        self.mlp_norm = RMSNorm(config)
        self.mlp = GatedMLP(config, keys[1])
        self.has_post_norms = families.named(config.family).has_post_norms
        if self.has_post_norms:
            self.post_attention_norm = RMSNorm(config)
            self.post_mlp_norm = RMSNorm(config)

    def __call__(
        self,
        x: Float[Array, "T D"],
        cache: Cache | None,
        positions: Int[Array, "U T"],
        settings: AttentionSettings,
        segments: Int[Array, "U T"] | None = None,
    ) -> tuple[Float[Array, "T D"], Cache | None]:
        attended, cache = self.attention(self.attention_norm(x), cache, positions, settings, segments)
        x = x + (self.post_attention_norm(attended) if self.has_post_norms else attended)
        mixed = self.mlp(self.mlp_norm(x))
        return x + (self.post_mlp_norm(mixed) if self.has_post_norms else mixed), cache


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
        self,
        tokens: Int[Array, "*U T"],
        caches: list[Cache] | None = None,
        start: Int[Array, "*U 1"] | int = 0,
        segments: Int[Array, "*U T"] | None = None,
    ) -> tuple[Float[Array, "T D"], list[Cache] | None]:
        """The final hidden states of tokens that begin at position `start`, and the caches with those tokens in them.

        There may be U sequences. They go end to end, and only attention tells them apart. With `segments` it tells
        their documents apart too. A cache holds one document, and takes none.
        """
        positions = jnp.broadcast_to(start + jnp.arange(tokens.shape[-1]), jnp.atleast_2d(tokens).shape)
        x = self.embedding.look_up(tokens.ravel())
        if caches is None:
            x = self._through_blocks(x, positions, None if segments is None else jnp.atleast_2d(segments))
        else:
            x, caches = self._through_caches(x, caches, positions)
        return self.final_norm(x), caches

    def _through_blocks(self, x: Array, positions: Array, segments: Array | None) -> Array:
        shared, differing = _attention_settings(self.config, length=positions.shape[1])
        layers = (self.blocks, differing)

        def apply(x: Array, layer: Any) -> tuple[Array, Cache | None]:
            block, own = layer
            return block(x, None, positions, shared if own is None else own, segments)

        if self.config.remat:
            apply = jax.checkpoint(apply, prevent_cse=not self.config.scan_layers)
        elif self.config.lora_rank and self.config.scan_layers:
            # All else is quicker to compute again than to stack and read back, and would take most of the memory.
            policy = jax.checkpoint_policies.save_only_these_names(PROJECTED)
            apply = jax.checkpoint(apply, prevent_cse=False, policy=policy)
        if self.config.scan_layers:
            return jax.lax.scan(apply, x, layers)[0]
        for index in range(self.config.layers):
            x, _ = apply(x, _one_layer(layers, index))
        return x

    def _through_caches(self, x: Array, caches: list[Cache], positions: Array) -> tuple[Array, list[Cache]]:
        shared, differing = _attention_settings(self.config, length=caches[0].keys.shape[-2])
        layers = (self.blocks, differing)

        @jax.jit  # So that unrolled layers are traced once.
        def apply(state: tuple[Array, Cache], layer_and_place: tuple[Any, Array | int]) -> tuple[Any, None]:
            x, cache = state
            (block, own), place_in_cache = layer_and_place
            return block(x, cache._replace(layer=place_in_cache), positions, shared if own is None else own), None

        if self.config.scan_layers:
            # As the scan's input and output instead of its state, the whole cache would be copied for every token.
            (x, cache), _ = jax.lax.scan(apply, (x, caches[0]), (layers, jnp.arange(self.config.layers)))
            return x, [cache]
        extended = []
        for index, cache in enumerate(caches):
            (x, cache), _ = apply((x, cache), (_one_layer(layers, index), 0))
            extended.append(cache)
        return x, extended


def _attention_settings(config: ModelConfig, length: int) -> tuple[AttentionSettings | None, AttentionSettings | None]:
    """The settings that all the layers share, and None; or, if they differ, None and each layer's, stacked.

    Shared settings are constants of the compiled program. A window that covers all `length` tokens counts as none, so
    that the fused kernels can be used.
    """
    layers = config.attention_by_layer()
    speeds = np.stack([rotation_speeds(config, layer.rope_theta, layer.scales_rope) for layer in layers])
    windows = np.array([layer.window if layer.slides_within(length) else length for layer in layers], np.int32)
    settings = AttentionSettings(speeds, windows if windows.min() < length else None)
    if (speeds == speeds[0]).all() and (windows == windows[0]).all():
        return _one_layer(settings, 0), None
    return None, settings


def _one_layer(layers: Any, index: int) -> Any:
    """From a tree whose leaves are stacked by layer, or are lists as `by_layer` makes them."""
    return jax.tree.map(itemgetter(index), layers, is_leaf=_is_list)


def init_weights(config: ModelConfig, seed: int) -> Weights:
    """Float32 weights. They are public: the seed has nothing to do with the secret."""
    weights = _by_name(Decoder(config, jax.random.key(seed)))
    return local_start.applied(config, weights) if config.init == "local" else weights


def weight_shapes(config: ModelConfig) -> dict[str, jax.ShapeDtypeStruct]:
    """In the order of their names, as JAX orders a dict."""
    return dict(sorted(_by_name(_without_values(config)).items()))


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
    declared = declarations(config)
    # For each value of a matrix: two operations forwards, two for its input's gradient, and two for its own.
    base_cost = 4 if config.lora_rank else 6
    operations = base_cost * config.vocab_size * config.width  # The head. Looking a token up is no matmul.
    for name, weight in weight_shapes(config).items():
        if declared[name].role == "matrix":
            operations += (6 if declared[name].is_adapter else base_cost) * weight.size
    length = config.sequence_length
    for layer in config.attention_by_layer():
        window = min(layer.window or length, length)
        twice_seen = 2 * window - window**2 // length  # By a query, on average. The first few see less than a window.
        operations += 6 * config.heads * config.head_size * twice_seen
    return operations


def activations_per_token(config: ModelConfig, parts: int) -> int:
    """An estimate of the values that one block keeps for the backward pass, on each of a model axis's `parts`."""
    family, scores = families.named(config.family), config.heads * config.sequence_length
    whole, split = 10 * config.width, 4 * config.mlp_width + 2 * scores
    if family.has_post_norms:
        whole += 4 * config.width
    if family.has_qk_norms:
        split += 2 * (config.heads + config.kv_heads) * config.head_size
    if config.attention_cap:
        split += 2 * scores
    return whole + split // parts


def for_compute(config: ModelConfig, weights: Weights) -> Weights:
    """The weights in the dtype of the computation, which the decoder takes from them."""
    return {name: weight.astype(config.dtype) for name, weight in weights.items()}


def full_precision(config: ModelConfig) -> contextlib.AbstractContextManager[Any]:
    """For scoring and decoding. Left to itself, a GPU multiplies float32 matrices with 11 bits, and a TPU with 8."""
    return jax.default_matmul_precision("highest") if config.dtype == "float32" else contextlib.nullcontext()


def by_layer(config: ModelConfig, weights: Weights) -> dict[str, Any]:
    """For unrolled layers, block weights as lists, so that no pass has to slice them or stack their gradients."""
    if config.scan_layers:
        return dict(weights)
    declared = declarations(config)
    return {name: list(weight) if "layers" in declared[name].axes else weight for name, weight in weights.items()}


def stacked(weights: dict[str, Any], axis: int = 0) -> Weights:
    """The inverse of `by_layer`."""
    return {name: jnp.stack(weight, axis) if _is_list(weight) else weight for name, weight in weights.items()}


def assemble(config: ModelConfig, weights: Weights) -> Decoder:
    """The decoder that computes with these weights."""
    return nnx.merge(_structure(config), traverse_util.unflatten_dict(weights, sep="."))


def empty_caches(config: ModelConfig, sequences: int, length: int, dtype: str) -> list[Cache]:
    """One for all layers if they are scanned, and otherwise one for each."""
    count = 1 if config.scan_layers else config.layers
    shape = (config.layers // count, sequences, config.kv_heads, length, config.head_size)
    return [Cache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)) for _ in range(count)]


def token_losses(
    config: ModelConfig, weights: Weights, example: Example, frozen_head: int = 0
) -> Float32[Array, "*U T"]:
    """Nats for each token, given the start token and those before it. A token outside the loss mask costs zero.

    The z-loss is in their gradient, and not in their values. With `frozen_head`, the head gets no gradient and takes
    only the scored tokens, so many at a time.
    """
    model, targets = assemble(config, weights), example.tokens
    table = model.output.table.get_value()
    of_tokens = functools.partial(
        cross_entropy, max_logits=config.max_logits, z_loss=config.z_loss, cap=config.logit_cap
    )
    inputs = _predicting(model, example), table, targets.ravel()
    if frozen_head:
        losses = frozen.scored_losses(of_tokens, *inputs, example.loss_mask.ravel(), frozen_head)
    else:
        losses = of_tokens(*inputs)
    return jnp.where(example.loss_mask, losses.reshape(targets.shape), 0)


def token_logits(config: ModelConfig, weights: Weights, example: Example) -> Float32[Array, "*U T V"]:
    """The logits that predict each token, for a loss that needs them all. `max_logits` does not bound them."""
    model = assemble(config, weights)
    return model.output.logits(_predicting(model, example)).reshape(*example.tokens.shape, -1)


def _predicting(model: Decoder, example: Example) -> Float[Array, "T D"]:
    """The hidden state that predicts each token."""
    config = model.config

    def one_later(array: Array, first: int) -> Array:
        return jnp.concatenate([jnp.full((*array.shape[:-1], 1), first), array[..., :-1]], axis=-1)

    inputs, segments = one_later(example.tokens, config.bos_id), None
    if config.document_masking:
        # Each document follows a start token, as a prompt does, and not the end of the one before. Positions need not
        # restart, since the rotary embedding sees only their differences.
        segments = example.segments
        inputs = jnp.where(segments != one_later(segments, 0), config.bos_id, inputs)
    # A conversation is read as its template wrote it. A start token before it would be one that no chat program sends.
    is_conversation = jnp.broadcast_to(example.is_conversation, inputs.shape)
    hidden = model(jnp.where(is_conversation, example.tokens, inputs), segments=segments)[0]
    rows = hidden.reshape(*inputs.shape, -1)
    later = jnp.concatenate([jnp.zeros_like(rows[..., :1, :]), rows[..., :-1, :]], axis=-2)
    return jnp.where(is_conversation[..., None], later, rows).reshape(hidden.shape)


def unit_loss(config: ModelConfig, weights: Weights, example: Example, frozen_head: int = 0) -> Float32[Array, ""]:
    """The mean over a unit's U sequences of the mean over their scored tokens.

    It reads no other unit, even for a count, so clipping its gradient bounds all that the unit can change.
    """
    counts = example.loss_mask.sum(-1)
    losses = token_losses(config, weights, example, frozen_head).sum(-1) / jnp.maximum(counts, 1)
    return losses.sum() / jnp.maximum((counts > 0).sum(), 1)


def _by_name(model: Decoder) -> dict[str, Any]:
    return traverse_util.flatten_dict(nnx.to_pure_dict(nnx.state(model)), sep=".")


def _is_list(node: Any) -> bool:
    return isinstance(node, list)


@functools.cache
def _structure(config: ModelConfig) -> Any:
    return nnx.graphdef(_without_values(config))


@functools.cache
def _without_values(config: ModelConfig) -> Decoder:
    return jax.eval_shape(lambda: Decoder(config, jax.random.key(0)))
