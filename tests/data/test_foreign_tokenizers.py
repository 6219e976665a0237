"""Tokenizers made elsewhere, as small models with the settings of the well-known ones."""

import pickle

import pytest
from tokenizers import Tokenizer, models

from tests.data.tokenizers_made import KINDS, LINES, LITERALS
from vaultgemma.data import tokenizer as tokenizers
from vaultgemma.errors import InputError


@pytest.mark.parametrize("kind", KINDS)
def test_an_existing_tokenizer_works(tmp_path, caplog, kind):
    make, lossless, bos_id, eos_id = KINDS[kind]
    (tmp_path / "given").write_bytes(make())
    loaded = tokenizers.load(tmp_path / "given")
    assert (tokenizers.is_lossless(loaded), "changes some text" not in caplog.text) == (lossless, lossless)
    assert (loaded.bos_id, loaded.eos_id) == (bos_id, eos_id) and eos_id < loaded.vocab_size
    assert not loaded.was_trained_on(LINES[0])
    ids = loaded.encode(LITERALS)
    assert not {bos_id, eos_id} & set(ids) and max(ids) < loaded.vocab_size
    assert loaded.decode([bos_id, *ids, eos_id]) == LITERALS

    loaded.save_in(tmp_path / "saved")
    for copy in (pickle.loads(pickle.dumps(loaded)), tokenizers.load_saved(tmp_path / "saved", loaded.identity)):
        assert (copy.identity, copy.encode(LITERALS)) == (loaded.identity, ids)
    with pytest.raises(InputError, match="missing or has changed"):
        tokenizers.load_saved(tmp_path / "saved", "0" * 64)


@pytest.mark.parametrize("content", ['{"model_max_length": 8}', '{"a', Tokenizer(models.WordLevel({"a": 0})).to_str()])
def test_a_json_file_that_cannot_encode_text_is_refused(tmp_path, content):
    (tmp_path / "t.json").write_text(content)
    with pytest.raises(InputError, match=r"t\.json is not a tokenizer"):
        tokenizers.load(tmp_path / "t.json")
