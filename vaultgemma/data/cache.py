"""`data.local_cache`: before the first step, each host copies the shards behind its own range of units, whole.

Guarantee: what a host asks of the data's storage follows from the data and the mesh, and from no sample. Once it has
its copies it asks for nothing more. data/exchange.py says which range is whose.
"""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from pathlib import Path

import numpy as np
from jax.sharding import Mesh

from vaultgemma import hosts
from vaultgemma.data import copies, exchange
from vaultgemma.data.copies import Copy, Store
from vaultgemma.data.sequences import Kind, Sequences, Source
from vaultgemma.errors import InputError
from vaultgemma.storage import files

_log = logging.getLogger(__name__)
Setting = bool | str | None  # "auto", "memory", a folder, or whether to use the places that "auto" would.

_EXPOSED = "Without data.local_cache, the bucket's logs show every sample, so keep them private."
_MEMORY = Path("/dev/shm")
_THREADS = 8
_MOST_HELDOUT_TOKENS = 2**29  # Every host copies them all. More are read where they lie, being public and not sampled.
_SECONDS_BETWEEN_LOOKS, _SECONDS_BETWEEN_NOTES = 2, 60


def is_on(setting: Setting, data: Sequences) -> bool:
    return _is_in_a_bucket(data) if setting == "auto" else bool(setting)


def outlook(setting: Setting, data: Sequences, host_count: int) -> list[str]:
    """For a dry run, which cannot see the hosts' disks."""
    if not is_on(setting, data):
        return [_EXPOSED] if _is_in_a_bucket(data) else []
    if data.paddings:  # Its size would hint at the number of units that are not blank.
        return ["Each host first copies its part of the data (data.local_cache)."]
    size = 0.0
    for source, own in data.pieces("sequences", range(len(data))):
        if _is_copied(source, setting):
            stored = source.manifest
            size += len(own) / stored["sequences"] * stored["tokens"] * np.dtype(stored["dtype"]).itemsize
    each = copies.size_in_words(size / host_count)
    return [f"Each host first copies its part of the data, on average over {each} (data.local_cache)."]


@contextlib.contextmanager
def cached(
    setting: Setting,
    data: Sequences,
    heldout: list[Sequences],
    mesh: Mesh,
    stop: threading.Event,
    is_finished: Callable[[], bool],
) -> Iterator[None]:
    """Point the data at local copies, if the setting asks for them. Every host makes this call.

    Args:
        stop: Ends the copying early. The run then makes no step, and its next start goes on from the copies it has.
        is_finished: Asked at the end. Copies in a place that the user did not name do not outlive their run.
    """
    if not is_on(setting, data):
        if _is_in_a_bucket(data):
            _log.warning(_EXPOSED)
        yield
        return
    with contextlib.ExitStack() as held:
        store, wanted = hosts.together(lambda: _reserve(setting, data, heldout, mesh, held))
        size = "part" if data.paddings else copies.in_words(wanted)
        _log.info("Keeping this host's %s of the data in %s.", size, store.folder)
        is_whole = _fetch(store, wanted, stop)
        hosts.together(lambda: _switch(store, wanted if is_whole else [], data, setting))
        yield
        is_done = hosts.anyone(is_finished())
    if is_done and setting in ("auto", "memory", True):
        store.remove_unused(wanted)


def _reserve(
    setting: Setting, data: Sequences, heldout: list[Sequences], mesh: Mesh, held: contextlib.ExitStack
) -> tuple[Store, list[Copy]]:
    """What this host needs, and a place that has room for it."""
    data.held = _ranges(data, exchange.layout_of(mesh, data.units, cap=1).own_units)
    wanted = _copies(data, setting)
    for text in heldout:
        if len(text) * text.sequence_length <= _MOST_HELDOUT_TOKENS:
            wanted += _copies(text, setting)

    findings = []
    for store in sorted(map(Store, _places(setting)), key=lambda store: store.lacking(wanted)):
        try:
            held.enter_context(store.reserved(wanted))
        except copies.NoRoomError as error:
            findings.append(str(error))
        else:
            return store, wanted
    raise InputError(
        f"data.local_cache does not fit: this host's part of the data takes {copies.in_words(wanted)}, and "
        f"{'; '.join(findings)}. Name a larger disk with data.local_cache=FOLDER, or use more hosts. With "
        "data.local_cache=false the run reads the data where it lies, and that storage sees which units are sampled."
    )


def _ranges(data: Sequences, units: range) -> dict[Kind, range]:
    """Those units and all their sequences. Neither is left empty, since decoys come from them."""
    units = _at_least_one(units.start, units.stop, data.units)
    first, last = data.spans(np.array([units[0], units[-1]]))
    return {"units": units, "sequences": _at_least_one(first.start, last.stop, len(data))}


def _at_least_one(start: int, stop: int, count: int) -> range:
    start = min(start, count - 1)
    return range(start, max(stop, start + 1))


def _copies(data: Sequences, setting: Setting) -> list[Copy]:
    needed = {
        (source, kind, shard): None
        for kind, numbers in data.held.items()
        for source, own in data.pieces(kind, numbers)
        if kind in source.shards and _is_copied(source, setting)
        for shard in source.shards_read_for(kind, own)
    }
    with futures.ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(lambda each: copies.of(*each), needed))


def _places(setting: Setting) -> list[Path]:
    own = f"vaultgemma-{os.getuid()}"
    if setting == "memory":
        return [_MEMORY / own]
    if isinstance(setting, str) and setting != "auto":
        try:
            return [files.local_path(setting).absolute() / own]
        except InputError as error:
            raise InputError(f"data.local_cache: {error}") from None
    disk = files.local_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "vaultgemma" / "data"
    return [disk, _MEMORY / own] if _MEMORY.is_dir() else [disk]


def _fetch(store: Store, wanted: list[Copy], stop: threading.Event) -> bool:
    """Whether this host has them all. The hosts meet every few seconds, or one would take a slower one for lost."""
    cancelled, noted = threading.Event(), time.monotonic()
    with futures.ThreadPoolExecutor(_THREADS) as pool:
        pending = {pool.submit(store.fetch, copy, cancelled) for copy in wanted}

        def wait() -> None:
            for done in futures.wait(pending, _SECONDS_BETWEEN_LOOKS, futures.FIRST_EXCEPTION).done:
                done.result()
                pending.remove(done)

        try:
            while hosts.anyone(bool(pending)) and not hosts.anyone(stop.is_set()):
                hosts.together(wait)
                if time.monotonic() - noted > _SECONDS_BETWEEN_NOTES:
                    noted = time.monotonic()
                    _log.info("This host has %d of its %d shards.", len(wanted) - len(pending), len(wanted))
        finally:
            cancelled.set()
    return not pending


def _switch(store: Store, wanted: list[Copy], data: Sequences, setting: Setting) -> None:
    """Guarantee: the copies are of the preparation that was opened, and no later read reaches the original."""
    fetched = {copy.source for copy in wanted}
    for source in fetched:
        source.check_unchanged()
    for source in fetched | {source for source in data.sources if _is_copied(source, setting)}:
        source.read_copies(store.folder_of(source))
    data.is_split = True


def _is_copied(source: Source, setting: Setting) -> bool:
    return setting != "auto" or files.is_remote(source.folder)


def _is_in_a_bucket(data: Sequences) -> bool:
    return any(files.is_remote(source.folder) for source in data.sources)
