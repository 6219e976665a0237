"""Read prepared data: fixed-length sequences, and the units of privacy that own them. See docs/formats.md.

The data is a row of stretches, each a range of one source's units. A prepared folder is its own source, in one stretch.
A mix holds no tokens, and lists stretches of other folders.
"""

import itertools
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal

import numpy as np

from vaultgemma.data import example, tokenizer_profile
from vaultgemma.data import tokenizer as tokenizers
from vaultgemma.data.example import Example
from vaultgemma.data.shards import ChangedError, Readers, Shards
from vaultgemma.data.validation import are_two_parts
from vaultgemma.errors import InputError, RunError
from vaultgemma.privacy.mechanism import Padding
from vaultgemma.runtime import signals
from vaultgemma.storage import files

NO_SEQUENCE = -1  # In place of a sequence's index, it reads as a row of padding.
VERSION = 7
MANIFEST = "manifest.json"
SPAN = np.dtype([("first", "<i8"), ("count", "<i8")])  # A unit's sequences.
STRETCH = np.dtype([("units", SPAN), ("sequences", SPAN)])  # In its source's own numbering.
_DIGESTS = ("text_digest", "unprompted_digest")
_OPENED_AT_ONCE = 16

Kind = Literal["units", "sequences"]


class Preparation:
    """A prepared folder, as far as its manifest tells."""

    def __init__(self, folder: Path, manifest: dict[str, Any]) -> None:
        self.folder, self.manifest = folder, manifest
        self.id: str = manifest["id"]


class Source(Preparation):
    """The files of one prepared folder, and the stretches of it that the data takes."""

    def __init__(self, folder: Path, manifest: dict[str, Any], readers: Readers) -> None:
        super().__init__(folder, manifest)
        self.units: int = manifest["units"]
        self._stored_units: int = manifest.get("stored_units", self.units)  # Private. Blanks follow them.
        self.stretches = np.array([((0, self.units), (0, manifest["sequences"]))], STRETCH)
        self.is_packed: bool = manifest["unit"] == "sequence" and not manifest.get("overflow")  # Full, but the last.
        self.is_mixed_as_public = False
        self._is_copied = False
        kinds: list[Kind] = ["sequences"] if manifest["unit"] == "sequence" else ["sequences", "units"]
        per_shard = manifest["records_per_shard"]
        records = {"sequences": manifest["sequences"], "units": self._stored_units}
        self.shards = {kind: Shards(folder, kind, records[kind], per_shard, readers) for kind in kinds}

    def rows(self, indices: np.ndarray) -> list[np.ndarray]:
        return [np.frombuffer(record, self.manifest["dtype"]) for record in self._records("sequences", indices)]

    def spans(self, units: np.ndarray) -> np.ndarray:
        """Guarantee: a blank owns no sequence. It costs a read like any unit, or a step's time would count blanks."""
        if "units" in self.shards:
            records = self._records("units", np.minimum(units, self._stored_units - 1))
            spans = np.frombuffer(b"".join(records), SPAN).copy()
            spans[units >= self._stored_units] = (self.manifest["sequences"], 0)
            return spans
        spans = np.ones(len(units), SPAN)
        spans["first"] = units
        return spans

    def shards_read_for(self, kind: Kind, numbers: range) -> range:
        if kind == "units":
            numbers = range(min(numbers.start, self._stored_units - 1), min(numbers.stop, self._stored_units))
        return self.shards[kind].holding(numbers)

    def read_copies(self, folder: Path) -> None:
        for shards in self.shards.values():
            shards.read_copies(folder)
        self._is_copied = True

    def check_unchanged(self) -> None:
        if self._is_copied:  # No change to the folder can reach the copies.
            return
        try:
            is_same = files.read_sealed(self.folder / MANIFEST, VERSION)["id"] == self.id
        except files.DamagedError:
            is_same = False
        if not is_same:
            raise self._replaced()

    def _records(self, kind: Kind, indices: np.ndarray) -> list[bytes]:
        """Guarantee: no read takes in the shards of another preparation, which the ledger does not name."""
        try:
            return self.shards[kind].read(indices)
        except ChangedError:
            raise self._replaced() from None
        finally:
            self.check_unchanged()  # Also after a failure, which a replacement explains better than damage does.

    def _replaced(self) -> RunError:
        return RunError(
            f"{self.folder} was changed, removed or replaced while it was being read. Put back the whole prepared "
            f"folder whose id is {self.id}, and run the command again."
        )


class Sequences:
    """A prepared folder or a mix, for random reads. Only ids, assumptions and the number of units may leave it."""

    def __init__(self, folder: str | Path, *, completions_only: bool = False) -> None:
        """With `completions_only`, the examples' loss masks leave out their prompts, as a conversation's always do."""
        signals.forbid_core_dumps()
        self._completions_only = completions_only
        self.folder = files.stored_path(folder)
        try:
            manifest = read_manifest(self.folder)
        except files.DamagedError as error:
            raise InputError(f"{folder} is not prepared data: {error}. Make it with `vaultgemma prepare`.") from None
        self.id: str = manifest["id"]
        self.source_ids: tuple[str, ...] = tuple(manifest.get("source_ids", ()))  # Empty unless it is a mix.
        self.assumptions: tuple[str, ...] = tuple(manifest.get("assumptions", ()))  # That a mix adds to the guarantee.
        self.group_key = bytes.fromhex(manifest.get("group_key", ""))  # Secret. Empty before version 4.
        self.unit: str = manifest["unit"]
        self.units: int = manifest["units"]  # With the blanks.
        self.paddings = tuple(Padding(**padding) for padding in manifest.get("paddings", ()))  # As in a `Mechanism`.
        self.sequence_length: int = manifest["sequence_length"]
        self.fingerprint: str = manifest["fingerprint"]
        self.text_digests: dict[str, str] = {name: manifest[name] for name in _DIGESTS}
        self.not_private: list[str] = manifest["not_private"]  # Why no run on this data can have a guarantee.
        self.has_prompts: bool = manifest.get("has_prompts", False)
        self.has_conversations: bool = manifest.get("has_conversations", False)
        self.tokenizer = tokenizers.load_saved(self.folder, manifest["tokenizer"])
        if manifest.get("tokenizer_profile") not in (None, self.tokenizer.profile.digest):
            raise InputError(
                f"{self.folder / tokenizer_profile.FILE_NAME} is missing or has changed. Copy it from a folder that "
                "was prepared with the same --tokenizer."
            )
        self._count: int = manifest["sequences"]
        self.is_split = False  # Whether each host can read only the ranges that it has copied, which are `held`.
        self.held: dict[Kind, range] = {"units": range(self.units), "sequences": range(self._count)}

        readers = Readers()
        if "sources" in manifest:
            with ThreadPoolExecutor(_OPENED_AT_ONCE) as pool:
                self.sources = list(pool.map(lambda entry: self._source(entry, readers), manifest["sources"]))
        else:
            self.sources = [Source(self.folder, manifest, readers)]
        self._manifests = [manifest, *(source.manifest for source in self.sources)]
        self._stretches = np.concatenate([source.stretches for source in self.sources])
        self._owners = np.repeat(np.arange(len(self.sources)), [len(source.stretches) for source in self.sources])
        self._starts = {kind: np.cumsum([0, *self._stretches[kind]["count"]]) for kind in self.held}

    def __len__(self) -> int:
        """The number of sequences, which is private unless the sequence is the unit."""
        return self._count

    @property
    def ids(self) -> frozenset[str]:
        """Of the prepared folders that a run on this data reads."""
        return frozenset(self.source_ids or [self.id])

    def has_text_of(self, other: "Sequences") -> bool:
        """Whether both, or a source of each, were prepared from the same documents."""
        pairs = itertools.product(self._manifests, other._manifests)
        return bool(self.ids & other.ids) or any(is_same_text(ours, theirs) for ours, theirs in pairs)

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
        found: dict[int, np.ndarray] = {}
        for source, places, own, _ in self._by_source("sequences", indices):
            found.update(zip(places.tolist(), source.rows(own), strict=True))
        return [found[place] for place in range(len(indices))]

    def spans(self, units: np.ndarray) -> list[range]:
        """The sequences that each unit owns. A unit that the filters emptied owns none."""
        spans = np.zeros(len(units), SPAN)
        for source, places, own, stretches in self._by_source("units", units):
            spans[places] = source.spans(own)
            spans["first"][places] += self._shift("sequences", stretches)
        return [range(first, first + count) for first, count in spans.tolist()]

    def decoys(self, kind: Kind, count: int) -> np.ndarray:
        """Random units or sequences that this host can read, for work that hides the size of a sample."""
        return np.random.default_rng().integers(self.held[kind].start, self.held[kind].stop, size=count)

    def pieces(self, kind: Kind, wanted: range) -> Iterator[tuple[Source, range]]:
        """Where a range of units or of sequences lies: each stretch's source, and that part in its own numbering."""
        for stretch, (start, stop) in enumerate(itertools.pairwise(self._starts[kind].tolist())):
            if part := range(max(start, wanted.start), min(stop, wanted.stop)):
                shift = int(self._shift(kind, stretch))
                yield self.sources[self._owners[stretch]], range(part.start - shift, part.stop - shift)

    def check_unchanged(self) -> None:
        """Raises unless each source's folder still holds the preparation that was opened."""
        for source in self.sources:
            source.check_unchanged()

    def _by_source(
        self, kind: Kind, numbers: np.ndarray
    ) -> Iterator[tuple[Source, np.ndarray, np.ndarray, np.ndarray]]:
        """Each source that holds any of these; their places among `numbers`, its own numbers, and their stretches."""
        starts = self._starts[kind]
        if np.any((numbers < 0) | (numbers >= starts[-1])):
            raise IndexError(f"{self.folder} has only {starts[-1]} {kind}.")
        stretches = np.searchsorted(starts, numbers, side="right") - 1
        own, owners = numbers - self._shift(kind, stretches), self._owners[stretches]
        for owner in np.unique(owners):
            places = np.flatnonzero(owners == owner)
            yield self.sources[owner], places, own[places], stretches[places]

    def _shift(self, kind: Kind, stretches: np.ndarray | int) -> np.ndarray:
        """What turns a source's own numbers into the data's."""
        return self._starts[kind][stretches] - self._stretches[kind]["first"][stretches]

    def _source(self, entry: dict[str, Any], readers: Readers) -> Source:
        """Guarantee: it is the very preparation that was mixed. It is sought beside the mix, and then where it was."""
        finding = "is missing"
        places = [normal_path(self.folder, entry["relative"])] if entry["relative"] else []
        for place in dict.fromkeys([*places, entry["path"]]):
            try:
                manifest = read_manifest(folder := files.stored_path(place))
            except InputError:
                continue
            if (manifest["id"], manifest["fingerprint"]) == (entry["id"], entry["fingerprint"]):
                source = Source(folder, manifest, readers)
                source.stretches = np.array([list(map(int, row.split())) for row in entry["stretches"]], "<i8")
                source.stretches = source.stretches.view(STRETCH).ravel()
                source.is_mixed_as_public = entry.get("public", False)
                return source
            finding = "holds other data now"
        raise InputError(
            f"{entry['path']}, a source of the mix {self.folder}, {finding}. Put back the folder whose id is "
            f"{entry['id']}. If it has moved, repeat the command that made the mix, with its new path."
        )


def is_prepared(folder: str | Path) -> bool:
    return (files.stored_path(folder) / MANIFEST).exists()


def read_manifest(folder: Path) -> dict[str, Any]:
    """With the keys that older versions lack."""
    manifest = files.read_sealed(folder / MANIFEST, VERSION)
    if manifest["version"] == 1:
        per_shard = manifest["shards"][0]["sequences"]
        manifest |= {"units": manifest["sequences"], "records_per_shard": per_shard, "not_private": []}
    return dict.fromkeys(_DIGESTS, manifest.get("text_digest", manifest["id"])) | manifest


def is_same_text(ours: dict[str, Any], theirs: dict[str, Any]) -> bool:
    """Whether two manifests are of the same documents, one perhaps with a prompt field before them.

    Guarantee: a part of a split has the text of every folder of its input, but for the other part of that split.
    """
    if are_two_parts(ours, theirs):
        return False
    is_same = any(ours["text_digest"] == theirs[name] or theirs["text_digest"] == ours[name] for name in _DIGESTS)
    return is_same or ours["fingerprint"] == theirs["fingerprint"]


def normal_path(folder: Path, relative: str = ".") -> str:
    """A path that names one place from any working folder. A bucket does not follow `..` by itself."""
    if files.is_remote(folder):
        return "gs:/" + os.path.normpath(f"{str(folder).removeprefix('gs:/')}/{relative}")
    return os.path.normpath(folder.resolve() / relative)
