import pytest
import yaml

from tests.federated.tiny import MODEL, RECIPE, Tiny
from vaultgemma import config
from vaultgemma.errors import InputError
from vaultgemma.federated import trainer
from vaultgemma.federated.settings import LocalConfig, Member, ServerConfig
from vaultgemma.train.optimizer import OptimizerConfig


@pytest.fixture
def tiny(tmp_path):
    return Tiny(tmp_path, data=tmp_path / "unread")


def test_a_silos_own_keys_win_over_the_top_level_ones(tiny):
    loaded = tiny.local("privacy.clip_norm=2", "silos.b.privacy.clip_norm=3", "federation.participants=2")
    assert [silo.privacy.clip_norm for silo in loaded.silos.values()] == [2, 3, 2]
    assert loaded.silos["c"].run.dir == f"{tiny.folder}/local/silos/c"
    assert [trainer.planned(silo, None)[0].privacy.steps for silo in loaded.silos.values()] == [2, 4, 8]


def test_without_local_steps_the_optimizer_is_the_servers(tmp_path):
    path = tmp_path / "federation.yaml"
    sections = {"run.dir": "r", "model": MODEL, "federation.rounds": 5, "privacy": RECIPE["privacy"]}
    path.write_text(yaml.safe_dump(sections | {"silos.a.data.train": "a"}))
    assert config.load(LocalConfig, path).federation.optimizer == "adamw"
    loaded = config.load(LocalConfig, path, ["optimizer.name=muon", "optimizer.average=0.9", "privacy.clip_norm=0.5"])
    assert loaded.federation.optimizer_settings() == OptimizerConfig(name="muon", average=0.9)
    assert loaded.silos["a"].optimizer == OptimizerConfig(name="sgd", momentum=0, decay="none", learning_rate=0.2)
    with pytest.raises(InputError, match="are one setting"):
        config.load(LocalConfig, path, ["optimizer.learning_rate=1", "federation.learning_rate=1"])


def test_a_server_needs_only_the_silos_names_and_reads_its_own_dump(tiny, tmp_path):
    loaded = tiny.server("silos.d.size=7")
    assert loaded.silos == {"a": Member(), "b": Member(), "c": Member(), "d": Member(size=7)}
    (tmp_path / "dump.yaml").write_text(config.dump(loaded))
    assert config.load(ServerConfig, tmp_path / "dump.yaml") == loaded
    with pytest.raises(InputError, match=r"unknown key privacy\.epsilon"):
        tiny.server("privacy.epsilon=9")


def test_the_demo_has_unequal_silos():
    assert len({silo.silo.local_steps for silo in config.load(LocalConfig, "federated_demo").silos.values()}) == 3


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("silos.a.privacy.epsilom=1", r"Did you mean silos\.a\.privacy\.epsilon"),
        ("silos.b.privacy.delta=2", r"In silos\.b: privacy\.delta is 2"),
        ("silos.a/b.silo.local_steps=1", "cannot be a silo's name"),
        ("silos.a=3", "is a section"),
        ("silos.a.silo.local_steps=auto", r"Set silo\.round_seconds"),
        ("silo.round_seconds=1e30", r"silo\.round_seconds is"),
        ("federation.timeout_seconds=1e30", r"federation\.timeout_seconds is"),
        ("federation.patience_seconds=1e30", r"federation\.patience_seconds is"),
        ("federation.resend_seconds=1e30", r"federation\.resend_seconds is"),
        ("federation.average=0.9", r"federation\.average is of no use without federation\.optimizer"),
        ("federation.optimizer=adamw federation.adam_epsilon=0", r"federation\.adam_epsilon is 0"),
        ("federation.optimizer=adamw federation.nesterov=false", "does not apply"),
        ("federation.optimizer=adamw federation.algorithm=fednova_noise", "Set it to fednova"),
        ("federation.optimizer=adamw silos.b.optimizer.name=muon", r"the silo b has optimizer\.name=muon"),
        ("federation.rounds=0", r"federation\.rounds is 0"),
        ("federation.quorum=4", r"federation\.quorum is 4"),
        ("federation.quorum=3 federation.participants=2", r"federation\.quorum is 3"),
        ("federation.buffer=2 federation.quorum=2", r"federation\.quorum=null"),
        ("train.stop_after=2", r"federation\.stop_after"),
        ("federation.secure_aggregation=true federation.compression=int8", "compression=none"),
        ("federation.secure_aggregation=true federation.buffer=2", "buffer=null"),
        ("federation.secure_aggregation=true federation.quorum=1", "quorum=2"),
    ],
)
def test_bad_settings_are_refused_by_name(tiny, overrides, words):
    with pytest.raises(InputError, match=words):
        tiny.local(*overrides.split())
