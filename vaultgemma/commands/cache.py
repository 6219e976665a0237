"""Where compiled programs are kept. Keys are arguments of the step, so a program holds nothing secret."""

import os
from pathlib import Path

_VARIABLE = "JAX_COMPILATION_CACHE_DIR"  # JAX reads it when it is imported. An empty value turns the cache off.


def use_default() -> None:
    os.environ.setdefault(_VARIABLE, _default())
    # By default JAX keeps only programs that took a second. A start compiles many that take less, and they add up.
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


def drop_default() -> None:
    """Only host 0 writes the cache, and one that skips a compilation can leave the others waiting for its share."""
    if os.environ.get(_VARIABLE) == _default():
        del os.environ[_VARIABLE]


def _default() -> str:
    return str(Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "vaultgemma" / "jax")
