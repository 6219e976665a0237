"""The errors that the command line reports without a traceback.

A message is written once, with the command line's flags, as in "Pass --unit user". A Python caller reads it with
arguments in their place: Pass `unit="user"`. What stands between backticks is left as it is.
"""

import contextlib
import errno
import os
import re
import sys
from collections.abc import Iterator

# A flag's argument has the flag's name, with _ for -, unless it is listed here.
ARGUMENTS = {
    "--allow-overlap": "allow_overlap=True",
    "--allow-private-tokenizer": "allow_private_tokenizer=True",
    "--chat": "chat=True",
    "--delimiter": "reading.delimiter",
    "--disjoint-users": "disjoint_users=True",
    "--distributed": "join()",
    "--encoding": "reading.encoding",
    "--filter": "filters",
    "--header-line": "reading.header_line",
    "--host-index": "index",
    "--hosts": "count",
    "--loss-on": "completions_only",
    "--max-record-chars": "reading.max_record_chars",
    "--moved": "moved=True",
    "--no-quotes": "reading.quotes=False",
    "--prompt-end": "reading.prompt_end",
    "--prompt-field": "reading.prompt_field",
    "--public": "public=True",
    "--public-count": "public_count=True",
    "--ray": "ray_address",
    "--seq-len": "sequence_length",
    "--recover": "recover=True",
    "--same-people": "same_people=True",
    "--skip-broken": "reading.skip_broken=True",
    "--split": "reading.split",
    "--topology": "topology_name",
    "--try": "tries",
    "--weight": "weights",
}
_WORDS_AS_VALUES = "sequence|document|user|units|bytes|NAME|windows-1252|utf-16-le"
_FLAG = re.compile(
    rf"`[^`]*`|(?<![^\s(])(?P<flag>--[a-z][a-z-]*)(?: (?:(?P<number>\d+)|(?P<word>{_WORDS_AS_VALUES}))\b)?"
)
_WRONG_PATH = (errno.ENOENT, errno.EEXIST, errno.ENOTDIR, errno.EISDIR, errno.EACCES, errno.ENAMETOOLONG, errno.EROFS)
_on_command_line = False


@contextlib.contextmanager
def naming_flags() -> Iterator[None]:
    """While the command line runs, messages keep their flags."""
    global _on_command_line
    before, _on_command_line = _on_command_line, True
    try:
        yield
    finally:
        _on_command_line = before


def for_caller(message: str) -> str:
    """The message with flags on the command line, and with arguments in Python. Errors do this by themselves."""
    return message if _on_command_line else _FLAG.sub(_as_argument, message)


def _as_argument(match: re.Match[str]) -> str:
    flag = match["flag"]
    if flag is None:
        return match[0]
    argument = ARGUMENTS.get(flag, flag.removeprefix("--").replace("-", "_"))
    if match["number"]:
        return f"`{argument}={match['number']}`"
    if match["word"]:
        return f'`{argument}="{match["word"]}"`'
    return f"`{argument}`"


class InputError(ValueError):
    """A wrong key, value, path or file. The message names it, the cause and the fix. Exit status 2."""

    def __str__(self) -> str:
        return for_caller(super().__str__())


class RunError(RuntimeError):
    """Work that began on good input and cannot go on. Exit status 1."""

    def __str__(self) -> str:
        return for_caller(super().__str__())


class DivergedError(RunError):
    """The weights or their loss on public text show that the model is beyond saving."""


class TemporaryError(RunError):
    """A fault of the network or a service, which a restart may cure. Exit status 75."""


class LostHostError(TemporaryError):
    """Another host of the job is gone."""


def exit_status(error: BaseException) -> int:
    """Launchers restart a job after 75, and never after 2."""
    if isinstance(error, TemporaryError):
        return os.EX_TEMPFAIL
    return 2 if isinstance(error, InputError) or getattr(error, "errno", None) in _WRONG_PATH else 1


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
