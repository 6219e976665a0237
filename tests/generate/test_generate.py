import dataclasses

import jax
import numpy as np
import pytest

from tests import small
from tests.model.written_out import slow_logits
from vaultgemma.data.tokenizer import ByteTokenizer
from vaultgemma.errors import InputError
from vaultgemma.generate import decoding, generate, generate_batch, stream
from vaultgemma.generate.sampling import Sampler, Settings
from vaultgemma.runs import Model


class Letters(ByteTokenizer):
    """A letter for each of the small model's ids, so that the text shows every token."""

    eos_id = -1

    def encode(self, text):
        return [ord(letter) - 65 for letter in text]

    def decode(self, ids):
        return "".join(chr(token + 65) for token in ids)


# Larger blocks, or the greedy text would repeat one token whatever came before.
WEIGHTS = {name: weight * (4 if name.endswith("kernel") else 1) for name, weight in small.weights().items()}
MODEL = Model(small.MODEL, WEIGHTS, Letters())
PROMPTS = ["HI", "", "ABCDEFGHIJKLMNOPQ", "D", "ZYXWVUT"]


def slow_greedy(model, prompt, count):
    """In float64, and without a cache."""
    window, first = model.config.window, [model.config.bos_id] * model.adds_bos
    context, tokens = first + Letters().encode(prompt)[len(first) - window :] or [model.config.bos_id], []
    for _ in range(count):
        tokens.append(int(slow_logits(model.config, model.weights, np.array(context))[-1].argmax()))
        context = [*context, tokens[-1]]
        context = first + context[-(window // 2) :] if len(context) > window else context
    return Letters().decode(tokens)


@pytest.mark.parametrize("adds_bos", [True, False])
def test_a_greedy_batch_equals_passes_without_a_cache_past_the_window(adds_bos):
    model = dataclasses.replace(MODEL, adds_bos=adds_bos)
    expected = [slow_greedy(model, prompt, 25) for prompt in PROMPTS]
    assert len(set("".join(expected))) > 15
    assert generate_batch(model, PROMPTS, max_tokens=25, temperature=0, batch_size=4) == expected
    assert [generate(model, prompt, max_tokens=25, temperature=0) for prompt in PROMPTS] == expected


@pytest.mark.parametrize("backend", ["cpu", "tpu"])
def test_a_prompt_is_read_in_parts_and_the_cache_grows_by_need(backend, monkeypatch):
    """With the layers scanned or unrolled."""
    model = dataclasses.replace(MODEL, config=dataclasses.replace(small.MODEL, context_length=8192))
    capacities, empty_state = [], decoding.empty_state
    monkeypatch.setattr(decoding, "empty_state", lambda *shape: capacities.append(shape[2]) or empty_state(*shape))
    monkeypatch.setattr(decoding, "_MOST_ROOM", 4)
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    prompts = [Letters().decode(np.random.default_rng(0).integers(40, size=size)) for size in (120, 63, 64, 2)]
    texts = generate_batch(model, prompts, max_tokens=12, temperature=0)
    assert texts == [slow_greedy(model, prompt, 12) for prompt in prompts] and capacities == [128, 256]


def test_other_lengths_and_values_compile_nothing():
    generate_batch(MODEL, PROMPTS[:4], temperature=0.5, top_k=3, top_p=0.9)
    before = decoding.read._cache_size(), decoding.choose._cache_size()
    generate_batch(MODEL, ["ABC", "B", "CD"], max_tokens=9, temperature=2, top_k=7, top_p=1, seed=2**32 - 1)
    assert (decoding.read._cache_size(), decoding.choose._cache_size()) == before


def test_a_seed_repeats_at_any_batch_size_and_equal_prompts_differ():
    texts = generate_batch(MODEL, ["A", "A", *PROMPTS], seed=1, batch_size=4)
    assert texts == generate_batch(MODEL, ["A", "A", *PROMPTS], seed=1, batch_size=1) and texts[0] != texts[1]
    assert texts[0] == generate(MODEL, "A", seed=1) == "".join(stream(MODEL, "A", seed=1))
    assert len({texts[0], texts[1], generate(MODEL, "A", seed=2), generate(MODEL, "A"), generate(MODEL, "A")}) == 5


def test_rows_end_on_their_own():
    whole = generate_batch(MODEL, PROMPTS, seed=1, batch_size=4)
    letter, pair, ending = whole[0][9], whole[2][20:22], Letters()
    (ending.eos_id,) = ending.encode(letter)
    for model, stop, end in [
        (dataclasses.replace(MODEL, tokenizer=ending), (), letter),
        (dataclasses.replace(MODEL, stop_ids=(ending.eos_id,)), (), letter),
        (MODEL, ["?!", pair], pair),
        (MODEL, pair, pair),
    ]:
        expected = [text.split(end)[0] for text in whole]
        assert generate_batch(model, PROMPTS, seed=1, stop=stop, batch_size=4) == expected
        assert len(set(map(len, expected))) > 1


def test_no_token_is_drawn_that_the_tokenizer_lacks():
    fewer = Letters()
    fewer.vocab_size = 5
    assert set(generate(dataclasses.replace(MODEL, tokenizer=fewer), "A", temperature=50, seed=0)) == set("ABCDE")


def test_nothing_asked_for_is_nothing():
    assert generate_batch(MODEL, []) == [] and generate_batch(MODEL, ["A", "B"], max_tokens=0) == ["", ""]


@pytest.mark.parametrize(
    ("settings", "odds"),
    [
        ((1.0, None, None), [1, 4, 2, 3]),
        ((0.5, None, None), [1, 16, 4, 9]),
        ((0, 3, 0.9), [0, 1, 0, 0]),
        ((1e-300, None, None), [0, 1, 0, 0]),
        ((1.0, 2, None), [0, 4, 0, 3]),
        ((1.0, 10**12, 1.0), [1, 4, 2, 3]),
        ((1.0, None, 0.75), [0, 4, 2, 3]),
        ((1.0, None, 1e-300), [0, 1, 0, 0]),
        ((1.0, 3, 0.75), [0, 4, 0, 3]),  # Of the three, two hold 7/9.
        ((0.5, None, 0.75), [0, 16, 0, 9]),
    ],
)
def test_tokens_are_drawn_with_the_right_probabilities(settings, odds):
    sampler, keys = Sampler.of(Settings(1, *settings)), jax.random.split(jax.random.key(0), 20_000)
    draws = jax.jit(jax.vmap(Sampler.draw, (None, None, 0)))(sampler, np.log([1, 4, 2, 3]) + 7, keys)
    shares = np.bincount(draws, minlength=4) / len(keys)
    np.testing.assert_allclose(shares, np.divide(odds, sum(odds)), rtol=0.07)


@pytest.mark.parametrize(
    "wrong",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"max_tokens": -1},
        {"top_k": 0},
        {"top_p": 0},
        {"top_p": 1.5},
        {"stop": [""]},
        {"prompt": "\udcff"},
    ],
)
def test_wrong_settings_are_refused_before_anything_is_streamed(wrong):
    with pytest.raises(InputError, match=f"`{next(iter(wrong))}`"):
        stream(MODEL, **{"prompt": "A"} | wrong)


def test_a_batch_needs_a_list_and_a_size():
    with pytest.raises(InputError, match="list of prompts"):
        generate_batch(MODEL, "AB")
    with pytest.raises(InputError, match="`batch_size`"):
        generate_batch(MODEL, ["A"], batch_size=0)


@pytest.mark.parametrize("prompts", [["HI"], PROMPTS[2:]])
def test_bfloat16_stays_near_float32(prompts):
    def logits(dtype):
        config, weights = decoding.for_decoding(dataclasses.replace(small.MODEL, dtype=dtype), small.weights(), "cpu")
        tokens = np.array([np.resize(Letters().encode(prompt), 3) for prompt in prompts])
        state, ones = decoding.empty_state(config, len(prompts), 12), np.ones(len(prompts), np.int32)
        for position in range(3):
            state = decoding.read(config, weights, state, tokens[:, position, None], position * ones, ones)
        assert state.hidden.dtype == dtype
        return decoding.output_logits(state.hidden, weights["embedding.table"])

    assert 0 < small.distance(logits("bfloat16"), logits("float32")) < 0.05 * np.linalg.norm(logits("float32"))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_cpu_holds_the_weights_once(dtype):
    name, config = "blocks.mlp.up.kernel", dataclasses.replace(small.MODEL, dtype=dtype)
    stack = jax.numpy.asarray(WEIGHTS[name], dtype) + 0
    layers = jax.tree.leaves(decoding.for_decoding(config, {name: stack}, "cpu")[1])
    offsets = [layer.unsafe_buffer_pointer() - stack.unsafe_buffer_pointer() for layer in layers]
    assert offsets == [0, stack.nbytes // 2] or jax.default_backend() != "cpu"
