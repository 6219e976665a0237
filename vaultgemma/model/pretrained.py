"""A trained model, wherever it came from."""

from dataclasses import dataclass, field
from typing import Any

from vaultgemma.data.tokenizer import Tokenizer
from vaultgemma.data.tokenizer_json import JsonTokenizer
from vaultgemma.model.lora import Adapter
from vaultgemma.model.settings import ModelConfig
from vaultgemma.privacy.about import About
from vaultgemma.privacy.lineage import Lineage
from vaultgemma.privacy.report import AccountTotal


@dataclass(frozen=True, kw_only=True)
class Packaging:
    """What a Hugging Face folder says beside the computation. Runs inherit it, and their exports pass it on."""

    dtype: str | None = None  # In which its weights were stored.
    ids: dict[str, Any] = field(default_factory=dict)  # The end and padding tokens of config.json.
    generation: dict[str, Any] = field(default_factory=dict)  # From generation_config.json.
    tokenizer_settings: dict[str, Any] = field(default_factory=dict)  # From tokenizer_config.json.
    other_templates: dict[str, str] = field(default_factory=dict)  # By name, beside the tokenizer's chat template.
    pieces: bytes = b""  # Its tokenizer.model.
    is_multimodal: bool = False  # Whether the weights are the text model within a larger one.


@dataclass(frozen=True)
class Model:
    config: ModelConfig  # Without LoRA: adapters are merged into the weights.
    weights: dict[str, Any]  # Named as `decoder.weight_shapes` names them.
    tokenizer: Tokenizer
    lineage: Lineage = field(default_factory=Lineage)
    adds_bos: bool = True  # Whether a prompt begins with config.bos_id, as every sequence does in our training.
    stop_ids: tuple[int, ...] = ()  # Tokens that end a text, beside the tokenizer's own.
    commit: str | None = None  # If it was read from the hub.
    step: int | None = None  # Of the checkpoint, if the weights were read from a run folder.
    accounts: tuple[AccountTotal, ...] = ()  # Its data's totals, when it was read from its run or exported.
    about: About = field(default_factory=About)  # Of its last run, for the statement.
    packaging: Packaging = field(default_factory=Packaging, compare=False)
    adapter: Adapter | None = field(default=None, compare=False)  # If `weights` are a base's, with this merged in.


def adds_bos_once_trained(tokenizer: Tokenizer) -> bool:
    """Plain text is trained after a start token. A chat model keeps its own rule, which its template relies on."""
    if tokenizer.profile.template and isinstance(tokenizer, JsonTokenizer):
        return bool(tokenizer.prefix())
    return True
