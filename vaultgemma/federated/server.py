"""The server: start or resume a federation, run its rounds, and write its model. It never sees any private text."""

import contextlib
import logging
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vaultgemma.checkpoints.federation import MODELS_ROUND, SERVER, SERVERS_MODEL, SILOS
from vaultgemma.errors import DivergedError, InputError
from vaultgemma.federated import curve
from vaultgemma.federated.conversations import Dispatcher, StoppedError
from vaultgemma.federated.roster import Roster
from vaultgemma.federated.rounds import Rounds
from vaultgemma.federated.saves import ServerState
from vaultgemma.federated.settings import FederationConfig, ServerConfig
from vaultgemma.federated.shared_model import SharedModel
from vaultgemma.federated.transport.messages import Transport
from vaultgemma.huggingface import exporting
from vaultgemma.model.pretrained import Model
from vaultgemma.privacy import statement
from vaultgemma.privacy.federation import joined
from vaultgemma.privacy.report import IfHonest
from vaultgemma.runtime import signals
from vaultgemma.storage import digests, files

_log = logging.getLogger(__name__)
_PARTS = {SERVER, SERVERS_MODEL, SILOS, curve.ROWS, curve.PICTURE, "data", "keys", "lost+found"}
_FEWEST_SCORED, _UNITS_FOR_ONE_SCORED = 64, 8


@dataclass(frozen=True, kw_only=True)
class Result(IfHonest):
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
        if self.heldout_loss is not None:
            lines.append(f"Held-out loss: {self.heldout_loss:.3f} nats per token.")
        for name, silo in self.silos.items():
            lines.append(f"- {name}: {_spent(silo)}, after {silo['steps']:,} steps in {silo['rounds']:,} rounds.")
            lines[-1] += _if_honest(silo)
        if self.silos:
            composed = "A person in several silos bears their composed ε. For one unit in each of them"
            lines.append(f"{composed}: {_spent(vars(self))}.{_if_honest(vars(self))}")
        return "\n".join([*lines, *statement.assumed(self)])


def serve(
    config: ServerConfig,
    transport: Transport,
    *,
    stop: threading.Event | None = None,
    model: SharedModel | None = None,
    whole_rounds: bool = False,
) -> Result:
    """Run rounds until all are done, the silos are spent or `stop` is set; resume if run.dir holds a federation.

    `model` is for a caller that has built it already, to find a wrong setting early. With `whole_rounds`, a stop
    waits for the end of the round.
    """
    folder, model = checked_folder(config.run.dir), model or SharedModel(config)
    files.make_private(folder)
    files.make_folder(folder / SERVER)
    refusal = f"Another server is running in {folder}. Stop it, or change run.dir."
    with signals.stop_requests(stop) as stop, files.claimed(folder / SERVER, refusal):
        state = ServerState(folder / SERVER, model, config)
        model.check_heldout_is_known()
        roster = Roster(config.silos, model.identity, state.roster)
        dispatcher = Dispatcher(transport, config.federation, threading.Event() if whole_rounds else stop)
        rounds = Rounds(config.federation, state, roster, dispatcher)
        spent = False
        with contextlib.suppress(StoppedError):
            spent = _run(config.federation, model, state, roster, rounds, stop)
        if files.digest(roster.as_dict()) != files.digest(state.roster):
            state.save(roster.as_dict())
        return _result(model, state, roster, dispatcher, spent or state.round >= config.federation.rounds)


def checked_folder(path: str | None) -> Path:
    """run.dir, unless it holds something other than a federation."""
    folder = files.local_path(path or "")
    ours = _PARTS
    if not (folder / SERVER).is_dir():
        ours = _PARTS - {SERVERS_MODEL, curve.ROWS, curve.PICTURE}  # They would be another's, and be replaced.
    if folder.is_file() or set(files.entries(folder)) - ours:
        raise InputError(f"{folder} holds files that are not a federation's. Choose another run.dir.")
    files.check_can_create(folder / SERVER, "run.dir")
    return folder


def _run(
    config: FederationConfig,
    model: SharedModel,
    state: ServerState,
    roster: Roster,
    rounds: Rounds,
    stop: threading.Event,
) -> bool:
    """Run the rounds that are left. Returns whether the silos ran out of budget."""
    rounds.greet(list(roster.members))
    roster.note_founders()
    roster.warn_of_imbalance(config)
    last = config.rounds if config.stop_after is None else min(config.rounds, config.stop_after)
    spent = False
    if state.round < last:
        model.note_first_loss(scored := _scored(config, model, roster))
        if scored:
            _log.info("Until the last round, the held-out loss is that of %d sequences.", scored)
    while state.round < last:
        if stop.is_set():
            raise StoppedError
        if (outcome := rounds.next()) is None:
            _log.info("Too few silos have any budget left for another round.")
            spent = True
            break
        gradient, silos, noise_variance = outcome
        state.optimizer.step(state.round, gradient, noise_variance)
        del gradient, outcome  # Or the next round would hold two.
        scored = None if state.round + 1 == config.rounds else _scored(config, model, roster)
        loss = model.evaluate(scored)
        if fault := model.fault(loss):
            raise DivergedError(
                f"Round {state.round + 1} diverged: {fault}. Resume with a lower federation.learning_rate."
            )
        sample = {"heldout_sequences": scored} if scored else {}
        state.end_round({"heldout_loss": loss, **sample, "silos": silos}, roster.as_dict())
        shown = "" if loss is None else f"  held-out loss {loss:.3f}"
        _log.info("round %d/%d  %d of %d silos%s", state.round, config.rounds, len(silos), len(roster.members), shown)
        if state.curve.is_due():
            state.curve.draw(state.rows_size, f"Round {state.round:,} of {config.rounds:,}")
    rounds.wind_up()
    return spent


def _scored(config: FederationConfig, model: SharedModel, roster: Roster) -> int | None:
    """The held-out sequences that a round scores, or None for all, which could take longer than its training."""
    sequences = config.scored_sequences
    if sequences is None and config.optimizer:
        runs = {run.silo: run for run in roster.runs()}.values()  # From the plans, so that every round has the same.
        units = sum(phase.batch_size * phase.steps for run in runs for phase in run.mechanism.phases) // config.rounds
        sequences = max(units // _UNITS_FOR_ONE_SCORED, _FEWEST_SCORED)
    return sequences if sequences and sequences < model.heldout_sequences else None


def _result(model: SharedModel, state: ServerState, roster: Roster, dispatcher: Dispatcher, finished: bool) -> Result:
    """Write the model, and sum up."""
    folder = state.folder.parent
    trained = model.model(joined(model.start, roster.runs(), roster.together))
    composed, silos = _write(trained, folder / SERVERS_MODEL, state.round), {}
    for entry in composed.get("silos", ()):
        name = entry["silo"]
        own = roster.runs(name)
        silos[name] = {
            "epsilon": entry["epsilon"],
            "planned_epsilon": entry["planned_epsilon"],
            **IfHonest.among(entry),
            "private": entry["private"],
            "delta": entry["total_delta"],
            "steps": sum(run.draws for run in own),
            "rounds": roster.rounds(name),
            "retired": all(run.draws == run.mechanism.steps for run in own),
        }
    claim = statement.claim(composed["planned_epsilon"], composed["delta"], private=composed["private"])
    if composed["private"] and composed["honesty_assumed"]:
        claim += f" ({statement.format_epsilon(composed['planned_epsilon_if_honest'])} if honest)"
    state.curve.draw(state.rows_size, f"{claim} for a unit in every silo" if composed["private"] else claim)
    is_scored = state.last_row and "heldout_sequences" not in state.last_row and model.average is None
    return Result(
        rounds=state.round,
        finished=finished,
        heldout_loss=state.last_row["heldout_loss"] if is_scored else model.evaluate(),
        silos=silos,
        private=composed["private"],
        epsilon=composed["epsilon"],
        planned_epsilon=composed["planned_epsilon"],
        **IfHonest.among(composed),
        delta=composed["delta"],
        weights_digest=digests.sha256(trained.weights),
        bytes_sent=dispatcher.bytes_sent,
        bytes_received=dispatcher.bytes_received,
        run_dir=str(folder),
        model=str(folder / SERVERS_MODEL),
    )


def _write(model: Model, folder: Path, number: int) -> dict[str, Any]:
    """Export the model of round `number`, and return its report. An earlier one stays until this one is whole."""
    fresh = folder.with_name(SERVER) / f"{files.PARTIAL}model"
    files.remove(fresh)
    guarantee = exporting.export(model, fresh)
    files.write_sealed(fresh / MODELS_ROUND, {"version": 1, "round": number})
    files.remove(folder)
    fresh.rename(folder)
    return guarantee


def _if_honest(guarantee: dict[str, Any]) -> str:
    figures = IfHonest(**IfHonest.among(guarantee))
    return "".join(f" {sentence}" for sentence in statement.if_honest(figures) if guarantee["private"])


def _spent(guarantee: dict[str, Any]) -> str:
    spent = f" ({statement.format_epsilon(guarantee['epsilon'])} spent)" if guarantee["private"] else ""
    return statement.claim(guarantee["planned_epsilon"], guarantee["delta"], private=guarantee["private"]) + spent
