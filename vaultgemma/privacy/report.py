"""The guarantee of a run, as JSON and in words."""

import collections
import dataclasses
import decimal
import math
from collections.abc import Sequence
from typing import Any

from vaultgemma.privacy.ledger import Ledger
from vaultgemma.privacy.lineage import Lineage, Spending
from vaultgemma.privacy.totals import total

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
_STOPPING = "That smaller figure holds only if no stop and no setting was chosen from a result, such as the loss."
_COVERS = (
    "This protects what each {unit} says, and not whether it is in the data: the number of {unit}s is disclosed "
    "exactly, so whoever knows the others can tell."
)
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
_REPLY_TIMES = "What is left of the timing of a silo's replies, once every step does the work of a full batch."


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
    spent, planned = total(lineage.composed(), mechanism.delta, lineage.together)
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
        "own_epsilon": total([own], mechanism.delta).spent,
        "delta": mechanism.delta,
        "unit": mechanism.unit,
        "adjacency": "zero-out",
        "covers": _COVERS.format(unit=mechanism.unit),
        "steps_charged": own.draws,
        "steps_planned": mechanism.steps,
        "mechanism": {"name": _name(mechanism.bands), "bands": mechanism.bands, **dataclasses.asdict(mechanism)},
        "accountant": "privacy loss distributions (dp-accounting)",
        "data_id": own.data_id,
        "earlier_runs": [_summary(run, lineage) for run in earlier],
        "data_sets": _data_sets(lineage),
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
    content = of_lineage(Lineage(lineage.foreign, tuple(alike), together=lineage.together))
    spent, planned = total(lineage.composed(), delta, lineage.together)
    by_silo = {name: _of_silo(lineage.of_silo(name)) for name in {run.silo or "" for run in silos}}
    return content | {
        "epsilon": spent,
        "planned_epsilon": planned,
        "own_epsilon": total(silos, delta, lineage.together).spent,
        "delta": delta,
        "unit": unit,
        "steps_charged": sum(run.draws for run in silos),
        "steps_planned": sum(run.mechanism.steps for run in silos),
        "mechanism": {"name": f"{' or '.join(sorted({_name(run.mechanism.bands) for run in silos}))}, in each silo"},
        "data_id": None,
        "silo": None,
        "silos": [
            _summary(run, lineage) | {"mechanism": dataclasses.asdict(run.mechanism)} | by_silo[run.silo or ""]
            for run in silos
        ],
        "earlier_runs": [_summary(run, lineage) for run in earlier],
        "data_sets": _data_sets(lineage),
        "starting_weights": _about_start(earlier, lineage),
    }


def _of_silo(lineage: Lineage) -> dict[str, Any]:
    """What the silo's own report says. It goes into the entry of each of its runs."""
    content = of_lineage(lineage)
    return {key: content[key] for key in ("epsilon", "planned_epsilon", "private")} | {"total_delta": content["delta"]}


def _data_sets(lineage: Lineage) -> list[dict[str, Any]]:
    """Each protected data set's total, at the delta of its last run."""
    found = []
    for data_id, last in {run.data_id: run for run in lineage.protected()}.items():
        runs, unit, delta = lineage.of_data(data_id), last.mechanism.unit, last.mechanism.delta
        spent, planned = total(runs, delta, lineage.together)
        found.append(
            {"data_id": data_id, "unit": unit, "runs": len(runs), "delta": delta}
            | {"epsilon": spent, "planned_epsilon": planned}
        )
    return found


def _name(bands: int) -> str:
    return f"{'DP-SGD' if bands == 1 else f'BandMF in {bands} bands'} with truncated Poisson sampling"


def _without_guarantee(run: Spending) -> list[str]:
    if run.mechanism.clip_norm is None:
        return ["privacy.enabled is false: this is a baseline with neither clipping nor noise."]
    if total([run], run.mechanism.delta).planned is None:
        return ["The noise is absent, or too little for a finite ε."]
    return []


def _summary(run: Spending, lineage: Lineage) -> dict[str, Any]:
    return {
        "data_id": run.data_id,
        "silo": run.silo,
        "unit": run.mechanism.unit,
        "steps": run.draws,
        "own_epsilon": total([run], run.mechanism.delta).spent,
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


def format_delta(delta: float) -> str:
    """Guarantee: the number shown is never under `delta`."""
    return str(float(decimal.Context(3, decimal.ROUND_CEILING).create_decimal(repr(delta))))


def claim(guarantee: dict[str, Any]) -> str:
    """The headline of a report or of a part of one. It is the planned ε, which no choice of when to stop can undo."""
    if not guarantee.get("private", True):
        return "NOT PRIVATE"
    delta = guarantee.get("total_delta", guarantee["delta"])
    return f"ε = {format_epsilon(guarantee['planned_epsilon'])}, δ = {format_delta(delta)}"


def in_words(report: dict[str, Any]) -> str:
    """The report for a reader, one paragraph per line."""
    mechanism, unit = report["mechanism"], report["unit"]
    steps = f"{report['steps_charged']:,} of {report['steps_planned']:,} steps are charged"
    if not report["private"]:
        reasons = [f"- {reason}" for reason in report["not_private_because"]]
        lines = ["This run is NOT PRIVATE. It has no guarantee, because:", *reasons, f"{steps}."]
        if report["planned_epsilon"] is not None:
            lines.append(f"A private run with these settings would have {claim(report | {'private': True})}.")
        return "\n".join(lines)
    spent = f"{steps}."
    if format_epsilon(report["epsilon"]) != format_epsilon(report["planned_epsilon"]):
        spent = f"{steps}, which have spent ε = {format_epsilon(report['epsilon'])}. {_STOPPING}"
    outside = ["Outside the guarantee:", *(f"- {item}" for item in report["outside_the_guarantee"])]
    if "silos" in report:
        return "\n".join([*_silos_in_words(report), spent, "", *_start_in_words(report), *outside])
    phases = "; then ".join(
        f"{phase['steps']:,} steps with an expected batch of {phase['batch_size']:,}, a cap of "
        f"{phase['max_batch_size'] or mechanism['dataset_size']:,} and noise multiplier {phase['noise_multiplier']}"
        for phase in mechanism["phases"]
    )
    share = (mechanism.get("curves") or {}).get("share")
    curves = f" The training curves take {share} of the clip norm, and are covered too." if share else ""
    return "\n".join(
        [
            f"This run is differentially private with {claim(report)}, for each {unit}.",
            spent,
            "",
            f"Had any one {unit} been blanked (zero-out adjacency), the probability of any set of checkpoints and "
            "held-out losses would be at most e^ε times what it is, plus δ, and the other way round too. "
            f"There are {mechanism['dataset_size']:,} {unit}s. {_COVERS.format(unit=unit)}",
            "",
            f"Mechanism: {mechanism['name']} and clip norm {mechanism['clip_norm']}; {phases}.{curves}",
            "",
            *_start_in_words(report),
            *outside,
        ]
    )


def _silos_in_words(report: dict[str, Any]) -> list[str]:
    by_silo = collections.defaultdict(list)
    for run in report["silos"]:
        by_silo[run["silo"]].append(run)
    return [
        f"This model was trained across silos, by {report['mechanism']['name']}. Each has its own guarantee, under "
        "zero-out adjacency, which counts every run on its data:",
        *(
            f"- {name}: {claim(runs[-1])} for each {runs[-1]['unit']}. After {sum(run['steps'] for run in runs):,} "
            f"steps it has spent ε = {format_epsilon(runs[-1]['epsilon'])}."
            for name, runs in by_silo.items()
        ),
        "",
        _COVERS.format(unit=report["unit"]),
        f"{_SILO} With one {report['unit']} in every silo it is {claim(report)}.",
    ]


def _start_in_words(report: dict[str, Any]) -> list[str]:
    if not (about := report.get("starting_weights")):
        return []
    earlier = [
        f"- {_called(run, 'An earlier run')}, on {run['data']} data: {run['steps']:,} steps, which alone give "
        f"ε = {format_epsilon(run['own_epsilon'])}, δ = {format_delta(run['delta'])} for each {run['unit']}."
        for run in report["earlier_runs"]
    ]
    own = {run["data_id"] for run in report.get("silos", [report])}
    totals = [
        f"- The earlier data {data['data_id']} has {claim(data)} for each {data['unit']}, over every run that may have "
        f"read it. Their steps have spent ε = {format_epsilon(data['epsilon'])}."
        for data in report.get("data_sets", ())
        if data["data_id"] not in own
    ]
    alone = f"- {_called(report, 'This run')} alone has spent ε = {format_epsilon(report['own_epsilon'])}."
    return ["Starting weights:", *(f"- {item}" for item in about), *totals, *earlier, *[alone] * bool(earlier), ""]


def _called(run: dict[str, Any], otherwise: str) -> str:
    return f"The silo {run['silo']}" if run.get("silo") else otherwise
