"""A silo of two processes. Run as a module, this file is one of them."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from tests.federated.silos import Asker
from vaultgemma import config, hosts
from vaultgemma.federated import silo, trainer
from vaultgemma.federated.settings import SiloConfig


@pytest.mark.slow
@pytest.mark.usefixtures("unrounded")
def test_a_silo_of_two_hosts_sends_the_updates_of_one(silos):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    folder, environment = silos.tiny.folder, os.environ | {"JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-m", __name__, silos.tiny.silo_paths["c"], address]
    processes = [subprocess.Popen([*command, index], env=environment) for index in "01"]
    try:
        assert [process.wait(900) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    asker = Asker(silos)
    np.testing.assert_allclose(np.load(folder / "sent.npy"), [asker.direction(1), asker.direction(2)], atol=1e-5)


def be_a_host(path, address, index):
    jax.config.update("jax_num_cpu_devices", 1)
    hosts.join(address, 2, index)
    trainer._TICK_SECONDS = 0.05
    journal = silo.Journal
    silo.Journal = lambda folder: time.sleep(0.3) or journal(folder)  # As a large one is slow to read.
    with silo.opened(config.load(SiloConfig, path, ["privacy.steps=120", f"run.dir={path.parent}/hosts"])) as opened:
        if index:
            opened.trainer.follow()
        else:
            asker = Asker(SimpleNamespace(handle=lambda _, request: opened.handle(request)))
            first = asker.direction(1)
            time.sleep(0.3)  # So that idle ticks come between the rounds.
            np.save(path.with_name("sent.npy"), [first, asker.direction(2)])
    hosts.leave()


if __name__ == "__main__":
    be_a_host(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
