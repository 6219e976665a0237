import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.running import flip_bit
from vaultgemma import checkpoint
from vaultgemma.errors import RunError
from vaultgemma.files import DamagedError

ARRAYS = {
    "weights/a.b": jnp.asarray(np.random.default_rng(0).normal(size=(64, 64)), jnp.float32),
    "half": jnp.arange(6, dtype=jnp.bfloat16),
    "step": jnp.int32(3),
}
PLACES = dict.fromkeys(ARRAYS, jax.sharding.SingleDeviceSharding(jax.devices()[0]))


def test_arrays_and_record_come_back_and_are_never_replaced(tmp_path):
    checkpoint.save(tmp_path / "c", ARRAYS, {"note": 1})
    with pytest.raises(RunError, match="could not be saved"):
        checkpoint.save(tmp_path / "c", {"step": jnp.int32(4)}, {})
    assert checkpoint.read_record(tmp_path / "c")["note"] == 1
    restored = checkpoint.restore(tmp_path / "c", PLACES)
    assert all(
        restored[name].dtype == array.dtype and np.all(restored[name] == array) for name, array in ARRAYS.items()
    )


def test_the_digest_sees_names_values_dtypes_and_shapes():
    zeros = jnp.zeros(4)
    variants = [{"a": zeros}, {"b": zeros}, {"a": zeros + 1e-30}, {"a": zeros.astype(jnp.int32)}, {"a": zeros[None]}]
    assert len({checkpoint.digest(variant) for variant in variants}) == 5


@pytest.mark.parametrize("harm", [flip_bit, lambda path: path.write_bytes(b""), lambda path: path.unlink()])
def test_harm_to_any_file_is_caught_or_harmless(tmp_path, harm):
    checkpoint.save(tmp_path / "c", ARRAYS, {})
    caught = []
    for path in [path for path in (tmp_path / "c").rglob("*") if path.is_file()]:
        content = path.read_bytes()
        harm(path)
        try:
            assert checkpoint.digest(checkpoint.restore(tmp_path / "c", PLACES)) == checkpoint.digest(ARRAYS)
        except DamagedError:
            caught.append(len(content))
        path.write_bytes(content)
    assert max(caught) > 10_000  # The file with the matrix.
