"""Several JAX processes as one job. Every host must call these functions in the same order; alone, they cost nothing.

Hosts talk through their devices' collectives, so nothing that they say passes through the coordinator or a log.
"""

import contextlib
import json
import re
import socket
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import jax
import numpy as np
from jax._src import distributed
from jax.experimental import multihost_utils

from vaultgemma.errors import InputError, LostHostError, RunError, TemporaryError, check_range, exit_status
from vaultgemma.runtime import signals, watchdog
from vaultgemma.storage import files

_Result = TypeVar("_Result")
# Seconds. JAX aborts the job with a C++ stack trace when a host is silent for this long, so the watchdog comes first.
_JAX_PATIENCE = watchdog.LONGEST_SILENCE + 600
_LOADING = 600
_KINDS = {2: InputError, 75: TemporaryError, 1: RunError}  # By exit status.
_LOST = re.compile(r"[Gg]loo|NCCL|Megascale|[Cc]oordination|[Bb]arrier")


def join(coordinator: str | None = None, count: int | None = None, index: int | None = None) -> None:
    """Wait for the other hosts. Call it before any other use of JAX. Without arguments, JAX detects the cluster.

    From now until `leave`, the process exits with status 75 if another host falls silent or the job is stuck.
    """
    options: dict[str, Any] = {"heartbeat_timeout_seconds": _JAX_PATIENCE, "shutdown_timeout_seconds": 60}
    if (coordinator, count, index) != (None, None, None):
        if coordinator is None or count is None or index is None:
            raise InputError("Give --coordinator, --hosts and --host-index together, or --distributed alone.")
        check_range("--hosts", count, at_least=1)
        check_range("--host-index", index, at_least=0, below=count)
        _check_address(coordinator, binds=index == 0)
        # By default the coordinator listens on every interface.
        options |= {"coordinator_bind_address": coordinator, "cluster_detection_method": "deactivate"}
    signals.forbid_core_dumps()  # JAX aborts a host whose leader has died.
    # That service would take SIGTERM from us, and it does not see Ctrl-C or a caller's stop event.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(coordinator, count, index, **options)
    except ValueError as error:
        raise InputError(f"No cluster was detected ({error}). Give --coordinator, --hosts and --host-index.") from None
    state = distributed.global_state
    watchdog.start(state.client, state.process_id, state.num_processes)
    # An accelerator's library may hold the interpreter, and so this host's beat, while it loads.
    with watchdog.timeouts(_LOADING, "auto", "auto"), watchdog.work():
        backend = jax.default_backend()
    signals.take_back()
    if backend == "cpu":  # With JAX 0.12, CPU hosts deadlock in programs that come from the cache.
        jax.config.update("jax_enable_compilation_cache", False)


def leave() -> None:
    """Wait until every host is done with the others."""
    with explaining_loss():
        anyone(False)  # JAX's own barrier would abort the job over a host that is late.
    watchdog.stop()
    jax.distributed.shutdown()


def is_leader() -> bool:
    """The leader alone writes the ledger, the report and the metrics."""
    return jax.process_index() == 0


def anyone(flag: bool) -> bool:
    return bool(_from_each(flag).any())


@watchdog.work()
def from_leader(array: np.ndarray) -> np.ndarray:
    """The leader's array. The others give one of the same shape and dtype, which is ignored."""
    return array if jax.process_count() == 1 else np.asarray(multihost_utils.broadcast_one_to_all(array))


@watchdog.work()
def together(work: Callable[[], _Result]) -> _Result:
    """This host's `work()`, which must use no collective.

    Guarantee: it returns on no host until the work has succeeded on all. Otherwise all raise the first host's error.
    """
    if jax.process_count() == 1:
        return work()
    failure: Exception | None = None
    try:
        result = work()
    except Exception as error:  # Of any kind, or a caller that goes on would be out of step with the other hosts.
        failure = error
    failed = np.flatnonzero(_from_each(failure is not None))
    if not len(failed):
        return result
    own = [exit_status(failure), isinstance(failure, files.DamagedError), str(failure)] if failure else None
    status, is_damage, message = _told_by(int(failed[0]), own)
    if failure is None or failed[0] != jax.process_index():
        kind = files.DamagedError if is_damage else _KINDS[status]
        failure = kind(f"{message} (On host {failed[0]}.)")
    failure.is_on_every_host = True  # type: ignore[attr-defined]
    raise failure


def on_leader(work: Callable[[], _Result]) -> _Result:
    """The leader's `work()`, which must be a JSON value. Guarantee: as `together`."""
    result: Any = together(work if is_leader() else lambda: None)
    return result if jax.process_count() == 1 else _told_by(0, result)


def check_agreement(values: dict[str, Any]) -> None:
    """Guarantee: raises on every host unless all hold the same JSON values."""
    if jax.process_count() == 1:
        return
    leaders, values = _told_by(0, values), json.loads(json.dumps(values))

    def compare() -> None:
        if differing := [name for name in values if values[name] != leaders.get(name)]:
            raise InputError(
                f"The hosts disagree about {', '.join(differing)}. Give them all one command and the same folders."
            )

    together(compare)


def check_shared(folder: Path, key: str = "run.dir") -> None:
    """Refuse a folder of which each host has a copy: a checkpoint would be charged for, and never be whole."""
    if jax.process_count() == 1:
        return
    probe = folder / on_leader(lambda: files.partial_name(Path("probe")).name)
    on_leader(lambda: files.write(probe, b"", replace=True))

    def look() -> None:
        if not probe.exists():
            raise InputError(f"The hosts do not share {folder}. Put {key} in a bucket or on a shared file system.")

    try:
        together(look)
    finally:
        if is_leader():
            files.remove(probe)


def is_lost(error: Exception) -> bool:
    """Whether this is how a collective or a barrier fails when another host is gone."""
    ours = isinstance(error, InputError | RunError) or getattr(error, "filename", None)
    return jax.process_count() > 1 and not ours and bool(_LOST.search(str(error)))


@contextlib.contextmanager
def explaining_loss() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_lost(error):
            raise
        raise LostHostError(
            f"The hosts cannot reach each other. If one has failed, its own output says why. {watchdog.RESUME} "
            f"JAX says: {str(error).strip().splitlines()[0][:300]}"
        ) from error


def abandon(error: BaseException, explain: Callable[[BaseException], int]) -> NoReturn:
    """End every host's process over an error that only this one has. `explain` prints it, and gives the status.

    An orderly exit would wait for hosts that are waiting for this one.
    """
    if isinstance(error, LostHostError):  # It may only follow from what another host has decided.
        watchdog.end_job(watchdog.Verdict(exit_status(error), str(error)))
    host = f"Host {distributed.global_state.process_id} ({socket.gethostname()})"
    verdict = watchdog.Verdict(explain(error), f"{host} has failed, and its own output says why. {watchdog.RESUME}")
    watchdog.end_job(verdict, is_explained=True)


@watchdog.work()
def _from_each(flag: bool) -> np.ndarray:
    return np.array([flag]) if jax.process_count() == 1 else multihost_utils.process_allgather(np.int32(flag))


def _told_by(host: int, value: Any) -> Any:
    text, speaks = json.dumps(value).encode(), jax.process_index() == host
    length = int(multihost_utils.broadcast_one_to_all(np.int32(len(text)), speaks))
    size = 1 << max(length.bit_length(), 13)  # Each size is compiled once.
    words = np.frombuffer(text[:size].ljust(size), np.uint32)
    return json.loads(np.asarray(multihost_utils.broadcast_one_to_all(words, speaks)).tobytes())


def _check_address(address: str, *, binds: bool) -> None:
    name, _, port = address.rpartition(":")
    if not name or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise InputError(f"--coordinator is {address!r}; write the first host's address and a port, as HOST:PORT.")
    if binds:  # JAX would crash without saying why.
        try:
            family, _, _, _, place = socket.getaddrinfo(name.strip("[]"), int(port), type=socket.SOCK_STREAM)[0]
            socket.create_server(place, family=family).close()
        except OSError as error:
            raise InputError(
                f"Host 0 cannot listen on {address}: {error.strerror}. Give --coordinator its address and a free port."
            ) from None
