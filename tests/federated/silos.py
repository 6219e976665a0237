"""Real silos in this process, and the two ways to talk to them: as a server does, and by hand."""

import contextlib
import functools
import hashlib
import io
import json
import threading

import jax
import numpy as np

from tests.federated import wire
from tests.federated.tiny import NAMES
from vaultgemma import runs
from vaultgemma.checkpoints.folder import RunFolder
from vaultgemma.federated import server, silo
from vaultgemma.federated.compression import Codec
from vaultgemma.federated.local import LocalTransport
from vaultgemma.federated.shared_model import SharedWeights
from vaultgemma.storage import files


class Silos(contextlib.ExitStack):
    """Real silos in this process, which a test can end and start again. One budget for all gives them one step."""

    def __init__(self, tiny, *overrides):
        super().__init__()
        self.tiny, self._overrides, self._open = tiny, ("privacy.steps=120", *overrides), {}
        self.handlers = {name: functools.partial(self.handle, name) for name in NAMES}

    def start(self, name, *overrides):
        self.end(name)
        held, config = self.enter_context(contextlib.ExitStack()), self.tiny.silo(name, *self._overrides, *overrides)
        opened = silo.opened(config, devices=jax.devices()[:1], stop=threading.Event())
        self._open[name] = held, held.enter_context(opened)
        return self[name]

    def end(self, name):
        if name in self._open:
            self._open.pop(name)[0].close()

    def __getitem__(self, name):
        return self._open[name][1] if name in self._open else self.start(name)

    def handle(self, name, request):
        return self[name].handle(request)

    def charged(self, name):
        return RunFolder(self.tiny.folder / name).open_ledger().draws_spent


NO_OTHERS = {"runs": [], "together": []}
USUAL_FIELDS = {
    "greet": {"other_runs": NO_OTHERS},
    "train": {"other_runs": NO_OTHERS, "limit": 2**20, "charged": 0, "most_steps": 1000},
    "mask": {"limit": 2**20, "signatures": {}, "length_unit": 1.0},
    "fetch": {"limit": 2**20},
}


class Asker:
    def __init__(self, silos, name="c"):
        self.silos, self.name = silos, name
        shapes = self.send("greet").header["identity"]["the shared weights"]
        self.layout, size = files.digest(shapes), sum(map(np.prod, shapes.values()))
        self.weights = np.random.default_rng(0).normal(0, 0.1, size).astype(np.float32)

    def send(self, kind, payload=b"", **header):
        return wire.unpack(self.silos.handle(self.name, wire.pack(kind, payload, **USUAL_FIELDS[kind] | header)))

    def task(self, round, weights=None, **changes):
        digest = hashlib.sha256(self.weights if weights is None else weights).hexdigest()
        task = {"federation": "f", "round": round, "attempt": 0, "layout": self.layout, "weights": digest}
        return task | {"algorithm": "fednova", "compression": "none", "topk_fraction": 0.1, "secure": False} | changes

    def train(self, round, turn=None, weights=None, **changes):
        payload = (self.weights if weights is None else weights).tobytes()
        return self.send("train", payload, task=self.task(round, weights, **changes), turn=turn or round, offset=0)

    def direction(self, round, **changes):
        codec = Codec(changes.get("compression", "none"), 0.1, self.weights.size)
        return np.concatenate([part for _, part in codec.decode(io.BytesIO(self.train(round, **changes).payload))])


IMPATIENT = ("data.heldout=null", "data.tokenizer=bytes", "federation.patience_seconds=0", "federation.rounds=2")


def serve(silos, *overrides, transport=None, stop=None, **handlers):
    transport = transport or LocalTransport(silos.handlers | handlers)
    return server.serve(silos.tiny.server(*IMPATIENT, *overrides), transport, stop=stop)


def taking_part(result):
    lines = RunFolder(result.run_dir).metrics.read_text().splitlines()
    return ["".join(json.loads(line)["silos"]) for line in lines]


def vector(result):
    model = runs.read_model(result.run_dir)
    return SharedWeights(model.config, None, "").flat(model.weights)
