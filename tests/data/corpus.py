"""Notes of made-up words, which no filter drops and no two of which are alike."""

import json

import numpy as np

from vaultgemma.data.prepare import prepare
from vaultgemma.data.sequences import Sequences
from vaultgemma.data.tokenizer import ByteTokenizer


def note(seed, words=40):
    letters = np.random.default_rng(seed).integers(97, 123, (words, 6), np.uint8)
    return " ".join(word.tobytes().decode() for word in letters)


def write_notes(path, notes):
    """From pairs of a user and a text."""
    path.write_text("".join(json.dumps({"user": user, "text": text}) + "\n" for user, text in notes))
    return path


def prepared(inputs, out, unit="sequence", **options):
    """Users keep their exact number, unless `public_count=False` is given."""
    options = {
        "sequence_length": 32,
        "tokenizer": ByteTokenizer(),
        "workers": 1,
        "public_count": unit == "user",
    } | options
    return prepare(inputs, out, unit=unit, user_field="user" if unit == "user" else None, **options)


def units_of(folder):
    """Each unit's documents."""
    data = Sequences(folder)
    units = [data.read(np.array(span, int)) for span in data.spans(np.arange(data.units))]
    tokens = [unit.tokens[~unit.is_padding].tolist() for unit in units]
    return [bytes(max(token - 4, 0) for token in row).decode().split("\0")[:-1] for row in tokens]


def shards_of(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.array_record")}
