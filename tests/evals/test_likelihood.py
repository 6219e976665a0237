import dataclasses

import numpy as np
import pytest
from scipy.special import log_softmax

from tests.evals.byte_model import CONFIG, MODEL
from tests.model.written_out import slow_logits
from vaultgemma.data.tokenizer import ByteTokenizer
from vaultgemma.errors import RunError
from vaultgemma.evals import likelihood
from vaultgemma.evals.likelihood import log_likelihoods

BOS, WINDOW = [CONFIG.bos_id], CONFIG.window
encode = MODEL.tokenizer.encode


def slow_score(context, continuation):
    """In float64, with no cache and no padding."""
    logits = slow_logits(CONFIG, MODEL.weights, np.array(context + continuation)[:-1])[len(context) - 1 :]
    total = log_softmax(logits, axis=1)[np.arange(len(continuation)), continuation].sum()
    return pytest.approx(total, rel=1e-5), logits.argmax(1).tolist() == continuation


def test_shared_and_batched_requests_equal_one_at_a_time():
    rng = np.random.default_rng(0)
    # From three tokens, so that neighbours also share the start of a continuation, or one's context holds another.
    draw = lambda most: rng.integers(4, 7, rng.integers(1, most)).tolist()  # noqa: E731
    contexts = [draw(most) for most in [4] * 20 + [40] * 20 + [150] * 8]
    requests = [likelihood.Request(context, draw(most)) for context in contexts for most in (2, 4, 20)]
    greedy = [5]
    for _ in range(10):
        greedy.append(int(slow_logits(CONFIG, MODEL.weights, np.array(greedy))[-1].argmax()))
    requests += [
        likelihood.Request([5], greedy[1:]),
        likelihood.Request([5], [*greedy[1:-1], greedy[-1] ^ 1]),
        requests[0],
    ]
    requests += [likelihood.Request([4] * 3, [5] * 126), likelihood.Request([4] * 3, [6] * 126)]  # They fill the cache.
    scores = likelihood.score(CONFIG, MODEL.weights, requests)
    assert scores == [slow_score(*request) for request in requests]
    assert [is_greedy for _, is_greedy in scores[-5:-3]] == [True, False]


def test_a_shared_context_is_read_once():
    lane = list(enumerate(likelihood.Request([9] * 100, [choice, 4, 4]) for choice in range(4)))
    assert sum(len(piece.tokens) for piece in likelihood._pieces(lane, 8)) == 99 + 4 * 3


@pytest.mark.parametrize("adds_bos", [True, False])
def test_bos_begins_a_prompt_only_if_the_model_wants_it_or_there_is_no_prompt(adds_bos):
    scores = log_likelihoods(dataclasses.replace(MODEL, adds_bos=adds_bos), [("Q: ", "é"), ("", "no"), ("Q", "")])
    assert scores == [slow_score(BOS * adds_bos + encode("Q:"), encode(" é")), slow_score(BOS, encode("no")), (0, True)]


@pytest.mark.parametrize("adds_bos", [True, False])
def test_text_beyond_the_window_loses_context_and_no_scored_token(adds_bos, caplog):
    model, text = dataclasses.replace(MODEL, adds_bos=adds_bos), "".join(map(str, range(100)))
    tokens, head, room = encode(text), BOS * adds_bos, WINDOW - adds_bos
    prompted, (rolling, _) = log_likelihoods(model, [(text, "ab"), ("", text)])
    assert prompted == slow_score(head + tokens[1 - room :], encode("ab"))
    parts = slow_score(BOS, tokens[:room]), slow_score(head + tokens[-1 - room : room], tokens[room:])
    assert rolling == pytest.approx(sum(total.expected for total, _ in parts), rel=1e-5)
    assert "1 of 2 prompts do not fit" in caplog.text


def test_a_continuation_that_merges_into_its_context_is_not_free():
    class Merging(ByteTokenizer):
        def encode(self, text):
            return super().encode(text.replace("ab", "X"))

    scores = log_likelihoods(dataclasses.replace(MODEL, tokenizer=Merging()), [("a", "b")])
    assert scores == [slow_score(BOS + encode("a"), encode("b"))]


def test_weights_that_diverged_give_an_error_and_no_score():
    weights = {name: weight * np.nan for name, weight in MODEL.weights.items()}
    with pytest.raises(RunError, match="not finite"):
        log_likelihoods(dataclasses.replace(MODEL, weights=weights), [("a", "b")])


def test_bfloat16_comes_close():
    narrow = dataclasses.replace(MODEL, config=dataclasses.replace(CONFIG, dtype="bfloat16"))
    [(total, _)] = log_likelihoods(narrow, [("Q:", " an answer")])
    assert total == pytest.approx(slow_score(BOS + encode("Q:"), encode(" an answer"))[0].expected, rel=1e-2)
