"""A server or a peer chooses the ids and the plans of the runs that it tells of. None may lower a silo's ε."""

import dataclasses

import pytest

from tests.small import mechanism, sharing_silos
from vaultgemma.federated.roster import Roster
from vaultgemma.federated.settings import Member
from vaultgemma.federated.transport.messages import Hello, Profile, ProtocolError
from vaultgemma.privacy import federation, if_honest
from vaultgemma.privacy.account import Account, Item
from vaultgemma.privacy.ledger import Ledger, Plan, Start
from vaultgemma.privacy.lineage import Lineage, Spending, total
from vaultgemma.privacy.options import silos
from vaultgemma.train.optimizer import OptimizerConfig

SILOS = sharing_silos(4, honest=2, absent=2, noise=2.0)
OWN = SILOS[0].mechanism
EARLIER = Spending(run_id="earlier", mechanism=mechanism(), draws=100, data_id="s0")


def made_up(run_id, silo="s0"):
    """A run on the silos' terms that costs next to nothing."""
    brief = dataclasses.replace(mechanism(batch=1, noise=50.0, steps=1), shared=OWN.shared)
    return Spending(run_id=run_id, mechanism=brief, draws=0, data_id="s0", silo=silo)


def silo_after(lineage, folder, plan=OWN):
    start = Start(source="", weights_digest="", model={}, stop_ids=[], lineage=lineage, earlier_data="overlapping")
    return Ledger.create(folder / "ledger", Plan(mechanism=plan, data_id="s0", settings={}, start=start, silo="s0"))


def spent_if_honest(lineage):
    return if_honest.of_runs(lineage.composed(), 1e-5, lineage)["epsilon_if_honest"]


def hello(run, *other_runs):
    profile = Profile(size=1, local_steps=1, optimizer=OptimizerConfig(), spending=run, turn=0)
    return Hello(profile=profile, identity={}, other_runs=other_runs)


@pytest.fixture
def roster():
    return Roster({run.silo: Member() for run in SILOS}, {}, {})


def test_a_made_up_run_hides_no_run_whose_id_it_takes(tmp_path):
    ledger = silo_after(Lineage(runs=(EARLIER,)), tmp_path)
    before = spent_if_honest(ledger.lineage())
    assert silos.note_beside(ledger, Lineage(runs=(made_up("earlier"),)))
    assert spent_if_honest(ledger.lineage()) >= 0.999 * before > 2


def test_a_server_cannot_thin_out_the_sums_of_an_earlier_federation(tmp_path):
    first = federation.joined(Lineage(), SILOS, [tuple(run.run_id for run in SILOS)])
    later = dataclasses.replace(OWN, shared=dataclasses.replace(OWN.shared, id="later"))
    ledger = silo_after(first, tmp_path, later)
    before = spent_if_honest(ledger.lineage())
    assert silos.note_beside(ledger, Lineage(runs=(made_up("s0", "x"), made_up("s1", "y"))))
    assert spent_if_honest(ledger.lineage()) >= 0.999 * before


def test_no_server_can_say_that_a_silo_was_planned_with_its_starting_weights(tmp_path):
    ledger = silo_after(Lineage(runs=(EARLIER,)), tmp_path)
    before = total(ledger.lineage().runs, 1e-5).planned
    together = (("earlier", "other", ledger.own().run_id),)
    assert silos.note_beside(ledger, Lineage(runs=(made_up("other"),), together=together))
    assert total(ledger.lineage().runs, 1e-5, ledger.lineage().together).planned >= 0.999 * before


def test_a_run_from_an_earlier_server_is_no_founder(roster):
    roster.admit("s0", hello(dataclasses.replace(SILOS[0], run_id="new", draws=0), SILOS[0]))
    roster.note_founders()
    assert [run.run_id for run in roster.runs()] == ["s0", "new"] and roster.together == (("new",),)


def test_a_peer_cannot_take_the_id_of_a_silos_run(roster):
    roster.admit("s1", hello(SILOS[1]))
    with pytest.raises(ProtocolError, match="id of another silo's"):
        roster.admit("s0", hello(made_up("s1")))
    assert roster.runs() == [SILOS[1]]


def test_a_place_that_was_reserved_under_another_name_gets_the_silos_own(tmp_path):
    account = Account(tmp_path / "account")
    account.enter([Item(kind="silo", name="folder", mechanism=OWN, silo="s0")])
    account.enter([Item(kind="silo", name="folder", mechanism=OWN, silo="s1", taken_by="run")])
    assert [item.silo for item in account.items.values()] == ["s1"]
