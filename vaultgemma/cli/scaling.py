"""The commands that fit a scaling law, and plan a run with it."""

import dataclasses
import re
from pathlib import Path
from typing import Annotated

import typer

from vaultgemma.cli.output import Json, show, wrap
from vaultgemma.errors import InputError
from vaultgemma.runtime import signals


def sweep(
    config: Annotated[str, typer.Argument(help="A YAML file, or the name of a shipped config such as sweep.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Changes to the config, such as sweep.widths=32,64."),
    ] = None,
    share: Annotated[str, typer.Option(metavar="K/N", help="Make only the runs of the K-th of every N cells.")] = "1/1",
    as_json: Json = False,
) -> None:
    """Fit a scaling law to a grid of runs on PUBLIC text. Tuning on private text would spend privacy."""
    if not (numbers := re.fullmatch(r"(\d{1,9})/(\d{1,9})", share)):
        raise InputError(f"--share is {share!r}; write K/N, such as 2/4 on the second of four machines.")
    with signals.stop_requests() as stop:
        from vaultgemma import config as configs
        from vaultgemma.scaling import sweep as sweeps
        from vaultgemma.scaling.settings import SweepConfig

        settings = configs.load(SweepConfig, config, overrides or [])
        swept = sweeps.sweep(settings, share=(int(numbers[1]), int(numbers[2])), stop=stop)
    if swept.law:
        outcome = f"The law is in {swept.law}, and its plot in {swept.plot}. Give it to `vaultgemma plan --law`."
    else:
        outcome = "Run the command again to go on. The start that finds all the runs done fits the law."
    lines = [f"\n{swept.runs_done:,} of {'' if swept.law else 'at least '}{swept.runs:,} runs are done. {outcome}"]
    lines += [f"Warning: {warning}" for warning in swept.warnings]
    show(as_json, dataclasses.asdict(swept), wrap("\n".join([*lines, swept.notice])))


def plan(
    dataset_size: Annotated[int, typer.Option(help="Units in the private data set.")],
    epsilon: Annotated[float, typer.Option(help="The privacy budget.")],
    delta: Annotated[float, typer.Option(help="Usually about 1 / dataset size, or less.")],
    law: Annotated[str, typer.Option(help="A sweep's law.json, or the shipped law, speeches.")] = "speeches",
    flops: Annotated[float | None, typer.Option(help="The compute, in floating-point operations.")] = None,
    chips: Annotated[int | None, typer.Option(help="Or the compute as so many chips, with --hours.")] = None,
    hours: Annotated[float | None, typer.Option(help="How long those chips may run.")] = None,
    chip_flops: Annotated[float | None, typer.Option(help="A chip's peak per second. By default a TPU v6e's.")] = None,
    utilization: Annotated[float, typer.Option(help="The share of that peak to count on.")] = 0.4,
    width: Annotated[int | None, typer.Option(help="Fix the model's width.")] = None,
    batch_size: Annotated[int | None, typer.Option(help="Fix the expected batch size.")] = None,
    steps: Annotated[int | None, typer.Option(help="Fix the number of steps.")] = None,
    recipe: Annotated[str | None, typer.Option(help="Fix the recipe, by its name in the law.")] = None,
    out: Annotated[Path | None, typer.Option(help="Write the config to this new file, instead of showing it.")] = None,
    as_json: Json = False,
) -> None:
    """Choose the recipe, model size, batch, steps and learning rate for a budget, as a config that `train` accepts."""
    from vaultgemma.scaling import planning
    from vaultgemma.scaling.law import Law

    compute = planning.compute(flops=flops, chips=chips, hours=hours, chip_flops=chip_flops, utilization=utilization)
    budget = planning.Budget(epsilon=epsilon, delta=delta, dataset_size=dataset_size, flops=compute)
    planned = planning.plan(
        Law.load(law), budget, width=width, batch_size=batch_size, steps=steps, recipe=recipe, out=out
    )
    show(as_json, dataclasses.asdict(planned), planning.in_words(planned))


COMMANDS = (sweep, plan)
