"""How the server reaches the silos. Requests and replies are bytes, which a link carries and never reads."""

from typing import NamedTuple, Protocol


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
