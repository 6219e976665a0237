import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests import small
from tests.running import flip_bit
from vaultgemma.checkpoints import checkpoint
from vaultgemma.errors import RunError
from vaultgemma.storage import digests, files
from vaultgemma.storage.files import DamagedError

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
    assert not save.done() and not checkpoint.finished(tmp_path)
    go.set()
    save.wait()
    assert checkpoint.finished(tmp_path) == files.all_entries(tmp_path) == ["1"]
    assert checkpoint.restore(tmp_path / "1", {"step": PLACES["step"]})["step"][-1] == 10**5 - 1


def test_pruning_clears_what_kills_left_and_keeps_what_is_whole_or_another_jobs(tmp_path):
    """Killed in a deletion (1), in a save (3) and just after one (5); 4 came back from a backup; 6 is being written."""
    for name in ("1/a", "2/checkpoint.json", "3/a", "4/checkpoint.json", "4.damaged/a", "5/checkpoint.json", "6/a"):
        files.write(tmp_path / name, b"", replace=False)
    for name in ("1", "3", "5", "6", "abc/a"):
        files.write(tmp_path / f".partial-{name}", b"", replace=False)
    assert checkpoint.finished(tmp_path) == ["2", "4", "5"]
    checkpoint.prune(tmp_path, keep=2)
    assert files.all_entries(tmp_path) == [".partial-6", "4", "4.damaged", "5", "6"]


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
