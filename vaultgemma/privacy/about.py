"""What a reader needs in order to recognise a run: names, columns and versions. No ε depends on any of it.

It holds only what the owner chose: no count, time or path, and nothing that was computed from the text.
"""

import dataclasses
import functools
import hashlib
import importlib.metadata
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import vaultgemma

UNRECORDED = "a version that was not recorded"
Use = Literal["training", "heldout", "tokenizer", "prompts"]


class Named(NamedTuple):
    """A prepared folder or a mix."""

    id: str
    name: str


class Public(NamedTuple):
    """Text that was declared public, and what the run did with it."""

    use: Use
    name: str = ""


@dataclass(frozen=True, kw_only=True)
class About:
    """Each list covers all the starts of the run."""

    software: tuple[str, ...] = ()
    data: tuple[Named, ...] = ()
    validation: tuple[Named, ...] = ()  # Private data that it was scored on, with noise.
    columns: tuple[str, ...] = ()  # That say whose each record is.
    public: tuple[Public, ...] = ()
    losses: tuple[str, ...] = ()  # The user's own.
    start_name: str = ""  # These two are of the starting weights.
    start_digest: str = ""

    def joined(self, later: "About") -> "About":
        fields: dict[str, Any] = {}
        for name, ours in vars(self).items():
            theirs = getattr(later, name)
            fields[name] = ours or theirs if isinstance(ours, str) else tuple(dict.fromkeys((*ours, *theirs)))
        return About(**fields)

    def for_export(self) -> "About":
        """Without the names of the owner's folders: an export gets published, and a name can be a diagnosis."""
        uses = tuple(dict.fromkeys(Public(text.use) for text in self.public))
        scored = tuple(Named(data.id, "") for data in self.validation)
        return dataclasses.replace(self, data=(), validation=scored, public=uses, start_name="")

    @classmethod
    def from_dict(cls, record: dict[str, Any]) -> Self:
        """The inverse of `dataclasses.asdict`."""
        return cls(
            software=tuple(record["software"]),
            data=tuple(Named(*each) for each in record["data"]),
            validation=tuple(Named(*each) for each in record.get("validation", ())),
            columns=tuple(record["columns"]),
            public=tuple(Public(*each) for each in record["public"]),
            losses=tuple(record["losses"]),
            start_name=record["start_name"],
            start_digest=record["start_digest"],
        )


@functools.cache
def software() -> str:
    """This installation. A checkout keeps its version through many changes, so its source has a digest too."""
    root, digest = Path(vaultgemma.__file__).parent, hashlib.sha256()
    for path in sorted(root.rglob("*.py")):
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    jax = importlib.metadata.version("jax")
    return f"vaultgemma {vaultgemma.__version__} (source {digest.hexdigest()[:12]}), JAX {jax}"
