"""How `prepare` hides the number of units, and what it notes of that. privacy/options/presence.py has the argument."""

import dataclasses
import logging
import secrets
from dataclasses import dataclass
from typing import Any

from vaultgemma.errors import InputError, check_range, for_caller
from vaultgemma.privacy.mechanism import Padding
from vaultgemma.privacy.options import presence

_log = logging.getLogger(__name__)
_MOST_DECLARED = 10**9
_LEAST_SIZE = 3  # In scales of its noise. An input that noise made look empty would thin all the others to nothing.
_DECLARED = (
    "The bound of {units:,} {unit}s that the data is padded to. It is declared to have been known beforehand, and "
    "nothing checks that. If it was chosen from their number, it shows as much of that number."
)


@dataclass(frozen=True)
class Hiding:
    """What was asked for."""

    declared_units: int | None  # None pads at random.
    epsilon: float  # Of a random padding, and again of the inputs' sizes if they have weights.


def asked(
    unit: str,
    *,
    declared_units: int | None,
    count_epsilon: float | None,
    public_count: bool,
    public: bool,
    has_weights: bool,
) -> Hiding | None:
    """None leaves the number of units exact. Guarantee: private users are padded unless `public_count` is given."""
    check_range("--declared-units", declared_units, at_least=1, at_most=_MOST_DECLARED)
    check_range("--count-epsilon", count_epsilon, at_least=1e-3, at_most=1)
    if declared_units is not None and declared_units != int(declared_units):
        raise InputError(f"--declared-units is {declared_units}. Give a whole number.")
    choices = {"--declared-units": declared_units, "--count-epsilon": count_epsilon}
    padded_by = next((flag for flag, value in choices.items() if value is not None), None)
    if unit == "sequence" and (padded_by or public_count):
        raise InputError(
            f"{padded_by or '--public-count'} is about documents or users, and the unit is the sequence. Packed "
            "sequences cannot hide their number. Choose another --unit, or leave it out."
        )
    if padded_by and (public or public_count):
        raise InputError(
            f"{padded_by} hides the number of {unit}s, and {'--public' if public else '--public-count'} declares "
            "that it needs no hiding. Leave one out."
        )
    if declared_units and count_epsilon and not has_weights:
        raise InputError("--count-epsilon pays for a random padding, and --declared-units needs none. Leave one out.")
    if padded_by or (unit == "user" and not public and not public_count):
        return Hiding(None if declared_units is None else int(declared_units), count_epsilon or presence.EPSILON)
    return None


def cost(hiding: Hiding, *, has_weights: bool) -> float:
    """Guarantee: the ε of all that is drawn about the number of units."""
    draws = [hiding.declared_units is None, has_weights]
    return sum(draws) * hiding.epsilon


def check_budget(hiding: Hiding | None, budget: float | None, *, has_weights: bool) -> None:
    """A cap is never raised, so one that no run could keep must not be set."""
    if hiding and budget is not None and budget <= (taken := cost(hiding, has_weights=has_weights)):
        raise InputError(
            f"Hiding the number of units takes ε = {taken:g}, which leaves nothing of a --budget of {budget:g}. Raise "
            "that, or pass a smaller --count-epsilon, or --declared-units."
        )


def noisy_sizes(hiding: Hiding, unit: str, sizes: list[int]) -> list[float]:
    """Guarantee: together they are private at `hiding.epsilon`, also for a user who is in every input."""
    each = hiding.epsilon / len(sizes) if unit == "user" else hiding.epsilon
    return [max(size + presence.laplace(each), _LEAST_SIZE / each) for size in sizes]


def padded(hiding: Hiding | None, unit: str, units: int, *, has_weights: bool) -> dict[str, Any]:
    """The manifest's keys for so many units."""
    if hiding is None:
        return {"units": units}
    epsilon = cost(hiding, has_weights=has_weights)
    if (bound := hiding.declared_units) is None:
        padding = Padding(secrets.token_hex(16), epsilon, presence.DELTA)
        keys: dict[str, Any] = {"units": units + presence.blanks(hiding.epsilon)}
    else:
        _check_bound(bound, unit, units)
        padding = Padding(secrets.token_hex(16), epsilon, 0.0)
        keys = {"units": bound, "assumptions": [_DECLARED.format(units=bound, unit=unit)]}
    return keys | {"stored_units": units, "paddings": [dataclasses.asdict(padding)]}


def _check_bound(bound: int, unit: str, units: int) -> None:
    if units > bound:  # Without their number, which would invite a bound that is chosen from it.
        raise InputError(
            f"The inputs hold more {unit}s than --declared-units {bound}. A bound that is chosen from their number "
            "hides nothing. Give one that is known without the data, or pad at random with --count-epsilon instead."
        )
    if units == bound:
        words = f"The inputs hold exactly --declared-units {bound}. If you counted them, it hides nobody's presence."
        _log.warning(for_caller(words))


def in_words(manifest: dict[str, Any]) -> str:
    """What runs on a prepared folder disclose of its number of units."""
    unit = manifest["unit"]
    if not manifest.get("paddings"):
        return f"Runs disclose the number of {unit}s exactly, and so do not hide who is present."
    padding = Padding(**manifest["paddings"][0])
    blanks = "A random number of blank {}s hides their number" if padding.delta else "Blank {}s fill the declared bound"
    price = f"for {padding.epsilon:g} of a run's ε" if padding.epsilon else "at no cost in ε"
    return f"{blanks.format(unit)}, {price}."
