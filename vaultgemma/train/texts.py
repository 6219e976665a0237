"""A run's training text and its held-out text, and the checks that keep the second public."""

import logging
from pathlib import Path
from typing import Any

from vaultgemma.checkpoints.folder import RunFolder
from vaultgemma.data import public
from vaultgemma.data.sequences import Sequences
from vaultgemma.errors import InputError
from vaultgemma.privacy.ledger import Start
from vaultgemma.storage import files
from vaultgemma.train.settings import DataConfig, ResolvedConfig, RunConfig

_log = logging.getLogger(__name__)
SETS = "data.heldout_sets"


def open_data(config: DataConfig, *, completions_only: bool = False) -> tuple[Sequences, Sequences | None]:
    """The training data and the held-out data."""
    if not config.train:
        raise InputError("data.train is not set. Pass data.train=FOLDER, with a folder made by `vaultgemma prepare`.")
    train = _open("data.train", config.train, completions_only)
    public.check_still_declared(train)
    if train.has_conversations and not completions_only:
        _log.info("In conversations the loss is on the assistant's turns alone, for any train.loss_on.")
    if completions_only and train.has_prompts:
        for source in train.sources:
            if not source.manifest.get("has_prompts"):
                _log.warning("%s has no prompts, so the loss is on all its tokens.", source.folder)
    if completions_only and not train.has_prompts:
        raise InputError(
            f"train.loss_on is completions, but data.train ({config.train}) has no prompts. "
            "Prepare it with --prompt-field, or set train.loss_on=all."
        )
    if config.heldout is None:
        return train, None
    return train, _open_heldout("data.heldout", config.heldout, train, completions_only)


def open_sets(config: DataConfig, train: Sequences, *, completions_only: bool) -> dict[str, Sequences]:
    """data.heldout_sets, by name."""
    folders = config.sets_by_name()
    return {name: _open_heldout(SETS, folder, train, completions_only) for name, folder in folders.items()}


def check_sets(sets: dict[str, Sequences], data: Sequences) -> None:
    """Guarantee: as `may_score`, but with no exception for a begun run, which can resume without any of these."""
    for heldout in sets.values():
        public.check_declared(SETS, heldout, "its loss is released without noise")
        if public.shares_text(heldout, data):
            raise InputError(
                f"{SETS} ({heldout.folder}) shares documents or lines with data.train, or users. Its loss is released "
                "without noise, so it must be other, public text. Take it out."
            )


def _open_heldout(key: str, folder: str, train: Sequences, completions_only: bool) -> Sequences:
    heldout = open_like(key, folder, train, completions_only=completions_only)
    if heldout.has_text_of(train):
        raise InputError(
            f"{key} holds the same text as data.train. The loss on {folder} is released without noise, so it must "
            f"be other, public text. Prepare some, or set {key}=null."
        )
    return heldout


def open_like(key: str, folder: str, train: Sequences, *, completions_only: bool) -> Sequences:
    """Other text for the same model as the training data."""
    text = _open(key, folder, completions_only)
    if (text.tokenizer.identity, text.sequence_length) != (train.tokenizer.identity, train.sequence_length):
        raise InputError(
            f"{key} ({folder}) has another tokenizer or sequence length than data.train. "
            f"Prepare it with the same --tokenizer, and --seq-len {train.sequence_length}."
        )
    if completions_only and not text.has_prompts:
        _log.warning("%s has no prompts, so the loss on %s is on all its tokens.", key, folder)
    return text


def may_score(heldout: Sequences, data: Sequences, folder: RunFolder) -> bool:
    """Guarantee: a loss is released only on text that is declared public, and is not found in the private text.

    A run that has scored this text before named it as public then, and is never kept from resuming.
    """
    is_known = _has_scored(folder, heldout)
    if not is_known:
        public.check_heldout(heldout)
    if is_shared := public.shares_text(heldout, data):
        refuse_shared_text(heldout, folder.path, is_known=is_known)
    return not is_shared


def refuse_shared_text(heldout: Sequences, folder: Path, *, is_known: bool) -> None:
    """Raise or, for a run that must resume all the same, warn. Its caller then scores nothing."""
    finding = f"data.heldout ({heldout.folder}) shares documents or lines with data.train, or users"
    if not is_known:
        raise InputError(
            f"{finding}. Its loss is released without noise, so it must be other, public text. Prepare some, or set "
            "data.heldout=null."
        )
    _log.warning("%s, so it is scored no more. Keep the losses that %s holds private.", finding, folder)


def _has_scored(folder: RunFolder, heldout: Sequences) -> bool:
    newest = next(iter(folder.records(newest=4).values()), None)
    if newest is None:
        return False
    if "heldout_id" in newest:
        return bool(newest["heldout_id"] == heldout.id)
    named = folder.named_heldout()  # Checkpoints before version 5 do not say.
    return named is not None and files.stored_path(named) == heldout.folder


def resolve(config: RunConfig, data: Sequences, start: Start | None = None) -> ResolvedConfig:
    """The data fixes the model's length. Its vocabulary is that of the starting weights, or with none the data's."""
    return config.resolved(**(fixed_by(data) | (start.model if start else {})))


def fixed_by(data: Sequences) -> dict[str, Any]:
    tokenizer = data.tokenizer
    return {"sequence_length": data.sequence_length, "vocab_size": tokenizer.vocab_size, "bos_id": tokenizer.bos_id}


def row_shape(config: DataConfig, data: Sequences) -> tuple[int, int]:
    """The sequences and tokens that a unit has room for in a batch."""
    return 1 if data.unit == "sequence" else config.sequences_per_unit, data.sequence_length


def tokens_per_unit(config: DataConfig, data: Sequences) -> int:
    sequences, length = row_shape(config, data)
    return sequences * length


def _open(key: str, folder: str, completions_only: bool) -> Sequences:
    try:
        return Sequences(folder, completions_only=completions_only)
    except InputError as error:
        raise InputError(f"{key}: {error}") from None
