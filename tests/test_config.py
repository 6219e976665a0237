import dataclasses
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vaultgemma import config
from vaultgemma.errors import InputError
from vaultgemma.federated.settings import LocalConfig
from vaultgemma.scaling.settings import SweepConfig
from vaultgemma.train.settings import RunConfig

TINY = config.load(RunConfig, "tiny")
KEYS = [f"{section}.{name}" for section, values in dataclasses.asdict(TINY).items() for name in values]
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)


def load_text(folder, text, *overrides):
    (folder / "c.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return config.load(RunConfig, folder / "c.yaml", overrides)


@pytest.mark.parametrize("name", config.shipped())
def test_shipped_configs_can_be_named_from_anywhere(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kind = {"federated_demo": LocalConfig, "sweep": SweepConfig, "speeches_law": SweepConfig}.get(name, RunConfig)
    first, *others = (config.load(kind, form) for form in (name, f"{name}.yaml", f"configs/{name}.yaml"))
    assert others == [first, first]


def test_overrides_beat_the_file_which_beats_its_base(tmp_path):
    text = "base: tiny\nprivacy:\n  delta: 1e-7\n  steps: 1e3\nrun: {dir: no}\nmodel.layers: 010\ndebug:\n"
    loaded = load_text(tmp_path, text, "privacy.steps=5_000", "model.remat=True", "data.train=a=b")
    assert (loaded.privacy.delta, loaded.privacy.steps, loaded.privacy.epsilon) == (1e-7, 5000, 2)
    assert (loaded.run.dir, loaded.model.layers, loaded.model.remat, loaded.data.train) == ("no", 10, True, "a=b")


@pytest.mark.parametrize("written", ["[8, 16]", "8,16", "'[8, 16]'", "\n  - 8\n  - 1.6e1"])
def test_a_list_is_the_same_in_a_file_and_as_an_override(tmp_path, written):
    loaded = load_text(tmp_path, f"base: tiny\nprivacy.early_batch_sizes: {written}", "privacy.early_steps=[1,2]")
    assert loaded.privacy.schedule() == [(8, 1), (16, 2), (512, 197)]
    assert load_text(tmp_path, config.dump(loaded)) == loaded


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(tmp_path, encoding):
    assert load_text(tmp_path, "base: tiny  # ε\r\n".encode(encoding)) == TINY


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("base: tiny\nprivacy:\n  epsilom: 1", r"line 3: unknown key privacy\.epsilom\. Did you mean privacy\.epsilon"),
        ("base: tiny\ntrain: {batch_size: 1}", r"Did you mean privacy\.batch_size"),
        ("base: tiny\nprivacy: {epsilon: 1, epsilon: 9}", "set twice"),
        ("base: tiny\nprivacy: {epsilon: 1}\nprivacy: {steps: 9}", "set twice"),
        ("base: tiny\nprivacy: {epsilon: 1}\nprivacy.epsilon: 9", "set twice"),
        ("base: tiny\nprivacy: false", "is a section"),
        ("base: tiny\nprivacy: {steps: [1]}", "is a list"),
        ("base: tiny\nprivacy: {steps: }", "privacy.steps is empty"),
        ("base: c.yaml", "its own base"),
        ("base: other.yaml", "not a config file"),
        ("", r"privacy\.batch_size is not set"),
        ("privacy: {batch_size: 1, steps: 1, epsilon: 1}", r"model\.layers is not set"),
        ("- a", "key: value"),
        ("a: [", "not valid YAML"),
        ("a: &a {b: *a}", "not a setting"),
        (b"a: \xb5", "not valid YAML"),
    ],
)
def test_a_wrong_file_is_explained(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load_text(tmp_path, text)


@pytest.mark.parametrize(
    "override",
    "privacy.steps=1.5 privacy.steps=0 privacy.steps=true privacy.steps=1e999999999 privacy.epsilon=nan "
    "privacy.epsilon=-1 privacy.epsilon= privacy.delta=1 privacy.delta=0,1 privacy.max_batch_size=1 privacy.enabled=2 "
    "privacy.epsilon model.kv_heads=3 model.head_size=7 model.dtype=float16 train.checkpoint_every=0".split(),
)
def test_a_wrong_value_names_its_key(override):
    with pytest.raises(InputError, match=override.partition("=")[0]):
        config.load(RunConfig, "tiny", [override])


@seeded
@given(st.sampled_from(KEYS), st.text() | st.floats().map(str) | st.integers().map(str) | st.just("null"))
def test_any_override_is_refused_clearly_or_survives_a_round_trip(tmp_path_factory, key, text):
    try:
        loaded = config.load(RunConfig, "tiny", [f"{key}={text}"])
    except InputError as error:
        assert key.partition(".")[0] in str(error)
    else:
        beside = [f"{key}={text}"] if key == "train.loss" else []  # No file may name code by itself.
        assert load_text(tmp_path_factory.getbasetemp(), config.dump(loaded), *beside) == loaded


@seeded
@given(st.binary() | st.text("ab:{}[]&*!<-?, \n\"'").map(str.encode))
def test_no_file_crashes_the_loader(tmp_path_factory, content):
    with pytest.raises(InputError):
        load_text(tmp_path_factory.getbasetemp(), content)


def test_every_key_is_documented():
    manual = (Path(__file__).parent.parent / "docs" / "configuration.md").read_text(encoding="utf-8")
    assert [key for key in KEYS if f"`{key}`" not in manual] == []


def test_sections_can_be_merged(tmp_path):
    silos = """
base: federated_demo
silos:
  one: &first {data: {train: a}, silo: {local_steps: 2}, privacy: &budget {epsilon: 1, batch_size: 8}}
  two: {privacy: {<<: [{steps: 5, batch_size: 9}, *budget], epsilon: 3}, <<: *first}
"""
    (tmp_path / "c.yaml").write_text(silos)
    two = config.load(LocalConfig, tmp_path / "c.yaml").silos["two"]
    assert (two.data.train, two.privacy.epsilon, two.privacy.batch_size, two.privacy.steps) == ("a", 3, 9, 5)
    with pytest.raises(InputError, match="merges sections"):
        load_text(tmp_path, "privacy: {<<: 3}")


@pytest.mark.parametrize("item", ["k{k}: *a{m}", "<<: *a{m}", "<<: *a{n}"])
def test_aliases_that_stand_for_billions_are_refused(tmp_path, item):
    lines = (f"a{n}: &a{n} {{{', '.join(item.format(k=k, m=n - 1, n=n) for k in range(10))}}}" for n in range(1, 9))
    with pytest.raises(InputError, match="aliases"):
        load_text(tmp_path, "\n".join(["a0: &a0 {k: 1}", *lines]))


def test_a_dict_of_plain_values_equals_the_strings(tmp_path):
    strings = [f"run.dir={tmp_path}", "privacy.delta=1e-7", "privacy.steps=50", "model.remat=true", "data.train=null"]
    values = {
        "run.dir": tmp_path,
        "privacy": {"delta": 1e-7, "steps": np.int64(50)},
        "model.remat": True,
        "data": {"train": None},
        "debug": {},
    }
    assert config.load(RunConfig, "tiny", values) == config.load(RunConfig, "tiny", strings) != TINY
    assert config.load(RunConfig, "tiny", ["run.dir=a", {"run.dir": "null"}]).run.dir == "null"
    assert config.load(SweepConfig, "sweep", {"sweep.widths": [32, 64]}).sweep.widths == (32, 64)
    assert config.described({"a": {"b": None, "c": (1, 2)}}) == ["a.b=null", "a.c=[1,2]"]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"privacy": {"epsilo": 1}}, "Did you mean privacy.epsilon"),
        ({"privacy.steps": 1, "privacy": {"steps": 2}}, "set twice"),
        ({"privacy.steps": 1.5}, "a whole number"),
        ({"privacy.steps": True}, "a whole number"),
        ({"privacy.steps": None}, "is empty"),
        ({"privacy.steps": [1]}, "is a list"),
        ({"privacy.epsilon": float("nan")}, "a finite number"),
        ({"run.dir": object()}, "of the type object"),
        ([7], "of the type int"),
    ],
)
def test_a_wrong_dict_is_refused(values, message):
    with pytest.raises(InputError, match=message):
        config.load(RunConfig, "tiny", values)
