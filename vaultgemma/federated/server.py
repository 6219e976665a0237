"""The server: start or resume a federation, run its rounds, and write its model. It never sees any private text."""

import contextlib
import dataclasses
import json
import logging
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vaultgemma.errors import DivergedError, InputError
from vaultgemma.federated import fednova
from vaultgemma.federated.roster import Roster
from vaultgemma.federated.rounds import Rounds
from vaultgemma.federated.saves import Store
from vaultgemma.federated.settings import FederationConfig, ServerConfig
from vaultgemma.federated.shared_model import SharedModel
from vaultgemma.federated.switchboard import StoppedError, Switchboard
from vaultgemma.federated.transport.messages import Link
from vaultgemma.huggingface import exporting
from vaultgemma.model.pretrained import Model
from vaultgemma.privacy import statement
from vaultgemma.privacy.federation import MODELS_ROUND, SERVER, SERVERS_MODEL, SILOS, joined
from vaultgemma.runtime import signals
from vaultgemma.storage import digests, files

_log = logging.getLogger(__name__)
_PARTS = {SERVER, SERVERS_MODEL, SILOS, "metrics.jsonl", "data", "lost+found"}


@dataclass(frozen=True, kw_only=True)
class Result:
    rounds: int
    finished: bool  # Every round is done, or the silos' budgets are spent.
    heldout_loss: float | None
    silos: dict[str, dict[str, Any]]
    private: bool
    epsilon: float | None  # Spent, for a unit that is in every silo.
    planned_epsilon: float | None
    delta: float | None
    weights_digest: str
    bytes_sent: int  # In this start.
    bytes_received: int
    run_dir: str
    model: str

    def __str__(self) -> str:
        ending = "" if self.finished else " Run the same command to resume."
        lines = [f"The model after {self.rounds:,} rounds is in {self.model}.{ending}"]
        lines += [] if self.heldout_loss is None else [f"Held-out loss: {self.heldout_loss:.3f} nats per token."]
        for name, silo in self.silos.items():
            lines.append(f"- {name}: {_spent(silo)}, after {silo['steps']:,} steps in {silo['rounds']:,} rounds.")
        composed = "A person in several silos bears their composed ε. For one unit in each of them"
        return "\n".join([*lines, f"{composed}: {_spent(vars(self))}."] if self.silos else lines)


def serve(
    config: ServerConfig, link: Link, *, stop: threading.Event | None = None, model: SharedModel | None = None
) -> Result:
    """Run rounds until all are done, the silos are spent or `stop` is set; resume if run.dir holds a federation.

    `model` is for a caller that has built it already, to find a wrong setting early.
    """
    folder, model = checked_folder(config.run.dir), model or SharedModel(config)
    files.make_private(folder)
    files.make_folder(folder / SERVER)
    refusal = f"Another server is running in {folder}. Stop it, or change run.dir."
    with signals.stop_requests(stop) as stop, files.claimed(folder / SERVER, refusal):
        identity = model.identity | {"train.seed": config.train.seed}
        notes = {"start": dataclasses.asdict(model.start), "heldout_id": model.heldout_id}
        store = Store(folder / SERVER, model.shared, identity, model.weights, **notes)
        roster = Roster(config.silos, model.identity, store.roster)
        board = Switchboard(link, config.federation, stop)
        spent = False
        with contextlib.suppress(StoppedError):
            spent = _run(config.federation, model, store, roster, Rounds(config.federation, store, roster, board))
        if files.digest(roster.as_dict()) != files.digest(store.roster):
            store.save(roster.as_dict())
        return _result(model, store, roster, board, spent or store.round >= config.federation.rounds)


def checked_folder(path: str | None) -> Path:
    folder = files.local_path(path or "")
    ours = _PARTS if (folder / SERVER).is_dir() else _PARTS - {SERVERS_MODEL, "metrics.jsonl"}  # Both get replaced.
    if folder.is_file() or set(files.entries(folder)) - ours:
        raise InputError(f"{folder} holds files that are not a federation's. Choose another run.dir.")
    files.check_can_create(folder / SERVER, "run.dir")
    return folder


def _run(config: FederationConfig, model: SharedModel, store: Store, roster: Roster, rounds: Rounds) -> bool:
    """Whether the silos ran out of budget."""
    rounds.greet(list(roster.members))
    roster.note_founders()
    roster.warn_of_imbalance(config)
    last, spent = min(config.rounds, config.rounds if config.stop_after is None else config.stop_after), False
    if store.round < last:
        model.note_first_loss()
    while store.round < last:
        if (outcome := rounds.next()) is None:
            _log.info("Too few silos have any budget left for another round.")
            spent = True
            break
        gradient, silos = outcome
        fednova.server_step(config, store.round, store.weights, store.velocity, gradient)
        del gradient, outcome  # Or the next round would hold two.
        if fault := model.fault(loss := model.evaluate()):
            raise DivergedError(
                f"Round {store.round + 1} diverged: {fault}. Resume with a lower federation.learning_rate."
            )
        store.round += 1
        store.history.append({"round": store.round, "heldout_loss": loss, "silos": silos})
        store.save(roster.as_dict())
        lines = "".join(json.dumps(row) + "\n" for row in store.history)
        files.write(store.folder.with_name("metrics.jsonl"), lines.encode(), replace=True)
        shown = "" if loss is None else f"  held-out loss {loss:.3f}"
        _log.info("round %d/%d  %d of %d silos%s", store.round, config.rounds, len(silos), len(roster.members), shown)
    rounds.wind_up()
    return spent


def _result(model: SharedModel, store: Store, roster: Roster, board: Switchboard, finished: bool) -> Result:
    trained, folder = model.model(joined(model.start, roster.runs(), roster.together)), store.folder.parent
    composed, silos = _write(trained, folder / SERVERS_MODEL, store.round), {}
    for entry in composed.get("silos", ()):
        own = roster.runs(name := entry["silo"])
        silos[name] = {key: entry[key] for key in ("epsilon", "planned_epsilon", "private")} | {
            "delta": entry["total_delta"],
            "steps": sum(run.draws for run in own),
            "rounds": roster.rounds(name),
            "retired": all(run.draws == run.mechanism.steps for run in own),
        }
    return Result(
        rounds=store.round,
        finished=finished,
        heldout_loss=store.history[-1]["heldout_loss"] if store.history else model.evaluate(),
        silos=silos,
        **{key: composed[key] for key in ("private", "epsilon", "planned_epsilon", "delta")},
        weights_digest=digests.sha256(trained.weights),
        bytes_sent=board.bytes_sent,
        bytes_received=board.bytes_received,
        run_dir=str(folder),
        model=str(folder / SERVERS_MODEL),
    )


def _write(model: Model, folder: Path, number: int) -> dict[str, Any]:
    """Its report. An earlier model stays until this one is whole."""
    fresh = folder.with_name(SERVER) / f"{files.PARTIAL}model"
    files.remove(fresh)
    guarantee = exporting.export(model, fresh)
    files.write_sealed(fresh / MODELS_ROUND, {"version": 1, "round": number})
    files.remove(folder)
    fresh.rename(folder)
    return guarantee


def _spent(guarantee: dict[str, Any]) -> str:
    spent = f" ({statement.format_epsilon(guarantee['epsilon'])} spent)" if guarantee["private"] else ""
    return statement.claim(guarantee["planned_epsilon"], guarantee["delta"], private=guarantee["private"]) + spent
