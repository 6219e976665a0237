"""Which files hold a split: in a folder that `datasets` saved, and among files that are named for their splits."""

import json
import re
from pathlib import Path
from typing import Any

from vaultgemma.errors import InputError


def is_named_for(split: str, name: str) -> bool:
    """As are train.jsonl, data/train-00000-of-00002.parquet and train/a.txt, but not pretrain.txt."""
    return bool(re.search(rf"(?<![^\W\d_]){re.escape(split)}(?![^\W\d_])", name, re.IGNORECASE))


def saved_files(folder: Path, split: str | None) -> list[Path] | None:
    """The Arrow files of the split, if `datasets` wrote this folder. The others there would repeat its text."""
    if (folder / "dataset_dict.json").is_file():
        names = _names(folder / "dataset_dict.json", "splits")
        if (split or "train") not in names:
            raise InputError(
                f"{folder} has no split {split or 'train'!r}. Pass --split with one of {', '.join(names)}."
            )
        return _listed(folder / (split or "train"))
    if not (folder / "dataset_info.json").is_file():
        return None
    if (folder / "state.json").is_file():
        paths = _listed(folder)
        if split and split != _content(folder / "state.json").get("_split") and not is_named_for(split, folder.name):
            raise InputError(f"{folder} holds one data set, which is not the split {split!r}. Leave out --split.")
        return paths
    cached = sorted(folder.glob("*.arrow"))
    shard = re.compile(rf".*-{re.escape(split or 'train')}(-\d+-of-\d+)?")
    if not (paths := [path for path in cached if shard.fullmatch(path.stem)]) and cached:
        raise InputError(f"{folder} has no Arrow file of the split {split or 'train'!r}. Name another with --split.")
    return paths or None


def _listed(folder: Path) -> list[Path]:
    return [folder / name for name in _names(folder / "state.json", "_data_files")]


def _names(path: Path, key: str) -> list[str]:
    entries = _content(path).get(key)
    if isinstance(entries, list):
        names = [entry.get("filename") if isinstance(entry, dict) else entry for entry in entries]
        plain = [name for name in names if isinstance(name, str) and name.isprintable() and "/" not in name]
        if plain == names:
            return plain
    raise InputError(f"{path} is damaged, or `datasets` did not write it. Save the data set again.")


def _content(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}
