"""The run folder: where its parts lie, and how to open them. docs/formats.md describes it."""

import contextlib
import dataclasses
import functools
import json
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Self, TypeVar

import yaml

from vaultgemma.checkpoints import checkpoint
from vaultgemma.checkpoints.rollbacks import Rollback, Rollbacks
from vaultgemma.data import accounts
from vaultgemma.errors import InputError, RunError
from vaultgemma.privacy import ledger as ledgers
from vaultgemma.privacy import report
from vaultgemma.privacy.account import Account
from vaultgemma.privacy.options import silos
from vaultgemma.storage import files, growing

_log = logging.getLogger(__name__)
_Loaded = TypeVar("_Loaded")
_ALWAYS_CHECKED = 4  # The newest checkpoints.
_ACCOUNTS_VERSION = 1
_STALE = "The account is out of reach from here, so this is the total when the run last wrote its report."
_report_of_plans = functools.lru_cache(maxsize=256)(report.of_lineage)  # A silo's is the same in every round.
Records = dict[Path, dict[str, Any]]  # Of checkpoints, newest first.


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = files.stored_path(path)
        self.ledger = self.path / "ledger"
        self.report = self.path / "privacy.json"
        self.config = self.path / "config.yaml"
        self.settings = self.path / "settings.jsonl"  # What each start changed.
        self.accounts = self.path / "accounts.json"  # Where the accounts of its data are.
        self.checkpoints = self.path / "checkpoints"
        self._rollbacks = self.path / "rollbacks.json"
        self.metrics = self.path / "metrics.jsonl"
        self.evaluations = self.path / "evaluations"  # Samples and benchmark scores of milestones.
        self.public = self.path / "public"  # Checkpoints of the steps on data.public.
        self.frozen = self.path / "frozen"  # The weights that LoRA does not train, saved once.
        self._totals: list[report.AccountTotal] = []  # Those of the last report.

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
        return self.report.exists() or self.checkpoints.exists() or bool(files.entries(self.ledger))

    def claim(self) -> contextlib.AbstractContextManager[None]:
        """Turn a second job away before it wastes work. The ledger is safe without this, where locks do not work."""
        files.make_private(self.path)
        return files.claimed(self.path, f"Another job is training in {self.path}. Stop it, or change run.dir.")

    def open_ledger(self, used: Records | None = None) -> ledgers.Ledger:
        """The ledger, unless it has not paid for the newest releases, or for the checkpoints that are to be `used`."""
        # Releases are read first: a running job charges before it releases, so the ledger cannot seem behind.
        released = max(self._steps_released(), default=0)
        records = self.records(newest=_ALWAYS_CHECKED) | (used or {})
        ledger = ledgers.Ledger.open(self.ledger)
        if released > ledger.draws_spent:
            raise ledgers.damaged(self.ledger, f"it ends at step {ledger.draws_spent}, but {released} were released")
        for path, record in records.items():
            self.check_paid(ledger, path, record)
        return ledger

    def check_paid(self, ledger: ledgers.Ledger, path: Path, record: dict[str, Any]) -> None:
        if not ledger.holds(record["ledger_entry"], record.get("ledger_number")):
            raise InputError(
                f"The checkpoint {path} was not charged to the ledger in {self.ledger}, so this run's guarantee "
                "does not cover it. Move it back to the run that it came from."
            )

    def _steps_released(self) -> Iterator[int]:
        names = (name.removesuffix(checkpoint.DAMAGED) for name in files.entries(self.checkpoints))
        yield from (int(name) for name in names if name.isdecimal())
        newest = growing.tail(self.metrics)[1] + (self.report.read_bytes() if self.report.is_file() else b"")
        yield from map(int, re.findall(rb'"steps_charged": (\d+)', newest))

    def prepare_report(self, ledger: ledgers.Ledger, draws: int, *, as_planned: bool) -> None:
        """The accountant remembers its answers, so this spares the seconds after a charge, when a kill loses steps."""
        if as_planned:
            _report_of_plans(silos.as_planned(ledger))
            return
        lineage, charged = ledger.lineage(), dataclasses.replace(ledger.own(), draws=draws)
        report.of_lineage(dataclasses.replace(lineage, runs=(*lineage.runs[:-1], charged)))

    def write_report(self, ledger: ledgers.Ledger, *, as_planned: bool = False) -> report.Report:
        """Raises, and leaves the newer report, if another job has charged since `ledger` was read.

        `as_planned` gives each ε as if every silo had spent its budget, which the accountant need work out only once.
        """
        # Between its first and last steps, a run that has copied its data must not depend on that data's storage.
        if not self._totals or ledger.draws_spent in (0, ledger.plan.mechanism.steps):
            self._totals = self.data_totals()
        found = _report_of_plans(silos.as_planned(ledger)) if as_planned else report.of_lineage(ledger.lineage())
        content = dataclasses.replace(found, accounts=self._totals, steps_charged=ledger.draws_spent)
        files.write(
            self.report, (json.dumps(content.as_dict(), indent=2, ensure_ascii=False) + "\n").encode(), replace=True
        )
        try:
            ledger.check_current()
        except ledgers.LostRaceError:
            self.write_report(ledgers.Ledger.open(self.ledger))
            raise
        return content

    def data_totals(self) -> list[report.AccountTotal]:
        """As the accounts of its data stand now or, where one is out of reach, as the last report had it."""
        totals = []
        for data_id, place in self.entered_in().items():
            try:
                totals.append(report.of_account(accounts.last_of(accounts.at(place)), data_id))
            except (InputError, RunError, OSError):
                totals += self._last_total(data_id)
        return totals

    def entered_in(self) -> dict[str, dict[str, str]]:
        """The id and the path of each private data set's account, by the data's id."""
        with contextlib.suppress(files.DamagedError):  # The next start writes it again.
            return dict(files.read_sealed(self.accounts, _ACCOUNTS_VERSION)["places"])
        return {}

    def note_entered(self, entered: dict[str, Account]) -> None:
        places = {data_id: accounts.whereabouts(account) for data_id, account in entered.items()}
        if places != self.entered_in():
            files.write_sealed(self.accounts, {"version": _ACCOUNTS_VERSION, "places": places}, replace=True)
        self._totals = []

    def _last_total(self, data_id: str) -> list[report.AccountTotal]:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            for found in json.loads(self.report.read_bytes())["accounts"]:
                if found["data_id"] == data_id:
                    return [report.AccountTotal(**found | {"notes": [*dict.fromkeys([*found["notes"], _STALE])]})]
        return []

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
        if checkpoint.read_record(self.frozen).get("ledger_entry") != ledger.first:
            raise files.DamagedError("they belong to another run")

    def checkpoint(self, draws: int) -> Path:
        """Checkpoints are named by the draws behind them, which unlike the step never repeat after a rollback."""
        return self.checkpoints / f"{draws:08d}"

    def rollbacks(self) -> Rollbacks:
        return Rollbacks.read(self._rollbacks)

    def roll_back(self, rollback: Rollback) -> None:
        self.rollbacks().followed_by(rollback, checkpoint.finished(self.checkpoints)).write(self._rollbacks)

    def saved(self) -> list[Path]:
        """The checkpoints, newest first, but for those that a rollback has set aside."""
        names, set_aside = checkpoint.finished(self.checkpoints), self.rollbacks().set_aside
        return [self.checkpoints / name for name in reversed(names) if name not in set_aside]

    def best(self, records: Records | None = None) -> Path | None:
        """The trained checkpoint with the lowest held-out loss, among those scored as the newest one was."""
        records = records or self.records()
        scoring = next(iter(records.values()), {}).get("scoring_digest")  # Before version 6, none was recorded.
        ways = [
            (record.get("heldout_id"), record.get("heldout_sequences"), record.get("scoring_digest", scoring))
            for record in records.values()
        ]
        losses = {
            path: record["heldout_loss"]
            for (path, record), way in zip(records.items(), ways, strict=True)
            if way == ways[0] and record["step"] and record.get("heldout_loss") is not None
        }
        return min(losses, key=losses.__getitem__, default=None)

    def at(self, step: str) -> Path:
        """The checkpoint that RUN@STEP or RUN@best names. One that is set aside counts if no other has its step.

        A checkpoint's own name, with its leading zeros, may stand for the step.
        """
        if step.startswith("0") and step in checkpoint.finished(self.checkpoints):
            return self.checkpoints / step
        set_aside = _whole_records(self.checkpoints / name for name in reversed(self.rollbacks().set_aside))
        steps: dict[int, Path] = {}
        for path, record in (self.records() | set_aside).items():
            steps.setdefault(record["step"], path)
        if found := self.best() if step == "best" else steps.get(int(step)):
            return found
        lacks = "no checkpoint with a held-out loss" if step == "best" else f"no checkpoint of step {step}"
        raise InputError(f"{self.path} has {lacks}. Name one of its steps: {', '.join(map(str, sorted(steps)))}.")

    def records(self, *, newest: int | None = None, known: Records | None = None) -> Records:
        """Of the `saved` checkpoints whose records are whole, or of the `newest` few. The `known` are not reread."""
        paths, known = self.saved()[:newest], known or {}
        found = known | _whole_records(path for path in paths if path not in known)
        return {path: found[path] for path in paths if path in found}

    def load_newest(
        self, load: Callable[[Path], _Loaded], *, set_aside: bool = False, among: list[Path] | None = None
    ) -> _Loaded:
        """`load` of the newest checkpoint that is whole. With `set_aside`, newer ones get the suffix .damaged."""
        damaged: list[Path] = []
        for path in self.saved() if among is None else among:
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


def _whole_records(paths: Iterable[Path]) -> Records:
    def read(path: Path) -> dict[str, Any] | None:
        try:
            return checkpoint.read_record(path)
        except files.DamagedError:
            return None

    return {path: record for path, record in files.read_each(read, paths).items() if record}
