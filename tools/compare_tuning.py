"""What a search costs by each way of accounting, and how often `tune` picks well on MedQuAD with users as units.

usage: tools/run python tools/compare_tuning.py costs
       tools/run python tools/compare_tuning.py MEDQUAD.jsonl.gz OUT [BY_COMMAND]

The second form makes ten searches with secret noise, and trains each rate in full to see which is best. With
BY_COMMAND, only so many searches start the command, and the others call its function here and share their compiled
steps. It resumes in OUT. MedQuAD is public, so the full runs are scored exactly, and each search or run gets a copy of
the data with an empty account.
"""

import dataclasses
import gzip
import json
import math
import shutil
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vaultgemma.privacy import accounting, calibration
from vaultgemma.privacy.mechanism import Mechanism
from vaultgemma.privacy.options import selection
from vaultgemma.privacy.settings import PrivacyConfig

RATES = (0.003, 0.01, 0.03, 0.1, 0.3)
SEARCHES = 10
FULL_RUNS = 2  # Of each rate.
CHARACTERS = 160  # That are kept of each record.
SETTINGS = (
    "model.layers=1 model.width=32 model.heads=2 model.head_size=16 model.mlp_width=64 data.sequences_per_unit=1 "
    "privacy.epsilon=2 privacy.batch_size=256 privacy.steps=100 optimizer.name=adamw optimizer.warmup_steps=5 "
    "train.checkpoint_every=100"
)


def costs() -> None:
    """Five candidates, for a run of 100 steps of 256 among 5,000 units at ε = 2."""
    import dp_accounting

    count = len(RATES)
    run = calibration.plan(PrivacyConfig(batch_size=256, steps=100, epsilon=2, delta=1e-5), 5000)
    (phase,) = run.phases

    def show(name: str, epsilon: float) -> None:
        print(f"| {name} | {epsilon:.2f} | {epsilon / accounting.epsilon(run):.2f} |", flush=True)

    def with_trials(trial: Mechanism) -> float:
        return accounting.composed([(trial, trial.steps)] * count + [(run, run.steps)], run.delta)

    def changed(**changes: Any) -> Mechanism:
        return dataclasses.replace(run, phases=(dataclasses.replace(phase, **changes),))

    show("Five full runs, composed", accounting.composed([(run, run.steps)] * count, run.delta))
    draw = dp_accounting.PoissonSampledDpEvent(256 / 5000, dp_accounting.GaussianDpEvent(phase.noise_multiplier))
    whole = dp_accounting.SelfComposedDpEvent(draw, phase.steps)
    # A run that takes a rate at random finds one of the best three with a chance of 3/5.
    for mean in (count, math.log(10) * count / 3):
        for name, shape in (("Poisson", math.inf), ("logarithmic", 0)):
            event = dp_accounting.dp_event.RepeatAndSelectDpEvent(whole, mean, shape)
            accountant = dp_accounting.rdp.RdpAccountant(list(range(2, 128))).compose(event)
            show(f"Repeat and select, {name}, mean {mean:.1f}", accountant.get_epsilon(run.delta))
    half = changed(batch_size=128, max_batch_size=None, noise_multiplier=phase.noise_multiplier / 2)
    show("Trials with half the batch and half the noise", with_trials(half))
    fifth = dataclasses.replace(changed(max_batch_size=None), dataset_size=1000)
    show("Trials on a fifth of the units each", accounting.composed([(fifth, 100), (run, 100)], run.delta))
    show("Trials with a fifth of the steps", with_trials(changed(steps=phase.steps // count)))
    show("Trials with all the steps and a smaller batch", with_trials(selection.trial_for(run, count)))


def prepare_once(source: Path, out: Path) -> None:
    from vaultgemma.data.prepare import prepare

    if (out / "data").exists():
        return
    with gzip.open(source, "rt", encoding="utf-8") as file:
        records = [{"user": record["user"], "text": record["text"][:CHARACTERS]} for record in map(json.loads, file)]
    made = out / "prepared"
    split = {"validation": 0.1, "validation_out": made / "validation"}
    units = {"unit": "user", "user_field": "user"}
    prepare(records, made / "train", sequence_length=32, tokenizer="bytes", filters=False, workers=1, **units, **split)
    made.rename(out / "data")  # Copies would otherwise lead back to this one's account.


def remembered(out: Path, name: str, work: Callable[[Path, list[str]], dict]) -> dict:
    folder, saved = out / name, out / f"{name}.json"
    if not saved.exists():
        if not folder.exists():
            shutil.copytree(out / "data", folder)
        saved.write_text(
            json.dumps(work(folder, [*SETTINGS.split(), f"data.train={folder}/train", f"run.dir={folder}/run"]))
        )
        shutil.rmtree(folder)
    return json.loads(saved.read_text())


def by_command(folder: Path, settings: list[str]) -> dict:
    tries = f"optimizer.learning_rate={','.join(map(str, RATES))}"
    command = ["tune", "tiny", "--try", tries, *settings, f"data.validation={folder}/validation", "--json"]
    done = subprocess.run([sys.executable, "-m", "vaultgemma", *command], stdout=subprocess.PIPE, check=True)
    if not (found := json.loads(done.stdout))["finished"]:
        sys.exit("Stopped. Run the command again to go on.")
    return found


def by_function(folder: Path, settings: list[str]) -> dict:
    from vaultgemma.jobs.tune import tune

    found = tune("tiny", {"optimizer.learning_rate": RATES}, [*settings, f"data.validation={folder}/validation"])
    if not found.finished:
        sys.exit("Stopped. Run the command again to go on.")
    return dataclasses.asdict(found)


def share_compiled_steps() -> None:
    from vaultgemma.train import memory

    fit_run, steps = memory.fit_run, {}

    def shared(config: Any, mechanism: Mechanism, *rest: Any) -> Any:
        if (key := (config.model, config.optimizer, mechanism, *rest)) not in steps:
            steps[key] = fit_run(config, mechanism, *rest)
        return steps[key]

    memory.fit_run = shared


def full_run(out: Path, rate: float, number: int) -> float:
    from vaultgemma import config, runs
    from vaultgemma.evals.loss import evaluate_loss
    from vaultgemma.train import loop
    from vaultgemma.train.settings import RunConfig

    def work(folder: Path, settings: list[str]) -> dict:
        result = loop.train(config.load(RunConfig, "tiny", [*settings, f"optimizer.learning_rate={rate}"]))
        if not result.finished:
            sys.exit("Stopped. Run the command again to go on.")
        return {"loss": evaluate_loss(runs.load_model(result.run_dir), folder / "validation").loss}

    return remembered(out, f"full-{rate}-{number}", work)["loss"]


def main(source: Path, out: Path, commands: int) -> None:
    prepare_once(source, out)
    share_compiled_steps()
    ways = [by_command if number < commands else by_function for number in range(SEARCHES)]
    found = [remembered(out, f"search-{number}", way) for number, way in enumerate(ways)]
    picks = [RATES.index(float(each["settings"]["optimizer.learning_rate"])) for each in found]
    losses = [[full_run(out, rate, number) for number in range(FULL_RUNS)] for rate in RATES]
    print("| Rate | Loss of a full run | Mean votes of its trial | Picked |\n|---|---|---|---|")
    for place, (rate, own) in enumerate(zip(RATES, losses, strict=True)):
        votes = statistics.mean(each["trials"][place]["votes"] or 0 for each in found)
        spread = f"{statistics.mean(own):.3f} ± {statistics.stdev(own):.3f}"
        print(f"| {rate} | {spread} | {round(votes)} | {picks.count(place)} |")
    best = losses.index(min(losses, key=statistics.mean))
    print(f"The best or its neighbour in {sum(abs(pick - best) <= 1 for pick in picks)} of {SEARCHES} searches.")
    print(f"ε = {max(each['epsilon'] for each in found)}, of which the run alone has {found[0]['run_epsilon']}.")


if __name__ == "__main__":
    if sys.argv[1:] == ["costs"]:
        costs()
    elif len(sys.argv) in (3, 4):
        main(Path(sys.argv[1]), Path(sys.argv[2]).absolute(), int(sys.argv[3]) if sys.argv[3:] else SEARCHES)
    else:
        sys.exit(__doc__)
