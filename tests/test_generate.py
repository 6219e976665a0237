import dataclasses

import jax
import numpy as np
import pytest

from tests import small
from tests.model.test_decoder import logits
from vaultgemma import generate as generation
from vaultgemma.data.tokenizer import ByteTokenizer
from vaultgemma.errors import InputError
from vaultgemma.generate import generate
from vaultgemma.runs import Model


class Letters(ByteTokenizer):
    """A letter for each of the small model's ids, so that the text shows every token."""

    eos_id = -1

    def encode(self, text):
        return [ord(letter) - 65 for letter in text]

    def decode(self, ids):
        return "".join(chr(token + 65) for token in ids)


MODEL = Model(small.MODEL, small.weights(), Letters())


@pytest.mark.parametrize("prompt", ["", "HI", "ABCDEFGHIJKLMNOPQ"])
def test_every_token_is_drawn_from_the_logits_of_a_pass_without_a_cache(prompt, monkeypatch):
    seen, sample = [], generation._sample
    monkeypatch.setattr(generation, "_sample", lambda scores, *more: seen.append(scores) or sample(scores, *more))
    generated = Letters().encode(generate(MODEL, prompt, max_tokens=25, temperature=3, seed=0))
    assert len(generated) == 25
    context = Letters().encode(prompt)[-11:]
    for token, scores in zip(generated, seen, strict=True):
        inputs = np.pad([small.MODEL.bos_id, *context], (0, 11 - len(context)))
        np.testing.assert_allclose(scores, logits(small.MODEL, small.weights(), inputs)[0][len(context)], atol=2e-5)
        context = [*context, token][-6:] if len(context) == 11 else [*context, token]


def test_a_seed_repeats_and_the_end_of_a_document_stops():
    text = generate(MODEL, "A", seed=1)
    assert text == generate(MODEL, "A", seed=1) != generate(MODEL, "A", seed=2)
    ending = Letters()
    (ending.eos_id,) = ending.encode(text[9])
    assert generate(dataclasses.replace(MODEL, tokenizer=ending), "A", seed=1) == text[: text.index(text[9])]


def test_temperature_scales_the_logits():
    draws = [generation._sample(np.log([0.2, 0.8]), 2.0, key) for key in jax.random.split(jax.random.key(0), 1000)]
    assert np.mean(draws) == pytest.approx(2 / 3, abs=0.05)
    assert {generation._sample(np.log([0.49, 0.51]), 0.0, jax.random.key(seed)) for seed in range(20)} == {1}


@pytest.mark.parametrize("wrong", [{"temperature": -1}, {"temperature": float("nan")}, {"max_tokens": -1}])
def test_wrong_settings_are_refused(wrong):
    with pytest.raises(InputError):
        generate(MODEL, "A", **wrong)
