"""Open any model, or its guarantee: a run folder, a federation's, a Hugging Face folder, an adapter or a hub name."""

import dataclasses
import logging
import re
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from vaultgemma.checkpoints import about, checkpoint, federation, origin
from vaultgemma.checkpoints.folder import Records, RunFolder
from vaultgemma.data import tokenizer as tokenizers
from vaultgemma.data.sequences import normal_path
from vaultgemma.errors import InputError
from vaultgemma.huggingface import adapter, bases, guarantee, importing, tokenizing
from vaultgemma.huggingface.source import ADAPTER_CONFIG, CONFIG, Source, is_on_hub, locate
from vaultgemma.model import lora
from vaultgemma.model.lora import Adapter, Base
from vaultgemma.model.pretrained import Model, Packaging, adds_bos_once_trained
from vaultgemma.model.settings import ModelConfig
from vaultgemma.privacy import ledger as ledgers
from vaultgemma.privacy.lineage import Lineage
from vaultgemma.storage import digests, files

_log = logging.getLogger(__name__)
_MODELS = "the run.dir of a training run, a Hugging Face folder, or a hub name as OWNER/MODEL"


def read_report(path: str | Path) -> dict[str, Any]:
    """A model's privacy.json, computed afresh from its ledger or from the lineage that it carries."""
    name, step = _without_step(path)
    if federation.is_folder(folder := files.stored_path(name)):
        source = locate(folder / federation.SERVERS_MODEL)
        if step:
            raise _has_one_step(name, step)
        lineage, rounds = federation.spent(folder, importing.read_lineage(source) if source else None)
        return {"silos": []} | guarantee.of_lineage(lineage).as_dict() | {"federation": rounds}
    found = _find(name)
    if isinstance(found, Source):
        if step:
            raise _has_one_step(name, step)
        exported = guarantee.of_lineage(_lineage_of(found))
        accounts = guarantee.read_accounts(found, ADAPTER_CONFIG if adapter.is_in(found) else CONFIG)
        return dataclasses.replace(exported, accounts=accounts).as_dict()
    # Every checkpoint has the guarantee of the whole run.
    named = {saved: checkpoint.read_record(saved) for saved in ([found.at(step)] if step else [])}
    own = guarantee.of_lineage(found.open_ledger(named).lineage())
    return dataclasses.replace(own, accounts=found.data_totals()).as_dict()


def read_lineage(path: str | Path) -> Lineage:
    """The runs behind a model or, for a federation's folder, all that its silos are known to have made."""
    name, _ = _without_step(path)
    if federation.is_folder(folder := files.stored_path(name)):
        source = locate(folder / federation.SERVERS_MODEL)
        return federation.spent(folder, importing.read_lineage(source) if source else None)[0]
    found = _find(name)
    return _lineage_of(found) if isinstance(found, Source) else found.open_ledger().lineage()


def find(path: str | Path) -> tuple[RunFolder | Source | Path, str | Path, str | None]:
    """A run, an export or a federation's folder; its name without any @STEP; and that step."""
    name, step = _without_step(path)
    return folder if federation.is_folder(folder := files.stored_path(name)) else _find(name), name, step


def read_unmerged(folder: RunFolder, step: str) -> dict[str, Any]:
    """A LoRA run's adapters and frozen weights, as `train` held them. Merged ones depend on the machine's rounding."""
    saved = folder.at(step)
    return _read_arrays(folder.frozen, "") | (_read_arrays(saved, "average/") or _read_arrays(saved, "weights/"))


def load_model(path: str | Path, *, dtype: Literal["float32", "bfloat16"] | None = None) -> Model:
    """A model on the first device. The weights are float32, unless `dtype` is given for them and the computation."""
    model = _read_any(path, needs_ledger=False)
    # Cast on the host, so that the device never holds the float32 weights as well.
    weights = {
        name: jax.device_put(weight.astype(jnp.dtype(dtype or "float32"), copy=False), jax.local_devices()[0])
        for name, weight in model.weights.items()
    }
    return dataclasses.replace(
        model, config=dataclasses.replace(model.config, dtype=dtype or model.config.dtype), weights=weights
    )


def read_model(path: str | Path) -> Model:
    """A run's newest whole checkpoint, RUN@STEP, a Hugging Face folder or a hub name, in this host's memory."""
    return _read_any(path, needs_ledger=True)


def load_tokenizer(name: str | Path) -> tokenizers.Tokenizer:
    """The word "bytes", a tokenizer file, or the tokenizer of any model, whose weights are left alone."""
    path = files.stored_path(name := _without_step(name)[0])
    is_file = not files.is_remote(path) and path.exists() and not path.is_dir()  # A pipe will do.
    if name == tokenizers.BYTES or is_file or _is_absent(name):
        return tokenizers.load(name)
    is_alone = not files.is_remote(path) and (path / "tokenizer_config.json").is_file()  # Perhaps without its model.
    found = Source(path) if is_alone and not RunFolder(name).ledger.exists() else _find(name)
    if isinstance(found, Source):
        if adapter.is_in(found) and not tokenizing.is_in(found):
            return load_tokenizer(_base_name(adapter.read(found)))
        return tokenizing.read(found)[0]
    return found.load_newest(
        lambda saved: tokenizers.load_saved(found.path, checkpoint.read_record(saved)["tokenizer"])
    )


def as_origin(name: str, model: Model, digest: str) -> origin.Origin:
    """What a run keeps of the model of this name, if it starts from it. `digest` is of the weights in float32."""
    base = _as_base(name, model.commit, digest, model.step)
    base = dataclasses.replace(base, is_multimodal=model.packaging.is_multimodal)
    return origin.Origin(model.packaging, model.adapter or Adapter({}, 0, base))


def _as_base(name: str, commit: str | None, digest: str, step: int | None = None) -> Base:
    if commit or (_is_missing(name) and is_on_hub(name)):
        return Base(name=name.partition("@")[0], commit=commit, digest=digest)
    folder, named_step = _without_step(name)
    step_mark = "" if step is None and named_step is None else f"@{named_step if step is None else step}"
    path = normal_path(files.stored_path(folder)) + step_mark
    return Base(name=about.name_of(folder), path=path, digest=digest, is_run=step is not None)


def _is_missing(name: str | Path) -> bool:
    path = files.stored_path(name)
    return not files.is_remote(path) and not path.exists()


def _is_absent(name: str | Path) -> bool:
    return _is_missing(name) and locate(name) is None


def _find(name: str | Path) -> RunFolder | Source:
    if _is_absent(name):
        run, _, step = str(name).rpartition("@")
        if run and RunFolder(run).ledger.exists():
            raise InputError(
                f"{name}: {step!r} is not a step. Write its plain digits, or {run}@best, or {run} alone for the newest."
            )
        raise InputError(f"{name} is not a run folder or a model: it does not exist. Give {_MODELS}.")
    if federation.is_folder(path := files.stored_path(name)):
        if not (source := locate(path / federation.SERVERS_MODEL)):
            raise InputError(f"The federation in {name} has written no model yet. Let it finish, or stop it cleanly.")
        return source
    # An export has a privacy.json too, and a run folder may have been given a stray config.json.
    if (source := locate(name)) and not RunFolder(name).ledger.exists():
        return source
    try:
        return RunFolder.find(name)
    except InputError:
        raise InputError(f"{name} is not a run folder: it has no ledger, nor a config.json. Give {_MODELS}.") from None


def _without_step(name: str | Path) -> tuple[str | Path, str | None]:
    """RUN and STEP of RUN@STEP. Any other name stays whole, as does one that a folder really has."""
    parts = re.fullmatch(r"(.+)@(\d{1,18}|best)", str(name))
    if parts and not files.stored_path(name).exists() and files.stored_path(parts[1]).exists():
        return parts[1], parts[2]
    return name, None


def _read_any(name: str | Path, *, needs_ledger: bool) -> Model:
    name, step = _without_step(name)
    if isinstance(found := _find(name), RunFolder):
        return _read_run(found, step, needs_ledger=needs_ledger)
    if step:
        raise _has_one_step(name, step)
    if adapter.is_in(found):
        return _read_adapter(adapter.read(found), needs_ledger=needs_ledger)
    return dataclasses.replace(importing.read_model(found), commit=found.commit)


def _read_adapter(stored: adapter.Stored, *, needs_ledger: bool) -> Model:
    name = _base_name(stored)
    try:
        model = _read_any(name, needs_ledger=needs_ledger)
    except InputError as error:
        raise InputError(f"The base of the adapter {stored.source.name} ({adapter.BASE_KEY}): {error}") from None
    wide = {key: weight.astype(np.float32, copy=False) for key, weight in model.weights.items()}
    base = _as_base(name, model.commit, digests.sha256(wide), model.step)
    base = dataclasses.replace(base, is_multimodal=model.packaging.is_multimodal)
    adapted = adapter.applied(stored, dataclasses.replace(model, weights=wide), base)
    return importing.with_tokenizer_of(stored.source, adapted)


def _base_name(stored: adapter.Stored) -> str:
    name = bases.find(stored)
    if (source := locate(name)) and adapter.is_in(source):
        raise InputError(
            f"The base of {stored.source.name} is an adapter too ({name}). Export that with `--dtype float32`, and set "
            f"{adapter.BASE_KEY} in {ADAPTER_CONFIG} to the export."
        )
    return name


def _lineage_of(source: Source) -> Lineage:
    """Guarantee: an adapter that others trained has its base's runs behind it, and no guarantee."""
    if not adapter.is_in(source):
        return importing.read_lineage(source)
    stored = adapter.read(source)
    return stored.own_lineage() or guarantee.changed_by(read_lineage(_base_name(stored)), source.public_name)


def _has_one_step(name: str | Path, step: str) -> InputError:
    return InputError(f"{name} is not a run folder, and holds one set of weights. Leave out @{step}.")


def _read_run(folder: RunFolder, step: str | None, *, needs_ledger: bool) -> Model:
    def read(saved: Path) -> Model:
        record = checkpoint.read_record(saved)
        config, weights = (
            ModelConfig(**record["model"]),
            _read_arrays(saved, "average/") or _read_arrays(saved, "weights/"),
        )
        # After the checkpoint: a running job charges before it saves, so this covers every draw behind the weights.
        ledger = folder.open_ledger({saved: record}) if needs_ledger else _ledger_if_whole(folder, {saved: record})
        kept, own = _origin_of(folder, ledger), None
        if config.lora_rank:
            own = lora.stacked(kept.adapter, weights, config.lora_alpha) if kept else None
            try:
                if ledger:
                    folder.check_frozen(ledger)
                weights = lora.merged(config, weights | _read_arrays(folder.frozen, ""))
            except files.DamagedError as error:
                raise InputError(
                    f"The frozen weights in {folder.frozen} are damaged: {error}. Run `train` on this run again, "
                    "which restores them from train.init_from."
                ) from None
        tokenizer = tokenizers.load_saved(folder.path, record["tokenizer"])
        stop_ids = tuple(ledger.plan.start.stop_ids) if ledger and ledger.plan.start else ()
        lineage = ledger.lineage() if ledger else Lineage(foreign=("a run whose ledger is lost",))
        config = dataclasses.replace(config, lora_rank=0)
        totals = tuple(folder.data_totals())
        model = Model(config, weights, tokenizer, lineage, stop_ids=stop_ids, step=record["step"], accounts=totals)
        packaging = kept.packaging if kept else Packaging()
        if own is None:  # Then these weights are a text model of their own.
            packaging = dataclasses.replace(packaging, is_multimodal=False)
        model = dataclasses.replace(model, adds_bos=adds_bos_once_trained(tokenizer), packaging=packaging, adapter=own)
        return dataclasses.replace(model, about=about.read(folder, ledger)) if ledger and needs_ledger else model

    return read(folder.at(step)) if step else folder.load_newest(read)


def _origin_of(folder: RunFolder, ledger: ledgers.Ledger | None) -> origin.Origin | None:
    """A run that is older than its origin.json knows from its ledger at least where its start was."""
    if (noted := origin.read(folder, ledger)) or ledger is None or (start := ledger.plan.start) is None:
        return noted
    return origin.Origin(Packaging(), Adapter({}, 0, _as_base(start.source, start.commit, start.weights_digest)))


def _ledger_if_whole(folder: RunFolder, used: Records) -> ledgers.Ledger | None:
    """Using weights spends nothing, so it needs no ledger."""
    try:
        return folder.open_ledger(used)
    except InputError as error:
        _log.warning("These weights have no known guarantee. %s", error)
        return None


def _read_arrays(saved: Path, prefix: str) -> dict[str, np.ndarray]:
    """One at a time, since each passes through a device."""
    placement = NamedSharding(Mesh(jax.local_devices()[:1], "device"), PartitionSpec())
    return {
        name.removeprefix(prefix): np.array(checkpoint.restore(saved, {name: placement})[name])
        for name in checkpoint.read_record(saved)["arrays"]
        if name.startswith(prefix)
    }
