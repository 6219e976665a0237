"""The config of an audit: that of a run, and an `audit` section. docs/audit.md lists its keys."""

from dataclasses import dataclass, field
from typing import Literal

from vaultgemma.errors import InputError, check_range
from vaultgemma.train.settings import PublicConfig, RunConfig, TrackingConfig

FEWEST_CANARIES = 50


@dataclass(frozen=True, kw_only=True)
class CanaryConfig:
    kind: Literal["gradient", "text"] = "gradient"
    canaries: int | None = None  # By default it follows from the size of the run.
    norm: float = 100.0  # Of a gradient canary, in clip norms.
    text: str | None = None  # Documents to use in place of random tokens.
    text_field: str = "text"
    mix: bool = False  # Train on data.train beside the canaries, which spends its privacy.
    dir: str | None = None  # Keeps the audit, so that it can resume.

    def __post_init__(self) -> None:
        check_range("audit.canaries", self.canaries, at_least=FEWEST_CANARIES, at_most=10**6)
        check_range("audit.norm", self.norm, above=0, at_most=10**6)
        if self.kind != "text" and (self.text or self.mix):
            raise InputError(f"audit.{'text' if self.text else 'mix'} is for text canaries. Add audit.kind=text.")
        if self.mix and not self.dir:
            raise InputError(
                "audit.mix copies data.train and spends its privacy, so the ledger must be kept. "
                "Set audit.dir to a folder that is as private as the data."
            )


@dataclass(frozen=True, kw_only=True)
class AuditConfig(RunConfig):
    audit: CanaryConfig = field(default_factory=CanaryConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tracking != TrackingConfig():
            raise InputError("An audit has no use for the section tracking. Leave it out.")
        if self.data.public is not None or self.public != PublicConfig():
            raise InputError(
                "An audit makes only private steps. Leave out data.public and the section public. To audit from the "
                "weights that they give, make the run with train.stop_after=0, and name it as train.init_from."
            )
