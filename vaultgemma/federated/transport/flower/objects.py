"""Bytes as Flower messages. Flower sends a message as an envelope and a tree of objects, each named by its SHA-256."""

import gc
import secrets
from typing import NamedTuple

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.app.message import remove_content_from_message
from flwr.proto.message_pb2 import ObjectTree
from flwr.supercore.inflatable.inflatable_object import (
    get_all_nested_objects,
    get_object_tree,
    iterate_object_tree,
    no_object_id_recompute,
)

KIND = "query"
OBJECTS = 3  # The message, its dictionary of records, and the one record.
_SWEEP_BYTES = 2**26


class Parts(NamedTuple):
    envelope: Message
    tree: ObjectTree
    objects: dict[str, bytes]


class Sweeper:
    """Starlette and httpx leave each body in a reference cycle, and Python's collector counts objects, not bytes."""

    def __init__(self) -> None:
        self._bytes = 0

    def count(self, size: int) -> None:
        self._bytes += size
        if self._bytes > _SWEEP_BYTES:
            self._bytes = 0
            gc.collect()


def wrap(content: bytes) -> RecordDict:
    # Flower shares equal objects between messages, and lets any node fetch or delete one whose name it can work out.
    return RecordDict({"vaultgemma": ConfigRecord({"content": content, "nonce": secrets.token_bytes(16)})})


def unwrap(message: Message) -> bytes:
    return message.content["vaultgemma"]["content"]


def split(message: Message) -> Parts:
    with no_object_id_recompute():
        message.metadata.__dict__["_message_id"] = message.object_id  # As Flower's grids do: there is no setter.
        objects = {name: part.deflate() for name, part in get_all_nested_objects(message).items()}
        return Parts(remove_content_from_message(message), get_object_tree(message), objects)


def names(tree: ObjectTree) -> list[str]:
    """The record's name comes first, and the message's last."""
    return [node.object_id for node in iterate_object_tree(tree)]


def read(record: bytes | None) -> bytes:
    """The content of a record, or ValueError. Flower's own reader follows references, which a peer can multiply."""
    try:
        content = ConfigRecord.inflate(record)["content"]
    except Exception:  # Flower's and protobuf's parsers raise errors of many kinds.
        content = None
    if not isinstance(content, bytes):
        raise ValueError("its message is malformed")
    return content
