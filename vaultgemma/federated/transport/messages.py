"""A message as bytes: a SHA-256 of the rest, the length of a JSON header, the header, and a payload."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self, TypeVar, get_args, get_type_hints

from vaultgemma.federated.settings import Algorithm, Compression

VERSION = 1
_Value = TypeVar("_Value")
_HEADER_AT = 36


class ProtocolError(Exception):
    """A message that cannot be used. The text is for the other side, so it holds nothing private."""


class VersionError(ProtocolError):
    """A message from another release."""


class Message(NamedTuple):
    header: dict[str, Any]
    payload: memoryview

    def get(self, key: str, kind: type[_Value]) -> _Value:
        return checked(self.header.get(key), key, kind)

    def get_or(self, key: str, default: _Value) -> _Value:
        return checked(self.header.get(key, default), key, type(default))

    @property
    def kind(self) -> str:
        return self.get("kind", str)


@dataclass(frozen=True, kw_only=True)
class Task:
    """What the server asks of a silo in a round. Equal tasks get the same reply."""

    federation: str
    round: int
    attempt: int  # Above 0 when secure aggregation needs new updates from the same weights.
    layout: str  # A digest of the weights' names and shapes.
    weights: str  # Their SHA-256.
    algorithm: Algorithm
    compression: Compression
    topk_fraction: float
    secure: bool

    @classmethod
    def of(cls, message: Message) -> Self:
        record = message.get("task", dict)
        values: dict[str, Any] = {}
        for name, kind in get_type_hints(cls).items():
            choices = get_args(kind)
            values[name] = checked(record.get(name), name, str if choices else kind)
            if choices and values[name] not in choices:
                raise ProtocolError(f"the {name} is unknown")
        if not 0 < values["topk_fraction"] <= 1 or (values["secure"] and values["compression"] != "none"):
            raise ProtocolError("the compression is impossible")
        return cls(**values)


def checked(value: Any, key: str, kind: type[_Value]) -> _Value:
    """Whole numbers on the wire are counts."""
    if type(value) is not kind or (isinstance(value, int) and not 0 <= value < 2**62):
        raise ProtocolError(f"the field {key} is missing or malformed")
    return value


def pack(kind: str, payload: bytes | memoryview = b"", **header: Any) -> bytes:
    text = json.dumps({"version": VERSION, "kind": kind, **header}, allow_nan=False).encode()
    head = len(text).to_bytes(4, "little") + text
    digest = hashlib.sha256(head)
    digest.update(payload)
    return b"".join([digest.digest(), head, payload])


def unpack(content: bytes) -> Message:
    view = memoryview(content)
    if hashlib.sha256(view[32:]).digest() != content[:32]:
        raise ProtocolError("the message is damaged")
    end = _HEADER_AT + int.from_bytes(view[32:_HEADER_AT], "little")
    try:
        header = json.loads(bytes(view[_HEADER_AT:end]))
        json.dumps(header, allow_nan=False)
        version = checked(header.get("version"), "version", int)
    except (ValueError, AttributeError, RecursionError):
        raise ProtocolError("the message has no header") from None
    if version != VERSION:
        raise VersionError(f"protocol version {version} has met version {VERSION}; install one release everywhere")
    return Message(header, view[end:])


class Reply(NamedTuple):
    ticket: str  # As `send` returned it.
    content: bytes | None  # None if the link knows that no reply will come.


class Link(Protocol):
    """A link may lose, delay or repeat a message. It may not confuse one silo with another."""

    def online(self) -> set[str]:
        """The names of the silos that can probably be reached."""

    def send(self, silo: str, request: bytes) -> str:
        """Hand over a request without waiting for its reply, and return a ticket for it."""

    def receive(self, timeout: float) -> list[Reply]:
        """The replies that have arrived since the last call, after waiting up to so many seconds for a first one."""
