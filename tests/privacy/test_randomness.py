import copy
import itertools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from scipy import stats

from vaultgemma.privacy import randomness
from vaultgemma.privacy.randomness import Secret

KEY = Secret.from_debug_seed(0).noise_key(0)
normal = jax.jit(randomness.normal, static_argnums=(1, 2))


def test_block_function_matches_rfc_8439_section_2_3_2():
    key = np.frombuffer(bytes(range(32)), "<u4")
    words = jax.jit(randomness.chacha20_block)(key, (1, 0x09000000, 0x4A000000, 0))
    assert " ".join(f"{int(word):08x}" for word in words) == (
        "e4e7f110 15593bd1 1fdd0f50 c47120a3 c7f4d1c7 0368c033 9aaa2204 4e6cd4c3 "
        "466482d2 09aa9f07 05d7c214 a2028bd9 d19c12b5 b94e16de e883d0cb 4e3c50a2"
    )


def test_noise_is_box_muller_of_openssls_key_stream():
    noise = np.asarray(normal(KEY, 5, (3, 21)))
    for row in range(3):
        position = np.array([0, row, 5, 0], "<u4").tobytes()
        stream = Cipher(algorithms.ChaCha20(KEY.tobytes(), position), mode=None).encryptor().update(bytes(3 * 64))
        high, middle, low, turn = np.frombuffer(stream, "<u4").reshape(-1, 4).T.astype(float)
        radius = np.sqrt(-2 * np.log(high / 2**32 + middle / 2**64 + (low + 0.5) / 2**96))
        angle = 2 * np.pi * turn / 2**32 - np.pi
        expected = np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1).ravel()[:21]
        np.testing.assert_allclose(noise[row], expected, atol=1e-5)


def test_sampler_reaches_ten_deviations_and_is_always_finite():
    corners = np.array(list(itertools.product([0, 1, 2**31, 2**32 - 1], repeat=4)), np.uint32)
    values = np.asarray(jax.jit(randomness.box_muller)(*corners.T))
    assert np.isfinite(values).all()
    assert values.max() > 10 and values.min() < -10


def test_noise_is_standard_normal_with_independent_neighbours():
    noise = np.asarray(normal(KEY, 0, (2000, 1000)))
    assert noise.dtype == np.float32
    assert stats.kstest(noise.ravel(), "norm").pvalue > 0.01
    assert np.mean(np.abs(noise) > 4) == pytest.approx(2 * stats.norm.sf(4), rel=0.35)
    for lag in (1, 2, 8, 1000):
        assert abs(np.corrcoef(noise.ravel()[lag:], noise.ravel()[:-lag])[0, 1]) < 0.003


@pytest.mark.parametrize("shape", [(), (1,), (13,), (2, 3, 9)])
def test_any_shape_gets_distinct_values(shape):
    noise = normal(KEY, 0, shape)
    assert noise.shape == shape
    assert len(jnp.unique(noise)) == noise.size


def test_every_start_stream_and_draw_has_its_own_key():
    secrets = [Secret(), Secret(), Secret.from_debug_seed(1), Secret.from_debug_seed(1 + 2**32)]
    keys = [
        key
        for secret in secrets
        for draw in (0, 1, 2**32)
        for key in (secret.sampling_key(draw), secret.noise_key(draw).tobytes())
    ]
    assert len(set(keys)) == len(keys)
    assert {len(key) for key in keys} == {32}


def test_secret_is_256_bits_from_the_operating_system(monkeypatch):
    monkeypatch.setattr(randomness.secrets, "token_bytes", lambda count: b"k" * count)
    assert Secret()._bits == b"k" * 32


def test_secret_cannot_be_printed_pickled_or_copied():
    secret = Secret()
    assert f"{secret} {secret!r}" == "Secret(...) Secret(...)"
    for leak in (pickle.dumps, copy.copy, copy.deepcopy, vars):
        with pytest.raises(TypeError):
            leak(secret)
