"""What a federation's folder shows to have been spent, which may be more than lies behind its stored model."""

import contextlib
from pathlib import Path
from typing import Any

from vaultgemma.privacy.ledger import Ledger
from vaultgemma.privacy.lineage import Lineage, furthest
from vaultgemma.storage import files

SERVER, SERVERS_MODEL, SILOS = "server", "model", "silos"  # In a federation's folder.
ROUND, ROUND_VERSION = "round.json", 2  # In each of the server's saves.
MODELS_ROUND = "federation.json"  # In the model's folder.


def last_round(server: Path) -> dict[str, Any] | None:
    """The newest whole record among the server's saves."""
    for name in reversed([name for name in files.entries(server) if name.isdecimal()]):
        with contextlib.suppress(files.DamagedError):
            return files.read_sealed(server / name / ROUND, ROUND_VERSION)
    return None


def spent(folder: Path, stored: Lineage | None) -> tuple[Lineage, dict[str, int | None]]:
    """The lineage with every charge, and the rounds behind the server and behind the `stored` model.

    Guarantee: no count of draws is under the model's, the server's, or that of a silo's ledger in this folder.
    """
    record = last_round(folder / SERVER) or {}
    heard = Lineage.from_dict({"foreign": [], "runs": []} | record.get("roster", {}))
    ledgers = [folder / SILOS / name / "ledger" for name in files.entries(folder / SILOS)]
    opened = [Ledger.open(path) for path in ledgers if path.is_dir() and files.entries(path)]
    start, written = (stored or Lineage()).parts()
    if stored is None:
        own = next((ledger.plan.start.lineage for ledger in opened if ledger.plan.start), Lineage())
        start = Lineage.from_dict(record["start"]) if "start" in record else own
    runs = furthest(heard.runs, written, (ledger.own() for ledger in opened))
    rounds = {"rounds": record.get("round"), "model_round": None}
    with contextlib.suppress(files.DamagedError):
        rounds["model_round"] = files.read_sealed(folder / SERVERS_MODEL / MODELS_ROUND, 1)["round"]
    return start.federated(sorted(runs, key=lambda run: run.silo or ""), heard.together), rounds
