"""The data and configs of three tiny, unequal silos, for one machine and for a server with silos of their own."""

import jax
import yaml

from tests.running import prepare_text
from vaultgemma import config
from vaultgemma.data.speeches import speeches
from vaultgemma.federated import local
from vaultgemma.federated.settings import LocalConfig, ServerConfig, SiloConfig

NAMES = ("a", "b", "c")
STEPS = {"a": 1, "b": 2, "c": 4}
ROUNDS = 3
MODEL = {"layers": 1, "width": 16, "heads": 2, "head_size": 8, "mlp_width": 32}
RECIPE = {
    "privacy": {"batch_size": 16, "max_batch_size": 48, "noise_multiplier": 2.0, "delta": 1e-4},
    "optimizer": {"name": "sgd", "learning_rate": 0.1, "momentum": 0.5, "decay": "none"},
    "train": {"microbatch_size": 8, "keep_checkpoints": 2},
    "debug": {"seed": 1},
}


def write_data(folder):
    text = speeches().train[0].read_text(encoding="utf-8")
    folder.mkdir(parents=True, exist_ok=True)
    for name, first, last in (("a", 0, 4000), ("b", 4000, 9000), ("c", 9000, 16_000), ("heldout", 16_000, 17_000)):
        prepare_text(text[first:last], folder / name, public=name == "heldout")
    return folder


class Tiny:
    def __init__(self, folder, data=None):
        self.folder, self.data = folder, data or write_data(folder / "data")
        server = {"data": {"heldout": f"{self.data}/heldout"}, "model": MODEL, "federation": {"rounds": ROUNDS}}
        own = {name: {"data": {"train": f"{self.data}/{name}"}, "silo": {"local_steps": STEPS[name]}} for name in NAMES}
        self.local_path = self._write("local", server | RECIPE | {"silos": own})
        self.server_path = self._write("server", server | {"silos": {name: {} for name in NAMES}})
        self.silo_paths = {
            name: self._write(name, RECIPE | own[name] | {"model": MODEL, "silo.name": name, "silo.rounds": ROUNDS})
            for name in NAMES
        }

    def _write(self, name, content):
        self.folder.mkdir(parents=True, exist_ok=True)
        path = self.folder / f"{name}.yaml"
        path.write_text(yaml.safe_dump({"run": {"dir": str(self.folder / name)}} | content))
        return path

    def local(self, *overrides):
        return config.load(LocalConfig, self.local_path, overrides)

    def server(self, *overrides):
        return config.load(ServerConfig, self.server_path, overrides)

    def silo(self, name, *overrides):
        return config.load(SiloConfig, self.silo_paths[name], overrides)

    def federate(self, *overrides, stop=None):
        return local.federate(self.local(*overrides), devices=jax.devices()[:1], stop=stop)
