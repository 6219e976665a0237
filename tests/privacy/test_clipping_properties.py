import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from tests.small import flat
from vaultgemma.privacy import gradient

clip_and_sum = jax.jit(gradient.clip_and_sum)
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=300)
clip_norms = st.sampled_from([1e-8, 1e-4, 0.1, 1.0, 1e3, 1e8])
dtypes = st.sampled_from([jnp.float32, jnp.bfloat16])


def total(rows, is_real, clip_norm, dtype):
    rows = jnp.asarray(rows, dtype)
    return flat(clip_and_sum({"a": rows[:, :2], "b": rows[:, 2:].reshape(-1, 2, 2)}, np.array(is_real), clip_norm)[0])


@seeded
@given(arrays(np.float32, (4, 6), elements=st.floats(width=32)), arrays(bool, 4), clip_norms, dtypes)
def test_no_row_whatever_it_holds_moves_the_sum_by_more_than_the_clip_norm(rows, is_real, clip_norm, dtype):
    with_it, without = (total(rows, [first, *is_real[1:]], clip_norm, dtype) for first in (True, False))
    assert np.isfinite(with_it).all()
    assert np.linalg.norm(with_it - without) <= clip_norm * (1 + 2e-6)
    rows[0] = 0
    assert np.array_equal(without, total(rows, [True, *is_real[1:]], clip_norm, dtype))


@seeded
@given(arrays(np.int32, (1, 6), elements=st.integers(-100, 100)), st.integers(-30, 30), clip_norms, dtypes)
def test_clipping_keeps_the_direction_and_shortens_only_long_rows(row, exponent, clip_norm, dtype):
    row = row * 2.0**exponent
    expected = row[0] * clip_norm / max(np.linalg.norm(row), clip_norm)
    np.testing.assert_allclose(total(row, [True], clip_norm, dtype), expected, rtol=1e-6)
