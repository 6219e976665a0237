"""The guarantee as one page that a privacy officer can read and sign. Its words are in page.html.

Every figure comes from a `Report` or from its attacker's curve, and is rounded to the attacker's advantage.
"""

import math
from dataclasses import dataclass
from importlib import resources
from typing import Any, Literal

import jinja2

from vaultgemma.privacy import attacker, statement
from vaultgemma.privacy.about import UNRECORDED, About, software
from vaultgemma.privacy.attacker import Curve
from vaultgemma.privacy.federation import FederationReport, last_runs
from vaultgemma.privacy.ledger import other_silos_of
from vaultgemma.privacy.lineage import Lineage, Spending
from vaultgemma.privacy.report import AccountTotal, Report
from vaultgemma.runtime import markup

_PLOT = 300  # The side of the plot's square, in the SVG's units.
_NOUNS = {"user": ("person", "people"), "document": ("document", "documents"), "sequence": ("passage", "passages")}
# What the report says lies outside the guarantee, by its first words. Any other sentence is shown as it is.
EVERYDAY = {
    "Preparation that works": "People and whole documents. One that fills several passages is protected less well, "
    "and so is whatever was done across passages in preparing the text.",
    "People: one who": "People. Someone who appears in several documents is protected less well, by more the more "
    "documents there are.",
    "What one user's text": "What one person's records say about someone else, such as a relative or a member of "
    "staff; a person who is filed under several ids; and records that were skipped for want of a readable id.",
    "Repeated text": "Text that many records share, such as a form, an address or a copied note. The model may learn "
    "it and repeat it.",
    "Other runs on the same people": "Work on the same people that the data set's account has not seen: on a copy "
    "with an account of its own, from a copy of the run's folder, or with other software.",
    "The tokenizer's training text": "All that was declared public. The model may repeat it word for word.",
    "Timings": "Logs of how long the training took. They hint at the text, and must not be published.",
    "The hosts' memory": "The data itself, and the computers and networks that held it during training. They need the "
    "usual safeguards.",
    "Floating-point effects": "Faults in the software, and rounding. The proof is about exact arithmetic.",
    "What is left of the timing": "What the time of a site's replies may still show to the central server.",
}


@dataclass(frozen=True, kw_only=True)
class Weights:
    digest: str  # As `train` prints it, or of an export's own weights.
    step: int | None = None
    merged_digest: str | None = None  # Of a run with adapters, once they are merged in, as in its export.


@dataclass(frozen=True, kw_only=True)
class Audited:
    """An audit's result, and what it has in common with the run. None is not known."""

    verdict: Literal["refuted", "no claim", "too weak", "consistent"]
    lower_bound: float
    epsilon: float | None
    confidence: float
    kind: str
    finished: bool
    same_software: bool | None
    same_settings: bool | None


@dataclass(frozen=True, kw_only=True)
class Subject:
    """All that the page is about."""

    name: str
    kind: Literal["run", "export", "federation"]
    report: Report
    lineage: Lineage
    about: About
    weights: Weights | None  # None if none are stored.
    validation_totals: tuple[AccountTotal, ...] = ()  # Those that are within reach.
    audits: tuple[Audited, ...] = ()
    # What was given for this page, and is not the run's own record.
    data_name: str | None = None
    user_field: str | None = None


def html(subject: Subject) -> str:
    """It runs no script and loads nothing. Names are shown as text, whatever they hold."""
    templates = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, finalize=_as_text)
    templates.filters |= {"epsilon": statement.format_epsilon, "delta": statement.format_delta, "one_in": _one_in}
    templates.filters |= {"factor": _factor, "outline": outline, "per_thousand": per_thousand}
    template = templates.from_string(resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    lines = template.render(vars(subject) | _facts(subject)).split("\n")
    return "".join(f"{line}\n" for line in lines if line.strip())


def outline(curve: Curve) -> str:
    """An SVG's points. Each is rounded up and to the left, so the line never passes under the curve."""
    points = (
        (math.floor(10 * _PLOT * false) / 10, math.floor(10 * _PLOT * (1 - true)) / 10)
        for false, true in curve.corners()
    )
    return " ".join(f"{x:g},{y:g}" for x, y in dict.fromkeys(points))


def per_thousand(curve: Curve, false: int) -> str:
    return f"{math.ceil(1000 * curve.at(false / 1000)):,}"


def _facts(subject: Subject) -> dict[str, Any]:
    report, lineage = subject.report, subject.lineage
    nouns = [_NOUNS.get(unit, (unit, f"{unit}s")) for unit in (report.unit or "record").split(" or ")]
    own = last_runs(lineage)
    limits = report.outside_the_guarantee
    about_public = [each for each in limits if each.startswith(statement.PUBLIC_TEXT)]
    has_private_tokenizer = any(map(statement.is_about_tokenizer, report.not_private_because))
    curve = None
    if report.private and report.planned_epsilon is not None and report.delta is not None:
        curve = attacker.of_lineage(lineage, report.planned_epsilon, report.delta)
    return {
        "one": " or ".join(one for one, _ in nouns),
        "many": " or ".join(many for _, many in nouns),
        "own_runs": own,
        "foreign": [name for name in lineage.foreign if not any(_came_later(name, run) for run in own)],
        "is_recorded": UNRECORDED not in subject.about.software,
        "names": dict(subject.about.data),
        "silos": {run.silo: run for run in report.silos} if isinstance(report, FederationReport) else {},
        "rounds": report.federation if isinstance(report, FederationReport) else None,
        "curve": curve,
        "assumed": [*filter(None, dict.fromkeys(each.honesty_assumed for each in (report, *report.accounts)))],
        "wider": _wider(report),
        "outside": [_in_everyday_words(each) for each in limits if each not in about_public],
        "declared": [text for text in subject.about.public if text.use != "tokenizer" or not has_private_tokenizer],
        "public_texts": [each.removeprefix(statement.PUBLIC_TEXT) for each in about_public],
        "made_by": software(),
        "side": _PLOT,
    }


def _came_later(foreign: str, run: Spending) -> bool:
    """Whether a foreign entry is about the run's federation, or a change after its export, and not about its start."""
    return run.run_id in foreign or foreign == other_silos_of(run.silo or "")


def _wider(report: Report) -> Curve | None:
    """The curve of the weakest total, if an account holds more than these weights' claim."""
    epsilons = [math.inf if found.planned_epsilon is None else found.planned_epsilon for found in report.accounts]
    if all(found.entries <= 1 for found in report.accounts) or max(epsilons) <= (report.planned_epsilon or 0):
        return None
    return Curve(((max(epsilons), max(found.delta for found in report.accounts)),))


def _in_everyday_words(sentence: str) -> str:
    return next((plain for start, plain in EVERYDAY.items() if sentence.startswith(start)), sentence)


def _as_text(value: Any) -> Any:
    """Escaping leaves control characters, and those that reorder a line. What a macro returns has been through here."""
    return markup.in_terminal(value) if type(value) is str else value


def _one_in(delta: float) -> str:
    return f"1 in {math.floor(round(1 / delta, 6)):,}"


def _factor(epsilon: float) -> str | None:
    """e^ε, unless that is too large to mean anything."""
    if epsilon > math.log(10**6):
        return None
    factor = math.exp(epsilon)
    return f"{math.ceil(factor):,}" if factor > 10 else f"{math.ceil(100 * factor) / 100:g}"
