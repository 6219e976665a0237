import dataclasses

import numpy as np
import pytest

from tests.data.chat_models import turns
from tests.huggingface.chatting import GENERATION, publish
from tests.huggingface.folders import GEMMA
from tests.model.written_out import slow_logits
from vaultgemma import runs
from vaultgemma.data import chat
from vaultgemma.errors import InputError
from vaultgemma.generate.chat import answer, settings_for
from vaultgemma.model.pretrained import Packaging

MESSAGES = turns("One chai latte please", system="Be kind.")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    config = dataclasses.replace(GEMMA, vocab_size=320, sequence_length=128)
    return publish(tmp_path_factory.mktemp("chat") / "base", config=config)


@pytest.fixture(scope="module")
def model(folder):
    return runs.load_model(folder)


@pytest.fixture(scope="module")
def expected(model):
    """The greedy tokens, with the model's own penalty, in float64 and without a cache."""
    context = chat.encode(model.tokenizer, MESSAGES)
    weights, penalty = (
        {name: np.asarray(each) for name, each in model.weights.items()},
        GENERATION["repetition_penalty"],
    )
    for _ in range(12):
        logits = np.array(slow_logits(model.config, weights, np.array(context))[-1, : model.tokenizer.vocab_size])
        logits[context] = np.minimum(logits[context] * penalty, logits[context] / penalty)
        context.append(int(logits.argmax()))
    return context[-12:]


def test_an_answer_is_the_greedy_text_and_says_why_it_stopped(model, expected):
    decode = model.tokenizer.decode
    assert answer(model, MESSAGES, temperature=0, max_tokens=12) == (decode(expected), "length")
    assert answer(model, MESSAGES, temperature=0, max_tokens=12, repetition_penalty=1).text != decode(expected)
    ending = dataclasses.replace(model, stop_ids=(expected[5],), adds_bos=True)
    assert answer(ending, MESSAGES, temperature=0, max_tokens=6) == (decode(expected[:5]), "stop")
    assert answer(model, MESSAGES, temperature=0, max_tokens=12, stop=[decode(expected)[-3:]]).finish_reason == "stop"


def test_an_answer_ends_with_the_context_and_nothing_is_dropped(model, expected):
    length = len(chat.encode(model.tokenizer, MESSAGES))

    def with_window(window):
        return dataclasses.replace(model, config=dataclasses.replace(model.config, sequence_length=window))

    assert answer(with_window(length + 3), MESSAGES, temperature=0) == (model.tokenizer.decode(expected[:3]), "length")
    with pytest.raises(InputError, match=f"has {length} tokens, and the model reads {length}"):
        answer(with_window(length), MESSAGES)


def test_the_models_settings_are_the_defaults(model, caplog):
    def sampling(stated, **asked):
        found = settings_for(dataclasses.replace(model, packaging=Packaging(generation=stated)), max_tokens=1, **asked)
        return found.temperature, found.top_k, found.top_p, found.repetition_penalty

    assert sampling(GENERATION, temperature=None) == (0.7, 20, 0.8, 1.3)
    assert sampling(GENERATION, temperature=0, top_k=3) == (0, 3, 0.8, 1.3)
    assert sampling(GENERATION | {"do_sample": False}) == (0, None, None, 1.3)
    assert sampling({"do_sample": True, "num_beams": 1}) == (1, 50, None, None)
    assert sampling({}, top_p=0.5) == (1, None, 0.5, None) and not caplog.records
    assert sampling({"num_beams": 4})[0] == 0 and "not applied: num_beams" in caplog.text
    with pytest.raises(InputError, match=r"generation_config\.json has a wrong top_p"):
        sampling({"do_sample": True, "top_p": "0.9"})


def test_the_command_answers(call, ask, folder, model, expected, tmp_path):
    line, text = f"generate {folder} --temperature 0 --max-tokens 12", model.tokenizer.decode(expected)
    asked = ["--system", MESSAGES[0]["content"], "--prompt", MESSAGES[1]["content"]]
    found = ask(f"{line} --chat", *asked)
    assert (found["text"], found["finish_reason"]) == (text, "length")
    status, output, errors = call(f"{line} --chat", *asked)
    assert (status, output) == (0, text + "\n") and "cut off by --max-tokens (12)" in errors
    assert "--system goes with --chat" in call(line, *asked)[2]
    status, _, errors = call(f"generate {publish(tmp_path / 'plain', chat_template=None)} --chat --prompt Hi")
    assert status == 2 and "needs a chat template" in errors
