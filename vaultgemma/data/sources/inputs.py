"""From what a user gives as inputs to the sources that they stand for."""

import functools
import itertools
import os
import re
import secrets
import urllib.parse
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vaultgemma.data.sources import splits, streams, tfds
from vaultgemma.errors import InputError
from vaultgemma.storage import files

_TFDS = "tfds:"
_SUFFIXES = {
    "text": (".txt", ".text", ".md", ""),
    "json": (".jsonl", ".ndjson", ".json"),
    "table": (".csv", ".tsv", ".tab"),
    "columns": (".parquet", ".arrow", ".feather"),
}
_KNOWN = [suffix for suffixes in _SUFFIXES.values() for suffix in suffixes if suffix]
_NOT_DATA = re.compile(r"\..*|_SUCCESS|_(common_)?metadata|_(started|committed)_\d+")  # Hidden, or left by Spark.
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_PLAIN_NAME = re.compile(r"[\w./~*=+-]{1,200}", re.ASCII)

# A path, dicts or a data frame; or several of those.
Inputs = str | os.PathLike[str] | Iterable[Any]


@dataclass(frozen=True)
class Source:
    """A file, a TFDS folder or records in memory, as it was when `find` saw it."""

    name: str
    path: Path  # Absolute, because a worker may have another working folder.
    format: str
    size: int
    modified: int
    rows: Any = field(default=None, repr=False, compare=False)

    def __str__(self) -> str:
        return self.name

    def __getstate__(self) -> dict[str, Any]:
        """Records in memory are read by the process that holds them, and may be a generator."""
        return vars(self) | {"rows": None}

    @property
    def stamp(self) -> list[str | int]:
        return [str(self.path), self.size, self.modified]

    @functools.cached_property
    def folder_fields(self) -> dict[str, Any]:
        """A partitioned table keeps some fields in the names of folders, as in notes/patient=17/0.parquet."""
        pairs = [part.split("=", 1) for part in Path(self.name).parent.parts if "=" in part]
        unquote = urllib.parse.unquote
        return {unquote(name): None if value == _NULL_PARTITION else unquote(value) for name, value in pairs}


def listed(inputs: Inputs) -> list[Any]:
    """Each input: a path as a string, dicts, or a data frame."""
    if isinstance(inputs, str | os.PathLike) or _is_frame(inputs):
        items = [inputs]
    elif isinstance(inputs, Mapping | bytes) or not isinstance(inputs, Iterable):
        raise InputError(f"The inputs are of the type {type(inputs).__name__}. Give paths, dicts or a data frame.")
    else:
        rest = iter(inputs)
        items = list(itertools.islice(rest, 1))
        items = [itertools.chain(items, rest)] if items and isinstance(items[0], Mapping) else [*items, *rest]
    return [os.fspath(item) if isinstance(item, os.PathLike) else item for item in items]


def find(inputs: Inputs, split: str | None = None) -> list[Source]:
    """Every source that the inputs name, in order; a folder's files go by name, without hidden ones."""
    return [source for sources in find_by_input(inputs, split) for source in sources]


def find_by_input(inputs: Inputs, split: str | None = None) -> list[list[Source]]:
    items = listed(inputs)
    try:
        found = [_sources(item, number, split) for number, item in enumerate(items, 1)]
        # A TFDS data set can be named only with its split, so files that have none are read beside it.
        has_tfds = any(source.format == "tfds" for sources in found for source in sources)
        for number, item in enumerate(items, 1):
            if split and not found[number - 1]:
                if not has_tfds:
                    raise InputError(
                        f"{item if isinstance(item, str) else f'Input {number}'} has no split {split!r}: no file or "
                        "folder there is named for it. Correct --split, or leave it out to read everything."
                    )
                found[number - 1] = _sources(item, number, None)
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}. Repair it or leave it out.") from None
    seen: set[Path | int] = set()
    for source in (source for sources in found for source in sources):
        if (target := id(source.rows) if source.format == "memory" else source.path.resolve()) in seen:
            raise InputError(f"{source} is named twice, and repeated text weakens the guarantee. Name it once.")
        seen.add(target)
    if not seen:
        raise InputError("There are no inputs. Name at least one file or folder.")
    return found


def _sources(item: Any, number: int, split: str | None) -> list[Source]:
    if not isinstance(item, str):
        if isinstance(item, Mapping | bytes) or not (_is_frame(item) or isinstance(item, Iterable)):
            raise InputError(
                f"Input {number} is of the type {type(item).__name__}. Give a path, dicts or a data frame."
            )
        # Nothing shows whether records are those of a stopped job, so their stamp never repeats.
        return [] if split else [Source(f"input {number}", Path(os.devnull), "memory", 0, secrets.randbits(63), item)]
    if item.startswith(_TFDS):
        return [_source(item, tfds.locate(item.removeprefix(_TFDS)), "tfds")]
    path = _existing(item, number)
    inside = list(_expand(path, split, ""))
    return inside or list(_expand(path, split, path.absolute().name))  # The input's own name counts last.


def _existing(name: str, number: int) -> Path:
    """What is not a path may be a private text, so a message quotes only what is plainly meant as one."""
    try:
        path = files.local_path(name)
    except InputError:
        raise InputError(f"Input {number} is a URL. Give the path of a local or mounted folder or file.") from None
    if name and os.path.lexists(path):
        return path
    in_folder = path.parent.name and os.path.isdir(path.parent)  # noqa: PTH112 (Path.is_dir raises on a long name.)
    if _PLAIN_NAME.fullmatch(path.name if in_folder else name) and (in_folder or streams.inner_suffix(path) in _KNOWN):
        raise InputError(f"{path} does not exist. Check the path.")
    raise InputError(
        f"Input {number} does not exist, and is not shown because it may be private text. Check the path. In Python, "
        'give texts as records: [{"text": "..."}].'
    )


def _expand(path: Path, split: str | None, within_input: str) -> Iterator[Source]:
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    if not path.is_dir():
        if split is None or splits.is_named_for(split, within_input):
            yield _source(str(path), path, _format(path))
    elif (saved := splits.saved_files(path, split)) is not None:
        yield from (_source(str(file), file, "columns") for file in saved)
    elif (path / "dataset_info.json").is_file():
        yield _source(str(path), path, "tfds")
    else:
        children = [child for child in sorted(path.iterdir()) if not _NOT_DATA.fullmatch(child.name)]
        for child in children:
            yield from _expand(child, split, f"{within_input}/{child.name}")


def _is_frame(value: Any) -> bool:
    return hasattr(value, "columns") and (hasattr(value, "iloc") or hasattr(value, "__arrow_c_stream__"))


def _format(path: Path) -> str:
    for name, suffixes in _SUFFIXES.items():
        if streams.inner_suffix(path) in suffixes:
            return name
    raise InputError(
        f"{path} is not in a known format. Save it as one of {', '.join(_KNOWN)}, with or without .gz or .zst, or "
        "leave it out."
    )


def _source(name: str, path: Path, format_name: str) -> Source:
    parts = [part.stat() for part in (path.iterdir() if path.is_dir() else [path])]
    size, modified = sum(part.st_size for part in parts), max(part.st_mtime_ns for part in parts)
    return Source(name, path.absolute(), format_name, size, modified)
