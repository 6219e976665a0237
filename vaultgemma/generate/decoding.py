"""Tokens from a model, for a batch of prompts at once: fill a key-value cache, then extend it a token at a time.

Rows, caches and prefills come in powers of two, so that few shapes are compiled.
Axes: U rows, T tokens, D width, V vocabulary.
"""

from __future__ import annotations

import dataclasses
import functools
import secrets
from collections.abc import Container, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from vaultgemma.generate import arrangement
from vaultgemma.generate.sampling import Sampler
from vaultgemma.generate.settings import Settings
from vaultgemma.model import decoder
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
    """A prompt's number and its next token, until it has `max_tokens` or the caller puts it in `finished`."""
    if not prompts or not settings.max_tokens:
        return
    config, weights = arrangement.arrange(model.config, model.weights, jax.default_backend())
    model = dataclasses.replace(model, config=config, weights=weights)
    rows = min(_power_of_two(len(prompts)), settings.batch_size)
    seed = np.uint32(secrets.randbits(32) if settings.seed is None else settings.seed)
    # A model's table may be padded with rows that its tokenizer cannot decode.
    ids = np.arange(config.vocab_size)
    known = jnp.asarray((ids < model.tokenizer.vocab_size) | np.isin(ids, model.stop_ids))
    choose_next = functools.partial(choose, config, weights, Sampler.of(settings), known, seed)

    order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
    for first in range(0, len(order), rows):
        indices = order[first : first + rows]
        batch = _Batch(model, {row: prompts[index] for row, index in enumerate(indices)}, rows)
        numbers = np.resize(np.array(indices, np.int32), rows)
        for step in range(settings.max_tokens):
            left = settings.max_tokens - step - 1
            tokens = batch.append(choose_next(numbers, step, batch.hidden(left)), is_last=not left)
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
        self.contexts = {
            row: self._newest(prompt, self._window - model.adds_bos) or [model.config.bos_id]
            for row, prompt in prompts.items()
        }
        self._state: State | None = None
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
        config, lengths = self._model.config, self._lengths()
        longest = int(lengths.max())
        self._capacity = min(_power_of_two(max(longest + room, _LEAST_CACHE)), self._window)
        width = min(prefill_width(self._rows, longest), self._capacity)
        tokens = np.zeros((self._rows, longest + -longest % width), np.int32)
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
        return ([self._model.config.bos_id] * self._model.adds_bos + tokens[-count:])[-self._window :]


def prefill_width(rows: int, longest: int) -> int:
    return max(_power_of_two(min(longest, _MOST_PREFILL // rows)), _LEAST_PREFILL)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def empty_state(config: ModelConfig, rows: int, capacity: int) -> State:
    caches = decoder.empty_caches(config, rows, capacity, arrangement.cache_dtype(config))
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
    hidden, caches = decoder.assemble(config, weights)(tokens, state.caches, starts[:, None])
    newest = hidden.reshape(*tokens.shape, -1)[jnp.arange(len(tokens)), counts.clip(1, tokens.shape[1]) - 1]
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
) -> Int[Array, "U 1"]:
    """A draw depends on the prompt's number and not on its row, so the batch size does not change it."""
    table = decoder.assemble(config, weights).output.table.get_value()
    logits = jnp.where(known, arrangement.logits(hidden, table), -jnp.inf)
    key = jax.random.fold_in(jax.random.key(seed), step)
    # The first prompt takes the key itself, so that a seed gives the text that it gave in earlier releases.
    keys = jnp.where(numbers == 0, key, jax.vmap(jax.random.fold_in, (None, 0))(key, numbers))
    return jax.vmap(sampler.draw)(logits, keys)[:, None]


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
