import csv
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.corpus import note, prepared
from vaultgemma.data import tokenizer as tokenizers
from vaultgemma.data.filters.settings import FilterConfig
from vaultgemma.data.prepare import prepare
from vaultgemma.data.sequences import Sequences
from vaultgemma.data.sources.record import ReadConfig
from vaultgemma.data.speeches import speeches
from vaultgemma.data.tokenizer import ByteTokenizer
from vaultgemma.errors import InputError
from vaultgemma.train import texts
from vaultgemma.train.settings import DataConfig

ROWS = [{"ask": "What is 5 µg?", "text": "A dose."}, {"ask": "", "text": "No question."}, {"ask": "", "text": ""}]


def write(path, rows):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([["id", *rows[0]], *([1, *row.values()] for row in rows)])
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def parts(source, filters=False, **reading):
    """Each sequence's prompt, and the rest of it."""
    out, tokenizer = source.with_name("out"), ByteTokenizer()
    options = {"sequence_length": 128, "tokenizer": tokenizer, "unit": "document", "workers": 1}
    prepare([source], out, filters=filters, reading=ReadConfig(**reading), **options)
    marked, plain = (Sequences(out, completions_only=on).read(np.arange(len(Sequences(out)))) for on in (True, False))
    assert plain.is_padding.any() and np.array_equal(plain.loss_mask, ~plain.is_padding)
    return [
        (tokenizer.decode(row[is_text & ~scored].tolist()), tokenizer.decode(row[scored].tolist()))
        for row, is_text, scored in zip(plain.tokens, plain.loss_mask, marked.loss_mask, strict=True)
    ]


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
def test_a_prompt_field_goes_before_the_text_and_a_blank_record_stays_empty(tmp_path, suffix):
    found = parts(write(tmp_path / f"rows{suffix}", ROWS), prompt_field="ask")
    assert found == [("What is 5 µg?\n", "A dose."), ("", "No question.")]


def test_a_prompt_can_end_at_a_marker_in_the_text(tmp_path):
    source = write(tmp_path / "rows.jsonl", [{"text": "Why? A: So. A: Yes."}, {"text": "No marker."}])
    assert parts(source, prompt_end="A:") == [("Why? A:", " So. A: Yes.")]


def test_a_text_without_the_marker_is_counted_and_none_with_it_is_refused(tmp_path):
    rows = [{"text": "Why? A: So."}, {"text": "No marker."}]
    result = prepared(rows, tmp_path / "a", "document", reading=ReadConfig(prompt_end="A:"))
    assert (result.units, result.dropped) == (2, {"no_prompt_end": 1})
    with pytest.raises(InputError, match=r"holds the `reading.prompt_end`\. Dropped: 2 as no_prompt_end"):
        prepared(rows, tmp_path / "b", reading=ReadConfig(prompt_end="Response:"))


@pytest.mark.parametrize(("near", "dropped"), [(None, {}), (True, {"near_duplicate": 1})])
def test_different_answers_to_one_long_prompt_all_stay(tmp_path, near, dropped):
    answers = [*(note(seed, 3) for seed in range(1, 50)), note(50, 99), note(50, 100)]
    rows = [{"ask": note(0, 200), "text": answer} for answer in answers]
    options = {"reading": ReadConfig(prompt_field="ask"), "filters": FilterConfig(near_duplicates=near)}
    assert prepared(rows, tmp_path / "out", **options).dropped == dropped


def test_redaction_sees_prompt_and_completion_together_and_keeps_the_boundary(tmp_path):
    row = {"ask": "The clinic wrote to ann.lee@example.org about her visit. MRN:", "text": "84412907 is on the chart."}
    ((prompt, rest),) = parts(write(tmp_path / "rows.jsonl", [row]), True, prompt_field="ask", prompt_end=" ")
    assert prompt.endswith("MRN: ")
    assert "@" not in prompt
    assert rest.endswith(" is on the chart.")
    assert "84412907" not in rest


@pytest.mark.parametrize(
    ("row", "reading", "message"),
    [
        ({"text": "a"}, {"prompt_field": "ask"}, "no field 'ask'. Name the right one with `reading.prompt_field`"),
        (
            {"text": "a", "ask": 3},
            {"prompt_field": "ask"},
            "not a string. Correct it or `reading.prompt_field`",
        ),
        ({"text": "a"}, {"prompt_field": "text"}, "same as `text_field`"),
        ({"text": "a"}, {"prompt_end": ""}, "`reading.prompt_end` is empty"),
    ],
)
def test_bad_prompts_are_refused(tmp_path, row, reading, message):
    with pytest.raises(InputError, match=message):
        parts(write(tmp_path / "rows.jsonl", [row]), **reading)


@pytest.mark.parametrize("field", ["ask", "text"])
def test_a_prompt_field_hides_no_text_from_the_tokenizers_guard(tmp_path, field):
    text = speeches().public[0].read_text(encoding="utf-8")
    source = write(
        tmp_path / "rows.jsonl", [{"ask": text[:3000].replace("\n", " "), "text": text[3000:].replace("\n", " ")}]
    )
    pieces = tokenizers.train([source], tmp_path / "pieces.model", 340, field, public=True)
    with pytest.raises(InputError, match="was trained on text in"):
        prepare(
            [source],
            tmp_path / "out",
            sequence_length=8,
            tokenizer=pieces,
            reading=ReadConfig(prompt_field="ask", prompt_end=":"),
        )


def test_the_training_text_without_its_prompts_is_no_held_out_data(tmp_path):
    parts(source := write(tmp_path / "rows.jsonl", ROWS), prompt_field="ask")
    prepare([source], tmp_path / "plain", sequence_length=128, tokenizer=ByteTokenizer(), filters=False, public=True)
    with pytest.raises(InputError, match="same text"):
        texts.open_data(DataConfig(train=f"{tmp_path}/out", heldout=f"{tmp_path}/plain"))
