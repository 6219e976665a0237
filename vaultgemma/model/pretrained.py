"""A trained model, wherever it came from."""

from dataclasses import dataclass, field
from typing import Any

from vaultgemma.data.tokenizer import Tokenizer
from vaultgemma.model.settings import ModelConfig
from vaultgemma.privacy.about import About
from vaultgemma.privacy.lineage import Lineage
from vaultgemma.privacy.report import AccountTotal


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
