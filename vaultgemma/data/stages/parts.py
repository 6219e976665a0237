"""The jobs of one `prepare`: one for each folder that it makes. With a validation split, the two share a key."""

import contextlib
import dataclasses
import secrets
from pathlib import Path

from vaultgemma.data import reuse
from vaultgemma.data.sequences import read_manifest
from vaultgemma.data.stages.job import Job, split_key_in, was_stopped
from vaultgemma.data.validation import Split
from vaultgemma.errors import InputError


def jobs_of(job: Job, share: float | None, validation_out: Path | None) -> list[Job]:
    """The job itself or, with a share to set aside, that of the training part and that of the validation part."""
    if share is None or validation_out is None:
        return [job]
    jobs = [job, dataclasses.replace(job, out=validation_out)]

    def with_key(key: str) -> list[Job]:
        splits = [Split(part="training", share=share, key=key), Split(part="validation", share=share, key=key)]
        return [dataclasses.replace(own, split=split) for own, split in zip(jobs, splits, strict=True)]

    if key := _key_of_a_part(jobs):
        return with_key(key)
    # With other inputs or settings, a stopped job's key would make folders that share units pass for one split.
    for key in filter(None, (split_key_in(own.home) for own in jobs)):
        if any(map(was_stopped, resumed := with_key(key))):
            return resumed
    return with_key(secrets.token_hex(32))


def _key_of_a_part(jobs: list[Job]) -> str | None:
    """Guarantee: a part that exists decides the key, so that the other is made of exactly the units that it lacks."""
    for job in jobs:
        with contextlib.suppress(InputError, KeyError):  # `reuse` says what is wrong with such a folder.
            if reuse.is_noted(job.out):
                return read_manifest(job.out)["split"]["key"]
    return None
