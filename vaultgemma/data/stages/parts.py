"""The jobs of one `prepare`: one for each folder that it makes. With a validation split, the two share a key."""

import contextlib
import dataclasses
from pathlib import Path

from vaultgemma.data import reuse
from vaultgemma.data.sequences import read_manifest
from vaultgemma.data.stages.job import Job, split_key_in
from vaultgemma.data.validation import Split
from vaultgemma.errors import InputError


def jobs_of(job: Job, share: float | None, validation_out: Path | None) -> list[Job]:
    """The job itself or, with a share to set aside, that of the training part and that of the validation part."""
    if share is None or validation_out is None:
        return [job]
    jobs = [job, dataclasses.replace(job, out=validation_out)]
    training = Split(part="training", share=share)
    training = dataclasses.replace(training, key=_earlier_key(jobs) or training.key)
    splits = [training, dataclasses.replace(training, part="validation")]
    return [dataclasses.replace(own, split=split) for own, split in zip(jobs, splits, strict=True)]


def _earlier_key(jobs: list[Job]) -> str | None:
    """Guarantee: a part that exists decides the key, so that the other is made of exactly the units that it lacks."""
    for job in jobs:
        with contextlib.suppress(InputError, KeyError):  # `reuse` says what is wrong with such a folder.
            if reuse.is_noted(job.out):
                return read_manifest(job.out)["split"]["key"]
    return next(filter(None, (split_key_in(job.home) for job in jobs)), None)
