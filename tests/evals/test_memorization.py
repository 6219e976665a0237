import dataclasses
import json
import shutil

import numpy as np
import pytest

from tests.generate.pieces import piece_tokenizer
from tests.running import Run, prepare_text, snapshot
from vaultgemma import runs
from vaultgemma.data.prepare import prepare
from vaultgemma.data.sequences import Sequences
from vaultgemma.data.sources.record import ReadConfig
from vaultgemma.data.tokenizer import ByteTokenizer
from vaultgemma.errors import InputError
from vaultgemma.evals import memorization
from vaultgemma.evals.memorization import MemorizationConfig, measure
from vaultgemma.generate import decoding

RECIPE = (
    "model.width=64 model.head_size=32 model.mlp_width=128 optimizer.name=muon optimizer.learning_rate=0.03 "
    "optimizer.warmup_steps=10 privacy.batch_size=9 privacy.max_batch_size=9 privacy.steps=120 "
    "train.checkpoint_every=120 train.microbatch_size=9"
).split()


@pytest.fixture(scope="module")
def texts(corpus):
    """Eight sequences of 100 bytes each, and a ninth that ends in padding."""
    text = (corpus / "train.txt").read_text(encoding="utf-8").encode("ascii", "ignore").decode()
    return {"train": text[:850], "heldout": text[2000:2850]}


@pytest.fixture(scope="module")
def overtrained(texts, tmp_path_factory):
    folder = tmp_path_factory.mktemp("memorization")
    for name, text in texts.items():
        prepare_text(text, folder / name, sequence_length=100, public=name == "heldout")
    run = Run(folder, folder / "run")
    run.train(*RECIPE, "privacy.enabled=false")
    return run


@pytest.fixture(scope="module")
def model(overtrained):
    return runs.load_model(overtrained.path)


def test_an_overtrained_model_gives_back_its_text(overtrained, ask):
    found = ask("memorization", overtrained.path, "--data", overtrained.corpus / "train")
    assert (found["samples"], found["prompt_tokens"], found["continuation_tokens"]) == (8, 50, 50)
    assert found["approximate"] >= found["exact"] > 0.5 and found["p_value"] < 0.05
    assert (found["heldout"]["samples"], found["heldout"]["approximate"]) == (8, 0)


@pytest.mark.slow
def test_the_same_recipe_with_privacy_gives_back_none(overtrained):
    private = overtrained.beside("private")
    trained = private.train(*RECIPE, "privacy.noise_multiplier=7")
    assert trained.private and trained.epsilon < 8
    found = measure(runs.load_model(private.path), private.corpus / "train", run=private.path)
    assert found["approximate"] == found["heldout"]["approximate"] == 0 and found["p_value"] == 1
    assert "no evidence" in memorization.in_words(found)


def test_the_output_is_marked_quotes_nothing_and_is_kept_nowhere(overtrained, texts, call, monkeypatch):
    monkeypatch.setattr(memorization, "_SECONDS_BETWEEN_LINES", -1)
    before, line = snapshot(overtrained.corpus), f"memorization {overtrained.path} --data {overtrained.corpus}/train"
    (_, words, progress), (_, as_json, _) = call(line), call(line, "--json")
    assert json.loads(as_json)["computed_from_private_data"] is True and "excerpts continued" in progress
    for output in (words, as_json):
        assert "outside the privacy guarantee" in " ".join(output.split())
    assert not any(texts["train"][start : start + 16] in words + progress + as_json for start in range(834))
    assert snapshot(overtrained.corpus) == before


def test_a_tenth_of_the_tokens_may_be_edited(model, overtrained, monkeypatch):
    ends = Sequences(overtrained.corpus / "train").read(np.arange(8)).tokens

    def edited(_model, prompts, settings):
        """Row r begins with r tokens too many, which shifts the rest: 2r edits. The last has five wrong ones."""
        for index, prompt in enumerate(prompts):
            (row,) = np.flatnonzero((ends[:, :50] == prompt).all(1))
            tokens = [0] * 5 + ends[row, 55:].tolist() if row == 7 else [0] * row + ends[row, 50:].tolist()
            yield from ((index, token) for token in tokens[: settings.max_tokens])

    monkeypatch.setattr(decoding, "decode", edited)
    found = measure(model, overtrained.corpus / "train")
    assert (found["exact_count"], found["approximate_count"], found["approximate"]) == (1, 4, 0.5)
    assert found["exact_interval"] == pytest.approx([1 - 0.975 ** (1 / 8), 0.52651], abs=1e-5)
    assert found["heldout"] is None and "Give --heldout" in memorization.in_words(found)


def test_excerpts_avoid_padding_the_ends_of_documents_and_prompts(tmp_path):
    rows = [("", "abc"), ("", "defghijk"), ("PROMPTS", "lmn"), ("QUESTIONS", "o"), ("", "pqrst")]
    (source := tmp_path / "rows.jsonl").write_text("\n".join(json.dumps({"q": q, "text": a}) for q, a in rows))

    def sampled(unit, length, count=10, seed=0):
        options = {"filters": False, "unit": unit, "reading": ReadConfig(prompt_field="q", prompt_end="")}
        if not (tmp_path / unit).exists():
            prepare([source], tmp_path / unit, sequence_length=length, tokenizer=ByteTokenizer(), **options)
        found = memorization.sample_excerpts(Sequences(tmp_path / unit, completions_only=True), 3, 2, count, seed)
        return sorted(ByteTokenizer().decode(row.tolist()) for row in found)

    assert sampled("document", 16) == ["PTSlm", "defgh", "pqrst"]
    assert sampled("sequence", 13) == ["PTSlm", "defgh"]  # The last document is cut in two.
    assert len({tuple(sampled("document", 16, 1, seed)) for seed in range(12)}) == 3
    with pytest.raises(InputError, match="12 tokens of one document"):
        memorization.sample_excerpts(Sequences(tmp_path / "document", completions_only=True), 6, 6, 10, 0)


@pytest.mark.parametrize(
    ("given", "room", "lengths"),
    [
        ((None, None), 1024, (50, 50)),
        ((None, None), 33, (17, 16)),
        ((8, None), 32, (8, 24)),
        ((None, 90), 100, (10, 90)),
    ],
)
def test_unset_lengths_fit_the_sequences(given, room, lengths):
    assert MemorizationConfig(prompt_tokens=given[0], continuation_tokens=given[1]).lengths(room) == lengths


def test_other_data_is_tested_with_warnings(model, overtrained, corpus, caplog):
    found = measure(model, corpus / "train", settings=MemorizationConfig(samples=8), run=overtrained.path)
    assert (found["samples"], found["prompt_tokens"]) == (8, 8) and "not comparable" in memorization.in_words(found)
    assert "is not the folder that" in caplog.text


@pytest.mark.parametrize("config", ["data: {heldout: gone}", "data: {heldout: null}", "data: [", "", None])
def test_a_run_without_usable_heldout_text_is_tested_alone(config, model, overtrained, tmp_path, caplog):
    moved = shutil.copytree(overtrained.path, tmp_path / "run")
    (moved / "config.yaml").unlink()
    if config is not None:
        (moved / "config.yaml").write_text(config)
    assert measure(model, overtrained.corpus / "train", run=moved)["heldout"] is None
    assert ("left out" in caplog.text) == ("gone" in str(config))


def test_wrong_input_is_refused(model, overtrained, corpus):
    train = overtrained.corpus / "train"
    for arguments, words in [
        ((dataclasses.replace(model, tokenizer=piece_tokenizer()), train), "another tokenizer"),
        ((model, train, train), "same text"),
        ((model, overtrained.corpus / "heldout", train), "is training data of this model"),
        ((model, train, corpus / "heldout"), "sequences of 16 tokens"),
        ((model, train, None, MemorizationConfig(prompt_tokens=100)), "sequences of 100 tokens"),
        ((model, overtrained.path), "not prepared data"),
    ]:
        with pytest.raises(InputError, match=words):
            measure(*arguments)
    with pytest.raises(InputError, match="`samples`"):
        MemorizationConfig(samples=0)


def test_generate_takes_many_prompts_and_streams_one(overtrained, texts, call, ask, tmp_path):
    prompts = [" ".join(texts["train"][start : start + 30].splitlines()) for start in (200, 300, 400)]
    (tmp_path / "prompts.txt").write_bytes(f"\ufeff{prompts[1]}\r\n\r\n{prompts[2]}\r\n".encode())
    line = f"generate {overtrained.path} --temperature 0 --stop e --stop t"
    found = ask(line, "--prompts-file", "prompts.txt", "--prompt", prompts[0])
    assert [result["prompt"] for result in found["results"]] == prompts and found["prompt"] == prompts[0]
    assert found["text"] and not set("et") & set("".join(result["text"] for result in found["results"]))
    assert call(line, "--prompt", prompts[0])[1] == f"{prompts[0]}{found['text']}\n"
    for content, words in [(b"\n", "is empty"), (b"\xff", "not UTF-8"), ("a".encode("utf-16-le"), "not UTF-8")]:
        (tmp_path / "prompts.txt").write_bytes(content)
        status, _, errors = call(line, "--prompts-file", "prompts.txt")
        assert status == 2 and words in errors
    assert "cannot be read" in call(line, "--prompts-file", "gone")[2] and "Give --prompt" in call(line)[2]
