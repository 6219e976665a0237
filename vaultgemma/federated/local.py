"""A whole federation in one process: the same server and silos as across machines, over a transport that is a queue."""

import collections
import contextlib
import dataclasses
import itertools
import logging
import operator
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from vaultgemma.checkpoints.federation import SERVER, last_round, spent
from vaultgemma.checkpoints.folder import RunFolder
from vaultgemma.data import public, speeches
from vaultgemma.data import tokenizer as tokenizers
from vaultgemma.errors import InputError
from vaultgemma.federated import identities, outlook, server, silo
from vaultgemma.federated.settings import (
    LONGEST_SECONDS,
    LocalConfig,
    Member,
    ServerConfig,
    SharingConfig,
    SiloConfig,
    rounds_for_each,
)
from vaultgemma.federated.shared_model import SharedModel
from vaultgemma.federated.transport.messages import Delivery
from vaultgemma.runtime import logs, signals
from vaultgemma.storage import files
from vaultgemma.train import texts

_log = logging.getLogger(__name__)
_NO_WAIT = 1e-9


class LocalTransport:
    """Each call of `receive` answers the oldest request."""

    def __init__(self, handlers: Mapping[str, Callable[[bytes], bytes | None]]) -> None:
        self._handlers, self._tickets = handlers, map(str, itertools.count())
        self._queue: collections.deque[tuple[str, str, bytes]] = collections.deque()

    def online(self) -> set[str]:
        return set(self._handlers)

    def send(self, silo: str, request: bytes) -> str:
        ticket = next(self._tickets)
        self._queue.append((ticket, silo, request))
        return ticket

    def receive(self, timeout: float) -> list[Delivery]:
        if not self._queue:
            return []
        ticket, name, request = self._queue.popleft()
        return [Delivery(ticket, self._handlers[name](request))]


def federate(
    config: LocalConfig, *, devices: Sequence[Any] | None = None, stop: threading.Event | None = None
) -> server.Result:
    """Train every silo in turn, on the same devices; resume if run.dir holds a federation."""
    folder = server.checked_folder(config.run.dir)
    config = _with_demo_text(config, folder / "data")
    quiet_silos = logs.at_level("vaultgemma.train", logging.WARNING)
    with signals.stop_requests(stop) as stop, quiet_silos, contextlib.ExitStack() as held:
        own = _server_config(config)
        model = SharedModel(own)
        files.make_private(folder, "data")
        # Shared noise keeps a draw in memory alone, so a stop in the middle of a round would waste it.
        whole_rounds = config.federation.honest_silos is not None
        config = _with_identities(config, folder / "keys") if whole_rounds else config
        silos_stop = threading.Event() if whole_rounds else stop
        handlers = {}
        for name, settings in config.silos.items():
            _log.info("Starting the silo %s.", name)
            with _about(name):
                own_config = _with_begun_budget(config, _silo_config(config, settings))
                opened = held.enter_context(silo.opened(own_config, devices=devices, stop=silos_stop))
            handlers[name] = opened.handle
        return server.serve(own, LocalTransport(handlers), stop=stop, model=model, whole_rounds=whole_rounds)


def dry_run(config: LocalConfig, *, devices: Sequence[Any] | None = None) -> outlook.Outlook:
    """Make the checks of each silo's start, and work out the noise that it would face. It writes and spends nothing."""
    folder = server.checked_folder(config.run.dir)
    with tempfile.TemporaryDirectory() as scratch, logs.at_level("vaultgemma.train", logging.WARNING):
        data, keys = ((folder if (folder / part).exists() else Path(scratch)) / part for part in ("data", "keys"))
        config = _with_demo_text(config, data)
        SharedModel(_server_config(config))
        if config.federation.honest_silos is not None:
            config = _with_identities(config, keys)
        starts = {}
        for name, settings in config.silos.items():
            with _about(name):
                starts[name] = outlook.at_start(_with_begun_budget(config, _silo_config(config, settings)), devices)
    return outlook.of_all(config, starts, spent(folder, None)[0])


def _with_demo_text(config: LocalConfig, out: Path) -> LocalConfig:
    """The config with a folder under `out` for each `speeches:FIRST-LAST` and `speeches:heldout`, made if need be."""

    def folder(name: str | None) -> str | None:
        return speeches.folder(name, out, config.model.vocab_size, config.model.sequence_length)

    silos = {}
    for name, settings in config.silos.items():
        own = dataclasses.replace(
            settings.data, train=folder(settings.data.train), heldout=folder(settings.data.heldout)
        )
        silos[name] = dataclasses.replace(settings, data=own)
    data = dataclasses.replace(config.data, heldout=folder(config.data.heldout))
    return dataclasses.replace(config, data=data, silos=silos)


def _with_identities(config: LocalConfig, folder: Path) -> LocalConfig:
    """The config with an identity key in `folder` for each silo, made if need be."""
    paths = {name: identities.path_in(folder, name) for name in config.silos}
    for name, path in paths.items():
        if not path.exists():
            identities.make(name, folder)
    entries = tuple(identities.entry(name, identities.load(path)) for name, path in paths.items())
    silos = {}
    for name, settings in config.silos.items():
        sharing = dataclasses.replace(settings.federation, identity_key=str(paths[name]), identities=entries)
        # Whoever could time the replies here can read the text, so they need not wait.
        own = dataclasses.replace(settings.silo, round_seconds=settings.silo.round_seconds or _NO_WAIT)
        silos[name] = dataclasses.replace(settings, federation=sharing, silo=own)
    return dataclasses.replace(config, silos=silos)


def _server_config(config: LocalConfig) -> ServerConfig:
    """Checks every silo's data, before any silo has a folder."""
    data, asked = config.data, config.federation
    sharing = SharingConfig(honest_silos=asked.honest_silos, dishonest_silos=asked.dishonest_silos)
    has_begun = last_round(files.local_path(config.run.dir or "") / SERVER) is not None
    for name, settings in config.silos.items():
        with _about(name):
            if settings.silo.name != name:
                raise InputError("silo.name is the section's name here. Remove that key.")
            _check_one_model(config, settings)
            if settings.federation != sharing:
                raise InputError(
                    "Here all silos have the server's federation.honest_silos and federation.dishonest_silos, and "
                    "their identity keys are made for them. Remove what else the section federation says of this silo."
                )
            train, heldout = texts.open_data(dataclasses.replace(settings.data, heldout=data.heldout))
            if heldout is not None and public.shares_text(heldout, train):
                texts.refuse_shared_text(heldout, Path(config.run.dir or ""), is_known=has_begun)
                data = dataclasses.replace(data, heldout=None)
        if not (data.heldout or data.tokenizer or config.train.init_from):
            saved = [str(path) for path in sorted(train.folder.glob("tokenizer.*"))]
            data = dataclasses.replace(data, tokenizer=saved[0] if saved else tokenizers.BYTES)
    # Silos take turns here, so a long wait is no sign of a failure.
    rules = dataclasses.replace(
        config.federation, timeout_seconds=LONGEST_SECONDS, resend_seconds=LONGEST_SECONDS, patience_seconds=0
    )
    members = dict.fromkeys(config.silos, Member())
    return ServerConfig(
        run=config.run, data=data, model=config.model, federation=rules, train=config.train, silos=members
    )


def _check_one_model(config: LocalConfig, settings: SiloConfig) -> None:
    ours = {f"model.{name}": value for name, value in config.model.architecture().items()}
    ours |= {"train.init_from": config.train.init_from, "silo.personal": config.federation.personal}
    if differing := [key for key, value in ours.items() if operator.attrgetter(key)(settings) != value]:
        raise InputError(f"All silos train one model, so {differing[0]} cannot be this one's own. Remove it here.")


def _silo_config(config: LocalConfig, settings: SiloConfig) -> SiloConfig:
    """The server scores the shared model, so a silo need not score its own on the same text."""
    if settings.data.heldout != config.data.heldout or settings.silo.personal:
        return settings
    return dataclasses.replace(settings, data=dataclasses.replace(settings.data, heldout=None))


def _with_begun_budget(config: LocalConfig, settings: SiloConfig) -> SiloConfig:
    """federation.rounds sizes a new silo's budget. A begun one keeps its own, however many rounds are asked for now."""
    rules, folder = config.federation, RunFolder(settings.run.dir or "")
    is_implied = settings.silo.rounds == rounds_for_each(rules.rounds, rules.participants, len(config.silos))
    if settings.privacy.steps is not None or not is_implied or folder.is_new():
        return settings
    steps = folder.open_ledger().plan.mechanism.steps
    if settings.silo.local_steps != "auto" and steps != settings.silo.local_steps * (settings.silo.rounds or 0):
        _log.info("The silo %s keeps the budget of %d steps that it began with.", settings.silo.name, steps)
    return dataclasses.replace(settings, privacy=dataclasses.replace(settings.privacy, steps=steps))


@contextlib.contextmanager
def _about(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"In silos.{name}: {error}") from None
