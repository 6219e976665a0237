"""The command that takes a chat model and conversations to a private model."""

import dataclasses
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from vaultgemma.cli import data
from vaultgemma.cli.output import Json, show, wrap
from vaultgemma.errors import InputError

if TYPE_CHECKING:
    from vaultgemma.jobs.finetune import Finetuned


def finetune(
    model: Annotated[str, typer.Argument(help="A chat model: a hub name, a Hugging Face folder or a run folder.")],
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="INPUT... [KEY=VALUE]...",
            help="Files or folders of conversations, or one prepared folder; and changes to the choices.",
        ),
    ],
    out: Annotated[str, typer.Option(help="The folder for the prepared data, the run, the model and the adapter.")],
    epsilon: Annotated[float | None, typer.Option(help="The budget. Needed, unless privacy.enabled=false.")] = None,
    user_field: Annotated[
        str | None,
        typer.Option(metavar="FIELD", help="The field that holds a user's id. Without it, ε is for a conversation."),
    ] = None,
    unit: Annotated[
        str | None,
        typer.Option(metavar="document|user", help="document, if no person has two records that have other fields."),
    ] = None,
    seq_len: Annotated[int | None, typer.Option(help="The most tokens of a conversation. By default 1024.")] = None,
    overflow: Annotated[
        str | None, typer.Option(metavar="truncate|drop", help="What becomes of a longer one. By default truncate.")
    ] = None,
    declared_units: data.DeclaredUnits = None,
    count_epsilon: data.CountEpsilon = None,
    public_count: data.PublicCount = False,
    budget: data.Budget = None,
    account: data.Account = None,
    filter: Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE", help="Change a filter's setting.")] = None,
    no_filters: Annotated[bool, typer.Option("--no-filters", help="Keep every conversation as it is.")] = False,
    encoding: Annotated[str | None, typer.Option(help="Of the inputs, if they are not UTF-8.")] = None,
    skip_broken: Annotated[bool, typer.Option("--skip-broken", help="Leave out records that cannot be read.")] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Prepare the data, make the checks and print the plan. Spend nothing.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Prepare conversations, train LoRA adapters on them privately, and export. The same command resumes."""
    overrides = [argument for argument in arguments if re.match(r"[\w.]+=", argument) and not Path(argument).exists()]
    inputs = [argument for argument in arguments if argument not in overrides]
    if not inputs:
        raise InputError("No input is given. Name a file of conversations after the model.")
    reading = {"encoding": encoding, "skip_broken": skip_broken or None}
    flags: dict[str, Any] = {
        "user_field": user_field,
        "unit": unit,
        "sequence_length": seq_len,
        "overflow": overflow,
        "declared_units": declared_units,
        "count_epsilon": count_epsilon,
        "public_count": public_count or None,
        "budget": budget,
        "account": account,
        "filters": data.filter_config(no_filters, filter or []) if no_filters or filter else None,
        "reading": _given(reading) or None,
    }
    from vaultgemma.jobs import finetune as job

    if dry_run:
        plan = job.dry_run(model, inputs, out, overrides, epsilon=epsilon, **_given(flags))
        words = str(plan).rpartition("\n")[0] + f"\nNothing was spent. The prepared data, in {plan.data}, is private."
        show(as_json, dataclasses.asdict(plan), wrap(words))
        return
    result = job.finetune(model, inputs, out, overrides, epsilon=epsilon, **_given(flags))
    show(as_json, result.summary(), "" if as_json else _outcome(result))


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _outcome(result: "Finetuned") -> str:
    from vaultgemma import runs
    from vaultgemma.privacy.report import in_words

    if result.model is None:
        return wrap(f"\nStep {result.step:,} is saved. Run the same command to resume, without any train.stop_after.")
    lines = ["", in_words(runs.read_report(result.run_dir)), ""]
    if result.heldout_loss is not None:
        before = "" if result.first_heldout_loss is None else f", from {result.first_heldout_loss:.3f}"
        lines.append(f"Held-out loss: {result.heldout_loss:.3f} nats per token{before}.")
    exports = f"the model in {result.model}" + (f" and the adapter in {result.adapter}" if result.adapter else "")
    lines.append(f"{'You may share' if result.private else 'NOT PRIVATE, and not to be shared, are'} {exports}.")
    lines.append(f"Keep {result.data} private: it holds the text, its data card and its account.")
    return wrap("\n".join(lines))


COMMANDS = (finetune,)
