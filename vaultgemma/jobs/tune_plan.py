"""What a search settles before it spends anything: its candidates, their mechanisms, and the cost of it all."""

import dataclasses
import functools
import itertools
import json
import logging
import math
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from vaultgemma import config as configs
from vaultgemma.data import public
from vaultgemma.data.sequences import Sequences, normal_path
from vaultgemma.data.validation import are_two_parts
from vaultgemma.errors import InputError
from vaultgemma.model.settings import with_unset
from vaultgemma.privacy import accounting, headroom, lineage
from vaultgemma.privacy.mechanism import Mechanism
from vaultgemma.privacy.options import selection
from vaultgemma.privacy.statement import claim, format_epsilon
from vaultgemma.train import plans, preflight, scoring
from vaultgemma.train.settings import ResolvedConfig, RunConfig, check_unchanged

_log = logging.getLogger(__name__)
Tries = Mapping[str, Iterable[Any]]  # Values, by dotted key.
Choice = dict[str, str]  # One of those values for each key, as on the command line.
_MOST_TRIALS = 32
_SCORE_IF_COMPOSED = 0.5  # Of the run's ε, where a unit may bear both the score and the training.

# These change what is learnt, and no loss distribution.
_SECTIONS = ("optimizer", "model", "public")
_KEYS = ("privacy.clip_norm", "data.sequences_per_unit", "train.seed")
_ONLY_SPEED = (
    *(f"model.{name}" for name in ("dtype", "scan_layers", "remat", "attention", "max_logits")),
    *("public.dir", "public.checkpoint_every"),
)
# Beside those and the section privacy, a change of these would make the trials unlike.
_KEPT = ("train.loss_on", "train.loss", "train.earlier_data", "train.heldout_sequences", "train.validation_epsilon")


def choices(tries: Tries, overrides: configs.Overrides) -> list[Choice]:
    """Every combination of the values. Guarantee: no key is among them that a mechanism's ε depends on."""
    given = {override.partition("=")[0] for override in configs.described(overrides)}
    values = {}
    for key, listed in tries.items():
        _check_key(key)
        if key in given:
            raise InputError(f"{key} is both set and tried. Leave out one of the two.")
        if isinstance(listed, str) or not isinstance(listed, Iterable):
            raise InputError(f"{key} needs a list of values to try, such as [0.001, 0.01].")
        values[key] = ["null" if value is None else str(value) for value in listed]
    count = math.prod(map(len, values.values()))
    if not 2 <= count <= _MOST_TRIALS:
        raise InputError(
            f"--try gives {count:,} combination{'' if count == 1 else 's'} of values, and a search takes 2 to "
            f"{_MOST_TRIALS}. Write it as --try optimizer.learning_rate=0.001,0.01,0.1."
        )
    return [dict(zip(values, chosen, strict=True)) for chosen in itertools.product(*values.values())]


def as_overrides(choice: Choice) -> list[str]:
    return [f"{key}={value}" for key, value in choice.items()]


def _can_be_tried(key: str) -> bool:
    return (key.partition(".")[0] in _SECTIONS or key in _KEYS) and key not in _ONLY_SPEED


def _check_key(key: str) -> None:
    if _can_be_tried(key):
        return
    cause = "it is no setting of how the model learns"
    if key.startswith("privacy."):
        cause = "every run's ε is fixed before any result. `vaultgemma plan` chooses it, and spends no privacy"
    elif key in _ONLY_SPEED:
        cause = "it is a matter of speed, which `vaultgemma bench` measures free"
    sections = ", ".join(f"{section}.*" for section in _SECTIONS)
    raise InputError(f"{key} cannot be tried: {cause}. The keys that can are {sections}, {', '.join(_KEYS)}.")


def request(config: RunConfig, folders: dict[str, Sequences | None]) -> dict[str, dict[str, Any]]:
    """By section, what may not change while a search lasts. Folders go by their ids, and so may move."""
    kept: dict[str, dict[str, Any]] = {}
    for section, settings in dataclasses.asdict(config).items():
        for name, value in settings.items():
            if section == "privacy" or f"{section}.{name}" in _KEPT or _can_be_tried(f"{section}.{name}"):
                kept.setdefault(section, {})[name] = value
    kept["ids"] = {key: None if data is None else data.id for key, data in folders.items()}
    return json.loads(json.dumps(kept))


@dataclass(frozen=True, kw_only=True)
class SearchPlan:
    """The content of search.json. Guarantee: it is fixed before the first trial, and so follows from no result."""

    id: str
    folder: str  # The accounts know the places of its runs by their paths.
    not_private: list[str]
    choices: list[Choice]
    request: dict[str, dict[str, Any]]
    weights_digest: str | None
    commits: dict[str, str]  # Of starting weights from the hub, by their name.
    public_steps: int | None  # By default they would follow the batch size, which the trials lower.
    run: Mechanism
    search: selection.Search  # With stand-ins for the ids of its trials.

    @classmethod
    def from_dict(cls, record: dict[str, Any]) -> Self:
        """The inverse of `dataclasses.asdict`."""
        run, search = Mechanism.from_dict(record["run"]), selection.Search.from_dict(record["search"])
        return cls(**{"commits": {}, **record, "run": run, "search": search})

    def check_same(self, chosen: list[Choice], asked: dict[str, dict[str, Any]], folder: Path) -> None:
        advice = "choose another run.dir for a new search, which pays again"
        if [as_overrides(choice) for choice in chosen] != [as_overrides(choice) for choice in self.choices]:
            values = {key: dict.fromkeys(choice[key] for choice in self.choices) for key in self.search.keys}
            began = " ".join(f"--try {key}={','.join(listed)}" for key, listed in values.items())
            raise InputError(f"The search in {folder} tries other values. Resume with {began}, or {advice}.")
        for key, data_id in self.request["ids"].items():
            if asked["ids"].get(key) != data_id:
                fix = f"Name the folder whose id is {data_id}" if data_id else f"Set {key}=null"
                raise InputError(f"{key} is not what the search in {folder} began with. {fix}, or {advice}.")
        for section, recorded in self.request.items():
            check_unchanged(section, with_unset(recorded) if section == "model" else recorded, asked[section], advice)

    def total(self, earlier: Sequence[lineage.Spending] = (), together: Sequence[tuple[str, ...]] = ()) -> float:
        """The ε of the whole search, after these runs."""
        own = lineage.Spending(run_id="", mechanism=self.run, draws=0, data_id="", search=self.search)
        found = lineage.total([*earlier, own], self.run.delta, together).planned
        return math.inf if found is None else found

    def in_words(self) -> str:
        search, unit = self.search, self.run.unit
        phase = search.trial.phases[-1]
        lines = [
            f"{len(self.choices)} trials of {self.run.steps:,} steps, with an expected batch of {phase.batch_size:,} "
            f"and noise multiplier {phase.noise_multiplier}, choose the settings of one run with ε = "
            f"{format_epsilon(accounting.epsilon(self.run))}."
        ]
        if search.score is None:
            lines.append("They are judged on data.heldout, which is public and costs nothing.")
        else:
            score = f"Scoring them on data.validation costs ε = {format_epsilon(accounting.epsilon(search.score))}"
            if search.is_split:
                lines.append(f"{score}, for other {unit}s than those that are trained on.")
            else:
                lines.append(
                    f"{score}. That is added, since only `prepare --validation` shows that no {unit} is in both."
                )
        return " ".join([*lines, f"The whole search costs {claim(self.total(), self.run.delta)}, for each {unit}."])


class Planner:
    """Plans a new search, for the ε that its config asks for or for another. It writes nothing."""

    def __init__(
        self,
        candidates: Sequence[RunConfig],
        chosen: list[Choice],
        asked: dict[str, dict[str, Any]],
        validation: Sequences | None,
        devices: Sequence[Any] | None,
    ) -> None:
        """Each candidate is the config of the final run, were it chosen. Whatever `train` would refuse is refused."""
        self._chosen, self._asked, self._validation = chosen, asked, validation
        self._score_epsilon = asked["train"]["validation_epsilon"]
        resolved: list[ResolvedConfig] = []
        bands, public_steps = [], set()
        for config in candidates:
            self._found = found = preflight.examine(config, preflight.Options(steered=True))
            if found.config in resolved:
                twins = (" ".join(as_overrides(chosen[at])) for at in (resolved.index(found.config), len(resolved)))
                raise InputError(
                    f"{' and '.join(twins)} give the same run. Try different values, of a key that neither the data "
                    "nor train.init_from fixes."
                )
            resolved.append(found.config)
            bands.append(plans.most_bands(found, preflight.fit_devices(found.config, devices)))
            public_steps.add(found.public.mechanism.steps if found.public else None)
        self._most_bands = min(bands)
        self._public_steps = public_steps.pop() if len(public_steps) == 1 else None
        self.at = functools.cache(self._at)

    def as_asked(self) -> SearchPlan:
        """Guarantee: privacy.total_epsilon limits the chosen run's claim, with the search and any runs before it."""
        privacy, before = self._found.config.privacy, self._found.origin.start
        if (limit := privacy.total_epsilon) is None:
            return self.at(privacy.epsilon)
        behind = before.lineage if before and before.earlier_data == "overlapping" else lineage.Lineage()

        def total_at(epsilon: float) -> float:
            return self.at(epsilon).total(behind.sharing(self._found.data.ids), behind.together)

        most = min(limit, privacy.epsilon or limit)
        epsilon = most if total_at(most) <= limit else None
        if epsilon is None and privacy.noise_multiplier is None:
            epsilon = headroom.largest_epsilon(total_at, limit, 0, most)
        if epsilon is None:
            raise InputError(
                f"privacy.total_epsilon={limit} is too little for this search and any runs behind train.init_from. "
                "Raise it, or set privacy.noise_multiplier and train.validation_epsilon to null."
            )
        _log.info("privacy.total_epsilon limits the whole search, and leaves the final run ε = %g.", epsilon)
        return self.at(epsilon)

    def calibrated_to(self, epsilon: float) -> SearchPlan:
        """Even if the config gives a noise multiplier."""
        return self.at(epsilon, noise_multiplier=None)

    def _at(self, epsilon: float | None, **changes: Any) -> SearchPlan:
        found, validation = self._found, self._validation
        privacy = dataclasses.replace(found.config.privacy, epsilon=epsilon, total_epsilon=None, **changes)
        found = dataclasses.replace(found, config=dataclasses.replace(found.config, privacy=privacy))
        run = plans.new_plan(found, most_bands=self._most_bands).mechanism
        if math.isinf(own := accounting.epsilon(run)):
            raise InputError("privacy.noise_multiplier is too low for a finite ε, which a search needs. Raise it.")
        search = selection.Search(
            keys=tuple(self._chosen[0]),
            trial=selection.trial_for(run, len(self._chosen)),
            trial_ids=("",) * len(self._chosen),
        )
        if validation is not None:
            is_split = _is_split(found.data, validation)
            usual = own if is_split else _SCORE_IF_COMPOSED * own
            score = scoring.mechanism_for(validation, self._score_epsilon or usual, _score_delta(run, validation))
            search = dataclasses.replace(
                search, score=score, validation_ids=tuple(sorted(validation.ids)), is_split=is_split
            )
        return SearchPlan(
            id=secrets.token_hex(16),
            folder=normal_path(found.folder.path.parent),
            not_private=found.not_private,
            choices=self._chosen,
            request=self._asked,
            weights_digest=found.origin.start.weights_digest if found.origin.start else None,
            commits=found.origin.commits,
            public_steps=self._public_steps,
            run=run,
            search=search,
        )


def _is_split(train: Sequences, validation: Sequences) -> bool:
    """Guarantee: true only if no unit of the validation data can be in any private part of the training data."""
    private = [source for source in train.sources if not public.is_public(source)]
    return all(are_two_parts(ours.manifest, theirs.manifest) for ours in private for theirs in validation.sources)


def _score_delta(run: Mechanism, validation: Sequences) -> float:
    return min(run.delta, 1e-2, 10 / validation.units)
