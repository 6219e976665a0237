"""An export's README.md: the model card, with the guarantee before anything else."""

import json
from typing import Any

from vaultgemma.huggingface import guarantee
from vaultgemma.huggingface.source import is_hub_name
from vaultgemma.model import families
from vaultgemma.model.pretrained import Model
from vaultgemma.privacy.report import Report
from vaultgemma.runtime.markup import in_markdown

_USE = """```python
from transformers import AutoModelForCausalLM, AutoTokenizer

name = "."  # This folder, or its name on the hub.
tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name)
print(tokenizer.decode(model.generate(**tokenizer("The", return_tensors="pt"), max_new_tokens=20)[0]))
```"""
_WARNING = "> [!WARNING]\n> **NOT PRIVATE.** These weights may reveal their training text. Guard them as you guard it."
_AS_OF_EXPORT = "The data set's total is as it stood at this export. Later work on the data raises it, up to any cap."
_AFTERWARDS = (
    f"`{guarantee.REPORT}` holds the same as JSON. It is about the weights as exported, and training them elsewhere "
    "is outside it. `vaultgemma report FOLDER` checks that they have not changed, and computes ε afresh. With "
    "`--html FILE` it writes a statement in everyday words, to print and sign."
)


def text(model: Model, report: Report, dtype: str) -> str:
    config, foreign, is_private = model.config, model.lineage.foreign, report.private
    header: dict[str, Any] = {"library_name": "transformers", "pipeline_tag": "text-generation"}
    if is_private:
        header["tags"] = ["differential-privacy", "dp-sgd"]
    if foreign and is_hub_name(foreign[0]):
        header["base_model"] = foreign[0].partition("@")[0]
    architecture = families.named(config.family).architecture
    about = (
        f"A `{architecture}` of {sum(weight.size for weight in model.weights.values()):,} parameters "
        f"in {dtype}, which reads up to {config.window:,} tokens, exported by vaultgemma."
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
        _USE,
    ]
    return "\n\n".join(parts) + "\n"


def _on_one_line(value: Any) -> Any:
    """Or a line break in a name would begin a paragraph of its own."""
    if isinstance(value, dict):
        return {key: _on_one_line(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_on_one_line(item) for item in value]
    return value.replace("\n", " ") if isinstance(value, str) else value
