"""Save and restore a flat dict of arrays with a JSON record, checking every value against a digest.

All the hosts that hold the arrays call `Save` and `restore`. Saving renames nothing. The record is written last, and
until then a marker beside the folder tells an unfinished checkpoint from one that has lost its record.
"""

import contextlib
import datetime
import errno
import itertools
import json
import logging
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import google_crc32c
import jax
import orbax.checkpoint as ocp
from backports import zstd
from orbax.checkpoint.checkpoint_manager import CheckpointInfo

from vaultgemma import hosts
from vaultgemma.errors import RunError
from vaultgemma.runtime import watchdog
from vaultgemma.storage import buckets, digests, files

_log = logging.getLogger(__name__)
_VERSION = 8
_RECORD = "checkpoint.json"
_ARRAYS = "arrays"
_MANIFEST = "manifest.ocdbt"
_CLOCK_SLACK = 10**10  # Nanoseconds.
DAMAGED = ".damaged"
_NOT_DAMAGE = re.compile(r"(UNAVAILABLE|DEADLINE_EXCEEDED|PERMISSION_DENIED|UNAUTHENTICATED|RESOURCE_EXHAUSTED):")


class Save:
    """A new checkpoint, written in the background. The arrays may be overwritten as soon as this object exists."""

    def __init__(
        self,
        folder: Path,
        arrays: Mapping[str, jax.Array],
        record: dict[str, Any],
        afterwards: Callable[[], None] = lambda: None,
    ) -> None:
        """The leader calls `afterwards`, in the background too, once the checkpoint is whole."""
        self._folder, self._began = _absolute(folder), time.time_ns()
        record = {"version": _VERSION, **record, "arrays": digests.with_checksums(arrays)}
        hosts.on_leader(self._begin)
        with self._explained():
            self._writer = ocp.AsyncCheckpointer(
                ocp.PyTreeCheckpointHandler(), async_options=ocp.AsyncOptions(create_directories_asynchronously=False)
            )
            self._writer.save(self._folder / _ARRAYS, dict(arrays))
        thread = ThreadPoolExecutor(1)
        self._outcome = thread.submit(self._finish, record, afterwards)
        thread.shutdown(wait=False)

    def done(self) -> bool:
        return self._outcome.done()

    def wait(self) -> None:
        """Returns on the leader only once the checkpoint is whole."""
        self._outcome.result()

    def _begin(self) -> None:
        with self._explained():
            if _is_unfinished(self._folder):
                files.remove(self._folder)
            elif files.all_entries(self._folder):
                raise FileExistsError("it exists already")
            files.write(_marker(self._folder), b"", replace=True)
            files.make_folder(self._folder)

    def _finish(self, record: dict[str, Any], afterwards: Callable[[], None]) -> None:
        with self._explained():
            self._writer.wait_until_finished()
            if hosts.is_leader():
                with watchdog.recording():
                    _erase_times(self._folder / _ARRAYS, self._began)
                    files.write_sealed(self._folder / _RECORD, record)
                files.remove(_marker(self._folder))
        if hosts.is_leader():
            afterwards()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax passes on whatever its storage layer raised.
            if hosts.is_lost(error):
                raise
            _raise_service_fault(self._folder, error)
            raise RunError(
                f"The checkpoint {self._folder} could not be saved: {_cause(error)}. Earlier checkpoints are "
                "intact, and charged steps stay spent. Check the free space, then run the same command to resume."
            ) from error


def finished(parent: Path) -> list[str]:
    """The names of the checkpoints in a folder, oldest first."""
    found = files.all_entries(parent)

    def counts(name: str) -> bool:
        if files.is_remote(parent) and name + DAMAGED in found:
            return False
        return files.PARTIAL + name not in found or not _is_unfinished(parent / name)

    return [name for name in found if name.isdecimal() and counts(name)]


def prune(parent: Path, keep: int, spared: Iterable[Path] = (), set_aside: Iterable[str] = ()) -> None:
    """Delete all but the newest checkpoints and the `spared`, and whatever an interrupted save or deletion left.

    Those named as `set_aside` stay too, and do not count among the newest.
    Orbax's policies choose. Its manager does not delete, since a kill would then leave what looks like damage.
    """
    names, policies = sorted(set(finished(parent)) - set(set_aside)), ocp.checkpoint_managers
    policy = policies.AnyPreservationPolicy(
        [policies.LatestN(keep), policies.CustomSteps([int(path.name) for path in spared])]
    )
    saved = [CheckpointInfo(int(name), datetime.datetime.min, None) for name in names]
    for name, is_kept in zip(names, policy.should_preserve(saved, context=policies.PreservationContext()), strict=True):
        if not is_kept:
            # In this order, a kill at any moment leaves a whole checkpoint or an unfinished one.
            files.write(_marker(parent / name), b"", replace=True)
            files.remove(parent / name / _RECORD)
    clear_unfinished(parent, through=max(names, default=""))


def clear_unfinished(parent: Path, through: str) -> None:
    """Up to that name."""
    for name in [name.removeprefix(files.PARTIAL) for name in files.all_entries(parent) if files.PARTIAL in name]:
        # A later one can only be another job's, which has won the ledger and is still writing.
        if not name.isdecimal() or name <= through:
            if _is_unfinished(parent / name):
                files.remove(parent / name)
            files.remove(_marker(parent / name))


def set_aside(folder: Path) -> None:
    """Keep a damaged checkpoint, but never read it again."""
    if files.is_remote(folder):
        files.write(folder.with_suffix(DAMAGED), b"", replace=True)  # Renaming would copy every object.
        _log.warning("If you repair it, delete the object %s.", folder.with_suffix(DAMAGED))
    else:
        folder.rename(folder.with_suffix(DAMAGED))


def read_record(folder: Path) -> dict[str, Any]:
    """The record that was saved, with each array's dtype, shape and digest under "arrays"."""
    return files.read_sealed(folder / _RECORD, _VERSION)


def restore(folder: Path, placements: Mapping[str, jax.sharding.Sharding]) -> dict[str, jax.Array]:
    """The named arrays, on any devices. Raises DamagedError unless each is exactly what was saved."""
    is_local = all(placement.is_fully_addressable for placement in placements.values())
    record, arrays = _read(folder, placements) if is_local else hosts.together(lambda: _read(folder, placements))
    # Orbax itself restores a flipped bit without a word.
    found = digests.with_sha256(arrays) if record["version"] == 1 else digests.with_checksums(arrays)
    for name in placements:
        if found[name] != record["arrays"][name]:
            raise files.DamagedError(f"{name} does not match its digest")
    return arrays


def _read(folder: Path, placements: Mapping[str, jax.sharding.Sharding]) -> tuple[dict[str, Any], dict[str, jax.Array]]:
    record = read_record(folder)
    forms = record["arrays"]
    target = {
        name: jax.ShapeDtypeStruct(tuple(forms[name]["shape"]), forms[name]["dtype"], sharding=placement)
        for name, placement in placements.items()
    }
    arguments = ocp.args.PyTreeRestore(
        target, restore_args=ocp.checkpoint_utils.construct_restore_args(target), partial_restore=True
    )
    # Without Orbax's closing barrier, at which the others would wait for ever for a host that met a damaged shard.
    alone = ocp.options.MultiprocessingOptions(primary_host=jax.process_index(), active_processes={jax.process_index()})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    try:
        with ocp.Checkpointer(handler, multiprocessing_options=alone) as reader:
            arrays = reader.restore(_absolute(folder) / _ARRAYS, args=arguments)
    except (MemoryError, PermissionError, jax.errors.JaxRuntimeError):
        raise  # The machine's trouble must not get a good checkpoint set aside.
    except Exception as error:
        _raise_service_fault(folder, error)
        if _may_pass(error):
            raise RunError(f"The checkpoint {folder} cannot be read now: {_cause(error)}. Try again.") from error
        raise files.DamagedError(f"its arrays cannot be read ({_cause(error)})") from error
    if missing := [name for name in placements if not isinstance(arrays[name], jax.Array)]:
        raise files.DamagedError(f"{missing[0]} is missing")
    return record, arrays


def _raise_service_fault(folder: Path, error: Exception) -> None:
    is_the_devices = isinstance(error, jax.errors.JaxRuntimeError)  # They, too, say RESOURCE_EXHAUSTED.
    if files.is_remote(folder) and not is_the_devices and (fault := buckets.service_fault(error)):
        raise fault from None


def _may_pass(error: BaseException | None) -> bool:
    """Whether the network, the service or a permission is at fault, and not the checkpoint."""
    if error is None:
        return False
    is_absence = isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError)
    is_client = type(error).__module__.startswith(("gcsfs", "aiohttp", "google", "requests"))
    is_passing = is_client or isinstance(error, OSError) or _NOT_DAMAGE.search(str(error))
    return bool(is_passing and not is_absence) or _may_pass(error.__cause__ or error.__context__)


def _erase_times(arrays: Path, began: int) -> None:
    """Leave no word of when this was saved. The time between two checkpoints hints at their batches' sizes."""
    metadata = json.loads((path := arrays / "_CHECKPOINT_METADATA").read_bytes())
    timeless = {key: 0 if "timestamp" in key else value for key, value in metadata.items()}
    files.write(path, json.dumps(timeless).encode(), replace=True)
    files.write(path := arrays / _MANIFEST, _timeless(path.read_bytes(), began), replace=True)
    for name in files.entries(arrays):
        if name.startswith("ocdbt.process_"):  # Each host's own manifest, which Orbax has merged into the one above.
            files.remove(arrays / name / _MANIFEST)


def _timeless(manifest: bytes, began: int) -> bytes:
    """TensorStore has no setting for its commit times, so those since `began` become 1, 2 and so on.

    The file is a magic number, its length, a version of 0, a 1 for Zstandard, the body and a checksum.
    """
    if manifest[12:14] != b"\0\1":
        raise RunError("TensorStore has written a manifest in a new format; install the pinned versions")
    body, numbers = bytearray(zstd.decompress(manifest[14:-4])), itertools.count(1)
    recent = range(began - _CLOCK_SLACK, time.time_ns() + _CLOCK_SLACK)
    for place in range(len(body) - 7):
        if int.from_bytes(body[place : place + 8], "little") in recent:
            body[place : place + 8] = next(numbers).to_bytes(8, "little")
    packed = zstd.compress(bytes(body))
    content = manifest[:4] + (len(packed) + 18).to_bytes(8, "little") + manifest[12:14] + packed
    return content + google_crc32c.value(content).to_bytes(4, "little")


def _is_unfinished(folder: Path) -> bool:
    return _marker(folder).exists() and not (folder / _RECORD).exists()


def _absolute(folder: Path) -> Path:
    return folder if files.is_remote(folder) else folder.absolute()


def _marker(folder: Path) -> Path:
    return folder.parent / f"{files.PARTIAL}{folder.name}"


def _cause(error: BaseException) -> str:
    """The system's reason, where the storage layer has buried one among paths and source locations."""
    text = str(error).strip() or type(error).__name__
    reasons = [reason for reason in map(os.strerror, errno.errorcode) if reason in text]
    return max(reasons, key=len) if reasons else text.splitlines()[0].partition(" [")[0]
