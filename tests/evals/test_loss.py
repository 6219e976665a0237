import dataclasses
import math

import numpy as np
import pytest
from scipy.special import log_softmax
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from tests import small
from tests.data.tokenizers_made import pieces
from tests.evals.benchmark_rows import write_rows
from tests.evals.byte_model import CONFIG, MODEL, STORED
from tests.model.written_out import slow_logits
from vaultgemma.data import tokenizer as tokenizers
from vaultgemma.data.prepare import prepare
from vaultgemma.data.sequences import Sequences
from vaultgemma.data.sources.record import ReadConfig
from vaultgemma.errors import InputError, RunError
from vaultgemma.evals import loss
from vaultgemma.privacy.lineage import Lineage, Spending

TEXTS = [
    "The patient takes 5 µg ½ of 表衣衬 \U0001f9ea\U0001f9eb",
    "表 \ufffd é\ufffd\ufffd <|endoftext|>",
    "a  b\n\tc ",
]


def byte_level():
    """It learns pieces that hold several bytes of a character, and the end of one with the start of the next."""
    made = Tokenizer(models.BPE())
    made.pre_tokenizer, made.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=266, special_tokens=["<|endoftext|>"], initial_alphabet=alphabet)
    trainer.show_progress = False
    made.train_from_iterator(TEXTS, trainer)
    return made.to_str().encode()


def byte_fallback():
    """As Llama 2's: it puts a space before a text, and one bad byte spoils the decoding of its neighbours."""
    names = ["</s>", "▁", "▁a", "a", "\ufffd", *(f"<0x{byte:02X}>" for byte in range(256))]
    made = Tokenizer(models.BPE({name: token for token, name in enumerate(names)}, [("▁", "a")], byte_fallback=True))
    made.add_special_tokens(["</s>"])
    made.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    made.decoder = decoders.Sequence(steps)
    return made.to_str().encode()


def sentence_pieces(**options):
    lossless = {"byte_fallback": True, "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    return lambda: pieces(vocab_size=320, model_type="bpe", **lossless, **options)


def prepared(folder, rows, length=16, tokenizer=MODEL.tokenizer, **options):
    write_rows(source := folder.with_suffix(".jsonl"), rows)
    prepare([source], folder, sequence_length=length, tokenizer=tokenizer, filters=False, workers=1, **options)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    rows = [{"ask": "Which of these is the dose?", "text": text} for text in TEXTS]
    return prepared(tmp_path_factory.mktemp("loss") / "data", rows, reading=ReadConfig(prompt_field="ask"))


@pytest.mark.parametrize("unit", ["sequence", "document"])
@pytest.mark.parametrize(
    "content",
    [
        None,
        byte_level,
        byte_fallback,
        sentence_pieces(add_dummy_prefix=False),
        sentence_pieces(add_dummy_prefix=True, user_defined_symbols=["\ufffd"]),
    ],
)
def test_bytes_are_those_of_the_text_wherever_sequences_cut_it(tmp_path, content, unit):
    tokenizer = tokenizers.of_content(content()) if content else MODEL.tokenizer
    data = Sequences(prepared(tmp_path / "data", [{"text": text} for text in TEXTS], 2, tokenizer, unit=unit))
    expected = sum(len(tokenizer.encode(text)) + 1 for text in TEXTS), len("".join(TEXTS).encode())
    assert loss._tokens_and_bytes(data, np.arange(len(data))) == expected
    one_at_a_time = [loss._tokens_and_bytes(data, np.array([index])) for index in range(len(data))]
    assert tuple(np.sum(one_at_a_time, axis=0)) == expected


@pytest.mark.parametrize(("limit", "completions_only"), [(None, False), (None, True), (7, True)])
def test_the_figures_equal_a_plain_loop_over_the_tokens(folder, limit, completions_only):
    data, marked = Sequences(folder), Sequences(folder, completions_only=completions_only)
    indices = np.linspace(0, len(data), limit or len(data), endpoint=False).astype(int)
    nats, tokens = [], []
    for row, scored in zip(data.read(indices).tokens, marked.read(indices).loss_mask, strict=True):
        logits = slow_logits(CONFIG, MODEL.weights, np.array([CONFIG.bos_id, *row[:-1]]))
        nats += list(-log_softmax(logits, axis=1)[np.arange(len(row)), row][scored])
        tokens += list(row[scored])
    size = len(tokens) - tokens.count(MODEL.tokenizer.eos_id)
    found = loss.evaluate_loss(MODEL, folder, limit=limit, completions_only=completions_only)
    assert (found.sequences, found.tokens, found.bytes) == (len(indices), len(tokens), size)
    assert (found.loss, found.bits_per_byte) == pytest.approx((np.mean(nats), sum(nats) / math.log(2) / size), rel=1e-5)
    assert limit or (size == len("".join(TEXTS).encode())) == completions_only


def test_training_data_of_any_run_behind_the_model_is_marked(folder, caplog):
    def is_marked(*data_ids):
        runs = tuple(Spending(run_id="run", mechanism=small.mechanism(), draws=1, data_id=one) for one in data_ids)
        return loss.evaluate_loss(dataclasses.replace(MODEL, lineage=Lineage(runs=runs)), folder).training_data

    assert not is_marked("other") and "outside the guarantee" not in caplog.text
    assert is_marked(Sequences(folder).id, "other") and "outside the guarantee" in caplog.text


def test_what_cannot_be_scored_is_refused(folder, tmp_path):
    with pytest.raises(InputError, match="another tokenizer"):
        loss.evaluate_loss(MODEL, STORED / "heldout")
    with pytest.raises(InputError, match=r"161 tokens.*`sequence_length=160`"):
        loss.evaluate_loss(MODEL, prepared(tmp_path / "long", [{"text": "a"}], 161))
    with pytest.raises(InputError, match="has no prompts"):
        loss.evaluate_loss(MODEL, prepared(tmp_path / "plain", [{"text": "a"}]), completions_only=True)
    with pytest.raises(InputError, match="only prompts"):
        loss.evaluate_loss(MODEL, folder, limit=1, completions_only=True)
    weights = {name: weight * np.nan for name, weight in MODEL.weights.items()}
    with pytest.raises(RunError, match="not finite"):
        loss.evaluate_loss(dataclasses.replace(MODEL, weights=weights), folder)
