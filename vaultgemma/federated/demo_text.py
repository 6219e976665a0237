"""The demo's speeches as silos: `speeches:FIRST-LAST` and `speeches:heldout` stand for folders that are made here."""

import dataclasses
from pathlib import Path

from vaultgemma.data import speeches
from vaultgemma.federated.settings import LocalConfig


def prepared(config: LocalConfig, out: Path) -> LocalConfig:
    """The config with real folders. Those that exist are reused."""

    def folder(name: str | None) -> str | None:
        return speeches.folder(name, out, config.model.vocab_size, config.model.sequence_length)

    silos = {
        name: dataclasses.replace(
            silo, data=dataclasses.replace(silo.data, train=folder(silo.data.train), heldout=folder(silo.data.heldout))
        )
        for name, silo in config.silos.items()
    }
    data = dataclasses.replace(config.data, heldout=folder(config.data.heldout))
    return dataclasses.replace(config, data=data, silos=silos)
