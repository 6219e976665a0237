import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest

from tests import small
from tests.federated.silos import Silos
from tests.federated.tiny import NAMES
from tests.running import cli_json
from vaultgemma import runs
from vaultgemma.checkpoints.folder import RunFolder
from vaultgemma.errors import InputError
from vaultgemma.federated import server
from vaultgemma.federated.local import LocalTransport
from vaultgemma.jobs import statement
from vaultgemma.privacy import accounting, federation
from vaultgemma.privacy.about import UNRECORDED
from vaultgemma.privacy.lineage import Lineage, Spending

SHORT = ("privacy.steps=120", "federation.rounds=1")


def test_one_machine_gives_the_weights_of_a_server_with_silos_of_their_own(tiny):
    together = tiny.federate(*SHORT)
    with Silos(tiny) as silos:
        apart = server.serve(
            tiny.server("federation.rounds=1", "train.microbatch_size=8"), LocalTransport(silos.handlers)
        )
    assert (together.weights_digest, together.heldout_loss) == (apart.weights_digest, apart.heldout_loss)
    assert not together.private and not runs.read_report(together.run_dir)["private"]
    for run_dir, knows_the_silos in ((together.run_dir, True), (apart.run_dir, False)):
        statement.write(run_dir, tiny.folder / "page.html")
        page = (tiny.folder / "page.html").read_text(encoding="utf-8")
        assert together.weights_digest in page and (UNRECORDED not in page) == knows_the_silos


@pytest.mark.slow
def test_a_silos_bands_carry_on_over_rounds_and_into_the_models_report(tiny):
    result = tiny.federate("silos.c.privacy.bands=3", "privacy.curve_share=0.2", "debug.seed=null")
    mechanism = RunFolder(Path(result.run_dir, "silos", "c")).open_ledger().plan.mechanism
    assert mechanism.bands == 3 and result.silos["c"]["epsilon"] == accounting.epsilon(mechanism)
    assert runs.read_report(result.run_dir)["mechanism"]["name"].startswith("BandMF in 3 bands")


@pytest.mark.slow
def test_lora_rounds_send_only_adapters_and_compose_with_the_model_that_they_start_from(tiny):
    first = tiny.federate(*SHORT, "debug.seed=null", "data.heldout=null")
    tuning = f"run.dir={tiny.folder}/tuned", f"train.init_from={first.run_dir}", "model.lora_targets=attention"
    second = tiny.federate(*SHORT, *tuning, "model.lora_rank=2", "debug.seed=null", "data.heldout=null")
    before, after = runs.read_model(first.run_dir), runs.read_model(second.model)
    changed = {name for name in before.weights if not np.array_equal(before.weights[name], after.weights[name])}
    assert changed == {f"blocks.attention.{name}.kernel" for name in ("query", "key", "value", "output")}
    assert second.bytes_sent < first.bytes_sent / 10

    assert [run.silo for run in after.lineage.runs] == [*NAMES, *NAMES]
    assert second.epsilon == accounting.composed([(run.mechanism, run.draws) for run in after.lineage.runs], 1e-4)
    assert second.silos["a"]["epsilon"] == runs.read_report(tiny.folder / "tuned/silos/a")["epsilon"] > first.epsilon


@pytest.mark.parametrize("declared", ["disjoint", "public"])
def test_no_silos_declaration_takes_another_out_of_the_composition(declared):
    own = small.mechanism(steps=5)
    mechanisms = [own, dataclasses.replace(own, unit="user")]
    silos = [
        Spending(run_id=name, mechanism=mechanism, draws=5, data_id=name, earlier_data=declared, silo=name)
        for name, mechanism in zip("ab", mechanisms, strict=True)
    ]
    guarantee = federation.report_of(federation.joined(Lineage(), silos)).as_dict()
    assert guarantee["private"] and guarantee["epsilon"] == accounting.composed([(own, 5)] * 2, own.delta)
    assert (
        len(federation.joined(Lineage(), silos).sharing(frozenset("b"))) == 2
    )  # For a run that starts from the model.


def test_silos_on_one_folder_of_data_are_each_given_their_composed_epsilon(tiny):
    result = tiny.federate(*SHORT, "data.heldout=null", f"silos.a.data.train={tiny.data}/b")
    both = [(RunFolder(tiny.folder / "local/silos/a").open_ledger().plan.mechanism, steps) for steps in (1, 2)]
    assert result.silos["a"]["epsilon"] == result.silos["b"]["epsilon"] == accounting.composed(both, 1e-4)


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("silos.c.data.train={data}/missing", r"In silos\.c: data\.train"),
        ("silos.c.data.train={data}/heldout", r"In silos\.c: data\.heldout holds the same text"),
        ("silos.c.data.train=speeches:1700-1701", "names no speech"),
        ("silos.c.model.width=32", r"In silos\.c: .*model\.width"),
        ("federation.personal=norm", "matches none of"),
        ("federation.personal=*", "none is left to share"),
        ("model.heads=3", "multiple of model.heads"),
        ("run.dir={data}", "not a federation's"),
    ],
)
def test_bad_input_is_refused_before_any_silo_has_a_ledger(tiny, override, words):
    with pytest.raises(InputError, match=words):
        tiny.federate(override.format(data=tiny.data))
    assert not (tiny.folder / "local").exists()


@pytest.mark.slow
def test_the_demo_runs_from_the_command_line(tmp_path):
    smaller = [f"model.{size}" for size in ("layers=1", "width=16", "mlp_width=32", "vocab_size=400")]
    smaller += ["privacy.steps=12", "privacy.noise_multiplier=1", "privacy.max_batch_size=48", "privacy.bands=2"]
    smaller += [f"silos.{name}.data.train=speeches:{year}-{year}" for name, year in (("early", 1850), ("middle", 1901))]
    smaller += ["silos.late.data.train=speeches:1995-1996", "privacy.batch_size=16", "privacy.epsilon=null"]
    smaller += ["federation.warmup_rounds=0"]
    result = cli_json("federate", "configs/federated_demo.yaml", f"run.dir={tmp_path}", "federation.rounds=2", *smaller)
    assert {name: silo["steps"] for name, silo in result["silos"].items()} == {"early": 6, "late": 2, "middle": 4}
    assert result["rounds"] == 2 and result["private"]
    first, second = (json.loads(line)["heldout_loss"] for line in (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert result["heldout_loss"] == second < first
