"""A law beside the losses that it was fitted on."""

import io

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from vaultgemma.scaling import fitting
from vaultgemma.scaling.law import CONFIDENCE, Law


def plot(law: Law) -> bytes:
    """A PNG with a panel for each size and a curve for each ratio, drawn to four times the sweep's steps."""
    grid, best = fitting.best_cells(law.observations)
    figure = Figure(figsize=(1 + 3 * max(len(grid.sizes), 2), 3.8), layout="constrained")
    panels = figure.subplots(1, len(grid.sizes), sharey=True, squeeze=False)[0]
    lengths = np.geomspace(grid.steps[0], 4 * grid.steps[-1], 8)
    for axes, size in zip(panels, grid.sizes, strict=True):
        fits = [[surface.at(size, steps) for surface in (law.surface, *law.replicates[:50])] for steps in lengths]
        for ratio in grid.ratios:
            losses = np.array([[fit(ratio) for fit in at_length] for at_length in fits])
            (line,) = axes.plot(lengths, losses[:, 0], label=f"σ/B = {ratio:g}")
            band = np.quantile(losses, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2], axis=1)
            axes.fill_between(lengths, *band, color=line.get_color(), alpha=0.2, linewidth=0)
            for steps in grid.steps:
                cell = best[size, ratio, steps]
                axes.plot(steps, cell.loss, "o" if cell.is_bracketed else "x", color=line.get_color(), markersize=4)
        axes.set(xscale="log", xlabel="steps", title=f"{size:,} parameters")
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.grid(alpha=0.3, which="both")
    panels[0].set_ylabel("held-out loss (nats per token)")
    panels[-1].legend(fontsize="small")
    title = (
        f"{law.origin.data}\n● best over learning rates   × not bracketed   band: the fit's {CONFIDENCE:.0%} interval"
    )
    figure.suptitle(title, fontsize="medium", parse_math=False)
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=100)
    return picture.getvalue()
