import itertools

import jax
import numpy as np
import pytest

from tests import small
from vaultgemma.data import loader
from vaultgemma.data.sequences import Sequences
from vaultgemma.privacy import schemes
from vaultgemma.privacy.secret import Secret

SECRET = Secret.from_debug_seed(0)


def real_rows(data, plan, start=0, microbatch=4, devices=1):
    for draw, batch in loader.batches(
        data, plan, SECRET, start=start, microbatch_size=microbatch, mesh=small.mesh(devices)
    ):
        assert not np.asarray(batch.examples)[:, ~np.asarray(batch.is_real)].any()
        yield draw, sorted(np.asarray(batch.examples.tokens)[np.asarray(batch.is_real), 0].tolist())


@pytest.mark.parametrize(("devices", "microbatch"), [(1, 1), (1, 1000), (2, 5), (8, 2), ((2, 2, 2), 3)])
def test_any_layout_gives_the_sampled_units_each_once(corpus, devices, microbatch):
    data = Sequences(corpus / "train")
    plan = small.mechanism(size=len(data), batch=20, cap=21, steps=10)
    expected = [(draw, sorted(data.read(schemes.of(plan).sample(SECRET, draw)).tokens.tolist())) for draw in range(10)]
    assert list(real_rows(data, plan, microbatch=microbatch, devices=devices)) == expected


@pytest.mark.parametrize("start", [0, 1, 17, 40])
def test_reading_ahead_skips_nothing_on_a_resume(corpus, start):
    data = Sequences(corpus / "train")
    plan = small.mechanism(size=len(data), batch=8, cap=24, steps=40)
    assert list(itertools.islice(real_rows(data, plan, start), 20)) == list(real_rows(data, plan))[start : start + 20]


def test_a_mechanism_for_other_data_is_refused(corpus):
    with pytest.raises(ValueError, match="mechanism is for 50"):
        next(real_rows(Sequences(corpus / "train"), small.mechanism(size=50, cap=40)))


def test_a_steady_batch_holds_none_of_its_decoys(corpus):
    data = Sequences(corpus / "train")
    plan = small.mechanism(size=len(data), batch=8, cap=24, steps=3)
    plain, steady = (
        list(loader.batches(data, plan, SECRET, start=0, microbatch_size=4, mesh=small.mesh(1), steady=steady))
        for steady in (False, True)
    )
    for expected, found in zip(jax.tree.leaves(plain), jax.tree.leaves(steady), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)
