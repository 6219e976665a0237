"""Documents from files and from TFDS. Messages name a file and a line, and never quote the text."""

import gzip
import json
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from vaultgemma import files
from vaultgemma.errors import InputError

_TEXT = (".txt", ".text", ".md")
_JSON_LINES = (".jsonl", ".ndjson")


def find(inputs: Sequence[str | Path]) -> list[Path]:
    """Every source that the inputs name, in order; a folder's files go by name, without hidden ones."""
    sources: dict[Path, Path] = {}
    for source in (source for path in inputs for source in _expand(files.local_path(path))):
        if source.resolve() in sources:
            raise InputError(f"{source} is named twice, and repeated text weakens the guarantee. Name it once.")
        sources[source.resolve()] = source
    if not sources:
        raise InputError("There are no inputs. Name at least one file or folder.")
    return list(sources.values())


def documents(sources: Sequence[Path], text_field: str = "text") -> Iterator[str]:
    """A text file is one document; so is each line of JSON Lines, and each TFDS record."""
    for source in sources:
        try:
            if source.is_dir():
                yield from _tfds(source, text_field)
            elif _suffix(source) in _JSON_LINES:
                yield from _json_lines(source, text_field)
            else:
                with _open(source) as file:
                    yield _decoded(file.read(), source)
        except (OSError, EOFError, zlib.error) as error:
            cause = getattr(error, "strerror", None) or "it is cut short, or is not what its name says"
            raise InputError(f"{source} cannot be read: {cause}. Repair it or leave it out.") from None


def _expand(path: Path) -> list[Path]:
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    if (path / "dataset_info.json").is_file():
        return [path]
    if path.is_dir():
        children = sorted(child for child in path.iterdir() if not child.name.startswith("."))
        return [source for child in children for source in _expand(child)]
    if _suffix(path) not in (*_TEXT, *_JSON_LINES, ""):
        raise InputError(
            f"{path} is not in a known format. Give text ({', '.join(_TEXT)}) or JSON Lines "
            f"({', '.join(_JSON_LINES)}), which may be gzipped, or leave it out."
        )
    return [path]


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _open(path: Path) -> TextIO:
    # Bad bytes become surrogates, so that _decoded can tell which line holds them.
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape")


def _decoded(text: str, path: Path, line: int = 1) -> str:
    try:
        text.encode()
        bad = text.find("\0")  # UTF-16 without a byte-order mark is valid UTF-8 full of NULs.
    except UnicodeEncodeError as error:
        bad = error.start
    if bad >= 0:
        line += text.count("\n", 0, bad)
        raise InputError(f"{path}, line {line}: this is not UTF-8 text, or holds a NUL. Save the file as UTF-8.")
    return text


def _json_lines(path: Path, text_field: str) -> Iterator[str]:
    with _open(path) as file:
        for number, line in enumerate(file, 1):
            if not _decoded(line, path, number).strip():
                continue
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", "too large or too deeply nested")
                raise InputError(
                    f"{path}, line {number}: not valid JSON ({cause}). Write one JSON object on each line."
                ) from None
            yield _text_of(record, text_field, f"{path}, line {number}")


def _tfds(folder: Path, text_field: str) -> Iterator[str]:
    try:
        import tensorflow_datasets as tfds
    except ImportError:
        raise InputError(f"{folder} is a TFDS data set. Install the `tfds` extra to read it.") from None
    try:
        records = tfds.builder_from_directory(folder).as_data_source(split="train")
    except Exception as error:  # TFDS has no error type of its own.
        raise InputError(
            f"{folder} cannot be read. Build it in array_record format, with a train split. TFDS says: {error}"
        ) from None
    for index in range(len(records)):
        yield _text_of(records[index], text_field, f"{folder}, record {index + 1}")


def _text_of(record: Any, text_field: str, place: str) -> str:
    if not isinstance(record, dict):
        raise InputError(f'{place}: not an object. Write each record as {{"{text_field}": "..."}}.')
    if text_field not in record:
        raise InputError(f"{place}: there is no field {text_field!r}. Name the right one with --text-field.")
    text = record[text_field]
    if not isinstance(text, str | bytes):
        raise InputError(f"{place}: the field {text_field!r} is not a string. Correct the record or remove it.")
    try:
        return (text if isinstance(text, bytes) else text.encode()).decode()
    except UnicodeError:
        raise InputError(f"{place}: the field {text_field!r} is not valid Unicode. Correct the record.") from None
