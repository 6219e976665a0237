"""A whole federation in one process: the same server and silos as across machines, over a link that is a queue."""

import collections
import contextlib
import dataclasses
import itertools
import logging
import operator
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from vaultgemma import logs, signals
from vaultgemma.data import tokenizer as tokenizers
from vaultgemma.errors import InputError
from vaultgemma.federated import demo_text, server, silo
from vaultgemma.federated.link import Reply
from vaultgemma.federated.settings import LONGEST_SECONDS, LocalConfig, Member, ServerConfig, SiloConfig
from vaultgemma.federated.shared_model import SharedModel
from vaultgemma.train import inputs

_log = logging.getLogger(__name__)


class LocalLink:
    """Each call of `receive` answers the oldest request."""

    def __init__(self, handlers: Mapping[str, Callable[[bytes], bytes | None]]) -> None:
        self._handlers, self._tickets = handlers, map(str, itertools.count())
        self._queue: collections.deque[tuple[str, str, bytes]] = collections.deque()

    def online(self) -> set[str]:
        return set(self._handlers)

    def send(self, silo: str, request: bytes) -> str:
        self._queue.append((ticket := next(self._tickets), silo, request))
        return ticket

    def receive(self, timeout: float) -> list[Reply]:
        if not self._queue:
            return []
        ticket, name, request = self._queue.popleft()
        return [Reply(ticket, self._handlers[name](request))]


def federate(
    config: LocalConfig, *, devices: Sequence[Any] | None = None, stop: threading.Event | None = None
) -> server.Result:
    """Train every silo in turn, on the same devices; resume if run.dir holds a federation."""
    config = demo_text.prepared(config, server.checked_folder(config.run.dir) / "data")
    quiet_silos = logs.at_level("vaultgemma.train", logging.WARNING)
    with signals.stop_requests(stop) as stop, quiet_silos, contextlib.ExitStack() as held:
        own = _server_config(config)
        model = SharedModel(own)
        handlers = {}
        for name, settings in config.silos.items():
            _log.info("Starting the silo %s.", name)
            with _about(name):
                opened = held.enter_context(silo.opened(_silo_config(config, settings), devices=devices, stop=stop))
            handlers[name] = opened.handle
        return server.serve(own, LocalLink(handlers), stop=stop, model=model)


def _server_config(config: LocalConfig) -> ServerConfig:
    """Checks every silo's data, before any silo has a folder."""
    data = config.data
    for name, settings in config.silos.items():
        with _about(name):
            if settings.silo.name != name:
                raise InputError("silo.name is the section's name here. Remove that key.")
            _check_one_model(config, settings)
            train, _ = inputs.open_data(dataclasses.replace(settings.data, heldout=data.heldout))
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


@contextlib.contextmanager
def _about(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"In silos.{name}: {error}") from None
