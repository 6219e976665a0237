import re
import tomllib
from pathlib import Path

from vaultgemma import privacy

ROOT = Path(__file__).parents[2]
CORE = re.findall(r"^ +(\w+/\w+)\.py", privacy.__doc__, re.MULTILINE)


def test_the_core_can_be_read_in_an_hour():
    texts = [(ROOT / f"vaultgemma/{name}.py").read_text(encoding="utf-8") for name in CORE]
    assert sum(bool(line.strip()) for text in texts for line in text.splitlines()) < 1600


def test_the_import_contract_holds_the_files_that_are_listed():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["tool"]["importlinter"][
        "contracts"
    ]
    (held,) = (contract["source_modules"] for contract in contracts if contract["name"].startswith("The core,"))
    assert sorted(held) == sorted(f"vaultgemma.{name.replace('/', '.')}" for name in CORE)
