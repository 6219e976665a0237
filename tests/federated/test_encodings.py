import io

import numpy as np
import pytest

from vaultgemma.federated import masking
from vaultgemma.federated.compression import BLOCK, Codec
from vaultgemma.federated.transport.messages import ProtocolError

VALUES = np.random.default_rng(0).normal(size=2 * BLOCK + 777).astype(np.float32)


def decoded(codec, content):
    return np.concatenate([values for _, values in codec.decode(io.BytesIO(content))])


@pytest.mark.parametrize(("method", "ratio"), [("none", 1), ("int8", 3.9), ("topk", 20)])
def test_compression_reaches_its_ratio_whatever_the_values(method, ratio):
    codec = Codec(method, 0.03, VALUES.size)
    assert len(codec.encode(VALUES)) == len(codec.encode(0 * VALUES)) == codec.length <= VALUES.nbytes / ratio
    assert not decoded(codec, codec.encode(0 * VALUES)).any()


def test_eight_bits_are_within_half_a_level_of_each_groups_own_scale():
    values = VALUES * np.where(np.arange(VALUES.size) < 1024, np.float32(1e6), 1)
    error = np.abs(decoded(codec := Codec("int8", 1, values.size), codec.encode(values)) - values)
    assert error[1024:].max() <= np.abs(VALUES).max() / 253.9


def test_top_k_keeps_the_largest_of_each_block_exactly():
    found = decoded(codec := Codec("topk", 0.03, VALUES.size), codec.encode(VALUES))[BLOCK : 2 * BLOCK]
    block = VALUES[BLOCK : 2 * BLOCK]
    np.testing.assert_array_equal(found, np.where(np.abs(block) >= np.sort(np.abs(block))[-1967], block, 0))


def test_an_index_beyond_the_weights_is_refused():
    with pytest.raises(ProtocolError, match="index"):
        decoded(Codec("topk", 0.1, 10), bytes(4) + (10).to_bytes(2, "little"))


def masked(vectors, shares):
    maskers = {name: masking.Masker() for name in vectors}
    cohort = {name: masker.public for name, masker in maskers.items()}
    return [
        np.frombuffer(maskers[name].mask(masking.fixed_point(vector, shares[name]), name, cohort, "task"), masking.WORD)
        for name, vector in vectors.items()
    ]


def test_masks_cancel_in_the_whole_sum_and_in_no_part_of_it():
    vectors = {name: np.roll(VALUES, shift).astype(float) for shift, name in enumerate("abc")}
    shares = {"a": 0.5, "b": 0.3, "c": 0.2}
    words, plain = masked(vectors, shares), sum(shares[name] * vectors[name] for name in vectors)
    assert np.abs(sum(words) * masking.RESOLUTION - plain).max() <= 1.51 * masking.RESOLUTION
    for part in (words[0], words[0] + words[1]):
        assert np.unpackbits(part.view(np.uint8)).reshape(-1, 64).mean(0) == pytest.approx(0.5, abs=0.01)


def test_no_word_of_a_mask_comes_twice():
    zeros = dict.fromkeys("ab", np.zeros(VALUES.size))
    words = np.concatenate([masked(zeros, dict.fromkeys("ab", 0.5))[0] for _ in range(2)])
    assert len(np.unique(words)) == len(words)


@pytest.mark.parametrize("others", [{}, {"b": "00" * 32}, {"b": "xyz"}])
def test_a_cohort_that_would_hide_nothing_is_refused(others):
    masker = masking.Masker()
    with pytest.raises(ProtocolError, match="cohort"):
        masker.mask(np.zeros(3, masking.WORD), "a", {"a": masker.public} | others, "task")


def test_a_silo_that_copies_a_key_does_not_cancel_its_owners_mask():
    owner, target = masking.Masker(), masking.Masker()
    cohort = {"a": owner.public, "b": target.public, "c": owner.public}
    assert np.frombuffer(target.mask(np.zeros(99, masking.WORD), "b", cohort, "task"), masking.WORD).all()


def test_masks_for_another_task_do_not_cancel():
    a, b = masking.Masker(), masking.Masker()
    cohort = {"a": a.public, "b": b.public}

    def words(masker, name, cohort, task):
        return np.frombuffer(masker.mask(np.zeros(99, masking.WORD), name, cohort, task), masking.WORD)

    assert not (words(a, "a", cohort, "task") + words(b, "b", cohort, "task")).any()
    assert (words(a, "a", cohort, "task") + words(b, "b", cohort, "other")).all()
