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


def open_data(config: DataConfig, *, completions_only: bool = False) -> tuple[Sequences, Sequences | None]:
    """The training data and the held-out data."""
    if not config.train:
        raise InputError("data.train is not set. Pass data.train=FOLDER, with a folder made by `vaultgemma prepare`.")
    train = _open("data.train", config.train, completions_only)
    if completions_only and not train.has_prompts:
        raise InputError(
            f"train.loss_on is completions, but data.train ({config.train}) has no prompts. "
            "Prepare it with --prompt-field, or set train.loss_on=all."
        )
    if config.heldout is None:
        return train, None
    heldout = _open("data.heldout", config.heldout, completions_only)
    if heldout.has_text_of(train):
        raise InputError(
            "data.heldout holds the same text as data.train. Its loss is released without noise, so it must be "
            "other, public text. Prepare some, or set data.heldout=null."
        )
    if (heldout.tokenizer.identity, heldout.sequence_length) != (train.tokenizer.identity, train.sequence_length):
        raise InputError(
            f"data.heldout ({config.heldout}) has another tokenizer or sequence length than data.train. "
            f"Prepare it with the same --tokenizer, and --seq-len {train.sequence_length}."
        )
    if completions_only and not heldout.has_prompts:
        _log.warning("data.heldout has no prompts, so its loss is on all its tokens.")
    return train, heldout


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
    finding = f"data.heldout ({heldout.folder}) shares documents or lines with data.train"
    if not is_known:
        raise InputError(
            f"{finding}. Its loss is released without noise, so it must be other, public text. Prepare some, or set "
            "data.heldout=null."
        )
    _log.warning("%s, so it is scored no more. Keep the losses that %s holds private.", finding, folder)


def _has_scored(folder: RunFolder, heldout: Sequences) -> bool:
    newest = next(iter(folder.records().values()), None)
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
