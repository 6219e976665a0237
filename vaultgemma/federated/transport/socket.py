"""A silo's trainer behind a Unix socket, so that the process that faces the network holds nothing private.

The trainer greets each connection, then answers one request at a time. `multiprocessing.connection` frames the
messages. Only its methods for bytes may be used: `recv` would unpickle, and so run, whatever the relay sends.
"""

import contextlib
import grp
import logging
import multiprocessing.connection
import os
import select
import socket
import stat
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from vaultgemma.errors import InputError
from vaultgemma.storage import files

MAX_FRAME = 2**28
_GREETING = b"vaultgemma silo, version 2"
_MAX_PATH = 103  # Bytes, on macOS. Linux allows four more.
_TICK = 0.2  # Seconds between looks at the stop event.
_STALL_SECONDS = 10
_log = logging.getLogger(__name__)


class ClosedError(Exception):
    """The other end has left or broken the protocol, or this end is stopping."""


class Connection:
    """Either end of the socket."""

    def __init__(self, peer: socket.socket, stop: threading.Event) -> None:
        """Takes over the socket `peer`. Waiting for a message ends when `stop` is set."""
        # Or a peer that stalls in the middle of a message would keep this process from ever stopping.
        for direction in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            peer.setsockopt(socket.SOL_SOCKET, direction, struct.pack("ll", _STALL_SECONDS, 0))
        self._frames, self._stop = multiprocessing.connection.Connection(peer.detach()), stop

    def close(self) -> None:
        self._frames.close()

    def read(self) -> bytes:
        while not self._frames.poll(_TICK):
            if self._stop.is_set():
                raise ClosedError("this process is stopping")
        try:
            return self._frames.recv_bytes(MAX_FRAME)
        except (EOFError, OSError):
            if not self._frames.readable:  # That is how `recv_bytes` leaves it after a frame that is too long.
                raise ClosedError(f"a frame is over the limit of {MAX_FRAME:,} bytes") from None
            raise ClosedError("the connection was closed") from None

    def write(self, content: bytes) -> None:
        try:
            self._frames.send_bytes(content)
        except OSError:
            raise ClosedError("the connection was closed") from None

    def ask(self, request: bytes) -> bytes:
        self.write(request)
        return self.read()

    def idle(self, seconds: float) -> None:
        """Wait between requests, when the trainer has nothing to say unless it is leaving."""
        if self._frames.poll(seconds) or self._stop.is_set():
            raise ClosedError("the connection was closed")


@contextlib.contextmanager
def listening(path: Path, group: str | None = None, private: Sequence[Path] = ()) -> Iterator[socket.socket]:
    """A socket that only this user and `group` can open. Refuses a group that can enter a `private` folder."""
    if group is not None:
        for folder in private:
            _check_closed(folder, group)
    _check_length(path)
    files.check_can_create(path, "--socket")
    files.make_folder(path.parent)
    _remove_abandoned(path)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        try:
            path.chmod(0o600)  # Nobody can connect before `listen`, whatever the mode was.
            if group is not None:
                _share(path, group)
            listener.listen()
            yield listener
        finally:
            path.unlink(missing_ok=True)


def serve(listener: socket.socket, handle: Callable[[bytes], bytes], stop: threading.Event) -> None:
    """Answer one relay after another, until `stop` is set. An error of `handle` is raised here and never sent."""
    while not stop.is_set():
        if not select.select([listener], [], [], _TICK)[0]:
            continue
        with contextlib.closing(Connection(listener.accept()[0], stop)) as relay:
            try:
                relay.write(_GREETING)
                while not stop.is_set():
                    relay.write(handle(relay.read()))
            except ClosedError as error:
                if not stop.is_set():
                    _log.info("The relay is gone: %s.", error)


@contextlib.contextmanager
def connected(path: Path, stop: threading.Event) -> Iterator[Connection]:
    """The relay's end, once the trainer is ready for a request. Raises ClosedError if no trainer listens."""
    _check_length(path)
    with socket.socket(socket.AF_UNIX) as peer:
        try:
            peer.connect(str(path))
        except (FileNotFoundError, ConnectionError):
            raise ClosedError("nothing listens there") from None
        except PermissionError:
            raise InputError(
                f"This user may not open {path}. Give `silo` its group as --group, and let it enter the folder."
            ) from None
        trainer = Connection(peer, stop)
    with contextlib.closing(trainer):
        if trainer.read() != _GREETING:
            raise InputError(f"{path} is not a silo of this release. Run `silo` and `relay` from one installation.")
        yield trainer


def _check_closed(folder: Path, group: str) -> None:
    """Goes by the mode bits of the folder and its parents, and knows neither ACLs nor a user's other groups."""
    if files.is_remote(folder) or not folder.exists():
        return
    number, real = _group_number(group), folder.resolve()
    for path in (real, *real.parents):
        status = path.stat()
        may_enter = stat.S_IXGRP if status.st_gid == number else stat.S_IXOTH
        if not status.st_mode & may_enter:
            return
    raise InputError(f"{folder} is open to the group {group}, and so to the relay. Run: chmod go= {folder}")


def _check_length(path: Path) -> None:
    if len(os.fsencode(path)) > _MAX_PATH:
        raise InputError(f"{path} is too long for a socket. Give --socket a path of at most {_MAX_PATH} bytes.")


def _remove_abandoned(path: Path) -> None:
    if not os.path.lexists(path):
        return
    if not path.is_socket():
        raise InputError(f"{path} exists and is not a socket. Give --socket another path.")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(_TICK)
        try:
            probe.connect(str(path))
        except ConnectionRefusedError:
            path.unlink()
            return
    raise InputError(f"Another process listens on {path}. Stop it, or give --socket another path.")


def _share(path: Path, group: str) -> None:
    try:
        os.chown(path, -1, _group_number(group))
    except PermissionError:
        raise InputError(
            f"This user may not give {path} to the group {group}. Join it, or use a setgid folder that it owns."
        ) from None
    path.chmod(0o660)


def _group_number(group: str) -> int:
    try:
        return int(group) if group.isdecimal() else grp.getgrnam(group).gr_gid
    except KeyError:
        raise InputError(f"There is no group named {group}. Give --group that of the relay's user.") from None
