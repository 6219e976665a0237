import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.small import MODEL, distance, flat
from vaultgemma.errors import InputError
from vaultgemma.model import attention

LARGE = dataclasses.replace(MODEL, sequence_length=256, head_size=128, dtype="bfloat16")


def output_and_gradients(kernel, length, kv_heads):
    rng = np.random.default_rng(0)
    inputs = [rng.normal(size=(2, length, heads, 128)).astype(np.float32) for heads in (4, kv_heads, kv_heads)]

    def of_example(*inputs):
        output, backward = jax.vjp(kernel, *inputs)
        return output, backward(jnp.cos(3 * inputs[0]))

    return jax.jit(jax.vmap(of_example))(*inputs)


@pytest.mark.parametrize(
    ("kernel", "length", "kv_heads"),
    [(attention.plain, 300, 2), *((functools.partial(attention.splash, interpret=True), 384, kv) for kv in (1, 2))],
)
def test_kernels_equal_jaxs_attention_under_vmap(kernel, length, kv_heads):
    expected = output_and_gradients(functools.partial(jax.nn.dot_product_attention, is_causal=True), length, kv_heads)
    assert distance(output_and_gradients(kernel, length, kv_heads), expected) < 2e-6 * np.linalg.norm(flat(expected))


def test_a_fused_kernel_is_chosen_only_where_it_fits():
    assert [attention.choose(LARGE, platform) for platform in ("cpu", "tpu")] == ["plain", "splash"]
    for change in ({"head_size": 64}, {"dtype": "float32"}):
        assert attention.choose(dataclasses.replace(LARGE, **change), "tpu") == "plain"
        with pytest.raises(InputError, match="it needs"):
            attention.choose(dataclasses.replace(LARGE, attention="splash", **change), "tpu")


def test_cudnn_is_used_only_if_it_runs_and_agrees(monkeypatch):
    if jax.default_backend() == "cpu":
        assert "refused" in attention._try_cudnn(16, 2, 1, 8)
    monkeypatch.setattr(attention, "cudnn", functools.partial(jax.nn.dot_product_attention, is_causal=True))
    assert attention._try_cudnn(16, 2, 1, 8) == ""
    monkeypatch.setattr(attention, "cudnn", jax.nn.dot_product_attention)
    assert "differ" in attention._try_cudnn(16, 2, 1, 8)
