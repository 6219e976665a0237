import functools
import operator

import pytest

from tests import small
from tests.federated import wire
from vaultgemma.federated.transport import messages
from vaultgemma.privacy.lineage import Spending
from vaultgemma.train.optimizer import OptimizerConfig

SPENDING = Spending(run_id="run", mechanism=small.mechanism(steps=5), draws=2, data_id="data", silo="a")
UPDATE = messages.Update(
    profile=messages.Profile(size=9, local_steps=2, optimizer=OptimizerConfig(), spending=SPENDING, turn=1),
    task="digest",
    stretch=messages.Stretch(0, 0, 2),
    earlier_plan=False,
    key="",
    signature="",
    payload=b"abc",
)


def test_a_message_arrives_as_it_was_and_shows_damage_and_another_version():
    content = messages.pack(UPDATE)
    assert messages.unpack(content, messages.Reply) == UPDATE
    for damaged in (content[:-1], content[:-1] + b"d", b""):
        with pytest.raises(messages.ProtocolError, match="damaged"):
            messages.unpack(damaged, messages.Reply)
    with pytest.raises(messages.VersionError, match="version 1 has met version 5"):
        messages.unpack(wire.pack("hello", version=1), messages.Reply)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("kind", "train"),
        ("task", None),
        ("unknown\n" * 100, 1),
        ("earlier_plan", 1),
        ("stretch", [0, 0]),
        ("stretch", [0, -1, 2]),
        ("stretch", [0, 0, 2.0]),
        ("profile.turn", 2**62),
        ("profile.size", True),
        ("profile.local_steps", "2"),
        ("profile.optimizer.name", "other"),
        ("profile.optimizer.unknown", 1),
        ("profile.optimizer.warmup_steps", 1.0),
        ("profile.optimizer.learning_rate", float("nan")),
        ("profile.optimizer.learning_rate", 10**400),
        ("profile.spending.draws", 6),
        ("profile.spending.draws", "2"),
        ("profile.spending.not_private", [1]),
        ("profile.spending.mechanism.strategy", [0.1, 0.9]),
        ("profile.spending.mechanism.strategy", [1.7e308] * 4),
        ("profile.spending.mechanism.strategy", [1e-3] * 10**4),
    ],
    ids=lambda value: repr(value)[:40],
)
@pytest.mark.filterwarnings("ignore:overflow")
def test_a_wrong_field_is_refused_in_one_short_line(field, value):
    header, _ = wire.unpack(messages.pack(UPDATE))
    *parents, name = field.split(".")
    functools.reduce(operator.getitem, parents, header)[name] = value
    with pytest.raises(messages.ProtocolError, match=r"^the field .{1,80} is missing or malformed$"):
        messages.unpack(wire.pack(**header), messages.Reply)
