"""From files or records to a prepared folder. The stages are in `preparing`, and docs/preparing.md describes them."""

import collections
import contextlib
import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vaultgemma.data import tokenizer as tokenizers
from vaultgemma.data.filters.settings import FilterConfig
from vaultgemma.data.public import declare
from vaultgemma.data.sources.inputs import Inputs, listed
from vaultgemma.data.sources.reading import sources_for
from vaultgemma.data.sources.record import ReadConfig
from vaultgemma.data.stages import card, cleaning, deduplication, grouping, intake, mixing, writing
from vaultgemma.data.stages.job import Job, working
from vaultgemma.data.stages.workers import Workers
from vaultgemma.data.tokenizer import Tokenizer
from vaultgemma.errors import InputError, check_range
from vaultgemma.runtime import signals
from vaultgemma.storage import files

_UNITS = ("sequence", "document", "user")
_PRIVATE_TOKENIZER = "The tokenizer was trained on the training text, which it quotes."


@dataclass(frozen=True, kw_only=True)
class Prepared:
    """As private as the text: only the number of units is ever disclosed."""

    documents_read: int
    documents_kept: int
    dropped: dict[str, int]
    sequences: int
    tokens: int
    fingerprint: str
    unit: str = "sequence"
    units: int = 0
    empty_units: int = 0  # They are counted among the units.
    redactions: dict[str, int] = field(default_factory=dict)


def prepare(
    inputs: Inputs,
    out: str | Path,
    *,
    sequence_length: int,
    tokenizer: Tokenizer | str | Path,
    text_field: str | None = None,
    filters: bool | FilterConfig = True,
    unit: str | None = None,
    user_field: str | None = None,
    reading: ReadConfig | None = None,
    decontaminate: Sequence[str | Path] | str | Path = (),
    weights: Sequence[float] | None = None,
    allow_private_tokenizer: bool = False,
    public: bool = False,
    workers: int | None = None,
    ray_address: str | None = None,
) -> Prepared:
    """Filter, tokenize and pack the inputs. `out` appears whole or not at all, and an interrupted call resumes.

    `inputs` is a path, dicts or a data frame, or a list of those. Without a `unit`, it is the sequence, and records
    with other fields are refused unless `public` declares that the text needs no protection.
    """
    signals.forbid_core_dumps()
    out, inputs = files.local_path(out), listed(inputs)
    reading = (reading or ReadConfig()).with_fields(text_field=text_field, user_field=user_field)
    _check(out, len(inputs), sequence_length, unit, reading.user_field, weights, workers)
    benchmarks = [decontaminate] if isinstance(decontaminate, str | Path) else decontaminate
    if isinstance(filters, bool):
        filters = FilterConfig() if filters else FilterConfig.none()
    filters = filters.settled(unit or "sequence", has_prompts=reading.has_prompts, has_benchmarks=bool(benchmarks))
    if filters.unsafe_words:  # A worker may have another working folder.
        filters = dataclasses.replace(filters, unsafe_words=str(files.local_path(filters.unsafe_words).absolute()))
    found = sources_for(inputs, reading)
    job = Job(
        work=out.resolve().with_name(f".{out.resolve().name}.preparing"),
        sources=tuple(source for sources in found for source in sources),
        input_of=tuple(index if weights else 0 for index, sources in enumerate(found) for _ in sources),
        weights=None if weights is None else tuple(weights),
        reading=reading,
        filters=filters,
        benchmarks=tuple(files.local_path(path).absolute() for path in benchmarks),
        tokenizer=tokenizers.load(tokenizer) if isinstance(tokenizer, str | Path) else tokenizer,
        allow_private_tokenizer=allow_private_tokenizer,
        public=public,
        unit=unit or "sequence",
        only_text=unit is None and not public,
        sequence_length=sequence_length,
    )
    job.chain  # noqa: B018 (Refuses a bad list, benchmark or hook before any work is done.)
    pool = Workers(job, workers, ray_address)
    names = [item if isinstance(item, str) else f"input {number}" for number, item in enumerate(inputs, 1)]
    with working(job, writing.folder_of(job), out.resolve()), contextlib.closing(pool):
        return _run_stages(pool, names)


def _run_stages(workers: Workers, inputs: list[str]) -> Prepared:
    pieces = intake.read_all(workers)
    shares = mixing.shares(workers, pieces)
    cleaned = workers.run("Filtering", cleaning.clean, [(piece.name, shares[piece.input]) for piece in pieces])
    files.remove(workers.job.work / "text")
    shares = mixing.realised(workers.job, pieces, shares, [part["chosen"] for part in cleaned])
    documents, tokens, keys = (sum(part[name] for part in cleaned) for name in ("documents", "tokens", "keys"))
    copies = deduplication.find_all(workers, len(pieces), keys)
    dropped = _total([*(part["dropped"] for part in cleaned), *copies])
    if not tokens:
        raise _no_text(inputs, dropped)
    runs = grouping.group_all(workers, len(pieces), documents, tokens)
    digests = {
        "text_digest": f"{sum(piece.digest for piece in pieces) % 2**256:064x}",
        "unprompted_digest": f"{sum(piece.unprompted_digest for piece in pieces) % 2**256:064x}",
    }
    manifest = writing.write_all(
        workers, runs, digests, [_PRIVATE_TOKENIZER] * any(piece.in_tokenizer for piece in pieces)
    )
    writing.write_passages(workers.job, len(pieces))
    if workers.job.public:
        declare(writing.folder_of(workers.job))
    read = sum(piece.documents for piece in pieces)
    prepared = Prepared(
        documents_read=read,
        documents_kept=read - sum(dropped.values()),
        dropped=dropped,
        redactions=_total([part["redactions"] for part in cleaned]),
        empty_units=sum(run.empty_units for run in runs),
        **{name: manifest[name] for name in ("unit", "units", "sequences", "tokens", "fingerprint")},
    )
    words = card.text(workers.job, inputs, shares, dataclasses.asdict(prepared), manifest)
    files.write(writing.folder_of(workers.job) / card.NAME, words.encode(errors="replace"), replace=True)
    return prepared


def _no_text(inputs: list[str], dropped: dict[str, int]) -> InputError:
    reasons = ", ".join(f"{count:,} as {reason}" for reason, count in dropped.items())
    if cleaning.NO_PROMPT_END in dropped:
        return InputError(
            f"No text in {', '.join(inputs)} that could be kept holds the --prompt-end. Dropped: {reasons}. Correct "
            "it, in its case and spacing too, or name the prompt's own field with --prompt-field."
        )
    fix = f"Dropped: {reasons}. Check --text-field and the filters." if dropped else "Check the files."
    return InputError(f"There is no text in {', '.join(inputs)}. {fix}")


def _total(counts: list[dict[str, int]]) -> dict[str, Any]:
    return dict(sorted(sum(map(collections.Counter, counts), collections.Counter[str]()).items()))


def _check(
    out: Path,
    inputs: int,
    sequence_length: int,
    unit: str | None,
    user_field: str | None,
    weights: Sequence[float] | None,
    workers: int | None,
) -> None:
    check_range("--seq-len", sequence_length, at_least=2, at_most=2**20)
    check_range("--workers", workers, at_least=1)
    if unit is not None and unit not in _UNITS:
        raise InputError(f"--unit {unit} is not a unit of privacy. Choose one of {', '.join(_UNITS)}.")
    if unit == "user" and user_field is None:
        raise InputError("--unit user needs the field that says whose each record is. Name it with --user-field.")
    if unit != "user" and user_field is not None:
        raise InputError(
            f"With --user-field, --unit {unit or 'sequence'} would not protect the user. Pass --unit user."
        )
    if weights is not None and len(weights) != inputs:
        raise InputError(f"There are {inputs} inputs and {len(weights)} weights. Give --weight once for each input.")
    for weight in weights or ():
        check_range("--weight", weight, above=0)
    if weights is not None and inputs == 1:
        raise InputError("--weight is an input's share of a mix, and there is only one input. Leave it out.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} already exists and is not an empty folder. Choose another --out, or remove it.")
    if os.path.ismount(out.resolve()):
        raise InputError(f"{out} is a mount point, and the work would lie outside it. Make --out a folder inside it.")
    files.check_can_create(out, "--out")
