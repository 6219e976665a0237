"""The lineage that an export carries in its config.json, and the guarantee that follows from it."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from vaultgemma.huggingface.source import ADAPTER_CONFIG, CONFIG, OUR_KEY, Source
from vaultgemma.model.pretrained import Model
from vaultgemma.privacy import federation, report
from vaultgemma.privacy.about import About
from vaultgemma.privacy.lineage import Lineage
from vaultgemma.privacy.report import AccountTotal, Report
from vaultgemma.storage import digests, files

REPORT = "privacy.json"
IN_ADAPTER = "auto_mapping"  # The key of adapter_config.json under which an adapter carries the same.
_VERSION = 6
_CHANGED = "The weights changed after their export, and no ledger saw how. They may reveal any text used since."


class Stamp(NamedTuple):
    """What an export says of itself. transformers keeps it when it saves the model again, trained further or not."""

    lineage: Lineage
    digests: list[str]  # Of the weights that the lineage is true of.
    about: About
    base: dict[str, Any]  # What an adapter was trained on. It is empty for whole weights.

    def lineage_of(self, weights: dict[str, np.ndarray], name: str) -> Lineage:
        """Guarantee: other weights keep the runs, whose data they still reveal, and gain a foreign entry."""
        if _digest(weights, "float32") in self.digests:
            return self.lineage
        return changed_by(self.lineage, name)


def changed_by(lineage: Lineage, name: str) -> Lineage:
    """After training that no ledger of ours saw."""
    return dataclasses.replace(lineage, foreign=(*lineage.foreign, name + _change_mark(lineage)))


def stamp(model: Model, weights: dict[str, np.ndarray], base: dict[str, Any] | None = None) -> dict[str, Any]:
    """The entry for config.json. `weights` are the model's, as they are written."""
    # Loading and saving in bfloat16 is common, and reads no data.
    accepted = [_digest(weights, dtype) for dtype in ("float32", "bfloat16")]
    record = {"version": _VERSION, "lineage": dataclasses.asdict(model.lineage), "weights": accepted}
    record["about"] = dataclasses.asdict(model.about.for_export())
    if base:
        record["base"] = base
    return {OUR_KEY: files.seal(record | {"accounts": [dataclasses.asdict(total) for total in model.accounts]})}


def read_accounts(source: Source, file: str = CONFIG) -> list[AccountTotal]:
    """The totals of the data, as they stood at the export."""
    totals = (_entry(source, file) or {}).get("accounts", ())
    return [AccountTotal(**total) for total in totals]


def read_stamp(source: Source, file: str = CONFIG) -> Stamp | None:
    """Guarantee: a lineage that is damaged or lost is refused. Without it, a later ε would leave out its runs."""
    record = _entry(source, file)
    if record is None:
        if "not_private_because" in (source.record(REPORT) or {}):
            raise source.damaged(file, f"is missing, though {REPORT} shows that this is an export")
        return None
    try:
        about = About.from_dict(record["about"]) if "about" in record else About()
        return Stamp(Lineage.from_dict(record["lineage"]), list(record["weights"]), about, dict(record.get("base", {})))
    except (KeyError, TypeError, ValueError):
        raise source.damaged(file, "holds no valid lineage") from None


def _entry(source: Source, file: str) -> dict[str, Any] | None:
    return source.sealed(file, _VERSION, within=IN_ADAPTER if file == ADAPTER_CONFIG else None)


def of_lineage(lineage: Lineage) -> Report:
    """Guarantee: weights are private only if the last thing that changed them was a private run of ours."""
    if not lineage.runs:
        return Report()
    found = federation.report_of(lineage) if lineage.side_by_side else report.of_lineage(lineage)
    if any(name.endswith(_change_mark(lineage)) for name in lineage.foreign):
        reasons = [_CHANGED, *found.not_private_because]
        none: dict[str, Any] = {"epsilon": None, "planned_epsilon": None} | vars(report.IfHonest())
        return dataclasses.replace(found, private=False, not_private_because=reasons, **none)
    return found


def _change_mark(lineage: Lineage) -> str:
    """It names the run, so that it outlives a second export and lapses once another run of ours follows."""
    return f" (changed after run {lineage.runs[-1].run_id})" if lineage.runs else ""


def _digest(weights: dict[str, Any], rounding: str) -> str:
    """Of the values, whatever dtype holds them. One weight at a time, to spare memory."""
    wide = (
        (name, weight.astype(rounding, copy=False).astype("float32", copy=False)) for name, weight in weights.items()
    )
    return files.digest({name: digests.sha256({name: weight}) for name, weight in wide})
