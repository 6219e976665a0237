"""loss.png: the losses of the weights that a run descends from. Those with noise have their intervals.

The picture carries its own points, thinned, so that a later start reads only the rows that came after them.
"""

import contextlib
import io
import json
from pathlib import Path
from typing import Any

from vaultgemma.storage import files

LOSS = "heldout_loss"  # The name of data.heldout's loss in a row. Those of data.heldout_sets add a slash and theirs.
_NOISY = {"train_loss": "training, with 95% interval", "validation_loss": "validation, with 95% interval"}
_ENDS = ("_low", "_high")  # After a name, those of its interval, which are kept as curves of their own.
_MOST_POINTS = 400  # Of one curve.
_MOST_BARS = 10  # More intervals than these are drawn as a band.
_NOTE = "vaultgemma points 1"

Curves = dict[str, dict[int, float]]  # Each one's losses by step, in ascending order.


def losses_in(row: dict[str, Any]) -> dict[str, float]:
    names = [name for name in row if name.partition("/")[0] == LOSS]
    for name in _NOISY:
        # Rows from before there were intervals are left out, or their noise would pass for the loss.
        if all(isinstance(row.get(name + end), float) for end in ("", *_ENDS)):
            names += [name + end for end in ("", *_ENDS)]
    return {name: row[name] for name in names if isinstance(row[name], float)}


def extend(curves: Curves, rows: list[dict[str, Any]]) -> None:
    for row in rows:
        for curve in curves.values():
            # After a rollback, later points belong to weights that the run no longer descends from.
            while curve and next(reversed(curve)) > row["step"]:
                curve.popitem()
        for name, loss in losses_in(row).items():
            curves.setdefault(name, {})[row["step"]] = loss


def read(path: Path) -> tuple[Curves, int]:
    """The points of a plot, and how many bytes of metrics.jsonl they stand for. An older or a damaged plot has none."""
    from PIL import Image

    with contextlib.suppress(OSError, KeyError, ValueError, TypeError, SyntaxError):  # Pillow raises the last.
        points, through = json.loads(Image.open(io.BytesIO(path.read_bytes())).info[_NOTE])
        return {name: dict(pairs) for name, pairs in points.items()}, through
    return {}, 0


def draw(path: Path, curves: Curves, through: int, title: str, along: str = "step") -> None:
    from matplotlib.figure import Figure  # Late: a run without losses draws nothing.
    from matplotlib.ticker import MaxNLocator

    points = {name: _thinned(curve) for name, curve in curves.items() if curve}
    figure = Figure(figsize=(7, 4))
    axes = figure.add_axes((0.11, 0.12, 0.86, 0.8))
    for name in [name for name in points if name in _NOISY or name.partition("/")[0] == LOSS]:
        steps, losses = zip(*points[name], strict=True)
        label = _NOISY.get(name) or name.partition("/")[2] or "data.heldout"
        (line,) = axes.plot(steps, losses, marker="o" if len(steps) <= 100 else "", markersize=3, label=label)
        if name in _NOISY:
            low, high = ([curves[name + end][step] for step in steps] for end in _ENDS)
            points |= {
                name + end: [*zip(steps, ends, strict=True)] for end, ends in zip(_ENDS, (low, high), strict=True)
            }
            if len(steps) <= _MOST_BARS:
                axes.vlines(steps, low, high, color=line.get_color(), alpha=0.4, linewidth=3)
            else:
                axes.fill_between(steps, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    if set(points) - {LOSS}:
        axes.legend(loc="upper right")
    axes.set(xlabel=along, ylabel="loss (nats per token)")
    axes.set_title(title)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=120, metadata={_NOTE: json.dumps([points, through])})
    files.write(path, picture.getvalue(), replace=True)


def _thinned(curve: dict[int, float]) -> list[tuple[int, float]]:
    """The highest point of each stretch of steps, so that a spike shows, and the newest."""
    newest = next(reversed(curve))
    # A power of two, so that thinning again joins whole stretches, and the points do not show when it was drawn.
    stretch = 1 << (newest // _MOST_POINTS).bit_length()
    highest: dict[int, int] = {}
    for step, loss in curve.items():
        if loss >= curve[highest.get(step // stretch, step)]:
            highest[step // stretch] = step
    return [(step, curve[step]) for step in sorted({*highest.values(), newest})]
