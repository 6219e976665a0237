"""Run a stage's tasks in this process, on this machine's cores or on a Ray cluster, skipping those that are done."""

import contextlib
import functools
import importlib.util
import json
import logging
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import loky
from rich import progress as bars
from rich.console import Console

from vaultgemma.data.stages.job import Job
from vaultgemma.errors import InputError, RunError
from vaultgemma.runtime import signals
from vaultgemma.storage import files

_log = logging.getLogger(__name__)
_SECONDS_BETWEEN_LINES = 30
_RESUME = "Run the same command to resume."

Task = Callable[..., Any]  # The job, the task's number and its arguments in; a JSON value out.
_Calls = Sequence[tuple[int, tuple[Any, ...]]]
_job: Job  # In a worker process.


class Workers:
    """Guarantee: a task's result depends on the job and its arguments alone, never on who runs it."""

    def __init__(self, job: Job, count: int | None, ray_address: str | None) -> None:
        self.job, self._count, self._ray_address = job, count or loky.cpu_count(), ray_address
        # A daemon may not start processes, and none could import a hook from the caller's script.
        if multiprocessing.current_process().daemon or (job.filters.classifier or "").startswith("__main__:"):
            self._count = 1
        if ray_address and count:
            raise InputError("--workers does not apply with --ray, whose cluster decides how many run. Leave one out.")
        if ray_address == "local":
            raise InputError("--ray joins a cluster that is running. To use this machine's cores, leave the flag out.")
        if ray_address and not importlib.util.find_spec("ray"):
            raise InputError("--ray needs Ray. Install the `ray` extra.")
        self._pool: Any = None
        self._on_ray: Any = None
        self._held = contextlib.ExitStack()

    def close(self) -> None:
        self._held.close()

    def run(self, title: str, task: Task, arguments: Sequence[tuple[Any, ...]], *, here: bool = False) -> list[Any]:
        """Each task's result, in order. `here` keeps the work in this process."""
        calls = [call for call in enumerate(arguments) if not _result(self.job, task, call[0]).exists()]
        if self._ray_address and not here:
            outcomes = self._through_ray(task, calls)
        elif self._count > 1 and len(calls) > 2 and not here:  # Processes start slower than a small job ends.
            outcomes = self._through_processes(task, calls)
        else:
            outcomes = (_attempt(self.job, task, number, values) for number, values in calls)
        # Closed here: cancelling tasks after Ray's shutdown would start a new cluster.
        with contextlib.closing(outcomes), _progress(title, len(arguments), len(arguments) - len(calls)) as advance:
            for error in outcomes:  # In order, so that the first fault in the inputs is the one reported.
                if error:
                    raise error
                advance()
        return [json.loads(_result(self.job, task, number).read_bytes()) for number in range(len(arguments))]

    def _through_processes(self, task: Task, calls: _Calls) -> Generator[Exception | None]:
        if not self._pool:
            # Unlike the standard library's, these workers do not run the caller's script again.
            self._pool = loky.ProcessPoolExecutor(self._count, initializer=_begin, initargs=(self.job, os.getpid()))
            self._held.callback(self._pool.shutdown, kill_workers=True)
        try:
            for future in [self._pool.submit(_attempt_here, task, *call) for call in calls]:
                yield future.result()
        except loky.BrokenProcessPool:
            raise RunError(f"A worker was killed, perhaps for memory. Lower --workers. {_RESUME}") from None

    def _through_ray(self, task: Task, calls: _Calls) -> Generator[Exception | None]:
        ray = _connect(self._ray_address or "", self._held)
        self._on_ray = self._on_ray or (ray.remote(_attempt_on_ray), ray.put(self.job))
        remote, job = self._on_ray
        pending = [remote.remote([job], task, *call) for call in calls]
        try:
            while pending:
                yield ray.get(pending[0])
                del pending[0]
        except ray.exceptions.RayError as error:
            raise RunError(
                f"A Ray task failed ({type(error).__name__}). Check that every node has this release of vaultgemma "
                f"and enough memory. {_RESUME}"
            ) from None
        finally:
            for reference in pending:
                ray.cancel(reference, force=True)


def _connect(address: str, held: contextlib.ExitStack) -> Any:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    if not ray.is_initialized():
        try:
            ray.init(address, log_to_driver=False, logging_level=logging.WARNING)
        except (ConnectionError, ValueError, RuntimeError) as error:
            cause = str(error).strip().splitlines()[0]
            raise RunError(f"No Ray cluster answers at --ray {address}: {cause}") from None
        held.callback(ray.shutdown)
    return ray


def _result(job: Job, task: Task, number: int) -> Any:
    return job.path("done", f"{task.__name__}-{number}")


def _attempt(job: Job, task: Task, number: int, arguments: tuple[Any, ...]) -> Exception | None:
    """Errors come back as values, or a library would wrap them in a traceback."""
    try:
        if not job.record.exists():
            raise RunError(f"A worker cannot see {job.work}. The inputs and --out must be at one path on every node.")
        files.write(_result(job, task, number), json.dumps(task(job, number, *arguments)).encode(), replace=True)
    except (InputError, RunError, OSError) as error:
        return error
    return None


def _attempt_here(task: Task, number: int, arguments: tuple[Any, ...]) -> Exception | None:
    return _attempt(_job, task, number, arguments)


def _attempt_on_ray(shared: list[Any], task: Task, number: int, arguments: tuple[Any, ...]) -> Exception | None:
    signals.forbid_core_dumps()  # Ray's workers are no children of ours.
    return _attempt(_fetched(shared[0]), task, number, arguments)


@functools.lru_cache(1)
def _fetched(reference: Any) -> Job:
    """Once in each worker: a large tokenizer takes longer to load than a task takes to run."""
    import ray

    return ray.get(reference)


def _begin(job: Job, parent: int) -> None:
    global _job
    _job = job
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C.

    def follow_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()


@contextlib.contextmanager
def _progress(title: str, total: int, done: int) -> Iterator[Callable[[], None]]:
    """A bar on a terminal, and now and then a line in a log."""
    console, last_line = Console(stderr=True), time.monotonic()
    bar = bars.Progress(console=console, transient=True)
    task = bar.add_task(title, total=total, completed=done)

    def advance() -> None:
        nonlocal last_line
        bar.advance(task)
        if not console.is_terminal and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            _log.info("%s: %.0f%%", title, bar.tasks[0].percentage)
            last_line = time.monotonic()

    with bar if console.is_terminal else contextlib.nullcontext():
        yield advance
