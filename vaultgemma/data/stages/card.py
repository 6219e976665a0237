"""The data card: how a prepared folder was made, in counts and settings. It quotes no text and no id."""

import collections
import dataclasses
from typing import Any

from vaultgemma.data.stages.job import Job
from vaultgemma.runtime.markup import in_markdown

NAME = "DATA_CARD.md"
_MOST_NAMED = 5


def text(job: Job, inputs: list[str], shares: list[float], counts: dict[str, Any], manifest: dict[str, Any]) -> str:
    # A pattern in a shell can name a file for each person, after that person.
    names = [
        in_markdown(name) if len(inputs) <= _MOST_NAMED else f"number {place}" for place, name in enumerate(inputs, 1)
    ]
    sources = [(", ".join(names) if len(inputs) <= _MOST_NAMED else "all", len(job.sources), "none", "100%")]
    if job.weights:
        counts_of = collections.Counter(job.input_of)
        sources = [(name, counts_of[i], str(job.weights[i]), f"{shares[i]:.1%}") for i, name in enumerate(names)]
    settings = {
        "tokenizer": job.tokenizer.identity,
        "sequence_length": job.sequence_length,
        "decontaminate": ", ".join(map(str, job.benchmarks)) or None,
        **dataclasses.asdict(job.reading),
        **dataclasses.asdict(job.filters),
    }
    totals = [(name.replace("_", " "), count) for name, count in counts.items() if isinstance(count, int)]
    sections = [
        "# Data card",
        f"Prepared data `{manifest['id']}`, with the **{job.unit}** as the unit of privacy. This card is as private as "
        f"the text: a run discloses only that id and the number of {job.unit}s.",
        *(f"**A run that trains on this data is not private.** {reason}" for reason in manifest["not_private"]),
        _table("Inputs", ("Input", "Files", "Weight", "Share kept by mixing"), sources),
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
    return "\n\n".join(sections) + "\n"


def _table(title: str, header: tuple[str, ...], rows: list[Any]) -> str:
    def line(cells: Any) -> str:
        return "| " + " | ".join(f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in cells) + " |"

    return f"## {title}\n\n" + ("\n".join(map(line, [header, ["---"] * len(header), *rows])) if rows else "None.")
