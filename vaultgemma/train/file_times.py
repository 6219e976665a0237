"""Modification times in a local run folder, which `cp -p`, `rsync -a` and `tar` take along.

Unless a run is steady, the time between two of its files shows how much text the batches between them held. So each
is dated back to when its start began.
"""

import contextlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path

from vaultgemma import hosts
from vaultgemma.storage import files
from vaultgemma.train.start import Run

_log = logging.getLogger(__name__)
_SECOND = 10**9


@contextlib.contextmanager
def hidden(run: Run) -> Iterator[None]:
    """A context that must outlast the run's writing. Files are dated back after each release, and at its end."""
    if run.steady or not run.draws or not hosts.is_leader() or files.is_remote(run.folder.path):
        yield
        return
    dates = _Dates(run)
    run.metrics.followers.append(lambda _: dates.set_back(with_checkpoints=False))
    run.saver.followers.append(lambda _: dates.set_back(with_checkpoints=True))
    try:
        yield
    finally:
        dates.set_back(with_checkpoints=True)


def date_as_run(export: Path, run: Path) -> None:
    """Guarantee: an export that follows the last step at once does not show when that was, nor does its parent."""
    try:
        time = run.stat().st_mtime_ns
        for path in (*export.rglob("*"), export, export.parent):
            os.utime(path, ns=(time, time))
    except OSError as error:
        _log.warning(
            "The times of the files in %s cannot be set (%s), and show how long the steps took. Copy them without "
            "their times.",
            export,
            error.strerror,
        )


class _Dates:
    def __init__(self, run: Run) -> None:
        self._folder, self._ledger, self._charges = run.folder, run.ledger, run.ledger.length
        self._began = 0
        self._entries_done: set[str] = set()  # Or each release would look at every entry of a long ledger.
        self._has_warned = False
        with self._warning_once():
            os.utime(run.folder.path)  # A file server's clock may differ from this host's.
            self._began = run.folder.path.stat().st_mtime_ns // _SECOND * _SECOND

    def set_back(self, *, with_checkpoints: bool) -> None:
        """Other folders in the run's are the user's, and are left alone."""
        folder = self._folder
        parts = [folder.path / "tensorboard", folder.evaluations, *([folder.checkpoints] if with_checkpoints else [])]
        with self._warning_once():
            entries = set(files.all_entries(folder.ledger)) - self._entries_done
            paths = [*(folder.ledger / name for name in entries), folder.ledger, folder.path]
            for part in parts:
                for parent, _, names in os.walk(part):
                    paths += [*(Path(parent, name) for name in names), Path(parent)]
            for path in paths:
                self._date(path, self._began)
            self._entries_done |= entries

            # A second for each charge: rsync would not copy a new report that had the old one's size and time.
            later = self._began + (self._ledger.length - self._charges) * _SECOND
            for path in filter(Path.is_file, folder.path.iterdir()):
                self._date(path, later)

    def _date(self, path: Path, time: int) -> None:
        with contextlib.suppress(FileNotFoundError):  # Another thread may be deleting an old checkpoint.
            found = path.lstat().st_mtime_ns
            # An earlier time is a whole second, unless a start was killed before it got here.
            if found > self._began or found % _SECOND:
                os.utime(path, ns=(time, time), follow_symlinks=False)

    @contextlib.contextmanager
    def _warning_once(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._has_warned:
                _log.warning(
                    "The times of the files in %s cannot be set (%s), and hint at the size of each batch. Copy them "
                    "without their times, or set train.constant_time=true.",
                    self._folder.path,
                    error.strerror,
                )
            self._has_warned = True
