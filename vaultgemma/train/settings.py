"""The config of a training run. docs/configuration.md lists every key."""

import math
import re
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from vaultgemma.config import CodeName
from vaultgemma.errors import InputError, check_range
from vaultgemma.model.settings import ModelConfig, ModelSettings
from vaultgemma.privacy.lineage import EarlierData
from vaultgemma.privacy.settings import PrivacyConfig
from vaultgemma.runtime import watchdog
from vaultgemma.runtime.sharding import MeshConfig
from vaultgemma.storage import files
from vaultgemma.train.clipping import Method
from vaultgemma.train.optimizer import OptimizerConfig


@dataclass(frozen=True, kw_only=True)
class OutputConfig:
    dir: str | None = None


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    train: str | None = None
    public: str | None = None  # Trained on first, without noise. It must be declared public.
    heldout: str | None = None  # It must be declared public.
    heldout_sets: tuple[str, ...] = ()  # Each NAME=FOLDER, or a folder that goes by its own name. They are only shown.
    validation: str | None = None  # Private, and scored with noise.
    account: str | None = None  # Where the account of read-only training data is kept.
    sequences_per_unit: int = 4  # The most that a document or a user gives to one step.
    local_cache: bool | str | None = "auto"  # Or "memory", or a folder. With "auto", only data in a bucket is copied.

    def __post_init__(self) -> None:
        check_range("data.sequences_per_unit", self.sequences_per_unit, at_least=1, at_most=2**16)
        self.sets_by_name()

    def sets_by_name(self) -> dict[str, str]:
        folders: dict[str, str] = {}
        for item in self.heldout_sets:
            named = re.fullmatch(r"([^=/]*)=(.*)", item)
            name, folder = named.groups() if named else (item.rstrip("/").rpartition("/")[2], item)
            if not (folder and re.fullmatch(r"\w[\w.-]{0,63}", name)) or name in folders:
                raise InputError(
                    f"data.heldout_sets has {item!r}. Write each as NAME=FOLDER, with a name of its own that has up "
                    "to 64 letters, digits, dots, hyphens and underscores."
                )
            folders[name] = folder
        return folders


@dataclass(frozen=True, kw_only=True)
class PublicConfig:
    """The steps on data.public."""

    steps: int | None = None  # By default as many sequences as the private steps take units, up to four passes.
    batch_size: int = 64  # In sequences.
    optimizer: Literal["adamw", "sgd", "muon"] = "muon"
    learning_rate: float | None = None  # By default it follows from the width.
    weight_decay: float = 0.1
    checkpoint_every: int = 1000
    dir: str | None = None  # By default in run.dir. Runs that name one folder make the same public steps only once.

    def __post_init__(self) -> None:
        for name in ("steps", "batch_size", "checkpoint_every"):
            check_range(f"public.{name}", getattr(self, name), at_least=1, at_most=10**8 - 1)
        check_range("public.learning_rate", self.learning_rate, above=0)
        check_range("public.weight_decay", self.weight_decay, at_least=0)

    def recipe(self) -> dict[str, Any]:
        """The settings that decide the weights."""
        return {name: value for name, value in vars(self).items() if name not in ("checkpoint_every", "dir")}


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    microbatch_size: int | Literal["auto"] = "auto"  # Units at a time on each device.
    clipping: Method = "auto"
    checkpoint_every: int = 100
    keep_checkpoints: int = 3
    keep_every: int | None = None  # Checkpoints at multiples of this step are milestones, and are never deleted.
    log_every: int | None = None  # Steps between rows of curves. By default there is one at each checkpoint.
    eval_every: int | None = None  # The same for held-out losses.
    resume_from: int | None = None  # Go back to this step, once.
    spike_rise: float | None = 0.2  # The share by which the held-out loss must jump to count as a spike.
    spike_patience: int = 3  # The checkpoints that a spike has to recover in.
    max_rollbacks: int = 3
    constant_time: bool | Literal["auto"] = "auto"  # Every step does the work of a full batch of full rows.
    heldout_sequences: int | None = None  # Evaluate on this many, evenly spaced, instead of on all.
    validation_epsilon: float | None = None  # For all the run's scores on data.validation. By default the run's own.
    validation_scores: int = 4  # The most that share it.
    stop_after: int | None = None
    seed: int = 0  # Of the initial weights, which are public.
    init_from: str | None = None  # A run folder, a Hugging Face folder or a hub name, which then fixes the shape.
    earlier_data: EarlierData = "overlapping"  # Of our runs behind those weights, beside data.train.
    loss_on: Literal["all", "completions"] = "all"
    loss: CodeName | None = None  # One's own loss of one unit, as package.module:function.
    # Seconds after which the job counts as stuck, and exits to be restarted. For one host, auto is never.
    host_timeout: float = watchdog.HOST_SECONDS
    step_timeout: float | Literal["auto"] = "auto"
    work_timeout: float | Literal["auto"] = "auto"

    def __post_init__(self) -> None:
        if self.microbatch_size != "auto":
            check_range("train.microbatch_size", self.microbatch_size, at_least=1)
        for name in ("checkpoint_every", "keep_every", "log_every", "eval_every"):
            check_range(f"train.{name}", getattr(self, name), at_least=1)
        for name in ("keep_checkpoints", "heldout_sequences", "spike_patience"):
            check_range(f"train.{name}", getattr(self, name), at_least=1)
        for name in ("stop_after", "resume_from", "max_rollbacks"):
            check_range(f"train.{name}", getattr(self, name), at_least=0)
        check_range("train.host_timeout", self.host_timeout, at_least=5, at_most=watchdog.LONGEST_SILENCE)
        for name in ("step_timeout", "work_timeout"):
            if getattr(self, name) != "auto":
                check_range(f"train.{name}", getattr(self, name), at_least=5)
        check_range("train.validation_epsilon", self.validation_epsilon, at_least=1e-3, at_most=10**6)
        check_range("train.validation_scores", self.validation_scores, at_least=1, at_most=10**6)
        check_range("train.spike_rise", self.spike_rise, above=0)
        check_range("train.seed", self.seed, at_least=0, below=2**32)

    def is_milestone(self, step: int) -> bool:
        return self.keep_every is not None and step > 0 and step % self.keep_every == 0


@dataclass(frozen=True, kw_only=True)
class TrackingConfig:
    """More ways to see a run. None of them changes its weights or its ε."""

    wandb_project: str | None = None  # PROJECT or ENTITY/PROJECT.
    public_prompts: tuple[str, ...] = ()  # They are written out beside their continuations.
    sample_tokens: int = 64
    benchmarks: tuple[str, ...] = ()
    benchmark_files: str | None = None
    benchmark_rows: int | None = 1000
    milestone_seconds: float = 3600.0  # For the samples and the benchmarks of one milestone.
    profile_steps: int = 0

    def __post_init__(self) -> None:
        for name in ("sample_tokens", "benchmark_rows"):
            check_range(f"tracking.{name}", getattr(self, name), at_least=1)
        check_range("tracking.milestone_seconds", self.milestone_seconds, above=0, at_most=10**6)
        check_range("tracking.profile_steps", self.profile_steps, at_least=0, at_most=100)
        project = self.wandb_project
        if project is not None and not re.fullmatch(r"([\w.-]+/)?[^/\\#?%:]{1,128}", project):
            raise InputError(
                f"tracking.wandb_project is {project!r}; write PROJECT or ENTITY/PROJECT, without any of \\ # ? % :"
            )
        needs = {"sample_tokens": "public_prompts", "benchmark_files": "benchmarks", "benchmark_rows": "benchmarks"}
        for name, needed in needs.items():
            if getattr(self, name) != getattr(TrackingConfig, name) and not getattr(self, needed):
                raise InputError(f"tracking.{name} is of no use without tracking.{needed}. Set both, or neither.")
        if self.milestone_seconds != TrackingConfig.milestone_seconds and not self.tries_milestones:
            raise InputError("tracking.milestone_seconds is of no use without prompts or benchmarks. Leave it out.")

    @property
    def tries_milestones(self) -> bool:
        return bool(self.public_prompts or self.benchmarks)


@dataclass(frozen=True, kw_only=True)
class DebugConfig:
    """Each of these switches ends a run's guarantee for good."""

    seed: int | None = None
    raw_metrics: bool = False
    nan_check: bool = False
    profile: bool = False

    def not_private(self) -> list[str]:
        reasons = {
            "debug.seed replaced the secret, so the samples and the noise can be recomputed.": self.seed is not None,
            "debug.raw_metrics logged statistics of the training data without noise.": self.raw_metrics,
            "debug.nan_check looked at statistics of the training data without noise.": self.nan_check,
            "debug.profile traced a step on a real batch.": self.profile,
        }
        return [reason for reason, applies in reasons.items() if applies]


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    run: OutputConfig
    data: DataConfig
    model: ModelSettings
    privacy: PrivacyConfig
    public: PublicConfig = field(default_factory=PublicConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    tracking: TrackingConfig = field(default_factory=TrackingConfig)
    debug: DebugConfig = field(default_factory=DebugConfig)
    mesh: MeshConfig = field(default_factory=MeshConfig)

    def __post_init__(self) -> None:
        if not self.train.init_from:
            self.model.check_shape()

    def _check_layers(self, depths: dict[str, int]) -> None:
        """Refuse an ε that is asked for beside a switch that ends the guarantee, or on top of a config that has one.

        `depths` says how far down the chain of bases each key was set. A begun run resumes as it was, and what `dump`
        wrote is read back. debug.seed is for repeating a run at its ε, and so may have one.
        """
        switches = {f"debug.{name}": getattr(self.debug, name) for name in ("raw_metrics", "nan_check", "profile")}
        on = [key for key, is_on in (switches | {"privacy.enabled": not self.privacy.enabled}).items() if is_on]
        asked = depths.get("privacy.epsilon", math.inf)
        is_dump = asked > 0 and all(depths.get(f"debug.{name}") == asked for name in vars(self.debug))
        if self.privacy.epsilon is None or is_dump or not any(asked <= depths.get(key, 0) for key in on):
            return
        if not (self.run.dir and files.entries(files.stored_path(self.run.dir) / "ledger")):
            undo = " ".join(f"{key}={str(key == 'privacy.enabled').lower()}" for key in on)
            raise InputError(
                f"privacy.epsilon={self.privacy.epsilon:g} is asked for, but this run would NOT be private. For that "
                f"ε, set {undo}. For a run with no guarantee, leave privacy.epsilon out."
            )

    def resolved(self, **fixed: Any) -> "ResolvedConfig":
        """With the model's settings that the data or the starting weights have `fixed`."""
        sections = {section.name: getattr(self, section.name) for section in fields(RunConfig)}
        sections["model"] = self.model.resolved(**fixed)
        return ResolvedConfig(**sections)


@dataclass(frozen=True, kw_only=True)
class ResolvedConfig(RunConfig):
    """The settings that a run uses, as against those that were asked for."""

    model: ModelConfig


def check_unchanged(
    section: str, recorded: dict[str, Any], requested: dict[str, Any], advice: str = "choose another run.dir"
) -> None:
    """Refuse a resume whose settings in a section differ from those recorded, and say how to put them back."""
    if changed := [name for name, value in recorded.items() if requested[name] != value]:
        restore = " ".join(f"{section}.{name}={_as_override(recorded[name])}" for name in changed)
        raise InputError(
            f"{', '.join(f'{section}.{name}' for name in changed)} changed since this run began. "
            f"Resume with {restore}, or {advice}."
        )


def _as_override(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(str, value)) or "null"
    if isinstance(value, bool):
        return str(value).lower()
    return "null" if value is None else str(value)
