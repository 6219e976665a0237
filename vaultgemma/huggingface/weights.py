"""Weights as safetensors, in one file or several, by one table of names that is read in both directions."""

import contextlib
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from vaultgemma.errors import InputError, RunError
from vaultgemma.huggingface.source import CONFIG, Source, write_json
from vaultgemma.model import decoder
from vaultgemma.model.settings import ModelConfig

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_NAMES = {
    "embedding.table": _EMBEDDING,
    "blocks.attention_norm.scale": "model.layers.{layer}.input_layernorm.weight",
    "blocks.attention.query.kernel": "model.layers.{layer}.self_attn.q_proj.weight",
    "blocks.attention.key.kernel": "model.layers.{layer}.self_attn.k_proj.weight",
    "blocks.attention.value.kernel": "model.layers.{layer}.self_attn.v_proj.weight",
    "blocks.attention.output.kernel": "model.layers.{layer}.self_attn.o_proj.weight",
    "blocks.mlp_norm.scale": "model.layers.{layer}.{mlp_norm}.weight",
    "blocks.mlp.gate.kernel": "model.layers.{layer}.mlp.gate_proj.weight",
    "blocks.mlp.up.kernel": "model.layers.{layer}.mlp.up_proj.weight",
    "blocks.mlp.down.kernel": "model.layers.{layer}.mlp.down_proj.weight",
    "final_norm.scale": "model.norm.weight",
    "head.table": _HEAD,
}
_MLP_NORM = {"gemma": "pre_feedforward_layernorm", "llama": "post_attention_layernorm"}
_DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16", "F64": "float32"}
_SHARD_NAME = re.compile(r"\w[\w.-]*\.safetensors")
_MISMATCH = f"The weights and {CONFIG} are not of one model: copy or download both again."


class _Place(NamedTuple):
    """Where one of their tensors lies among our weights."""

    name: str
    layer: int | None

    def view(self, weights: dict[str, np.ndarray]) -> np.ndarray:
        # Their matrices are [outputs, inputs], and ours the reverse.
        return weights[self.name] if self.layer is None else weights[self.name][self.layer].T


def _places(config: ModelConfig) -> dict[str, _Place]:
    return {
        theirs.format(layer=layer, mlp_norm=_MLP_NORM[config.family]): _Place(ours, layer)
        for ours, theirs in _NAMES.items()
        for layer in (range(config.layers) if ours.startswith("blocks.") else [None])
        if theirs != _HEAD or not config.tied_embeddings
    }


def read(source: Source, config: ModelConfig) -> dict[str, np.ndarray]:
    """In the stored dtype. Guarantee: only safetensors files are opened, and they hold no code."""
    with contextlib.ExitStack() as stack:
        holders = _open_all(source, stack)
        if config.layers > len(holders):
            raise InputError(f"{source.name} has {len(holders)} tensors for {config.layers} layers. {_MISMATCH}")
        places = _places(config)
        # A tied table may be stored under either name, or under both.
        if config.tied_embeddings and _HEAD in holders:
            places[_HEAD] = places[_EMBEDDING] if _EMBEDDING in holders else places.pop(_EMBEDDING)
        _check_names(source, holders.keys(), places.keys())
        shapes = {name: weight.shape for name, weight in decoder.weight_shapes(config).items()}
        dtypes = {_check_form(source, name, holders[name], place, shapes) for name, place in places.items()}
        dtype = dtypes.pop() if len(dtypes) == 1 else "float32"
        weights = {name: np.empty(shape, dtype) for name, shape in shapes.items()}
        filled = set()
        for name, place in places.items():
            tensor = holders[name].get_tensor(name).astype(dtype, copy=False)
            if not np.isfinite(tensor).all():
                raise InputError(f"{source.name}: {name} holds NaN or infinity. Use an undamaged checkpoint.")
            if place in filled and not np.array_equal(place.view(weights), tensor):
                raise InputError(
                    f"{source.name}: {_HEAD} differs from {_EMBEDDING}. Set tie_word_embeddings to false in {CONFIG}."
                )
            place.view(weights)[...] = tensor
            filled.add(place)
    return weights


def _open_all(source: Source, stack: contextlib.ExitStack) -> dict[str, Any]:
    """The open file that holds each tensor."""
    holders: dict[str, Any] = {}
    for path in _paths(source):
        try:
            holder = stack.enter_context(safetensors.safe_open(path, framework="np"))
        except (safetensors.SafetensorError, OSError) as error:
            raise InputError(
                f"{path} is truncated, damaged or not a safetensors file ({error}). Copy or download it again; in a "
                "git clone, run `git lfs pull`."
            ) from None
        if twice := holders.keys() & holder.keys():
            raise InputError(f"{source.name} has {_some(twice)} in two files. Copy or download the model again.")
        holders |= dict.fromkeys(holder.keys(), holder)
    # Older Llama checkpoints store the rotation speeds, which transformers ignores too.
    return {name: holder for name, holder in holders.items() if not name.endswith(".rotary_emb.inv_freq")}


def _paths(source: Source) -> Iterator[Path]:
    if single := source.find(_SINGLE):
        yield single
        return
    if (index := source.record(_INDEX)) is None:
        raise source.lacks(
            f"{_SINGLE} or {_INDEX}",
            "Files such as pytorch_model.bin are pickles, which can run code and are never loaded: convert them.",
        )
    shards = index.get("weight_map")
    if not isinstance(shards, dict) or not all(_SHARD_NAME.fullmatch(str(name)) for name in shards.values()):
        raise InputError(f"{source.name}/{_INDEX}: weight_map must name .safetensors files beside it. Copy it again.")
    for name in sorted(set(shards.values())):
        if (path := source.find(name)) is None:
            raise source.lacks(name, f"{_INDEX} lists it: copy or download the model again.")
        yield path


def _check_names(source: Source, found: Collection[str], wanted: Collection[str]) -> None:
    missing, extra = set(wanted) - set(found), set(found) - set(wanted)
    faults = [f"lacks {_some(missing)}"] if missing else []
    faults += [f"has {_some(extra)}, for which the model has no place"] if extra else []
    if faults:
        raise InputError(f"{source.name} {' and '.join(faults)}. {_MISMATCH}")


def _check_form(source: Source, name: str, holder: Any, place: _Place, shapes: dict[str, tuple[int, ...]]) -> str:
    """Returns the tensor's dtype."""
    header = holder.get_slice(name)
    if (dtype := header.get_dtype()) not in _DTYPES:
        raise InputError(f"{source.name}: {name} is {dtype}, and quantisation is not supported. Use the float weights.")
    wanted = list(shapes[place.name] if place.layer is None else shapes[place.name][:0:-1])
    if (shape := header.get_shape()) != wanted:
        raise InputError(f"{source.name}: {name} has the shape {shape}, and should have {wanted}. {_MISMATCH}")
    return _DTYPES[dtype]


def _some(names: Collection[str]) -> str:
    return min(names) + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def write(folder: Path, config: ModelConfig, weights: dict[str, np.ndarray], shard_bytes: int) -> None:
    """A tensor larger than `shard_bytes` gets a file of its own."""
    if unknown := weights.keys() - {place.name for place in _places(config).values()}:
        raise InputError(
            f"The model has {_some(unknown)}, for which transformers has no place, so an export would be another "
            "model. Use it from its run folder."
        )
    shards: list[dict[str, np.ndarray]] = []
    room = -1
    for name, place in _places(config).items():
        if (tensor := place.view(weights)).nbytes > room:
            shards.append({})
            room = shard_bytes
        shards[-1][name] = tensor
        room -= tensor.nbytes
    index: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else _SINGLE
        _save(folder / file, shard)
        index |= dict.fromkeys(shard, file)
    if len(shards) > 1:
        size = sum(weight.nbytes for weight in weights.values())
        write_json(folder / _INDEX, {"metadata": {"total_size": size}, "weight_map": index})


def _save(path: Path, tensors: dict[str, np.ndarray]) -> None:
    # safetensors writes an array's memory as it lies, so a transposed view would come back scrambled.
    tensors = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    try:
        safetensors.numpy.save_file(tensors, path, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise RunError(f"{path.name} could not be written ({error}). Free some space, or change --out.") from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # The library ignores the umask, and lets only the owner read.
