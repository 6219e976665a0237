"""The guarantee of a run, as JSON and in words."""

import dataclasses
import functools
import math
from typing import Any

from vaultgemma.privacy import accounting
from vaultgemma.privacy.ledger import Ledger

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
_epsilon = functools.lru_cache(16)(accounting.epsilon)  # The planned one takes seconds, and a pod would wait for it.


def build(ledger: Ledger) -> dict[str, Any]:
    """The content of privacy.json. An infinite epsilon is written as null.

    Guarantee: computed from the ledger alone. `private` is true only if epsilon is finite and no start of the run
    broke a rule.
    """
    mechanism = ledger.plan.mechanism
    spent, planned = _epsilon(mechanism, ledger.draws_spent), _epsilon(mechanism, mechanism.steps)
    reasons = list(ledger.not_private)
    if mechanism.clip_norm is None:
        reasons.append("privacy.enabled is false: this is a baseline with neither clipping nor noise.")
    elif math.isinf(planned):
        reasons.append("The noise is absent, or too little for a finite ε.")
    return {
        "version": _VERSION,
        "private": not reasons,
        "not_private_because": reasons,
        "epsilon": spent if math.isfinite(planned) else None,
        "planned_epsilon": planned if math.isfinite(planned) else None,
        "delta": mechanism.delta,
        "unit": mechanism.unit,
        "adjacency": "zero-out",
        "steps_charged": ledger.draws_spent,
        "steps_planned": mechanism.steps,
        "mechanism": {"name": "DP-SGD with truncated Poisson sampling", **dataclasses.asdict(mechanism)},
        "accountant": "privacy loss distributions (dp-accounting)",
        "data_id": ledger.plan.data_id,
        "stopping": _STOPPING,
        "outside_the_guarantee": [_PREPARATION.get(mechanism.unit, _PREPARATION["sequence"]), *_OUTSIDE],
    }


def format_epsilon(epsilon: float | None) -> str:
    """Guarantee: the number shown is never under `epsilon`."""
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
    phases = "; then ".join(
        f"{phase['steps']:,} steps with an expected batch of {phase['batch_size']:,}, a cap of "
        f"{phase['max_batch_size'] or mechanism['dataset_size']:,} and noise multiplier {phase['noise_multiplier']}"
        for phase in mechanism["phases"]
    )
    return "\n".join(
        [
            f"This run is differentially private with ε = {spent}, δ = {delta}, for each {unit}.",
            f"{steps}; the whole plan spends ε = {format_epsilon(report['planned_epsilon'])}. {report['stopping']}",
            "",
            f"Had any one {unit} been blanked (zero-out adjacency), the probability of any set of checkpoints and "
            "held-out losses would be at most e^ε times what it is, plus δ, and the other way round too. "
            f"The number of {unit}s, {mechanism['dataset_size']:,}, is disclosed.",
            "",
            f"Mechanism: {mechanism['name']} and clip norm {mechanism['clip_norm']}; {phases}.",
            "",
            "Outside the guarantee:",
            *(f"- {item}" for item in report["outside_the_guarantee"]),
        ]
    )
