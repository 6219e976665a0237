"""The guarantee in words. Every figure in it comes from a `Report`."""

from __future__ import annotations

import collections
import decimal
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vaultgemma.privacy.options.terms import SharedNoise
    from vaultgemma.privacy.report import AccountTotal, IfHonest, Report, RunSummary

_PREPARATION = {
    "sequence": "Preparation that works across units, such as deduplication and packing: the guarantee is about the "
    "prepared units, and a document that spans several has a weaker one.",
    "document": "People: one who appears in several documents has the weaker guarantee of that many together.",
    "user": "What one user's text says about another, a person who has several ids, and records that were skipped "
    "because their user could not be read.",
}
_OUTSIDE = (
    "Repeated text: what appears in several units has the weaker guarantee of that many units together.",
    "Other runs on the same people, such as tuning by hand. The data set's total counts those in its account, and "
    "not those on a folder with another account, nor training continued from a copy of the run folder.",
    "The tokenizer's training text and the held-out text, which are declared public.",
    "Timings, such as tokens per second and file times, which vary with the realised batch. Do not publish them.",
    "The hosts' memory and network, which hold the text, the gradients and the secret while the run lasts.",
    "Floating-point effects: the proof is for real numbers, and the code computes with floats.",
)
STOPPING = "That smaller figure holds only if no stop and no setting was chosen from a result, such as the loss."
_COVERS = (
    "This protects what each {unit} says, and not whether it is in the data: the number of {unit}s is disclosed "
    "exactly, so whoever knows the others can tell."
)
_COVERS_PRESENCE = (
    "This protects what each {unit} says, and also whether it is in the data at all: the same holds had it been left "
    "out. The number of {unit}s that is shown includes blank ones, which hide the true number. Any cost is in ε."
)
_COVERS_PARTLY_PADDED = (
    "This protects what each {unit} says, and not whether it is in the data: only some of the runs behind these "
    "weights count blank {unit}s among theirs, and the others disclose their number exactly."
)
PARTLY_PADDED = "Some entries disclose their exact number of units, so the total does not hide who is present."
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
_TOKENIZER = "The tokenizer was trained on the training text"  # Stored ledgers end this sentence in two ways.
PUBLIC_TEXT = "The text of data.public, "  # The page knows that sentence by this, in stored ledgers too.
PRIVATE_TOKENIZER = f"{_TOKENIZER}, which it quotes."
UNSEEN = "No run of vaultgemma lies behind these weights, so nothing here bounds what they reveal of their text."
SILOS = "A person whose text is in several silos bears the composed ε of those silos, which is more than any one's."
OVER_ITS_CAP = "The total is OVER ITS CAP, through work that came before the cap or from another account."
SEVERAL_UNITS = "Its runs protect different units, so the total holds only for text that is one unit in each of them."
OTHER_SEQUENCES = "Its runs read different sets of sequences. Text that spans several in one has a weaker total."
REPLY_TIMES = "What is left of the timing of a silo's replies, once every step does the work of a full batch."
OWN_FILES = (
    "This run's own checkpoints, curves and stored replies, and any export of them, have only the ε that trusts nobody."
)
_TWO_FIGURES = 'A figure "if honest" assumes that {}. The server may be dishonest. Every other figure trusts nobody.'


def format_epsilon(epsilon: float | None) -> str:
    """Guarantee: the number shown is never under `epsilon`."""
    if epsilon is None or math.isinf(epsilon):
        return "∞"
    with decimal.localcontext(rounding=decimal.ROUND_CEILING):
        return f"{decimal.Decimal(repr(float(epsilon))):.3f}"


def format_delta(delta: float) -> str:
    """Guarantee: the number shown is never under `delta`."""
    return str(float(decimal.Context(3, decimal.ROUND_CEILING).create_decimal(repr(delta))))


def claim(planned_epsilon: float | None, delta: float | None, *, private: bool = True) -> str:
    """A headline. It takes the planned ε, which no choice of when to stop can undo."""
    if not private or delta is None:
        return "NOT PRIVATE"
    return f"ε = {format_epsilon(planned_epsilon)}, δ = {format_delta(delta)}"


def honesty(terms: SharedNoise) -> str:
    """What the ε if honest assumes, as a clause."""
    most = terms.least_cohort - terms.honest_silos
    dishonest = f"at most {most} of the {terms.silos} silos {'is' if most == 1 else 'are'} dishonest"
    return (
        f"{dishonest if most else f'all {terms.silos} silos are honest'}, so that every sum holds the noise of "
        f"{terms.honest_silos} or more, and that no honest silo's own folder gets out"
    )


def if_honest(found: IfHonest, opening: str = "If honest:") -> list[str]:
    """A sentence, if noise was shared. A text that has one must also have what is `assumed`."""
    if found.honesty_assumed is None:
        return []
    planned, charged = format_epsilon(found.planned_epsilon_if_honest), format_epsilon(found.epsilon_if_honest)
    return [f"{opening} ε = {planned}{'' if planned == charged else f' ({charged} spent)'}."]


def assumed(*figures: IfHonest) -> list[str]:
    """A sentence, if any of them has an ε if honest."""
    clauses = dict.fromkeys(found.honesty_assumed for found in figures if found.honesty_assumed)
    return [_TWO_FIGURES.format("; and that ".join(clauses))] if clauses else []


def covers(unit: str | None, padded: Sequence[bool] = ()) -> str:
    """`padded` says of each run that counts whether blanks hide the number of its units."""
    if not any(padded):
        return _COVERS.format(unit=unit)
    return (_COVERS_PRESENCE if all(padded) else _COVERS_PARTLY_PADDED).format(unit=unit)


def outside_the_guarantee(unit: str) -> list[str]:
    return [_PREPARATION.get(unit, _PREPARATION["sequence"]), *_OUTSIDE]


def is_about_tokenizer(reason: str) -> bool:
    return reason.startswith(_TOKENIZER)


def public_text(name: str, ids: Sequence[str]) -> str:
    return (
        f"{PUBLIC_TEXT}{name!r} ({', '.join(ids)}), which is declared public. The weights were trained on "
        "it without noise and may quote it, even where it is in the private data too."
    )


def about_starting_weights(foreign: Sequence[str], earlier: Sequence[RunSummary], unit: str) -> list[str]:
    sentences = [_FOREIGN.format(names=" and ".join(foreign))] if foreign else []
    for kind, count in collections.Counter(run.data for run in earlier).items():
        runs = "the run" if count == 1 else f"the {count} runs"
        sentences.append(_EARLIER[kind].format(runs=runs, unit=unit))
    return sentences


def in_words(report: Report) -> str:
    """One paragraph on each line."""
    if report.mechanism is None:
        return f"This model is NOT PRIVATE, and has NO GUARANTEE. {UNSEEN}"
    if not report.private:
        return _not_private(report)
    unit, mechanism = report.unit, report.mechanism
    phases = "; then ".join(
        f"{phase['steps']:,} steps with an expected batch of {phase['batch_size']:,}, a cap of "
        f"{phase['max_batch_size'] or mechanism['dataset_size']:,} and noise multiplier {phase['noise_multiplier']}"
        for phase in mechanism["phases"]
    )
    method = f"Mechanism: {mechanism['name']} and clip norm {mechanism['clip_norm']}; {phases}."
    if curves := mechanism.get("curves"):
        method += f" The training curves take {curves['share']} of the clip norm, and are covered too."
    meaning = (
        f"Had any one {unit} been blanked (zero-out adjacency), the probability of any set of checkpoints and "
        "held-out losses would be at most e^ε times what it is, plus δ, and the other way round too. "
        f"There are {mechanism['dataset_size']:,} {unit}s. {report.covers or covers(unit)}"
    )
    if report.sources:
        meaning += f" The data is a mix, and this is a run on each of its sources: {', '.join(report.sources)}."
    headline = f"This run is differentially private with {report.claim}, for each {unit}."
    own_data = {report.data_id, *report.sources}
    opening = [headline, spent(report), *_about_sharing(report), *about_search(report), *totals(report)]
    opening += assumed(report, *report.data_sets, *report.accounts)
    return "\n".join([*opening, "", meaning, "", method, "", *limits(report, own_data)])


def spent(report: Report) -> str:
    if format_epsilon(report.epsilon) == format_epsilon(report.planned_epsilon):
        return f"{_steps(report)}."
    return f"{_steps(report)}, which have spent ε = {format_epsilon(report.epsilon)}. {STOPPING}"


def _about_sharing(report: Report) -> list[str]:
    if not (report.mechanism or {}).get("shared"):
        return if_honest(report, "Silos behind the starting weights shared their noise. If honest:")
    sums = f"For a {report.unit} that is in no other silo, the federation's model and all that the server sees have"
    return [" ".join([*if_honest(report, f"This silo shares its noise. {sums}, if honest,"), OWN_FILES])]


def about_search(report: Report) -> list[str]:
    """A line, if a search chose the run's settings."""
    if (search := report.search) is None:
        return []
    sentences = [
        f"A search of {search.trials} trials chose its {' and '.join(search.keys)}, and ε counts all of that search.",
        f"This run alone has spent ε = {format_epsilon(report.own_epsilon)}, and its plan with the trials has "
        f"{format_epsilon(search.training_epsilon)}.",
    ]
    if search.validation_epsilon is not None:
        whose = "which were set aside and never trained on" if search.is_split else "which may have been trained on too"
        cost = format_epsilon(search.validation_epsilon)
        sentences.append(f"The scores that decided have ε = {cost} for the validation {report.unit}s, {whose}.")
    return [" ".join(sentences)]


def totals(report: Report) -> list[str]:
    """A line for the account of each private data set that the run read."""
    several = len(report.accounts) > 1
    return [total(found, f"The data set {found.data_id}" if several else "The data set") for found in report.accounts]


def total(found: AccountTotal, subject: str) -> str:
    entries = "one entry" if found.entries == 1 else f"{found.entries:,} entries"
    if not found.entries:
        sentences = [f"{subject} has spent nothing."]
    elif found.planned_epsilon is None:
        sentences = [f"{subject} has NO FINITE TOTAL over the {entries} in its account."]
    else:
        stated = claim(found.planned_epsilon, found.delta)
        sentences = [f"{subject} has a total of {stated}, for each {found.unit}, over the {entries} in its account."]
        if format_epsilon(found.epsilon) != format_epsilon(found.planned_epsilon):
            sentences.append(f"Had all been planned beforehand, it would be {format_epsilon(found.epsilon)}.")
        if found.honesty_assumed:
            sentences.append(f"If honest, the total is ε = {format_epsilon(found.planned_epsilon_if_honest)}.")
    if found.budget is not None:
        counts = ", which is held against the total that trusts nobody" if found.honesty_assumed else ""
        sentences.append(f"Its cap is ε = {found.budget:g}{counts}.")
    return " ".join([*sentences, *found.notes])


def without_exposing(exposing: int, entries: int, rest: float | None) -> str:
    said = "One entry has no guarantee" if exposing == 1 else f"{exposing:,} entries have no guarantee"
    if exposing == entries or rest is None:
        return f"{said}."
    return f"{said}. If nobody saw or used what came of that, the others have a total of ε = {format_epsilon(rest)}."


def limits(report: Report, own_data: set[str | None]) -> list[str]:
    """The closing lines: the starting weights, with a total for all but `own_data`, and what lies outside."""
    about = list(report.starting_weights)
    for data in report.data_sets:
        if data.data_id not in own_data:
            in_all = (
                f"The earlier data {data.data_id} has {claim(data.planned_epsilon, data.delta)} for each {data.unit}, "
                f"over every run that may have read it. Their steps have spent ε = {format_epsilon(data.epsilon)}."
            )
            about.append(" ".join([in_all, *if_honest(data)]))
    for run in report.earlier_runs:
        honest = run.own_epsilon_if_honest
        about.append(
            f"{_called(run.silo, 'An earlier run')}, on {run.data} data: {run.steps:,} steps, which alone give "
            f"{claim(run.own_epsilon, run.delta)} for each {run.unit}."
            + ("" if honest is None else f" If honest: ε = {format_epsilon(honest)}.")
        )
    if report.earlier_runs:
        about.append(f"{_called(report.silo, 'This run')} alone has spent ε = {format_epsilon(report.own_epsilon)}.")
    lines = ["Starting weights:", *_listed(about), ""] if about else []
    return [*lines, "Outside the guarantee:", *_listed(report.outside_the_guarantee)]


def _not_private(report: Report) -> str:
    lines = ["This run is NOT PRIVATE. It has no guarantee, because:", *_listed(report.not_private_because)]
    lines.append(f"{_steps(report)}.")
    if report.planned_epsilon is not None:
        lines.append(f"A private run with these settings would have {claim(report.planned_epsilon, report.delta)}.")
    return "\n".join(lines)


def _steps(report: Report) -> str:
    return f"{report.steps_charged:,} of {report.steps_planned:,} steps are charged"


def _called(silo: str | None, otherwise: str) -> str:
    return f"The silo {silo}" if silo else otherwise


def _listed(items: Sequence[str]) -> list[str]:
    return [f"- {item}" for item in items]
