"""Every kind of tokenizer that an export may hold, and text to try it on."""

import dataclasses
import functools
import random

from tests.data.tokenizers_made import KINDS, LINES, LLAMA, pieces
from tests.huggingface.folders import STORED, model
from vaultgemma.data import tokenizer as tokenizers

GEMMA = LLAMA | {"add_dummy_prefix": False, "user_defined_symbols": ["\n", "\n\n", "▁▁", "<table>"]}
MAKERS = {name: make for name, (make, *_) in KINDS.items()} | {
    "ours": (STORED / "adamw/tokenizer.model").read_bytes,
    "gemma": lambda: pieces(vocab_size=330, model_type="bpe", **GEMMA),
    "unigram with bytes": lambda: pieces(vocab_size=330, **LLAMA),
}
NAMES = ["bytes", *MAKERS]


@functools.cache
def made(name):
    return tokenizers.ByteTokenizer() if name == "bytes" else tokenizers.of_content(MAKERS[name]())


def texts(name):
    parts = [
        *LINES[3].split(),
        *"the of and tion e s aa <eos> <bos> <0x41> <table> µ ½ 表 e\u0301 🧪 \n \n\n \t".split(" "),
    ]
    parts += [" ", "  "] * 8 + ["▁"] * (name in ("bytes", "ours", "gemma"))
    rng = random.Random(0)
    return ["", " ", tokenizers.PROBE, *("".join(rng.choices(parts, k=rng.randrange(30))) for _ in range(300))]


def holder(tokenizer, adds_bos=True):
    small = model(tokenizer=tokenizer, adds_bos=adds_bos)
    config = dataclasses.replace(small.config, vocab_size=tokenizer.vocab_size, bos_id=tokenizer.bos_id)
    return dataclasses.replace(small, config=config)
