"""The commands that state a guarantee, or test it."""

import dataclasses
import re
from typing import Annotated

import typer

from vaultgemma.cli.output import Json, show, wrap
from vaultgemma.errors import InputError
from vaultgemma.runtime import signals


def epsilon(
    dataset_size: Annotated[int, typer.Option(help="Units in the data set.")],
    batch_size: Annotated[int, typer.Option(help="Expected units in a step.")],
    steps: Annotated[int, typer.Option(help="Steps in the run.")],
    delta: Annotated[float, typer.Option(help="Usually about 1 / dataset size, or less.")],
    max_batch_size: Annotated[int | None, typer.Option(help="The cap at which a batch is truncated.")] = None,
    noise_multiplier: Annotated[float | None, typer.Option(help="Compute the ε of this noise.")] = None,
    epsilon: Annotated[float | None, typer.Option(help="Calibrate the noise and the cap to this ε.")] = None,
    bands: Annotated[str, typer.Option(help="Of correlated noise, as privacy.bands: a number, or auto.")] = "1",
    as_json: Json = False,
) -> None:
    """Compute ε for a noise multiplier, or the noise multiplier for an ε."""
    from vaultgemma.privacy import calibration
    from vaultgemma.privacy.statement import format_epsilon

    if bands != "auto" and not re.fullmatch(r"[0-9]{1,9}", bands):
        raise InputError(f"--bands is {bands!r}; give a whole number, or auto.")
    answer = calibration.solve(
        dataset_size=dataset_size,
        batch_size=batch_size,
        steps=steps,
        delta=delta,
        max_batch_size=max_batch_size,
        noise_multiplier=noise_multiplier,
        epsilon=epsilon,
        bands="auto" if bands == "auto" else int(bands),
    )
    cap = f"batches capped at {answer.max_batch_size:,}" if answer.max_batch_size else "plain Poisson sampling"
    words = f"ε = {format_epsilon(answer.epsilon)} at δ = {delta}, with noise multiplier {answer.noise_multiplier}"
    if answer.bands > 1:
        words += f" in {answer.bands} bands"
    words += f" and {cap}."
    if bands == "auto" and answer.bands > 1:
        words += (
            f"\nA run takes fewer bands if its devices lack room for {answer.bands - 1} more copies of the weights."
            f"\nA resume adds about {answer.resume_cost:.1%} to the noise in the weights, and nothing to ε."
        )
    show(as_json, {**dataclasses.asdict(answer), "delta": delta}, words)


def report(
    run: Annotated[str, typer.Argument(help="A run folder, an export as a folder or a hub name, or prepared data.")],
    account: Annotated[str | None, typer.Option(help="For read-only data: its runs' data.account.")] = None,
    html: Annotated[str | None, typer.Option(metavar="FILE", help="Also write a page to print and sign.")] = None,
    data_name: Annotated[str | None, typer.Option(help="For the page: what its reader calls the data set.")] = None,
    user_field: Annotated[str | None, typer.Option(help="For the page: the users' column, if not recorded.")] = None,
    audit: Annotated[
        list[str] | None, typer.Option(metavar="DIR|FILE", help="For the page: an audit.dir, or an audit's JSON.")
    ] = None,
    as_json: Json = False,
) -> None:
    """State a model's guarantee, computed afresh from its ledger or lineage, or all that a data set has spent."""
    from vaultgemma.data.sequences import is_prepared

    if html is None and (data_name is not None or user_field is not None or audit):
        raise InputError("--data-name, --user-field and --audit are for the page. Add --html FILE, or leave them out.")
    if is_prepared(run):
        if html is not None:
            raise InputError(f"--html is for a model, and {run} is prepared data. Name a run: its page has the total.")
        from vaultgemma.jobs import account as accounts

        spent = accounts.read(run, account)
        show(as_json, dataclasses.asdict(spent), wrap(str(spent)))
        return
    if account is not None:
        raise InputError(f"--account is for prepared data, and {run} is none. Leave it out.")
    from vaultgemma import runs
    from vaultgemma.privacy.report import in_words

    if html is None:
        guarantee = runs.read_report(run)
    else:
        from vaultgemma.jobs import statement

        guarantee = statement.write(run, html, data_name=data_name, user_field=user_field, audits=audit or ())
    show(as_json, guarantee, wrap(in_words(guarantee)))


def account(
    data: Annotated[str, typer.Argument(help="A prepared folder.")],
    enter: Annotated[list[str] | None, typer.Option(metavar="RUN", help="Enter an older run, or an export.")] = None,
    same_people: Annotated[
        bool, typer.Option("--same-people", help="Enter them though they read another folder, with these people.")
    ] = False,
    budget: Annotated[float | None, typer.Option(help="Set or lower the cap on the total ε.")] = None,
    budget_delta: Annotated[float | None, typer.Option(help="The cap's δ.")] = None,
    keep_in: Annotated[
        str | None, typer.Option(metavar="DATA|DIR", help="Share that folder's account, or move it to a new place.")
    ] = None,
    moved: Annotated[
        bool, typer.Option("--moved", help="Declare that this copy replaces the original, which is used no more.")
    ] = False,
    recover: Annotated[
        bool, typer.Option("--recover", help="Go on from what is left of a lost account. Every report will say so.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Change a data set's account: cap it, share or move it, or enter older runs."""
    from vaultgemma.jobs import account as accounts

    spent = accounts.change(
        data,
        enter=enter or (),
        same_people=same_people,
        budget=budget,
        budget_delta=budget_delta,
        keep_in=keep_in,
        moved=moved,
        recover=recover,
    )
    show(as_json, dataclasses.asdict(spent), wrap(str(spent)))


_REFUTED = 3  # Statuses 1 and 2 are errors, after which there is no verdict.


def audit(
    config: Annotated[str, typer.Argument(help="A YAML file, or the name of a shipped config such as audit.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Changes to the config, such as audit.kind=text."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Train on canaries for a 95% lower bound on ε. Exits with status 3 if that refutes the claimed ε."""
    with signals.stop_requests() as stop:
        from vaultgemma import config as configs
        from vaultgemma.evals import audit as audits

        result = audits.audit(configs.load(audits.AuditConfig, config, overrides or []), stop=stop)
    show(as_json, dataclasses.asdict(result), wrap(str(result)))
    if result.refuted:
        raise typer.Exit(_REFUTED)


COMMANDS = (epsilon, report, account, audit)
