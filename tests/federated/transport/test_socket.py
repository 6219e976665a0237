"""The socket between a silo's trainer and its relay."""

import os
import socket
import stat
import threading

import pytest

from tests.federated.deployed import running, short_folder
from vaultgemma.errors import InputError, RunError
from vaultgemma.federated.transport import socket as sockets

GROUP = str(os.getegid())


@pytest.fixture
def path():
    with short_folder() as folder:
        yield folder / "silo.sock"


def ask(path, request):
    with sockets.connected(path, threading.Event()) as trainer:
        return trainer.ask(request)


def test_requests_of_any_size_are_answered_in_turn(path):
    with (
        sockets.listening(path) as listener,
        running(sockets.serve, listener, lambda request: request[::-1]),
        sockets.connected(path, threading.Event()) as trainer,
    ):
        for request in (b"", b"ab", os.urandom(3_000_000), b"c"):
            assert trainer.ask(request) == request[::-1]
    assert not path.exists()


@pytest.mark.parametrize(
    "last_words",
    [b"", b"\0\0", b"\0\0\0\x09half", b"\0\0\0\x05whole", (sockets.MAX_FRAME + 1).to_bytes(4, "big")],
    ids=["nothing", "half a length", "half a request", "a request", "too long"],
)
def test_the_trainer_outlives_a_relay_and_keeps_its_state(path, last_words):
    handled = []
    with sockets.listening(path) as listener, running(sockets.serve, listener, lambda r: handled.append(r) or r):
        assert ask(path, b"first") == b"first"
        with socket.socket(socket.AF_UNIX) as relay:
            relay.connect(str(path))
            sockets.Connection(relay.dup(), threading.Event()).read()
            relay.sendall(last_words)
        assert ask(path, b"last") == b"last"
    assert handled == [b"first", *[b"whole"] * (b"whole" in last_words), b"last"]


def test_a_frame_over_the_limit_is_refused_unread():
    ours, theirs = socket.socketpair()
    with ours, theirs, pytest.raises(sockets.ClosedError, match="over the limit"):
        theirs.sendall((sockets.MAX_FRAME + 1).to_bytes(4, "big"))
        sockets.Connection(ours, threading.Event()).read()


def test_a_relay_that_stalls_in_the_middle_of_a_request_is_dropped(path, monkeypatch):
    monkeypatch.setattr(sockets, "_STALL_SECONDS", 1)
    with (
        sockets.listening(path) as listener,
        running(sockets.serve, listener, bytes.upper),
        socket.socket(socket.AF_UNIX) as stalled,
    ):
        stalled.connect(str(path))
        stalled.sendall(b"\0\0\0\x09half")
        assert ask(path, b"a") == b"A"


def test_the_trainers_own_error_ends_it_and_is_not_sent(path):
    def fail(_):
        raise RunError("Mrs Smith's note is damaged")

    with sockets.listening(path) as listener, running(sockets.serve, listener, fail) as trainer:
        with pytest.raises(sockets.ClosedError, match=r"^the connection was closed$"):
            ask(path, b"train")
        assert isinstance(trainer.exception(), RunError)


@pytest.mark.parametrize(("group", "mode"), [(None, 0o600), (GROUP, 0o660)])
def test_only_the_owner_and_the_given_group_may_open_the_socket(path, group, mode):
    before = os.umask(0)
    try:
        with sockets.listening(path, group):
            assert stat.S_IMODE(path.stat().st_mode) == mode
    finally:
        os.umask(before)


@pytest.mark.parametrize(
    ("outer", "inner", "group", "is_refused"),
    [
        (0o755, 0o755, "54321", True),
        (0o711, 0o701, "54321", True),
        (0o750, 0o750, GROUP, True),
        (0o755, 0o700, GROUP, False),
        (0o700, 0o755, GROUP, False),
    ],
)
def test_data_that_the_relays_group_can_reach_is_refused(path, outer, inner, group, is_refused):
    if not all(folder.stat().st_mode & stat.S_IXOTH for folder in path.parent.parents):
        pytest.skip("The temporary folder is closed to other users anyway.")
    (data := path.with_name("data")).mkdir()
    data.chmod(inner)
    path.parent.chmod(outer)
    listening = sockets.listening(path, group, [path.with_name("new-run"), data])
    if is_refused:
        with pytest.raises(InputError, match=f"chmod go= {data}"), listening:
            pass
    else:
        with listening:
            assert path.is_socket()


def test_a_killed_trainers_socket_is_replaced_and_a_live_one_is_not(path):
    with socket.socket(socket.AF_UNIX) as killed:
        killed.bind(str(path))
    with pytest.raises(sockets.ClosedError, match="nothing listens"):
        ask(path, b"")
    with sockets.listening(path) as listener, running(sockets.serve, listener, bytes.upper):
        with pytest.raises(InputError, match="Another process listens"), sockets.listening(path):
            pass
        assert ask(path, b"a") == b"A"


def test_a_wrong_path_or_group_is_explained_and_nothing_is_lost(path):
    path.write_text("notes")
    cases = [(path, None, "not a socket"), (path.with_name("a" * 120), None, "too long")]
    cases += [(path / "b", None, "not a writable folder"), (path.with_name("b"), "no such", "no group named")]
    for place, group, words in cases:
        with pytest.raises(InputError, match=words), sockets.listening(place, group):
            pass
    assert {file.name: file.read_text() for file in path.parent.iterdir()} == {path.name: "notes"}
