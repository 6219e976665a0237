"""A model of ours as a folder that transformers loads, or its adapter as one that PEFT loads."""

import contextlib
import dataclasses
import logging
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args

from vaultgemma.errors import InputError
from vaultgemma.huggingface import (
    adapter,
    bases,
    card,
    configuration,
    guarantee,
    packaging,
    rounding,
    tokenizing,
    weights,
)
from vaultgemma.huggingface.source import CONFIG, GENERATION_CONFIG, write_json
from vaultgemma.model.lora import Adapter
from vaultgemma.model.pretrained import Model
from vaultgemma.storage import files

_log = logging.getLogger(__name__)
Dtype = Literal["float32", "bfloat16", "float16"]


def export(
    model: Model, out: str | Path, *, dtype: Dtype | None = None, shard_bytes: int = 5 * 10**9
) -> dict[str, Any]:
    """Write the whole folder or nothing, and return its privacy report. By default the dtype is the base model's."""
    stored = dtype or model.packaging.dtype or str(model.weights["embedding.table"].dtype)
    with _whole_or_nothing(model, out, dtype) as folder:
        arrays = rounding.narrowed(model.weights, stored)
        config = configuration.describe(model.config) | packaging.ids(model) | {"dtype": stored, "torch_dtype": stored}
        write_json(folder / CONFIG, config | guarantee.stamp(model, arrays))
        report = _write_the_rest(folder, model, stored, None)
        weights.write(folder, model.config, arrays, shard_bytes)
    return report


def export_adapter(model: Model, out: str | Path, *, dtype: Dtype | None = None) -> dict[str, Any]:
    """As `export`, but only what LoRA trained, by default in float32."""
    if model.adapter is None:
        raise InputError(
            "This model has no adapter: it is no run with model.lora_rank, or its adapter has been merged. Export it "
            "whole, without --adapter."
        )
    with _whole_or_nothing(model, out, dtype) as folder:
        adapter.write(folder, model, model.adapter, dtype or "float32")
        report = _write_the_rest(folder, model, dtype or "float32", model.adapter)
    bases.remember(base := model.adapter.base)
    if base.is_run:
        _log.warning("The adapter's base is the run %s. For PEFT, export that too, in float32.", base.path)
    return report


@contextlib.contextmanager
def _whole_or_nothing(model: Model, out: str | Path, dtype: Dtype | None) -> Iterator[Path]:
    """A folder to fill, which then becomes `out`."""
    folder = destination(out)
    if dtype not in (None, *get_args(Dtype)):
        raise InputError(f"--dtype is {dtype}; set it to one of {', '.join(get_args(Dtype))}.")
    if model.config.width % model.config.heads:
        raise InputError(
            f"transformers cannot load this model, because model.width ({model.config.width}) is not a multiple of "
            f"model.heads ({model.config.heads}). Use it from its run folder."
        )
    files.make_folder(folder.parent)
    partial = files.partial_name(folder)
    partial.mkdir()
    try:
        yield partial
        for path in (*partial.iterdir(), partial):
            files.sync(path)
        destination(folder)  # Something may have been put there meanwhile.
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    files.sync(folder.parent)


def destination(out: str | Path) -> Path:
    """Refuses a place where an export would lose something, or could not appear all at once."""
    folder = files.local_path(out).resolve()
    if folder.is_file() or files.all_entries(folder):
        raise InputError(f"{out} exists and is not an empty folder. Choose another --out, or remove it.")
    if folder == Path.cwd() or os.path.ismount(folder):
        raise InputError(f"{out} is the working folder or a mount point. Set --out to a new folder inside it.")
    files.check_can_create(folder, "--out")
    return folder


def _write_the_rest(folder: Path, model: Model, dtype: str, alone: Adapter | None) -> dict[str, Any]:
    """All but the weights and their config. Reads the model alone, which holds nothing of the data's folder."""
    report = dataclasses.replace(guarantee.of_lineage(model.lineage), accounts=list(model.accounts))
    write_json(folder / GENERATION_CONFIG, packaging.generation(model))
    write_json(folder / guarantee.REPORT, report.as_dict())
    (folder / "README.md").write_text(card.text(model, report, dtype, alone), encoding="utf-8")
    tokenizing.write(folder, model)
    return report.as_dict()
