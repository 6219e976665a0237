"""An audit's result as a file, and what it has in common with a run."""

import json
import math
from pathlib import Path
from typing import Any, Literal

from vaultgemma.errors import InputError
from vaultgemma.privacy.about import UNRECORDED, About
from vaultgemma.privacy.mechanism import Mechanism
from vaultgemma.privacy.page import Audited
from vaultgemma.storage import files

NAME = "result.json"
_VERSION = 1
_MOST_BYTES = 2**20
_FIX = "Give the audit.dir of an audit, or a file with what `vaultgemma audit --json` printed."
_TESTED = ("dataset_size", "clip_norm", "phases", "strategy", "curves")  # What the sampler and the noise read.


def keep(folder: Path, result: dict[str, Any]) -> None:
    files.write_sealed(folder / NAME, {"version": _VERSION, **result}, replace=True)


def read(name: str | Path, mechanisms: list[Mechanism], about: About) -> Audited:
    """The audit in a folder or a file, beside the `mechanisms` of a run or of its silos."""
    try:
        result = _record(files.local_path(name))
        if result["from_private_data"]:
            raise InputError(
                f"--audit {name} trained on private text (audit.mix), so its result is as private as the text, and "
                "cannot go on the page. Attach an audit without audit.mix."
            )
        return _beside(result, mechanisms, about)
    except files.DamagedError as error:
        raise InputError(f"--audit {name} has no result: {error}. Run that audit again, which writes it.") from None
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"--audit {name} cannot be read: {error.strerror}. {_FIX}") from None
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
        raise InputError(f"--audit {name} is not an audit's result. {_FIX}") from None


def _record(path: Path) -> dict[str, Any]:
    if path.is_dir():
        return files.read_sealed(path / NAME, _VERSION)
    with path.open("rb") as file:
        return json.loads(file.read(_MOST_BYTES))


def _beside(result: dict[str, Any], mechanisms: list[Mechanism], about: About) -> Audited:
    bound, largest, confidence = (
        float(result[key]) for key in ("epsilon_lower_bound", "largest_possible_bound", "confidence")
    )
    claimed = None if result["epsilon"] is None else float(result["epsilon"])
    if not math.isfinite(bound + largest + confidence + (claimed or 0)):
        raise ValueError("not finite")
    verdict: Literal["refuted", "no claim", "too weak", "consistent"] = "consistent"
    if claimed is None:
        verdict = "no claim"
    elif bound > claimed:
        verdict = "refuted"
    elif largest <= claimed:
        verdict = "too weak"

    same_software = same_settings = None
    tested = set(result.get("software") or [UNRECORDED])
    if UNRECORDED not in {*tested, *about.software}:
        same_software = tested == set(about.software)
    if result.get("mechanism"):
        theirs = _settings(Mechanism.from_dict(result["mechanism"]))
        same_settings = all(_settings(mechanism) == theirs for mechanism in mechanisms)
    return Audited(
        verdict=verdict,
        lower_bound=bound,
        epsilon=claimed,
        confidence=confidence,
        kind=str(result["kind"]),
        finished=bool(result["finished"]),
        same_software=same_software,
        same_settings=same_settings,
    )


def _settings(mechanism: Mechanism) -> list[Any]:
    return [getattr(mechanism, name) for name in _TESTED]
