"""Tokens from a model, for a batch of prompts at once: fill a key-value cache, then extend it a token at a time.

Rows, caches and prefills come in powers of two, so that few shapes are compiled.
Axes: U rows, T tokens, D width, V vocabulary.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import secrets
from collections.abc import Container, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from vaultgemma.generate.sampling import Penalty, Sampler, Settings
from vaultgemma.model import decoder
from vaultgemma.model.attention import soft_capped
from vaultgemma.model.layers import Cache
from vaultgemma.model.pretrained import Model
from vaultgemma.model.settings import ModelConfig

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, Int

_LEAST_CACHE = 128
_MOST_ROOM = 256  # Asked for ahead of a prompt. Attention reads all of a cache, and most texts end early.
_LEAST_PREFILL = 16  # Tokens of a row.
_MOST_PREFILL = 256  # Tokens of all rows. It bounds the memory for attention's scores.


class State(NamedTuple):
    caches: list[Cache]
    hidden: Float[Array, "U D"]  # Of each row's newest token.


def decode(
    model: Model, prompts: list[list[int]], settings: Settings, finished: Container[int] = ()
) -> Iterator[tuple[int, int]]:
    """Pairs of a prompt's index and its next token.

    A prompt goes on until it has `max_tokens`, or until the caller puts its index in `finished`.
    """
    if not prompts or not settings.max_tokens:
        return
    config, weights = for_decoding(model.config, model.weights, jax.default_backend())
    model = dataclasses.replace(model, config=config, weights=weights)
    rows = min(_power_of_two(len(prompts)), settings.batch_size)
    seed = np.uint32(secrets.randbits(32) if settings.seed is None else settings.seed)
    # A model's table may be padded with rows that its tokenizer cannot decode.
    ids = np.arange(config.vocab_size)
    known = jnp.asarray((ids < model.tokenizer.vocab_size) | np.isin(ids, model.stop_ids))
    choose_next = functools.partial(choose, config, weights, Sampler.of(settings), known, seed)

    # Prompts of about one length share a batch, so that little of it is padding.
    order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
    for first in range(0, len(order), rows):
        indices = order[first : first + rows]
        batch = _Batch(model, {row: prompts[index] for row, index in enumerate(indices)}, rows)
        numbers = np.resize(np.array(indices, np.int32), rows)
        penalty = None
        if factor := settings.repetition_penalty:
            penalty = Penalty.of(factor, list(batch.contexts.values()), rows, config.vocab_size)
        for step in range(settings.max_tokens):
            left = settings.max_tokens - step - 1
            chosen = choose_next(numbers, step, batch.hidden(left), penalty)
            penalty = penalty.after(chosen) if penalty else None
            tokens = batch.append(chosen, is_last=not left)
            for row, token in tokens.items():
                yield indices[row], token
                if indices[row] in finished:
                    del batch.contexts[row]
            if not batch.contexts:
                break


class _Batch:
    """What each unfinished row has read. The other rows go on being computed, at position 0, and are ignored."""

    def __init__(self, model: Model, prompts: dict[int, list[int]], rows: int) -> None:
        self._model, self._rows, self._window = model, rows, model.config.window
        self.contexts: dict[int, list[int]] = {}
        for row, prompt in prompts.items():
            context = self._newest(prompt, self._window - int(model.adds_bos))
            self.contexts[row] = context or [model.config.bos_id]  # Something must predict the first token.
        self._state: State | None = None  # None until the contexts are read, and again once the cache is full.
        self._capacity = 0

    def hidden(self, room: int) -> Float[Array, "U D"]:
        """What predicts each row's next token. Up to `room` more will be read."""
        if self._state is None:
            self._state = self._prefill(min(room, _MOST_ROOM))
        return self._state.hidden

    def append(self, tokens: Int[Array, "U 1"], is_last: bool) -> dict[int, int]:
        """Each unfinished row's token. The device reads them while the host deals with them."""
        lengths, config = self._lengths(), self._model.config
        if self._state is None or is_last or lengths.max() == self._capacity:
            self._state = None
        else:
            self._state = read(config, self._model.weights, self._state, tokens, lengths, np.ones_like(lengths))
        fetched = np.asarray(tokens)[:, 0].tolist()
        for row, context in self.contexts.items():
            context.append(fetched[row])
            if len(context) > self._window:
                self.contexts[row] = self._newest(context, self._window // 2)
        return {row: fetched[row] for row in self.contexts}

    def _prefill(self, room: int) -> State:
        """Read every context into a new cache, which has room for so many more tokens if the window allows."""
        config, lengths = self._model.config, self._lengths()
        longest = int(lengths.max())
        self._capacity = min(_power_of_two(max(longest + room, _LEAST_CACHE)), self._window)
        width = min(prefill_width(self._rows, longest), self._capacity)
        tokens = np.zeros((self._rows, math.ceil(longest / width) * width), np.int32)
        for row, context in self.contexts.items():
            tokens[row, : len(context)] = context
        state = empty_state(config, self._rows, self._capacity)
        # Padding enters the cache too, where no earlier position sees it and later tokens overwrite it.
        for start in range(0, longest, width):
            part, starts = tokens[:, start : start + width], np.full_like(lengths, start)
            state = read(config, self._model.weights, state, part, starts, lengths - start)
        return state

    def _lengths(self) -> np.ndarray:
        return np.array([len(self.contexts.get(row, ())) for row in range(self._rows)], np.int32)

    def _newest(self, tokens: list[int], count: int) -> list[int]:
        """The last `count` tokens, behind the start token if the model takes one."""
        context = tokens[-count:]
        if self._model.adds_bos:
            context = [self._model.config.bos_id, *context]
        return context[-self._window :]


def prefill_width(rows: int, longest: int) -> int:
    """How many tokens of each row are read at a time."""
    return max(_power_of_two(min(longest, _MOST_PREFILL // rows)), _LEAST_PREFILL)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def empty_state(config: ModelConfig, rows: int, capacity: int) -> State:
    """For a config from `for_decoding`. A CPU would widen a bfloat16 cache at every token, so there it is float32."""
    caches = decoder.empty_caches(config, rows, capacity, config.dtype if config.scan_layers else "float32")
    return State(caches, jnp.zeros((rows, config.width), config.dtype))


@functools.partial(jax.jit, static_argnames="config", donate_argnames="state")
def read(
    config: ModelConfig,
    weights: dict[str, Any],
    state: State,
    tokens: Int[Array, "U T"],
    starts: Int[Array, " U"],
    counts: Int[Array, " U"],
) -> State:
    """Read tokens from the positions `starts`. A row's first `counts` are real, and the rest are padding."""
    with decoder.full_precision(config):
        hidden, caches = decoder.assemble(config, weights)(tokens, state.caches, starts[:, None])
    last_real = counts.clip(1, tokens.shape[1]) - 1
    newest = hidden.reshape(*tokens.shape, -1)[jnp.arange(len(tokens)), last_real]
    return State(caches or [], jnp.where(counts[:, None] > 0, newest, state.hidden))


@functools.partial(jax.jit, static_argnames="config")
def choose(
    config: ModelConfig,
    weights: dict[str, Any],
    sampler: Sampler,
    known: Bool[Array, " V"],
    seed: np.uint32,
    numbers: Int[Array, " U"],
    step: int,
    hidden: Float[Array, "U D"],
    penalty: Penalty | None = None,
) -> Int[Array, "U 1"]:
    """Each row's next token, among the ids that are `known`.

    A draw depends on the index of the row's prompt, in `numbers`, so the batch size does not change it.
    """
    table = decoder.assemble(config, weights).output.table.get_value()
    with decoder.full_precision(config):
        logits = jnp.where(known, soft_capped(output_logits(hidden, table), config.logit_cap), -jnp.inf)
    if penalty:
        logits = penalty.applied(logits)
    key = jax.random.fold_in(jax.random.key(seed), step)
    # The first prompt takes the key itself, so that a seed gives the text that it gave in earlier releases.
    keys = jnp.where(numbers == 0, key, jax.vmap(jax.random.fold_in, (None, 0))(key, numbers))
    return jax.vmap(sampler.draw)(logits, keys)[:, None]


def for_decoding(config: ModelConfig, weights: decoder.Weights, platform: str) -> tuple[ModelConfig, dict[str, Any]]:
    """The config and the weights to decode with. A token's work is little more than reading the weights once.

    An accelerator takes them as they are, in a scan over the layers. XLA's CPU backend would then copy them for every
    token: the scan copies each layer out of its stack, and JAX 0.10 widens what is in bfloat16. So on a CPU the layers
    are unrolled, as views of their stack.
    """
    config = dataclasses.replace(config, scan_layers=platform != "cpu")
    weights = decoder.for_compute(config, weights)
    if config.scan_layers:
        return config, jax.device_put(weights)
    layers = jax.device_put(decoder.by_layer(config, jax.device_get(weights)))
    if config.dtype == "bfloat16":
        declared = decoder.declarations(config)
        for name in layers:
            if declared[name].role == "matrix":
                layers[name] = [_Bfloat16Matrix(matrix) for matrix in layers[name]]
    return config, layers


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Bfloat16Matrix:
    """A matrix that a CPU multiplies without widening it first: into float32, and by two rows or more."""

    matrix: jax.Array

    def __rmatmul__(self, x: jax.Array) -> jax.Array:
        product = jnp.matmul(_two_or_more(x), self.matrix, preferred_element_type=jnp.float32)
        return product[: len(x)].astype(x.dtype)


def output_logits(hidden: jax.Array, table: jax.Array) -> jax.Array:
    """In float32. A CPU is faster with the table on the left, and without the barrier XLA would swap the two."""
    rows = _two_or_more(hidden) if table.dtype == jnp.bfloat16 else hidden
    columns = jnp.einsum("vd,ud->vu", table, rows, preferred_element_type=jnp.float32)
    return jax.lax.optimization_barrier(columns).T[: len(hidden)]


def _two_or_more(rows: jax.Array) -> jax.Array:
    return rows if len(rows) > 1 else jnp.concatenate([rows, rows])


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
