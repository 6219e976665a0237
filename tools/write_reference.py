"""Bring the manual's reference up to date with the code.

usage: tools/run python tools/write_reference.py

The end of docs/commands.md is written from the commands' own help. In docs/configuration.md and docs/filters.md, each
table of keys gets its defaults from the config's dataclasses. What a key means is written by hand, so a new key needs a
new row.
"""

import collections
import dataclasses
import re
import typing
from pathlib import Path
from typing import Any

import typer

from vaultgemma.cli.main import app
from vaultgemma.data.filters.settings import FilterConfig
from vaultgemma.evals.audit import AuditConfig
from vaultgemma.federated.settings import ServerConfig, SiloConfig
from vaultgemma.scaling.settings import SweepConfig
from vaultgemma.train.settings import RunConfig

DOCS = Path(__file__).resolve().parent.parent / "docs"
COMMANDS_BEGIN = "<!-- The rest of this page is written by tools/write_reference.py. -->\n"
# A line such as <!-- keys: sweep --> says which config the tables below it describe.
CONFIGS = {
    "train": RunConfig,
    "audit": AuditConfig,
    "sweep": SweepConfig,
    "silo": SiloConfig,
    "server": ServerConfig,
    "filters": FilterConfig,
}


def defaults(config: Any, prefix: str = "") -> dict[str, str]:
    """Each dotted key of a config's class, with its default as the manual shows it."""
    found = {}
    kinds = typing.get_type_hints(config)
    for field in dataclasses.fields(config):
        key, kind = prefix + field.name, kinds[field.name]
        if typing.get_origin(kind) is dict:
            found |= defaults(typing.get_args(kind)[1], f"{key}.NAME.")
        elif dataclasses.is_dataclass(kind):
            found |= defaults(kind, f"{key}.")
        else:
            found[key] = _shown(field.default)
    return found


def _shown(default: Any) -> str:
    if default is dataclasses.MISSING:
        return "required"
    if default is None or default == ():
        return "unset"
    if isinstance(default, bool):
        return str(default).lower()
    if isinstance(default, float):
        return f"{default:g}"
    return str(default)


def with_defaults(page: str) -> str:
    """The page, with the middle cell filled in for each row of keys."""
    known: dict[str, str] = {}
    lines = []
    for line in page.splitlines(keepends=True):
        if marker := re.match(r"<!-- keys: (\w+) -->", line):
            known = defaults(CONFIGS[marker[1]])
        elif known and line.startswith("| `"):
            _, keys, _, meaning = line.split("|", 3)
            values = [known[key] for key in re.findall(r"`(.+?)`", keys)]
            if len(set(values)) == 1:
                values = values[:1]
            line = f"|{keys}| {'; '.join(values)} |{meaning}"
        lines.append(line)
    return "".join(lines)


def with_commands(page: str) -> str:
    """The page, with a section for each command. Flags that several commands share are described for the first."""
    described = {}
    sections = []
    for name, command in typer.main.get_command(app).commands.items():
        usage, rows = [f"vaultgemma {name}"], []
        shared = collections.defaultdict(list)
        for parameter in command.params:
            if parameter.param_type_name == "argument":
                usage.append(_argument(parameter))
                if parameter.name != "overrides":
                    rows.append(f"| `{usage[-1]}` | | {parameter.help} |")
                continue
            flag, row = parameter.opts[0], _flag_row(parameter)
            if flag == "--json":
                continue
            if row in described:
                shared[described[row]].append(f"`{flag}`")
            else:
                described[row] = name
                rows.append(row)
        paragraphs = [f"## {name}", f"`{' '.join(usage)}`", command.help]
        if rows:
            paragraphs.append("\n".join(["| Argument | Default | Meaning |", "|---|---|---|", *rows]))
        for other, flags in shared.items():
            paragraphs.append(f"It takes {', '.join(flags)} as [`{other}`](#{other}) does.")
        sections.append("\n" + "\n\n".join(paragraphs) + "\n")
    return page.partition(COMMANDS_BEGIN)[0] + COMMANDS_BEGIN + "".join(sections)


def _argument(parameter: Any) -> str:
    if parameter.metavar:
        return parameter.metavar
    return parameter.name.upper() + ("..." if parameter.nargs == -1 else "")


def _flag_row(parameter: Any) -> str:
    usage = parameter.opts[0]
    if choices := getattr(parameter.type, "choices", None):
        usage += " " + "|".join(choices)
    elif parameter.metavar:
        usage += f" {parameter.metavar}"
    if parameter.required:
        default = "required"
    elif parameter.is_flag or parameter.default is None:
        default = ""
    else:
        default = _shown(parameter.default)
    cells = [f"`{usage}`", default, parameter.help]
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


PAGES = {"commands.md": with_commands, "configuration.md": with_defaults, "filters.md": with_defaults}

if __name__ == "__main__":
    for name, update in PAGES.items():
        path = DOCS / name
        path.write_text(update(path.read_text(encoding="utf-8")), encoding="utf-8")
