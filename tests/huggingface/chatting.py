"""A small chat model as somebody else would publish it, and a LoRA adapter for it."""

import dataclasses
import json

import numpy as np

from tests import small
from tests.data import chat_models
from tests.huggingface.folders import LLAMA, RUN
from vaultgemma import runs
from vaultgemma.huggingface import configuration, weights
from vaultgemma.model import lora
from vaultgemma.storage import digests

GENERATION = {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.3}
PLAIN = dataclasses.replace(LLAMA, rope_factor=1.0, vocab_size=320, sequence_length=128)


def publish(folder, kind="chatml", dtype="bfloat16", config=PLAIN, generation=GENERATION, **settings):
    chat_models.write(folder, kind, **settings)
    end = runs.load_tokenizer(folder).eos_id
    record = configuration.describe(config) | {"bos_token_id": 0, "eos_token_id": end, "pad_token_id": end}
    (folder / "config.json").write_text(json.dumps(record | {"dtype": dtype}))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [end, 0]} | generation))
    # Larger blocks, or the greedy text would repeat one token whatever came before.
    arrays = {name: weight * (4 if name.endswith("kernel") else 1) for name, weight in small.weights(config).items()}
    weights.write(folder, config, {name: weight.astype(dtype) for name, weight in arrays.items()}, 10**9)
    return folder


def tuned(name, rank=2, alpha=3.0, size=0.2, run=RUN):
    """What reading a private LoRA run from this base would give."""
    start = runs.read_model(name)
    wide = {key: weight.astype(np.float32) for key, weight in start.weights.items()}
    own = lora.split(config := dataclasses.replace(start.config, lora_rank=rank), small.weights(config))[0]
    own = {key: weight * 4 * size for key, weight in own.items()}
    return dataclasses.replace(
        start,
        weights=lora.applied(own, alpha / rank, wide),
        lineage=start.lineage.followed_by([run]),
        adapter=lora.stacked(runs.as_origin(str(name), start, digests.sha256(wide)).adapter, own, alpha),
    )


def record(path):
    return json.loads(path.read_text())
