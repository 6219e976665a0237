"""The configs of a server, of a silo, and of both on one machine. docs/configuration.md lists every key."""

import logging
import re
from dataclasses import dataclass, field
from typing import Any, Literal

from vaultgemma.errors import InputError, check_range
from vaultgemma.model.settings import ModelSettings
from vaultgemma.privacy.options.terms import SharedNoise
from vaultgemma.privacy.settings import PrivacyConfig
from vaultgemma.storage import files
from vaultgemma.train.optimizer import OptimizerConfig
from vaultgemma.train.settings import OutputConfig, RunConfig

_log = logging.getLogger(__name__)
Algorithm = Literal["fednova", "fednova_noise", "fedavg"]
Compression = Literal["none", "int8", "topk"]
LONGEST_SECONDS = 1e9  # A much longer wait overflows the system's clock.
MOST_LOCAL_STEPS = 10**6
MOST_PHASES = 16  # Of a silo. The server's accountant follows them all.
_LOCAL_STEP = 0.1  # A plain step's default rate times the clip norm, which is the most that the text moves the weights.
_UNSHARED = "a silo's own weights would carry a draw that has only a part of the noise"
_OWN_WEIGHT = "a silo's weight in the sum follows from its own batch size and noise"
# The keys of the section `federation` that set its optimizer, under their names in the section `optimizer`.
_AS_IN_A_RUN = {
    "name": "optimizer",
    "learning_rate": "learning_rate",
    "warmup_steps": "warmup_rounds",
    "momentum": "momentum",
    "decay": "decay",
    "final_fraction": "final_fraction",
    "beta2": "beta2",
    "epsilon": "adam_epsilon",
    "weight_decay": "weight_decay",
    "subtract_noise": "subtract_noise",
    "noise_floor": "noise_floor",
    "average": "average",
}


@dataclass(frozen=True, kw_only=True)
class _Trust:
    """The terms of shared noise, which the server and each silo give in their own sections `federation`."""

    honest_silos: int | None = None  # Set, each silo adds 1/√ of so many of the noise.
    dishonest_silos: int | None = None  # At most. By default all the others.

    def __post_init__(self) -> None:
        check_range("federation.honest_silos", self.honest_silos, at_least=1)
        check_range("federation.dishonest_silos", self.dishonest_silos, at_least=0)
        if self.dishonest_silos is not None and self.honest_silos is None:
            raise InputError("federation.dishonest_silos is of no use without federation.honest_silos. Set both.")

    def terms(self, silos: int) -> SharedNoise | None:
        """Among so many silos, whose keys will give the id. Guarantee: a sum has enough without the dishonest."""
        if self.honest_silos is None:
            return None
        fewest = max(self.honest_silos + (self.dishonest_silos or 0), 2)
        if fewest > silos:
            raise InputError(
                f"A sum needs {fewest} silos, as many as federation.honest_silos and federation.dishonest_silos "
                f"together and at least 2, and the federation has {silos}. Lower them, or add silos."
            )
        least_cohort = silos if self.dishonest_silos is None else fewest
        return SharedNoise(honest_silos=self.honest_silos, least_cohort=least_cohort, silos=silos, id="")


@dataclass(frozen=True, kw_only=True)
class SharingConfig(_Trust):
    """A silo's section `federation`, by which it opts in to shared noise."""

    identity_key: str | None = None  # The file of its own.
    identities: tuple[str, ...] = ()  # NAME=KEY, for every silo.

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.identity_key or self.identities) and self.honest_silos is None:
            raise InputError(
                "federation.identity_key and federation.identities are of no use without federation.honest_silos. "
                "Set that, or remove them."
            )


@dataclass(frozen=True, kw_only=True)
class FederationConfig(_Trust):
    """The server's choices. None of them can change a silo's guarantee."""

    rounds: int
    stop_after: int | None = None
    algorithm: Algorithm = "fednova"
    participants: int | None = None  # Silos asked in a round; all by default.
    quorum: int | None = None  # Updates that a round needs; by default from over half of the silos asked.

    weighting: Literal["noise", "size"] | None = None  # By default noise with an optimizer, and otherwise size.
    scored_sequences: int | None = None  # Held-out ones, after each round but the last.

    # With an optimizer, the silos make plain SGD steps, and these keys default as in the section `optimizer`.
    optimizer: Literal["adamw", "sgd", "muon"] | None = None
    learning_rate: float | None = None  # Without an optimizer, 1.
    warmup_rounds: int = 0
    momentum: float | None = None  # Without an optimizer, 0.
    nesterov: bool = True
    decay: Literal["cosine", "linear", "none"] | None = None
    final_fraction: float | None = None
    beta2: float | None = None
    adam_epsilon: float | None = None
    weight_decay: float | None = None
    subtract_noise: bool | None = None
    noise_floor: float | None = None
    average: float | None = None

    compression: Compression = "none"
    topk_fraction: float = 0.03
    personal: str | None = None
    secure_aggregation: bool = False
    max_scale: float = 10.0  # Times the norm that a silo's plan leads one to expect.

    buffer: int | None = None  # Set, rounds are asynchronous, and each takes the next so many updates.
    staleness_exponent: float = 0.5
    max_staleness: int = 10

    piece_bytes: int = 2**24
    timeout_seconds: float = 3600.0
    patience_seconds: float = 120.0
    resend_seconds: float = 120.0
    retries: int = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("rounds", "participants", "quorum", "buffer", "max_scale", "scored_sequences"):
            check_range(f"federation.{name}", getattr(self, name), at_least=1)
        for name in ("stop_after", "warmup_rounds", "staleness_exponent", "max_staleness", "retries"):
            check_range(f"federation.{name}", getattr(self, name), at_least=0)
        for name in ("timeout_seconds", "resend_seconds"):
            check_range(f"federation.{name}", getattr(self, name), above=0, at_most=LONGEST_SECONDS)
        check_range("federation.learning_rate", self.learning_rate, above=0)
        check_range("federation.patience_seconds", self.patience_seconds, at_least=0, at_most=LONGEST_SECONDS)
        check_range("federation.momentum", self.momentum, at_least=0, below=1)
        check_range("federation.topk_fraction", self.topk_fraction, above=0, at_most=1)
        check_range("federation.piece_bytes", self.piece_bytes, at_least=1024, at_most=2**30)
        check_range("federation.quorum", self.quorum, at_most=self.participants)
        self._check_optimizer()
        if self.buffer and (self.participants or self.quorum):
            raise InputError(
                "With federation.buffer every silo trains all the time, and a round ends when the buffer is full. "
                "Set federation.participants=null and federation.quorum=null."
            )
        if self.honest_silos:
            self._check_sharing()
        if self.secure_aggregation:
            self._check_secure()

    @property
    def weighs_by_noise(self) -> bool:
        return self.weighting == "noise" if self.weighting else self.optimizer is not None

    def optimizer_settings(self) -> OptimizerConfig | None:
        """As a single run would have them."""
        if self.optimizer is None:
            return None
        given = {name: getattr(self, key) for name, key in _AS_IN_A_RUN.items() if getattr(self, key) is not None}
        try:
            return OptimizerConfig(**given)
        except InputError as error:
            text = re.sub(r"\boptimizer\.(\w+)", lambda found: f"federation.{_AS_IN_A_RUN[found[1]]}", str(error))
            raise InputError(text) from None

    def _check_optimizer(self) -> None:
        if self.optimizer_settings() is None:
            for key in _AS_IN_A_RUN.values():
                if getattr(self, key) is not None and key not in ("learning_rate", "warmup_rounds", "momentum"):
                    raise InputError(
                        f"federation.{key} is of no use without federation.optimizer. Set that, or "
                        f"federation.{key}=null."
                    )
        elif not self.nesterov:
            raise InputError("federation.nesterov does not apply to federation.optimizer. Leave it out.")
        elif self.algorithm == "fednova_noise":
            raise InputError(
                "federation.algorithm=fednova_noise is for silos with Adam, and under federation.optimizer they have "
                "SGD. Set it to fednova."
            )

    def _check_sharing(self) -> None:
        _refuse_beside_sharing(
            {
                "federation.secure_aggregation=true": (not self.secure_aggregation, "only a sum has all the noise"),
                "a federation.optimizer": (not self.optimizer, "the silos send gradients"),
                "federation.personal=null": (bool(self.personal), _UNSHARED),
                "federation.algorithm=fednova": (self.algorithm != "fednova", _OWN_WEIGHT),
                "federation.weighting=null": (self.weighting == "size", _OWN_WEIGHT),
            }
        )

    def _check_secure(self) -> None:
        obstacles = {
            "compression=none": (self.compression != "none", "masks cancel only in whole vectors on one scale"),
            "buffer=null": (self.buffer is not None, "masks need a cohort that is known in advance"),
            "quorum=2 or more": (self.quorum == 1, "the sum of one update is that update"),
            "participants=2 or more": (self.participants == 1, "the sum of one update is that update"),
        }
        for fix, (applies, reason) in obstacles.items():
            if applies:
                raise InputError(f"federation.secure_aggregation needs federation.{fix}, because {reason}.")


@dataclass(frozen=True, kw_only=True)
class OwnConfig:
    """The section `silo`: what a silo has beyond the settings of a run."""

    name: str
    rounds: int | None = None  # That the budget is to last for.
    local_steps: int | Literal["auto"] = 1  # Unless it is set, the silo's optimizer defaults to plain SGD.
    epochs: float | None = None  # Passes over its text. They set privacy.batch_size, or the steps that are "auto".
    round_seconds: float | None = None  # Replies leave at multiples of this. "auto" steps fit into one.
    size: int | None = None  # Declared, for its weight in the average. By default the number of units.
    personal: str | None = None  # Patterns of weights' names, with commas between. Those weights never leave.

    def __post_init__(self) -> None:
        check_name(self.name)
        check_range("silo.rounds", self.rounds, at_least=1)
        check_range("silo.round_seconds", self.round_seconds, above=0, at_most=LONGEST_SECONDS)
        check_range("silo.epochs", self.epochs, above=0, at_most=10**8)
        check_range("silo.size", self.size, at_least=1, at_most=2**50)
        if self.local_steps != "auto":
            check_range("silo.local_steps", self.local_steps, at_least=1, at_most=MOST_LOCAL_STEPS)
        elif self.epochs is not None and self.rounds is None:
            raise InputError("silo.local_steps is auto, and spreads silo.epochs over the rounds. Set silo.rounds.")
        elif self.epochs is None and self.round_seconds is None:
            raise InputError(
                "silo.local_steps is auto. Set silo.round_seconds to the time that its steps may take, or silo.epochs."
            )


@dataclass(frozen=True, kw_only=True)
class SiloPrivacyConfig(PrivacyConfig):
    steps: int | None = None  # type: ignore[assignment]  # By default silo.rounds times its local steps.
    batch_size: int | None = None  # type: ignore[assignment]  # By default what silo.epochs comes to.

    @property
    def largest_batch_size(self) -> int:
        return max((self.batch_size or 1, *self.early_batch_sizes))


@dataclass(frozen=True, kw_only=True)
class SiloConfig(RunConfig):
    """All that decides a silo's guarantee."""

    privacy: SiloPrivacyConfig
    silo: OwnConfig
    federation: SharingConfig = field(default_factory=SharingConfig)

    def __post_init__(self) -> None:
        if self.privacy.steps is None and self.silo.rounds is None:
            raise InputError("The silo's budget has no length. Set silo.rounds, or privacy.steps.")
        gives_batch = self.silo.epochs is not None and self.silo.local_steps != "auto"
        if self.privacy.batch_size is None and not gives_batch:
            raise InputError("privacy.batch_size is not set. Set it, or silo.epochs with a number of silo.local_steps.")
        if self.privacy.batch_size is not None and gives_batch:
            raise InputError(
                "silo.epochs has nothing left to set. Set privacy.batch_size=null to have it choose the batch, "
                "silo.local_steps=auto to have it choose the steps, or silo.epochs=null."
            )
        if self.train.stop_after is not None:
            raise InputError("train.stop_after would cut a round short. Unset it, and use federation.stop_after.")
        if self.tracking.tries_milestones:
            raise InputError(
                "A silo's checkpoints are not the federation's model, so it makes no samples or benchmarks. Set "
                "tracking.public_prompts=null and tracking.benchmarks=null."
            )
        if self.optimizer.average:
            raise InputError(
                "A silo sends its last weights, so their average would go unused. Set optimizer.average=0, and see "
                "federation.average."
            )
        check_range("the number of privacy.early_steps", len(self.privacy.early_steps), below=MOST_PHASES)
        if self.federation.honest_silos:
            self._check_sharing()

    def _check_sharing(self) -> None:
        """Guarantee: a round is one step, and nothing of its draw lasts into the next."""
        own = self.optimizer
        is_plain = own.name == "sgd" and not (own.momentum or own.weight_decay or own.proximal)
        _refuse_beside_sharing(
            {
                "silo.local_steps=1": (self.silo.local_steps != 1, _UNSHARED),
                "the section optimizer left out": (not is_plain, "the optimizer is the server's"),
                "silo.personal=null": (bool(self.silo.personal), _UNSHARED),
                "silo.size=null": (bool(self.silo.size), _OWN_WEIGHT),
            }
        )

    @staticmethod
    def _implied(values: dict[str, Any]) -> dict[str, Any]:
        has_own_optimizer = "silo.local_steps" in values and not values.get("federation.honest_silos")
        return {} if has_own_optimizer else _plain_sgd(values)


@dataclass(frozen=True, kw_only=True)
class Member:
    """What the server has agreed with a silo. It takes the silo's word for whatever is unset."""

    size: int | None = None
    local_steps: int | None = None

    def __post_init__(self) -> None:
        check_range("size", self.size, at_least=1, at_most=2**50)
        check_range("local_steps", self.local_steps, at_least=1)


@dataclass(frozen=True, kw_only=True)
class PublicDataConfig:
    heldout: str | None = None
    tokenizer: str | None = None  # Needed only if neither the held-out data nor the starting weights bring one.


@dataclass(frozen=True, kw_only=True)
class StartConfig:
    init_from: str | None = None
    seed: int = 0
    microbatch_size: int | Literal["auto"] = "auto"
    heldout_sequences: int | None = None

    def __post_init__(self) -> None:
        check_range("train.seed", self.seed, at_least=0, below=2**32)
        check_range("train.heldout_sequences", self.heldout_sequences, at_least=1)
        if self.microbatch_size != "auto":
            check_range("train.microbatch_size", self.microbatch_size, at_least=1)


@dataclass(frozen=True, kw_only=True)
class _Federation:
    run: OutputConfig
    data: PublicDataConfig
    model: ModelSettings
    federation: FederationConfig
    train: StartConfig = field(default_factory=StartConfig)
    silos: dict[str, Any]

    def __post_init__(self) -> None:
        if not self.run.dir:
            raise InputError("run.dir is not set. Pass run.dir=FOLDER.")
        if not self.train.init_from:
            self.model.check_shape()
        if not self.silos:
            raise InputError("The config has no silos. Add a section silos.NAME for each.")
        for name in self.silos:
            check_name(name)
        for name in ("participants", "quorum", "buffer"):
            check_range(f"federation.{name}", getattr(self.federation, name), at_most=len(self.silos))
        if self.federation.secure_aggregation and len(self.silos) < 2:
            raise InputError("federation.secure_aggregation needs two silos or more. Add one, or set it to false.")
        if terms := self.federation.terms(len(self.silos)):
            for name in ("participants", "quorum"):
                is_too_few = (getattr(self.federation, name) or terms.least_cohort) < terms.least_cohort
                fix = f"federation.{name}={terms.least_cohort} or more"
                _refuse_beside_sharing({fix: (is_too_few, "no silo joins a smaller sum")})


@dataclass(frozen=True, kw_only=True)
class ServerConfig(_Federation):
    silos: dict[str, Member]

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, member in self.silos.items() if self.federation.honest_silos else ():
            _refuse_beside_sharing(
                {
                    f"silos.{name}.size=null": (bool(member.size), _OWN_WEIGHT),
                    f"silos.{name}.local_steps=1": (member.local_steps not in (None, 1), _UNSHARED),
                }
            )


@dataclass(frozen=True, kw_only=True)
class LocalConfig(_Federation):
    """A server's config in which each section silos.NAME is a silo's, and the top-level keys are their defaults."""

    silos: dict[str, SiloConfig]

    _more_keys = SiloConfig

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, silo in self.silos.items():
            if self.federation.optimizer and silo.optimizer.name != "sgd":
                raise InputError(
                    f"Under federation.optimizer silos make SGD steps, and the silo {name} has optimizer.name="
                    f"{silo.optimizer.name}. Leave that out, and set the server's with federation.optimizer and "
                    "federation.learning_rate."
                )

    def _check_layers(self, depths: dict[str, int]) -> None:
        for name, silo in self.silos.items():
            section = f"silos.{name}."
            own = {key.removeprefix(section): depth for key, depth in depths.items() if key.startswith(section)}
            silo._check_layers(depths | own)
        is_one_step = all(silo.silo.local_steps == 1 for silo in self.silos.values())
        is_asked = depths.get("optimizer.learning_rate") == 0 and "federation.optimizer" in depths
        if self.federation.optimizer and is_one_step and is_asked:
            _log.warning("With one local step optimizer.learning_rate cancels out. Set federation.learning_rate.")

    @staticmethod
    def _began_earlier(values: dict[str, Any]) -> bool:
        """A federation cannot gain an optimizer. If it has begun without, then so did any shipped config behind it."""
        if not (values.get("federation.optimizer") and values.get("run.dir")):
            return False
        from vaultgemma.checkpoints import federation  # Late: no other config needs Orbax.

        return federation.began_without_optimizer(files.local_path(values["run.dir"]))

    @staticmethod
    def _implied(values: dict[str, Any]) -> dict[str, Any]:
        implied, moved = _servers_optimizer(values)
        names = values["silos"]
        defaults = {"silo.personal": values.get("federation.personal")}
        rounds, participants = values.get("federation.rounds", 1), values.get("federation.participants")
        defaults["silo.rounds"] = rounds_for_each(rounds, participants, len(names))
        defaults |= {key: value for key, value in values.items() if not key.startswith("silos") and key not in moved}
        for name in names:
            own = defaults | {"silo.name": name, "run.dir": f"{values.get('run.dir')}/silos/{name}"}
            if (implied | values).get("federation.optimizer"):
                section = f"silos.{name}."
                given = {key.removeprefix(section): value for key, value in values.items() if key.startswith(section)}
                own = _plain_sgd(own | given) | own
            implied |= {f"silos.{name}.{key}": value for key, value in own.items()}
        return implied


def _refuse_beside_sharing(obstacles: dict[str, tuple[bool, str]]) -> None:
    for fix, (applies, reason) in obstacles.items():
        if applies:
            raise InputError(f"federation.honest_silos needs {fix}, because {reason}.")


def _plain_sgd(values: dict[str, Any]) -> dict[str, Any]:
    """The defaults for a silo with these settings, when the optimizer is the server's."""
    if values.get("optimizer.name", "sgd") != "sgd":
        return {}
    clip_norm = values.get("privacy.clip_norm", PrivacyConfig.clip_norm)
    rate = _LOCAL_STEP / clip_norm if clip_norm > 0 else 1.0  # A wrong one is refused elsewhere, under its own name.
    settings = {"name": "sgd", "momentum": 0.0, "decay": "none", "learning_rate": rate}
    return {f"optimizer.{name}": value for name, value in settings.items()}


def _servers_optimizer(values: dict[str, Any]) -> tuple[dict[str, Any], set[str]]:
    """Where a config names no local steps, a round is a step of a single run, and the section `optimizer` the server's.

    Returns what that implies for the section `federation`, and the keys that have gone there.
    """
    names_steps = any(key.endswith("silo.local_steps") for key in values) and not values.get("federation.honest_silos")
    if "federation.optimizer" in values or names_steps:
        return {}, set()
    implied: dict[str, Any] = {"federation.optimizer": OptimizerConfig.name}
    keys = {f"optimizer.{name}": f"federation.{key}" for name, key in _AS_IN_A_RUN.items()}
    moved = {key for key in values if key.startswith("optimizer.")}
    for key in sorted(moved):
        if key not in keys:
            raise InputError(f"With no silo.local_steps the optimizer is the server's, which has no {key}. Remove it.")
        if keys[key] in values:
            raise InputError(f"With no silo.local_steps, {key} and {keys[key]} are one setting. Remove one of them.")
        implied[keys[key]] = values[key]
    return implied, moved


def rounds_for_each(rounds: int, participants: int | None, silos: int) -> int:
    """The server asks the silos in turn. A wrong number here is refused elsewhere, under its own name."""
    requests = rounds * (participants or silos)
    rounded_up = -(-requests // max(silos, 1))
    return max(rounded_up, 1)


def check_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):
        raise InputError(f"{name!r} cannot be a silo's name. Use up to 64 letters, digits, hyphens and underscores.")
