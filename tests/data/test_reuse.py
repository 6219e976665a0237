"""A notebook's cell can be run again, and takes plain Python values."""

import os
import shutil
import sys
import types

import pyarrow as pa
import pytest

from tests.data.corpus import note, write_notes
from tests.running import flip_bit, snapshot
from vaultgemma.data import reuse, tokenizer
from vaultgemma.data.filters.settings import FilterConfig
from vaultgemma.data.prepare import prepare
from vaultgemma.data.sequences import Sequences
from vaultgemma.data.stages import read
from vaultgemma.errors import InputError

NOTES = [(seed % 3, note(seed)) for seed in range(6)]


def records(notes=NOTES):
    return [{"user": user, "text": text} for user, text in notes]


@pytest.fixture
def cell(tmp_path):
    def cell(inputs, out="out", **changes):
        options = {"sequence_length": 32, "tokenizer": "bytes", "unit": "user", "user_field": "user", "workers": 1}
        return prepare(inputs, tmp_path / out, **options | changes)

    return cell


def test_the_same_records_in_any_form_reuse_the_folder(tmp_path, cell, monkeypatch):
    monkeypatch.setattr(read, "_LEAST_PIECE", 1000)
    path = write_notes(tmp_path / "notes.jsonl", NOTES)
    first = cell(path, public=True)
    os.utime(path, ns=(1, 1))
    before = snapshot(tmp_path)
    for inputs in (path, records(), iter(records()), pa.Table.from_pylist(records())):
        assert cell(inputs, public=True, workers=2) == first
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("notes", "changes", "message"),
    [
        (NOTES[:-1], {}, "other records"),
        (NOTES[::-1], {}, "other records"),
        ([*NOTES[:-1], (7, NOTES[-1][1])], {}, "other records"),
        ([*NOTES[:-1], (NOTES[-1][0], "Other.")], {}, "other records"),
        (NOTES, {"sequence_length": 16}, "the same `sequence_length`"),
        (NOTES, {"filters": {"emails": False}}, "the same `filters`"),
        (NOTES, {"public": True}, "the same `public"),
        (NOTES, {"reading": {"prompt_end": " "}}, "prompt_end"),
        (NOTES, {"unit": "document", "user_field": None}, "`unit`.*`user_field`"),
    ],
)
def test_anything_else_is_refused_and_nothing_is_lost(tmp_path, cell, notes, changes, message):
    cell(records())
    before = snapshot(tmp_path)
    with pytest.raises(InputError, match=f"already exists.*{message}"):
        cell(records(notes), **changes)
    assert snapshot(tmp_path) == before


def test_a_filters_file_is_compared_by_its_content(tmp_path, cell):
    words = tmp_path / "words.txt"
    for out, options in {"a": {"filters": {"unsafe_words": words}}, "b": {"decontaminate": words}}.items():
        words.write_text("one two three four five")
        first = cell(records(), out, **options)
        os.utime(words, ns=(1, 1))
        assert cell(records(), out, **options) == first
        words.write_text("six")
        with pytest.raises(InputError, match="not prepared with the same"):
            cell(records(), out, **options)


def test_a_classifier_in_no_file_may_have_changed(cell, monkeypatch):
    monkeypatch.setitem(sys.modules, "hook", types.SimpleNamespace(score=lambda _: 0))
    cell(records(), filters=FilterConfig(classifier="hook:score"))
    with pytest.raises(InputError, match="the same `filters`"):
        cell(records(), filters=FilterConfig(classifier="hook:score"))


def test_a_folder_without_its_own_sound_record_is_refused(tmp_path, cell):
    for out in ("out", "other"):
        cell(records(), out)
    record, other = tmp_path / "out" / reuse.FILE_NAME, tmp_path / "other" / reuse.FILE_NAME
    for harm in (flip_bit, lambda path: shutil.copy(other, path), os.unlink):
        harm(record)
        with pytest.raises(InputError, match="already exists"):
            cell(records())


def test_an_unknown_key_in_a_dict_is_refused(cell):
    with pytest.raises(InputError, match="Did you mean emails"):
        cell(records(), filters={"email": False})
    with pytest.raises(InputError, match="unknown key 'encodings'"):
        cell(records(), reading={"encodings": "ascii"})


def test_the_same_text_reuses_its_tokenizer(tmp_path):
    path = tmp_path / "t.model"
    first = tokenizer.train(records(), path, 300, public=True)
    before = path.stat().st_mtime_ns
    assert tokenizer.train(iter(records()), path, 300, public=True).identity == first.identity
    # The last has a text too short to be noted in the file.
    for notes, size in ((NOTES[1:], 300), (NOTES, 301), ([*NOTES, *[(0, "QQQQ")] * 99], 300)):
        with pytest.raises(InputError, match="already exists"):
            tokenizer.train(records(notes), path, size, public=True)
    assert path.stat().st_mtime_ns == before


def test_a_model_names_its_tokenizer(tmp_path, cell):
    from tests.huggingface.folders import model
    from vaultgemma.huggingface.exporting import export

    export(exported := model(), tmp_path / "model")
    cell(records(), tokenizer=tmp_path / "model")
    assert Sequences(tmp_path / "out").tokenizer.identity == exported.tokenizer.identity
