"""The run folder: where its parts lie, and how to open them. docs/formats.md describes it."""

import contextlib
import dataclasses
import json
import logging
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import yaml
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from vaultgemma import checkpoint, files
from vaultgemma.data import tokenizer as tokenizers
from vaultgemma.errors import InputError
from vaultgemma.huggingface import guarantee, importing, tokenizing
from vaultgemma.huggingface.source import Source, locate
from vaultgemma.model import lora
from vaultgemma.model.settings import ModelConfig
from vaultgemma.pretrained import Model
from vaultgemma.privacy import federation, report
from vaultgemma.privacy import ledger as ledgers
from vaultgemma.privacy.federation import SERVER, SERVERS_MODEL
from vaultgemma.privacy.lineage import Lineage

_log = logging.getLogger(__name__)
_Loaded = TypeVar("_Loaded")
_MODELS = "the run.dir of a training run, a Hugging Face folder, or a hub name as OWNER/MODEL"


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = files.stored_path(path)
        self.ledger = self.path / "ledger"
        self.report = self.path / "privacy.json"
        self.config = self.path / "config.yaml"
        self.checkpoints = self.path / "checkpoints"
        self.metrics = self.path / "metrics.jsonl"
        self.frozen = self.path / "frozen"  # The weights that LoRA does not train, saved once.

    @classmethod
    def find(cls, path: str | Path) -> Self:
        """An existing run: the folder itself or, as in the demo's output, its subfolder `run`."""
        for folder in (cls(path), cls(f"{path}/run")):
            if folder._has_begun():
                return folder
        raise InputError(f"{path} is not a run folder: it has no ledger. Give the run.dir of a training run.")

    def is_new(self) -> bool:
        """Whether a run may begin here. Refuses a folder that holds something other than a run."""
        if self._has_begun():
            return False
        # An empty ledger folder is what a kill during the very first write leaves.
        if self.path.is_file() or set(files.entries(self.path)) - {self.ledger.name, "lost+found"}:
            raise InputError(f"{self.path} holds files but no ledger, so it is not a run. Choose another run.dir.")
        files.check_can_create(self.ledger, "run.dir")
        return True

    def _has_begun(self) -> bool:
        return bool(files.entries(self.ledger)) or self.report.exists() or self.checkpoints.exists()

    def claim(self) -> contextlib.AbstractContextManager[None]:
        """Turn a second job away before it wastes work. The ledger is safe without this, where locks do not work."""
        files.make_private(self.path)
        return files.claimed(self.path, f"Another job is training in {self.path}. Stop it, or change run.dir.")

    def open_ledger(self) -> ledgers.Ledger:
        """The ledger, unless the folder holds a release that it did not pay for."""
        # Releases are read first: a running job charges before it releases, so the ledger cannot seem behind.
        released = max(self._steps_released(), default=0)
        charges = {path: record["ledger_entry"] for path, record in self._records().items()}
        ledger = ledgers.Ledger.open(self.ledger)
        if released > ledger.draws_spent:
            raise ledgers.damaged(self.ledger, f"it ends at step {ledger.draws_spent}, but {released} were released")
        if foreign := [path for path, entry in charges.items() if entry not in ledger.digests]:
            raise InputError(
                f"The checkpoint {foreign[0]} was not charged to the ledger in {self.ledger}, so this run's guarantee "
                "does not cover it. Move it back to the run that it came from."
            )
        return ledger

    def _steps_released(self) -> Iterator[int]:
        names = (name.removesuffix(checkpoint.DAMAGED) for name in files.entries(self.checkpoints))
        yield from (int(name) for name in names if name.isdecimal())
        for path in (self.report, self.metrics):
            if path.is_file():
                yield from map(int, re.findall(rb'"steps_charged": (\d+)', path.read_bytes()))

    def write_report(self, ledger: ledgers.Ledger) -> dict[str, Any]:
        """Guarantee: raises, and leaves the newer report, if another job has charged since `ledger` was read."""
        content = report.build(ledger)
        files.write(self.report, (json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode(), replace=True)
        try:
            ledger.check_current()
        except ledgers.LostRaceError:
            self.write_report(ledgers.Ledger.open(self.ledger))
            raise
        return content

    def last_config(self) -> dict[str, Any]:
        """The sections of the latest start's config, or none if that file is lost."""
        with contextlib.suppress(FileNotFoundError, yaml.YAMLError, AttributeError):
            sections = yaml.safe_load(self.config.read_bytes()).items()
            return {name: section for name, section in sections if isinstance(section, dict)}
        return {}

    def named_heldout(self) -> str | None:
        return self.last_config().get("data", {}).get("heldout")

    def check_frozen(self, ledger: ledgers.Ledger) -> None:
        """Raises DamagedError unless the frozen weights were saved by this very run."""
        if checkpoint.read_record(self.frozen).get("ledger_entry") != ledger.digests[0]:
            raise files.DamagedError("they belong to another run")

    def checkpoint(self, draws: int) -> Path:
        """Checkpoints are named by the draws behind them, which unlike the step never repeat after a rollback."""
        return self.checkpoints / f"{draws:08d}"

    def saved(self) -> list[Path]:
        """The checkpoints, newest first."""
        return [self.checkpoints / name for name in reversed(checkpoint.finished(self.checkpoints))]

    def best(self) -> Path | None:
        """The trained checkpoint with the lowest held-out loss, among those scored as the newest one was."""
        records = self._records()
        ways = [(record.get("heldout_id"), record.get("heldout_sequences")) for record in records.values()]
        losses = {
            path: record["heldout_loss"]
            for (path, record), way in zip(records.items(), ways, strict=True)
            if way == ways[0] and record["step"] and record.get("heldout_loss") is not None
        }
        return min(losses, key=losses.__getitem__, default=None)

    def at(self, step: str) -> Path:
        """The checkpoint that RUN@STEP or RUN@best names."""
        steps = {str(record["step"]): path for path, record in reversed(self._records().items())}
        if found := self.best() if step == "best" else steps.get(str(int(step))):
            return found
        lacks = "no checkpoint with a held-out loss" if step == "best" else f"no checkpoint of step {step}"
        raise InputError(f"{self.path} has {lacks}. After the @, put one of its steps: {', '.join(steps)}.")

    def _records(self) -> dict[Path, dict[str, Any]]:
        """Of the checkpoints whose records are whole, newest first."""
        records = {}
        for path in self.saved():
            with contextlib.suppress(files.DamagedError):
                records[path] = checkpoint.read_record(path)
        return records

    def load_newest(self, load: Callable[[Path], _Loaded], *, set_aside: bool = False) -> _Loaded:
        """`load` of the newest checkpoint that is whole. With `set_aside`, newer ones get the suffix .damaged."""
        damaged: list[Path] = []
        for path in self.saved():
            try:
                loaded = load(path)
            except files.DamagedError as error:
                _log.warning("The checkpoint %s is damaged: %s. Trying the one before it.", path, error)
                damaged.append(path)
                continue
            for newer in damaged if set_aside else ():
                checkpoint.set_aside(newer)
            return loaded
        raise InputError(
            f"{self.checkpoints} holds no usable checkpoint. Restore one from a backup, or move that folder away and "
            "train from the initial weights with the budget that is left."
        )


def read_report(path: str | Path) -> dict[str, Any]:
    """A model's guarantee, computed afresh from a run's ledger or from the lineage that an export carries."""
    if _is_federation(path := _without_step(path)[0]):
        source = locate((folder := files.stored_path(path)) / SERVERS_MODEL)
        lineage, rounds = federation.spent(folder, importing.read_lineage(source) if source else None)
        return guarantee.of_lineage(lineage) | {"federation": rounds | {"has_model": source is not None}}
    if isinstance(found := _find(path), Source):
        return guarantee.of_lineage(importing.read_lineage(found))
    return report.build(found.open_ledger())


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
    found = _find(name)
    if isinstance(found, Source):
        return tokenizing.read(found)[0]
    return found.load_newest(
        lambda saved: tokenizers.load_saved(found.path, checkpoint.read_record(saved)["tokenizer"])
    )


def _is_absent(name: str | Path) -> bool:
    path = files.stored_path(name)
    return not files.is_remote(path) and not path.exists() and locate(name) is None


def _is_federation(name: str | Path) -> bool:
    return (files.stored_path(name) / SERVER).is_dir() and not RunFolder(name).ledger.exists()


def _find(name: str | Path) -> RunFolder | Source:
    if _is_absent(name):
        raise InputError(f"{name} is not a run folder or a model: it does not exist. Give {_MODELS}.")
    if _is_federation(name):
        if not (source := locate(files.stored_path(name) / SERVERS_MODEL)):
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
        raise InputError(f"{name} is not a run folder, and holds one set of weights. Leave out @{step}.")
    return importing.read_model(found)


def _read_run(folder: RunFolder, step: str | None, *, needs_ledger: bool) -> Model:
    def read(saved: Path) -> Model:
        record = checkpoint.read_record(saved)
        config, weights = (
            ModelConfig(**record["model"]),
            _read_arrays(saved, "average/") or _read_arrays(saved, "weights/"),
        )
        # After the checkpoint: a running job charges before it saves, so this covers every draw behind the weights.
        ledger = folder.open_ledger() if needs_ledger else _ledger_if_whole(folder)
        if config.lora_rank:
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
        return Model(config, weights, tokenizer, lineage, stop_ids=stop_ids, step=record["step"])

    return read(folder.at(step)) if step else folder.load_newest(read)


def _ledger_if_whole(folder: RunFolder) -> ledgers.Ledger | None:
    """Using weights spends nothing, so it needs no ledger."""
    try:
        return folder.open_ledger()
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
