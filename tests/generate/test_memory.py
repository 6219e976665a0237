"""The 1B model's programs, compiled from shapes alone, so that nothing is allocated."""

import functools
import importlib.util

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from vaultgemma import config as configs
from vaultgemma.generate import decoding
from vaultgemma.generate.sampling import BATCH_SIZE, Sampler
from vaultgemma.model import decoder
from vaultgemma.pod import topology
from vaultgemma.train.settings import RunConfig

needs_tpu = pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="needs the tpu extra")


def peak_gib(name, device, rows):
    """The weights and a full cache, and the most that a prefill, a decoding step or a draw needs beside them."""
    model, placement = (
        configs.load(RunConfig, name).model.resolved(),
        NamedSharding(Mesh([device], "one"), PartitionSpec()),
    )
    assert (model.dtype, model.window) == ("bfloat16", 1024)

    def shapes(function, *arguments):
        made = jax.eval_shape(function, *arguments)
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=placement), made)

    config = decoding.for_decoding(model, {}, device.platform)[0]
    weights = shapes(
        lambda stacked: decoding.for_decoding(model, stacked, device.platform)[1], decoder.weight_shapes(model)
    )
    state, numbers = shapes(functools.partial(decoding.empty_state, config, rows, 1024)), np.zeros(rows, np.int32)
    programs = [
        decoding.read.lower(config, weights, state, np.zeros((rows, width), np.int32), numbers, numbers)
        for width in (decoding.prefill_width(rows, 1024), 1)
    ]
    sampler, known = Sampler(1.0, 50.0, 0.9), np.ones(config.vocab_size, bool)
    programs.append(decoding.choose.lower(config, weights, sampler, known, np.uint32(0), numbers, 0, state.hidden))
    held = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves((weights, state)))
    beside = [
        found.temp_size_in_bytes + found.output_size_in_bytes - found.alias_size_in_bytes
        for found in (program.compile().memory_analysis() for program in programs)
    ]
    return (held + max(beside)) / 2**30


@needs_tpu
@pytest.mark.parametrize("name", ["vaultgemma_1b", "vaultgemma_1b_released"])
def test_a_full_batch_at_full_context_fits_in_4_gib_on_a_tpu(name):
    assert 1.8 < peak_gib(name, topology.devices("v6e-1", 1)[0], BATCH_SIZE) < 4


@pytest.mark.slow
def test_and_on_a_cpu():
    assert 1.8 < peak_gib("vaultgemma_1b_released", jax.devices("cpu")[0], BATCH_SIZE) < 4
