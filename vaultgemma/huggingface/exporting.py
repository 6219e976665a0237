"""A model of ours as a folder that transformers loads."""

import dataclasses
import os
import shutil
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np

from vaultgemma.errors import InputError
from vaultgemma.huggingface import card, configuration, guarantee, tokenizing, weights
from vaultgemma.huggingface.source import CONFIG, GENERATION_CONFIG, write_json
from vaultgemma.model.pretrained import Model
from vaultgemma.privacy.report import Report
from vaultgemma.storage import files

Dtype = Literal["float32", "bfloat16", "float16"]


def export(
    model: Model, out: str | Path, *, dtype: Dtype | None = None, shard_bytes: int = 5 * 10**9
) -> dict[str, Any]:
    """Write the whole folder or nothing, and return its privacy report. The weights keep their dtype by default."""
    folder = destination(out)
    if dtype not in (None, *get_args(Dtype)):
        raise InputError(f"--dtype is {dtype}; set it to one of {', '.join(get_args(Dtype))}.")
    if model.config.width % model.config.heads:
        raise InputError(
            f"transformers cannot load this model, because model.width ({model.config.width}) is not a multiple of "
            f"model.heads ({model.config.heads}). Use it from its run folder."
        )
    report = dataclasses.replace(guarantee.of_lineage(model.lineage), accounts=list(model.accounts))
    own_dtype = str(model.weights["embedding.table"].dtype)
    files.make_folder(folder.parent)
    partial = files.partial_name(folder)
    partial.mkdir()
    try:
        _write(partial, model, dtype or own_dtype, shard_bytes, report)
        for path in (*partial.iterdir(), partial):
            files.sync(path)
        destination(folder)  # Something may have been put there meanwhile.
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    files.sync(folder.parent)
    return report.as_dict()


def destination(out: str | Path) -> Path:
    """Refuses a place where an export would lose something, or could not appear all at once."""
    folder = files.local_path(out).resolve()
    if folder.is_file() or files.all_entries(folder):
        raise InputError(f"{out} exists and is not an empty folder. Choose another --out, or remove it.")
    if folder == Path.cwd() or os.path.ismount(folder):
        raise InputError(f"{out} is the working folder or a mount point. Set --out to a new folder inside it.")
    files.check_can_create(folder, "--out")
    return folder


def _write(folder: Path, model: Model, dtype: str, shard_bytes: int, report: Report) -> None:
    """Reads the model alone, which holds nothing of the run folder or of the data's."""
    with np.errstate(over="ignore"):
        arrays = {name: np.asarray(weight).astype(dtype, copy=False) for name, weight in model.weights.items()}
    for name, array in arrays.items():
        if not np.isfinite(array).all():
            raise InputError(f"{name} holds NaN or infinity in {dtype}. Use a wider --dtype, or another checkpoint.")
    eos_id = model.tokenizer.eos_id
    ends = [eos_id, *model.stop_ids] if model.stop_ids else eos_id
    ids = {"bos_token_id": model.config.bos_id, "eos_token_id": ends}
    # transformers never trains the row of a padding token, and would take row 0 for one.
    config = configuration.describe(model.config) | ids | {"pad_token_id": None, "dtype": dtype, "torch_dtype": dtype}
    write_json(folder / CONFIG, config | guarantee.stamp(model, arrays))
    write_json(folder / GENERATION_CONFIG, ids | {"pad_token_id": eos_id})
    write_json(folder / guarantee.REPORT, report.as_dict())
    (folder / "README.md").write_text(card.text(model, report, dtype), encoding="utf-8")
    tokenizing.write(folder, model)
    weights.write(folder, model.config, arrays, shard_bytes)
