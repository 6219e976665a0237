"""From files of text to a prepared folder."""

import collections
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from vaultgemma import files
from vaultgemma.data import packing, sources
from vaultgemma.data.tokenizer import Tokenizer
from vaultgemma.errors import InputError, check_range


@dataclass(frozen=True, kw_only=True)
class Prepared:
    """As private as the text: only the number of sequences is ever disclosed."""

    documents_read: int
    documents_kept: int
    dropped: dict[str, int]
    sequences: int
    tokens: int
    fingerprint: str


def prepare(
    inputs: Sequence[str | Path],
    out: str | Path,
    *,
    sequence_length: int,
    tokenizer: Tokenizer,
    text_field: str = "text",
    filters: bool = True,
) -> Prepared:
    """Tokenize and pack the inputs. `out` appears whole or not at all. The one filter drops blank documents."""
    out = files.local_path(out)
    check_range("--seq-len", sequence_length, at_least=2, at_most=2**20)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} already exists and is not an empty folder. Choose another --out, or remove it.")
    files.check_can_create(out, "--out")
    found = sources.find(inputs)
    kept = 0
    dropped: collections.Counter[str] = collections.Counter()

    def encoded() -> Iterator[list[int]]:
        nonlocal kept
        for document in sources.documents(found, text_field):
            if filters and not document.strip():
                dropped["empty"] += 1
            else:
                kept += 1
                yield tokenizer.encode(document)
        if not kept:
            raise InputError(f"There is no text in {', '.join(map(str, inputs))}. Check the files and --text-field.")

    with files.new_folder(out.resolve(), mode=0o700) as folder:
        packed = packing.pack(encoded(), sequence_length, tokenizer.eos_id)
        manifest = packing.write(folder, packed, sequence_length, tokenizer)
    return Prepared(
        documents_read=kept + dropped.total(),
        documents_kept=kept,
        dropped=dict(dropped),
        sequences=manifest["sequences"],
        tokens=manifest["tokens"],
        fingerprint=manifest["fingerprint"],
    )
