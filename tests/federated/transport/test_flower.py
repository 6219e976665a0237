"""A server and three silos as the user runs them: seven processes, over Flower with TLS on loopback."""

import json
import os
import re
import subprocess

import pytest

from tests.federated.deployed import free_address, make_keys, short_folder, until
from tests.federated.tiny import NAMES, ROUNDS, STEPS, Tiny
from tests.running import COMMAND, cli_json
from vaultgemma import runs
from vaultgemma.checkpoints.folder import RunFolder
from vaultgemma.privacy import accounting

pytestmark = [pytest.mark.extras, pytest.mark.slow]
pytest.importorskip("flwr")


class Site:
    def __init__(self, folder):
        self.folder, self.tiny, self.address = folder, Tiny(folder), free_address()
        self.keys, self.processes = make_keys(folder / "keys", [*NAMES, "stranger"]), {}
        (folder / "home").mkdir()
        self.environment = os.environ | {"JAX_PLATFORMS": "cpu", "HOME": str(folder / "home"), "no_proxy": "*"}

    def start(self, title, *arguments, **environment):
        with (self.folder / f"{title}.log").open("w") as log:
            command, environment = [*COMMAND, *map(str, arguments)], self.environment | environment
            process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True, env=environment)
        self.processes[title] = process
        return process

    def server(self, *overrides):
        options = ["--keys", self.keys, "--listen", self.address, "--json", "federation.patience_seconds=600"]
        return self.start("server", "serve", self.tiny.server_path, *options, *overrides)

    def trainer(self, name, *overrides, title=None):
        socket = self.folder / f"{name}.sock"
        return self.start(title or name, "silo", self.tiny.silo_paths[name], "--socket", socket, *overrides)

    def relay(self, name, key=None):
        files = ["--key", self.keys / f"{key or name}.key", "--certificate", self.keys / "server.crt"]
        socket = self.folder / f"{name}.sock"
        return self.start(
            f"relay-{name}", "relay", self.address, *files, "--socket", socket, PYTHONPROFILEIMPORTTIME="1"
        )

    def log(self, title):
        return (self.folder / f"{title}.log").read_text()

    def wait_for(self, condition):
        until(lambda: condition() or self.check_alive())

    def check_alive(self):
        for title, process in self.processes.items():
            assert process.poll() is None or (title, process.returncode) == ("server", 0), self.log(title)

    def kill(self, title):
        self.processes[title].kill()
        self.processes.pop(title).communicate()

    def result(self):
        self.wait_for(lambda: self.processes["server"].poll() is not None)
        server = self.processes.pop("server")
        assert server.returncode == 0, self.log("server")
        return json.loads(server.communicate()[0])

    def stop_silos(self):
        for process in self.processes.values():
            process.terminate()
        for title, process in self.processes.items():
            assert process.wait(300) == 0, self.log(title)

    def ledger(self, name):
        return RunFolder(self.folder / name).open_ledger()

    def charged(self, name):
        return self.ledger(name).draws_spent if "is ready" in self.log(name) else 0


@pytest.fixture
def site():
    with short_folder() as folder:
        site = Site(folder)
        yield site
        for title in list(site.processes):
            site.kill(title)
        for log in folder.glob("*.log"):
            print(log.name, re.sub("import time:.*\n", "", log.read_text()), sep="\n")


def test_flower_gives_the_one_machine_runs_answer_and_refuses_an_unregistered_silo(site):
    pieces = "federation.piece_bytes=10000"  # The model is three of them.
    alone = cli_json("federate", site.tiny.local_path, pieces, env=site.environment)

    site.server(pieces, "train.microbatch_size=8")
    site.trainer("a")
    assert site.relay("a", key="stranger").wait(600) == 2
    assert "error: The server refuses this silo: its key is not registered" in site.log("relay-a")
    assert site.charged("a") == 0 and "online" not in site.log("server")

    for name in NAMES:
        site.relay(name)
    for name in NAMES[1:]:
        site.trainer(name)
    result = site.result()
    site.stop_silos()

    assert result["rounds"] == ROUNDS and result["finished"]
    assert result.keys() == alone.keys()
    for key in ("weights_digest", "heldout_loss", "silos"):
        assert result[key] == alone[key]
    imported = {line.split("|")[-1].strip() for line in site.log("relay-a").splitlines()}
    assert "flwr.clientapp" in imported and "jax" not in imported
    assert not list((site.folder / "home").rglob("*flwr*"))
    assert not list(site.folder.glob("*.sock"))
    assert all((site.folder / name).stat().st_mode & 0o077 == 0 for name in NAMES)


def test_a_silo_and_then_the_server_are_killed_and_every_epsilon_is_right(site):
    steps = STEPS | {"c": 16}
    own = {name: ["debug.seed=null", f"silo.local_steps={steps[name]}", "train.checkpoint_every=2"] for name in NAMES}
    site.server()
    for name in NAMES:
        site.trainer(name, *own[name])
        site.relay(name)

    site.wait_for(lambda: site.charged("c") > 0)
    site.kill("c")
    site.kill("relay-c")
    assert site.charged("c") < steps["c"]
    site.trainer("c", *own["c"])
    site.relay("c")

    site.wait_for(lambda: "round 1/" in site.log("server") and site.charged("c") > steps["c"])
    site.kill("server")
    assert f"round {ROUNDS}/" not in site.log("server")
    site.server()
    result = site.result()
    site.stop_silos()

    assert result["rounds"] == ROUNDS and result["finished"] and result["private"]
    for name in NAMES:
        ledger, reported = site.ledger(name), result["silos"][name]
        mechanism = ledger.lineage().runs[-1].mechanism
        assert ledger.draws_spent == reported["steps"] == ROUNDS * steps[name]
        assert reported["epsilon"] == runs.read_report(site.folder / name)["epsilon"]
        assert 0 <= reported["epsilon"] - accounting.epsilon(mechanism, ledger.draws_spent) < 1e-3
    assert [result["silos"][name]["rounds"] for name in "ab"] == [ROUNDS, ROUNDS]
    assert result["epsilon"] > max(silo["epsilon"] for silo in result["silos"].values())


def test_a_silo_of_two_hosts_sends_gradients_to_the_servers_optimizer(site):
    site.tiny.server_path.write_text(site.tiny.server_path.read_text().replace("  a: {}\n  b: {}\n", ""))
    job = ["--coordinator", free_address(), "--hosts", 2]
    own = ["silo.local_steps=1", "silo.rounds=6", "optimizer.momentum=0", "privacy.bands=2", "train.checkpoint_every=2"]
    site.server("federation.optimizer=adamw")
    for index in range(2):
        site.trainer("c", *job, "--host-index", index, *own, title=f"host-{index}")
    site.relay("c")
    result = site.result()
    site.stop_silos()
    assert result["silos"].keys() == {"c"}
    assert result["silos"]["c"]["steps"] == site.ledger("c").draws_spent == ROUNDS
    assert [path.name for path in RunFolder(site.folder / "c").saved()] == ["00000003", "00000002"]
