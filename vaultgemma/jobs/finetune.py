"""From a chat model and conversations to a private model and its adapter: prepare, choose, train and export.

finetune_plan.py makes the choices. Each stage that is done is left as it is, so the same call resumes.
"""

import contextlib
import dataclasses
import logging
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from vaultgemma import config as configs
from vaultgemma import runs
from vaultgemma.checkpoints.folder import RunFolder
from vaultgemma.data import prepare as preparation
from vaultgemma.data.account_terms import INSIDE_A_JOB
from vaultgemma.data.sequences import Sequences, read_manifest
from vaultgemma.data.sources import reading
from vaultgemma.data.sources.inputs import Inputs, find, listed
from vaultgemma.data.sources.record import ReadConfig
from vaultgemma.data.tokenizer import Tokenizer
from vaultgemma.errors import InputError, check_range, for_caller
from vaultgemma.huggingface import exporting
from vaultgemma.jobs import finetune_plan
from vaultgemma.privacy.ledger import Ledger
from vaultgemma.privacy.statement import format_delta
from vaultgemma.storage import digests, files
from vaultgemma.train import dry_run as dry_runs
from vaultgemma.train import file_times, loop, origin, texts
from vaultgemma.train.settings import RunConfig

_log = logging.getLogger(__name__)
_SEQUENCE_LENGTH = 1024
_RUN, _MODEL, _ADAPTER, _CHOICES = "run", "model", "adapter", "finetune.yaml"
_SET_OTHERWISE = {
    "run.dir": "--out",
    "data.train": "the inputs",
    "train.init_from": "the model",
    "privacy.epsilon": "--epsilon",
    "model.sequence_length": "--seq-len",
}
# What decides the weights, by section. None stands for all its keys. Any other key may differ from start to start.
_KEPT = {
    "data": ("sequences_per_unit", "public"),
    "model": ("lora_rank", "lora_alpha", "lora_targets", "document_masking", "z_loss"),
    "privacy": None,
    "optimizer": None,
    "train": ("seed", "earlier_data"),
}


@dataclass(frozen=True, kw_only=True)
class Finetuned(loop.Result):
    model: str | None  # The exported folders. None until the run has finished.
    adapter: str | None  # None without LoRA too.
    data: str  # The prepared folder, which is as private as the text.
    batch_size: int
    learning_rate: float


@dataclass(frozen=True, kw_only=True)
class Planned(dry_runs.DryRun):
    data: str
    batch_size: int
    learning_rate: float
    expected_seconds: float  # Of the steps that are left. It follows from the lengths of the text, and is private.


class _Job(NamedTuple):
    out: Path
    config: RunConfig
    seconds: float

    def summary(self) -> dict[str, Any]:
        config = self.config
        rate = config.optimizer.learning_rate
        return {"data": config.data.train, "batch_size": config.privacy.batch_size, "learning_rate": rate}


def finetune(
    model: str | Path,
    inputs: Inputs,
    out: str | Path,
    overrides: configs.Overrides = (),
    *,
    epsilon: float | None = None,
    stop: threading.Event | None = None,
    **preparing: Any,
) -> Finetuned:
    """Train LoRA adapters on the assistant's turns, and export the result. The same call resumes.

    Args:
        model: A run folder, a Hugging Face folder or a hub name, with a chat template.
        inputs: Conversations, as `prepare` takes them, or one folder that it has made of some.
        out: The folder for all that is made.
        overrides: Keys of a run's config, in place of what would be chosen.
        epsilon: The budget. Only a run with privacy.enabled=false has none.
        stop: As for `train`.
        preparing: Arguments of `prepare`, such as `user_field` and `sequence_length`. Without a `user_field`, the unit
            of privacy is one conversation, and records with other fields need `unit="document"`.
    """
    with _opened(str(model), inputs, out, overrides, epsilon, preparing) as job:
        if goes_back := job.config.train.resume_from is not None:
            dry_runs.dry_run(job.config)  # Another optimizer is stored only if the run will take it.
        if goes_back or RunFolder(job.out / _RUN).is_new():
            files.write(job.out / _CHOICES, yaml.safe_dump(_kept(job.config), sort_keys=False).encode(), replace=True)
        result = loop.train(job.config, stop=stop)
        return Finetuned(**vars(result), **_exported(job, result), **job.summary())


def dry_run(
    model: str | Path,
    inputs: Inputs,
    out: str | Path,
    overrides: configs.Overrides = (),
    *,
    epsilon: float | None = None,
    **preparing: Any,
) -> Planned:
    """What `finetune` would do. It spends nothing, and writes only the prepared data, which `finetune` then uses."""
    with _opened(str(model), inputs, out, overrides, epsilon, preparing) as job:
        return Planned(**vars(dry_runs.dry_run(job.config)), **job.summary(), expected_seconds=job.seconds)


@contextlib.contextmanager
def _opened(
    model: str,
    inputs: Inputs,
    out: str | Path,
    overrides: configs.Overrides,
    epsilon: float | None,
    preparing: dict[str, Any],
) -> Iterator[_Job]:
    """The job, with its data prepared and its choices made and announced. Its folder stays locked."""
    out, inputs = files.local_path(out), listed(inputs)
    _check_request(overrides, epsilon)
    asked = [overrides, {"privacy.epsilon": epsilon, "run.dir": out / _RUN, "train.init_from": model}]
    finetune_plan.recipe(asked)  # Refuses an ε beside a debug switch that would end the guarantee.
    _check_folder(out, inputs)
    run = RunFolder(out / _RUN)
    begun = None if run.is_new() else run.open_ledger()
    if begun:
        _check_resume(out, begun, model, asked)
    shape, tokenizer = _start(model, begun, out)

    files.make_folder(out)
    with files.claimed(out, f"Another job is fine-tuning in {out}. Stop it, or choose another --out."):
        length = min(_SEQUENCE_LENGTH, shape["context_length"])
        data = _data(inputs, out, tokenizer, length, preparing)
        asked.append({"data.train": data.folder})
        if begun and data.id != begun.plan.data_id:
            raise _other_inputs(out)
        if begun:
            config = configs.load(RunConfig, out / _CHOICES, asked)
        else:  # The number of units has its blanks. It is the declared or the padded one, which every run discloses.
            config = finetune_plan.choose(data.units, finetune_plan.cores(), asked)
        speed = finetune_plan.for_devices(config.privacy.steps)
        config = finetune_plan.recipe([_kept(config), speed, asked])
        left = config.privacy.steps - (begun.draws_spent if begun else 0)
        seconds = left * finetune_plan.step_seconds(config.resolved(**texts.fixed_by(data) | shape), data)
        _announce(config, data, seconds)
        if not begun:
            _warn_if_cut_short(config, finetune_plan.choose(data.units, None, asked))
        yield _Job(out, config, seconds)


def _check_request(overrides: configs.Overrides, epsilon: float | None) -> None:
    check_range("--epsilon", epsilon, at_least=1e-3)
    for override in configs.described(overrides):
        if (key := override.partition("=")[0]) in _SET_OTHERWISE:
            raise InputError(f"finetune takes {key} from {_SET_OTHERWISE[key]}. Leave the key out.")
    is_private = finetune_plan.recipe(overrides).privacy.enabled  # This refuses a wrong key, before any text is read.
    if is_private and epsilon is None:
        raise InputError("--epsilon is not given. Give the budget, such as 4.")
    if not is_private and epsilon is not None:
        raise InputError("--epsilon is given, but with privacy.enabled=false the run is NOT private. Leave one out.")


def _check_folder(out: Path, inputs: list[Any]) -> None:
    if out.is_file() or set(files.entries(out)) - {INSIDE_A_JOB, _RUN, _MODEL, _ADAPTER, _CHOICES, "lost+found"}:
        raise InputError(f"{out} holds files that finetune did not write. Choose another --out.")
    files.check_can_create(out / _RUN, "--out")
    for name in (_MODEL, _ADAPTER):
        if files.entries(out / name) and RunFolder(out / _RUN).is_new():
            raise InputError(f"{out / name} is not from a run in {out / _RUN}. Move it away, or choose another --out.")
    for item in inputs:
        if isinstance(item, str) and out.resolve().is_relative_to(Path(item).expanduser().resolve()):
            raise InputError(f"--out lies in the input {item}, so a resume would read it as text. Choose another.")


def _check_resume(out: Path, begun: Ledger, model: str, asked: configs.Overrides) -> None:
    start, stored = begun.plan.start, out / _CHOICES
    if start is None or not stored.is_file():
        raise InputError(
            f"{stored} is missing. If finetune began {out / _RUN}, copy that folder's config.yaml there. Otherwise "
            "choose another --out."
        )
    if model != start.source and digests.sha256(origin.read(model).weights) != start.weights_digest:
        raise InputError(f"The run in {out} began from {start.source}. Name that model, or choose another --out.")
    first, config = (configs.load(RunConfig, stored, each) for each in ({"train.init_from": model}, asked))
    before, now = (set(configs.described(_kept(each))) for each in (first, config))
    may_change = ("optimizer.",) if config.train.resume_from is not None else ()
    if changed := sorted(setting for setting in before - now if not setting.startswith(may_change)):
        began = " ".join(changed).replace("privacy.epsilon=null", "no ε").replace("privacy.epsilon=", "--epsilon ")
        raise InputError(
            f"The run in {out} began with {began} and keeps that. Resume it so, or choose another --out for a new "
            "run, which adds to what the data has spent."
        )


def _kept(config: RunConfig) -> dict[str, dict[str, Any]]:
    sections = dataclasses.asdict(config)
    return {name: {key: sections[name][key] for key in keys or sections[name]} for name, keys in _KEPT.items()}


def _start(model: str, begun: Ledger | None, out: Path) -> tuple[dict[str, Any], Tokenizer | None]:
    """The model's shape, and the tokenizer to prepare with. A resume needs neither the model's files nor the hub."""
    if begun and begun.plan.start:
        folder = out / INSIDE_A_JOB
        return begun.plan.start.model, Sequences(folder).tokenizer if _is_prepared(folder) else None
    weights = runs.read_model(model)
    return weights.config.inherited(), weights.tokenizer


def _is_prepared(item: Any) -> bool:
    """Whatever else is wrong with an input is for `prepare` to say."""
    if isinstance(item, str | Path):
        with contextlib.suppress(InputError, OSError):
            return bool(read_manifest(files.stored_path(item)))
    return False


def _data(
    inputs: list[Any], out: Path, tokenizer: Tokenizer | None, length: int, preparing: dict[str, Any]
) -> Sequences:
    if any(map(_is_prepared, inputs)):
        return _prepared_before(inputs, preparing)
    if tokenizer is None:
        raise _other_inputs(out)
    if not tokenizer.profile.template:
        raise InputError(
            "The model has no chat template. Name a chat model, whose name often ends in Instruct, or put a "
            "chat_template.jinja in its folder. For plain text, use `vaultgemma prepare` and `vaultgemma train`."
        )
    folder = out / INSIDE_A_JOB
    defaults: dict[str, Any] = {
        "sequence_length": Sequences(folder).sequence_length if _is_prepared(folder) else length,
        "unit": preparing.get("unit") or _unit(inputs, preparing),
    }
    prepared = preparation.prepare(inputs, folder, tokenizer=tokenizer, chat=True, **defaults | preparing)
    lines = [f"Conversations: {prepared.documents_kept:,} of {prepared.documents_read:,} are kept."]
    if prepared.truncated:
        lines.append(f"Truncated: {prepared.truncated:,}.")
    for title, counts in (("Dropped", prepared.dropped), ("Redacted", prepared.redactions)):
        if counts:
            lines.append(f"{title}: {', '.join(f'{name} {count:,}' for name, count in counts.items())}.")
    _log.info(" ".join(lines))
    return Sequences(folder)


def _unit(inputs: list[Any], preparing: dict[str, Any]) -> str | None:
    """None leaves it to `prepare`, which refuses records with other fields, since one may say whose they are.

    Guarantee: the only field that is passed over is an `id` that no two records share.
    """
    if preparing.get("user_field") is not None:
        return "user"
    if not all(isinstance(item, str) and Path(item).expanduser().is_file() for item in inputs):
        return None  # They may be readable only once.
    config = dataclasses.replace(ReadConfig.of(preparing.get("reading")), chat=True, user_field="id")
    with contextlib.suppress(InputError):
        ids = [record.user for source in find(inputs) for record in reading.records(source, config, only_text=True)]
        return "document" if len(set(ids)) == len(ids) else None
    return None


def _prepared_before(inputs: list[Any], preparing: dict[str, Any]) -> Sequences:
    if len(inputs) > 1:
        raise InputError("A prepared folder must be the only input. Join several with `vaultgemma mix`.")
    if preparing:
        raise InputError(f"{inputs[0]} is prepared already, so the flags for preparing text are of no use. Drop them.")
    if not (data := Sequences(inputs[0])).has_conversations:
        raise InputError(f"{inputs[0]} holds no conversations. Prepare it with --chat, or use `vaultgemma train`.")
    return data


def _other_inputs(out: Path) -> InputError:
    return InputError(
        f"The run in {out} began on other prepared data, or {out / INSIDE_A_JOB} is gone. Name or restore the folder "
        "that it began on, or choose another --out."
    )


def _announce(config: RunConfig, data: Sequences, seconds: float) -> None:
    privacy, unit = config.privacy, "conversation" if data.unit == "document" else data.unit
    claim = "NOT PRIVATE"
    if privacy.enabled:
        claim = (
            f"ε = {privacy.epsilon:g}, δ = {format_delta(privacy.delta_for(data.units, data.paddings))} for each {unit}"
        )
    passes = sum(size * steps for size, steps in privacy.schedule()) / data.units
    blanks = ", blank ones included" if data.paddings else ""
    _log.info(
        f"Plan for this run: {claim}. {privacy.steps:,} steps of {privacy.batch_size:,} {unit}s, which is "
        f"{passes:.2g} passes over {data.units:,}{blanks}. Learning rate {config.optimizer.learning_rate:g}, LoRA rank "
        f"{config.model.lora_rank}, conversations of up to {data.sequence_length:,} tokens."
    )
    if privacy.enabled and data.unit == "document":
        _log.info(
            for_caller("A person with several conversations is protected less. To protect people, pass --user-field.")
        )
    if seconds:
        _log.info("Expected time: %s, after compiling.", _in_words(seconds))


def _warn_if_cut_short(config: RunConfig, full: RunConfig) -> None:
    work, full_work = (each.privacy.batch_size * each.privacy.steps for each in (config, full))
    if work < full_work:
        _log.warning(
            f"This plan is cut short for a CPU, at a cost in quality, and ε is spent only once. The full one takes "
            f"{full_work / work:.1f} times as long: add privacy.batch_size={full.privacy.batch_size} "
            f"privacy.steps={full.privacy.steps}."
        )


def _in_words(seconds: float) -> str:
    if seconds < 90:
        return "a minute or less"
    return f"about {seconds / 60:.0f} minutes" if seconds < 2 * 3600 else f"about {seconds / 3600:,.0f} hours"


def _exported(job: _Job, result: loop.Result) -> dict[str, Any]:
    """Each folder appears whole or not at all, so one that is there is left as it is."""
    folders: dict[str, str | None] = dict.fromkeys((_MODEL, _ADAPTER))
    if not result.finished:
        return folders
    writers = {_MODEL: exporting.export} | ({_ADAPTER: exporting.export_adapter} if job.config.model.lora_rank else {})
    if missing := [name for name in writers if not files.entries(job.out / name)]:
        weights = runs.read_model(result.run_dir)
        for name in missing:
            writers[name](weights, job.out / name)
            file_times.date_as_run(job.out / name, job.out / _RUN)
    return folders | {name: str(job.out / name) for name in writers}
