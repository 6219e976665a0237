"""A small random model that reads bytes, and where a stored run and its data lie."""

import dataclasses
from pathlib import Path

from tests import small
from vaultgemma.data.tokenizer import ByteTokenizer
from vaultgemma.model.pretrained import Model

# A table may have more rows than its tokenizer has ids.
CONFIG = dataclasses.replace(small.MODEL, vocab_size=264, sequence_length=16, context_length=160)
MODEL = Model(CONFIG, small.weights(CONFIG), ByteTokenizer())
STORED = Path(__file__).parent.parent / "stored" / "version_1"
