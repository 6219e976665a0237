"""What a weight is for, and what its axes mean.

A layer declares both where it makes the weight, and `decoder.declarations` collects them. Sharding, weight decay, Muon,
LoRA and book-keeping read them, so a new weight needs no entry in any of those.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

Role = Literal[
    "table",  # One row for each token of the vocabulary.
    "matrix",  # Multiplies its input. Its last two axes are its inputs and its outputs.
    "scale",  # Multiplies the output of a norm, value by value.
    "bias",  # Is added to the output of a matrix.
]

Axis = Literal[
    "layers",  # The weights of all the blocks are stacked along their first axis.
    "vocabulary",
    "width",  # Of the hidden state that runs from block to block.
    "heads",  # The values of all the query heads, end to end.
    "kv_heads",  # The same for the key-value heads.
    "head_size",  # The values of one attention head.
    "mlp",
    "rank",  # Between the two matrices of a LoRA adapter.
]


@dataclass(frozen=True)
class Declaration:
    role: Role
    axes: tuple[Axis, ...]
    is_adapter: bool = False  # Whether it is part of a LoRA adapter.

    @property
    def is_vector(self) -> bool:
        """Whether it has one axis in each layer, where a table or a matrix has two."""
        return self.role in ("scale", "bias")


Declarations = Mapping[str, Declaration]  # By the weight's name.
