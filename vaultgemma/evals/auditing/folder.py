"""An audit's folder: its canaries, their coins, the data that holds those that are in, and the run on that data."""

import base64
import contextlib
import dataclasses
import logging
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from vaultgemma.checkpoints import checkpoint
from vaultgemma.checkpoints.folder import RunFolder
from vaultgemma.data import public
from vaultgemma.data.sequences import Sequences
from vaultgemma.data.tokenizer import ByteTokenizer
from vaultgemma.errors import InputError
from vaultgemma.evals.auditing import canaries, results, writing
from vaultgemma.evals.auditing.evidence import Stretch
from vaultgemma.evals.auditing.settings import AuditConfig
from vaultgemma.storage import files
from vaultgemma.train import origin

_log = logging.getLogger(__name__)
_VERSION = 2
_BLANK = np.zeros(0, int)
_MOST_UNITS = 10**7
_DEFAULT_CANARIES = (1000, 100_000)  # The fewest and the most.
# configs/audit.yaml beside folders of version 1, and beside those of today.
_SHIPPED_LAYERS, _SHIPPED_BATCH_SIZES = (4, 1), (250, 5000)


class AuditFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = files.local_path(path)
        self.canaries, self.train, self.run = (self.path / name for name in ("canaries", "train", "run"))
        self._coins, self._initial = self.path / "coins.json", self.path / "initial.json"
        self._falls = self.path / "falls"

    @contextlib.contextmanager
    def opened(self, config: AuditConfig) -> Iterator[np.ndarray]:
        """Hold the folder, begin an audit in it unless one has a run, and give each canary's coin."""
        if self.path.is_file() or (files.entries(self.path) and not self._coins.exists()):
            raise InputError(f"{self.path} holds files that are not an audit's. Choose another audit.dir.")
        files.check_can_create(self._coins, "audit.dir")
        files.make_folder(self.path)
        with files.claimed(self.path, f"Another audit is running in {self.path}. Stop it, or change audit.dir."):
            if self._coins.exists():
                self._read(self._coins)  # Nothing is removed from a folder that only looks like an audit's.
            if RunFolder(self.run).is_new():
                self._begin(config)
            record = self._read(self._coins)
            settings = _settings(config, config.audit.canaries or record["settings"]["audit.canaries"])
            if changed := [key for key, value in settings.items() if value != record["settings"][key]]:
                raise InputError(
                    f"{', '.join(changed)} changed since this audit began. Resume with the settings in {self._coins}, "
                    "or choose another audit.dir."
                )
            yield np.array(list(record["included"])) == "1"

    @property
    def version(self) -> int:
        return self._read(self._coins)["version"]

    def as_begun(self, config: AuditConfig) -> AuditConfig:
        """The config, with the sizes that the shipped one had when this audit began. The run refuses other changes."""
        if self.version > 1:
            return config
        run, model, privacy = RunFolder(self.run), config.model, config.privacy
        layers = run.load_newest(checkpoint.read_record)["model"]["layers"] if run.saved() else _SHIPPED_LAYERS[0]
        if (layers, model.layers) == _SHIPPED_LAYERS:
            model = dataclasses.replace(model, layers=layers)
            _log.info("This audit keeps the model.layers=%d that it began with.", layers)
        if (batch_size := run.open_ledger().plan.settings["batch_size"], privacy.batch_size) == _SHIPPED_BATCH_SIZES:
            privacy = dataclasses.replace(privacy, batch_size=batch_size)
            _log.info("This audit keeps the privacy.batch_size=%d that it began with.", batch_size)
        return dataclasses.replace(config, model=model, privacy=privacy)

    def keep_stretch(self, stretch: Stretch) -> None:
        falls = base64.b64encode(stretch.falls.astype("<f4").tobytes()).decode()
        record = {"version": _VERSION, "first": stretch.first, "end": stretch.end, "falls": falls}
        files.write_sealed(self._falls / f"{stretch.end:08d}.json", record)

    def stretches(self) -> list[Stretch]:
        records = (self._read(path) for path in sorted(self._falls.glob("[0-9]*.json")))
        return [
            Stretch(record["first"], record["end"], np.frombuffer(base64.b64decode(record["falls"]), "<f4"))
            for record in records
        ]

    def keep_initial_losses(self, losses: np.ndarray) -> None:
        files.remove(self._initial)
        files.write_sealed(self._initial, {"version": _VERSION, "losses": losses.tolist()})

    def initial_losses(self) -> np.ndarray:
        return np.array(self._read(self._initial)["losses"])

    def _begin(self, config: AuditConfig) -> None:
        real = _real_data(config)
        shape, rng = _shape(config, real), np.random.default_rng(_seed(config))
        count = config.audit.canaries or _default_canaries(config, real)
        rows = canaries.make(config.audit, count, shape.tokenizer, shape.sequence_length, rng)
        included = rng.random(len(rows)) < 0.5
        mixed = real if config.audit.mix else None
        if mixed is None:
            blanks = _units(config, real, len(rows)) - len(rows)
        else:
            blanks = max(config.privacy.largest_batch_size - len(rows) - mixed.units, 0)
        for path in (self.canaries, self.train, self._initial, self._falls, self.path / results.NAME, self._coins):
            files.remove(path)
        coins = "".join("01"[coin] for coin in included.tolist())
        files.write_sealed(self._coins, {"version": _VERSION, "settings": _settings(config, count), "included": coins})
        writing.write(self.canaries, shape._replace(unit="sequence"), rows)
        # A canary that is out keeps its place, so the number of units does not depend on any coin.
        planted = [row if coin else _BLANK for row, coin in zip(rows, included, strict=True)]
        writing.write(self.train, shape, planted + [_BLANK] * blanks, mixed)

    def _read(self, path: Path) -> dict[str, Any]:
        try:
            return files.read_sealed(path, _VERSION)
        except files.DamagedError as error:
            raise InputError(f"{error}, so this audit cannot go on. Choose another audit.dir.") from None


def _settings(config: AuditConfig, count: int) -> dict[str, Any]:
    """What a resume must keep, beside what every run must."""
    audit = {f"audit.{name}": value for name, value in dataclasses.asdict(config.audit).items() if name != "dir"}
    audit["audit.canaries"] = count
    return audit | {"data.train": config.data.train, "privacy.dataset_size": config.privacy.dataset_size}


def _seed(config: AuditConfig) -> int:
    return secrets.randbits(128) if config.debug.seed is None else config.debug.seed % 2**64


def _real_data(config: AuditConfig) -> Sequences | None:
    if not config.data.train:
        if config.audit.mix:
            raise InputError("audit.mix needs data to mix the canaries into. Pass data.train=FOLDER.")
        return None
    try:
        return Sequences(config.data.train)
    except InputError as error:
        raise InputError(f"data.train: {error} To audit without it, set data.train=null.") from None


def _shape(config: AuditConfig, real: Sequences | None) -> writing.Shape:
    if real is not None:
        reasons = public.not_private(real.not_private, real.sources)
        return writing.Shape(real.tokenizer, real.sequence_length, real.unit, tuple(reasons))
    tokenizer = origin.read(source).tokenizer if (source := config.train.init_from) else ByteTokenizer()
    return writing.Shape(tokenizer, config.model.sequence_length, "sequence")


def _default_canaries(config: AuditConfig, real: Sequences | None) -> int:
    """As many as can each be sampled twice, if the config's own data has room for them."""
    privacy, (fewest, most) = config.privacy, _DEFAULT_CANARIES
    if config.audit.kind == "text":
        return fewest
    samples = sum(size * steps for size, steps in privacy.schedule())
    count = min(samples // 2, round(1 / privacy.delta_for(most)), most)  # A run refuses a delta far above 1 / units.
    return max(min(count, _own_units(config, real) or count), fewest)


def _own_units(config: AuditConfig, real: Sequences | None) -> int | None:
    """What the config would train on. Data that cannot fill a batch gives no sampling rate to keep."""
    if config.privacy.dataset_size or real is None:
        return config.privacy.dataset_size
    return real.units if real.units >= config.privacy.largest_batch_size else None


def _units(config: AuditConfig, real: Sequences | None, least: int) -> int:
    """As many as the config would train on, so that the sampling rate and the noise are its own."""
    units = _own_units(config, real) or 2 * config.privacy.batch_size
    if units > _MOST_UNITS:
        raise InputError(
            f"The audit would write {units:,} units, and {_MOST_UNITS:,} is the most. "
            "Set a smaller privacy.dataset_size, and a privacy.batch_size to go with it."
        )
    return max(units, least)
