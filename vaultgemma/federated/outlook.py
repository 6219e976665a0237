"""A dry run of silos: what each would commit to, and the noise that it would face alone, federated and pooled.

It reads only public numbers, writes nothing, and no guarantee rests on it.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from vaultgemma import hosts
from vaultgemma.errors import InputError, check_range
from vaultgemma.federated import fednova, recipe, shared_sum, trainer
from vaultgemma.federated.settings import LocalConfig, SiloConfig
from vaultgemma.privacy import accounting, band_choice, calibration, federation, report, statement
from vaultgemma.privacy.ledger import Ledger
from vaultgemma.privacy.lineage import Lineage
from vaultgemma.privacy.mechanism import Mechanism
from vaultgemma.privacy.options import shared_noise, silos
from vaultgemma.privacy.report import IfHonest
from vaultgemma.privacy.settings import PrivacyConfig
from vaultgemma.train import dry_run
from vaultgemma.train.preflight import Options

_USUAL_OTHERS = 8
_LEAST_EPSILON = 1e-3


@dataclass(frozen=True, kw_only=True)
class Noise:
    """Deviations of the noise in one weight of the mean gradient over a whole run, in clip norms."""

    alone: float
    federated: float
    pooled: float


@dataclass(frozen=True, kw_only=True)
class SiloOutlook(IfHonest):
    is_new: bool
    units: int
    unit: str
    batch_size: int
    local_steps: int
    steps: int
    steps_charged: int
    private: bool
    epsilon: float | None
    planned_epsilon: float | None
    delta: float | None
    share: float  # Of the server's mean.
    noise: Noise

    def lines(self, name: str) -> list[str]:
        claim = statement.claim(self.planned_epsilon, self.delta, private=self.private)
        charged = "" if self.is_new else f", of which {self.steps_charged:,} are charged"
        lines = [
            f"{name}: {claim} for each {self.unit}.{_if_honest(self)}" if self.private else f"{name}: {claim}.",
            f"- {self.units:,} {self.unit}s; {self.steps:,} steps of {self.batch_size:,}{charged}; "
            f"{self.local_steps:,} in a round; {self.share:.0%} of the server's mean.",
        ]
        found = self.noise
        noise = f"- Noise: {found.alone:.3g} alone, {found.federated:.3g} federated, {found.pooled:.3g} pooled."
        if found.alone:
            noise += f" Federated is {found.federated / found.alone:.0%} of alone."
        return [*lines, noise]


@dataclass(frozen=True, kw_only=True)
class Outlook:
    """docs/federation.md explains each field."""

    silos: dict[str, SiloOutlook]
    pooled_epsilon: float | None  # The least of any silo, if honest where they share noise. None without noise.
    notes: list[str]

    def __str__(self) -> str:
        lines = [line for name, silo in self.silos.items() for line in silo.lines(name)]
        pooled = "no noise" if self.pooled_epsilon is None else f"ε = {statement.format_epsilon(self.pooled_epsilon)}"
        meaning = (
            "Noise is the deviation in one weight of the mean gradient over the whole run, in clip norms, if every "
            f"silo spends its budget. Pooled is one run on all the text, with the same compute and {pooled}."
        )
        assumed = statement.assumed(*(silo for silo in self.silos.values() if silo.private))
        return "\n".join([*lines, "", meaning, *assumed, *self.notes, "Nothing was written or spent."])


class Start(NamedTuple):
    ledger: Ledger  # As a start would leave it, in memory alone.
    local_steps: int


class _Party(NamedTuple):
    """A silo, or another that is `scale` times as large and samples at the same rate."""

    mechanism: Mechanism
    size: float  # As it is declared.
    scale: float = 1.0


def of_silo(config: SiloConfig, others: Sequence[int] = (), devices: Sequence[Any] | None = None) -> Outlook:
    """For a silo that knows only its own config, and perhaps the numbers of units that the `others` have."""
    listed = len(config.federation.identities) - 1
    for units in others:
        check_range("each of --others", units, at_least=1, at_most=2**40)
    if others and listed > 0 and len(others) != listed:
        raise InputError(
            f"--others has {len(others)} sizes, and federation.identities {listed} other silos. Give each."
        )
    start, name = at_start(config, devices), config.silo.name
    mechanism, own = start.ledger.plan.mechanism, report.of_lineage(start.ledger.lineage())
    sizes = others or [mechanism.dataset_size] * (listed if listed > 0 else _USUAL_OTHERS)
    parties = {name: _Party(mechanism, config.silo.size or mechanism.dataset_size)}
    parties |= {f"#{at}": _Party(mechanism, size, size / mechanism.dataset_size) for at, size in enumerate(sizes)}
    sized = f"{' and '.join(map(str, others))} units" if others else "this one's size (give theirs with --others)"
    note = f"The {len(sizes)} other silos are taken to have {sized}, and its sampling rate, steps and ε."
    return _outlook({name: start}, {name: vars(own)}, parties, [*own.not_private_because, note], by_noise=True)


def of_all(config: LocalConfig, starts: Mapping[str, Start], known: Lineage) -> Outlook:
    """For a whole federation. `known` is all that its folder has spent, if it has begun."""
    ledgers = {name: start.ledger for name, start in starts.items()}
    own = [dataclasses.replace(ledger.own(), run_id=ledger.own().run_id or name) for name, ledger in ledgers.items()]
    brought = (run for ledger in ledgers.values() for run in ledger.beside.runs)
    runs = silos.with_brought(own, silos.furthest(federation.parts(known)[1], brought))
    together = known.together if any(run.draws for run in runs) else (tuple(run.run_id for run in runs),)
    first = next(iter(ledgers.values())).plan.start
    stated = federation.report_of(federation.joined(first.lineage if first else Lineage(), runs, together))

    parties = {}
    for name, ledger in ledgers.items():
        parties[name] = _Party(
            ledger.plan.mechanism, config.silos[name].silo.size or ledger.plan.mechanism.dataset_size
        )
    totals = {entry.silo or "": vars(entry) | {"delta": entry.total_delta} for entry in stated.silos}
    notes = stated.not_private_because
    if stated.private:
        notes = [f"A person with one unit in every silo would have {stated.claim}.{_if_honest(stated)}"]
    return _outlook(starts, totals, parties, notes, by_noise=config.federation.weighs_by_noise)


def at_start(config: SiloConfig, devices: Sequence[Any] | None) -> Start:
    """Raises what a start of the silo would raise before it compiles."""
    if not config.run.dir:
        raise InputError("run.dir is not set. Pass run.dir=FOLDER.")
    terms = hosts.together(lambda: shared_sum.terms_of(config))
    settings, local_steps = trainer.planned(config, devices)
    options = Options(devices=devices, driver=config.silo.name, shared=terms.shared if terms else None)
    return Start(dry_run.ledger_at_start(settings, options), local_steps)


def _outlook(
    starts: Mapping[str, Start],
    totals: Mapping[str, dict[str, Any]],
    parties: Mapping[str, _Party],
    notes: list[str],
    *,
    by_noise: bool,
) -> Outlook:
    """`totals` has the fields of each silo's report."""
    noises = {name: _noise(party.mechanism) / party.scale for name, party in parties.items()}
    sizes = {name: party.size for name, party in parties.items()}
    if all(party.mechanism.shared for party in parties.values()):  # Each is summed in units of its own deviation.
        shares = fednova.shares({name: 1 / noise for name, noise in noises.items()})
    elif by_noise:
        shares = recipe.shares(sizes, {name: noise**2 for name, noise in noises.items()})
    else:
        shares = fednova.shares(sizes)
    federated = math.hypot(*(shares[name] * noise for name, noise in noises.items()))
    epsilon, pooled = _pooled([*parties.values()])

    found = {}
    for name, (ledger, local_steps) in starts.items():
        mechanism = ledger.plan.mechanism
        found[name] = SiloOutlook(
            **IfHonest.among(totals[name]),
            **{key: totals[name][key] for key in ("private", "epsilon", "planned_epsilon", "delta")},
            is_new=not ledger.entries,
            units=mechanism.dataset_size,
            unit=mechanism.unit,
            batch_size=mechanism.phases[-1].batch_size,
            local_steps=local_steps,
            steps=mechanism.steps,
            steps_charged=ledger.draws_spent,
            share=shares[name],
            noise=Noise(alone=_noise(shared_noise.if_honest(mechanism)), federated=federated, pooled=pooled),
        )
    return Outlook(silos=found, pooled_epsilon=epsilon, notes=notes)


def _if_honest(found: IfHonest) -> str:
    planned = statement.format_epsilon(found.planned_epsilon_if_honest)
    return f" If honest: ε = {planned}." if found.honesty_assumed else ""


def _noise(mechanism: Mechanism) -> float:
    """Banded noise counts by what it leaves in the weights."""
    variance = sum(phase.steps * (phase.noise_multiplier / phase.batch_size) ** 2 for phase in mechanism.phases)
    return math.sqrt(variance) / mechanism.steps * band_choice.noise_left(mechanism.strategy, mechanism.steps)


def _pooled(parties: Sequence[_Party]) -> tuple[float | None, float]:
    """The ε and the noise of one run that keeps every silo's guarantee, in the longest one's steps."""
    plans = [dataclasses.replace(shared_noise.if_honest(party.mechanism), paddings=()) for party in parties]
    if math.isinf(epsilon := min(map(accounting.epsilon, plans))):
        return None, 0.0
    units = round(sum(party.scale * party.mechanism.dataset_size for party in parties))
    read = sum(party.scale * phase.batch_size * phase.steps for party in parties for phase in party.mechanism.phases)
    steps = max(plan.steps for plan in plans)
    config = PrivacyConfig(
        batch_size=min(max(round(read / steps), 1), units),
        steps=steps,
        epsilon=max(epsilon, _LEAST_EPSILON),
        delta=min(plan.delta for plan in plans),
        bands=max(plan.bands for plan in plans),
    )
    return epsilon, _noise(calibration.plan(config, units))
