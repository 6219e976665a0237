"""Chat models and adapters, opened with transformers and PEFT alone."""

import dataclasses
import re

import jax
import numpy as np
import pytest

from tests import small
from tests.data.chat_models import KINDS, turns
from tests.huggingface.chatting import PLAIN, publish, record, tuned
from tests.huggingface.folders import RUN, model
from vaultgemma import runs
from vaultgemma.generate.chat import answer
from vaultgemma.huggingface import tokenizing
from vaultgemma.huggingface.exporting import export, export_adapter
from vaultgemma.model import decoder

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
pytestmark = pytest.mark.extras

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = small.rows(3, dataclasses.replace(PLAIN, vocab_size=260, sequence_length=20))[2:]
MESSAGES = turns("One chai latte please", "Is the order correct?", "Yes, thanks!")


def load(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def their_logits(network):
    with torch.no_grad():
        return network(torch.tensor(TOKENS, dtype=torch.long)).logits[0].numpy()


def distance(ours, theirs):
    def logits(weights):
        network = decoder.assemble(ours.config, weights)
        return network.output.logits(network(TOKENS[0])[0])

    return np.abs(jax.jit(logits)(ours.weights) - their_logits(theirs)).max()


def their_answer(name, messages, max_tokens):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    asked = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    network = load(name)
    # A table may have rows that stand for no token. Random weights would choose them, and we never do.
    spare = list(range(len(tokenizer), network.config.vocab_size)) or None
    ids = network.generate(**asked, max_new_tokens=max_tokens, do_sample=False, suppress_tokens=spare)
    new = ids[0, asked["input_ids"].shape[1] :]
    return tokenizer.decode(new, skip_special_tokens=True), "stop" if len(new) < max_tokens else "length"


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2"])
def test_peft_gives_the_same_logits_and_its_save_keeps_the_guarantee(tmp_path, family):
    base = publish(tmp_path / "base", config=dataclasses.replace(PLAIN, family=family))
    export_adapter(ours := tuned(base), tmp_path / "out")
    assert distance(ours, load(base)) > 0.1
    theirs = peft.PeftModel.from_pretrained(load(base), tmp_path / "out", is_trainable=True)
    assert distance(ours, theirs) < 1e-4

    theirs.save_pretrained(tmp_path / "again", save_embedding_layers=False)
    assert runs.read_model(tmp_path / "again").lineage == ours.lineage
    tokens = torch.tensor(TOKENS, dtype=torch.long)
    theirs(tokens, labels=tokens).loss.backward()
    torch.optim.SGD(theirs.parameters(), 0.1).step()
    theirs.save_pretrained(tmp_path / "trained", save_embedding_layers=False)
    assert runs.read_lineage(tmp_path / "trained").runs == (RUN,)
    assert not runs.read_report(tmp_path / "trained")["private"]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"target_modules": "all-linear", "use_rslora": True, "lora_dropout": 0.1, "task_type": "CAUSAL_LM"},
        {"target_modules": ["up_proj", "k_proj"], "layers_to_transform": 0},
        {"target_modules": r".*\.mlp\..*_proj", "exclude_modules": ["layers.1.mlp.gate_proj"]},
    ],
    ids=["defaults", "rank-stabilised", "one layer", "a pattern"],
)
def test_pefts_own_adapter_gives_the_same_logits(tmp_path, options):
    torch.manual_seed(0)
    settings = peft.LoraConfig(r=4, lora_alpha=6, init_lora_weights=False, **options)
    theirs = peft.get_peft_model(load(base := publish(tmp_path / "base")), settings).eval()
    theirs.save_pretrained(tmp_path / "theirs")
    ours = runs.read_model(tmp_path / "theirs")
    assert distance(ours, theirs) < 1e-4 < 0.1 < distance(ours, load(base))
    export_adapter(ours, tmp_path / "out")
    assert distance(ours, peft.PeftModel.from_pretrained(load(base), tmp_path / "out")) < 1e-4


@pytest.mark.filterwarnings("error:Found missing adapter keys")
def test_an_adapter_fits_the_text_model_within_a_multimodal_one(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    text = sizes | {"vocab_size": 272, "num_key_value_heads": 1, "head_dim": 8, "initializer_range": 0.3}
    vision = sizes | {"image_size": 8, "patch_size": 4}
    torch.manual_seed(0)
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(base := tmp_path / "base")
    tokenizing.write(base, model())
    export_adapter(ours := tuned(base), tmp_path / "out")
    assert distance(ours, load(base)) > 0.1
    assert distance(ours, theirs := peft.PeftModel.from_pretrained(load(base), tmp_path / "out")) < 1e-4
    assert distance(runs.read_model(tmp_path / "out"), theirs) < 1e-4


@pytest.mark.parametrize("kind", KINDS)
def test_an_export_writes_a_conversation_as_its_base_does(tmp_path, kind):
    export(tuned(base := publish(tmp_path / "base", kind)), out := tmp_path / "out")
    before, after = map(transformers.AutoTokenizer.from_pretrained, (base, out))
    assert (after.chat_template, after.special_tokens_map) == (before.chat_template, before.special_tokens_map)
    assert after.apply_chat_template(MESSAGES) == before.apply_chat_template(MESSAGES)
    assert after("Hello")["input_ids"] == before("Hello")["input_ids"]
    assert transformers.AutoModelForCausalLM.from_pretrained(out).dtype == torch.bfloat16
    assert answer(runs.load_model(out), MESSAGES, max_tokens=12, temperature=0) == their_answer(out, MESSAGES, 12)


def test_the_cards_code_runs(tmp_path, monkeypatch, capsys):
    ours = tuned(base := publish(tmp_path / "base", config=dataclasses.replace(PLAIN, sequence_length=512)))
    for write in (export, export_adapter):
        write(ours, out := tmp_path / write.__name__)
        monkeypatch.chdir(out)
        (code,) = re.findall(r"```python\n(.*?)```", (out / "README.md").read_text(), re.DOTALL)
        exec(code.replace("BASE", str(base)), {})
        assert capsys.readouterr().out.strip()


@pytest.mark.slow
def test_smollm2_answers_as_in_transformers_and_its_export_keeps_its_settings(ask, tmp_path):
    messages = turns("What is the capital of France?", system="Answer in one sentence.")
    found = ask(f"generate {SMOL} --chat", "--system", messages[0]["content"], "--prompt", messages[1]["content"])
    assert "Paris" in found["text"] and found["finish_reason"] == "stop"

    ask(f"export {SMOL} --out out")
    assert (found["text"], "stop") == their_answer(SMOL, messages, 64) == their_answer(tmp_path / "out", messages, 64)
    before, after = map(transformers.AutoTokenizer.from_pretrained, (SMOL, tmp_path / "out"))
    assert (after.chat_template, after.special_tokens_map) == (before.chat_template, before.special_tokens_map)
    assert sorted(after.all_special_ids) == sorted(before.all_special_ids)
    assert record(tmp_path / "out/generation_config.json") == {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
    assert record(tmp_path / "out/config.json")["dtype"] == "bfloat16"
