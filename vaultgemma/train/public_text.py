"""`data.public`: the text that a run learns without noise before its private steps, and what that text must pass.

public_steps.py makes those steps.
"""

import dataclasses
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vaultgemma import hosts
from vaultgemma.checkpoints import checkpoint
from vaultgemma.checkpoints.folder import RunFolder
from vaultgemma.data import public
from vaultgemma.data.sequences import Sequences
from vaultgemma.errors import InputError
from vaultgemma.model.settings import without_unset
from vaultgemma.privacy import statement
from vaultgemma.privacy.ledger import Ledger, Plan, Start
from vaultgemma.privacy.mechanism import Mechanism, Phase
from vaultgemma.storage import files
from vaultgemma.train import origin, texts
from vaultgemma.train.optimizer import OptimizerConfig
from vaultgemma.train.settings import DebugConfig, PublicConfig, ResolvedConfig, RunConfig, check_unchanged

_log = logging.getLogger(__name__)
KEY = "data.public"
_MOST_PASSES = 4
_RATE_TIMES_WIDTH = 1.28
_FROM_TRAINED_WEIGHTS = 0.1  # Of the rate for random ones.


@dataclass(frozen=True, kw_only=True)
class PublicPart:
    """Guarantee: none of it follows from the private text, so its steps cost no privacy."""

    text: Sequences
    config: ResolvedConfig  # The run's, with the optimizer of these steps.
    mechanism: Mechanism  # With neither clipping nor noise.
    folder: Path  # Of its checkpoints. It is named by a digest of all that decides their weights.

    def steps_made(self) -> int:
        return max(map(int, checkpoint.finished(self.folder)), default=0)

    def in_words(self) -> str:
        (phase,), optimizer = self.mechanism.phases, self.config.optimizer
        return (
            f"{phase.steps:,} steps of {phase.batch_size:,} sequences on {KEY} come first, without noise: "
            f"{phase.steps * phase.batch_size / len(self.text):.3g} times that text, by {optimizer.name} at a rate of "
            f"{optimizer.learning_rate:.3g}."
        )


def find(
    config: ResolvedConfig,
    train: Sequences,
    heldout: Sequences | None,
    start: Start | None,
    begun: Ledger | None,
    folder: RunFolder,
    *,
    is_steered: bool,
) -> PublicPart | None:
    """A run's public part, checked. Every host makes this call, and it writes nothing."""
    text = hosts.together(lambda: _open(config, train, is_steered=is_steered))
    hosts.check_agreement({KEY: None if text is None else text.id})
    if begun:
        hosts.on_leader(lambda: _check_resume(text, config, begun.plan, folder))
    if text is None:
        return None
    part = hosts.together(lambda: _part(text, config, start, folder))
    if hosts.on_leader(lambda: not folder.saved()):  # Once private steps have begun, the text is read no more.
        hosts.on_leader(lambda: _check_text(text, train, heldout, start))
        hosts.on_leader(lambda: files.check_can_create(part.folder / "step", "public.dir"))
    return part


def _open(config: RunConfig, train: Sequences, *, is_steered: bool) -> Sequences | None:
    if config.data.public is None:
        if changed := [name for name, value in vars(config.public).items() if value != getattr(PublicConfig, name)]:
            raise InputError(
                f"public.{changed[0]} is set without {KEY}. Pass {KEY}=FOLDER, with text that was prepared with "
                "--public, or leave out the section public."
            )
        return None
    if not is_steered:
        raise InputError(
            f"{KEY} applies only to the command `train`. Set {KEY}=null. To begin from public text all the same, make "
            "a run with it and train.stop_after=0, and start from that run's weights."
        )
    return texts.open_like(KEY, config.data.public, train, completions_only=config.train.loss_on == "completions")


def _check_text(text: Sequences, train: Sequences, heldout: Sequences | None, start: Start | None) -> None:
    """Guarantee: steps without noise read only text that is declared public, and is not found in protected text."""
    public.check_declared(KEY, text, "it is trained on without noise")
    origin.check_not_protected(start, KEY, text, exposure="It is trained on")
    if shared := public.protected_source_sharing(text, train):
        raise InputError(
            f"{KEY} ({text.folder}) shares documents or lines with data.train ({shared.folder}). It is trained on "
            "without noise, so ε would not hold for them. Leave them out of one of the two, and prepare it again."
        )
    if heldout is not None and public.shares_text(heldout, text):
        _log.warning("data.heldout shares text with %s, so its loss will flatter the model.", KEY)


def _check_resume(text: Sequences | None, config: RunConfig, plan: Plan, folder: RunFolder) -> None:
    """Guarantee: the only public text behind a run's weights is the one that its ledger names."""
    if plan.public_ids != _ids(text):
        began = f"the {KEY} whose id is {', '.join(plan.public_ids)}" if plan.public_ids else f"{KEY}=null"
        raise InputError(f"{KEY} changed since this run began. Resume with {began}, or choose another run.dir.")
    for record in folder.records(newest=1).values() if text is not None else ():
        check_unchanged("public", record["public"], config.public.recipe())


def named_in(plan: Plan, part: PublicPart | None) -> Plan:
    """Guarantee: every report on the run's weights, or on weights that descend from them, names the text."""
    if part is None:
        return plan
    sentence = statement.public_text(part.text.folder.name, _ids(part.text))
    return dataclasses.replace(plan, public_ids=_ids(part.text), assumptions=(*plan.assumptions, sentence))


def _part(text: Sequences, config: ResolvedConfig, start: Start | None, run: RunFolder) -> PublicPart:
    """The steps that a config asks for, with its defaults filled in."""
    asked = config.public
    private_units = sum(size * steps for size, steps in config.privacy.schedule())
    steps = asked.steps or -(-min(private_units, _MOST_PASSES * len(text)) // asked.batch_size)
    step_config, mechanism = for_step(config, steps, text.unit)
    recipe: dict[str, Any] = {
        "text": text.id,
        "start": start.weights_digest if start else None,
        "model": without_unset(config.model.architecture()) | {"z_loss": config.model.z_loss},
        "optimizer": vars(step_config.optimizer),
        "steps": [steps, asked.batch_size],
        "train": [config.train.seed, config.train.loss_on],
    }
    parent = files.stored_path(asked.dir) if asked.dir else run.public
    return PublicPart(text=text, config=step_config, mechanism=mechanism, folder=parent / files.digest(recipe)[:16])


def for_step(config: ResolvedConfig, steps: int, unit: str) -> tuple[ResolvedConfig, Mechanism]:
    """What the step of a run without privacy needs in order to make these steps."""
    asked = config.public
    usual_rate = _RATE_TIMES_WIDTH / config.model.width
    if config.train.init_from and not config.model.lora_rank:
        usual_rate *= _FROM_TRAINED_WEIGHTS
    optimizer = OptimizerConfig(
        name=asked.optimizer,
        learning_rate=asked.learning_rate or usual_rate,
        warmup_steps=steps // 50,
        decay="linear",
        weight_decay=asked.weight_decay,
    )
    phase = Phase(batch_size=asked.batch_size, max_batch_size=asked.batch_size, noise_multiplier=0, steps=steps)
    mechanism = Mechanism(unit=unit, dataset_size=asked.batch_size, clip_norm=None, delta=0.5, phases=(phase,))
    return dataclasses.replace(config, optimizer=optimizer, debug=DebugConfig()), mechanism


def _ids(text: Sequences | None) -> tuple[str, ...]:
    return () if text is None else tuple(sorted(text.ids))
