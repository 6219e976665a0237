"""Finds people's names with a token-classification model. Owns transformers and torch, from the `ner` extra."""

import re
from collections.abc import Iterator

from vaultgemma.data.filters.personal.spans import Span
from vaultgemma.data.filters.words import UNSPACED
from vaultgemma.errors import InputError
from vaultgemma.storage import files

_PERSON = re.compile("PER|PERSON|PATIENT|DOCTOR|STAFF|(?:FIRST|LAST|GIVEN|SUR)?_?NAME", re.IGNORECASE)
_SURROGATE = re.compile("[\ud800-\udfff]")
_CAPITALS = re.compile(rf"(?<![^\W{UNSPACED}])[A-ZÀ-Þ]{{2,30}}(?:,? [A-ZÀ-Þ]{{2,30}})+(?![^\W{UNSPACED}])")
_PIECE, _OVERLAP = 4000, 200  # In characters. Whole, a huge document would need memory for all its scores at once.


class Names:
    def __init__(self, model: str, threshold: float) -> None:
        try:
            import torch
            import transformers
        except ImportError:
            raise InputError("names=true needs the ner extra. Run: pip install 'vaultgemma[ner]'") from None
        torch.set_num_threads(1)  # Sums depend on the number of threads, and each worker has one core.
        transformers.logging.set_verbosity_error()  # Or every worker writes over the progress bar.
        transformers.logging.disable_progress_bar()
        source = str(files.local_path(model)) if model.startswith("~") else model
        try:
            self._model = transformers.pipeline(
                "token-classification", source, aggregation_strategy="first", device="cpu", trust_remote_code=False
            )
        except Exception as error:
            raise InputError(
                f"names_model: cannot load {model} ({type(error).__name__}). "
                "Give a token-classification model's name on the Hugging Face Hub, or its folder."
            ) from error
        config, tokenizer = self._model.model.config, self._model.tokenizer
        if not any(_PERSON.fullmatch(label.rpartition("-")[2]) for label in config.id2label.values()):
            raise InputError(f"names_model: {model} has no label for people, such as PER. Choose an NER model.")
        # Some tokenizers record no limit, and RoBERTa keeps two of its positions for itself.
        tokenizer.model_max_length = min(
            tokenizer.model_max_length, getattr(config, "max_position_embeddings", 514) - 2
        )
        self._stride, self._threshold = tokenizer.model_max_length // 8, threshold

    def find(self, text: str) -> Iterator[Span]:
        for start in range(0, max(len(text) - _OVERLAP, 1), _PIECE - _OVERLAP):
            piece = _SURROGATE.sub("?", text[start : start + _PIECE])
            piece = _CAPITALS.sub(lambda match: match[0].title(), piece)  # A cased model misses most names in capitals.
            if not piece.strip():
                continue
            for entity in self._model(piece, stride=self._stride):
                if _PERSON.fullmatch(entity["entity_group"]) and entity["score"] >= self._threshold:
                    yield Span(start + int(entity["start"]), start + int(entity["end"]), "name")
