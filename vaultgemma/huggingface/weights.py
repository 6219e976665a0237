"""Weights as safetensors, in one file or several, under the names that the model's family gives them."""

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
from vaultgemma.model import decoder, families
from vaultgemma.model.settings import ModelConfig

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16", "F64": "float32"}
_SHARD_NAME = re.compile(r"\w[\w.-]*\.safetensors")
_PICKLES = "Files such as pytorch_model.bin are pickles, which can run code and are never loaded: convert them."
_MISMATCH = f"The weights and {CONFIG} are not of one model: copy or download both again."


class _Place(NamedTuple):
    """Where one of their tensors lies among our weights."""

    name: str
    layer: int | None
    is_transposed: bool  # Their matrices are [outputs, inputs], and ours the reverse.

    def view(self, weights: dict[str, np.ndarray]) -> np.ndarray:
        tensor = weights[self.name] if self.layer is None else weights[self.name][self.layer]
        return tensor.T if self.is_transposed else tensor

    def their_shape(self, ours: tuple[int, ...]) -> list[int]:
        shape = list(ours if self.layer is None else ours[1:])
        return shape[::-1] if self.is_transposed else shape


class _Holder(NamedTuple):
    """The open file that holds a tensor, and its name there."""

    file: Any
    name: str


def _places(config: ModelConfig) -> dict[str, _Place]:
    """By the name of each tensor that transformers stores for this model."""
    declared = decoder.declarations(config)
    places = {}
    for ours, theirs in families.named(config.family).tensor_names.items():
        if ours not in declared:  # Such as the head, if the embeddings are tied.
            continue
        layers = range(config.layers) if "layers" in declared[ours].axes else [None]
        for layer in layers:
            places[theirs.format(layer=layer)] = _Place(ours, layer, is_transposed=declared[ours].role == "matrix")
    return places


def read(source: Source, config: ModelConfig) -> dict[str, np.ndarray]:
    """Our weights, in the stored dtype. Only safetensors files are opened, and they hold no code."""
    names = families.named(config.family).tensor_names
    embedding, head = names["embedding.table"], names["head.table"]
    with contextlib.ExitStack() as stack:
        holders = _open_all(source, stack, families.named(config.family).multimodal)
        if config.layers > len(holders):
            raise InputError(f"{source.name} has {len(holders)} tensors for {config.layers} layers. {_MISMATCH}")
        shapes = {name: weight.shape for name, weight in decoder.weight_shapes(config).items()}
        # Such a weight would be left as whatever its memory held.
        if unnamed := shapes.keys() - names.keys():
            raise ValueError(f"The tensor_names of the family {config.family} lack {_some(unnamed)}.")
        places = _places(config)
        # A tied table may be stored under either name, or under both.
        if config.tied_embeddings and head in holders:
            places[head] = places[embedding]
            if embedding not in holders:
                del places[embedding]
        _check_names(source, holders.keys(), places.keys())
        dtypes = {_checked_dtype(source, name, holders[name], place, shapes) for name, place in places.items()}
        dtype = dtypes.pop() if len(dtypes) == 1 else "float32"

        weights = {name: np.empty(shape, dtype) for name, shape in shapes.items()}
        filled = set()
        for name, place in places.items():
            tensor = holders[name].file.get_tensor(holders[name].name).astype(dtype, copy=False)
            if not np.isfinite(tensor).all():
                raise InputError(f"{source.name}: {name} holds NaN or infinity. Use an undamaged checkpoint.")
            if place in filled and not np.array_equal(place.view(weights), tensor):
                raise InputError(
                    f"{source.name}: {head} differs from {embedding}. Set tie_word_embeddings to false in {CONFIG}."
                )
            place.view(weights)[...] = tensor
            filled.add(place)
    return weights


def are_in(source: Source) -> bool:
    return any(source.find(name) for name in (_INDEX, _SINGLE))


def read_file(source: Source, name: str) -> dict[str, np.ndarray]:
    """Every tensor of one file, in float32 and under its own name."""
    if (path := source.find(name)) is None:
        raise source.lacks(name, _PICKLES)
    tensors = {}
    with contextlib.ExitStack() as stack:
        holder = _open(source, path, stack)
        for key in holder.keys():  # noqa: SIM118 (it is no dict)
            if (dtype := holder.get_slice(key).get_dtype()) not in _DTYPES:
                raise InputError(
                    f"{source.name}: {key} is {dtype}, and only floats are supported. Use the float weights."
                )
            tensors[key] = holder.get_tensor(key).astype(np.float32, copy=False)
            if not np.isfinite(tensors[key]).all():
                raise InputError(f"{source.name}: {key} holds NaN or infinity. Use an undamaged checkpoint.")
    return tensors


def _open(source: Source, path: Path, stack: contextlib.ExitStack) -> Any:
    try:
        return stack.enter_context(safetensors.safe_open(path, framework="np"))
    except (safetensors.SafetensorError, OSError) as error:
        raise InputError(
            f"{source.name}/{path.name} is truncated, damaged or not a safetensors file ({error}). Copy or "
            "download it again; in a git clone, run `git lfs pull`."
        ) from None


def _open_all(source: Source, stack: contextlib.ExitStack, whole: families.Multimodal | None) -> dict[str, _Holder]:
    """What holds each tensor of the text model, by its name in that model alone."""
    holders: dict[str, _Holder] = {}
    for path in _paths(source):
        holder = _open(source, path, stack)
        for stored in holder.keys():  # noqa: SIM118 (it is no dict)
            if whole and stored.startswith(whole.other_parts):
                continue
            if (name := _alone(stored, whole)) in holders:
                raise InputError(f"{source.name} has {name} twice, or in two files. Copy or download the model again.")
            holders[name] = _Holder(holder, stored)
    # Older Llama checkpoints store the rotation speeds, which transformers ignores too.
    return {name: holder for name, holder in holders.items() if not name.endswith(".rotary_emb.inv_freq")}


def _alone(name: str, whole: families.Multimodal | None) -> str:
    for within, alone in whole.prefixes.items() if whole else ():
        if name.startswith(within):
            return alone + name.removeprefix(within)
    return name


def _paths(source: Source) -> Iterator[Path]:
    if single := source.find(_SINGLE):
        yield single
        return
    if (index := source.record(_INDEX)) is None:
        raise source.lacks(f"{_SINGLE} or {_INDEX}", _PICKLES)
    shards = index.get("weight_map")
    if not isinstance(shards, dict) or not all(_SHARD_NAME.fullmatch(str(name)) for name in shards.values()):
        raise InputError(f"{source.name}/{_INDEX}: weight_map must name .safetensors files beside it. Copy it again.")
    for name in sorted(set(shards.values())):
        if (path := source.find(name)) is None:
            raise source.lacks(name, f"{_INDEX} lists it: copy or download the model again.")
        yield path


def _check_names(source: Source, found: Collection[str], wanted: Collection[str]) -> None:
    missing, extra = set(wanted) - set(found), set(found) - set(wanted)
    faults = []
    if missing:
        faults.append(f"lacks {_some(missing)}")
    if extra:
        faults.append(f"has {_some(extra)}, for which the model has no place")
    if faults:
        raise InputError(f"{source.name} {' and '.join(faults)}. {_MISMATCH}")


def _checked_dtype(
    source: Source, name: str, holder: _Holder, place: _Place, shapes: dict[str, tuple[int, ...]]
) -> str:
    """The tensor's dtype, once that and its shape have been found right."""
    header = holder.file.get_slice(holder.name)
    if (dtype := header.get_dtype()) not in _DTYPES:
        raise InputError(f"{source.name}: {name} is {dtype}, and quantisation is not supported. Use the float weights.")
    wanted = place.their_shape(shapes[place.name])
    if (shape := header.get_shape()) != wanted:
        raise InputError(f"{source.name}: {name} has the shape {shape}, and should have {wanted}. {_MISMATCH}")
    return _DTYPES[dtype]


def _some(names: Collection[str]) -> str:
    if len(names) == 1:
        return min(names)
    return f"{min(names)} and {len(names) - 1} more"


def write(folder: Path, config: ModelConfig, weights: dict[str, np.ndarray], shard_bytes: int) -> None:
    """In files of up to `shard_bytes`. A larger tensor gets a file of its own."""
    places = _places(config)
    if unknown := weights.keys() - {place.name for place in places.values()}:
        raise InputError(
            f"The model has {_some(unknown)}, for which transformers has no place, so an export would be another "
            "model. Use it from its run folder."
        )
    shards: list[dict[str, np.ndarray]] = []
    room = -1
    for name, place in places.items():
        tensor = place.view(weights)
        if tensor.nbytes > room:
            shards.append({})
            room = shard_bytes
        shards[-1][name] = tensor
        room -= tensor.nbytes
    if len(shards) == 1:
        save(folder / _SINGLE, shards[0])
        return
    index: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        save(folder / file, shard)
        index |= dict.fromkeys(shard, file)
    size = sum(weight.nbytes for weight in weights.values())
    write_json(folder / _INDEX, {"metadata": {"total_size": size}, "weight_map": index})


def save(path: Path, tensors: dict[str, np.ndarray]) -> None:
    # safetensors writes an array's memory as it lies, so a transposed view would come back scrambled.
    tensors = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    try:
        safetensors.numpy.save_file(tensors, path, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise RunError(f"{path.name} could not be written ({error}). Free some space, or change --out.") from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # The library ignores the umask, and lets only the owner read.
