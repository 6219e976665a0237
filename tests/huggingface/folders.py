"""Small models, and ways to spoil their exports."""

import dataclasses
import json
from pathlib import Path

import safetensors.numpy

from tests import small
from vaultgemma.data.tokenizer import ByteTokenizer
from vaultgemma.model.pretrained import Model
from vaultgemma.privacy.lineage import Lineage, Spending

STORED = Path(__file__).parent.parent / "stored/version_1"
GEMMA = dataclasses.replace(small.MODEL, vocab_size=260, sequence_length=48)
LLAMA = dataclasses.replace(
    GEMMA,
    family="llama",
    tied_embeddings=False,
    rope_theta=500.0,
    norm_epsilon=1e-3,
    rope_factor=8.0,
    rope_low_turns=0.5,
    rope_high_turns=3.0,
    rope_original_length=32,
)
RUN = Spending(run_id="a" * 32, mechanism=small.mechanism(noise=4.0, steps=4), draws=3, data_id="b" * 32)
PRIVATE = Lineage(foreign=("owner/base",), runs=(RUN,))
ABSENT = object()
QUERY = "model.layers.1.self_attn.q_proj.weight"


def model(config=GEMMA, **fields):
    return Model(**{"config": config, "weights": small.weights(config), "tokenizer": ByteTokenizer()} | fields)


def _changed(record, changes):
    return {key: value for key, value in (record | changes).items() if value is not ABSENT}


def edit_json(path, changes):
    path.write_text(json.dumps(_changed(json.loads(path.read_text()), changes)))


def tensors(folder):
    return safetensors.numpy.load_file(folder / "model.safetensors")


def edit_tensors(folder, changes):
    safetensors.numpy.save_file(_changed(tensors(folder), changes), folder / "model.safetensors")


def disown(folder):
    """Make an export look like anybody's model."""
    edit_json(folder / "config.json", {"vaultgemma": ABSENT})
    (folder / "privacy.json").unlink()
    return folder


def same_weights(first, second):
    return first.keys() == second.keys() and all(
        (first[name].dtype, first[name].shape, first[name].tobytes()) == (weight.dtype, weight.shape, weight.tobytes())
        for name, weight in second.items()
    )
