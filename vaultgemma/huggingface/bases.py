"""Where an adapter's base is. An adapter gets published, so it holds no path: this machine's cache remembers that."""

import contextlib
import logging
import os
import re
from pathlib import Path

from vaultgemma.errors import InputError
from vaultgemma.huggingface import adapter
from vaultgemma.huggingface.source import ADAPTER_CONFIG, at_commit, is_on_hub
from vaultgemma.model.lora import Base
from vaultgemma.storage import files

_log = logging.getLogger(__name__)


def find(stored: adapter.Stored) -> str:
    """The base's name as a MODEL. It need not be the right model: `adapter.applied` checks that."""
    name, stated = stored.settings.get(adapter.BASE_KEY), stored.stamp and stored.stamp.base
    places = [name, str(Path(stored.source.name).absolute().parent / name)] if name and "://" not in name else []
    if stated and name == stated["name"]:
        with contextlib.suppress(OSError):
            places.insert(0, os.fsdecode(_note(stated["digest"]).read_bytes()))
    for place in places:
        if _exists(place):
            return place
    if name and is_on_hub(name):
        return at_commit(name, stored.settings.get("revision"))
    raise InputError(
        f"{stored.source.name} is an adapter, and its base{f' ({name})' if name else ''} was not found. Set "
        f"{adapter.BASE_KEY} in its {ADAPTER_CONFIG} to that model's local folder or hub name."
    )


def remember(base: Base) -> None:
    """The cache only saves the user an edit, so an export goes on without it."""
    if base.path is None:
        return
    try:
        files.make_private(_note(base.digest).parent)
        files.write(_note(base.digest), os.fsencode(base.path), replace=True)
    except OSError as error:
        _log.warning("The place of the adapter's base could not be noted: %s.", error)


def _note(digest: str) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    return cache / "vaultgemma" / "bases" / files.digest({"weights": digest})


def _exists(place: str) -> bool:
    """Of a folder, or of the run in RUN@STEP."""
    with contextlib.suppress(OSError, InputError):
        return any(files.stored_path(path).exists() for path in (place, re.sub(r"@\d+$", "", place)))
    return False
