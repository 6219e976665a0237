"""Settings into frozen dataclasses: the defaults, then the file's `base:`, then the YAML file, then the overrides.

Every value is first written as text under a dotted key, wherever it came from, and is then parsed by its field's type.
A top-level field of type `dict[str, Section]` holds sections that the user names, as in `silos.NAME.size`.
A field of type `tuple[kind, ...]` takes a list, or values with commas between.
"""

import contextlib
import dataclasses
import difflib
import itertools
import math
import numbers
import os
import typing
from collections.abc import Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, NewType, TypeVar

import numpy as np
import yaml

from vaultgemma.errors import InputError

# Strings such as "privacy.steps=10", a dict such as {"privacy.steps": 10} or {"privacy": {"steps": 10}}, or a list of
# those, in which later ones win.
Overrides = str | Mapping[str, Any] | Sequence["Overrides"]
# The type of a key that names code to run. No file may set one, so a config from anywhere is safe to load and to use.
CodeName = NewType("CodeName", str)

_Config = TypeVar("_Config")
_PACKAGE = Path(__file__).parent
_SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_RETIRED = "retired"  # A folder among the shipped configs.
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NULLS = ("null", "Null", "NULL", "~")
_EMPTY = "{}"
_OVERRIDES = "overrides"
_MAX_DEPTH = 8
_MOST_VALUES = 50_000  # Aliases let a few lines stand for billions.


class _Setting(NamedTuple):
    text: str | None  # Kept as written: YAML's own guess makes 1e-5 a string, 010 an 8 and `no` a boolean.
    origin: str  # Where it was set, for messages.
    items: tuple[str, ...] | None = None  # Set if it was given as a list.
    depth: int = 0  # 0 in the overrides, 1 in the file, 2 in its base and so on.


def shipped() -> dict[str, Path]:
    """The configs that come with the package, by name."""
    return {path.stem: path for path in sorted(_SHIPPED.glob("*.yaml"))}


def load(cls: type[_Config], path: str | Path, overrides: Overrides = ()) -> _Config:
    """Build the config class `cls` from a YAML file, or from the shipped config of that name.

    `overrides` change what the file says. They are a dict of plain Python values, with dotted keys or nested dicts,
    or `key=value` strings as on the command line. None, or `key=null`, unsets a key.
    """
    found, given = _find(Path(path), Path()), _read_overrides(overrides)
    settings = _read(found, ()) | given
    began_earlier = getattr(cls, "_began_earlier", None)  # Whether run.dir holds a run that needs a retired config.
    if began_earlier and began_earlier(_values(cls, settings)):
        settings = _read(found, (), retired=True) | given
    config = _assemble(cls, _values(cls, settings))
    if check := getattr(config, "_check_layers", None):  # For conflicts between what is asked and what is inherited.
        check({key: setting.depth for key, setting in settings.items()})
    return config


def changed(config: _Config, overrides: Overrides) -> _Config:
    """A copy of a config that has no sections, with these overrides."""
    cls = type(config)
    return _build(cls, "", vars(config) | _values(cls, _read_overrides(overrides)))


def described(overrides: Overrides) -> list[str]:
    """Each override as `key=value`, in whichever form it was given."""
    settings = _read_overrides(overrides)
    return [f"{key}={'null' if setting.text is None else setting.text}" for key, setting in settings.items()]


def dump(config: Any) -> str:
    """YAML that `load` reads back to an equal config."""
    return yaml.safe_dump(dataclasses.asdict(config), sort_keys=False, allow_unicode=True)


def _values(cls: type, settings: dict[str, _Setting]) -> dict[str, Any]:
    """Each setting as a value of its field's type, by its dotted key. An unknown key is refused."""
    kinds, values = dict(_keys(cls, "")), {}
    for field, section in _named_sections(cls).items():
        values[field] = list(dict.fromkeys(key.split(".")[1] for key in settings if key.startswith(f"{field}.")))
        for name in values[field] or ["NAME"]:
            kinds |= _keys(section, f"{field}.{name}.")
    if more := getattr(cls, "_more_keys", None):  # Another config, whose keys only `_implied` reads.
        kinds = dict(_keys(more, "")) | kinds
    for key, setting in settings.items():
        if key in kinds:
            values[key] = _coerce(key, setting, kinds[key])
        elif inside := [known for known in kinds if known.startswith(f"{key}.")]:
            if setting.text not in (None, _EMPTY):
                raise InputError(f"{setting.origin}: {key} is a section. Set a key in it, such as {inside[0]}.")
        else:
            raise InputError(f"{setting.origin}: unknown key {key}. Did you mean {_nearest(key, list(kinds))}?")
    return values


def _find(path: Path, relative_to: Path) -> Path:
    if (relative_to / path).is_file():
        return relative_to / path
    if path.parent in (Path(), Path("configs")) and (found := shipped().get(path.name.removesuffix(".yaml"))):
        return found
    raise InputError(
        f"{relative_to / path} is not a config file. Give the path of a YAML file, or one of: {', '.join(shipped())}."
    )


def _read(path: Path, importers: tuple[Path, ...], *, retired: bool = False) -> dict[str, _Setting]:
    """A file's settings on top of its base's. `importers` are the files whose `base:` led here.

    With `retired`, a shipped config that has been retuned is read as it was before.
    """
    if retired and path.stem in shipped() and (earlier := path.parent / _RETIRED / path.name).is_file():
        path = earlier
    if path.resolve() in importers:
        raise InputError(f"{path} is its own base. Remove one `base:` line from the cycle.")
    try:
        root = yaml.compose(path.read_bytes(), Loader=yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML; correct it and save it as UTF-8. {error}") from None
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{path} must hold `key: value` lines. See configs/tiny.yaml for an example.")
    settings: dict[str, _Setting] = {}
    for key, setting in _flatten(root, "", path, itertools.count()):
        if key in settings:
            raise InputError(f"{setting.origin}: {key} is set twice. Remove one of them.")
        settings[key] = setting._replace(depth=len(importers) + 1)
    base = settings.pop("base", None)
    if base is None or base.text is None:
        return settings
    if base.items is not None:
        raise InputError(f"{base.origin}: base is a list. Give it a single value.")
    return _read(_find(Path(base.text), path.parent), (*importers, path.resolve()), retired=retired) | settings


def _flatten(
    mapping: yaml.MappingNode, prefix: str, path: Path, visits: Iterator[int], merging: int = 0
) -> Iterator[tuple[str, _Setting]]:
    """The settings of a YAML section. `visits` counts the values met, and `merging` the `<<` keys that led here."""
    seen = set()
    merged: list[tuple[str, yaml.Node]] = []
    for name, node in mapping.value:
        origin = f"{path}, line {name.start_mark.line + 1}"
        if not isinstance(name, yaml.ScalarNode) or prefix.count(".") > _MAX_DEPTH:
            raise InputError(f"{origin}: this is not a setting. Write `key: value` lines under a section.")
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        if any(next(visits) > _MOST_VALUES for _ in (name, *items)) or merging > _MAX_DEPTH:
            raise InputError(f"{origin}: the aliases stand for more settings than any config has. Use fewer.")
        if name.tag.endswith(":merge"):
            merged += [(origin, item) for item in items]
            continue
        key = prefix + name.value
        if key in seen:
            raise InputError(f"{origin}: {key} is set twice. Remove one of them.")
        seen.add(key)
        if isinstance(node, yaml.MappingNode) and not node.value:
            yield key, _Setting(_EMPTY, origin)  # Or a named section with no keys would vanish.
        elif isinstance(node, yaml.MappingNode):
            yield from _flatten(node, f"{key}.", path, visits, merging)
        elif isinstance(node, yaml.ScalarNode):
            yield key, _Setting(None if node.tag.endswith(":null") else node.value, origin)
        elif all(isinstance(item, yaml.ScalarNode) for item in node.value):
            yield key, _list_setting([item.value for item in node.value], origin)
        else:
            raise InputError(f"{origin}: {key} is a list of lists or sections. Give it plain values.")
    for origin, node in merged:  # A section's own keys win, and then those of the first that is merged.
        if not isinstance(node, yaml.MappingNode):
            raise InputError(f"{origin}: << merges sections, and this is none. Give it an alias such as *budget.")
        added = set()
        for key, setting in _flatten(node, prefix, path, visits, merging + 1):
            outermost = prefix + key.removeprefix(prefix).partition(".")[0]
            if outermost not in seen and key not in seen:
                yield key, setting
            added.add(outermost)
        seen |= added


def _list_setting(items: list[str], origin: str) -> _Setting:
    return _Setting(f"[{','.join(items)}]", origin, items=tuple(items))


def _read_overrides(overrides: Overrides) -> dict[str, _Setting]:
    settings: dict[str, _Setting] = {}
    if isinstance(overrides, str):
        key, _, text = overrides.partition("=")
        # An empty value is usually an unset shell variable, and must not lift a limit such as privacy.epsilon.
        if not key or not text:
            raise InputError(f"The override {overrides!r} is incomplete. Write key=value, or key=null to unset a key.")
        settings[key.strip()] = _Setting(None if text in _NULLS else text, _OVERRIDES)
    elif isinstance(overrides, Mapping):
        for key, setting in _flatten_dict(overrides, ""):
            if key in settings:
                raise InputError(f"{_OVERRIDES}: {key} is set twice. Remove one of them.")
            settings[key] = setting
    elif isinstance(overrides, Iterable):
        for override in overrides:
            settings |= _read_overrides(override)
    else:
        raise InputError(f"An override is of the type {type(overrides).__name__}. Give a dict, or key=value strings.")
    return settings


def _flatten_dict(values: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, _Setting]]:
    for name, value in values.items():
        key = f"{prefix}{name}"
        if value is None:
            yield key, _Setting(None, _OVERRIDES)
        elif isinstance(value, Mapping) and not value:
            yield key, _Setting(_EMPTY, _OVERRIDES)
        elif isinstance(value, Mapping) and prefix.count(".") <= _MAX_DEPTH:
            yield from _flatten_dict(value, f"{key}.")
        elif isinstance(value, list | tuple | range) or (isinstance(value, np.ndarray) and value.ndim == 1):
            yield key, _list_setting([_as_text(f"an item of {key}", item) for item in value], _OVERRIDES)
        else:
            yield key, _Setting(_as_text(key, value), _OVERRIDES)


def _as_text(key: str, value: Any) -> str:
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, str | numbers.Number | np.bool_):
        return str(value)
    raise InputError(
        f"{_OVERRIDES}: {key} is of the type {type(value).__name__}. Give text, a path, a number, a bool or None."
    )


def _keys(cls: type, prefix: str) -> Iterator[tuple[str, Any]]:
    for name, kind in typing.get_type_hints(cls).items():
        if isinstance(kind, type) and dataclasses.is_dataclass(kind):
            yield from _keys(kind, f"{prefix}{name}.")
        elif typing.get_origin(kind) is not dict:
            yield prefix + name, kind


def _named_sections(cls: type) -> dict[str, Any]:
    kinds = typing.get_type_hints(cls)
    return {name: typing.get_args(kind)[1] for name, kind in kinds.items() if typing.get_origin(kind) is dict}


def _nearest(key: str, known: list[str]) -> str:
    misplaced = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
    return difflib.get_close_matches(key, misplaced or known, n=1, cutoff=0)[0]


def _coerce(key: str, setting: _Setting, kind: Any) -> Any:
    if typing.get_origin(kind) is tuple:
        items: Sequence[str] | None = setting.items
        if items is None:
            listed = (setting.text or "").strip().removeprefix("[").removesuffix("]")
            items = [item.strip() for item in listed.split(",")]
        each = [_Setting(item, setting.origin) for item in items if item.strip()]
        return tuple(_coerce(f"an item of {key}", item, typing.get_args(kind)[0]) for item in each)
    if setting.items is not None:
        raise InputError(f"{setting.origin}: {key} is a list. Give it a single value.")
    options = typing.get_args(kind) if typing.get_origin(kind) in (UnionType, typing.Union) else (kind,)
    if setting.text is None and NoneType in options:
        return None
    if CodeName in options and setting.depth:
        raise InputError(
            f"{setting.origin}: {key} names code to run, which a file may not do. If you trust that code, pass "
            f"{key}={setting.text} beside the config."
        )
    parsers = [_parser(option) for option in options if option is not NoneType]
    if setting.text is not None:
        for parse, _ in parsers:
            with contextlib.suppress(ValueError, KeyError, ArithmeticError):
                return parse(setting.text)
    found = "empty" if setting.text is None else repr(setting.text)
    raise InputError(f"{setting.origin}: {key} is {found}; set it to {' or '.join(words for _, words in parsers)}.")


def _parser(kind: Any) -> tuple[Any, str]:
    """A function from text to a value of this kind, and the kind in words."""
    if typing.get_origin(kind) is Literal:
        return {name: name for name in typing.get_args(kind)}.__getitem__, " or ".join(typing.get_args(kind))
    return _PARSERS[kind]


def _whole_number(text: str) -> int:
    number = Decimal(text)
    if number != number.to_integral_value() or abs(number) >= 2**63:
        raise ValueError(text)
    return int(number)


def _finite_number(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(text)
    return number


_PARSERS: dict[Any, Any] = {
    int: (_whole_number, "a whole number"),
    float: (_finite_number, "a finite number, such as 0.5 or 1e-5"),
    bool: (lambda text: _BOOLEANS[text.lower()], "true or false"),
    str: (str, "some text"),
    CodeName: (str, "a name such as package.module:function"),
}


def _assemble(cls: Any, values: dict[str, Any]) -> Any:
    implied = getattr(cls, "_implied", None)  # Defaults that depend on other keys.
    values = (implied(values) if implied else {}) | values
    for field, section in _named_sections(cls).items():
        values[field] = {name: _assemble_named(section, f"{field}.{name}", values) for name in values[field]}
    return _build(cls, "", values)


def _assemble_named(cls: Any, place: str, values: dict[str, Any]) -> Any:
    own = {key.removeprefix(f"{place}."): value for key, value in values.items() if key.startswith(f"{place}.")}
    try:
        return _assemble(cls, own)
    except InputError as error:
        raise InputError(f"In {place}: {error}") from None


def _build(cls: Any, prefix: str, values: dict[str, Any]) -> Any:
    kinds, arguments = typing.get_type_hints(cls), {}
    for field in dataclasses.fields(cls):
        key = prefix + field.name
        if dataclasses.is_dataclass(kinds[field.name]):
            arguments[field.name] = _build(kinds[field.name], f"{key}.", values)
        elif key in values:
            arguments[field.name] = values[key]
        elif field.default is dataclasses.MISSING:
            raise InputError(f"{key} is not set. Add it to the config, or pass {key}=VALUE.")
    return cls(**arguments)
