"""The peak memory of `vaultgemma serve`, SuperLink included, with a model of 100M parameters. It needs Linux.

usage: tools/run --extra flower python tools/bench_server.py [--silos N] [KEY=VALUE]...

The server, Flower, TLS, the relays and their sockets are the real ones, on loopback. The trainers are stand-ins: they
take the weights and give an update of full size, in the real protocol, but have no data and train nothing.
"""

import argparse
import contextlib
import dataclasses
import json
import os
import resource
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import yaml

from vaultgemma import config
from vaultgemma.data.tokenizer import ByteTokenizer
from vaultgemma.federated.settings import ServerConfig
from vaultgemma.federated.shared_model import SharedWeights
from vaultgemma.federated.transport import messages
from vaultgemma.federated.transport import socket as sockets
from vaultgemma.federated.transport.flower import keys, setup
from vaultgemma.privacy.lineage import Spending
from vaultgemma.privacy.mechanism import Mechanism, Phase
from vaultgemma.train.optimizer import OptimizerConfig

MODEL = {"layers": 8, "width": 1024, "heads": 8, "head_size": 128, "mlp_width": 3328, "sequence_length": 1024}
MECHANISM = Mechanism(
    unit="sequence",
    dataset_size=100_000,
    clip_norm=1.0,
    delta=1e-6,
    phases=(Phase(batch_size=1000, max_batch_size=2000, noise_multiplier=2.0, steps=100),),
)


class StandIn:
    def __init__(self, name: str, identity: dict, length: int) -> None:
        self.name, self.identity, self.length, self.rounds = name, identity, length, 0

    def handle(self, content: bytes) -> bytes:
        return messages.pack(self.answer(messages.unpack(content, messages.Request)))

    def answer(self, request: messages.Request) -> messages.Reply:
        if isinstance(request, messages.Greet):
            return messages.Hello(profile=self.profile(), identity=self.identity)
        task = request.task
        if isinstance(request, messages.Fetch):
            return messages.Piece(task=task.digest, payload=self.piece(request.offset, request.limit))
        received = request.offset + len(request.payload)
        if received < self.length:
            return messages.More(offset=received)
        self.rounds = task.round + 1
        return messages.Update(
            profile=self.profile(),
            task=task.digest,
            stretch=messages.Stretch(task.round, task.round, 1),
            earlier_plan=False,
            key="",
            signature="",
            payload=self.piece(0, request.limit),
        )

    def piece(self, offset: int, limit: int) -> bytes:
        return np.full(min(limit, self.length - offset) // 4, 1e-5, "<f4").tobytes()

    def profile(self) -> messages.Profile:
        spending = Spending(run_id=self.name, mechanism=MECHANISM, draws=self.rounds, data_id=self.name, silo=self.name)
        optimizer = OptimizerConfig(name="sgd", learning_rate=0.1)
        return messages.Profile(size=1, local_steps=1, optimizer=optimizer, spending=spending, turn=self.rounds)


@contextlib.contextmanager
def silos(stand_ins: list[StandIn], folder: Path, address: setup.Address) -> Iterator[None]:
    from vaultgemma.federated.transport.flower.relay import relay

    stop = threading.Event()
    with contextlib.ExitStack() as held, ThreadPoolExecutor(2 * len(stand_ins)) as pool:
        try:
            for silo in stand_ins:
                path = folder / f"{silo.name}.sock"
                pool.submit(sockets.serve, held.enter_context(sockets.listening(path)), silo.handle, stop)
                pool.submit(relay, address, folder / "server.crt", path.with_suffix(".key"), path, stop)
            yield
        finally:
            stop.set()


def measure(count: int, overrides: list[str], folder: Path) -> dict:
    names, path = [f"silo{index}" for index in range(count)], folder / "server.yaml"
    keys.make_server_key(["127.0.0.1"], folder, days=1)
    for name in names:
        keys.make_silo_key(name, folder)
    settings = {"run.dir": str(folder / "run"), "data.tokenizer": "bytes", "model": MODEL, "federation.rounds": 1}
    settings |= {"federation.quorum": count, "silos": {name: {} for name in names}}
    path.write_text(yaml.safe_dump(settings))
    identity, parameters = describe(config.load(ServerConfig, path, overrides))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = setup.Address(*free.getsockname())
    command = [sys.executable, "-m", "vaultgemma", "serve", path, *overrides, "--json"]
    with silos([StandIn(name, identity, 4 * parameters) for name in names], folder, address):
        result, peak = peak_memory([*command, f"--keys={folder}", f"--listen={address}"])
    moved = {key: result[key] for key in ("rounds", "bytes_sent", "bytes_received")}
    return {"silos": count, "parameters": parameters, "peak_gib": round(peak / 2**30, 2), **moved}


def describe(server: ServerConfig) -> tuple[dict, int]:
    """What a silo must say of its model, and how many weights it shares."""
    tokenizer = ByteTokenizer()
    model = dataclasses.replace(server.model, vocab_size=tokenizer.vocab_size, bos_id=tokenizer.bos_id)
    shared = SharedWeights(model, None, "")
    return shared.identity(model, tokenizer.identity, None), shared.size


def peak_memory(command: list) -> tuple[dict, int]:
    """The server's answer, and the most bytes that it had resident. It is one process, and starts no other."""
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        answer = server.stdout.read()
        _, status, usage = os.wait4(server.pid, 0)
    if status:
        sys.exit("The server failed; its reason is above.")
    if usage.ru_maxrss <= resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:
        print("warning: the figure may be this tool's own peak, which a child inherits.", file=sys.stderr)
    return json.loads(answer), usage.ru_maxrss * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--silos", type=int, default=2)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    options = parser.parse_args()
    setup.import_flower()
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(measure(options.silos, options.overrides, Path(folder))))


if __name__ == "__main__":
    main()
