"""Keys, addresses and threads for a federation on loopback."""

import contextlib
import socket
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from vaultgemma.federated.transport.flower import keys, setup


def make_keys(folder, names):
    keys.make_server_key(["127.0.0.1"], folder, days=1)
    for name in names:
        keys.make_silo_key(name, folder)
    return folder


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return setup.Address(*free.getsockname())


@contextlib.contextmanager
def short_folder():
    """A socket's path must be shorter than pytest's are."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@contextlib.contextmanager
def running(work, *arguments):
    """`work(*arguments, stop)` in a thread, as a future."""
    stop = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        try:
            yield pool.submit(work, *arguments, stop)
        finally:
            stop.set()


def until(condition):
    deadline = time.monotonic() + 600
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value
