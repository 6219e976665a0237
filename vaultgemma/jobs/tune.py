"""Choose among a few settings on private data: a cheap trial of each, one private comparison, and then the run.

tune_plan.py settles the cost beforehand, and privacy/options/selection.py says why it holds. docs/tuning.md has more.
"""

import dataclasses
import logging
import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from vaultgemma import config as configs
from vaultgemma import runs
from vaultgemma.checkpoints.folder import RunFolder
from vaultgemma.data import public
from vaultgemma.data.accounts import Accounts
from vaultgemma.data.sequences import Sequences, normal_path
from vaultgemma.errors import DivergedError, InputError
from vaultgemma.evals import scores
from vaultgemma.jobs import tune_plan
from vaultgemma.jobs.tune_plan import Choice, Planner, SearchPlan, Tries, as_overrides
from vaultgemma.privacy import accounting
from vaultgemma.privacy.account import Item, OverBudgetError
from vaultgemma.privacy.mechanism import Mechanism
from vaultgemma.runtime import signals
from vaultgemma.storage import files
from vaultgemma.train import loop, texts, validation
from vaultgemma.train.reserved import Reserved
from vaultgemma.train.settings import RunConfig, TrackingConfig, TrainConfig

_log = logging.getLogger(__name__)
_VERSION = 2
_MOST_SCORED = 16  # Sequences of a validation unit. With all, scoring long units would take longer than training.
Record = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Trial:
    run_dir: str
    settings: Choice
    diverged: bool = False
    loss: float | None = None  # On the validation data, with noise, or else on the held-out text.
    interval: tuple[float, float] | None = None
    votes: float | None = None  # About how many validation units have their lowest loss with this one.


@dataclass(frozen=True, kw_only=True)
class Tuned:
    best: str | None  # The folder of the run with the chosen settings. None until they are chosen.
    settings: Choice | None
    finished: bool
    private: bool
    epsilon: float  # Of the whole search, for whichever unit it costs most.
    run_epsilon: float  # Of the final run alone.
    score_epsilon: float | None  # For the units of data.validation.
    delta: float
    trials: list[Trial]
    cost: str  # In words.


def tune(
    config: str | Path,
    tries: Tries,
    overrides: configs.Overrides = (),
    *,
    dry_run: bool = False,
    devices: Sequence[Any] | None = None,
    stop: threading.Event | None = None,
) -> Tuned:
    """Try each combination of the values, and train with the best, all in run.dir. The same call resumes.

    Args:
        config: A YAML file or a shipped config, for the final run.
        tries: The values of each key, as in {"optimizer.learning_rate": [0.001, 0.01, 0.1]}.
        overrides: Changes to the config, as for `config.load`.
        dry_run: Make the checks and work out the cost, but write and spend nothing.
        devices: By default, all.
        stop: Asks to save and return. By default, SIGTERM and Ctrl-C do.
    """
    chosen = tune_plan.choices(tries, overrides)
    candidates = [configs.load(RunConfig, config, [overrides, as_overrides(choice)]) for choice in chosen]
    search = _Search(candidates, chosen, devices)
    if dry_run:
        return search.result()
    _log.info(search.plan.in_words())
    files.make_private(search.folder)
    refusal = f"Another job is searching in {search.folder}. Stop it, or change run.dir."
    with signals.stop_requests(stop) as stop, files.claimed(search.folder, refusal):
        search.reserve()
        if (outcomes := search.outcomes(stop)) is None:
            return search.result()
        return search.result(outcomes, finished=not stop.is_set() and search.train_best(outcomes, stop))


class _Search:
    """A search, new or begun. Opening it makes every check, and writes nothing."""

    def __init__(self, candidates: list[RunConfig], chosen: list[Choice], devices: Sequence[Any] | None) -> None:
        self._candidates, self._devices = candidates, devices
        self._config = config = candidates[0]
        _check_config(config)
        self.folder = files.stored_path(config.run.dir or "")
        self._plan_file, self._scores_file = self.folder / "search.json", self.folder / "scores.json"
        self._final = self.folder / "run"  # Where `RunFolder.find` looks, so that the search's folder names its model.
        self._trials = [self.folder / "trials" / str(number + 1) for number in range(len(chosen))]

        self._data, heldout = texts.open_data(config.data, completions_only=config.train.loss_on == "completions")
        self._validation = _open_validation(config, self._data)
        judge = {"data.heldout": heldout} if self._validation is None else {}
        asked = tune_plan.request(config, {"data.train": self._data, "data.validation": self._validation} | judge)
        self._is_new, self._is_scored = not self._plan_file.exists(), False
        remake = None
        if self._is_new:
            self._check_empty()
            if self._validation is not None and config.train.init_from:
                validation.check_unseen(runs.read_lineage(config.train.init_from), self._validation)
            planner = Planner(
                [self._run_config(each, self._final) for each in candidates], chosen, asked, self._validation, devices
            )
            self.plan, remake = planner.as_asked(), planner.calibrated_to
        else:
            record = _read(self._plan_file)
            self.plan, self._is_scored = SearchPlan.from_dict(record["plan"]), record["is_scored"]
            self.plan.check_same(chosen, asked, self.folder)
            self._check_unmoved()
        for accounts, work in self._claims():
            accounts.check(work(self.plan), remake and (lambda epsilon, work=work: work(remake(epsilon))))

    def reserve(self) -> None:
        """Guarantee: all of the search is in the accounts, as one choice and within their caps, before any of it."""
        if self._is_new:  # First, or a kill would leave a paid plan that nothing could take up.
            self._write_plan(replace=False)
        for number, (accounts, work) in enumerate(self._claims()):
            try:
                accounts.enter(work(self.plan))
            except OverBudgetError:
                if self._is_new and not number:  # Another job took the budget since the check.
                    files.remove(self._plan_file)
                raise

    def outcomes(self, stop: threading.Event) -> list[Record] | None:
        """How each trial ended and scored, or None after a stop. Guarantee: only one draw of the scores is seen."""
        if not self._is_scored and not self._scores_file.exists():
            ended = []
            for number in range(len(self._trials)):
                if stop.is_set() or (outcome := self._trial(number, stop)) is None:
                    return None
                ended.append(outcome)
            _write(self._scores_file, {"search": self.plan.id, "trials": self._scored(ended)})
        record = _read(self._scores_file)
        if record.get("search") != self.plan.id:
            raise InputError(f"{self._scores_file} belongs to another search. Put back this one's.")
        if not self._is_scored:  # From now on, lost scores are not drawn again.
            self._is_scored = True
            self._write_plan(replace=True)
        return record["trials"]

    def train_best(self, outcomes: list[Record], stop: threading.Event) -> bool:
        """Guarantee: the run's ledger holds the search from its first entry on. Returns whether the run finished."""
        best = _best(outcomes)
        _log.info("The final run takes %s.", " ".join(as_overrides(self.plan.choices[best])))
        search = dataclasses.replace(self.plan.search, trial_ids=tuple(outcome["run_id"] for outcome in outcomes))
        reasons = dict.fromkeys(reason for outcome in outcomes for reason in outcome["not_private"])
        inherited = tuple(f"In a trial of its search: {reason}" for reason in reasons)
        config = self._run_config(self._candidates[best], self._final)
        reserved = dataclasses.replace(
            self._reserved(config, self.plan.run), search=search, validation=self._validation, not_private=inherited
        )
        return loop.train(config, devices=self._devices, stop=stop, reserved=reserved).finished

    def result(self, outcomes: list[Record] | None = None, *, finished: bool = False) -> Tuned:
        plan, trials, reasons = self.plan, [], [*self.plan.not_private]
        for number, (folder, choice) in enumerate(zip(self._trials, plan.choices, strict=True)):
            outcome = outcomes[number] if outcomes else {}
            shown = {name: outcome[name] for name in ("diverged", "loss", "votes") if name in outcome}
            interval = tuple(outcome["interval"]) if "interval" in outcome else None
            trials.append(Trial(run_dir=str(folder), settings=choice, interval=interval, **shown))
            reasons += outcome.get("not_private", [])
        has_run = outcomes is not None and self._has_run()
        return Tuned(
            best=str(self._final) if has_run else None,
            settings=plan.choices[_best(outcomes)] if outcomes else None,
            finished=finished,
            private=not reasons and (not has_run or runs.read_report(self._final)["private"]),
            epsilon=plan.total(),
            run_epsilon=accounting.epsilon(plan.run),
            score_epsilon=accounting.epsilon(plan.search.score) if plan.search.score else None,
            delta=plan.run.delta,
            trials=trials,
            cost=plan.in_words(),
        )

    def _trial(self, number: int, stop: threading.Event) -> Record | None:
        folder, said = self._trials[number], " ".join(as_overrides(self.plan.choices[number]))
        if (ended := folder.with_name(f"{folder.name}.json")).exists():
            return _read(ended)["outcome"]
        _log.info("Trial %d of %d: %s", number + 1, len(self._trials), said)
        config = self._trial_config(self._candidates[number], folder)
        outcome: Record = {"diverged": True, "loss": None}
        try:
            reserved = self._reserved(config, self.plan.search.trial)
            result = loop.train(config, devices=self._devices, stop=stop, reserved=reserved)
            if not result.finished:
                return None
            outcome = {"diverged": False, "loss": result.heldout_loss if self._validation is None else None}
        except DivergedError:
            _log.warning("The trial of %s diverged, and is out.", said)
        run = RunFolder(folder).open_ledger().own()
        outcome |= {"run_id": run.run_id, "not_private": [*run.not_private]}
        _write(ended, {"outcome": outcome})
        return outcome

    def _scored(self, ended: list[Record]) -> list[Record]:
        sound = [number for number, outcome in enumerate(ended) if not outcome["diverged"]]
        if not sound:
            raise DivergedError("Every trial diverged. Search again in another run.dir, with lower learning rates.")
        if self._validation is None or (mechanism := self.plan.search.score) is None:
            return ended
        _log.info("Scoring the trials on data.validation.")
        found = scores.compare_as(
            (runs.read_model(self._trials[number]) for number in sound),
            self._validation,
            validation.accounts_of(self._config, self._validation),
            dataclasses.replace(self._score_item(mechanism), taken_by=self.plan.id),
            completions_only=self._config.train.loss_on == "completions",
            most=_MOST_SCORED,
        )
        for number, score in zip(sound, found, strict=True):
            ended[number] |= {"loss": score.loss, "interval": score.interval, "votes": score.votes}
        return ended

    def _claims(self) -> list[tuple[Accounts, Callable[[SearchPlan], list[Item]]]]:
        """Each set of accounts, and what a plan enters in it."""

        def on_validation(plan: SearchPlan) -> list[Item]:
            score = plan.search.score
            return [dataclasses.replace(self._score_item(score), group=plan.id)] if score else []

        def on_training(plan: SearchPlan) -> list[Item]:
            reasons = tuple(plan.not_private)
            places = [
                *(("trial", folder, plan.search.trial) for folder in self._trials),
                ("run", self._final, plan.run),
            ]
            return [
                Item(kind=kind, name=normal_path(folder), mechanism=mechanism, not_private=reasons, group=plan.id)
                for kind, folder, mechanism in places
            ]

        training = Accounts(self._data, self._config.data.account)
        if self._validation is None:
            return [(training, on_training)]
        scoring = validation.accounts_of(self._config, self._validation)
        # An account takes a group only once, so one that both keep must get all of it at that time.
        if {kept.account.folder for kept in training.kept} & {kept.account.folder for kept in scoring.kept}:
            return [(training, lambda plan: on_training(plan) + on_validation(plan)), (scoring, on_validation)]
        return [(training, on_training), (scoring, on_validation)]

    def _score_item(self, mechanism: Mechanism) -> Item:
        return Item(kind="score", name=validation.name_in_accounts(RunFolder(self.folder)), mechanism=mechanism)

    def _reserved(self, config: RunConfig, mechanism: Mechanism) -> Reserved:
        own = dataclasses.replace(mechanism, clip_norm=config.privacy.clip_norm)
        digest, commits = self.plan.weights_digest, self.plan.commits
        return Reserved(mechanism=own, data_id=self._data.id, weights_digest=digest, commits=commits)

    def _run_config(self, config: RunConfig, folder: Path) -> RunConfig:
        """The search has made the scores that data.validation is for, and all its runs share their public steps."""
        changes: dict[str, Any] = {"run": {"dir": str(folder)}, "data": {"validation": None}}
        changes["train"] = {"validation_epsilon": None}
        if config.data.public:
            changes["public"] = {"dir": config.public.dir or str(self.folder / "public")}
        return _changed(config, changes)

    def _trial_config(self, config: RunConfig, folder: Path) -> RunConfig:
        """Only its end counts, so it is not watched, steered or kept on the way."""
        mechanism = self.plan.search.trial
        *early, last = mechanism.phases
        privacy: dict[str, Any] = {"epsilon": None, "total_epsilon": None}
        privacy |= {"bands": mechanism.bands, "batch_size": last.batch_size}
        privacy |= {"noise_multiplier": last.noise_multiplier, "max_batch_size": last.max_batch_size}
        privacy |= {"early_batch_sizes": tuple(phase.batch_size for phase in early)}
        train = dict.fromkeys(("keep_every", "eval_every", "stop_after", "resume_from", "spike_rise"))
        changes = {"privacy": privacy, "train": train | {"keep_checkpoints": 1, "max_rollbacks": 0}}
        changes |= {"data": {"heldout_sets": ()}, "tracking": vars(TrackingConfig())}
        if self.plan.public_steps:
            changes["public"] = {"steps": self.plan.public_steps}
        return _changed(self._run_config(config, folder), changes)

    def _check_empty(self) -> None:
        if self.folder.is_file() or set(files.entries(self.folder)) - {"lost+found"}:
            raise InputError(f"{self.folder} holds files but no search.json, so it is no search. Change run.dir.")
        files.check_can_create(self._plan_file, "run.dir")

    def _check_unmoved(self) -> None:
        """Guarantee: a copy of a search draws no scores of its own under the original's entry."""
        if normal_path(self.folder) != self.plan.folder and not (self._is_scored and self._has_run()):
            raise InputError(
                f"The search in {self.folder} began in {self.plan.folder}, and what it has paid for is reserved under "
                "that path. Resume it there."
            )

    def _has_run(self) -> bool:
        return bool(files.entries(RunFolder(self._final).ledger))

    def _write_plan(self, *, replace: bool) -> None:
        record: Record = {"plan": dataclasses.asdict(self.plan), "is_scored": self._is_scored}
        record["validation"] = None if self._validation is None else normal_path(self._validation.folder)
        _write(self._plan_file, record, replace=replace)


def validation_of(search: Path) -> str | None:
    """The folder on which the search in this folder scored its trials, if there is one."""
    return _read(search / "search.json").get("validation") if (search / "search.json").exists() else None


def _check_config(config: RunConfig) -> None:
    if not config.run.dir:
        raise InputError("run.dir is not set. Pass run.dir=FOLDER.")
    if not config.privacy.enabled:
        raise InputError("privacy.enabled is false, so there is no ε to save. Run `train` with each setting instead.")
    if config.data.validation is None and config.data.heldout is None:
        raise InputError(
            "The trials need data to be judged on. Set data.validation to a folder from `prepare --validation SHARE "
            "--validation-out DIR`, or data.heldout to public text."
        )
    if config.train.validation_scores != TrainConfig.validation_scores:
        raise InputError("A search scores its trials once, and does not read train.validation_scores. Leave it out.")
    if jax.process_count() > 1:
        raise InputError("A search runs on one host. Start it without the others.")


def _open_validation(config: RunConfig, train: Sequences) -> Sequences | None:
    if (data := validation.open_data(config, train)) is None:
        return None
    if public.is_declared(data):
        raise InputError(f"data.validation ({data.folder}) is declared public. Name it as data.heldout, at no cost.")
    if data.unit != train.unit:
        raise InputError(
            f"data.validation protects each {data.unit} and data.train each {train.unit}, so the search would have no "
            "one ε. Prepare both at once, with `--validation SHARE --validation-out DIR`."
        )
    return data


def _best(outcomes: list[Record]) -> int:
    def badness(number: int) -> tuple[bool, float]:
        outcome = outcomes[number]
        if outcome.get("votes") is not None:
            return False, -outcome["votes"]
        return outcome["diverged"], math.inf if outcome["loss"] is None else outcome["loss"]

    return min(range(len(outcomes)), key=badness)


def _changed(config: RunConfig, changes: dict[str, Any]) -> RunConfig:
    sections = {name: dataclasses.replace(getattr(config, name), **values) for name, values in changes.items()}
    return dataclasses.replace(config, **sections)


def _write(path: Path, record: Record, *, replace: bool = False) -> None:
    try:
        files.write_sealed(path, {"version": _VERSION, **record}, replace=replace)
    except FileExistsError:
        raise InputError(f"Another job has just written {path}, so this one stops. Run one job per search.") from None


def _read(path: Path) -> Record:
    try:
        return files.read_sealed(path, _VERSION)
    except files.DamagedError as error:
        raise InputError(f"{error}. Restore it from a backup, or pay for a new search in another run.dir.") from None
