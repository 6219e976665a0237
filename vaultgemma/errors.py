"""The errors that the command line reports without a traceback."""

import sys


class InputError(ValueError):
    """A wrong key, value, path or file. The message names it, the cause and the fix. Exit status 2."""


class RunError(RuntimeError):
    """Work that began on good input and cannot go on. Exit status 1."""


class DivergedError(RunError):
    """The weights or their loss on public text show that the model is beyond saving."""


class LostHostError(RunError):
    """Another host of the job is gone, and a restart will do. Exit status 75."""


def check_range(
    name: str,
    value: float | None,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
) -> None:
    """Refuse a number outside the given bounds, or one that is not finite. None stands for unset, and passes."""
    if value is None:
        return
    bounds = []
    if at_least is not None:
        bounds.append((f"at least {at_least}", value >= at_least))
    if above is not None:
        bounds.append((f"above {above}", value > above))
    if at_most is not None:
        bounds.append((f"at most {at_most}", value <= at_most))
    if below is not None:
        bounds.append((f"below {below}", value < below))
    if not abs(value) <= sys.float_info.max or not all(holds for _, holds in bounds):
        raise InputError(f"{name} is {value}; set it to a number {' and '.join(words for words, _ in bounds)}.")
