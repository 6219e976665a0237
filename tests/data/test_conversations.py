"""`prepare --chat`: the layouts that it reads, and examples that stay whole."""

import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.chat_models import load, prepared, turns, units_of
from vaultgemma.data import chat, example, loader, public, tokenizer_profile
from vaultgemma.data import tokenizer as tokenizers
from vaultgemma.data.mixing import mix
from vaultgemma.data.sequences import Sequences
from vaultgemma.data.sources import reading
from vaultgemma.data.sources.record import ReadConfig
from vaultgemma.errors import InputError
from vaultgemma.privacy.secret import Secret
from vaultgemma.storage import files

TALK = turns("Tea?", "Yes.", "Milk?", "No.", system="Be brief.")
SHARE_GPT = [
    {"from": name, "value": message["content"]}
    for name, message in zip(["system", "human", "gpt", "human", "gpt"], TALK, strict=True)
]
IN_PARTS = [each | {"content": [{"type": "text", "text": letter} for letter in each["content"]]} for each in TALK]
LAYOUTS = {
    "messages": {"messages": TALK},
    "parts": {"messages": IN_PARTS},
    "sharegpt": {"conversations": SHARE_GPT},
    "system beside": {"system": "Be brief.", "conversations": SHARE_GPT[1:]},
    "alpaca": {
        "system": "Be brief.",
        "history": [["Tea?", "Yes."]],
        "instruction": "Milk?",
        "input": "",
        "output": "No.",
    },
    "prompt of messages": {"prompt": TALK[:4], "completion": TALK[4:]},
    "as a string": {"messages": json.dumps(TALK)},
    "by columns": {"conversations": {key: [each[key] for each in SHARE_GPT] for key in ("from", "value")}},
    "unused keys": {"messages": [each | {"name": "x", "tool_calls": None} for each in TALK], "tools": None},
}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return load(tmp_path_factory.mktemp("model"))


def write(path, records):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    elif path.suffix == ".json":
        path.write_text(json.dumps({"data": records}, indent=2), encoding="utf-8-sig")
    else:
        path.write_bytes(gzip.compress("".join(json.dumps(record) + "\r\n" for record in records).encode()))
    return path


def read(path, **options):
    config = ReadConfig(chat=True, **options)
    ((source,),) = reading.sources_for([path], config)
    return [json.loads(record.text) for record in reading.records(source, config, only_text=True)]


def answers(folder, **options):
    return [[scored for _, scored in unit] for unit in units_of(folder, **options)]


def length_of(tokenizer, messages):
    return len(chat.of(tokenizer).encode(messages).ids)


@pytest.mark.parametrize("suffix", [".jsonl.gz", ".json", ".parquet"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_messages(tmp_path, layout, suffix):
    assert read(write(tmp_path / f"chats{suffix}", [LAYOUTS[layout]] * 2)) == [TALK] * 2


def test_prompts_and_their_answers_are_one_exchange(tmp_path):
    records = [{"instruction": "Add.", "input": "1 2", "output": "3"}, {"prompt": "Tea?", "completion": "Yes."}]
    assert read(write(tmp_path / "a.json", records)) == [turns("Add.\n\n1 2", "3"), turns("Tea?", "Yes.")]
    (tmp_path / "a.csv").write_text("Question;Answer\nTea?;Yes.\n")
    assert read(tmp_path / "a.csv", prompt_field="question", text_field="answer") == [turns("Tea?", "Yes.")]
    assert read(write(tmp_path / "b.json", [{"dialog": TALK}]), text_field="dialog") == [TALK]


def asking(content="Zelda", **fields):
    return {"messages": [{"role": "user", "content": content} | fields, {"role": "assistant", "content": "Zelda"}]}


@pytest.mark.parametrize(
    ("record", "reason", "message"),
    [
        (asking([{"type": "image_url", "image_url": {"url": "Zelda"}}]), "not_text", "message 1 holds an image"),
        (asking([{"type": "input_audio"}]), "not_text", "message 1 holds audio"),
        (asking() | {"images": ["Zelda.png"]}, "not_text", "the record holds an image"),
        (asking(None, role="assistant", tool_calls=[{"id": "Zelda"}]), "tool_call", "message 1 has tools"),
        (asking(role="tool"), "tool_call", "message 1 has tools"),
        (asking() | {"tools": [{"name": "Zelda"}]}, "tool_call", "the record has tools"),
        (asking(role="Zelda"), "unknown_role", "not system, user or assistant"),
        (asking(role="assistant", weight=0), "weighted_turn", "has the weight 0"),
        (asking(None), "not_a_conversation", "message 1 has no content"),
        (asking(3), "not_a_string", "neither a string nor a list of text parts"),
        (asking("\ud800"), "encoding", "not valid Unicode"),
        ({"messages": ["Zelda"]}, "not_a_conversation", "message 1 is not an object"),
        ({"messages": "Zelda"}, "not_a_conversation", "are not a list"),
        ({"text": "Zelda"}, "not_a_conversation", "holds no conversation"),
        ({"prompt": "Zelda", "chosen": "a", "rejected": "b"}, "not_a_conversation", "holds no conversation"),
    ],
)
def test_what_cannot_be_trained_on_is_named_or_counted(tmp_path, record, reason, message):
    path = write(tmp_path / "chats.jsonl.gz", [{"messages": TALK}, record])
    with pytest.raises(InputError, match=f"chats.jsonl.gz, line 2: .*{message}") as caught:
        read(path)
    assert "Zelda" not in str(caught.value)
    config = ReadConfig(chat=True, skip_broken=True)
    ((source,),) = reading.sources_for([path], config)
    assert list(reading.records(source, config))[1].reason == reason


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chat": False}, "For conversations, add `chat=True`"),
        ({"unit": None}, r"other fields \('patient'\)"),
        ({"overflow": "split"}, "Set it to truncate or drop"),
        ({"chat": False, "overflow": "drop"}, "is for examples with a prompt"),
        ({"tokens_field": "ids"}, "does not apply to `chat=True`"),
        ({"sequence_length": 8}, "fits in 8 tokens. Dropped: 1 as prompt_too_long"),
    ],
)
def test_settings_that_do_not_fit_are_refused(tmp_path, tokenizer, options, message):
    with pytest.raises(InputError, match=message):
        prepared([{"patient": 1, "messages": TALK}], tmp_path / "out", tokenizer, **options)


@pytest.mark.parametrize("completions_only", [False, True])
def test_a_conversation_is_one_document_and_only_its_answers_are_scored(tmp_path, tokenizer, completions_only):
    prepared([{"messages": TALK}], tmp_path / "out", tokenizer)
    text = "".join(f"<|im_start|>{each['role']}\n{each['content']}<|im_end|>\n" for each in TALK)
    found = units_of(tmp_path / "out", completions_only=completions_only)
    assert found == [[(text, ["Yes.<|im_end|>", "No.<|im_end|>"])]]
    row = Sequences(tmp_path / "out").read(np.arange(1))
    assert (row.tokens == tokenizer.eos_id).sum() == 5 and len(set(row.segments[~row.is_padding])) == 1
    again = example.from_stored(example.to_stored(row), tokenizer.eos_id, completions_only=True)
    assert all(map(np.array_equal, row, again))


@pytest.mark.parametrize("unit", ["sequence", "document", "user"])
@pytest.mark.parametrize("overflow", [None, "drop"])
def test_what_does_not_fit_is_truncated_or_dropped_and_counted(tmp_path, tokenizer, unit, overflow, caplog):
    long = "x" * 99
    talks = [turns("a", "ab"), turns("b", long), turns(long, "c"), turns("d", "e", long, "f"), turns("g", "h", long)]
    length = length_of(tokenizer, turns("b", "")) + 3
    users = {"user_field": "user", "public_count": True} if unit == "user" else {}
    records = [{"user": 1, "messages": talk} for talk in talks]
    result = prepared(
        records, tmp_path / "out", tokenizer, sequence_length=length, unit=unit, overflow=overflow, **users
    )
    whole, cut = [["ab<|im_end|>"], ["h<|im_end|>"]], [["e<|im_end|>"], ["xxxxx"]]
    found = sorted(scored for unit in answers(tmp_path / "out") for scored in unit)
    if overflow == "drop":
        assert (found, result.truncated, result.dropped) == (whole, 0, {"overflow": 2, "prompt_too_long": 1})
    else:
        assert (found, result.truncated, result.dropped) == (sorted(whole + cut), 2, {"prompt_too_long": 1})
    assert result.units == {"sequence": len(found), "document": 5, "user": 1}[unit]
    assert f"3 of the examples did not fit in {length} tokens" in caplog.text


def test_a_user_has_all_their_conversations_and_no_other_s(tmp_path, tokenizer):
    owners = np.random.default_rng(0).integers(12, size=60).tolist()
    records = [
        {"user": user, "messages": turns("Hi " * (number % 7), f"{user}:{number}" if user % 4 else "")}
        for number, user in enumerate(owners)
    ]
    options = {"unit": "user", "user_field": "user", "public_count": True}
    result = prepared(records, tmp_path / "out", tokenizer, **options)
    expected = [
        sorted([f"{user}:{number}<|im_end|>"] for number, owner in enumerate(owners) if owner == user and user % 4)
        for user in set(owners)
    ]
    assert sorted(map(sorted, answers(tmp_path / "out"))) == sorted(expected)
    assert (result.units, result.empty_units) == (12, 3)
    rows = loader.read_units(Sequences(tmp_path / "out"), np.arange(12), 2, Secret.from_debug_seed(0), 0)
    assert sorted(rows.is_conversation.sum((1, 2))) == sorted(min(len(unit), 2) for unit in expected)


def test_prompts_and_completions_can_be_kept_whole_too(tmp_path, tokenizer):
    pairs = [("q", "x"), ("q", "z" * 30), ("j" * 30, "x"), ("k", "x")]
    records = [{"user": 1, "ask": ask, "text": text} for ask, text in pairs]
    options = {"unit": "user", "user_field": "user", "public_count": True, "reading": {"prompt_field": "ask"}}
    result = prepared(
        records, tmp_path / "out", tokenizer, sequence_length=8, chat=False, overflow="truncate", **options
    )
    (unit,) = units_of(tmp_path / "out", completions_only=True)
    ended = ["x<|im_end|>"]
    assert sorted(unit) == [("k\nx<|im_end|>", ended), ("q\nx<|im_end|>", ended), ("q\nzzzzzz", ["zzzzzz"])]
    assert (result.truncated, result.dropped) == (1, {"prompt_too_long": 1})


def test_filters_and_redaction_see_the_messages_and_not_the_template(tmp_path, tokenizer):
    (tmp_path / "words.txt").write_text("kind\nforbidden\n")  # The template's own system turn has the first.
    halves = [{"type": "text", "text": text} for text in ("Write to ann.lee@exam", "ple.org please. My MRN:")]
    talks = [turns(halves, "84412907 is on the chart."), turns("Say a word.", "It is forbidden.")]
    records = [{"user": 1, "messages": talk} for talk in [*talks, talks[0]]]
    filters = {"unsafe_words": str(tmp_path / "words.txt"), "unsafe_matches": 1}
    options = {"unit": "user", "user_field": "user", "public_count": True}
    result = prepared(records, tmp_path / "out", tokenizer, filters=filters, **options)
    (((text, (answer,)),),) = units_of(tmp_path / "out")
    assert "ann.lee" not in text and "84412907" not in text and answer.endswith("] is on the chart.<|im_end|>")
    assert result.dropped == {"exact_duplicate": 1, "unsafe_words": 1}


def test_what_a_template_refuses_or_leaves_out_is_told(tmp_path, caplog):
    records = [{"messages": TALK}, {"messages": turns("Say <end_of_turn>", "No.")}]
    result = prepared(records, tmp_path / "a", load(tmp_path / "turns", "turns"))
    assert (result.units, result.dropped) == (2, {"refused_by_template": 1})
    assert 'refused 1 of the conversations, which are dropped: it says "No system turn here"' in caplog.text
    assert "are in 1 of the texts, and stay text" in caplog.text and "leaves a message out" not in caplog.text
    deaf = "{% for m in messages if m.role != 'system' %}{{ m.content }}<|im_end|>{% endfor %}"
    prepared(records, tmp_path / "b", load(tmp_path / "deaf", chat_template=deaf))
    assert "leaves a message out of 1 of the conversations" in caplog.text


def test_plain_text_ends_as_the_model_s_does_and_a_template_rendered_by_hand_is_noticed(tmp_path, tokenizer, caplog):
    prepared([{"text": "<|im_start|>user\nHi"}], tmp_path / "out", tokenizer, chat=False)
    assert answers(tmp_path / "out") == [[["<|im_start|>user\nHi<|im_end|>"]]]
    assert "give them as messages, with `chat=True`" in caplog.text


def test_a_folder_from_before_a_model_named_its_end_token_stays_as_it_is(tmp_path):
    tokenizer, records, out = load(tmp_path / "model"), [{"text": "Hi"}], tmp_path / "out"
    before = prepared(records, out, tokenizers.load(tmp_path / "model" / "tokenizer.json"), chat=False)
    with pytest.raises(InputError, match="not prepared with the same end token"):
        prepared(records, out, tokenizer, chat=False)
    note = files.read_sealed(out / "preparation.json", 1)
    for name in ("end token", "--chat", "--overflow", "chat template"):
        del note["settings"][name]
    files.write_sealed(out / "preparation.json", note, replace=True)
    assert prepared(records, out, tokenizer, chat=False) == before
    assert answers(out) == [[["Hi<|endoftext|>"]]] and Sequences(out).tokenizer.identity == tokenizer.identity


def test_another_template_is_another_preparation_and_does_not_mix(tmp_path, tokenizer):
    other = load(tmp_path / "model", "thinking")
    for name, own in (("a", tokenizer), ("b", other)):
        prepared([{"messages": turns(name, name)}], tmp_path / name, own)
    with pytest.raises(InputError, match="same chat template"):
        prepared([{"messages": turns("a", "a")}], tmp_path / "a", other)
    with pytest.raises(InputError, match="different chat templates"):
        mix([tmp_path / "a", tmp_path / "b"], tmp_path / "mixed")
    (tmp_path / "a" / tokenizer_profile.FILE_NAME).unlink()
    with pytest.raises(InputError, match=r"tokenizer_profile\.json is missing"):
        Sequences(tmp_path / "a")


def test_a_mix_scores_all_of_a_text_and_the_answers_of_a_conversation(tmp_path, tokenizer):
    prepared([{"text": "Plain."}], tmp_path / "text", tokenizer, chat=False)
    prepared([{"messages": turns("Tea?", "Yes.")}], tmp_path / "chat", tokenizer)
    mix([tmp_path / "text", tmp_path / "chat"], tmp_path / "mixed")
    assert sorted(answers(tmp_path / "mixed")) == [[["Plain.<|im_end|>"]], [["Yes.<|im_end|>"]]]


def test_a_mix_weighs_whole_examples_by_their_length_and_only_if_asked(tmp_path, tokenizer):
    prepared([{"text": "x" * 127 * 40}], tmp_path / "text", tokenizer, chat=False, unit="sequence")
    records = [{"messages": turns("x", f"{number:x<3}", system="x")} for number in range(41, 61)]
    chats = prepared(records, tmp_path / "chat", tokenizer, unit="sequence")
    folders = [tmp_path / "text", tmp_path / "chat"]
    with pytest.raises(InputError, match="their mean length would decide"):
        mix(folders, tmp_path / "mixed", weights=[1, 1])
    assert mix(folders, tmp_path / "mixed", weights=[1, 1], weigh="tokens").tokens == pytest.approx(
        2 * chats.tokens, abs=128
    )


def test_by_default_a_conversation_is_a_unit_whatever_the_others_hold(tmp_path, tokenizer):
    records = [{"messages": talk} for talk in (TALK, TALK, [])]
    result = prepared(records, tmp_path / "out", tokenizer, unit=None, filters=True)
    assert (result.unit, result.units, result.sequences) == ("document", 3, 2)


def test_held_out_conversations_may_share_a_system_turn_and_no_more(tmp_path, tokenizer):
    system = "You take orders for coffee and tea, and you read each order back before you send it off."
    for name, texts in {"train": "abc", "other": "xyz", "same": "xyc"}.items():
        records = [{"messages": turns(letter * 9, letter * 30, system=system)} for letter in texts]
        prepared(records, tmp_path / name, tokenizer, sequence_length=256, public=name != "train")
    shares = [
        public.shares_text(Sequences(tmp_path / name), Sequences(tmp_path / "train")) for name in ("other", "same")
    ]
    assert list(map(bool, shares)) == [False, True]
