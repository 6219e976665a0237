"""A small SentencePiece tokenizer."""

import io

import sentencepiece

from vaultgemma.data.tokenizer import PieceTokenizer

LINES = ["the patient was seen at noon", "a dose of ten was given to the patient"]


def piece_tokenizer():
    """With SentencePiece's default of a space before the text, which decoding takes off again."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES),
        model_writer=model,
        vocab_size=300,
        model_type="bpe",
        byte_fallback=True,
        minloglevel=2,
    )
    return PieceTokenizer(model.getvalue())
