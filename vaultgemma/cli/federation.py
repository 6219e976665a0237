"""The commands that train across silos on one machine."""

import dataclasses
from typing import Annotated

import typer

from vaultgemma.cli.output import Json, show, wrap
from vaultgemma.runtime import signals


def federate(
    config: Annotated[str, typer.Argument(help="A YAML file, or the name of a shipped config: federated_demo.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Changes to the config.")
    ] = None,
    dry_run: Annotated[
        bool,
        typer.Option(
            "--dry-run", help="Print each silo's ε, and its noise alone, federated and pooled. Spend nothing."
        ),
    ] = False,
    as_json: Json = False,
) -> None:
    """Train across silos on this machine, each under its own guarantee, or resume the federation in run.dir."""
    with signals.stop_requests() as stop:
        from vaultgemma import config as configs
        from vaultgemma.federated.settings import LocalConfig

        settings = configs.load(LocalConfig, config, overrides or [])
        from vaultgemma.federated import local

        result = local.dry_run(settings) if dry_run else local.federate(settings, stop=stop)
    show(as_json, dataclasses.asdict(result), wrap(f"\n{result}"))


COMMANDS = (federate,)
