"""The commands that write a model for other libraries."""

import enum
from typing import Annotated

import typer

from vaultgemma.cli.output import Json, show


class Dtype(enum.StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


def export(
    model: Annotated[
        str, typer.Argument(help="A run folder, RUN@STEP, RUN@best, a Hugging Face folder or a hub name.")
    ],
    out: Annotated[str, typer.Option(help="A new or empty folder.")],
    dtype: Annotated[Dtype | None, typer.Option(help="Of the weights. By default they keep theirs.")] = None,
    as_json: Json = False,
) -> None:
    """Write a model as a folder that transformers loads, with its privacy report."""
    from vaultgemma import runs
    from vaultgemma.huggingface import exporting
    from vaultgemma.privacy.report import claim

    folder = exporting.destination(out)
    weights = runs.read_model(model)
    report = exporting.export(weights, folder, dtype=dtype.value if dtype else None)
    verdict = "These weights are NOT PRIVATE; README.md there says why."
    if report["private"]:
        verdict = f"{claim(report)}, for each {report['unit']}."
    values = {key: report[key] for key in ("private", "epsilon", "planned_epsilon", "delta", "unit")}
    show(as_json, {"path": str(folder), "step": weights.step, **values}, f"Exported to {out}. {verdict}")


COMMANDS = (export,)
