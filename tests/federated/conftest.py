import contextlib
import functools
import threading

import jax
import pytest

from tests.federated.tiny import NAMES, Tiny, write_data
from vaultgemma.federated import silo
from vaultgemma.model import decoder
from vaultgemma.runs import RunFolder
from vaultgemma.train import memory


@pytest.fixture(scope="package", autouse=True)
def traced_once():
    """These tests open dozens of silos, and tracing the same step again would be nearly all of their time."""
    compile_step, steps = memory.fit_run, {}

    def remembered(config, mechanism, row, mesh, *rest):
        key = (config.model, config.optimizer, mechanism.phases, mechanism.clip_norm, mechanism.bands, row, mesh)
        if key not in steps:
            steps[key] = compile_step(config, mechanism, row, mesh, *rest)
        return steps[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory, "fit_run", remembered)
        patch.setattr(decoder, "init_weights", functools.partial(jax.jit, static_argnums=(0, 1))(decoder.init_weights))
        yield


@pytest.fixture(scope="session")
def silo_data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("silos"))


@pytest.fixture
def tiny(silo_data, tmp_path):
    return Tiny(tmp_path, silo_data)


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


@pytest.fixture
def silos(tiny):
    with Silos(tiny) as opened:
        yield opened
