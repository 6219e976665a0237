"""The job that every worker knows, and its work folder, on a disk or in a bucket."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
import logging
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from backports import zstd

from vaultgemma.data.filters.chain import Filters
from vaultgemma.data.filters.settings import FilterConfig
from vaultgemma.data.sources.inputs import Source
from vaultgemma.data.sources.reading import is_tokenized
from vaultgemma.data.sources.record import ReadConfig
from vaultgemma.data.stages.padding import Hiding
from vaultgemma.data.tokenizer import Tokenizer
from vaultgemma.data.validation import Split
from vaultgemma.errors import InputError, RunError
from vaultgemma.storage import files

_log = logging.getLogger(__name__)
_LAYOUT = 8  # Raise it when a stage's files or a filter's verdicts change, so that older work is done again.
_RECORD = "job.json"
_SUFFIX = ".preparing"
_PACKING: Any = {zstd.CompressionParameter.compression_level: 1, zstd.CompressionParameter.checksum_flag: 1}
# What a job writes into a bucket before the manifest.
_UNFINISHED = re.compile(
    r"account|\w+-\d+\.array_record|tokenizer(\.model|\.json|_profile\.json)|passages\.bin|DATA_CARD\.md"
    r"|preparation\.json"
)


@dataclass(frozen=True, kw_only=True)
class Job:
    """What `prepare` was asked to do, and the tables in its work folder, each of which has a kind and a name."""

    out: Path  # Absolute, as is the next.
    scratch: Path | None
    sources: tuple[Source, ...]
    input_of: tuple[int, ...]  # For each source, the number of the input that named it; without weights, 0.
    weights: tuple[float, ...] | None
    reading: ReadConfig  # What was set for all the inputs.
    own_fields: dict[int, dict[str, Any]]  # What was set for one, by its number.
    readings: tuple[ReadConfig, ...]  # For each source, the two together.
    filters: FilterConfig
    benchmarks: tuple[Path, ...]
    tokenizer: Tokenizer
    allow_private_tokenizer: bool
    public: bool
    unit: str
    only_text: bool  # No unit was chosen, so a record with other fields is refused.
    sequence_length: int
    overflow: str | None = None  # "truncate" or "drop", if each example is kept whole in a sequence of its own.
    hiding: Hiding | None = None  # How the number of units is hidden, if it is.
    split: Split | None = None  # Which part it makes, if units are set aside for validation.
    read_by: Path | None = None  # The other part's tables, which hold the text: a pipe can be read only once.

    @functools.cached_property
    def chain(self) -> Filters:
        return Filters(self.filters, self.benchmarks)

    @property
    def out_flag(self) -> str:
        return "--validation-out" if self.split and self.split.part == "validation" else "--out"

    @property
    def has_prompts(self) -> bool:
        return self.readings[0].has_prompts  # All have them, or none.

    @property
    def packs(self) -> bool:
        """Whether all the tokens are one row, which is cut into sequences anywhere."""
        return self.unit == "sequence" and not self.overflow

    @property
    def tokenized(self) -> int:
        """How many of the sources hold ids."""
        return sum(map(is_tokenized, self.sources, self.readings))

    @property
    def dtype(self) -> str:
        if self.has_prompts:
            return "<i4"
        return "<u2" if self.tokenizer.vocab_size <= 2**16 else "<u4"

    @property
    def hook_file(self) -> str | None:
        """Where the classifier is defined, once `chain` has imported it."""
        module = sys.modules.get((self.filters.classifier or "").partition(":")[0])
        return getattr(module, "__file__", None)

    @property
    def home(self) -> Path:
        """The folder that claims `out`. In a bucket it lies inside, so that whatever guards the one guards both."""
        return self.out / _SUFFIX if files.is_remote(self.out) else self.out.with_name(f".{self.out.name}{_SUFFIX}")

    @property
    def work(self) -> Path:
        if self.scratch is None:
            return self.home
        digest = hashlib.sha256(str(self.out).encode(errors="replace")).hexdigest()
        return self.scratch / f".{self.out.name}-{digest[:16]}{_SUFFIX}"

    @functools.cached_property
    def tables(self) -> Path:
        """Named for the job, so that a task of a replaced one, which may still be running, cannot write among them."""
        return self.work / hashlib.sha256(self.record).hexdigest()[:16]

    @property
    def result(self) -> Path:
        """Where the prepared files are written. A bucket cannot rename, so there the manifest comes last instead."""
        return self.out if files.is_remote(self.out) else self.home / "prepared"

    @functools.cached_property
    def record(self) -> bytes:
        """Names the work folder, and has a digest of all that the result depends on."""
        read_by_filters = list(self.benchmarks)
        filters = self.filters
        for name in (filters.unsafe_words, self.hook_file, filters.names_model if filters.names else None):
            if name and Path(name).exists():
                read_by_filters.append(Path(name))
        stamps = []
        for top in read_by_filters:
            stamps += [[path, path.stat().st_mtime_ns] for path in [top, *sorted(top.rglob("*"))]]
        identity = vars(self) | {
            "layout": _LAYOUT,
            "sources": [source.stamp for source in self.sources],
            "readings": None,
            "reading": dataclasses.asdict(self.reading),
            "filters": dataclasses.asdict(filters),
            "tokenizer": [self.tokenizer.identity, self.tokenizer.profile.digest],
            "chain": stamps,
        }
        digest = hashlib.sha256(json.dumps(identity, default=str, sort_keys=True).encode()).hexdigest()
        key = {"split_key": self.split.key} if self.split else {}
        return json.dumps({"job": digest, "work": str(self.work)} | key).encode()

    def __getstate__(self) -> dict[str, Any]:
        """Each worker builds its own chain, which may hold a model."""
        return {name: value for name, value in vars(self).items() if name != "chain"}

    def check_held(self, folder: Path) -> None:
        """Guarantee: a job stops once another has taken its folder, as one can where there are no locks."""
        if (found := _record_in(folder)) is None:
            raise RunError(
                f"A worker cannot see the job in {folder}. Unless that was deleted: the inputs, --out and --scratch "
                "must be in a bucket, or at one path on every node."
            )
        if found != self.record:
            raise RunError(f"Another job has begun to prepare {self.out}, so this one stops. Change --out.")

    def path(self, kind: str, name: int | str) -> Path:
        return (self.read_by if self.read_by and kind == "text" else self.tables) / kind / str(name)

    def store(self, kind: str, name: int | str, *arrays: np.ndarray) -> list[int]:
        """Compress the arrays into one file. Returns the byte at which each begins, and that at which the last ends."""
        frames = [_packed(array) if len(array) else b"" for array in arrays]
        files.write(self.path(kind, name), b"".join(frames), replace=True)
        return [0, *itertools.accumulate(map(len, frames))]

    def load(self, kind: str, name: int | str, dtype: Any, start: int = 0, stop: int | None = None) -> np.ndarray:
        """The arrays between two of those bytes, as one."""
        try:
            frames = b"" if start == stop else files.read_range(self.path(kind, name), start, stop)
            return _unpacked(frames, np.dtype(dtype))
        except (FileNotFoundError, EOFError, zstd.ZstdError):
            raise RunError(
                f"{self.path(kind, name)} is missing or damaged. Delete {self.work}, and run the same command again."
            ) from None

    def discard(self, *kinds: str) -> None:
        """Only once every task that reads them is done, so that a resumed job never asks for them."""
        for kind in kinds:
            files.remove(self.tables / kind)


def _packed(array: np.ndarray) -> bytes:
    """The first byte of every number, then the second, and so on. Tokens then compress to far less, and faster."""
    planes = np.ascontiguousarray(array).view(np.uint8).reshape(-1, _width(array.dtype)).T
    return zstd.compress(planes.tobytes(), options=_PACKING)


def _unpacked(frames: bytes, dtype: np.dtype) -> np.ndarray:
    arrays = []
    while frames:
        reader = zstd.ZstdDecompressor()
        content = reader.decompress(frames)
        if not reader.eof:
            raise EOFError
        arrays.append(np.stack(list(np.frombuffer(content, np.uint8).reshape(_width(dtype), -1)), axis=1).ravel())
        frames = reader.unused_data
    return (arrays[0] if len(arrays) == 1 else np.concatenate([np.zeros(0, np.uint8), *arrays])).view(dtype)


def _width(dtype: np.dtype) -> int:
    """Of the numbers in an array. A row's last field is taken for typical, and must divide the row."""
    return dtype[dtype.names[-1]].base.itemsize if dtype.names else dtype.itemsize


def check_can_write(job: Job) -> None:
    out, flag = job.out, job.out_flag
    if files.is_remote(out):
        others = set(files.all_entries(out)) - {job.home.name}
        is_taken = bool(others - set(_unfinished(job)))
    else:
        is_taken = out.exists() and (not out.is_dir() or any(out.iterdir()))
    if is_taken:
        raise InputError(f"{out} already exists and is not an empty folder. Choose another {flag}, or remove it.")
    if not files.is_remote(out) and out.is_mount():
        raise InputError(f"{out} is a mount point, and the work would lie outside it. Make {flag} a folder inside it.")
    files.check_can_create(out, flag)
    if job.scratch is not None:
        if f"{job.scratch}/".startswith(f"{out}/"):
            raise InputError(f"--scratch {job.scratch} lies in {flag}. Choose another folder, or leave it out.")
        files.check_can_create(job.work, "--scratch")


@contextlib.contextmanager
def working(job: Job) -> Iterator[None]:
    """Hold the work folder, and at the end put the result in its place. Only bad input to a fresh job discards work."""
    folders = list(dict.fromkeys([job.home, job.work]))
    for folder in folders:
        if not files.is_remote(folder):
            _make_own(folder)
    with files.claimed(job.home, "Another job is preparing the same folder. Stop it, or change --out."):
        resumed = all(_record_in(folder) == job.record for folder in folders)
        if resumed:
            _log.info("Resuming from the work in %s.", job.work)
        else:
            _begin_afresh(job, folders)
        try:
            yield
        except BaseException as error:
            if isinstance(error, InputError) and not resumed:
                with contextlib.suppress(OSError):
                    _remove_unfinished(job)
                    remove_work(job)
            else:
                _log.warning("%s holds unredacted text. Run the same command to resume, or delete it.", job.work)
            raise
        if not files.is_remote(job.out):
            files.remove(job.home / _RECORD)  # First, or a later job could take marks of finished tasks for its shards.
            job.result.rename(job.out)
        remove_work(job)


def remove_work(job: Job) -> None:
    """Also what a job left that was killed just after its result appeared."""
    files.remove(job.work / _RECORD)
    for folder in dict.fromkeys([job.work, job.home]):
        files.remove(folder)


def _make_own(folder: Path) -> None:
    """Guarantee: the folder is this user's alone, also where anyone could have made it first."""
    files.make_folder(folder.parent)
    with contextlib.suppress(FileExistsError):
        folder.mkdir(0o700)
    if folder.is_symlink() or not _is_own(folder):
        raise InputError(f"{folder} is a link or another user's, and would hold the text. Remove it, or change --out.")
    with contextlib.suppress(PermissionError):  # Its file system has no modes.
        folder.chmod(0o700)


def _is_own(folder: Path) -> bool:
    """By the owner of a new file there, since a mounted file system may give this user another number."""
    if (owner := folder.stat().st_uid) == os.getuid():
        return True
    with contextlib.suppress(PermissionError), tempfile.TemporaryFile(dir=folder) as file:
        return os.fstat(file.fileno()).st_uid == owner
    return False


def _begin_afresh(job: Job, folders: list[Path]) -> None:
    if (earlier := _record_in(job.home)) is not None:
        _log.info("Starting again: the work in %s is of other inputs, settings or release.", job.home)
        with contextlib.suppress(ValueError, KeyError, TypeError):
            if (elsewhere := json.loads(earlier)["work"]) not in map(str, folders):
                _log.warning("%s may still hold unredacted text from that work. Delete it.", elsewhere)
    _remove_unfinished(job)
    for folder in folders:
        files.remove(folder / _RECORD)
    for folder in folders:
        for stale in files.all_entries(folder):
            files.remove(folder / stale)
        if not files.is_remote(folder):
            files.write(folder / ".gitignore", b"*\n", replace=True)
    for folder in folders:
        files.write(folder / _RECORD, job.record, replace=True)


def _unfinished(job: Job) -> list[str]:
    """The names in a bucket's `out` that a job wrote, if it never came to write the manifest."""
    if not files.is_remote(job.out) or _record_in(job.home) is None:
        return []
    names = files.entries(job.out)
    return [] if "manifest.json" in names else list(filter(_UNFINISHED.fullmatch, names))


def _remove_unfinished(job: Job) -> None:
    files.read_each(files.remove, [job.out / name for name in _unfinished(job)])


def was_stopped(job: Job) -> bool:
    """Whether this very job has left work."""
    return _record_in(job.home) == job.record


def split_key_in(folder: Path) -> str | None:
    """That of a job that was stopped."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return bytes.fromhex(json.loads(_record_in(folder) or b"")["split_key"]).hex()
    return None


def _record_in(folder: Path) -> bytes | None:
    try:
        return files.read_range(folder / _RECORD)
    except FileNotFoundError:
        return None
