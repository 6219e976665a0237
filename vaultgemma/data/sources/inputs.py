"""From the names that a user gives to the sources that they stand for."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from vaultgemma import files
from vaultgemma.data.sources import streams, tfds
from vaultgemma.errors import InputError

_TFDS = "tfds:"
_SUFFIXES = {
    "text": (".txt", ".text", ".md", ""),
    "json": (".jsonl", ".ndjson", ".json"),
    "table": (".csv", ".tsv", ".tab"),
    "parquet": (".parquet",),
}


@dataclass(frozen=True)
class Source:
    """A file or a TFDS folder, as it was when `find` saw it."""

    name: str
    path: Path  # Absolute, because a worker may have another working folder.
    format: str
    size: int
    modified: int

    def __str__(self) -> str:
        return self.name

    @property
    def stamp(self) -> list[str | int]:
        return [str(self.path), self.size, self.modified]


def find(inputs: Sequence[str | Path]) -> list[Source]:
    """Every source that the inputs name, in order; a folder's files go by name, without hidden ones."""
    return [source for sources in find_by_input(inputs) for source in sources]


def find_by_input(inputs: Sequence[str | Path]) -> list[list[Source]]:
    try:
        found = [list(_named(str(name))) for name in inputs]
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}. Repair it or leave it out.") from None
    seen: set[Path] = set()
    for source in (source for sources in found for source in sources):
        if (target := source.path.resolve()) in seen:
            raise InputError(f"{source} is named twice, and repeated text weakens the guarantee. Name it once.")
        seen.add(target)
    if not seen:
        raise InputError("There are no inputs. Name at least one file or folder.")
    return found


def _named(name: str) -> Iterator[Source]:
    if name.startswith(_TFDS):
        yield _source(name, tfds.locate(name.removeprefix(_TFDS)), "tfds")
    else:
        yield from _expand(files.local_path(name))


def _expand(path: Path) -> Iterator[Source]:
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    if (path / "dataset_info.json").is_file():
        yield _source(str(path), path, "tfds")
    elif path.is_dir():
        for child in sorted(path.iterdir()):
            if not child.name.startswith("."):
                yield from _expand(child)
    else:
        yield _source(str(path), path, _format(path))


def _format(path: Path) -> str:
    for name, suffixes in _SUFFIXES.items():
        if streams.inner_suffix(path) in suffixes:
            return name
    known = ", ".join(suffix for suffixes in _SUFFIXES.values() for suffix in suffixes if suffix)
    raise InputError(
        f"{path} is not in a known format. Save it as one of {known}, with or without .gz or .zst, or leave it out."
    )


def _source(name: str, path: Path, format_name: str) -> Source:
    parts = [part.stat() for part in (path.iterdir() if path.is_dir() else [path])]
    size, modified = sum(part.st_size for part in parts), max(part.st_mtime_ns for part in parts)
    return Source(name, path.absolute(), format_name, size, modified)
