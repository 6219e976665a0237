"""A run's about.json. For a run that is older than that file, as much as its configs and its data still tell."""

import contextlib
import dataclasses
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vaultgemma.checkpoints.folder import RunFolder
from vaultgemma.data import public, reuse, tokenizer
from vaultgemma.data.sequences import Sequences, normal_path
from vaultgemma.errors import InputError
from vaultgemma.privacy.about import UNRECORDED, About, Named, Public, software
from vaultgemma.privacy.ledger import Ledger
from vaultgemma.storage import files

_log = logging.getLogger(__name__)
_NAME = "about.json"
_VERSION = 1
_USUAL_LOSS = "vaultgemma.model.decoder:unit_loss"


def note(
    folder: RunFolder, ledger: Ledger, sections: dict[str, Any], data: Sequences, validation: Sequences | None = None
) -> None:
    """Add a start that is about to make steps. `sections` are those of its config."""
    stored = _stored(folder, ledger)
    before = stored or (_recalled(folder, ledger) if ledger.draws_spent else _of_start(ledger))
    now = About(software=(software(),)).joined(_of_data(data)).joined(_of_settings(_by_key(sections)))
    if validation is not None:
        now = now.joined(About(validation=(Named(validation.id, name_of(validation.folder)),)))
    if (about := before.joined(now)) != stored:
        record = {"version": _VERSION, "ledger": ledger.first, **dataclasses.asdict(about)}
        files.write_sealed(folder.path / _NAME, record, replace=True)


def read(folder: RunFolder, ledger: Ledger, *, asks_data: bool = False) -> About:
    """With `asks_data`, an older run's data is sought where its config says, which may be in a bucket."""
    if stored := _stored(folder, ledger):
        return stored
    about = _recalled(folder, ledger)
    if asks_data and (path := folder.last_config().get("data", {}).get("train")):
        with contextlib.suppress(InputError, OSError):
            if (data := Sequences(path)).id == ledger.plan.data_id:
                return about.joined(_of_data(data))
    return about


def name_of(path: str | Path) -> str:
    """The last part alone. The rest of a path tells of the owner's machines and people."""
    return Path(normal_path(files.stored_path(path))).name


def _stored(folder: RunFolder, ledger: Ledger) -> About | None:
    if not (path := folder.path / _NAME).exists():
        return None
    try:
        record = files.read_sealed(path, _VERSION)
    except files.DamagedError as error:
        _log.warning("%s, so the version that trained this run is no longer known.", error)
        return None
    return About.from_dict(record) if record["ledger"] == ledger.first else None


def _recalled(folder: RunFolder, ledger: Ledger) -> About:
    about, last = About(software=(UNRECORDED,)).joined(_of_start(ledger)), _by_key(folder.last_config())
    for settings in (*_history(folder), last):
        about = about.joined(_of_settings(settings))
    if path := last.get("data.train"):
        about = about.joined(About(data=(Named(ledger.plan.data_id, name_of(path)),)))
    if any(name.startswith("tokenizer.") for name in files.entries(folder.path)):
        about = about.joined(About(public=(Public("tokenizer"),)))
    return about


def _history(folder: RunFolder) -> Iterator[dict[str, Any]]:
    with contextlib.suppress(FileNotFoundError, ValueError, KeyError):
        for line in folder.settings.read_bytes().splitlines():
            yield json.loads(line)["settings"]


def _by_key(sections: dict[str, dict[str, Any]]) -> dict[str, Any]:
    return {f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()}


def _of_start(ledger: Ledger) -> About:
    if (start := ledger.plan.start) is None:
        return About()
    # Weights that others trained are named in the lineage, a hub's with their owner.
    return About(start_name=name_of(start.source) if start.lineage.runs else "", start_digest=start.weights_digest)


def _of_settings(settings: dict[str, Any]) -> About:
    scored = [settings.get("data.heldout"), *(settings.get("data.heldout_sets") or ())]
    texts = [Public("heldout", name_of(path).rpartition("=")[2]) for path in scored if path]
    if path := settings.get("data.public"):
        texts.append(Public("training", name_of(path)))
    if settings.get("tracking.public_prompts"):
        texts.append(Public("prompts"))
    loss = settings.get("train.loss")
    return About(public=tuple(texts), losses=() if loss in (None, _USUAL_LOSS) else (loss,))


def _of_data(data: Sequences) -> About:
    names, columns = [Named(data.id, name_of(data.folder))], []
    texts = [] if data.tokenizer.identity == tokenizer.BYTES else [Public("tokenizer")]
    for source in data.sources:
        names.append(Named(source.id, name_of(source.folder)))
        columns += reuse.user_fields(source.folder, source.id)
        if public.is_public(source):
            texts.append(Public("training", name_of(source.folder)))
    return About(data=tuple(names), columns=tuple(columns), public=tuple(texts))
