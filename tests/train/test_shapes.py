"""Which shapes a step is compiled for, and whole runs in them."""

import dataclasses
import json

import jax
import numpy as np
import pytest

from tests import small
from tests.data.corpus import note, prepared, write_notes
from vaultgemma import runs
from vaultgemma.model import decoder
from vaultgemma.privacy.options.by_size import Shape
from vaultgemma.train import memory, shapes
from vaultgemma.train.optimizer import OptimizerConfig
from vaultgemma.train.state import abstract_state
from vaultgemma.train.step import make_step

LARGE = dataclasses.replace(small.MODEL, layers=12, width=1024, mlp_width=4096, sequence_length=512)


def sizes(chosen):
    return [shape.sequences * shape.length for shape in chosen]


@pytest.mark.parametrize("platform", ["cpu", "gpu", "tpu"])
@pytest.mark.parametrize("full", [Shape(1, 4, 512), Shape(8, 1, 300), Shape(2, 5, 100), Shape(4, 1, 8)])
def test_shapes_grow_to_a_whole_row_and_hold_no_more_than_it(platform, full):
    chosen = shapes.choose(LARGE, platform, 1000, full, lambda tokens: 1000 + tokens)
    assert chosen[-1] == full and sizes(chosen) == sorted(set(sizes(chosen)))
    assert (len(chosen) > 1) == (full.length > 8)
    for shape, tokens in zip(chosen, sizes(chosen), strict=True):
        assert shape.length <= full.length and 1 <= shape.rows * tokens <= full.rows * sizes([full])[0]
        assert shape.rows * (1000 + tokens) <= full.rows * (1000 + sizes([full])[0])


def test_short_units_share_a_microbatch_under_lora_although_each_has_a_whole_gradient():
    def rows(model):
        return {shape.length: shape.rows for shape in shapes.choose(model, "cpu", 100, Shape(1, 1, 512), lambda _: 9)}

    assert rows(LARGE)[64] == 1 < rows(dataclasses.replace(LARGE, lora_rank=4))[64]


def test_a_smaller_step_compiles_fewer_shapes():
    tiny = dataclasses.replace(small.MODEL, sequence_length=512)
    counts = [len(shapes.choose(tiny, "cpu", units, Shape(1, 4, 512), int)) for units in (1, 16, 64, 256, 4096)]
    assert counts == sorted(counts) and (counts[0], counts[-1]) == (1, 13) and len(set(counts)) > 3


@pytest.mark.parametrize(
    ("unit", "options", "is_sized"),
    [
        ("user", {}, True),
        ("sequence", {}, False),
        ("user", {"steady": True}, False),
        ("user", {"loss": decoder.unit_loss}, False),
    ],
)
def test_only_uneven_units_are_compiled_in_several_shapes(monkeypatch, unit, options, is_sized):
    monkeypatch.setattr(shapes, "choose", lambda *given: [Shape(3, 1, 5), given[3]])
    model, mesh, optimizer = dataclasses.replace(small.MODEL, layers=1), small.mesh(1), OptimizerConfig(name="sgd")
    plan = dataclasses.replace(small.mechanism(cap=40, noise=0.0, clip=None), unit=unit)
    arguments = abstract_state(model, optimizer, mesh), memory.abstract_batch(40, (2, 12), 4, mesh)
    program = jax.make_jaxpr(make_step(model, optimizer, plan, mesh, **options))(*arguments, np.zeros(8, "u4"), 0)
    assert ("i32[3,1,5]" in str(program)) == is_sized


@pytest.mark.slow
@pytest.mark.hosts
@pytest.mark.own_step
@pytest.mark.usefixtures("unrounded")
def test_two_hosts_with_shapes_equal_one_without(run, tmp_path):
    """Along the model axis the loops hold collectives, while the two hosts have other numbers of each shape."""
    notes = [(user, note(user, 9)[: 3 + 7 * user % 60]) for user in range(40)]
    prepared([write_notes(tmp_path / "notes.jsonl", notes)], tmp_path / "notes", "user", sequence_length=32)
    settings = [f"data.train={tmp_path}/notes", "data.heldout=null", "data.sequences_per_unit=2", "debug.seed=1"]
    settings += ["optimizer.name=sgd", "optimizer.learning_rate=0.3", "train.microbatch_size=1", "privacy.steps=4"]
    settings += ["train.constant_time=false"]
    (tmp_path / "sitecustomize.py").write_text(
        "from vaultgemma.privacy import gradient; gradient._on_grid = lambda noisy, _: noisy\n"
        "from vaultgemma.train import shapes\n"
        "def choose(*given):\n"
        f"    open('{tmp_path}/chosen', 'w').close()\n"
        "    return [shapes.Shape(2, 1, 16), given[3]]\n"
        "shapes.choose = choose\n"
    )
    job = run.start_hosts(*settings, "mesh.model=2", PYTHONPATH=f"{tmp_path}:.")
    try:
        outputs, errors = zip(*(host.communicate(timeout=300) for host in job), strict=True)
    finally:
        for host in job:
            host.kill()
    assert [host.returncode for host in job] == [0, 0] and (tmp_path / "chosen").exists(), errors

    alone = run.beside("alone")
    assert alone.train(*settings).epsilon == json.loads(outputs[0])["epsilon"]
    assert small.distance(runs.load_model(run.path).weights, runs.load_model(alone.path).weights) < 1e-5
