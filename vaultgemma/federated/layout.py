"""The weights that silos share, as one vector in the order of their names."""

import fnmatch
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from vaultgemma.errors import InputError
from vaultgemma.model import decoder, lora
from vaultgemma.model.settings import ModelConfig
from vaultgemma.storage import files


class Layout:
    def __init__(self, model: ModelConfig, personal: str | None, setting: str) -> None:
        """Frozen weights are left out, and those that match `personal`, which came from the key `setting`."""
        trained, _ = lora.split(model, decoder.weight_shapes(model))
        self.shapes = {name: list(trained[name].shape) for name in sorted(trained)}
        for pattern in personal.split(",") if personal else ():
            if not (matches := fnmatch.filter(trained, pattern.strip())):
                raise InputError(f"{setting}: {pattern!r} matches none of {', '.join(sorted(trained))}.")
            self.shapes = {name: shape for name, shape in self.shapes.items() if name not in matches}
        if not self.shapes:
            raise InputError(f"{setting} matches every weight that trains, so none is left to share. Narrow it.")
        self.size = sum(map(math.prod, self.shapes.values()))
        self.digest = files.digest(self.shapes)

    def flat(self, weights: Mapping[str, Any]) -> np.ndarray:
        vector = np.empty(self.size, "<f4")
        for name, part in self.named(vector).items():
            part[...] = weights[name]
        return vector

    def named(self, vector: np.ndarray) -> dict[str, np.ndarray]:
        """Views of the vector."""
        parts = np.split(vector, np.cumsum([math.prod(shape) for shape in self.shapes.values()])[:-1])
        return {name: part.reshape(shape) for (name, shape), part in zip(self.shapes.items(), parts, strict=True)}

    def identity(self, model: ModelConfig, tokenizer: str, start: str | None) -> dict[str, Any]:
        """What the server and the silos must agree on, each under the words that name it to a user."""
        ignored = ("sequence_length", "context_length")
        shape = {f"model.{name}": value for name, value in model.architecture().items() if name not in ignored}
        return shape | {"the tokenizer": tokenizer, "train.init_from": start, "the shared weights": self.shapes}
