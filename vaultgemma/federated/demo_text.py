"""The demo's speeches as silos: `speeches:FIRST-LAST` and `speeches:heldout` stand for folders that are made here."""

import dataclasses
import logging
import re
from pathlib import Path

from vaultgemma.data import speeches
from vaultgemma.data import tokenizer as tokenizers
from vaultgemma.data.prepare import prepare
from vaultgemma.errors import InputError
from vaultgemma.federated.settings import LocalConfig
from vaultgemma.model.settings import ModelConfig

_log = logging.getLogger(__name__)
_PREFIX = "speeches:"


def prepared(config: LocalConfig, out: Path) -> LocalConfig:
    """The config with real folders. Those that exist are reused."""

    def folder(name: str | None) -> str | None:
        return _prepare(name.removeprefix(_PREFIX), out, config.model) if name and name.startswith(_PREFIX) else name

    silos = {
        name: dataclasses.replace(
            silo, data=dataclasses.replace(silo.data, train=folder(silo.data.train), heldout=folder(silo.data.heldout))
        )
        for name, silo in config.silos.items()
    }
    data = dataclasses.replace(config.data, heldout=folder(config.data.heldout))
    return dataclasses.replace(config, data=data, silos=silos)


def _prepare(part: str, out: Path, model: ModelConfig) -> str:
    text, years, span = speeches.speeches(), speeches.years(), re.fullmatch(r"(\d{4})-(\d{4})", part)
    paths = [path for path in text.train if span and int(span[1]) <= years[path] <= int(span[2])]
    if not (paths := text.heldout if part == "heldout" else paths):
        raise InputError(f"{_PREFIX}{part} names no speech. Write {_PREFIX}heldout, or years as in {_PREFIX}1850-1899.")
    if not (tokenizer := out / "tokenizer.model").exists():
        _log.info("Training a tokenizer on the %d speeches before 1850, which are declared public.", len(text.public))
        tokenizers.train(text.public, tokenizer, model.vocab_size)
    if not (folder := out / part).exists():
        _log.info("Preparing %d speeches in %s.", len(paths), folder)
        length, pieces = model.sequence_length, tokenizers.load(tokenizer)
        prepare(paths, folder, sequence_length=length, tokenizer=pieces, filters=False)
    return str(folder)
