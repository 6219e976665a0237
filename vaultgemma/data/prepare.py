"""From files or records to a prepared folder. The stages are in `stages`, and docs/preparing.md describes them."""

import collections
import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vaultgemma import config as configs
from vaultgemma.data import account_terms, reuse
from vaultgemma.data import chat as chats
from vaultgemma.data import tokenizer as tokenizers
from vaultgemma.data.filters.settings import FilterConfig
from vaultgemma.data.public import declare
from vaultgemma.data.sequences import read_manifest
from vaultgemma.data.sources import own_fields
from vaultgemma.data.sources.inputs import Inputs, find_by_input, listed
from vaultgemma.data.sources.record import ReadConfig
from vaultgemma.data.stages import card, clean, deduplicate, examples, group, padding, parts, read, write
from vaultgemma.data.stages.job import Job, check_can_write, remove_work, split_key_in, working
from vaultgemma.data.stages.workers import Workers
from vaultgemma.data.tokenizer import Tokenizer
from vaultgemma.data.validation import check_request
from vaultgemma.errors import InputError, check_range
from vaultgemma.runtime import signals
from vaultgemma.storage import files

_log = logging.getLogger(__name__)
_UNITS = ("sequence", "document", "user")
_IDS_ARE_KEPT = "Ids are kept as they are, without redaction. The data card lists the filters that cannot run."


@dataclass(frozen=True, kw_only=True)
class Prepared:
    """As private as the text. Runs disclose only the number of units, with any blanks that hide it."""

    documents_read: int
    documents_kept: int
    dropped: dict[str, int]
    sequences: int
    tokens: int
    fingerprint: str
    unit: str = "sequence"
    units: int = 0  # The true number, without blanks.
    empty_units: int = 0  # They are counted among the units.
    truncated: int = 0  # The examples that were kept without their end.
    redactions: dict[str, int] = field(default_factory=dict)
    validation: "Prepared | None" = None  # The same for the units that were set aside.


def prepare(
    inputs: Inputs,
    out: str | Path,
    *,
    sequence_length: int,
    tokenizer: Tokenizer | str | Path,
    text_field: str | None = None,
    tokens_field: str | None = None,
    chat: bool = False,
    overflow: str | None = None,
    filters: bool | FilterConfig | Mapping[str, Any] = True,
    unit: str | None = None,
    user_field: str | None = None,
    fields: own_fields.OwnFields | None = None,
    reading: ReadConfig | Mapping[str, Any] | None = None,
    decontaminate: Sequence[str | Path] | str | Path = (),
    weights: Sequence[float] | None = None,
    allow_private_tokenizer: bool = False,
    public: bool = False,
    declared_units: int | None = None,
    count_epsilon: float | None = None,
    public_count: bool = False,
    budget: float | None = None,
    budget_delta: float | None = None,
    account: str | Path | None = None,
    validation: float | None = None,
    validation_out: str | Path | None = None,
    workers: int | None = None,
    ray_address: str | None = None,
    scratch: str | Path | None = None,
) -> Prepared:
    """Filter, tokenize and pack the inputs into the folder `out`, which appears whole or not at all.

    An interrupted call resumes. A call with the records and settings that made `out` leaves it as it is and returns the
    same result; with any others it is refused.

    Args:
        inputs: A path, dicts or a data frame, or a list of those.
        out: The folder to create, on a disk or as a gs:// URL.
        sequence_length: The tokens in a sequence.
        tokenizer: A tokenizer, its file, the word "bytes", or a model: a run folder, a Hugging Face folder, a hub name.
        text_field: The field of each record that holds its text. By default it is "text".
        tokens_field: The field that holds a list of the tokenizer's ids, to read in place of a text.
        chat: Each record is a conversation, to be written by the chat template of the model that is `tokenizer`.
        overflow: "truncate" or "drop" an example that is longer than a sequence. Conversations are truncated by
            default. Prompts with completions are packed like any text, unless this is given.
        filters: True for the default filters, False for none, or their settings as a `FilterConfig` or a dict.
        unit: What ε protects: "sequence", "document" or "user". Without it the unit is the sequence, or the document
            where examples are kept whole, and records with other fields are refused unless they are `public`.
        user_field: The field that says whose each record is.
        fields: Other fields for some inputs, each known by its path or its number from 1, as in
            {"web": {"text_field": "content"}, 2: {"tokens_field": "input_ids"}}.
        reading: How to read the inputs, as a `ReadConfig` or a dict.
        decontaminate: Files or folders of benchmarks. Documents that hold one of their items are dropped.
        weights: Each input's share of the mix. Without them, all of every input is kept.
        allow_private_tokenizer: Accept a tokenizer that was trained on the inputs. No run on them is then private.
        public: Declare that nothing in the inputs needs protection.
        declared_units: Hide the number of users or documents by padding to this bound, known without the data.
        count_epsilon: The ε of a random padding, which private users get by default, at 0.1.
        public_count: Let runs disclose the exact number of users, and so who is present.
        budget: A cap on the total ε of all runs and scores on this data.
        budget_delta: The δ of that cap. By default it is the first run's, and at most 1e-5.
        account: A prepared folder with the same people, to share its account, or a place to keep the account in.
        validation: The share of the units to set aside, by chance, for private scores.
        validation_out: The folder for those.
        workers: The number of processes. By default there is one for each core.
        ray_address: A running Ray cluster to work on instead.
        scratch: A folder or gs:// URL for the work, which holds the text. By default it lies with `out`.
    """
    signals.forbid_core_dumps()
    out, inputs = files.stored_path(out), listed(inputs)
    reading = ReadConfig.of(reading).with_fields(text_field=text_field, user_field=user_field)
    reading = dataclasses.replace(reading, chat=True) if chat else reading
    reading, own = reading.with_fields(tokens_field=tokens_field), own_fields.numbered(fields, inputs)
    first = own_fields.configs(reading, own, len(inputs) or 1)[0]
    _check(len(inputs), sequence_length, unit, first.user_field, weights, workers)
    overflow = _overflow(overflow, first)
    # As a document, a whole example is counted before the filters, and no other can decide whether it stays.
    only_text, unit = unit is None and not public, unit or ("document" if overflow else "sequence")
    aside = None if validation_out is None else _resolved(files.stored_path(validation_out))
    check_request(validation, str(_resolved(out)), None if aside is None else str(aside))
    benchmarks = [decontaminate] if isinstance(decontaminate, str | Path) else decontaminate
    filters = _filter_config(filters)
    filters = filters.settled(unit, has_prompts=first.has_prompts, has_benchmarks=bool(benchmarks))
    hiding = padding.asked(
        unit,
        declared_units=declared_units,
        count_epsilon=count_epsilon,
        public_count=public_count,
        public=public,
        has_weights=weights is not None,
    )
    terms = account_terms.Terms(budget, budget_delta, account)
    terms.check(is_public=public)
    tokenizer = _load_tokenizer(tokenizer)
    if reading.chat and chats.of(tokenizer).turn_end is None:
        _log.warning("The chat template ends no answer with a token, so the model cannot learn where to stop.")
    found = find_by_input(inputs, reading.split)
    job = Job(
        out=_resolved(out),
        scratch=None if scratch is None else _resolved(files.stored_path(scratch)),
        sources=tuple(source for sources in found for source in sources),
        input_of=tuple(index if weights else 0 for index, sources in enumerate(found) for _ in sources),
        weights=None if weights is None else tuple(weights),
        reading=reading,
        own_fields=own,
        readings=own_fields.by_source(reading, own, found),
        filters=filters,
        benchmarks=tuple(files.local_path(path).absolute() for path in benchmarks),
        tokenizer=tokenizer,
        allow_private_tokenizer=allow_private_tokenizer,
        public=public,
        unit=unit,
        only_text=only_text,
        sequence_length=sequence_length,
        overflow=overflow,
        hiding=hiding,
    )
    jobs = parts.jobs_of(job, validation, aside)
    found_before = [job for job in jobs if reuse.is_noted(job.out)]
    missing = [job for job in jobs if job not in found_before]
    for job in missing:
        check_can_write(job)
        padding.check_budget(hiding, budget, has_weights=weights is not None)
    if job.tokenized == len(job.sources):
        filters.check_for_ids()
    job.chain  # noqa: B018 (Refuses a bad list, benchmark or hook before any work is done.)
    pool = functools.partial(Workers, count=workers, ray_address=ray_address)
    results = {job.out: Prepared(**reuse.earlier_result(job)) for job in found_before}
    if missing:
        if job.tokenized and filters.needing_text:
            _log.warning(_IDS_ARE_KEPT)
        names = [item if isinstance(item, str) else f"input {number}" for number, item in enumerate(inputs, 1)]
        # The validation part is made first, and a call that stops before the training part leaves its work.
        if found_before and (missing[0] is not jobs[0] or not split_key_in(missing[0].home)):
            cap = read_manifest(found_before[0].out).get("budget")
            terms = terms._replace(budget=terms.budget or cap, replaces_lost=True)
        results |= _make(missing, found_before, pool, names, terms)
    else:
        with contextlib.closing(pool(job)) as readers:
            records = read.exact_digest(readers)
        for job in found_before:
            reuse.earlier_result(job, records)
    for job in found_before:
        if public:
            declare(job.out)
        else:
            account_terms.keep_to(job.out, terms)
        with contextlib.suppress(OSError):  # The folder may be read-only by now.
            remove_work(job)
        _log.info("%s already holds these records, prepared in this way. It is left as it is.", job.out)
        if hiding and not read_manifest(job.out).get("paddings"):
            _log.warning("It is older than padding, and does not hide who is present. For that, prepare a new folder.")
    prepared, *set_aside = (results[job.out] for job in jobs)
    return dataclasses.replace(prepared, validation=next(iter(set_aside), None))


def _make(
    jobs: list[Job],
    found_before: list[Job],
    pool: Callable[[Job], Workers],
    inputs: list[str],
    terms: account_terms.Terms,
) -> dict[Path, Prepared]:
    """The first job reads the inputs for all, and so ends last."""
    first, *others = jobs
    readers, results = pool(first), {}
    with working(first), contextlib.closing(readers):
        pieces = read.read_all(readers)
        for job in (dataclasses.replace(other, read_by=first.tables) for other in others):
            with working(job), contextlib.closing(pool(job)) as workers:
                results[job.out] = _run_stages(workers, pieces, inputs, terms, found_before)
        return results | {first.out: _run_stages(readers, pieces, inputs, terms, found_before)}


def _run_stages(
    workers: Workers, pieces: list[read.Piece], inputs: list[str], terms: account_terms.Terms, found_before: list[Job]
) -> Prepared:
    """Guarantee: it completes the other part of a split, if that was `found_before`, only from the same records."""
    job = workers.job
    settings = reuse.settings_of(job)
    documents_read = sum(piece.documents for piece in pieces)
    shares, coins = read.wanted_shares(workers, pieces)

    tasks = [(piece.name, shares[piece.input], coins, documents_read) for piece in pieces]
    cleaned = workers.run("Filtering", clean.clean, tasks)
    records = sum(part["exact_digest"] for part in cleaned)
    for other in found_before:
        reuse.earlier_result(other, records)
    job.discard("text")
    shares = read.kept_shares(job, pieces, shares, [part["chosen"] for part in cleaned])
    documents = sum(part["documents"] for part in cleaned)
    tokens = sum(part["tokens"] for part in cleaned)

    characters, task_bytes = sum(piece.characters for piece in pieces), read.task_bytes(job)
    copies = deduplicate.find_all(workers, [part["marks"] for part in cleaned], characters, task_bytes)
    dropped = _total([part["dropped"] for part in cleaned] + copies)
    remarks = _total([part["remarks"] for part in cleaned])
    if not tokens:
        raise _no_text(job, inputs, dropped, remarks)

    runs = group.group_all(workers, list(map(bool, copies)), documents, tokens, task_bytes)
    truncated = sum(run.truncated for run in runs)
    examples.warn(job, remarks, dropped, truncated)

    in_tokenizer = any(piece.in_tokenizer for piece in pieces) or any(part["in_tokenizer"] for part in cleaned)
    manifest = write.write_all(workers, runs, cleaned, in_tokenizer)
    prepared = Prepared(
        documents_read=documents_read,
        documents_kept=documents_read - sum(dropped.values()),
        dropped=dropped,
        redactions=_total([part["redactions"] for part in cleaned]),
        empty_units=sum(run.empty_units for run in runs),
        truncated=truncated,
        units=manifest.get("stored_units", manifest["units"]),
        **{name: manifest[name] for name in ("unit", "sequences", "tokens", "fingerprint")},
    )
    counts = dataclasses.asdict(prepared)
    del counts["validation"]
    card.write_card(job, inputs, shares, counts, manifest)
    reuse.note(job.result, manifest["id"], settings, records, counts)
    if not job.public:
        account_terms.open_new(job.result, job.out, manifest, terms)
    write.seal(job, manifest)
    if job.public:
        declare(job.result)
    return prepared


def _resolved(path: Path) -> Path:
    return path if files.is_remote(path) else path.resolve()


def _filter_config(filters: bool | FilterConfig | Mapping[str, Any]) -> FilterConfig:
    if isinstance(filters, bool):
        return FilterConfig() if filters else FilterConfig.none()
    if isinstance(filters, Mapping):
        filters = configs.changed(FilterConfig(), filters)
    if filters.unsafe_words:  # A worker may have another working folder.
        return dataclasses.replace(filters, unsafe_words=str(files.local_path(filters.unsafe_words).absolute()))
    return filters


def _load_tokenizer(tokenizer: Tokenizer | str | Path) -> Tokenizer:
    if not isinstance(tokenizer, str | Path):
        return tokenizer
    if tokenizer == tokenizers.BYTES or Path(tokenizer).is_file():
        return tokenizers.load(tokenizer)
    from vaultgemma import runs  # Only here: it is a higher layer, and it takes seconds to import JAX.

    return runs.load_tokenizer(tokenizer)


def _overflow(given: str | None, reading: ReadConfig) -> str | None:
    if given is None:
        return "truncate" if reading.chat else None
    if given not in ("truncate", "drop"):
        raise InputError(f"--overflow is {given}. Set it to truncate or drop.")
    if not reading.has_prompts:
        raise InputError("--overflow is for examples with a prompt. Add --chat or --prompt-field, or leave it out.")
    return given


def _no_text(job: Job, inputs: list[str], dropped: dict[str, int], remarks: dict[str, int]) -> InputError:
    reasons = ", ".join(f"{count:,} as {reason}" for reason, count in dropped.items())
    if refusals := examples.refusals(remarks):
        return InputError(
            f"No conversation in {', '.join(inputs)} is left. {' '.join(refusals)} Change them to suit it, or use "
            "another model."
        )
    if examples.OVERFLOW in dropped or examples.LONG_PROMPT in dropped:
        return InputError(
            f"No example in {', '.join(inputs)} that could be kept fits in {job.sequence_length:,} tokens. Dropped: "
            f"{reasons}. Raise --seq-len."
        )
    if clean.NO_PROMPT_END in dropped:
        return InputError(
            f"No text in {', '.join(inputs)} that could be kept holds the --prompt-end. Dropped: {reasons}. Correct "
            "it, in its case and spacing too, or name the prompt's own field with --prompt-field."
        )
    if job.split:
        return InputError(
            f"With --validation {job.split.share:g}, no text of {', '.join(inputs)} is left for {job.split.part}. "
            f"Dropped: {reasons or 'nothing'}. Check the files and the filters, or change the share and remove the "
            "other part, if it was made."
        )
    suspect = "the assistant's turns" if job.reading.chat else "--text-field"
    fix = f"Dropped: {reasons}. Check {suspect} and the filters." if dropped else "Check the files."
    return InputError(f"There is no text in {', '.join(inputs)}. {fix}")


def _total(counts: list[dict[str, int]]) -> dict[str, Any]:
    """The sum for each name that was counted at all, in the order of the names."""
    total: collections.Counter[str] = collections.Counter()
    for some in counts:
        total.update(some)
    return {name: total[name] for name in sorted(total) if total[name]}


def _check(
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
