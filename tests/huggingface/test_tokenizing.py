import pytest
from sentencepiece import sentencepiece_model_pb2
from tokenizers import Tokenizer

from tests.data.tokenizers_made import pieces
from tests.huggingface.folders import STORED, edit_json
from tests.huggingface.tokenizer_kinds import NAMES, holder, made, texts
from vaultgemma import runs
from vaultgemma.data import tokenizer as tokenizers
from vaultgemma.huggingface import tokenizing
from vaultgemma.huggingface.source import Source


@pytest.mark.parametrize("name", NAMES)
def test_the_exported_tokenizer_gives_the_same_ids_and_comes_back_as_itself(tmp_path, caplog, name):
    tokenizing.write(tmp_path, holder(ours := made(name)))
    assert not caplog.records
    theirs = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    theirs.encode_special_tokens = True
    for text in texts(name):
        ids = ours.encode(text)
        assert theirs.encode(text).ids == [ours.bos_id, *ids], repr(text)
        if ours.decode(ids) == text:
            assert theirs.decode(ids) == text
    assert theirs.get_vocab_size() == ours.vocab_size
    back, prefix = tokenizing.read(Source(tmp_path))
    assert (back.identity, prefix) == (ours.identity, [ours.bos_id])


@pytest.mark.parametrize("change", ["edited", "original deleted", "original replaced"])
def test_the_original_stands_in_only_for_its_own_conversion(tmp_path, change):
    tokenizing.write(tmp_path, holder(made("ours")))
    if change == "edited":
        edit_json(tmp_path / "tokenizer.json", {"post_processor": None})
    elif change == "original deleted":
        (tmp_path / "original/tokenizer.model").unlink()
    else:
        made("llama").save_in(tmp_path / "original")
    assert tokenizing.read(Source(tmp_path))[0].identity == tokenizers.load(tmp_path / "tokenizer.json").identity


def test_what_a_conversion_cannot_keep_gets_a_warning(tmp_path, caplog):
    parsed = sentencepiece_model_pb2.ModelProto.FromString(pieces(vocab_size=60, model_type="word"))
    parsed.trainer_spec.model_prefix = "/home/me/words"
    tokenizing.write(tmp_path, holder(tokenizers.of_content(parsed.SerializeToString())))
    assert "gives other ids" in caplog.text and "names the files" in caplog.text


@pytest.mark.parametrize("name", ["bytes", "ours", "gpt2"])
def test_ids_that_only_the_model_has_decode_to_nothing(name):
    tokenizer = made(name)
    assert tokenizer.decode([*tokenizer.encode("ab"), tokenizer.vocab_size, tokenizer.vocab_size + 500]) == "ab"


def test_a_tokenizer_is_found_by_word_file_or_model(exported):
    assert runs.load_tokenizer("bytes").identity == runs.load_tokenizer(exported()).identity == "bytes"
    for name in (STORED / "adamw", str(STORED / "adamw/tokenizer.model")):
        assert runs.load_tokenizer(name).identity == made("ours").identity
