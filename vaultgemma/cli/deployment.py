"""The commands that train across silos on many machines."""

import contextlib
import dataclasses
import logging
import os
import re
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated, Any

import typer

from vaultgemma.cli import multihost
from vaultgemma.cli.output import Json, show, wrap
from vaultgemma.errors import InputError
from vaultgemma.runtime import signals
from vaultgemma.storage import files

_Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Changes to the config.")]
_Out = Annotated[Path, typer.Option(help="The folder for the two files.")]
_Socket = Annotated[Path, typer.Option(help="The Unix socket between a silo's trainer and its relay.")]
_SOCKET = Path("silo.sock")
_log = logging.getLogger(__name__)


def server_key(
    hosts: Annotated[list[str], typer.Argument(help="Each name or address at which silos will reach the server.")],
    out: _Out = Path("keys"),
    days: Annotated[int, typer.Option(help="How long the certificate is valid.")] = 365,
    as_json: Json = False,
) -> None:
    """Make the TLS key and certificate of a federation's server."""
    from vaultgemma.federated.transport.flower import keys

    _show_public(as_json, keys.make_server_key(hosts, files.local_path(out), days), "each silo")


def silo_key(
    name: Annotated[str, typer.Argument(help="The silo's name in the server's config.")],
    out: _Out = Path("keys"),
    as_json: Json = False,
) -> None:
    """Make the key with which a silo's relay proves who it is."""
    from vaultgemma.federated.transport.flower import keys

    _show_public(as_json, keys.make_silo_key(name, files.local_path(out)), "the server, for its keys folder")


def identity_key(
    name: Annotated[str, typer.Argument(help="The silo's name in the server's config.")],
    out: Annotated[Path, typer.Option(help="The folder for NAME.identity.")] = Path("keys"),
    as_json: Json = False,
) -> None:
    """Make the key by which silos that share their noise know this one's trainer."""
    from vaultgemma.federated import identities

    folder = files.local_path(out)
    entry, path = identities.make(name, folder), identities.path_in(folder, name)
    words = (
        f"Give {path} to this silo's trainer alone, as federation.identity_key. Send this line to every other silo, "
        f"and not through the server. Each silo lists all the lines in federation.identities.\n{entry}"
    )
    show(as_json, {"path": str(path), "identity": entry}, words)


def serve(
    config: Annotated[str, typer.Argument(help="The server's YAML file.")],
    overrides: _Overrides = None,
    keys: Annotated[Path, typer.Option(help="The folder of the server's pair and each silo's NAME.pub.")] = Path(
        "keys"
    ),
    listen: Annotated[str, typer.Option(metavar="HOST:PORT", help="Where the silos connect.")] = "127.0.0.1:9092",
    as_json: Json = False,
) -> None:
    """Run a federation's server on Flower, or resume the one in run.dir. SIGTERM and Ctrl-C stop it."""
    from vaultgemma.federated.transport.flower import setup

    address = setup.address(listen, "--listen")
    with signals.stop_requests() as stop:
        setup.import_flower()
        from vaultgemma import config as configs
        from vaultgemma.federated import server
        from vaultgemma.federated.settings import ServerConfig
        from vaultgemma.federated.transport.flower import superlink

        settings = configs.load(ServerConfig, config, overrides or [])
        names, piece_bytes = list(settings.silos), settings.federation.piece_bytes
        with superlink.listening(address, files.local_path(keys), names, piece_bytes) as transport:
            result = server.serve(settings, transport, stop=stop)
    show(as_json, dataclasses.asdict(result), wrap(str(result)))


def silo(
    config: Annotated[str, typer.Argument(help="The silo's YAML file.")],
    overrides: _Overrides = None,
    socket: _Socket = _SOCKET,
    group: Annotated[
        str | None, typer.Option(help="The relay's group: it may open the socket, and may not enter the folders.")
    ] = None,
    distributed: multihost.Distributed = False,
    coordinator: multihost.Coordinator = None,
    hosts: multihost.Hosts = None,
    host_index: multihost.HostIndex = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print its ε, and its noise alone, federated and pooled. Spend nothing.")
    ] = False,
    others: Annotated[
        str | None, typer.Option(metavar="N,N,...", help="With --dry-run: the other silos' numbers of units.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Run a silo's trainer, which alone holds its data and budget, until SIGTERM or Ctrl-C. It needs a `relay`."""
    if not dry_run and (others is not None or as_json):
        raise InputError("--others and --json are for a dry run. Add --dry-run, or leave them out.")
    if dry_run:
        if group is not None or socket != _SOCKET:
            raise InputError("A dry run opens no socket. Leave out --socket and --group.")
        _dry_run(
            config, overrides or [], others, multihost.joined(distributed, coordinator, hosts, host_index), as_json
        )
        return
    os.umask(0o077)  # The relay's user must not read the ledger or the personal layers.
    with_peers, path = multihost.joined(distributed, coordinator, hosts, host_index), files.local_path(socket)
    with signals.stop_requests() as stop:
        from vaultgemma import config as configs
        from vaultgemma import hosts as job
        from vaultgemma.federated.settings import SiloConfig
        from vaultgemma.federated.transport import socket as sockets

        with with_peers, contextlib.ExitStack() as stack:
            settings = job.together(lambda: configs.load(SiloConfig, config, overrides or []))
            private = [files.stored_path(folder) for folder in (settings.data.train, settings.run.dir) if folder]
            listener = job.together(
                lambda: stack.enter_context(sockets.listening(path, group, private)) if job.is_leader() else None
            )
            from vaultgemma.federated.silo import opened

            with opened(settings, stop=stop) as own:
                if listener is None:
                    own.trainer.follow()
                else:
                    _log.info("Silo %s is ready for its relay at %s.", own.name, path)
                    sockets.serve(listener, own.handle, stop)


def _dry_run(
    config: str, overrides: list[str], others: str | None, with_peers: AbstractContextManager[Any], as_json: bool
) -> None:
    if others is not None and not re.fullmatch(r"\d{1,12}(,\s*[1-9]\d{0,11}){0,999}", others, re.ASCII):
        raise InputError("--others takes each other silo's number of units in plain digits, such as 12000,4500.")
    from vaultgemma import config as configs
    from vaultgemma import hosts
    from vaultgemma.federated import outlook
    from vaultgemma.federated.settings import SiloConfig

    with with_peers:
        settings = hosts.together(lambda: configs.load(SiloConfig, config, overrides))
        found = outlook.of_silo(settings, [*map(int, others.split(","))] if others else [])
        if hosts.is_leader():
            show(as_json, dataclasses.asdict(found), wrap(str(found)))


def relay(
    server: Annotated[str, typer.Argument(metavar="HOST:PORT", help="The server's address.")],
    key: Annotated[Path, typer.Option(help="This silo's NAME.key.")],
    certificate: Annotated[Path, typer.Option(help="A copy of the server's certificate.")] = Path("keys/server.crt"),
    socket: _Socket = _SOCKET,
) -> None:
    """Run a silo's Flower node, which connects its trainer to the server, until SIGTERM or Ctrl-C."""
    from vaultgemma.federated.transport.flower import setup

    address = setup.address(server, "The server's address")
    with signals.stop_requests() as stop:
        setup.import_flower()
        from vaultgemma.federated.transport.flower import relay as relays

        relays.relay(address, files.local_path(certificate), files.local_path(key), files.local_path(socket), stop)


def _show_public(as_json: bool, path: Path, receiver: str) -> None:
    from vaultgemma.federated.transport.flower import keys

    digest = keys.fingerprint(path.read_bytes())
    words = f"Send {path} to {receiver}. Its private key, beside it, stays here.\nCompare its SHA-256 there: {digest}"
    show(as_json, {"path": str(path), "sha256": digest}, words)


COMMANDS = (server_key, silo_key, identity_key, serve, silo, relay)
