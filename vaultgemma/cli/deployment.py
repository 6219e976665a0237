"""The commands that train across silos on many machines."""

import contextlib
import dataclasses
import logging
import os
from pathlib import Path
from typing import Annotated

import typer

from vaultgemma.cli import multihost
from vaultgemma.cli.output import Json, show, wrap
from vaultgemma.runtime import signals
from vaultgemma.storage import files

_Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Changes to the config.")]
_Out = Annotated[Path, typer.Option(help="The folder for the two files.")]
_Socket = Annotated[Path, typer.Option(help="The Unix socket between a silo's trainer and its relay.")]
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
    socket: _Socket = Path("silo.sock"),
    group: Annotated[
        str | None, typer.Option(help="The relay's group: it may open the socket, and may not enter the folders.")
    ] = None,
    distributed: multihost.Distributed = False,
    coordinator: multihost.Coordinator = None,
    hosts: multihost.Hosts = None,
    host_index: multihost.HostIndex = None,
) -> None:
    """Run a silo's trainer, which alone holds its data and budget, until SIGTERM or Ctrl-C. It needs a `relay`."""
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


def relay(
    server: Annotated[str, typer.Argument(metavar="HOST:PORT", help="The server's address.")],
    key: Annotated[Path, typer.Option(help="This silo's NAME.key.")],
    certificate: Annotated[Path, typer.Option(help="A copy of the server's certificate.")] = Path("keys/server.crt"),
    socket: _Socket = Path("silo.sock"),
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
