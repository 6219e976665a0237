"""The command that chooses among a few settings on private data."""

import dataclasses
from typing import TYPE_CHECKING, Annotated

import typer

from vaultgemma.cli.output import Json, show, wrap
from vaultgemma.errors import InputError
from vaultgemma.runtime import signals

if TYPE_CHECKING:
    from vaultgemma.jobs.tune import Trial, Tuned


def tune(
    config: Annotated[str, typer.Argument(help="A YAML file or a shipped config, for the final run.")],
    tries: Annotated[
        list[str],
        typer.Option("--try", metavar="KEY=A,B,C", help="The values to try. With several, every combination is tried."),
    ],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Changes to the config.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Make the checks and print the cost. Write and spend nothing.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Try a few settings, train with the best, and give the ε of the whole search. The same command resumes it."""
    values = _values(tries)
    with signals.stop_requests() as stop:
        from vaultgemma.jobs import tune as tuning

        tuned = tuning.tune(config, values, overrides or [], dry_run=dry_run, stop=stop)
    words = wrap(f"{tuned.cost} Nothing was written or spent.") if dry_run else _outcome(tuned)
    show(as_json, dataclasses.asdict(tuned), words)


def _values(tries: list[str]) -> dict[str, list[str]]:
    values: dict[str, list[str]] = {}
    for each in tries:
        key, _, text = (part.strip() for part in each.partition("="))
        if key in values:
            raise InputError(f"--try names {key} twice. Give all its values at once, with commas between.")
        values[key] = [value.strip() for value in text.removeprefix("[").removesuffix("]").split(",")]
        if not key or not all(values[key]):
            raise InputError(f"--try {each!r} is incomplete. Write it as --try optimizer.learning_rate=0.001,0.01,0.1.")
    return values


def _outcome(tuned: "Tuned") -> str:
    from vaultgemma import runs
    from vaultgemma.privacy.report import in_words

    resume = "The search is saved. Run the same command to resume it, which costs nothing more."
    if tuned.settings is None:
        return f"\n{resume}"
    names = [" ".join(f"{key}={value}" for key, value in trial.settings.items()) for trial in tuned.trials]
    lines = [""]
    for name, trial in zip(names, tuned.trials, strict=True):
        mark = "*" if trial.settings == tuned.settings else " "
        lines.append(f"{mark} {name:<{max(map(len, names))}}  {_score(trial)}")
    ending = f"The run with the marked settings is in {tuned.best}." if tuned.finished else resume
    report = ["", in_words(runs.read_report(tuned.best))] if tuned.best else []
    return "\n".join([*lines, "", wrap("\n".join([ending, *report]))])


def _score(trial: "Trial") -> str:
    if trial.loss is None:
        return "diverged" if trial.diverged else "no loss"
    if trial.interval is None:
        return f"held-out loss {trial.loss:.3f}"
    votes = "" if trial.votes is None else f"{max(round(trial.votes), 0):>6,} votes, "
    return f"{votes}loss {trial.loss:.2f} ({trial.interval[0]:.2f} to {trial.interval[1]:.2f})"


COMMANDS = (tune,)
