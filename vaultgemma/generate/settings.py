"""How much to generate, and how to sample it."""

from collections.abc import Sequence
from dataclasses import dataclass

from vaultgemma.errors import InputError, check_range

BATCH_SIZE = 8


@dataclass(frozen=True)
class Settings:
    max_tokens: int
    temperature: float
    top_k: int | None = None
    top_p: float | None = None
    stop: Sequence[str] = ()
    seed: int | None = None
    batch_size: int = BATCH_SIZE

    def __post_init__(self) -> None:
        check_range("--max-tokens", self.max_tokens, at_least=0)
        check_range("--temperature", self.temperature, at_least=0)
        check_range("--top-k", self.top_k, at_least=1)
        check_range("--top-p", self.top_p, above=0, at_most=1)
        check_range("--seed", self.seed, at_least=0, below=2**32)
        check_range("--batch-size", self.batch_size, at_least=1)
        if "" in self.stop_strings:
            raise InputError("--stop is empty, so nothing would be generated. Give it some text, or leave it out.")

    @property
    def stop_strings(self) -> tuple[str, ...]:
        """A lone string is one stop, and not one for each of its characters."""
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)
