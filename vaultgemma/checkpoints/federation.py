"""A federation's folder: its parts, the server's records, and what they show to have been spent."""

import contextlib
from pathlib import Path
from typing import Any

import yaml

from vaultgemma.checkpoints import checkpoint
from vaultgemma.privacy.federation import joined, parts
from vaultgemma.privacy.ledger import Ledger
from vaultgemma.privacy.lineage import Lineage
from vaultgemma.privacy.options.silos import furthest, with_brought
from vaultgemma.storage import files

SERVER, SERVERS_MODEL, SILOS = "server", "model", "silos"  # In a federation's folder.
ROUND_FILE, ROUND_VERSION = "round.json", 6  # The record in each of the server's saves.
_ROUND = "round"  # Versions 3 to 5 are checkpoints, and have that record under this key of theirs.
MODELS_ROUND = "federation.json"  # In the model's folder.


def is_folder(path: Path) -> bool:
    return (path / SERVER).is_dir() and not (path / "ledger").exists()


def read_round(save: Path) -> dict[str, Any]:
    """The record of one of the server's saves. Raises DamagedError unless it is whole."""
    if (save / ROUND_FILE).exists():
        return files.read_sealed(save / ROUND_FILE, ROUND_VERSION)
    return checkpoint.read_record(save)[_ROUND]


def last_round(server: Path) -> dict[str, Any] | None:
    """The newest whole record among the server's saves."""
    for name in reversed(checkpoint.finished(server)):
        with contextlib.suppress(files.DamagedError):
            return read_round(server / name)
    return None


def began_without_optimizer(folder: Path) -> bool:
    """Whether the folder holds a federation whose server has none. Its silos start first, and so may have to tell."""
    if (folder / SERVER).is_dir() and (record := last_round(folder / SERVER)):
        return not record["identity"].get("federation.optimizer")
    for path in (folder / SILOS).glob("*/config.yaml"):
        with contextlib.suppress(yaml.YAMLError, KeyError, TypeError):  # A resume writes the file again.
            return yaml.safe_load(path.read_bytes())["optimizer"]["name"] != "sgd"
    return False


def spent(folder: Path, stored: Lineage | None) -> tuple[Lineage, dict[str, Any]]:
    """The lineage with every charge, and the rounds behind the server and behind the `stored` model.

    Guarantee: no count of draws is under the model's, the server's, or that of a silo's ledger in this folder.
    """
    record = last_round(folder / SERVER) or {}
    heard = Lineage.from_dict({"foreign": [], "runs": []} | record.get("roster", {}))
    ledgers = [folder / SILOS / name / "ledger" for name in files.entries(folder / SILOS)]
    opened = [Ledger.open(path) for path in ledgers if path.is_dir() and files.entries(path)]
    start, written = parts(stored or Lineage())
    if stored is None:
        own = next((ledger.plan.start.lineage for ledger in opened if ledger.plan.start), Lineage())
        start = Lineage.from_dict(record["start"]) if "start" in record else own
    brought = Lineage.from_dict({"foreign": [], "runs": record.get("roster", {}).get("brought", [])})
    runs = furthest(with_brought(heard.runs, brought.runs), written, (ledger.own() for ledger in opened))
    rounds = {"rounds": record.get("round"), "model_round": None, "has_model": stored is not None}
    with contextlib.suppress(files.DamagedError):
        rounds["model_round"] = files.read_sealed(folder / SERVERS_MODEL / MODELS_ROUND, 1)["round"]
    return joined(start, sorted(runs, key=lambda run: run.silo or ""), heard.together), rounds
