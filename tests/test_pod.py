"""The real TPU and GPU compilers, with no TPU or GPU."""

import importlib.util

import jax
import pytest

from tests.running import cli_json
from vaultgemma import config
from vaultgemma.errors import InputError, RunError
from vaultgemma.model import decoder
from vaultgemma.pod import collectives, hlo, kernels, topology
from vaultgemma.pod.compilation import compile_for
from vaultgemma.train.settings import RunConfig

needs_tpu_compiler = pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="needs the tpu extra")
needs_gpu_compiler = pytest.mark.skipif(not topology.has_gpu_compiler(), reason="needs the extra cuda-compiler")
SMALL = (
    "model.layers=2 model.width=128 model.heads=4 model.head_size=128 model.mlp_width=512 model.vocab_size=1024 "
    "model.sequence_length=128"
).split()
BANDED = (
    "privacy.bands=4 privacy.batch_size=64 privacy.max_batch_size=128 privacy.dataset_size=null train.microbatch_size=2"
).split()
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
GPU_PROGRAM = """HloModule step

%copy_a_layer (p: bf16[26,8,8], q: f32[26,8,8], i: s32[]) -> f32[26,8,8] {
  %p = bf16[26,8,8]{2,1,0} parameter(0)
  %q = f32[26,8,8]{2,1,0} parameter(1)
  %i = s32[] parameter(2)
  %s = bf16[1,8,8]{2,1,0} dynamic-slice(%p, %i, %i, %i), dynamic_slice_sizes={1,8,8}
  %c = f32[1,8,8]{2,1,0} convert(%s)
  ROOT %u = f32[26,8,8]{2,1,0} dynamic-update-slice(%q, %c, %i, %i, %i)
}

%layer (p: f32[4]) -> f32[4] {
  %x = bf16[4,8]{1,0} get-tuple-element(%t), index=0
  %w = bf16[8,16]{1,0} get-tuple-element(%t), index=1
  %m = (bf16[4,16]{1,0}, s8[999]{0}) custom-call(%x, %w), "__cublas$gemm", {"lhs_contracting_dimensions":["1"]}
  %f = f32[26,8,8]{2,1,0} fusion(%p, %q, %i), kind=kLoop, calls=%copy_a_layer
}

%microbatch (p: f32[4]) -> f32[4] {
  %w = (s32[]) while(%t), condition=%below, body=%layer, backend_config={"known_trip_count":{"n":"26"}}
}

ENTRY %main (p: f32[4]) -> f32[4] {
  %short = (s32[]) while(%t), condition=%below, body=%microbatch, metadata={op_name="jit(step)/microbatches/while"}
  %full = (s32[]) while(%t), condition=%below, body=%microbatch, metadata={op_name="jit(step)/microbatches/while"}
  %g = ((f32[4]{0}, f32[2]{0}), (f32[16]{0}, f32[8]{0})) all-gather-start(%p, %q), replica_groups=GROUPS
}
"""


@pytest.mark.parametrize(
    ("name", "slices", "expected"),
    [("v6e-256", 8, (256, 8)), ("h100-1", 1, (1, 1)), ("h100-4", 3, (4, 3)), ("h100-64", 2, (8, 16))],
)
def test_a_topology_is_slices_of_chips(name, slices, expected):
    found = topology.named(name, slices)
    assert (found.chips_per_slice, found.slices) == expected


@pytest.mark.parametrize("name", ["h100", "h100-0", "h100-12", "h100-08", "h100--8", "a100-8", "v6e-2", "h100-8 "])
def test_an_unknown_topology_is_refused_with_the_known_ones(name):
    with pytest.raises(InputError, match=r"topology.* is .*h100-N.*v6e-256"):
        topology.named(name)


@pytest.mark.parametrize(
    ("override", "words"),
    [("model.attention=cudnn", "without a GPU. Set it to auto"), ("model.attention=auto", "extra `cuda-compiler`")],
)
def test_what_the_gpu_compiler_lacks_is_named(monkeypatch, override, words):
    monkeypatch.setattr(topology, "has_gpu_compiler", lambda: False)
    with pytest.raises(InputError, match=words):
        compile_for(config.load(RunConfig, "vaultgemma_1b", [override]), "h100-8")


@pytest.mark.parametrize("path", [".", "notes.txt", "notes.txt/step.hlo"])
def test_a_program_is_written_over_nothing_but_another(tmp_path, path, monkeypatch):
    monkeypatch.delattr(topology, "devices")  # The refusal comes before any compiling.
    (tmp_path / "notes.txt").write_text("Mine")
    with pytest.raises(InputError, match=r"\bhlo\b"):
        compile_for(config.load(RunConfig, "tiny"), "h100-8", hlo=tmp_path / path)
    assert (tmp_path / "notes.txt").read_text() == "Mine"


def test_kernels_are_counted_with_their_trips_and_only_what_they_touch():
    found = [each for each in kernels.find(GPU_PROGRAM, 5) if each.runs]
    assert found == [("m", True, 130, 2 * 4 * 8 * 16, 0, 64 + 256 + 128), ("f", True, 130, 0, 64, 128 + 4 + 256)]
    assert found[0].seconds(topology.H100) == pytest.approx(130 * 448 / 3350e9)


@pytest.mark.parametrize(
    ("groups", "across"),
    [
        ("{{0,1,2,3},{4,5,6,7}}", False),
        ("{{0,2,4,6},{1,3,5,7}}", True),
        ("[2,4]<=[8]", False),
        ("[2,4]<=[4,2]T(1,0)", True),
        ("mesh['a'=2,'b'=4] {'b'}", False),
        ("mesh['a'=4,'b'=2] {'a'}", True),
        ("mesh['a'=2,'b'=4], device_ids=([4,2]T(1,0)) {'b'}", True),
    ],
)
def test_a_collective_among_gpus_of_two_hosts_crosses_slices(groups, across):
    assert collectives.find(GPU_PROGRAM.replace("GROUPS", groups), 5, 4, 2) == [("all-gather", across, False, 1, 72)]


def test_collectives_are_found_through_fusions_and_loops():
    assert collectives.find(PROGRAM, 5, 4, 8) == [
        ("all-gather", False, False, 1, 48),
        ("all-reduce", False, True, 15, 80),
        ("all-reduce", True, False, 1, 28),
    ]
    with pytest.raises(RunError, match="cannot be found"):
        collectives.find(PROGRAM.replace("microbatches", "other"), 5, 4, 8)


@needs_tpu_compiler
def test_two_layers_compile_for_two_v6e_slices_with_no_collective_in_the_loop():
    found = cli_json("compile", "v6e_8", *SMALL, "mesh.fsdp=auto", "--topology=v6e-4", "--slices=2")
    assert (found["chips"], found["mesh"], found["attention"]) == (8, {"data": 2, "fsdp": 4, "model": 1}, "splash")
    assert found["fits"] and 0 < found["hbm_gib_per_chip"] < 1 and found["collectives_in_microbatch_loop"] == 0
    assert found["collectives_per_step"]["all-gather"] and found["estimated_step_seconds"] > 0
    # Only a chip's quarter of the float32 sum crosses to the other slice.
    assert found["dcn_bytes_per_step"] == pytest.approx(found["parameters"], rel=0.05)


@needs_tpu_compiler
def test_banded_noise_adds_no_collective_to_a_tpus_loop():
    found = cli_json("compile", "v6e_8", *SMALL, *BANDED, "--topology=v6e-8")
    assert found["noise_history_gib_per_chip"] > 0 and found["collectives_in_microbatch_loop"] == 0


@needs_gpu_compiler
def test_two_layers_compile_for_eight_gpus_with_banded_noise_and_no_collective_in_the_loop(tmp_path):
    path = tmp_path / "new" / "step.hlo"
    found = cli_json("compile", "vaultgemma_1b", *SMALL, *BANDED, "--topology=h100-8", "--hlo", path)
    assert (found["chips"], found["mesh"], found["clipping"]) == (8, {"data": 1, "fsdp": 8, "model": 1}, "fused")
    assert found["fits"] and 0 < found["hbm_gib_per_chip"] < 1 and found["dcn_bytes_per_step"] == 0
    assert found["noise_history_gib_per_chip"] > 0 and found["collectives_in_microbatch_loop"] == 0
    assert found["collectives_per_step"]["all-gather"] and found["ici_bytes_per_step"] > 2 * found["parameters"]

    model = config.load(RunConfig, "vaultgemma_1b", SMALL).model.resolved()
    useful = 8 * 128 * decoder.operations_per_token(model) / topology.H100.operations_per_second
    assert useful < found["estimated_seconds"]["matmuls"] < 2 * useful < found["estimated_step_seconds"]

    # One kernel has all of ChaCha20's rounds, and stores only the normals.
    def xors(part):
        return sum(each.operation == "xor" and bool(each.arrays[0].shape) for each in part.values())

    (noise,) = filter(xors, hlo.Program(path.read_text()).computations.values())
    normals = list(noise.values())[-1].arrays
    assert xors(noise) > 300 and [array.dtype for array in normals] == ["f32"] * 8


@pytest.mark.slow
def test_the_noise_history_is_sharded_and_counted(monkeypatch):
    """On four CPU devices, so that it needs no extra."""
    monkeypatch.setattr(topology, "devices", lambda *_: jax.devices()[:4])
    monkeypatch.setattr(collectives, "find", lambda *_: [])  # It reads only an accelerator's programs.
    shape = "model.layers=1 model.width=512 model.head_size=128 model.mlp_width=512 privacy.batch_size=8".split()
    plain, banded = (
        compile_for(config.load(RunConfig, "tiny", [*shape, f"privacy.bands={n}"]), "v6e-4") for n in (1, 33)
    )
    history = 32 * 4 * banded.parameters / 4 / 2**30
    assert plain.noise_history_gib_per_chip == 0 and "history" not in str(plain) and "history" in str(banded)
    assert banded.noise_history_gib_per_chip == pytest.approx(history, rel=0.01)
    assert 0.9 * history < banded.hbm_gib_per_chip - plain.hbm_gib_per_chip < 1.2 * history


@pytest.mark.slow
def test_the_step_on_public_text_counts_in_the_memory(monkeypatch):
    monkeypatch.setattr(topology, "devices", lambda *_: jax.devices()[:4])
    monkeypatch.setattr(collectives, "find", lambda *_: [])
    shape = ["model.layers=1", "model.width=16", "optimizer.name=sgd", "privacy.batch_size=4", "privacy.steps=2"]
    public = ["data.public=articles", "public.optimizer=sgd", "public.batch_size=1000000"]
    plain, both = (compile_for(config.load(RunConfig, "tiny", [*shape, *more]), "v6e-4") for more in ([], public))
    batch = 1_000_000 * 32 * (4 + 1 + 4) / 4 / 2**30
    assert both.fits and both.hbm_gib_per_chip > batch > plain.hbm_gib_per_chip
