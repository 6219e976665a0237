"""The guarantee of a run, as JSON and in words."""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from vaultgemma.privacy.ledger import Ledger
from vaultgemma.privacy.lineage import Lineage, Spending

_VERSION = 1
_PREPARATION = {
    "sequence": "Preparation that works across units, such as deduplication and packing: the guarantee is about the "
    "prepared units, and a document that spans several has a weaker one.",
    "document": "People: one who appears in several documents has the weaker guarantee of that many together.",
    "user": "What one user's text says about another, a person who has several ids, and records that were skipped "
    "because their user could not be read.",
}
_OUTSIDE = (
    "Repeated text: what appears in several units has the weaker guarantee of that many units together.",
    "Tuning runs, other runs on the same text, and training continued from a copy of the run folder: each spends "
    "privacy that this ledger does not see.",
    "The tokenizer's training text and the held-out text, which are declared public.",
    "Timings, such as tokens per second and file times, which vary with the realised batch. Do not publish them.",
    "The hosts' memory and network, which hold the text, the gradients and the secret while the run lasts.",
    "Floating-point effects: the proof is for real numbers, and the code computes with floats.",
)
_STOPPING = "If the choice to stop early looked at any result, the planned ε applies, not the spent one."
_FOREIGN = (
    "The starting weights descend from {names}, whose training no ledger here saw. They may reveal the text that they "
    "were trained on, even where that text is in this run's data too."
)
_EARLIER = {
    "overlapping": "ε is composed with {runs} behind the starting weights. It holds for text that is one {unit} in "
    "each run; text that one of them cut into several has the weaker guarantee of that many together.",
    "disjoint": "The data of {runs} behind the starting weights is declared disjoint from this run's, and nothing "
    "checks that. The weights reveal that data as far as those runs' own ε allows.",
    "public": "The data of {runs} behind the starting weights is declared public, and nothing checks that.",
}
_SILO = "A person whose text is in several silos bears the composed ε of those silos, which is more than any one's."
_REPLY_TIMES = "When a silo's replies reach the server, which varies with the realised batches; see silo.round_seconds."


def build(ledger: Ledger) -> dict[str, Any]:
    """The content of privacy.json. Guarantee: computed from the ledger alone."""
    return of_lineage(ledger.lineage())


def anticipate(ledger: Ledger, draws: int) -> None:
    """Do the accounting for a charge that is about to be made, so that `build` is quick after it."""
    *earlier, own = (lineage := ledger.lineage()).runs
    of_lineage(dataclasses.replace(lineage, runs=(*earlier, dataclasses.replace(own, draws=draws))))


def of_lineage(lineage: Lineage) -> dict[str, Any]:
    """The guarantee that weights give the units of the last run behind them. An infinite epsilon is written as null.

    Guarantee: epsilon is composed over every run that such a unit may have been in. `private` is true only if it is
    finite and no start of any run broke a rule.
    """
    if lineage.side_by_side:
        return _of_federation(lineage)
    *earlier, own = lineage.runs
    mechanism = own.mechanism
    spent, planned = _epsilons(lineage.composed(), mechanism.delta)
    reasons = [*own.not_private, *_without_guarantee(own)]
    for run in earlier:
        inherited = [*run.not_private, *(_without_guarantee(run) if run in lineage.protected() else [])]
        place = f"the silo {run.silo}" if run.silo else "an earlier run behind the starting weights"
        reasons += (f"In {place}: {reason}" for reason in inherited)
    if len(units := {run.mechanism.unit for run in lineage.composed()}) > 1:
        reasons.append(f"Its runs protect different units ({', '.join(sorted(units))}), so they do not compose.")
    if planned is None and not reasons:
        reasons.append("Together with the earlier runs, the noise is too little for a finite ε.")
    return {
        "version": _VERSION,
        "private": not reasons,
        "not_private_because": reasons,
        "epsilon": spent,
        "planned_epsilon": planned,
        "own_epsilon": _epsilons((own,), mechanism.delta)[0],
        "delta": mechanism.delta,
        "unit": mechanism.unit,
        "adjacency": "zero-out",
        "steps_charged": own.draws,
        "steps_planned": mechanism.steps,
        "mechanism": {"name": _name(mechanism.bands), "bands": mechanism.bands, **dataclasses.asdict(mechanism)},
        "accountant": "privacy loss distributions (dp-accounting)",
        "data_id": own.data_id,
        "earlier_runs": [_summary(run, lineage) for run in earlier],
        "starting_weights": _about_start(earlier, lineage) + [_SILO] * any(run.silo for run in lineage.runs),
        "stopping": _STOPPING,
        "silo": own.silo,
        "outside_the_guarantee": [
            _PREPARATION.get(mechanism.unit, _PREPARATION["sequence"]),
            *_OUTSIDE,
            *[_REPLY_TIMES] * any(run.silo for run in lineage.runs),
        ],
    }


def _of_federation(lineage: Lineage) -> dict[str, Any]:
    """Guarantee: epsilon is for a person who has one unit in every silo, whatever each silo takes for a unit."""
    earlier, silos = lineage.runs[: -lineage.side_by_side], lineage.runs[-lineage.side_by_side :]
    unit = " or ".join(sorted({run.mechanism.unit for run in lineage.composed()}))
    delta = max(run.mechanism.delta for run in silos)
    alike = [dataclasses.replace(run, mechanism=dataclasses.replace(run.mechanism, unit=unit)) for run in lineage.runs]
    content = of_lineage(Lineage(lineage.foreign, tuple(alike)))
    spent, planned = _epsilons(lineage.composed(), delta)
    return content | {
        "epsilon": spent,
        "planned_epsilon": planned,
        "own_epsilon": _epsilons(silos, delta)[0],
        "delta": delta,
        "steps_charged": sum(run.draws for run in silos),
        "steps_planned": sum(run.mechanism.steps for run in silos),
        "mechanism": {"name": f"{' or '.join(sorted({_name(run.mechanism.bands) for run in silos}))}, in each silo"},
        "data_id": None,
        "silo": None,
        "silos": [_summary(run, lineage) | {"mechanism": dataclasses.asdict(run.mechanism)} for run in silos],
        "earlier_runs": [_summary(run, lineage) for run in earlier],
        "starting_weights": _about_start(earlier, lineage),
    }


def _name(bands: int) -> str:
    return f"{'DP-SGD' if bands == 1 else f'BandMF in {bands} bands'} with truncated Poisson sampling"


def _epsilons(runs: tuple[Spending, ...], delta: float) -> tuple[float | None, float | None]:
    """Spent, and with every run's whole plan."""
    from vaultgemma.privacy import accounting  # Late: it takes a second, and opening a model needs no ε.

    planned = accounting.composed([(run.mechanism, run.mechanism.steps) for run in runs], delta)
    if math.isinf(planned):
        return None, None
    return accounting.composed([(run.mechanism, run.draws) for run in runs], delta), planned


def _without_guarantee(run: Spending) -> list[str]:
    if run.mechanism.clip_norm is None:
        return ["privacy.enabled is false: this is a baseline with neither clipping nor noise."]
    if _epsilons((run,), run.mechanism.delta)[1] is None:
        return ["The noise is absent, or too little for a finite ε."]
    return []


def _summary(run: Spending, lineage: Lineage) -> dict[str, Any]:
    return {
        "data_id": run.data_id,
        "silo": run.silo,
        "unit": run.mechanism.unit,
        "steps": run.draws,
        "own_epsilon": _epsilons((run,), run.mechanism.delta)[0],
        "delta": run.mechanism.delta,
        "data": "overlapping" if run in lineage.composed() else "disjoint" if run in lineage.protected() else "public",
    }


def _about_start(earlier: Sequence[Spending], lineage: Lineage) -> list[str]:
    own = lineage.runs[-1]
    kinds = collections.Counter(_summary(run, lineage)["data"] for run in earlier)
    return [
        *([_FOREIGN.format(names=" and ".join(lineage.foreign))] if lineage.foreign else []),
        *(
            _EARLIER[kind].format(runs="the run" if count == 1 else f"the {count} runs", unit=own.mechanism.unit)
            for kind, count in kinds.items()
        ),
    ]


def format_epsilon(epsilon: float | None) -> str:
    """Guarantee: the number shown is never under `epsilon`."""
    from vaultgemma.privacy import accounting

    return "∞" if epsilon is None or math.isinf(epsilon) else f"{accounting.round_up(epsilon, 3):.3f}"


def in_words(report: dict[str, Any]) -> str:
    """The report for a reader, one paragraph per line."""
    mechanism, unit, delta = report["mechanism"], report["unit"], report["delta"]
    spent = format_epsilon(report["epsilon"])
    steps = f"{report['steps_charged']:,} of {report['steps_planned']:,} steps are charged"
    if not report["private"]:
        reasons = [f"- {reason}" for reason in report["not_private_because"]]
        nominal = [f"A private run with these settings would have ε = {spent}, δ = {delta}."] * (spent != "∞")
        return "\n".join(["This run is NOT PRIVATE. It has no guarantee, because:", *reasons, f"{steps}.", *nominal])
    outside = ["Outside the guarantee:", *(f"- {item}" for item in report["outside_the_guarantee"])]
    if "silos" in report:
        return "\n".join([*_silos_in_words(report), "", *_start_in_words(report), *outside])
    phases = "; then ".join(
        f"{phase['steps']:,} steps with an expected batch of {phase['batch_size']:,}, a cap of "
        f"{phase['max_batch_size'] or mechanism['dataset_size']:,} and noise multiplier {phase['noise_multiplier']}"
        for phase in mechanism["phases"]
    )
    share = (mechanism.get("curves") or {}).get("share")
    curves = f" The training curves take {share} of the clip norm, and are covered too." if share else ""
    return "\n".join(
        [
            f"This run is differentially private with ε = {spent}, δ = {delta}, for each {unit}.",
            f"{steps}; the whole plan spends ε = {format_epsilon(report['planned_epsilon'])}. {report['stopping']}",
            "",
            f"Had any one {unit} been blanked (zero-out adjacency), the probability of any set of checkpoints and "
            "held-out losses would be at most e^ε times what it is, plus δ, and the other way round too. "
            f"The number of {unit}s, {mechanism['dataset_size']:,}, is disclosed.",
            "",
            f"Mechanism: {mechanism['name']} and clip norm {mechanism['clip_norm']}; {phases}.{curves}",
            "",
            *_start_in_words(report),
            *outside,
        ]
    )


def _silos_in_words(report: dict[str, Any]) -> list[str]:
    return [
        f"This model was trained across silos, by {report['mechanism']['name']}. Each has its own guarantee, "
        "under zero-out adjacency, and discloses its number of units:",
        *(
            f"- {run['silo']}: ε = {format_epsilon(run['own_epsilon'])}, δ = {run['delta']} for each {run['unit']}, "
            f"after {run['steps']:,} steps."
            for run in report["silos"]
        ),
        "",
        f"{_SILO} With one {report['unit']} in every silo it is ε = {format_epsilon(report['epsilon'])}, "
        f"δ = {report['delta']}, and the whole plans spend ε = {format_epsilon(report['planned_epsilon'])}. "
        f"{report['stopping']}",
    ]


def _start_in_words(report: dict[str, Any]) -> list[str]:
    if not (about := report.get("starting_weights")):
        return []
    earlier = [
        f"- {_called(run, 'An earlier run')}, on {run['data']} data: {run['steps']:,} steps, which alone give "
        f"ε = {format_epsilon(run['own_epsilon'])}, δ = {run['delta']} for each {run['unit']}."
        for run in report["earlier_runs"]
    ]
    alone = f"- {_called(report, 'This run')} alone has spent ε = {format_epsilon(report['own_epsilon'])}."
    return ["Starting weights:", *(f"- {item}" for item in about), *earlier, *[alone] * bool(earlier), ""]


def _called(run: dict[str, Any], otherwise: str) -> str:
    return f"The silo {run['silo']}" if run.get("silo") else otherwise
