"""A plan in words."""

import textwrap

from vaultgemma.privacy.statement import format_epsilon
from vaultgemma.scaling.law import CONFIDENCE
from vaultgemma.scaling.planning import Planned, Run


def in_words(planned: Planned) -> str:
    budget, (low, high) = planned.budget, planned.interval
    runs = {"this plan": planned} | {f"4 × {name}": run for name, run in planned.more.items()}
    paragraphs = [
        f"The law: {planned.law}. Its losses are those of that text.",
        *(f"Warning: {warning}" for warning in planned.warnings),
    ]
    lines = [
        *([] if planned.path else [planned.config]),
        f"ε = {budget.epsilon:g}, δ = {budget.delta:g}, {budget.dataset_size:,} units and {budget.flops:.3g} FLOPs:",
        f"  model           {planned.layers} layers of width {planned.width:,}: {planned.parameters:,} parameters",
        f"  batch           {planned.batch_size:,}, capped at {planned.max_batch_size:,}, for {planned.steps:,} steps",
        f"  noise           multiplier {planned.noise_multiplier}, which spends ε = {format_epsilon(planned.epsilon)}",
        f"  learning rate   {planned.learning_rate:g}",
        f"  predicted loss  {planned.predicted_loss:.3f} ({CONFIDENCE:.0%} interval {low:.3f} to {high:.3f})",
        "",
        f"  {'':12}{'loss':>8}{'parameters':>16}{'batch':>16}{'steps':>12}",
        *(_row(name, run) for name, run in runs.items()),
        "",
        *(textwrap.fill(paragraph, 100) for paragraph in paragraphs),
    ]
    if planned.path:
        lines += ["", f"Next: vaultgemma train {planned.path} data.train=FOLDER data.heldout=FOLDER"]
    return "\n".join(lines)


def _row(name: str, run: Run) -> str:
    numbers = f"{run.predicted_loss:8.3f}{run.parameters:16,}{run.batch_size:16,}{run.steps:12,}"
    return f"  {name:12}{numbers}{'  FAR OUTSIDE THE SWEEP' * run.extrapolates_far}"
