import json

import pytest

from tests.small import mechanism
from vaultgemma.privacy import accounting, report, statement
from vaultgemma.privacy.ledger import Ledger, Plan


def build(folder, plan, reasons=()):
    ledger = Ledger.create(folder, Plan(mechanism=plan, data_id="id", settings={}), reasons)
    ledger.spend(40)
    return json.loads(json.dumps(report.of_lineage(ledger.lineage()).as_dict(), allow_nan=False))


def test_report_states_the_whole_guarantee(tmp_path):
    plan = mechanism(cap=60)
    built = build(tmp_path, plan)
    assert built["private"] is True
    assert built["epsilon"] == accounting.epsilon(plan, 40) < built["planned_epsilon"] == accounting.epsilon(plan)
    assert (built["delta"], built["unit"], built["adjacency"]) == (1e-5, "sequence", "zero-out")
    words = report.in_words(built)
    assert f"ε = {statement.format_epsilon(built['planned_epsilon'])}, δ = 1e-05" in words
    limits = ("deduplication", "packing", "Repeated", "tuning", "copy of the run", "Timings", "network", "Floating")
    assert [topic for topic in (*limits, "only if no stop", "cap of 60", "1,000") if topic not in words] == []


@pytest.mark.parametrize(
    ("plan", "reasons"), [(mechanism(noise=0), ()), (mechanism(noise=0, clip=None), ()), (mechanism(), ["a switch"])]
)
def test_no_guarantee_is_said_plainly(tmp_path, plan, reasons):
    built = build(tmp_path, plan, reasons)
    assert built["private"] is False and len(built["not_private_because"]) == 1
    assert report.in_words(built).startswith("This run is NOT PRIVATE")


def test_epsilon_is_shown_rounded_up():
    assert [statement.format_epsilon(value) for value in (1.99901, 0.0001, None)] == ["2.000", "0.001", "∞"]
