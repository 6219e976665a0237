"""Set units aside for validation: which of two prepared folders each goes to.

A unit's part follows from a secret key and that unit alone, as a coin of its own would. So a person is in one part
only, changes nothing in the other, and each part can have its own account.
"""

import hashlib
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from vaultgemma.data import passages
from vaultgemma.errors import InputError, check_range

_LEAST_DOCUMENTS = 8  # Expected in the smaller part. With fewer, whole documents could well leave it empty.


@dataclass(frozen=True, kw_only=True)
class Split:
    """One of the two parts, as a manifest records it."""

    part: Literal["training", "validation"]
    share: float  # Of validation.
    key: str  # As private as the text.

    @property
    def other_part(self) -> str:
        return "validation" if self.part == "training" else "training"

    def takes(self, unit: str, owner: int, text: str) -> bool:
        """Whether a document is this part's. Guarantee: exactly one part takes it, and with it all of its unit.

        Packed sequences do not exist yet, so there a document goes by its text, and its copies go with it. Elsewhere
        the text may have no say, or blanking a unit could move it.
        """
        name = passages.plain(text) if unit == "sequence" else str(owner)
        return self._is_set_aside(name) == (self.part == "validation")

    def cuts_documents(self, unit: str, documents: int) -> bool:
        """Whether the parts take packed sequences, as they must from a text that is one long document."""
        return unit == "sequence" and documents * min(self.share, 1 - self.share) < _LEAST_DOCUMENTS

    def takes_tokens(self, piece: int, tokens: int, sequence_length: int) -> np.ndarray:
        """For each of a piece's tokens, whether it is this part's. A last, short sequence is trained on."""
        whole, rest = divmod(tokens, sequence_length)
        is_aside = np.array([self._is_set_aside(f"{piece} {number}") for number in range(whole)], bool)
        return np.append(np.repeat(is_aside, sequence_length), np.zeros(rest, bool)) == (self.part == "validation")

    def _is_set_aside(self, name: str) -> bool:
        digest = hashlib.blake2b(name.encode(errors="surrogatepass"), key=bytes.fromhex(self.key), digest_size=8)
        return int.from_bytes(digest.digest()) < self.share * 2**64


def are_two_parts(ours: dict[str, Any], theirs: dict[str, Any]) -> bool:
    """Whether two manifests are of the two parts of one split. Guarantee: then no unit is in both."""
    first, second = ours.get("split"), theirs.get("split")
    return bool(first and second and first["key"] == second["key"] and first["part"] != second["part"])


def check_request(share: float | None, out: str, validation_out: str | None) -> None:
    """The paths are absolute."""
    check_range("--validation", share, above=0, below=1)
    if (share is None) != (validation_out is None):
        raise InputError("--validation and --validation-out go together: the share to set aside, and its folder.")
    if validation_out and (f"{out}/".startswith(f"{validation_out}/") or validation_out.startswith(f"{out}/")):
        raise InputError("--validation-out is --out, or one lies in the other. Give each a folder of its own.")
