"""The protocol between a server and its silos: each message as a record, its bytes, and what carries them.

    The server asks    A silo answers
    Greet              Hello
    Train              More, until it has all the weights; then Update, or Declined
    Mask               Piece, the first of its masked update
    Fetch              Piece, a further one

Any request may also be answered with Error. Neither side trusts the other, so pydantic checks each record that
arrives against its annotations: a missing, unknown or mistyped field is refused.
"""

import dataclasses
import functools
import hashlib
import json
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple, Protocol

import pydantic
from pydantic import AfterValidator, Field

from vaultgemma.errors import check_range
from vaultgemma.federated.settings import MOST_LOCAL_STEPS, MOST_PHASES, Algorithm, Compression, check_name
from vaultgemma.privacy.lineage import Spending
from vaultgemma.privacy.options import bands
from vaultgemma.privacy.settings import MOST_BANDS
from vaultgemma.storage import files
from vaultgemma.train.optimizer import OptimizerConfig

VERSION = 5
MOST_RUNS = 256  # In one message.
_DIGEST_END, _LENGTH_END = 32, 36  # Places in a message's bytes.


class ProtocolError(Exception):
    """A message that cannot be used. The text is for the other side, so it holds nothing private."""


class VersionError(ProtocolError):
    """A message from another release."""


# The parts of messages.


def _check_run(run: Spending) -> Spending:
    check_range("the number of phases", len(run.mechanism.phases), at_most=MOST_PHASES)
    check_range("bands", run.mechanism.bands, at_most=MOST_BANDS)
    return run


def _check_silo(run: Spending) -> Spending:
    check_name(run.silo or "")
    return run


def _check_noise(run: Spending) -> Spending:
    check_range("the noise's variance", bands.variances(run.mechanism.strategy)[-1], at_most=10**6)
    return run


Count = Annotated[int, Field(ge=0, lt=2**62)]
SiloRun = Annotated[Spending, AfterValidator(_check_run)]


class Stretch(NamedTuple):
    """The local steps of one round."""

    first_step: Count
    first_draw: Count  # Ahead of the step, if a crash has lost draws that were charged.
    steps: Count

    @property
    def end_draw(self) -> int:
        return self.first_draw + self.steps


@dataclass(frozen=True, kw_only=True)
class Task:
    """What the server asks of a silo in a round. Equal tasks get the same reply.

    Silos store a task's digest. If a field changed, they would pay again for a round that was under way.
    """

    federation: str  # Its random id.
    round: Count
    attempt: Count  # Above 0 when secure aggregation needs new updates from the same weights.
    layout: str  # A digest of the weights' names and shapes.
    weights: str  # Their SHA-256.
    algorithm: Algorithm
    compression: Compression
    topk_fraction: Annotated[float, Field(gt=0, le=1)]
    secure: bool

    def __post_init__(self) -> None:
        if self.secure and self.compression != "none":
            raise ValueError("a masked update cannot be compressed")

    @functools.cached_property
    def digest(self) -> str:
        return files.digest(dataclasses.asdict(self))


@dataclass(frozen=True, kw_only=True)
class Profile:
    """What a silo says about itself. All of it is settings and counts; none depends on text."""

    size: Annotated[int, Field(ge=1, lt=2**62)]  # For its weight in the average.
    local_steps: Annotated[int, Field(ge=1, le=MOST_LOCAL_STEPS)]
    optimizer: OptimizerConfig
    spending: Annotated[SiloRun, AfterValidator(_check_noise)]
    turn: Count  # Of the last task that it began. A new task needs a higher one.

    @property
    def retired(self) -> bool:
        return self.spending.draws == self.spending.mechanism.steps

    def steps_from(self, draw: int) -> int:
        """The steps of a round that begins at this draw. The last round has what is left of the budget."""
        return min(self.local_steps, self.spending.mechanism.steps - draw)


@dataclass(frozen=True, kw_only=True)
class OtherRuns:
    """The runs on a silo's data, other than its present one, which its own report must count."""

    runs: Annotated[tuple[SiloRun, ...], Field(max_length=MOST_RUNS)]
    together: tuple[tuple[str, ...], ...]  # As in a Lineage.


@pydantic.with_config(pydantic.ConfigDict(strict=True, extra="forbid", allow_inf_nan=False))
@dataclass(frozen=True, kw_only=True)
class Message:
    version: int = VERSION
    payload: Any = b""  # Bytes, or a view of them. They follow the JSON of the other fields.


# The server's requests.


@dataclass(frozen=True, kw_only=True)
class Greet(Message):
    kind: Literal["greet"] = "greet"
    other_runs: OtherRuns


@dataclass(frozen=True, kw_only=True)
class Train(Message):
    """The payload is a piece of the weights."""

    kind: Literal["train"] = "train"
    task: Task
    turn: Count
    offset: Count  # Of the piece, in bytes.
    limit: Count  # The most bytes for the reply's payload.
    charged: Count  # The draws that the server has seen the silo spend.
    most_steps: Count  # That the server would accept in an update.
    other_runs: OtherRuns


@dataclass(frozen=True, kw_only=True)
class Mask(Message):
    kind: Literal["mask"] = "mask"
    task: Task
    cohort: dict[str, str]  # The public key of each silo in the sum.
    signatures: dict[str, str]  # Of those keys, where the silos share their noise.
    share: float  # This silo's weight in the sum.
    length_unit: Annotated[float, Field(ge=1)]  # The silo divides its term of τ_eff by this, to fit the fixed point.
    limit: Count


@dataclass(frozen=True, kw_only=True)
class Fetch(Message):
    kind: Literal["fetch"] = "fetch"
    task: Task
    offset: Count
    limit: Count


# A silo's replies. They name a task by its digest.


@dataclass(frozen=True, kw_only=True)
class Hello(Message):
    kind: Literal["hello"] = "hello"
    profile: Profile
    identity: dict[str, Any]  # Of its model, which must be the server's.
    # What any server has told it of, as `OtherRuns`. Their names go into this server's report.
    other_runs: Annotated[tuple[Annotated[SiloRun, AfterValidator(_check_silo)], ...], Field(max_length=MOST_RUNS)]


@dataclass(frozen=True, kw_only=True)
class More(Message):
    kind: Literal["more"] = "more"
    offset: Count  # The bytes of the weights that it has.


@dataclass(frozen=True, kw_only=True)
class Declined(Message):
    """No update: the request is `stale`, or the silo has `retired` with its budget spent, or it is `stopping`."""

    kind: Literal["stale", "retired", "stopping"]
    profile: Profile


@dataclass(frozen=True, kw_only=True)
class Update(Message):
    """The payload is the first piece of the update. Under secure aggregation there is a `key` instead."""

    kind: Literal["update"] = "update"
    profile: Profile
    task: str
    stretch: Stretch
    earlier_plan: bool  # The steps are from before a restart that changed their number.
    key: str
    signature: str  # Of the key, by a silo that shares its noise.


@dataclass(frozen=True, kw_only=True)
class Piece(Message):
    kind: Literal["piece"] = "piece"
    task: str


@dataclass(frozen=True, kw_only=True)
class Error(Message):
    kind: Literal["error"] = "error"
    reason: str


Request = Greet | Train | Mask | Fetch
Reply = Hello | More | Declined | Update | Piece | Error


# Messages as bytes.


def pack(message: Message) -> bytes:
    header = dataclasses.asdict(dataclasses.replace(message, payload=None))
    del header["payload"]
    return seal(json.dumps(header, allow_nan=False).encode(), message.payload)


def unpack(content: bytes, kinds: Any, version: int = VERSION) -> Any:
    """The message in `content`, or ProtocolError unless it is one of `kinds`, a union such as Request."""
    header, payload = unseal(content)
    try:
        found = _Versioned.model_validate_json(header, strict=True).version
        if found != version:
            raise VersionError(f"protocol version {found} has met version {version}; install one release everywhere")
        message = _validator(kinds).validate_json(header)
    except pydantic.ValidationError as error:
        # Pydantic's own text quotes the message, which may be of any length and would go into the log.
        place = ".".join(map(str, error.errors()[0]["loc"])) or "kind"
        raise ProtocolError(f"the field {place[:60]!r} is missing or malformed") from None
    return dataclasses.replace(message, payload=payload)


def seal(header: bytes, payload: bytes | memoryview) -> bytes:
    """A SHA-256 of the rest, the header's length, the header and the payload."""
    head = len(header).to_bytes(_LENGTH_END - _DIGEST_END, "little") + header
    digest = hashlib.sha256(head)
    digest.update(payload)
    return b"".join([digest.digest(), head, payload])


def unseal(content: bytes) -> tuple[bytes, memoryview]:
    view = memoryview(content)
    if hashlib.sha256(view[_DIGEST_END:]).digest() != content[:_DIGEST_END]:
        raise ProtocolError("the message is damaged")
    header_end = _LENGTH_END + int.from_bytes(view[_DIGEST_END:_LENGTH_END], "little")
    return bytes(view[_LENGTH_END:header_end]), view[header_end:]


class _Versioned(pydantic.BaseModel):
    version: Count


@functools.cache
def _validator(kinds: Any) -> pydantic.TypeAdapter:
    return pydantic.TypeAdapter(Annotated[kinds, Field(discriminator="kind")])


# What carries the bytes.


class Delivery(NamedTuple):
    ticket: str  # As `send` returned it.
    content: bytes | None  # The reply, or None if the transport knows that none will come.


class Transport(Protocol):
    """How the server reaches the silos. It may lose, delay or repeat a message, but never confuse two silos."""

    def online(self) -> set[str]:
        """The names of the silos that can probably be reached."""

    def send(self, silo: str, request: bytes) -> str:
        """Hand over a request without waiting for its reply, and return a ticket for it."""

    def receive(self, timeout: float) -> list[Delivery]:
        """The replies that have arrived since the last call, after waiting up to so many seconds for a first one."""
