"""The model that a federation trains: which of its weights travel, and the server's copy of the whole."""

import dataclasses
import fnmatch
import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from vaultgemma.checkpoints import federation
from vaultgemma.data import public
from vaultgemma.data import tokenizer as tokenizers
from vaultgemma.data.sequences import Sequences
from vaultgemma.errors import InputError
from vaultgemma.federated.settings import ServerConfig
from vaultgemma.model import decoder, lora
from vaultgemma.model.pretrained import Model, Packaging, adds_bos_once_trained
from vaultgemma.model.settings import RARE_SETTINGS, ModelConfig, without_unset
from vaultgemma.privacy.about import About, Public, software
from vaultgemma.privacy.lineage import Lineage
from vaultgemma.runtime import sharding
from vaultgemma.storage import digests, files
from vaultgemma.train import health, memory, metrics, origin
from vaultgemma.train.heldout import evenly_spaced, heldout_loss, random_loss


class SharedWeights:
    """The weights that travel between the server and the silos, as one float32 vector in the order of their names."""

    def __init__(self, model: ModelConfig, personal: str | None, setting: str) -> None:
        """Frozen weights are left out, and those that match a pattern in `personal`, the value of the key `setting`."""
        trained, _ = lora.split(model, decoder.weight_shapes(model))
        shared = set(trained)
        for pattern in personal.split(",") if personal else ():
            matches = fnmatch.filter(trained, pattern.strip())
            if not matches:
                raise InputError(f"{setting}: {pattern!r} matches none of {', '.join(sorted(trained))}.")
            shared -= set(matches)
        if not shared:
            raise InputError(f"{setting} matches every weight that trains, so none is left to share. Narrow it.")
        self.shapes = {name: list(trained[name].shape) for name in sorted(shared)}
        self.size = sum(map(math.prod, self.shapes.values()))
        self.digest = files.digest(self.shapes)

    def flat(self, weights: Mapping[str, Any]) -> np.ndarray:
        vector = np.empty(self.size, "<f4")
        for name, part in self.named(vector).items():
            part[...] = weights[name]
        return vector

    def named(self, vector: np.ndarray) -> dict[str, np.ndarray]:
        """Each weight as a view of the vector."""
        views, start = {}, 0
        for name, shape in self.shapes.items():
            end = start + math.prod(shape)
            views[name] = vector[start:end].reshape(shape)
            start = end
        return views

    def identity(self, model: ModelConfig, tokenizer: str, start: str | None) -> dict[str, Any]:
        """What the server and the silos must agree on, each under the words that name it to a user.

        `tokenizer` is the tokenizer's identity, and `start` the digest of the starting weights, if there are any.
        """
        ignored = ("sequence_length", "context_length")
        settings = without_unset(model.architecture())
        shape = {f"model.{name}": value for name, value in settings.items() if name not in ignored}
        return shape | {"the tokenizer": tokenizer, "train.init_from": start, "the shared weights": self.shapes}


def differences(identity: dict[str, Any], other: dict[str, Any]) -> list[str]:
    """What `other` does not share with `identity`. Neither names the rare settings that it leaves unset."""
    expected = dict.fromkeys(f"model.{name}" for name in RARE_SETTINGS) | identity
    return [name for name, value in expected.items() if other.get(name) != value]


class SharedModel:
    """The server's model: its shape and tokenizer, all its weights, and their loss on public text."""

    def __init__(self, config: ServerConfig) -> None:
        last = federation.last_round(files.local_path(config.run.dir or "") / federation.SERVER)
        self._settings, self._heldout = config.train, _open_heldout(config, last)
        self._unnamed_history = last["history"] if last and "heldout_id" not in last else []
        self.heldout_id = None if self._heldout is None else self._heldout.id
        source = config.train.init_from
        start = origin.read(source, (last or {}).get("commits")) if source else None
        self.commits = {source: start.commit} if start and start.commit else {}
        self._tokenizer = tokenizer = _tokenizer(config, start, self._heldout)
        fixed = start.config.inherited() if start else {"vocab_size": tokenizer.vocab_size, "bos_id": tokenizer.bos_id}
        length = config.model.sequence_length if self._heldout is None else self._heldout.sequence_length
        self._config = model = config.model.resolved(sequence_length=length, **fixed)
        origin.check_lora(model, config.train.init_from)
        if model.width % model.heads:
            raise InputError(
                "A federation's model is a Hugging Face folder. Make model.width a multiple of model.heads."
            )
        self.shared = SharedWeights(model, config.federation.personal, "federation.personal")
        self.identity = self.shared.identity(
            model, tokenizer.identity, digests.sha256(start.weights) if start else None
        )
        self.start, self._stop_ids = (start.lineage, start.stop_ids) if start else (Lineage(), ())
        # It stays in float32, since the server's model is all that a federation's folder can be exported from.
        self._packaging = dataclasses.replace(start.packaging, dtype=None) if start else Packaging()

        private = [run for run in self.start.protected() if run.mechanism.clip_norm is not None]
        if last is None and self._heldout is not None and any(run.data_ids & self._heldout.ids for run in private):
            raise InputError("data.heldout is the private data of a run behind train.init_from. Name public text.")

        self._mesh = sharding.make_mesh(jax.local_devices()[:1])
        self._first_loss: float | None = None
        given, seed = start.weights if start else {}, config.train.seed
        weights = given | jax.device_get(_random_weights(model, seed, frozenset(given)))
        self.weights = self.shared.flat(weights)  # The server changes them in place, and the views below with them.
        self.average = self.weights.copy() if config.federation.average else None  # If there is one, it is the model.
        self._named = weights | self.shared.named(self.weights if self.average is None else self.average)
        self.declarations = decoder.declarations(model)

    @property
    def heldout_sequences(self) -> int:
        """How many of them a full evaluation scores."""
        return 0 if self._heldout is None else len(evenly_spaced(self._heldout, self._settings.heldout_sequences))

    def evaluate(self, sequences: int | None = None) -> float | None:
        """The held-out loss, or that of so many evenly spaced sequences."""
        if self._heldout is None:
            return None
        mesh, settings = self._mesh, self._settings
        size = memory.largest_microbatch(settings.microbatch_size, self._config.sequence_length, mesh)
        limit = sequences or settings.heldout_sequences
        loss = heldout_loss(self._config, self._named, self._heldout, mesh, microbatch_size=size, limit=limit)
        return metrics.finite_or_none(loss)

    def check_heldout_is_known(self) -> None:
        """A round of version 1 names no held-out text, so undeclared text must give that round's loss again."""
        if self._heldout is None or not self._unnamed_history:
            return
        stored = self._unnamed_history[-1]["heldout_loss"]
        if stored is None or not math.isclose(self.evaluate() or 0, stored, rel_tol=1e-3):
            public.check_heldout(self._heldout)

    def note_first_loss(self, sequences: int | None) -> None:
        self._first_loss = self._judged_loss(self.evaluate(sequences))

    def fault(self, heldout_loss: float | None) -> str | None:
        """What shows that the model has diverged, if anything does."""
        losses = self._judged_loss(heldout_loss), self._first_loss
        weights: Any = {"shared": self.weights}  # And not their average, which lags.
        return health.fault(weights, *losses, self._config.vocab_size, is_on_text=self._heldout is not None)

    def _judged_loss(self, heldout_loss: float | None) -> float:
        if self._heldout is None:
            return random_loss(self._config, self._named, self._mesh)
        return math.inf if heldout_loss is None else heldout_loss

    def model(self, lineage: Lineage) -> Model:
        weights: dict[str, np.ndarray] = lora.merged(self._config, self._named)
        config = dataclasses.replace(self._config, lora_rank=0)
        about = About(software=(software(),), public=() if self._heldout is None else (Public("heldout"),))
        model = Model(config, weights, self._tokenizer, lineage, stop_ids=self._stop_ids, about=about)
        return dataclasses.replace(model, adds_bos=adds_bos_once_trained(self._tokenizer), packaging=self._packaging)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _random_weights(model: ModelConfig, seed: int, given: frozenset[str]) -> decoder.Weights:
    return {name: weight for name, weight in decoder.init_weights(model, seed).items() if name not in given}


def _open_heldout(config: ServerConfig, last: dict[str, Any] | None) -> Sequences | None:
    """Text that this federation has scored before needs no declaration. `last` is its newest round, if it has begun."""
    if not config.data.heldout:
        return None
    try:
        heldout = Sequences(config.data.heldout)
    except InputError as error:
        raise InputError(f"data.heldout: {error}") from None
    if last is None or last.get("heldout_id", heldout.id) != heldout.id:
        public.check_heldout(heldout)
    return heldout


def _tokenizer(config: ServerConfig, start: Model | None, heldout: Sequences | None) -> tokenizers.Tokenizer:
    found = [source.tokenizer for source in (start, heldout) if source is not None]
    if config.data.tokenizer:
        found.append(tokenizers.load(config.data.tokenizer))
    if not found:
        raise InputError("The server has no tokenizer. Set data.heldout or data.tokenizer.")
    if len({tokenizer.identity for tokenizer in found}) > 1:
        raise InputError("train.init_from, data.heldout and data.tokenizer have different tokenizers. Use one for all.")
    return found[0]
