import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from vaultgemma.data import tokenizer as tokenizers
from vaultgemma.data.speeches import speeches
from vaultgemma.errors import InputError


@pytest.fixture(scope="module", params=["bytes", "pieces"])
def tokenizer(request, tmp_path_factory):
    if request.param == "bytes":
        return tokenizers.load("bytes")
    return tokenizers.train(speeches().public[:3], tmp_path_factory.mktemp("tokenizer") / "t.model", 500, public=True)


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(text=st.text() | st.text(" \t\r\n▁a<eos>�\0"))
@example(text="BP:  120/80\t\n5 µg ½")
@example(text=" <eos><bos><pad><unk><0x41> ▁ ▁▁x ")
def test_any_text_comes_back_exactly_and_holds_no_special_id(tokenizer, text):
    ids = tokenizer.encode(text)
    assert tokenizer.decode(ids) == text
    assert all(4 <= token < tokenizer.vocab_size for token in ids)


@pytest.mark.parametrize("separator", [" ", ""])
def test_every_long_document_is_learned_from(tmp_path, separator):
    letters = [chr(0x4E00 + index) for index in range(100)]
    for index, letter in enumerate(letters):
        (tmp_path / f"{index}.txt").write_text((letter * 4 + separator) * 1700, encoding="utf-8")
    trained = tokenizers.train([tmp_path], tmp_path / "t.model", 500, public=True)
    assert [letter for letter in letters if len(trained.encode(letter)) != 1] == []


@pytest.mark.parametrize(("size", "message"), [(100, "above 260"), (265, "Raise"), (50_000, r"at most \d+ pieces")])
def test_an_impossible_size_is_explained(tmp_path, size, message):
    with pytest.raises(InputError, match=message):
        tokenizers.train(speeches().public[:1], tmp_path / "t.model", size, public=True)
    assert not list(tmp_path.iterdir())


def test_an_existing_file_is_kept(tmp_path):
    (out := tmp_path / "t.model").write_text("mine")
    with pytest.raises(InputError, match="already exists"):
        tokenizers.train(speeches().public[:1], out, 400, public=True)
    assert out.read_text() == "mine"


@pytest.mark.parametrize("content", [b"", b"not a model", None])
def test_a_wrong_file_is_refused(tmp_path, content):
    if content is not None:
        (tmp_path / "t.model").write_bytes(content)
    with pytest.raises(InputError, match=r"t\.model"):
        tokenizers.load(tmp_path / "t.model")
