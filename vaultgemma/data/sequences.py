"""Read a prepared folder: fixed-length sequences, and the units of privacy that own them. See docs/formats.md."""

from pathlib import Path

import numpy as np

from vaultgemma.data import example
from vaultgemma.data import tokenizer as tokenizers
from vaultgemma.data.example import Example
from vaultgemma.data.shards import ChangedError, Shards
from vaultgemma.errors import InputError, RunError
from vaultgemma.runtime import signals
from vaultgemma.storage import files

NO_SEQUENCE = -1  # In place of a sequence's index, it reads as a row of padding.
VERSION = 4
MANIFEST = "manifest.json"
SPAN = np.dtype([("first", "<i8"), ("count", "<i8")])  # A unit's sequences.


class Sequences:
    """A prepared folder, for random reads. Only `id` and the number of units may leave it."""

    def __init__(self, folder: str | Path, *, completions_only: bool = False) -> None:
        """With `completions_only`, the loss masks of the examples leave out their prompts."""
        signals.forbid_core_dumps()
        self._completions_only = completions_only
        self.folder = files.stored_path(folder)
        try:
            manifest = files.read_sealed(self.folder / MANIFEST, VERSION)
        except files.DamagedError as error:
            raise InputError(f"{folder} is not prepared data: {error}. Make it with `vaultgemma prepare`.") from None
        if manifest["version"] == 1:
            per_shard = manifest["shards"][0]["sequences"]
            manifest |= {"units": manifest["sequences"], "records_per_shard": per_shard, "not_private": []}
        self.id: str = manifest["id"]
        self.group_key = bytes.fromhex(manifest.get("group_key", ""))  # Secret. Empty before version 4.
        self.unit: str = manifest["unit"]
        self.units: int = manifest["units"]
        self.sequence_length: int = manifest["sequence_length"]
        self.fingerprint: str = manifest["fingerprint"]
        text_digest = manifest.get("text_digest", self.id)  # Of the documents as they were read.
        self.text_digests: dict[str, str] = {
            name: manifest.get(name, text_digest) for name in ("text_digest", "unprompted_digest")
        }
        self.not_private: list[str] = manifest["not_private"]  # Why no run on this data can have a guarantee.
        self.has_prompts: bool = manifest.get("has_prompts", False)
        self.tokenizer = tokenizers.load_saved(self.folder, manifest["tokenizer"])
        self._dtype, self._count = manifest["dtype"], manifest["sequences"]

        per_shard = manifest["records_per_shard"]
        self._sequences = Shards(self.folder, "sequences", self._count, per_shard, file_share=1 / 2)
        self._spans: Shards | None = None
        if self.unit != "sequence":
            self._spans = Shards(self.folder, "units", self.units, per_shard, file_share=1 / 8)

    def __len__(self) -> int:
        """The number of sequences, which is private unless the sequence is the unit."""
        return self._count

    def has_text_of(self, other: "Sequences") -> bool:
        """Whether both were prepared from the same documents, one perhaps with a prompt field before them."""
        ours, theirs = self.text_digests, other.text_digests
        is_same = ours["text_digest"] in theirs.values() or theirs["text_digest"] in ours.values()
        return is_same or self.fingerprint == other.fingerprint

    def read(self, indices: np.ndarray) -> Example:
        """Examples of shape [*indices.shape, sequence_length]. NO_SEQUENCE gives a row of padding."""
        flat = indices.ravel()
        wanted = np.flatnonzero(flat >= 0)
        rows = np.full((len(flat), self.sequence_length), example.STORED_PADDING, np.int32)
        for row, sequence in zip(wanted, self.read_stored(flat[wanted]), strict=True):
            rows[row, : len(sequence)] = sequence
        rows = rows.reshape(*indices.shape, self.sequence_length)
        return example.from_stored(rows, self.tokenizer.eos_id, completions_only=self._completions_only)

    def read_stored(self, indices: np.ndarray) -> list[np.ndarray]:
        """The sequences as the files hold them, neither padded nor decoded, for copying into another folder."""
        return [np.frombuffer(record, self._dtype) for record in self._records(self._sequences, indices)]

    def spans(self, units: np.ndarray) -> list[range]:
        """The sequences that each unit owns. A unit that the filters emptied owns none."""
        if self._spans is None:
            return [range(unit, unit + 1) for unit in units.tolist()]
        spans = np.frombuffer(b"".join(self._records(self._spans, units)), SPAN)
        return [range(first, first + count) for first, count in spans.tolist()]

    def check_unchanged(self) -> None:
        """Raises unless the folder still holds the preparation that was opened."""
        try:
            is_same = files.read_sealed(self.folder / MANIFEST, VERSION)["id"] == self.id
        except files.DamagedError:
            is_same = False
        if not is_same:
            raise self._replaced()

    def _records(self, shards: Shards, indices: np.ndarray) -> list[bytes]:
        """Guarantee: no read takes in the shards of another preparation, which the ledger does not name."""
        try:
            return shards.read(indices)
        except ChangedError:
            raise self._replaced() from None
        finally:
            self.check_unchanged()  # Also after a failure, which a replacement explains better than damage does.

    def _replaced(self) -> RunError:
        return RunError(
            f"{self.folder} was changed, removed or replaced while it was being read. Put back the whole prepared "
            f"folder whose id is {self.id}, and run the command again."
        )
