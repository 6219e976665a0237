"""`train.init_from`: the weights that a run starts from, and what its guarantee inherits with them."""

import contextlib
import dataclasses
import logging
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh

from vaultgemma import hosts, runs
from vaultgemma.checkpoints import origin as origins
from vaultgemma.checkpoints.folder import RunFolder
from vaultgemma.data import public, tokenizer_profile
from vaultgemma.data.sequences import Sequences
from vaultgemma.data.tokenizer import Tokenizer
from vaultgemma.errors import InputError
from vaultgemma.huggingface.source import at_commit
from vaultgemma.model import decoder
from vaultgemma.model.pretrained import Model
from vaultgemma.model.settings import RARE_SETTINGS, ModelSettings
from vaultgemma.privacy.ledger import Ledger, Start, other_silos_of
from vaultgemma.privacy.lineage import Lineage
from vaultgemma.runtime import sharding
from vaultgemma.storage import digests
from vaultgemma.train.settings import ResolvedConfig, RunConfig, TrainConfig, check_unchanged

_log = logging.getLogger(__name__)
_SIZES = ("layers", "width", "heads", "head_size", "mlp_width")  # They have no default, so any value was asked for.

Commits = dict[str, str]  # For a name on the hub, the commit that it stood for when a job began.


class Origin(NamedTuple):
    start: Start | None = None  # None for random weights.
    model: Model | None = None  # A resume takes `start` from its ledger, and reads the model only if it lost its own.

    @property
    def commits(self) -> Commits:
        return _commits(self.start) if self.start else {}


def find(
    config: RunConfig, begun: Ledger | None, data: Sequences, heldout: Sequences | None, commits: Commits | None = None
) -> Origin:
    """What a new run is to start from, or what a begun one did. `commits` are those of a job that it is part of."""
    settings, found = config.train, Origin()
    check_lora(config.model, settings.init_from)
    if begun:
        found = Origin(begun.plan.start)
        _check_same(found.start, settings)
    elif settings.init_from:
        model = read(settings.init_from, commits)
        _check_tokenizer(model, data, settings.init_from)
        _check_earlier_runs(model.lineage, data, settings)
        start = Start(
            source=settings.init_from,
            weights_digest=digests.sha256(model.weights),
            model=model.config.inherited(),
            stop_ids=[end for end in (*model.stop_ids, model.tokenizer.eos_id) if end != data.tokenizer.eos_id],
            lineage=model.lineage,
            earlier_data=settings.earlier_data,
            commit=model.commit,
        )
        found = Origin(start, model)
    if heldout is not None:
        check_not_protected(found.start, "data.heldout", heldout)
    return found


def weights(origin: Origin, settings: TrainConfig, mesh: Mesh) -> decoder.Weights:
    """The starting weights, on the devices. Guarantee: they are the very weights whose lineage the ledger holds."""
    if (start := origin.start) is None:
        return {}
    model = hosts.together(lambda: origin.model or _read_again(start, settings))
    placements = sharding.shardings(model.weights, decoder.declarations(model.config), mesh)
    return {name: sharding.placed(np.asarray(weight), placements[name]) for name, weight in model.weights.items()}


def keep(origin: Origin, settings: TrainConfig, folder: RunFolder, ledger: Ledger) -> None:
    """Before the first step, note what the run's exports will need of the starting weights."""
    if (start := origin.start) is None or ledger.draws_spent or hosts.on_leader(lambda: origins.is_noted(folder)):
        return
    model = hosts.together(lambda: origin.model or _read_again(start, settings))
    kept = runs.as_origin(settings.init_from or start.source, model, start.weights_digest)
    hosts.on_leader(lambda: origins.note(folder, ledger, kept))


def tokenizer_of(origin: Origin, data: Sequences, folder: Path) -> Tokenizer:
    """The run's. It is the data's, with the starting model's chat template where the data has none."""
    own = data.tokenizer
    if origin.start is None or own.profile.template:
        return own
    inherited = origin.model.tokenizer.profile if origin.model else tokenizer_profile.saved_in(folder)
    return own.with_profile(dataclasses.replace(inherited, eos_id=own.profile.eos_id)) if inherited.template else own


def _check_same(start: Start | None, settings: TrainConfig) -> None:
    """The weights may have moved, or gained a hub revision in their name."""
    recorded = {"init_from": start.source, "earlier_data": start.earlier_data} if start else {"init_from": None}
    if start and settings.init_from not in (None, start.source):
        with contextlib.suppress(InputError):
            _read_again(start, settings)
            del recorded["init_from"]
    check_unchanged("train", recorded, vars(settings))


def _read_again(start: Start, settings: TrainConfig) -> Model:
    model = read(settings.init_from or "", _commits(start))
    if digests.sha256(model.weights) != start.weights_digest:
        raise InputError(
            f"train.init_from ({settings.init_from}) no longer holds the weights that this run began from, and the run "
            "has no copy of them. Put those weights back, or choose another run.dir."
        )
    return model


def _commits(start: Start) -> Commits:
    return {start.source: start.commit} if start.commit else {}


def read(source: str, commits: Commits | None = None) -> Model:
    """In float32, in the host's memory. A name among the `commits` is read at its own, whatever was pushed since."""
    pinned = at_commit(source, (commits or {}).get(source))
    try:
        model = runs.read_model(pinned)
    except InputError as error:
        raise InputError(f"train.init_from: {error}") from None
    wide = {name: weight.astype(np.float32, copy=False) for name, weight in model.weights.items()}
    # Or one job's reports would have two names for the same weights.
    foreign = tuple(name.replace(pinned, source) for name in model.lineage.foreign)
    return dataclasses.replace(model, weights=wide, lineage=dataclasses.replace(model.lineage, foreign=foreign))


def check_lora(model: ModelSettings, init_from: str | None) -> None:
    if model.lora_rank and not init_from:
        raise InputError("model.lora_rank would freeze random weights. Set train.init_from, or model.lora_rank=0.")


def resolve(config: RunConfig, **fixed: Any) -> ResolvedConfig:
    """With the shape of the starting weights, if any, for timing or compiling a step without opening a run."""
    if config.train.init_from:
        fixed |= read(config.train.init_from).config.inherited()
    return config.resolved(**fixed)


def overruled(asked: ModelSettings, used: ModelSettings) -> list[str]:
    """A note on the settings that a config gives and the starting weights replace."""
    differ = [name for name in (*_SIZES, *RARE_SETTINGS) if getattr(asked, name) not in (None, getattr(used, name))]
    if asked.attention_bias and not used.attention_bias:
        differ.append("attention_bias")
    if asked.init != used.init:
        differ.append("init")
    listed = ", ".join(f"model.{name} is {getattr(used, name)} and not {getattr(asked, name)}" for name in differ)
    return [f"The weights of train.init_from bring their own shape, so {listed}."] if differ else []


def check_not_protected(
    start: Start | None, key: str, *scored: Sequences, exposure: str = "Its loss is released"
) -> None:
    """Guarantee: no loss is released, and no step is made without noise, on data that an earlier run protects."""
    if start is None or start.earlier_data == "public":
        return
    for heldout in scored:
        if any(run.data_ids & heldout.ids for run in start.lineage.protected()):
            raise InputError(
                f"{key} ({heldout.folder}) is the private data of a run behind the starting weights. {exposure} "
                f"without noise, so it must be other, public text. Prepare some, or set {key}=null."
            )


def _check_tokenizer(model: Model, data: Sequences, source: str) -> None:
    if data.tokenizer.identity != model.tokenizer.identity:
        raise InputError(
            f"data.train ({data.folder}) was prepared with another tokenizer than train.init_from's, so its ids mean "
            f"nothing to those weights. Prepare it with --tokenizer {source}."
        )


def _check_earlier_runs(lineage: Lineage, data: Sequences, settings: TrainConfig) -> None:
    """Guarantee: refuses a declaration that is plainly false, and units that cannot be composed."""
    # A mix may repeat the public text that the weights were pretrained on, beside private text that they never saw.
    private = data.ids - {source.id for source in data.sources if public.is_public(source)} or data.ids
    if private & lineage.public_ids:
        raise InputError(
            "A run behind the starting weights trained on this very data.train without noise, as its data.public, so "
            "no guarantee for it is left. Start from other weights."
        )
    if settings.earlier_data != "overlapping":
        own = private if settings.earlier_data == "public" else data.ids
        if any(own & {*run.search.validation_ids} for run in lineage.runs if run.search):
            raise InputError(
                f"train.earlier_data is {settings.earlier_data}, but the settings of the starting weights were chosen "
                "by scores on this very data.train. Set train.earlier_data=overlapping."
            )
        if any(run.data_ids & own for run in lineage.runs):
            raise InputError(
                f"train.earlier_data is {settings.earlier_data}, but the starting weights were trained on this very "
                "data.train, or on a part of it. Set train.earlier_data=overlapping."
            )
        return
    if any(run.data_ids & private for run in lineage.runs if run not in lineage.protected()):
        raise InputError(
            "A run behind the starting weights declared this very data.train public, so no guarantee for it is left. "
            "Start from other weights."
        )
    from_a_silo = [run for run in lineage.protected() if run.silo and other_silos_of(run.silo) in lineage.foreign]
    if from_a_silo and not any(data.ids <= run.data_ids for run in from_a_silo):
        raise InputError(
            "The starting weights are one silo's own. They descend from the other silos' text too, whose ε they do not "
            "record, and data.train may be that text. Start from the federation's folder or, if data.train shares "
            "nobody with any silo, declare train.earlier_data=disjoint."
        )
    for run in (sharing := lineage.sharing(data.ids)):
        if run.mechanism.unit != data.unit:
            raise InputError(
                f"A run behind the starting weights protects each {run.mechanism.unit}, and this one each {data.unit}, "
                "so their guarantees do not compose. Prepare the data with the same --unit or, if it is true, declare "
                "train.earlier_data=disjoint or train.earlier_data=public."
            )
    if data.unit == "sequence" and any(not run.data_ids & data.ids for run in sharing):
        _log.warning(
            "An earlier run cut its text into other sequences. Text that is in both runs may span several of them, "
            "and then has a weaker guarantee than the composed ε. Documents and users have no such case."
        )
    if any(run.mechanism.clip_norm is None for run in lineage.protected()):
        _log.warning(
            "The starting weights were trained without privacy, so this run has no guarantee either. If their data "
            "needs none, set train.earlier_data=public and use another run.dir."
        )
