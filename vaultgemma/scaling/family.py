"""The models that a law is about: one set of proportions, at any width."""

import dataclasses
import math
from dataclasses import dataclass

import numpy as np

from vaultgemma.errors import InputError
from vaultgemma.model.settings import ModelConfig


@dataclass(frozen=True)
class Family:
    base: ModelConfig
    widths: tuple[int, ...]  # Those of the sweep, and their layers.
    layers: tuple[int, ...]

    @property
    def width_step(self) -> int:
        """Widths are multiples of this, so that the heads keep their size and their share of the width."""
        return self.base.width // math.gcd(self.base.width, self.base.heads // self.base.kv_heads)

    def at(self, width: int) -> ModelConfig:
        base = self.base
        if width < 1 or width % self.width_step:
            raise InputError(
                f"A width of {width} does not hold a whole number of heads, at {base.heads} for a width of "
                f"{base.width}. Choose a multiple of {self.width_step}."
            )
        heads, mlp_width = base.heads * width // base.width, max(base.mlp_width * width // base.width, 1)
        return dataclasses.replace(base, width=width, heads=heads, mlp_width=mlp_width, layers=self._layers(width))

    def _layers(self, width: int) -> int:
        """Interpolated in logarithms, and outside the sweep continued at its overall slope."""
        widths, layers, wanted = np.log(self.widths), np.log(self.layers), math.log(width)
        slope = (layers[-1] - layers[0]) / (widths[-1] - widths[0] or 1)
        outside = wanted - np.clip(wanted, widths[0], widths[-1])
        return max(round(math.exp(np.interp(wanted, widths, layers) + slope * outside)), 1)
