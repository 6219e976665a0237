"""What a model says about its tokenizer, and the tokenizer's own file does not: its end tokens and its chat template.

It changes no id of any text, so it is no part of a tokenizer's identity.
"""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path

from vaultgemma.errors import InputError
from vaultgemma.storage import files

FILE_NAME = "tokenizer_profile.json"
_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Profile:
    """Empty, and then false, for a tokenizer that came without a model."""

    eos_id: int | None = None  # None leaves it to the tokenizer's file.
    stop_ids: tuple[int, ...] = ()  # All that end the model's answer.
    template: str | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)  # As a template knows them, such as "bos_token".

    def __bool__(self) -> bool:
        return self != Profile()

    @property
    def digest(self) -> str | None:
        return files.digest(dataclasses.asdict(self)) if self else None

    def save_in(self, folder: Path) -> None:
        if self:
            files.write_sealed(folder / FILE_NAME, {"version": _VERSION, **dataclasses.asdict(self)}, replace=True)


def saved_in(folder: Path) -> Profile:
    if not (folder / FILE_NAME).is_file():
        return Profile()
    try:
        record = files.read_sealed(folder / FILE_NAME, _VERSION)
    except files.DamagedError as error:
        raise InputError(f"{error}. Copy it from a folder that was prepared with the same --tokenizer.") from None
    del record["version"]
    record["stop_ids"] = tuple(record["stop_ids"])
    return Profile(**record)
