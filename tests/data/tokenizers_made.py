"""Tokenizers made elsewhere, as small models with the settings of the well-known ones."""

import io

import sentencepiece
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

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
