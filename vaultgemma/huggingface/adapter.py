"""A LoRA adapter as PEFT stores it, in both directions. Whatever would make PEFT compute something else is refused."""

import dataclasses
import json
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vaultgemma.errors import InputError
from vaultgemma.huggingface import configuration, guarantee, rounding, weights
from vaultgemma.huggingface.source import ADAPTER_CONFIG, CONFIG, Source, write_json
from vaultgemma.model import decoder, families, lora
from vaultgemma.model.lora import Adapter, Base
from vaultgemma.model.pretrained import Model
from vaultgemma.model.settings import ModelConfig
from vaultgemma.privacy.lineage import Lineage

WEIGHTS = "adapter_model.safetensors"
BASE_KEY = "base_model_name_or_path"
_PARTS = {"lora_A": lora.FIRST, "lora_B": lora.SECOND}
_READ = ("peft_type", "task_type", "r", "lora_alpha", "use_rslora", "bias", "init_lora_weights", BASE_KEY, "revision")
_CHOOSING = ("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern")
# These bear only on how it was trained or is loaded. Any other key that is set asks for more than plain LoRA.
_IDLE = (
    *("auto_mapping", "peft_version", "inference_mode", "lora_dropout", "runtime_config", "megatron_core"),
    *("qalora_group_size", "eva_config", "ensure_weight_tying", "fan_in_fan_out"),
)
# The other ways to start an adapter, such as PiSSA's, also change the base each time that it is loaded.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_WITHIN = "model.language_model."  # What stands for "model." in the names of a multimodal model's text layers.
_MERGE = "Merge it with PEFT's merge_and_unload, and give the saved folder."


class Stored(NamedTuple):
    """An adapter's folder, as far as it can be read without its base."""

    source: Source
    settings: dict[str, Any]
    tensors: dict[str, np.ndarray]
    stamp: guarantee.Stamp | None  # Only our exports have one.

    @property
    def alpha(self) -> float:
        """Of plain LoRA. The rank-stabilised kind divides by the root of the rank."""
        factor = math.sqrt(self.settings["r"]) if self.settings.get("use_rslora") else 1
        return float(self.settings["lora_alpha"] * factor)

    @property
    def scale(self) -> float:
        return float(self.alpha / self.settings["r"])

    def own_lineage(self) -> Lineage | None:
        """Guarantee: once the matrices or their scale have changed, the stamp's claim no longer holds."""
        if self.stamp is None:
            return None
        return self.stamp.lineage_of(_scaled(self.tensors, self.scale), self.source.public_name)


def is_in(source: Source) -> bool:
    """Whether it holds an adapter alone. Beside whole weights, one is refused when those are read."""
    source.find(CONFIG)  # First, because on the hub it fixes the commit.
    return source.find(ADAPTER_CONFIG) is not None and not weights.are_in(source)


def read(source: Source) -> Stored:
    settings = {"r": 8, "lora_alpha": 8} | (source.record(ADAPTER_CONFIG) or {})  # PEFT's defaults.
    try:
        _check_settings(settings)
    except InputError as error:
        raise InputError(f"{source.name}/{ADAPTER_CONFIG}: {error}") from None
    stamp = guarantee.read_stamp(source, ADAPTER_CONFIG)
    if stamp and not stamp.base.keys() >= {"name", "digest", "config", "document_masking"}:
        raise source.damaged(ADAPTER_CONFIG, "names no base")
    return Stored(source, settings, weights.read_file(source, WEIGHTS), stamp)


def applied(stored: Stored, model: Model, base: Base) -> Model:
    """The float32 model with the adapter merged in. Guarantee: its lineage has the runs behind both."""
    if stored.stamp:
        _check_base(stored, stored.stamp, model, base)
    own = matrices(stored, model.config, base)
    adapted = dataclasses.replace(
        model,
        weights=lora.applied(own, stored.scale, model.weights),
        adapter=lora.stacked(model.adapter or Adapter({}, 0, base), own, stored.alpha),
        lineage=stored.own_lineage() or guarantee.changed_by(model.lineage, stored.source.public_name),
        step=None,
        commit=stored.source.commit,
    )
    if stored.stamp is None:
        return adapted
    return dataclasses.replace(
        adapted,
        config=dataclasses.replace(model.config, document_masking=stored.stamp.base["document_masking"]),
        about=stored.stamp.about,
        accounts=tuple(guarantee.read_accounts(stored.source, ADAPTER_CONFIG)),
    )


def matrices(stored: Stored, config: ModelConfig, base: Base) -> dict[str, np.ndarray]:
    """Under our names, stacked by layer. A layer that the adapter leaves out has zeros."""
    rank, left = stored.settings["r"], dict(stored.tensors)
    if base.is_multimodal:  # As transformers named these layers before 4.52.
        left = {name.replace(".language_model.model.", f".{_WITHIN}"): tensor for name, tensor in left.items()}
    shapes, found = decoder.weight_shapes(config), {}
    for module, (projection, layer) in _modules(config, base).items():
        if not _is_chosen(stored.settings, module, layer):
            continue
        _, inputs, outputs = shapes[f"{projection}.kernel"].shape
        for (theirs, ours), shape in zip(_PARTS.items(), [(rank, inputs), (outputs, rank)], strict=True):
            name = _tensor_name(module, theirs)
            if name not in left:
                raise _misfit(stored, f"lacks {name}")
            if (tensor := left.pop(name)).shape != shape:
                raise _misfit(stored, f"has {name} in the shape {list(tensor.shape)}, and not {list(shape)}")
            if projection + ours not in found:
                found[projection + ours] = np.zeros((config.layers, *shape[::-1]), np.float32)
            found[projection + ours][layer] = tensor.T
    if left:
        raise InputError(
            f"{stored.source.name}/{WEIGHTS} has {min(left)}, which is no LoRA matrix of a projection that "
            f"{ADAPTER_CONFIG} chooses in the base's blocks. If the base is the right one: {_MERGE}"
        )
    if not found:
        raise _misfit(stored, "adapts nothing")
    return found


def write(folder: Path, model: Model, adapter: Adapter, dtype: str) -> None:
    tensors, targets = {}, set()
    for module, (projection, layer) in _modules(model.config, adapter.base).items():
        if projection + lora.FIRST in adapter.weights:
            targets.add(module.rpartition(".")[2])
            for theirs, ours in _PARTS.items():
                tensors[_tensor_name(module, theirs)] = adapter.weights[projection + ours][layer].T
    tensors = rounding.narrowed(tensors, dtype)
    config = model.config
    base = {
        "name": adapter.base.name,
        "commit": adapter.base.commit,
        "digest": adapter.base.digest,
        "config": _computation(config),
        "document_masking": config.document_masking,
    }
    stamp = guarantee.stamp(model, _scaled(tensors, float(adapter.scale)), base=base)
    # A larger model's other parts have projections of the same names.
    pattern = rf".*language_model\..*\.({'|'.join(sorted(targets))})"
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        BASE_KEY: adapter.base.name,
        "revision": adapter.base.commit,
        "r": adapter.rank,
        "lora_alpha": int(adapter.alpha) if float(adapter.alpha).is_integer() else adapter.alpha,
        "lora_dropout": 0.0,
        "target_modules": pattern if adapter.base.is_multimodal else sorted(targets),
        "bias": "none",
        "inference_mode": True,
        # PEFT warns of a key of ours, and drops it when it saves. This one it keeps, and with a task_type never reads.
        guarantee.IN_ADAPTER: stamp,
    }
    write_json(folder / ADAPTER_CONFIG, settings)
    weights.save(folder / WEIGHTS, tensors)


def _modules(config: ModelConfig, base: Base) -> dict[str, tuple[str, int]]:
    """For each projection that transformers has in the blocks, our name for it and its layer."""
    declared, modules = decoder.declarations(config), {}
    for ours, theirs in families.named(config.family).tensor_names.items():
        if ours in declared and declared[ours].role == "matrix":
            for layer in range(config.layers):
                module = theirs.format(layer=layer).removesuffix(".weight")
                module = module.replace("model.", _WITHIN, 1) if base.is_multimodal else module
                modules[module] = ours.removesuffix(".kernel"), layer
    return modules


def _tensor_name(module: str, part: str) -> str:
    return f"base_model.model.{module}.{part}.weight"


def _scaled(tensors: dict[str, np.ndarray], scale: float) -> dict[str, np.ndarray]:
    """For the stamp's digests. The scale is in the names, where rounding the weights leaves it alone."""
    return {f"{name} × {scale!r}": tensor for name, tensor in tensors.items()}


def _computation(config: ModelConfig) -> dict[str, Any]:
    """The keys of config.json, but for what training an adapter may change."""
    same = dataclasses.replace(config, context_length=None, sequence_length=1, bos_id=0, document_masking=False)
    return json.loads(json.dumps(configuration.describe(same)))


def _check_base(stored: Stored, stamp: guarantee.Stamp, model: Model, base: Base) -> None:
    """Guarantee: the stamp's lineage is true only of the base that the adapter was trained on."""
    now, then = _computation(model.config), stamp.base["config"]
    differing = [key for key in then if now.get(key, then[key]) != then[key]]
    if base.digest != stamp.base["digest"]:
        fault = "its weights differ (as they do once rounded to a narrower dtype)"
    elif differing:
        fault = f"{differing[0]} is {json.dumps(now[differing[0]])}, and was {json.dumps(then[differing[0]])}"
    elif {run.run_id for run in model.lineage.runs} - {run.run_id for run in stamp.lineage.runs}:
        fault = "runs lie behind it that the adapter's guarantee leaves out"
    else:
        return
    raise InputError(
        f"{base.path or base.name} is not the base that {stored.source.name} was trained on: {fault}. "
        f"Set {BASE_KEY} in its {ADAPTER_CONFIG} to that model."
    )


def _is_chosen(settings: dict[str, Any], module: str, layer: int) -> bool:
    """As PEFT decides it. It passes over a stored matrix that is not chosen, and makes up one that is not stored."""
    targets, layers = settings["target_modules"], settings.get("layers_to_transform")
    if _matches(settings.get("exclude_modules") or [], module):
        return False
    if isinstance(targets, str):
        return targets.lower() == "all-linear" or _matches(targets, module)
    is_in_layers = layers in (None, []) or layer in (layers if isinstance(layers, list) else [layers])
    return module in targets or (_matches(targets, module) and is_in_layers)


def _matches(names: str | list[str], module: str) -> bool:
    if isinstance(names, str):
        return re.fullmatch(names, module) is not None
    return any(module == name or module.endswith(f".{name}") for name in names)


def _check_settings(settings: dict[str, Any]) -> None:
    def require(key: str, is_met: bool, fix: str) -> None:
        if not is_met:
            raise InputError(f"{key} is {json.dumps(settings.get(key))[:120]}{fix}")

    more = f", and only plain LoRA of a language model is supported. {_MERGE}"
    require("peft_type", settings.get("peft_type") == "LORA", more)
    require("task_type", settings.get("task_type") in (None, "CAUSAL_LM"), more)
    require("bias", settings.get("bias", "none") == "none", more)
    require("init_lora_weights", settings.get("init_lora_weights", True) in _PLAIN_STARTS, more)
    require("layers_pattern", settings.get("layers_pattern") in (None, "", [], "layers", ["layers"]), more)
    for key, value in settings.items():
        require(key, key in (*_READ, *_CHOOSING, *_IDLE) or not value, more)
    rank, alpha = settings["r"], settings["lora_alpha"]
    require("r", type(rank) is int and 0 < rank < 2**31, "; set it to a whole number of at least 1.")
    require("lora_alpha", type(alpha) in (int, float) and 0 < alpha < 2**31, "; set it to a positive number.")
    for key in (BASE_KEY, "revision"):
        require(key, isinstance(settings.get(key), str | None), "; set it to a name.")
    fix = "; set it to a list of names, or to a regular expression."
    require("target_modules", _are_names(settings.get("target_modules")), fix)
    require("exclude_modules", _are_names(settings.get("exclude_modules") or []), fix)


def _are_names(value: Any) -> bool:
    if isinstance(value, list):
        return all(isinstance(name, str) for name in value)
    try:
        re.compile(value)
    except (re.error, TypeError):
        return False
    return True


def _misfit(stored: Stored, fault: str) -> InputError:
    return InputError(
        f"{stored.source.name}/{WEIGHTS} {fault}. It does not fit its base, or its {ADAPTER_CONFIG}: check "
        f"{BASE_KEY} there, or copy both files again."
    )
