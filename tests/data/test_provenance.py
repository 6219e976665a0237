import pickle
import unicodedata
from pathlib import Path

import sentencepiece

from tests.data.inputs import as_bytes
from vaultgemma.data import tokenizer as tokenizers
from vaultgemma.data.provenance import Provenance, Recorder
from vaultgemma.data.sources.record import ReadConfig


def note(number):
    return f"Patient {number} was seen at the café clinic.\nShe takes 5 µg a day and feels much better."


def recorded(*sources):
    recorder = Recorder()
    for documents in sources:
        recorder.add_source(documents)
    return recorder.notes()[0]


def test_the_model_file_remembers_its_documents(tmp_path):
    rows = [{"text": text} for text in (*map(note, range(20)), "No known drug allergies.", "Yes.", " ")]
    (tmp_path / "a.csv").write_bytes(as_bytes(".csv", rows).decode().encode("cp1252"))
    tokenizers.train(
        [tmp_path / "a.csv"], tmp_path / "t.model", 320, reading=ReadConfig(encoding="cp1252"), public=True
    )
    moved = (tmp_path / "t.model").rename(tmp_path / "other")
    assert sentencepiece.SentencePieceProcessor(model_file=str(moved)).vocab_size() == 320
    assert b"a.csv" not in moved.read_bytes()
    trained = pickle.loads(pickle.dumps(tokenizers.load(moved)))
    assert all(trained.was_trained_on(note(number)) for number in range(20))
    assert trained.was_trained_on(unicodedata.normalize("NFD", note(0)).replace("\n", "\r\n") + "\n")
    assert not any(map(trained.was_trained_on, [note(20), "No known drug allergies.", "Yes.", " ", ""]))


def test_bytes_and_older_models_know_of_no_documents():
    older = Path(__file__).parents[1] / "stored" / "version_1" / "train" / "tokenizer.model"
    assert not any(tokenizers.load(name).was_trained_on(note(0)) for name in ("bytes", older))


def test_a_file_of_short_documents_is_still_recognised():
    short = [f"Ann Lee, bed {number}" for number in range(100)]
    known = Provenance([recorded([*short, "Yes."], ["No."])])
    assert any(text in known for text in short) and "Yes." not in known and "No." not in known


def test_a_large_corpus_is_sampled_and_hides_no_small_file():
    large, small = [note(number) for number in range(50_000)], [note(-1), note(-2)]
    written = recorded(large, small)
    known = Provenance([written])
    assert len(written) < 180_000 and all(text in known for text in small)
    assert 250 < sum(text in known for text in large[:1000]) < 400
