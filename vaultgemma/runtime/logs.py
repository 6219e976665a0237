"""Quiet another part's log for a while."""

import contextlib
import logging
from collections.abc import Iterator


@contextlib.contextmanager
def at_level(name: str, level: int) -> Iterator[None]:
    log = logging.getLogger(name)
    before = log.level
    log.setLevel(level)
    try:
        yield
    finally:
        log.setLevel(before)
