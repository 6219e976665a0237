"""Tokenizers made elsewhere, as small models with the settings of the well-known ones."""

import io
import pickle

import pytest
import sentencepiece
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from vaultgemma.data import tokenizer as tokenizers
from vaultgemma.errors import InputError

LINES = [f"The patient {n} takes <{n * 7}/s> mg | endoftext, unk pad eos; quickly by mouth." for n in range(50)]
LITERALS = "a <|endoftext|> b</s><s> <pad> c"


def pieces(**options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES), model_writer=model, hard_vocab_limit=False, minloglevel=2, **options
    )
    return model.getvalue()


def byte_level(special):
    made = Tokenizer(models.BPE(dropout=0.5))
    made.pre_tokenizer, made.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=300, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    made.train_from_iterator(LINES, trainer)
    made.enable_truncation(4)
    made.enable_padding(length=999)
    return made.to_str().encode()


def unigram():
    vocabulary = [(piece, 0.0) for piece in ("<pad>", "</s>", "<unk>")]
    made = Tokenizer(models.Unigram(vocabulary + [(char, -5.0) for char in sorted({*LITERALS, "▁"})], unk_id=2))
    made.add_special_tokens(["<pad>", "</s>", "<unk>"])
    made.pre_tokenizer, made.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    made.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    return made.to_str(pretty=True).encode()


LLAMA = {"byte_fallback": True, "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
KINDS = {
    "llama": (lambda: pieces(vocab_size=330, model_type="bpe", **LLAMA), True, 1, 2),
    "t5": (lambda: pieces(vocab_size=60, pad_id=0, eos_id=1, unk_id=2, bos_id=-1), False, 1, 1),
    "pieces without eos": (lambda: pieces(vocab_size=60, model_type="bpe", eos_id=-1, bos_id=-1), False, 60, 60),
    "gpt2": (lambda: byte_level(["<|endoftext|>"]), True, 0, 0),
    "roberta": (lambda: byte_level(["<s>", "<pad>", "</s>"]), True, 0, 2),
    "json without eos": (lambda: byte_level([]), True, 300, 300),
    "t5 json": (unigram, False, 1, 1),
}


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
