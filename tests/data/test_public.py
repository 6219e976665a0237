"""Held-out data and tokenizers come from public text, and a run reads one preparation."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import sentencepiece

from tests.running import before_draw, prepare_text
from vaultgemma.data import passages, public, shards
from vaultgemma.data import tokenizer as tokenizers
from vaultgemma.data.prepare import prepare
from vaultgemma.data.sequences import Sequences
from vaultgemma.errors import InputError, RunError

LETTERHEAD = "The General Hospital, Department of Internal Medicine, Outpatient Clinic Number Four"


def notes(first, last):
    return [
        f"Patient {n} came in on day {n * 7} with a cough, and went home on day {n * 9}." for n in range(first, last)
    ]


def stored(folder, documents, suffix=".jsonl", **options):
    lines = documents if suffix == ".txt" else [json.dumps({"text": text}) for text in documents]
    (source := folder.with_suffix(suffix)).write_text("\n".join(lines))
    options = {"tokenizer": tokenizers.load("bytes"), "filters": False, "workers": 1} | options
    prepare([source], folder, sequence_length=16, **options)
    return Sequences(folder)


def test_held_out_data_must_be_declared_public_and_can_be_where_it_lies(run, tmp_path, ask):
    stored(folder := tmp_path / "other", notes(0, 3))
    shutil.copy(run.corpus / "heldout/public.json", folder)
    with pytest.raises(InputError, match=f"`public=True`, or run: vaultgemma declare-public {folder}"):
        run.train(f"data.heldout={folder}")
    assert not run.path.exists()
    assert ask("declare-public", folder)["public"]
    assert run.train(f"data.heldout={folder}", "train.stop_after=0").heldout_loss > 0


def test_the_private_file_less_one_row_is_refused_as_held_out_data(run, tmp_path):
    stored(tmp_path / "private", notes(0, 50), unit="document")
    stored(tmp_path / "held", notes(1, 50), public=True)
    with pytest.raises(InputError, match="shares documents or lines"):
        run.train(f"data.train={tmp_path}/private", f"data.heldout={tmp_path}/held")


def test_a_begun_run_resumes_without_scoring_private_text(run, tmp_path, monkeypatch, caplog):
    stored(tmp_path / "private", notes(0, 50))
    stored(tmp_path / "held", notes(1, 50), public=True)
    places = f"data.train={tmp_path}/private", f"data.heldout={tmp_path}/held"
    with monkeypatch.context() as unchecked:
        unchecked.setattr(public, "shares_text", lambda *_: False)
        run.train(*places, "train.stop_after=2")
    assert run.train(*places, "train.stop_after=4").heldout_loss is None and run.train(*places).finished
    assert "scored no more" in caplog.text


@pytest.mark.parametrize("is_noted", [True, False])
@pytest.mark.parametrize(
    ("private", "suffix", "heldout", "heldout_suffix", "expected"),
    [
        (notes(0, 200), ".jsonl", notes(199, 400), ".jsonl", True),
        (notes(0, 200), ".jsonl", notes(199, 400), ".txt", True),
        (notes(0, 200), ".txt", notes(180, 400), ".txt", True),
        ([f"Ann Lee, bed {n}" for n in range(99)], ".jsonl", ["Ann Lee, bed 1", "Ann  Lee, bed 2"], ".txt", True),
        (
            [f"Ann Lee, bed {n}" for n in range(9)],
            ".jsonl",
            [*notes(0, 9), *map("Ann Lee, bed {}".format, range(9))],
            ".txt",
            True,
        ),
        (notes(0, 200), ".jsonl", notes(200, 400), ".jsonl", False),
        ([LETTERHEAD, *notes(0, 200)], ".txt", [LETTERHEAD, *notes(200, 400)], ".txt", False),
        (["No known allergies.", *notes(0, 9)], ".jsonl", ["No known allergies.", *notes(9, 11)], ".jsonl", False),
    ],
)
def test_shared_text_is_found_in_any_layout(tmp_path, is_noted, private, suffix, heldout, heldout_suffix, expected):
    ours, theirs = stored(tmp_path / "a", private, suffix), stored(tmp_path / "b", heldout, heldout_suffix)
    if not is_noted:
        (ours.folder / passages.FILE_NAME).unlink()
    assert public.shares_text(theirs, ours) == expected


def test_a_large_folder_notes_a_sample_that_still_shows_a_share(tmp_path, monkeypatch):
    monkeypatch.setattr(passages, "MOST", 64)
    private = stored(tmp_path / "a", notes(0, 2000), ".txt")
    assert (private.folder / passages.FILE_NAME).stat().st_size <= 64 * passages.PASSAGE.itemsize
    assert public.shares_text(stored(tmp_path / "b", notes(1500, 2500), ".txt"), private)


@pytest.mark.parametrize("documents", [notes(0, 99), [f"Zelda Quist has HIV, {n}." for n in range(99)]])
@pytest.mark.parametrize(("learnt", "prepared"), [(".txt", ".jsonl"), (".jsonl", ".txt"), (".txt", ".txt")])
def test_a_tokenizer_is_known_by_its_lines(tmp_path, documents, learnt, prepared):
    stored(tmp_path / "a", documents, learnt)
    pieces = tokenizers.train([tmp_path / f"a{learnt}"], tmp_path / "t.model", 310, public=True)
    with pytest.raises(InputError, match="was trained on text in"):
        stored(tmp_path / "b", [*documents, "One more."], prepared, tokenizer=pieces)
    assert stored(tmp_path / "b", documents, prepared, tokenizer=pieces, public=True).not_private


@pytest.mark.parametrize("lines", [1, 3])
def test_a_tokenizer_is_known_by_many_short_lines_among_long_ones(tmp_path, lines):
    private = ["\n".join(f"Ann Lee, bed {n}, day {day}." for day in range(lines)) for n in range(20)]
    (tmp_path / "a.txt").write_text("\n".join([*notes(0, 99), *private]))
    pieces = tokenizers.train([tmp_path / "a.txt"], tmp_path / "t.model", 310, public=True)
    with pytest.raises(InputError, match="was trained on text in"):
        stored(tmp_path / "b", private, tokenizer=pieces)
    assert not stored(tmp_path / "b", [*private[:2], *notes(99, 120)], tokenizer=pieces).not_private


def test_a_tokenizer_needs_a_declaration(tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(notes(0, 99)))
    with pytest.raises(InputError, match="add `public=True`"):
        tokenizers.train([tmp_path / "a.txt"], tmp_path / "t.model", 310)


def test_a_letterhead_does_not_condemn_a_tokenizer(tmp_path):
    (tmp_path / "a.txt").write_text("\n".join([LETTERHEAD, *notes(0, 99)]))
    pieces = tokenizers.train([tmp_path / "a.txt"], tmp_path / "t.model", 310, public=True)
    assert not stored(tmp_path / "b", [LETTERHEAD, *notes(99, 120)], ".txt", tokenizer=pieces).not_private


def test_a_tokenizer_from_elsewhere_that_names_the_input_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text("\n".join(notes(0, 99)))
    sentencepiece.SentencePieceTrainer.train(input="./a.txt", model_prefix="t", vocab_size=50, minloglevel=2)
    with pytest.raises(InputError, match=r"names .*a\.txt as its input"):
        stored(tmp_path / "a", notes(0, 99), ".txt", tokenizer=tokenizers.load("t.model"))


@pytest.mark.parametrize("copied", ["*", "*.array_record"])
def test_data_that_is_overwritten_under_a_run_stops_it_and_releases_nothing(run, tmp_path, monkeypatch, copied):
    for name in "ab":
        prepare_text(name * 16_000, tmp_path / name)

    def overwrite():
        for path in filter(Path.is_file, (tmp_path / "b").glob(copied)):
            shutil.copyfile(path, tmp_path / "a" / path.name)

    before_draw(monkeypatch, 0, overwrite)
    with pytest.raises(RunError, match="changed, removed or replaced"):
        run.train(f"data.train={tmp_path}/a", "train.checkpoint_every=6")
    assert run.charged() == 0 and run.saved() == [0]


def test_the_advice_for_a_damaged_shard_works(tmp_path):
    expected = stored(tmp_path / "a", notes(0, 9)).read(np.arange(9))
    (shard := shards.path_of(tmp_path / "a", "sequences", 0)).write_bytes(b"")
    with pytest.raises(InputError, match=r"into another folder .* copy that file"):
        Sequences(tmp_path / "a")
    shutil.copy(stored(tmp_path / "b", notes(0, 9)).folder / shard.name, shard)
    assert np.array_equal(Sequences(tmp_path / "a").read(np.arange(9)), expected)
