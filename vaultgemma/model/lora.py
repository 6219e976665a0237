"""LoRA's weights: which are trained, and how the adapters fold into the matrices beside them."""

from typing import TypeVar

import numpy as np

from vaultgemma.model.settings import ModelConfig

_Array = TypeVar("_Array")
_A, _B = ".lora_a.kernel", ".lora_b.kernel"


def split(config: ModelConfig, weights: dict[str, _Array]) -> tuple[dict[str, _Array], dict[str, _Array]]:
    """The trained weights and the frozen ones."""
    trained = {name: weight for name, weight in weights.items() if not config.lora_rank or name.endswith((_A, _B))}
    return trained, {name: weight for name, weight in weights.items() if name not in trained}


def merged(config: ModelConfig, weights: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Weights without adapters that compute the same."""
    plain = {name: weight for name, weight in weights.items() if not name.endswith((_A, _B))}
    for matrix in [name.removesuffix(_A) for name in weights if name.endswith(_A)]:
        change = weights[matrix + _A] * (config.lora_alpha / config.lora_rank) @ weights[matrix + _B]
        plain[f"{matrix}.kernel"] = plain[f"{matrix}.kernel"] + change
    return plain
