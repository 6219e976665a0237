"""A CPU always multiplies float32 in full, so these read what the programs ask of any device."""

import dataclasses
import functools
import re

import jax
import numpy as np
import pytest

from tests import small
from tests.small import MODEL
from vaultgemma.evals import likelihood
from vaultgemma.evals.auditing import canaries
from vaultgemma.generate import decoding
from vaultgemma.generate.sampling import Sampler, Settings
from vaultgemma.model import decoder
from vaultgemma.train import heldout


def precisions(program):
    products = re.findall(r"stablehlo\.dot_general.*", program.as_text())
    return {"full" if "[HIGHEST, HIGHEST]" in product else "default" for product in products}


@pytest.mark.parametrize(("dtype", "expected"), [("float32", "full"), ("bfloat16", "default")])
def test_scoring_and_decoding_multiply_float32_in_full(dtype, expected):
    model = dataclasses.replace(MODEL, dtype=dtype)
    weights, rows = decoder.for_compute(model, small.weights()), small.examples(small.rows(2))
    state, ones = jax.eval_shape(functools.partial(decoding.empty_state, model, 2, 16)), np.ones(2, np.int32)
    sampling = Sampler.of(Settings(1, 1.0)), np.ones(model.vocab_size, bool), np.uint32(0), ones, 0
    with jax.default_matmul_precision("default"):  # The tests' own is the highest.
        programs = [
            heldout._nats_and_tokens.lower(model, small.mesh(1), weights, rows),
            canaries.losses.lower(decoder.unit_loss, model, weights, rows, None),
            likelihood._read.lower(model, weights, state.caches, rows.tokens, ones),
            likelihood._judge.lower(model, weights, state.hidden, ones),
            decoding.read.lower(model, weights, state, rows.tokens, ones, ones),
            decoding.choose.lower(model, weights, *sampling, state.hidden),
        ]
    assert [precisions(program) for program in programs] == [{expected}] * len(programs)
