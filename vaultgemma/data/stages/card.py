"""The data card, which says in counts and settings how a folder was made. It quotes no text and no id."""

import collections
import dataclasses
from typing import Any

from vaultgemma.data.stages import padding
from vaultgemma.data.stages.job import Job
from vaultgemma.runtime.markup import in_markdown
from vaultgemma.storage import files

CARD_NAME = "DATA_CARD.md"
_MOST_NAMED = 5


def write_card(
    job: Job, inputs: list[str], shares: list[float], counts: dict[str, Any], manifest: dict[str, Any]
) -> None:
    settings = {
        "tokenizer": job.tokenizer.identity,
        "sequence_length": job.sequence_length,
        "overflow": job.overflow,
        "decontaminate": ", ".join(map(str, job.benchmarks)) or None,
        "validation": f"{job.split.share:g}, and this is the {job.split.part} part" if job.split else None,
        **dataclasses.asdict(job.reading),
        **dataclasses.asdict(job.filters),
    }
    for number, own in job.own_fields.items():
        settings |= {f"{key} of input {number}": value for key, value in own.items()}
    totals = [(name.replace("_", " "), count) for name, count in counts.items() if isinstance(count, int)]
    disclosed = f"the number of {job.unit}s."
    if job.hiding:
        disclosed = f"the padded number of {job.unit}s, {manifest['units']:,}. {padding.in_words(manifest)}"
    sections = [
        "# Data card",
        f"Prepared data `{manifest['id']}`, with the **{job.unit}** as the unit of privacy. This card is as private as "
        f"the text: a run discloses only that id and {disclosed}",
        *(f"**A run that trains on this data is not private.** {reason}" for reason in manifest["not_private"]),
        _table("Inputs", ("Input", "Files", "Weight", "Share kept by mixing"), _input_rows(job, inputs, shares)),
        *_filters_not_run(job),
        *_whole_examples(job),
        _table("Counts", ("What", "Count"), totals),
        _table("Dropped documents", ("Reason", "Count"), list(counts["dropped"].items())),
        _table("Redactions", ("Kind", "Count"), list(counts["redactions"].items())),
        "Redaction is best effort, and no part of the guarantee. Its counts include documents later found to repeat.",
        _table(
            "Settings",
            ("Key", "Value"),
            [(f"`{key}`", in_markdown(str(value))) for key, value in settings.items()],
        ),
    ]
    card = "\n\n".join(sections) + "\n"
    files.write(job.result / CARD_NAME, card.encode(errors="replace"), replace=True)


def _filters_not_run(job: Job) -> list[str]:
    if not job.tokenized:
        return []
    names = ", ".join(f"`{name}`" for name in job.filters.needing_text)
    outcome = f"**These filters could not run on them:** {names}." if names else "No filter that needs text was on."
    return [
        "## Tokenized inputs",
        f"{job.tokenized:,} of the {len(job.sources):,} files held ids, which were not redacted. {outcome} Any other "
        "filter, and deduplication, read the text that the ids spell.",
    ]


def _whole_examples(job: Job) -> list[str]:
    if not job.overflow:
        return []
    words = "Each sequence holds one example, from its start. One that was too long is counted as truncated or dropped."
    if job.reading.chat:
        words += " Each is a conversation in the model's chat template, and only the assistant's turns are scored."
    return ["## Examples", words]


def _input_rows(job: Job, inputs: list[str], shares: list[float]) -> list[tuple[str, int, str, str]]:
    # A pattern in a shell can name a file for each person, after that person.
    are_named = len(inputs) <= _MOST_NAMED
    names = [in_markdown(name) if are_named else f"number {place}" for place, name in enumerate(inputs, 1)]
    if not job.weights:
        return [(", ".join(names) if are_named else "all", len(job.sources), "none", "100%")]
    files_of = collections.Counter(job.input_of)
    return [(name, files_of[i], str(job.weights[i]), f"{shares[i]:.1%}") for i, name in enumerate(names)]


def _table(title: str, header: tuple[str, ...], rows: list[Any]) -> str:
    if not rows:
        return f"## {title}\n\nNone."
    lines = [f"## {title}", ""]
    for row in [header, ["---" for _ in header], *rows]:
        cells = [f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in row]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)
