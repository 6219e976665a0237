"""Cloud Storage, where an object appears whole or not at all and nothing can be appended, renamed or locked."""

import contextlib
import functools
from pathlib import Path
from typing import Any, cast

from vaultgemma.errors import InputError


def open_path(url: str) -> Path:
    """A gs:// path with the methods of a local one, from a bucket that answers."""
    from etils import epath

    path = epath.Path(url)
    if len(path.parts) < 4:
        raise InputError(f"{url} names no folder in a bucket. Write gs://BUCKET/FOLDER.")
    try:
        _client().ls(f"gs://{path.parts[2]}")
    except Exception as error:  # Credentials, transport and service each refuse with types of their own.
        cause = "there is no such bucket" if isinstance(error, FileNotFoundError) else str(error).strip()[:300]
        raise InputError(
            f"{url} cannot be reached: {cause}. Check the bucket's name and this host's credentials."
        ) from None
    return cast(Path, path)


def names(folder: Path) -> list[str]:
    """What a folder holds now: Cloud Storage's listings are strongly consistent."""
    try:
        found = [name.rstrip("/") for name in _client().ls(str(folder))]
    except FileNotFoundError:
        return []
    # Some clients keep an empty object in the folder's own name.
    return [name.rpartition("/")[2] for name in found if f"gs://{name}" != str(folder)]


def write(path: Path, content: bytes, *, replace: bool) -> None:
    """Without `replace`, the upload carries ifGenerationMatch=0, and the service lets only one such writer succeed."""
    try:
        _client().pipe_file(str(path), content, mode="overwrite" if replace else "create")
    except FileExistsError:
        # When the reply to an upload is lost, the client's retry is refused because of that very upload.
        if _client().cat_file(str(path)) != content:
            raise


def remove(path: Path) -> None:
    """An object, or all those under a name."""
    with contextlib.suppress(FileNotFoundError):
        _client().rm(str(path), recursive=True)


@functools.cache
def _client() -> Any:
    import fsspec

    # For epath's client too. A cached listing would hide another job's charge, and files that Orbax wrote.
    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False
    return fsspec.filesystem("gcs", use_listings_cache=False)
