"""Where compiled programs are kept. Keys are arguments of the step, so a program holds nothing secret."""

import contextlib
import glob
import os
import re
import warnings
from pathlib import Path
from typing import Any

_VARIABLE = "JAX_COMPILATION_CACHE_DIR"  # JAX reads it when it is imported. An empty value turns the cache off.
_FAILURE = re.compile(r"Error \w+ persistent compilation cache entry for '([^'/]+)'")


def use_default() -> None:
    os.environ.setdefault(_VARIABLE, _default())
    # By default JAX keeps only programs that took a second. A start compiles many that take less, and they add up.
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    show = warnings.showwarning

    def mend_and_show(message: Warning | str, *more: Any, **rest: Any) -> None:
        _mend(str(message))
        show(message, *more, **rest)

    warnings.showwarning = mend_and_show
    warnings.filterwarnings("always", _FAILURE.pattern)


def _mend(warning: str) -> None:
    """JAX never replaces an entry, and one that a failed write cut short would spoil every later start."""
    if (failure := _FAILURE.match(warning)) and (folder := os.environ.get(_VARIABLE)):
        for path in Path(folder).glob(f"{glob.escape(failure[1])}-*"):
            with contextlib.suppress(OSError):
                path.unlink()


def drop_default() -> None:
    """Only host 0 writes the cache, and one that skips a compilation can leave the others waiting for its share."""
    if os.environ.get(_VARIABLE) == _default():
        del os.environ[_VARIABLE]


def _default() -> str:
    return str(Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "vaultgemma" / "jax")
