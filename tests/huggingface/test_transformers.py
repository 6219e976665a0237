"""transformers is the reference: it must compute the same from our exports, and we from its models."""

import dataclasses

import jax
import numpy as np
import pytest

from tests import small
from tests.huggingface.folders import GEMMA, LLAMA, PRIVATE, edit_json, model, same_weights
from tests.huggingface.tokenizer_kinds import NAMES, holder, made, texts
from vaultgemma import runs
from vaultgemma.generate import generate
from vaultgemma.huggingface import tokenizing
from vaultgemma.huggingface.exporting import export
from vaultgemma.huggingface.source import Source
from vaultgemma.model import decoder

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.extras

SMOL = "HuggingFaceTB/SmolLM2-135M"
TOKENS = small.rows(3, GEMMA)[2]


def load(name):
    loaded, faults = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, output_loading_info=True
    )
    assert not any(faults.values())
    return loaded


def distances(config, weights, theirs, tokens=TOKENS):
    """At each position, the largest difference between our logits and theirs."""

    def logits(weights):
        network = decoder.assemble(config, weights)
        return network.output.logits(network(np.array(tokens))[0])

    with torch.no_grad():
        expected = theirs(torch.tensor(np.array([tokens]))).logits[0].numpy()
    assert expected.std() > 0.1
    return np.abs(jax.jit(logits)(weights) - expected).max(-1)


@pytest.mark.parametrize(
    ("config", "architecture"),
    [
        (dataclasses.replace(GEMMA, kv_heads=1), "VaultGemmaForCausalLM"),
        (dataclasses.replace(GEMMA, kv_heads=4), "VaultGemmaForCausalLM"),
        (dataclasses.replace(LLAMA, family="gemma"), "VaultGemmaForCausalLM"),
        (dataclasses.replace(LLAMA, tied_embeddings=True), "LlamaForCausalLM"),
        (LLAMA, "LlamaForCausalLM"),
        (dataclasses.replace(GEMMA, attention_bias=True, tied_embeddings=False), "VaultGemmaForCausalLM"),
        (dataclasses.replace(LLAMA, attention_bias=True), "LlamaForCausalLM"),
    ],
    ids=["1 KV head", "4 KV heads", "gemma untied", "llama tied", "llama untied", "gemma biased", "llama biased"],
)
def test_an_export_gives_the_same_logits_and_survives_their_save(tmp_path, config, architecture):
    ours = model(config, lineage=PRIVATE, stop_ids=(9,))
    export(ours, tmp_path / "ours", shard_bytes=30_000 if config.kv_heads == 2 else 10**9)
    theirs = load(tmp_path / "ours")
    assert type(theirs).__name__ == architecture
    assert distances(config, ours.weights, theirs).max() < 1e-4

    theirs.save_pretrained(tmp_path / "theirs", max_shard_size=30_000)
    transformers.AutoTokenizer.from_pretrained(tmp_path / "ours").save_pretrained(tmp_path / "theirs")
    back = runs.read_model(tmp_path / "theirs")
    assert same_weights(back.weights, ours.weights)
    assert (back.config, back.lineage, back.adds_bos, back.stop_ids) == (config, PRIVATE, True, (9,))


def test_their_training_voids_the_guarantee_and_their_rounding_does_not(exported):
    theirs = load(folder := exported())
    theirs.to(torch.bfloat16).save_pretrained(folder)
    assert runs.read_report(folder)["private"]
    tokens = torch.tensor(np.array([TOKENS]), dtype=torch.long)
    theirs(tokens, labels=tokens).loss.backward()
    torch.optim.SGD(theirs.parameters(), 0.1).step()
    theirs.save_pretrained(folder)
    assert not runs.read_report(folder)["private"]
    assert runs.read_model(folder).lineage.runs == PRIVATE.runs


def test_a_model_that_transformers_made_gives_the_same_logits(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 24, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    theirs = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=384, initializer_range=0.3, **sizes))
    theirs.save_pretrained(tmp_path)
    made("llama").save_in(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    for changes in ({}, {"add_bos_token": True}, {"add_bos_token": False}):
        edit_json(tmp_path / "tokenizer_config.json", changes)
        ours = runs.load_model(tmp_path)
        expected = transformers.AutoTokenizer.from_pretrained(tmp_path).encode("The patient")
        assert [ours.config.bos_id] * ours.adds_bos + ours.tokenizer.encode("The patient") == expected
    assert ours.config.vocab_size > ours.tokenizer.vocab_size
    assert distances(ours.config, ours.weights, theirs).max() < 1e-4


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("family", "adds_bos"), [("gemma", True), ("llama", True), ("llama", False)])
def test_their_tokenizer_gives_the_same_ids(exported, name, family, adds_bos):
    tokenizing.write(folder := exported(family), holder(ours := made(name), adds_bos))
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    assert theirs(texts(name))["input_ids"] == [[ours.bos_id] * adds_bos + ours.encode(text) for text in texts(name)]
    assert (theirs.bos_token_id, theirs.eos_token_id, len(theirs)) == (ours.bos_id, ours.eos_id, ours.vocab_size)
    assert bool(tokenizing.read(Source(folder))[1]) == adds_bos


@pytest.mark.slow
def test_a_lora_run_is_merged_on_export(run, exported, tmp_path):
    base = exported("llama")
    run.train(f"train.init_from={base}", "model.lora_rank=2", "optimizer.learning_rate=0.1", "privacy.steps=4")
    report = export(runs.read_model(run.path), tmp_path / "out")
    assert report == run.report() and len(report["earlier_runs"]) == 1
    assert not any(str(tmp_path).encode() in path.read_bytes() for path in (tmp_path / "out").iterdir())

    adapters = runs._read_arrays(run.folder.saved()[0], "weights/")
    adapted, theirs = dataclasses.replace(LLAMA, lora_rank=2), load(tmp_path / "out")
    assert distances(adapted, model(LLAMA).weights | adapters, theirs).max() < 1e-4
    assert distances(LLAMA, model(LLAMA).weights, theirs).max() > 0.01


@pytest.mark.slow
def test_smollm2_gives_the_same_ids_logits_and_greedy_text(tmp_path):
    ours, theirs, tokenizer = runs.load_model(SMOL), load(SMOL), transformers.AutoTokenizer.from_pretrained(SMOL)
    prompt = "The patient was admitted with chest pain, and the first test that the doctor ordered was"
    ids = ours.tokenizer.encode(prompt)
    assert ids == tokenizer.encode(prompt) and not ours.adds_bos
    first, *later = distances(ours.config, ours.weights, theirs, ids)
    assert max(later) < 1e-4
    # Here float32 itself is too coarse: transformers' logits for the first token move by up to 2.2e-4 with the length
    # of the input. Every later position attends to this one, so a fault in it would show above.
    assert first < 5e-4
    expected = theirs.generate(torch.tensor([ids]), max_new_tokens=32, do_sample=False)[0, len(ids) :]
    assert len(expected) == 32
    assert generate(ours, prompt, max_tokens=32, temperature=0) == tokenizer.decode(expected)

    export(runs.read_model(SMOL), tmp_path / "out")
    again = load(tmp_path / "out").state_dict()
    assert all(torch.equal(tensor, again[name]) for name, tensor in theirs.state_dict().items())
    assert runs.load_tokenizer(tmp_path / "out").identity == runs.load_tokenizer(SMOL).identity
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").encode(prompt) == ids
