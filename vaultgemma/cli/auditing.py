"""The commands that test the guarantee."""

import dataclasses
from typing import Annotated

import typer

from vaultgemma.cli.output import Json, show, wrap
from vaultgemma.runtime import signals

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


COMMANDS = (audit,)
