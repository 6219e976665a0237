"""An export's README.md: the model card, with the guarantee before anything else."""

import json
from typing import Any

from vaultgemma.huggingface import guarantee
from vaultgemma.huggingface.source import is_hub_name
from vaultgemma.model import families
from vaultgemma.model.lora import Adapter
from vaultgemma.model.pretrained import Model
from vaultgemma.privacy.report import Report
from vaultgemma.runtime.markup import in_markdown

_LOAD = """from transformers import AutoModelForCausalLM, AutoTokenizer

name = "."  # This folder, or its name on the hub.
tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name)"""
_LOAD_ADAPTER = """from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

name = "."  # This folder, or its name on the hub.
base = AutoModelForCausalLM.from_pretrained({base}
tokenizer, model = AutoTokenizer.from_pretrained(name), PeftModel.from_pretrained(base, name)"""
_CONTINUE = """print(tokenizer.decode(model.generate(**tokenizer("The", return_tensors="pt"), max_new_tokens=20)[0]))"""
_ANSWER = """messages = [{"role": "user", "content": "Hello"}]
asked = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True, return_tensors="pt")
answer = model.generate(**asked, max_new_tokens=200)[0, asked["input_ids"].shape[1] :]
print(tokenizer.decode(answer, skip_special_tokens=True))"""
_WARNING = "> [!WARNING]\n> **NOT PRIVATE.** These weights may reveal their training text. Guard them as you guard it."
_AS_OF_EXPORT = "The data set's total is as it stood at this export. Later work on the data raises it, up to any cap."
_AFTERWARDS = (
    f"`{guarantee.REPORT}` holds the same as JSON. It is about the weights as exported, and training them elsewhere "
    "is outside it. `vaultgemma report FOLDER` checks that they have not changed, and computes ε afresh. With "
    "`--html FILE` it writes a statement in everyday words, to print and sign."
)


def text(model: Model, report: Report, dtype: str, alone: Adapter | None = None) -> str:
    """`alone` is the model's adapter, if the folder holds only that."""
    config, foreign, is_private = model.config, model.lineage.foreign, report.private
    header: dict[str, Any] = {"library_name": "peft" if alone else "transformers", "pipeline_tag": "text-generation"}
    if is_private:
        header["tags"] = ["differential-privacy", "dp-sgd"]
    if foreign and is_hub_name(foreign[0]):
        header["base_model"] = foreign[0].partition("@")[0]
    architecture = families.named(config.family).architecture
    about = (
        f"A `{architecture}` of {sum(weight.size for weight in model.weights.values()):,} parameters "
        f"in {dtype}, which reads up to {config.window:,} tokens, exported by vaultgemma."
    )
    if alone:
        about = (
            f"A LoRA adapter of rank {alone.rank}, with {sum(weight.size for weight in alone.weights.values()):,} "
            f"parameters in {dtype}, for {in_markdown(alone.base.name)}, exported by vaultgemma."
        )
    if model.step is not None:
        about += f" These are the weights of step {model.step:,}, and the run was charged for {report.steps_charged:,}."
    if foreign:
        about += f" It descends from {in_markdown(' and '.join(foreign))}, whose licence terms still apply."
    parts = [
        "\n".join(["---", *(f"{key}: {json.dumps(value)}" for key, value in header.items()), "---"]),
        "# A language model " + ("trained with differential privacy" if is_private else "with no privacy guarantee"),
        *([] if is_private else [_WARNING]),
        about,
        "## Privacy",
        *map(in_markdown, filter(None, report.from_dict(_on_one_line(report.as_dict())).in_words().split("\n"))),
        *([_AS_OF_EXPORT] if is_private and report.accounts else []),
        _AFTERWARDS,
        "## Use",
        "\n".join(["```python", _loading(alone), _ANSWER if model.tokenizer.profile.template else _CONTINUE, "```"]),
    ]
    return "\n\n".join(parts) + "\n"


def _loading(alone: Adapter | None) -> str:
    if alone is None:
        return _LOAD
    if alone.base.path or not is_hub_name(alone.base.name):  # A folder's name could be anything, and is not code.
        return _LOAD_ADAPTER.format(base='"BASE")  # The folder of the base model.')
    return _LOAD_ADAPTER.format(base=f"{alone.base.name!r}, revision={alone.base.commit!r})")


def _on_one_line(value: Any) -> Any:
    """Or a line break in a name would begin a paragraph of its own."""
    if isinstance(value, dict):
        return {key: _on_one_line(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_on_one_line(item) for item in value]
    return value.replace("\n", " ") if isinstance(value, str) else value
