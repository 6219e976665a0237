"""The server's model: its shape and tokenizer, the weights that do not travel, and its held-out loss."""

import dataclasses
import functools

import jax
import numpy as np

from vaultgemma import digests, sharding
from vaultgemma.data import tokenizer as tokenizers
from vaultgemma.data.sequences import Sequences
from vaultgemma.errors import InputError
from vaultgemma.federated.layout import Layout
from vaultgemma.federated.settings import ServerConfig
from vaultgemma.model import decoder, lora
from vaultgemma.model.settings import ModelConfig
from vaultgemma.pretrained import Model
from vaultgemma.privacy.lineage import Lineage, Spending
from vaultgemma.train import memory, metrics, starting
from vaultgemma.train.heldout import heldout_loss


class SharedModel:
    def __init__(self, config: ServerConfig) -> None:
        self._settings, self._heldout = config.train, _open_heldout(config.data.heldout)
        start = starting.read(config.train.init_from) if config.train.init_from else None
        self._tokenizer = tokenizer = _tokenizer(config, start, self._heldout)
        fixed = start.config.inherited() if start else {"vocab_size": tokenizer.vocab_size, "bos_id": tokenizer.bos_id}
        length = config.model.sequence_length if self._heldout is None else self._heldout.sequence_length
        self._config = model = dataclasses.replace(config.model, sequence_length=length, **fixed)
        starting.check_lora(model, config.train.init_from)
        if model.width % model.heads:
            raise InputError(
                "A federation's model is a Hugging Face folder. Make model.width a multiple of model.heads."
            )
        self.layout = Layout(model, config.federation.personal, "federation.personal")
        self.identity = self.layout.identity(
            model, tokenizer.identity, digests.sha256(start.weights) if start else None
        )
        self._before, self._stop_ids = (start.lineage, start.stop_ids) if start else (Lineage(), ())

        given, seed = start.weights if start else {}, config.train.seed
        weights = given | jax.device_get(_random_weights(model, seed, frozenset(given)))
        self.weights = self.layout.flat(weights)  # The server changes them in place, and the views below with them.
        self._named = weights | self.layout.named(self.weights)

    def evaluate(self) -> float | None:
        if self._heldout is None:
            return None
        mesh, settings = sharding.make_mesh(jax.local_devices()[:1]), self._settings
        size = memory.largest_microbatch(settings.microbatch_size, self._config.sequence_length, mesh)
        loss = heldout_loss(
            self._config, self._named, self._heldout, mesh, microbatch_size=size, limit=settings.heldout_sequences
        )
        return metrics.finite_or_none(loss)

    def lineage(self, runs: list[Spending]) -> Lineage:
        """The starting weights' runs, and then these silos' runs.

        Guarantee: they compose. A silo's `train.earlier_data` is about the starting weights and not about other silos,
        and it counts only if every silo says the same.
        """
        if len(runs) > 1:
            first = "public" if all(run.earlier_data == "public" for run in runs) else "overlapping"
            runs = [
                dataclasses.replace(run, earlier_data="overlapping" if index else first)  # type: ignore[arg-type]
                for index, run in enumerate(runs)
            ]
        return Lineage(foreign=self._before.foreign, runs=(*self._before.runs, *runs), side_by_side=len(runs))

    def model(self, runs: list[Spending]) -> Model:
        weights: dict[str, np.ndarray] = lora.merged(self._config, self._named)
        config = dataclasses.replace(self._config, lora_rank=0)
        return Model(config, weights, self._tokenizer, self.lineage(runs), stop_ids=self._stop_ids)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _random_weights(model: ModelConfig, seed: int, given: frozenset[str]) -> decoder.Weights:
    return {name: weight for name, weight in decoder.init_weights(model, seed).items() if name not in given}


def _open_heldout(folder: str | None) -> Sequences | None:
    try:
        return Sequences(folder) if folder else None
    except InputError as error:
        raise InputError(f"data.heldout: {error}") from None


def _tokenizer(config: ServerConfig, start: Model | None, heldout: Sequences | None) -> tokenizers.Tokenizer:
    found = [source.tokenizer for source in (start, heldout) if source is not None]
    found += [tokenizers.load(config.data.tokenizer)] if config.data.tokenizer else []
    if not found:
        raise InputError("The server has no tokenizer. Set data.heldout or data.tokenizer.")
    if len({tokenizer.identity for tokenizer in found}) > 1:
        raise InputError("train.init_from, data.heldout and data.tokenizer have different tokenizers. Use one for all.")
    return found[0]
