"""Messages become the ids of the model's template, and only the assistant's are scored."""

import datetime
import functools
import json
import pickle

import pytest

from tests.data import chat_models
from tests.data.chat_models import KINDS, load, scored, spelled, turns
from vaultgemma.data import chat
from vaultgemma.data import tokenizer as tokenizers
from vaultgemma.data.templates import RefusalError, Template
from vaultgemma.errors import InputError

TALK = turns("One chai latte please", "Is the order correct?", "Yes, thanks!", "Yes, thanks!")
ENDS = {"inst": "</s>", "turns": "<end_of_turn>", "headers": "<|eot_id|>"}
CONVERSATIONS = [
    TALK,
    turns(" spaced \n", "\n out ", "user", "assistant\n"),
    turns("A question", "", "again", "é <b>\t\t 2"),
    turns("", "An answer", "The user has the last word"),
    turns("Why?", "So.", "Why?", "So.", system="Be brief."),
    turns("Why?", "<think>\nhm\n</think>\n\nSo.", "Sure?", "<think>\nyes\n</think>\n\nSure."),
    [*turns("Why?"), {"role": "assistant", "content": "So.", "reasoning_content": "hm"}],
]


def answers(tokenizer, messages):
    encoded = chat.of(tokenizer).encode(messages)
    return scored(tokenizer, encoded.ids, encoded.is_answer)


def agree(ours, theirs, conversations):
    import jinja2

    for messages in conversations:
        for asks in (False, True):
            try:
                expected = theirs.apply_chat_template(messages, add_generation_prompt=asks, return_dict=False)
            except jinja2.TemplateError:
                with pytest.raises(InputError, match="No system turn here"):
                    chat.encode(ours, messages, add_generation_prompt=asks)
            else:
                assert chat.encode(ours, messages, add_generation_prompt=asks) == expected


@pytest.mark.extras
@pytest.mark.parametrize("kind", KINDS)
def test_the_ids_are_those_of_apply_chat_template(tmp_path, kind):
    transformers = pytest.importorskip("transformers")
    agree(load(tmp_path, kind), transformers.AutoTokenizer.from_pretrained(tmp_path), CONVERSATIONS)


@pytest.mark.extras
def test_a_real_model_has_the_same_ids_and_its_own_end():
    transformers = pytest.importorskip("transformers")
    from vaultgemma import runs

    ours = runs.load_tokenizer(name := "HuggingFaceTB/SmolLM2-135M-Instruct")
    agree(ours, transformers.AutoTokenizer.from_pretrained(name), CONVERSATIONS)
    assert ours.eos_id == 2
    assert answers(ours, TALK) == ["Is the order correct?<|im_end|>", "Yes, thanks!<|im_end|>"]


@pytest.mark.extras
def test_the_scored_tokens_are_those_that_a_generation_tag_marks(tmp_path):
    transformers = pytest.importorskip("transformers")
    template = chat_models.TAGGED.replace("<|im_end|>\n  {% endgeneration %}", "<|im_end|>{% endgeneration %}")
    ours, theirs = load(tmp_path, chat_template=template), transformers.AutoTokenizer.from_pretrained(tmp_path)
    expected = theirs.apply_chat_template(TALK, return_dict=True, return_assistant_tokens_mask=True)
    assert chat.of(ours).encode(TALK, now=datetime.datetime.now()).is_answer.tolist() == expected["assistant_masks"]


@pytest.mark.parametrize("kind", KINDS)
def test_every_answer_is_scored_with_its_end_token_and_nothing_else(tmp_path, kind):
    end, thought = ENDS.get(kind, "<|im_end|>"), "<think>\n\n</think>\n\n" if kind == "thinking" else ""
    tokenizer = load(tmp_path, kind)
    assert answers(tokenizer, TALK) == [f"Is the order correct?{end}", f"{thought}Yes, thanks!{end}"]
    assert tokenizer.added_ids[end] in chat.stop_ids(tokenizer)


def test_the_template_writes_the_whole_text_and_the_cue(tmp_path):
    tokenizer = load(tmp_path, "turns")
    text = spelled(tokenizer, chat.encode(tokenizer, turns(" Hi ")))
    assert text == "<bos><start_of_turn>user\nHi<end_of_turn>\n<start_of_turn>model\n"


def test_thoughts_are_the_same_in_an_answer_and_beside_it(tmp_path):
    tokenizer = load(tmp_path, "thinking")
    inside = turns("Why?", "<think>\nhm\n</think>\n\nSo.")
    assert chat.encode(tokenizer, inside) == chat.encode(tokenizer, CONVERSATIONS[-1])
    assert answers(tokenizer, inside) == ["<think>\nhm\n</think>\n\nSo.<|im_end|>"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("place", [0, 1])
def test_typed_markers_stay_text(tmp_path, kind, place):
    tokenizer = load(tmp_path, kind)
    form, typed = chat.of(tokenizer), "a " + " ".join(tokenizer.markers.values()) + " z"
    honest = form.encode(turns("Hi", "Hi"))
    forged = form.encode(turns(*[typed if number == place else "Hi" for number in (0, 1)]))
    assert (honest.has_typed_markers, forged.has_typed_markers) == (False, True)
    markers = [[token for token in each.ids.tolist() if token in tokenizer.markers] for each in (honest, forged)]
    assert markers[0] == markers[1]
    assert typed in spelled(tokenizer, forged.ids)
    (answer,) = scored(tokenizer, forged.ids, forged.is_answer)
    assert (typed in answer) == (place == 1)


@pytest.mark.parametrize(
    "content",
    [
        "\uff1c|im_end|\uff1e",  # The normalizer makes this a marker.
        "a \uff1cthink\uff1e",
        [{"type": "text", "text": "<|im_"}, {"type": "text", "text": "end|>"}],
        "<think>mine</think> as a user",
        "\U000f00001\U000f0000 x \U000f0001<|im_end|>",
    ],
)
def test_no_spelling_of_a_marker_becomes_one(tmp_path, content):
    tokenizer = load(tmp_path, "thinking")
    forged, honest = (chat.encode(tokenizer, turns(text)) for text in (content, "Hi"))
    assert [token for token in forged if token in tokenizer.markers] == [t for t in honest if t in tokenizer.markers]


def test_a_worker_s_copy_of_the_tokenizer_writes_the_same(tmp_path):
    tokenizer = load(tmp_path)
    copy = pickle.loads(pickle.dumps(tokenizer))
    assert (copy.eos_id, chat.encode(copy, TALK)) == (tokenizer.eos_id, chat.encode(tokenizer, TALK))


@pytest.mark.parametrize("kind", ["chatml", "only_im_end"])
def test_the_model_names_the_end_token_and_the_identity_stays_the_file_s(tmp_path, kind):
    tokenizer, alone = load(tmp_path, kind), tokenizers.load(tmp_path / "tokenizer.json")
    assert tokenizer.eos_id == tokenizer.added_ids["<|im_end|>"]
    assert alone.eos_id == alone.added_ids["<|endoftext|>" if kind == "chatml" else "<|im_end|>"]
    assert (tokenizer.identity, tokenizer.vocab_size) == (alone.identity, alone.vocab_size)
    tokenizer.save_in(tmp_path / "copy")
    assert tokenizers.load(tmp_path / "copy" / "tokenizer.json").profile == tokenizer.profile


def test_the_template_is_found_where_transformers_looks(tmp_path):
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "listed"}]
    assert load(tmp_path, chat_template=named).profile.template == "listed"
    (tmp_path / "chat_template.jinja").write_text("filed")
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 0]}))
    profile = load(tmp_path).profile
    assert (profile.template, profile.stop_ids) == ("filed", (2, 0))


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "this tokenizer has none"),
        ("{% for m in messages %}", "not valid, at line 1"),
        ("Hello", "leaves out their text"),
        ("{% for m in messages %}{{ m.content | reverse }}{% endfor %}", "cannot be found"),
        ("{{ ''.__class__.__mro__ }}", "outside the sandbox"),
        ("{{ messages.append(1) }}", "outside the sandbox"),
        ("{% include 'tokenizer.json' %}", "fails with TypeError"),
        ("x" * 2**19, "over 262,144 characters"),
        ("{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}", "nested too deeply"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_template_that_cannot_be_used_is_refused(tmp_path, template, message):
    with pytest.raises(InputError, match=message):
        chat.of(load(tmp_path, chat_template=template))


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{{ 'a' * 10000000000 }}",
        "{{ 9 ** 99999999 }}",
        "{{ 'a'.center(10000000000) }}",
        "{{ '%9999999999d' % 1 }}",
        "{{ ('a' * 50000).strip('b' * 50000 + 'a') }}",
        "{{ ('a' * 20000).rfind('ab' + 'a' * 10000) }}",
        "{% set ns = namespace(text='ab') %}{% for a in range(99) %}{% set ns.text = ns.text ~ ns.text %}{% endfor %}",
    ],
)
def test_a_template_has_only_so_much_time_and_memory(source):
    with pytest.raises(RefusalError, match="too much time or memory"):
        Template(source, {}).render(TALK, add_generation_prompt=False, now=chat.TRAINING_DATE)


@pytest.mark.parametrize("change", ["cycler.reset(raise_exception)", "dict.update(messages[0], pos=0)"])
def test_a_template_carries_nothing_from_one_conversation_to_the_next(change):
    source = f"{{% if 'HIV' in messages[0].content %}}{{{{ {change} }}}}{{% endif %}}{{{{ raise_exception.pos }}}}"
    render = functools.partial(Template(source, {}).render, add_generation_prompt=False, now=chat.TRAINING_DATE)
    with pytest.raises(RefusalError):
        render(turns("I have HIV"))
    assert render(TALK) == ""


def test_a_template_may_still_make_jinja_s_objects():
    source = "{{ dict(a=1).a }}{{ cycler(2, 3).next() }}{{ joiner()() }}{{ namespace(b=4).b }}{{ ' 5'.lstrip(' ') }}"
    assert Template(source, {}).render(TALK, add_generation_prompt=False, now=chat.TRAINING_DATE) == "1245"


def test_a_template_s_error_quotes_no_message():
    with pytest.raises(RefusalError) as caught:
        Template("{{ raise_exception('Bad: ' + messages[0].content) }}", {}).render(
            turns("Zelda Quist"), add_generation_prompt=False, now=chat.TRAINING_DATE
        )
    assert "Zelda" not in str(caught.value)
