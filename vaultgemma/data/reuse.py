"""Whether a prepared folder is what `prepare` would make now, so that a notebook's cell can be run again.

Everything is compared by content: the cell may have written its files afresh, and records in memory have no date.
"""

from __future__ import annotations

import dataclasses
import hashlib
import json
import secrets
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vaultgemma.data import accounts
from vaultgemma.data.sequences import MANIFEST, Sequences
from vaultgemma.errors import InputError
from vaultgemma.privacy.options import presence
from vaultgemma.storage import files

if TYPE_CHECKING:  # Every run reads `user_fields`, and the filters take long to import.
    from vaultgemma.data.stages.job import Job

FILE_NAME = "preparation.json"  # As private as the text, like the data card.
_VERSION = 1


def settings_of(job: Job) -> dict[str, Any]:
    """All that the result depends on besides the records, under the flag that sets it."""
    filters = dataclasses.asdict(job.filters)
    if job.filters.unsafe_words:
        filters["unsafe_words"] = _content_digest(job.filters.unsafe_words)
    if job.filters.classifier:
        filters["classifier"] = [job.filters.classifier, _content_digest(job.hook_file)]
    if job.filters.names and Path(job.filters.names_model).exists():
        filters["names_model"] = _content_digest(job.filters.names_model)
    settings = {
        "--seq-len": job.sequence_length,
        "--tokenizer": job.tokenizer.identity,
        "end token": job.tokenizer.eos_id,
        "--unit": job.unit,
        "--filter": filters,
        "--decontaminate": [_content_digest(path) for path in job.benchmarks],
        "--weight": [job.weights, job.input_of] if job.weights else None,
        "--allow-private-tokenizer": job.allow_private_tokenizer,
        "--public": job.public,
        **_hiding_of(job),
        "--validation": dataclasses.asdict(job.split) if job.split else None,
        "fields for each input": job.own_fields or None,
    }
    for name, value in dataclasses.asdict(job.reading).items():
        flag = "--no-quotes" if name == "quotes" else f"--{name.replace('_', '-')}"
        settings[flag] = value
    settings |= {  # None is what a folder from before these flags has.
        "--chat": job.reading.chat or None,
        "--overflow": job.overflow,
        "chat template": job.tokenizer.profile.digest if job.reading.chat else None,
    }
    return json.loads(json.dumps(settings, default=str))  # As they will be read back: a tuple becomes a list.


def _hiding_of(job: Job) -> dict[str, Any]:
    """None for a default, which is all that a folder from before these flags has."""
    declared, epsilon = (job.hiding.declared_units, job.hiding.epsilon) if job.hiding else (None, None)
    return {
        "--declared-units": declared,
        "--count-epsilon": None if (job.unit, epsilon) == ("user", presence.EPSILON) else epsilon,
        "--public-count": job.hiding is None and job.unit == "user" and not job.public,
    }


def note(folder: Path, data_id: str, settings: dict[str, Any], exact_digest: int, result: dict[str, Any]) -> None:
    """Record in a new folder what it was prepared from, and what `prepare` returned."""
    record = {"version": _VERSION, "data_id": data_id, "settings": settings, "records": f"{exact_digest:x}"}
    files.write_sealed(folder / FILE_NAME, record | {"result": result}, replace=True)  # A stopped job may have one.


def is_noted(folder: Path) -> bool:
    """In a bucket, a job that was stopped can have left the note without the manifest."""
    return (folder / FILE_NAME).is_file() and (not files.is_remote(folder) or (folder / MANIFEST).is_file())


def user_fields(folder: Path, data_id: str) -> list[str]:
    """The fields that said whose each record is, if the folder has noted them."""
    try:
        record = files.read_sealed(folder / FILE_NAME, _VERSION)
    except files.DamagedError:
        return []
    own = (record["settings"].get("fields for each input") or {}).values()
    fields = [record["settings"].get("--user-field"), *(settings.get("user_field") for settings in own)]
    return [field for field in fields if field] if record["data_id"] == data_id else []


def earlier_result(job: Job, exact_digest: int | None = None) -> dict[str, Any]:
    """The result noted in `job.out`, if the settings are the job's, and the records have that digest. Else refuse."""
    folder = job.out
    try:
        record = files.read_sealed(folder / FILE_NAME, _VERSION)
    except files.DamagedError as error:
        raise _refusal(job, str(error)) from None
    if record["data_id"] != Sequences(folder).id:
        raise _refusal(job, f"its {FILE_NAME} is another folder's")
    asked = settings_of(job)
    # A folder from before padding has its exact count, and stays for the command that made it and for one that says so.
    # One from before a model named its own end token keeps the token that it has.
    noted = {name: asked[name] for name in ("--public-count", "end token")} | record["settings"]
    differing = [flag for flag, value in asked.items() if noted.get(flag) != value]
    if differing:
        raise _refusal(job, f"was not prepared with the same {' and '.join(differing)}")
    if exact_digest is not None and record["records"] != f"{exact_digest:x}":
        raise _refusal(job, "was prepared from other records")
    return record["result"]


def _refusal(job: Job, finding: str) -> InputError:
    fix = f"Choose another {job.out_flag}, or remove it."
    if len(files.entries(job.out / accounts.FOLDER)) > 1:
        fix = f"Choose another {job.out_flag} beside it. Removing it would lose the account of what its text has spent."
    return InputError(f"{job.out} already exists, and {finding}. {fix}")


def _content_digest(name: str | Path | None) -> str:
    """Of a file or a folder. What cannot be read again, as a pipe or a function in a notebook, never matches."""
    if name is None or not (Path(name).is_file() or Path(name).is_dir()):
        return secrets.token_hex(32)
    digest = hashlib.sha256()
    for path in [Path(name), *sorted(Path(name).rglob("*"))]:
        if path.is_file():
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
