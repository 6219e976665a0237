"""The commands that train, and that try or measure the training step."""

import contextlib
import dataclasses
import logging
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from vaultgemma.cli import multihost
from vaultgemma.cli.output import Json, say, show, wrap
from vaultgemma.errors import InputError
from vaultgemma.runtime import signals

if TYPE_CHECKING:
    from vaultgemma.train.loop import Result

_Config = Annotated[str, typer.Argument(help="A YAML file, or the name of a shipped config such as tiny.")]
_Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Changes to the config.")]


def demo(
    overrides: _Overrides = None,
    out: Annotated[Path, typer.Option(help="Where the data and the run go.")] = Path("runs/demo"),
    as_json: Json = False,
) -> None:
    """Train a small model on early State of the Union speeches, then privately on later ones, in a few minutes."""
    with signals.stop_requests() as stop:
        from vaultgemma import demo as demos

        result = demos.demo(out, overrides or [], stop=stop)
    baseline = f"A unigram model fitted on the held-out text scores {result.unigram_loss:.3f}."
    show(as_json, result.summary(), _outcome(result, baseline, f"\nSample: {result.sample}"))


def train(
    config: _Config,
    overrides: _Overrides = None,
    distributed: multihost.Distributed = False,
    coordinator: multihost.Coordinator = None,
    hosts: multihost.Hosts = None,
    host_index: multihost.HostIndex = None,
    stopped_status: Annotated[
        int, typer.Option(min=0, max=255, help="The exit status when a signal has stopped the run before its end.")
    ] = 0,
    print_on_every_host: Annotated[
        bool, typer.Option("--print-on-every-host", help="Show progress on all hosts, since any of them may lead.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Make a start's checks and print its plan. Write and spend nothing.")
    ] = False,
    topology: Annotated[
        str | None,
        typer.Option(help="With --dry-run: one slice such as v6e-256, or one host's GPUs such as h100-8 or gpu-8."),
    ] = None,
    slices: Annotated[int | None, typer.Option(help="With --topology: how many of those. By default 1.")] = None,
    shared: Annotated[
        list[str] | None,
        typer.Option(metavar="FOLDER", help="With --dry-run: a folder that all hosts see, or gs:// for none."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Train with DP-SGD, or resume the run in run.dir. SIGTERM and Ctrl-C save and exit."""
    if not dry_run and (topology is not None or shared):
        raise InputError("--topology and --shared describe the hosts of a dry run. Add --dry-run, or leave them out.")
    if slices is not None and topology is None:
        raise InputError("--slices counts the slices of a --topology. Give both, or neither.")
    if topology is not None and (distributed or coordinator):
        raise InputError("--topology stands in for the hosts. Leave it out, or --distributed and --coordinator.")
    with_peers = multihost.joined(distributed, coordinator, hosts, host_index)
    if dry_run:
        _dry_run(config, overrides or [], with_peers, topology, 1 if slices is None else slices, shared or [], as_json)
        return
    with signals.stop_requests() as stop:
        from vaultgemma import config as configs
        from vaultgemma import hosts as job
        from vaultgemma.train.settings import RunConfig

        with with_peers:
            if print_on_every_host:
                logging.getLogger("vaultgemma").setLevel(logging.INFO)
            settings = job.together(lambda: configs.load(RunConfig, config, overrides or []))
            from vaultgemma.train import loop

            result = loop.train(settings, stop=stop)
    if job.is_leader():
        show(as_json, result.summary(), "" if as_json else _outcome(result, stop_after=settings.train.stop_after))
    elif print_on_every_host:
        say(_saved(result), sys.stderr)
    is_at_its_stop = settings.train.stop_after is not None and result.step >= settings.train.stop_after
    if result.public_steps_left or not (result.finished or is_at_its_stop):
        raise typer.Exit(stopped_status)


def _dry_run(
    config: str,
    overrides: list[str],
    with_peers: contextlib.AbstractContextManager[None],
    topology: str | None,
    slices: int,
    shared: list[str],
    as_json: bool,
) -> None:
    os.environ["JAX_COMPILATION_CACHE_DIR"] = ""  # It would be written to.
    if topology is not None:
        os.environ["JAX_PLATFORMS"] = "cpu"  # This host's chips may belong to a job that is running.
    from vaultgemma import config as configs
    from vaultgemma import hosts as job
    from vaultgemma.pod import machines
    from vaultgemma.train.settings import RunConfig

    with with_peers:
        settings = job.together(lambda: configs.load(RunConfig, config, overrides))
        from vaultgemma.train.dry_run import dry_run

        plan = dry_run(settings, None if topology is None else machines.named(topology, slices), shared)
        answers = job.is_leader()
    if answers:
        show(as_json, dataclasses.asdict(plan), wrap(str(plan)))


def compile(
    config: _Config,
    overrides: _Overrides = None,
    topology: Annotated[
        str, typer.Option(help="A TPU slice, v6e-1 to v6e-256; or h100-N, N GPUs in hosts of 8.")
    ] = "v6e-8",
    slices: Annotated[int, typer.Option(help="How many such slices.")] = 1,
    hlo: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the optimised program here.")] = None,
    as_json: Json = False,
) -> None:
    """Compile the training step for TPUs or GPUs that are not attached: memory, collectives and an estimated time."""
    os.environ["JAX_PLATFORMS"] = "cpu"  # JAX would otherwise take any chips that this host has.
    from vaultgemma import config as configs
    from vaultgemma.pod import compilation
    from vaultgemma.train.settings import RunConfig

    compiled = compilation.compile_for(configs.load(RunConfig, config, overrides or []), topology, slices, hlo)
    show(as_json, dataclasses.asdict(compiled), str(compiled))


def bench(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[CONFIG]... [KEY=VALUE]...", help="By default short, long, tiny and uneven."),
    ] = None,
    batch_size: Annotated[int, typer.Option(help="Expected sequences in a step.")] = 64,
    pairs: Annotated[int, typer.Option(help="Private and non-private steps to time, in turn.")] = 5,
    profile: Annotated[Path | None, typer.Option(help="Trace one more private step into this folder.")] = None,
    lengths_from: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="Time text as long as these public documents or users.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Measure what privacy costs in time and memory, on random tokens."""
    from vaultgemma import bench as benchmarks

    names = [argument for argument in arguments or [] if "=" not in argument]
    overrides = [argument for argument in arguments or [] if "=" in argument]
    cases = benchmarks.bench(
        names, overrides, batch_size=batch_size, pairs=pairs, profile=profile, lengths_from=lengths_from
    )
    show(as_json, {"cases": [dataclasses.asdict(case) for case in cases]}, "\n".join(map(str, cases)))


def _saved(result: "Result") -> str:
    if left := result.public_steps_left:
        return f"The run in {result.run_dir} is saved with {left:,} public steps left, and has spent no privacy."
    return f"Step {result.step:,} is saved in {result.run_dir}."


def _outcome(result: "Result", *more: str, stop_after: int | None = None) -> str:
    from vaultgemma import runs
    from vaultgemma.privacy.report import in_words
    from vaultgemma.privacy.statement import format_epsilon

    report = runs.read_report(result.run_dir)
    ending = "Run `train` or `demo` on it again to resume."
    if result.public_steps_left:
        return wrap(f"\n{_saved(result)} {ending}")
    if stop_after is not None and result.step >= stop_after:
        ending = "To resume, raise train.stop_after or leave it out."
    if result.finished:
        ending = "The budget is spent." if result.steps_charged == report["steps_planned"] else "It has cooled down."
    before = ""
    if result.step and result.first_heldout_loss is not None:
        before = (
            f", from {result.first_heldout_loss:.3f} before the {'private steps' if result.private else 'first step'}"
        )
    loss = [] if result.heldout_loss is None else [f"Held-out loss: {result.heldout_loss:.3f} nats per token{before}."]
    if result.validation_interval:
        least, most = result.validation_interval
        loss.append(
            f"Validation loss: {result.validation_loss:.3f} nats per token, and with 95% confidence between "
            f"{least:.3f} and {most:.3f}. The run's scores cost the units set aside ε = "
            f"{format_epsilon(result.validation_epsilon)}."
        )
    if result.best_step not in (None, result.step):
        loss.append(f"It was lower at step {result.best_step:,}. To use that model, name it as {result.run_dir}@best.")
    lines = [f"\n{_saved(result)} {ending}", *loss, *more]
    return wrap("\n".join([*lines, "", in_words(report)]))


def check(
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[CONFIG] [KEY=VALUE]...", help="By default vaultgemma_1b.")
    ] = None,
    scratch: Annotated[
        str | None, typer.Option(help="A folder or gs:// URL that all hosts see, for the short run's files.")
    ] = None,
    distributed: multihost.Distributed = False,
    coordinator: multihost.Coordinator = None,
    hosts: multihost.Hosts = None,
    host_index: multihost.HostIndex = None,
    as_json: Json = False,
) -> None:
    """Try the devices at hand: the noise, the clipping, a short private run and the speed. Exits 1 if one fails."""
    names = [argument for argument in arguments or [] if "=" not in argument]
    overrides = [argument for argument in arguments or [] if "=" in argument]
    if len(names) > 1:
        raise InputError(f"check takes one config, and was given {' and '.join(names)}. Write settings as KEY=VALUE.")
    with multihost.joined(distributed, coordinator, hosts, host_index):
        from vaultgemma import hosts as job
        from vaultgemma.jobs import check as checks

        result = checks.check(names[0] if names else None, overrides, scratch=scratch)
        answers = result.device is None or job.is_leader()
    if answers:
        show(as_json, dataclasses.asdict(result), str(result))
    else:
        say(str(result), sys.stderr)  # The host whose log a user follows need not be the leader.
    if not result.passed:
        raise typer.Exit(1)


COMMANDS = (demo, train, bench, compile, check)
