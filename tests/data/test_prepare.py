import stat

import numpy as np
import pytest

from tests.running import flip_bit, prepare_text, snapshot
from vaultgemma.data.prepare import prepare
from vaultgemma.data.sequences import Sequences
from vaultgemma.data.stages import write
from vaultgemma.data.tokenizer import ByteTokenizer
from vaultgemma.errors import InputError


def prepare_lines(tmp_path, lines, **options):
    (tmp_path / "a.jsonl").write_text(lines)
    return prepare([tmp_path / "a.jsonl"], tmp_path / "out", sequence_length=4, tokenizer=ByteTokenizer(), **options)


def test_each_token_is_in_exactly_one_sequence_across_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(write, "_RECORDS_PER_SHARD", 2)
    prepared = prepare_lines(tmp_path, '{"text": "abcde"}\n{"text": " "}\n{"text": "fgh"}')
    assert (prepared.documents_read, prepared.documents_kept, prepared.dropped) == (3, 2, {"empty": 1})
    assert (prepared.sequences, prepared.tokens) == (3, 10)
    data = Sequences(tmp_path / "out")
    read = data.read(np.array([[2, 0], [-1, 1]]))
    assert read.tokens.tolist() == [[[108, 1, 0, 0], [101, 102, 103, 104]], [[0, 0, 0, 0], [105, 1, 106, 107]]]
    assert read.segments.tolist() == [[[1, 1, 0, 0], [1, 1, 1, 1]], [[0, 0, 0, 0], [1, 1, 2, 2]]]
    assert np.array_equal(read.loss_mask, ~read.is_padding)
    with pytest.raises(IndexError):
        data.read(np.array([3]))


def test_without_filters_every_document_is_kept(tmp_path):
    assert prepare_lines(tmp_path, '{"text": "a"}\n{"text": " "}', filters=False).documents_kept == 2


def test_large_vocabularies_keep_their_ids(tmp_path):
    tokenizer = ByteTokenizer()
    tokenizer.vocab_size, tokenizer.encode = 256_000, lambda _: [255_999, 65_536]
    (tmp_path / "a.txt").write_text("a")
    prepare([tmp_path / "a.txt"], tmp_path / "out", sequence_length=2, tokenizer=tokenizer)
    assert Sequences(tmp_path / "out").read(np.array([0])).tokens.tolist() == [[255_999, 65_536]]


def test_fingerprint_follows_the_tokens_and_the_id_does_not(tmp_path):
    first, same, other = (prepare_text(text, tmp_path / name) for name, text in zip("abc", "xxy", strict=True))
    assert first.fingerprint == same.fingerprint != other.fingerprint
    assert Sequences(tmp_path / "a").id != Sequences(tmp_path / "b").id
    assert stat.S_IMODE((tmp_path / "a").stat().st_mode) == 0o700


@pytest.mark.parametrize(("lines", "message"), [("", "no text"), ('{"text": "abcdefgh"}\n{', "line 2")])
def test_a_failure_leaves_nothing_behind(tmp_path, lines, message):
    with pytest.raises(InputError, match=message):
        prepare_lines(tmp_path, lines)
    assert [path.name for path in tmp_path.iterdir()] == ["a.jsonl"]


def test_nothing_is_overwritten(tmp_path):
    prepare_lines(tmp_path, '{"text": "a"}')
    before = snapshot(tmp_path / "out")
    with pytest.raises(InputError, match="already exists"):
        prepare_lines(tmp_path, '{"text": "b"}')
    assert snapshot(tmp_path / "out") == before


def flip_a_token(path):
    content = path.read_bytes()
    flip_bit(path, (content.index("eeee".encode("utf-16-le")) + 0.5) / len(content))


@pytest.mark.parametrize(
    ("pattern", "harm"),
    [
        ("*.array_record", flip_a_token),
        ("*.array_record", lambda path: path.write_bytes(path.read_bytes()[:-1])),
        ("*.array_record", lambda path: path.write_bytes(bytes(path.stat().st_size))),
        ("*.array_record", lambda path: path.unlink()),
        ("manifest.json", flip_bit),
        ("manifest.json", lambda path: path.unlink()),
    ],
)
def test_damage_is_named(tmp_path, pattern, harm):
    prepare_text("a" * 40, tmp_path / "out")
    (path,) = (tmp_path / "out").glob(pattern)
    harm(path)
    with pytest.raises(InputError, match=path.name):
        Sequences(tmp_path / "out").read(np.arange(3))
