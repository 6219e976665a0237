import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests import small
from tests.running import flip_bit
from vaultgemma import checkpoint, digests, files
from vaultgemma.errors import RunError
from vaultgemma.files import DamagedError

ARRAYS = {
    "weights/a.b": jnp.asarray(np.random.default_rng(0).normal(size=(64, 64)), jnp.float32),
    "half": jnp.arange(6, dtype=jnp.bfloat16),
    "step": jnp.int32(3),
}
PLACES = dict.fromkeys(ARRAYS, ARRAYS["step"].sharding)


def test_arrays_and_record_come_back_and_are_never_replaced(tmp_path):
    checkpoint.Save(tmp_path / "c", ARRAYS, {"note": 1}).wait()
    with pytest.raises(RunError, match="could not be saved"):
        checkpoint.Save(tmp_path / "c", {"step": jnp.int32(4)}, {}).wait()
    assert checkpoint.read_record(tmp_path / "c")["note"] == 1
    restored = checkpoint.restore(tmp_path / "c", PLACES)
    assert all(
        restored[name].dtype == array.dtype and np.all(restored[name] == array) for name, array in ARRAYS.items()
    )


def test_the_digest_sees_names_values_dtypes_and_shapes():
    zeros = jnp.zeros(4)
    variants = [{"a": zeros}, {"b": zeros}, {"a": zeros + 1e-30}, {"a": zeros.astype(jnp.int32)}, {"a": zeros[None]}]
    assert len({digests.sha256(variant) for variant in variants}) == 5


def test_the_checksum_sees_any_one_value_and_any_swap_on_any_devices():
    values = np.random.default_rng(0).integers(2, size=(2, 8, 4)).astype(np.float32)
    variants = [values, values[::-1], values[:, ::-1], values[..., ::-1]]
    variants += [values + (np.arange(64) == place).reshape(values.shape) for place in range(64)]
    found = [digests.with_checksums({"a": jnp.asarray(variant)})["a"]["checksum"] for variant in variants]
    assert len(set(found)) == len(variants)
    spread = jax.device_put(values, jax.NamedSharding(small.mesh(8), jax.P(None, "fsdp")))
    assert digests.with_checksums({"a": spread})["a"]["checksum"] == found[0]


def test_a_save_goes_on_in_the_background_and_counts_only_once_it_is_whole(tmp_path, monkeypatch):
    go, write_sealed = threading.Event(), files.write_sealed
    monkeypatch.setattr(files, "write_sealed", lambda *arguments: go.wait(60) and write_sealed(*arguments))
    array = jnp.arange(10.0**5)
    save = checkpoint.Save(tmp_path / "1", {"step": array}, {})
    jax.jit(jnp.negative, donate_argnums=0)(array).block_until_ready()
    assert not save.done() and checkpoint.names(tmp_path) == ([], ["1"])
    go.set()
    save.wait()
    assert checkpoint.names(tmp_path) == (["1"], [])
    assert checkpoint.restore(tmp_path / "1", {"step": PLACES["step"]})["step"][-1] == 10**5 - 1


@pytest.mark.parametrize("harm", [flip_bit, lambda path: path.write_bytes(b""), lambda path: path.unlink()])
def test_harm_to_any_file_is_caught_or_harmless(tmp_path, harm):
    checkpoint.Save(tmp_path / "c", ARRAYS, {}).wait()
    caught = []
    for path in [path for path in (tmp_path / "c").rglob("*") if path.is_file()]:
        content = path.read_bytes()
        harm(path)
        try:
            assert digests.sha256(checkpoint.restore(tmp_path / "c", PLACES)) == digests.sha256(ARRAYS)
        except DamagedError:
            caught.append(len(content))
        path.write_bytes(content)
    assert max(caught) > 10_000  # The file with the matrix.
