"""The command that tries the devices."""

import dataclasses
import sys
from typing import Annotated

import typer

from vaultgemma.cli import joining
from vaultgemma.cli.output import Json, say, show
from vaultgemma.errors import InputError


def check(
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[CONFIG] [KEY=VALUE]...", help="By default vaultgemma_1b.")
    ] = None,
    scratch: Annotated[
        str | None, typer.Option(help="A folder or gs:// URL that all hosts see, for the short run's files.")
    ] = None,
    distributed: joining.Distributed = False,
    coordinator: joining.Coordinator = None,
    hosts: joining.Hosts = None,
    host_index: joining.HostIndex = None,
    as_json: Json = False,
) -> None:
    """Try the devices at hand: the noise, the clipping, a short private run and the speed. Exits 1 if one fails."""
    names = [argument for argument in arguments or [] if "=" not in argument]
    overrides = [argument for argument in arguments or [] if "=" in argument]
    if len(names) > 1:
        raise InputError(f"check takes one config, and was given {' and '.join(names)}. Write settings as KEY=VALUE.")
    with joining.as_asked(distributed, coordinator, hosts, host_index):
        from vaultgemma import hosts as job
        from vaultgemma.jobs import check as checks

        result = checks.check(names[0] if names else None, overrides, scratch=scratch)
        answers = result.device is None or job.is_leader()
    if answers:
        show(as_json, dataclasses.asdict(result), str(result))
    else:
        say(str(result), sys.stderr)  # The host whose log a user follows need not be the leader.
    if not result.passed:
        raise typer.Exit(1)


COMMANDS = (check,)
