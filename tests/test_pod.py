"""The real TPU compiler, with no TPU."""

import importlib.util

import jax
import pytest

from tests.running import cli_json
from vaultgemma import config
from vaultgemma.errors import RunError
from vaultgemma.pod import collectives, topology
from vaultgemma.pod.compilation import compile_for
from vaultgemma.train.settings import RunConfig

PROGRAM = """HloModule step

%below (p: s32[]) -> pred[] {
  %limit = s32[]{:T(128)} constant(3)
}

%layer (p: f32[4]) -> f32[4] {
  %a = (f32[8,2]{1,0:T(8,128)}, bf16[8]{0}) all-reduce(%x, %y), replica_groups={{0,1},{2,3}}, to_apply=%below
}

%microbatch (p: f32[4]) -> f32[4] {
  ROOT %w = (s32[], f32[4]) while(%t), condition=%below, body=%layer, metadata={op_name="microbatches/while/body/while"}
}

%gather (p: f32[4]) -> f32[16] {
  %g = f32[16]{0} all-gather(%p), replica_groups=[1,4]<=[4], dimensions={0}
}

ENTRY %main (p: f32[4]) -> f32[4] {
  %f = f32[16]{0} fusion(%p), kind=kCustom, calls=%gather
  %w = (s32[], f32[4]) while(%t), condition=%below, body=%microbatch, metadata={op_name="jit(step)/microbatches/while"}
  %s = (f32[4], u32[], token[]) send(%p), frontend_attributes={_xla_megascale_transfer_type="ALL_REDUCE"}
}
"""


def test_collectives_are_found_through_fusions_and_loops():
    assert collectives.find(PROGRAM, 5, 4, 8) == [
        ("all-gather", False, False, 1, 48),
        ("all-reduce", False, True, 15, 80),
        ("all-reduce", True, False, 1, 28),
    ]
    with pytest.raises(RunError, match="cannot be found"):
        collectives.find(PROGRAM.replace("microbatches", "other"), 5, 4, 8)


@pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="needs the tpu extra")
def test_two_layers_compile_for_two_v6e_slices_with_no_collective_in_the_loop():
    small = "model.layers=2 model.width=128 model.heads=4 model.head_size=128 model.mlp_width=512 model.vocab_size=1024"
    found = cli_json(
        "compile", "vaultgemma_1b", *small.split(), "model.sequence_length=128", "--topology=v6e-4", "--slices=2"
    )
    assert (found["chips"], found["mesh"], found["attention"]) == (8, {"data": 2, "fsdp": 4, "model": 1}, "splash")
    assert found["fits"] and 0 < found["hbm_gib_per_chip"] < 1 and found["collectives_in_microbatch_loop"] == 0
    assert found["collectives_per_step"]["all-gather"] and found["estimated_step_seconds"] > 0
    # Only a chip's quarter of the float32 sum crosses to the other slice.
    assert found["dcn_bytes_per_step"] == pytest.approx(found["parameters"], rel=0.05)


@pytest.mark.slow
def test_the_noise_history_is_sharded_and_counted(monkeypatch):
    """On four CPU devices, so that it needs no extra."""
    monkeypatch.setattr(topology, "devices", lambda *_: jax.devices()[:4])
    monkeypatch.setattr(collectives, "find", lambda *_: [])  # It reads only the TPU compiler's programs.
    shape = "model.layers=1 model.width=512 model.head_size=128 model.mlp_width=512 privacy.batch_size=8".split()
    plain, banded = (
        compile_for(config.load(RunConfig, "tiny", [*shape, f"privacy.bands={n}"]), "v6e-4") for n in (1, 33)
    )
    history = 32 * 4 * banded.parameters / 4 / 2**30
    assert plain.noise_history_gib_per_chip == 0 and "history" not in str(plain) and "history" in str(banded)
    assert banded.noise_history_gib_per_chip == pytest.approx(history, rel=0.01)
    assert 0.9 * history < banded.hbm_gib_per_chip - plain.hbm_gib_per_chip < 1.2 * history
