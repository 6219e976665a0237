"""LoRA's weights: which are trained, and how the adapters fold into the matrices beside them."""

from typing import TypeVar

import numpy as np

from vaultgemma.model import decoder
from vaultgemma.model.settings import ModelConfig

_Array = TypeVar("_Array")


def split(config: ModelConfig, weights: dict[str, _Array]) -> tuple[dict[str, _Array], dict[str, _Array]]:
    """The trained weights and the frozen ones. With LoRA only the adapters are trained, and without it everything."""
    if not config.lora_rank:
        return dict(weights), {}
    declared = decoder.declarations(config)
    trained = {name: weight for name, weight in weights.items() if declared[name].is_adapter}
    frozen = {name: weight for name, weight in weights.items() if not declared[name].is_adapter}
    return trained, frozen


def merged(config: ModelConfig, weights: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Weights without adapters that compute the same. It pairs them by the attributes of `layers.Projection`."""
    if not config.lora_rank:
        return dict(weights)
    adapters, plain = split(config, weights)
    for name, first in adapters.items():
        if name.endswith(".lora_a.kernel"):
            projection = name.removesuffix(".lora_a.kernel")
            change = first * (config.lora_alpha / config.lora_rank) @ adapters[f"{projection}.lora_b.kernel"]
            plain[f"{projection}.kernel"] = plain[f"{projection}.kernel"] + change
    return plain
