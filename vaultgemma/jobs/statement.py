"""`report MODEL --html FILE`: gather what is known of a model, and write the page that privacy/page.py makes of it."""

import contextlib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from vaultgemma import runs
from vaultgemma.checkpoints import about as abouts
from vaultgemma.checkpoints import federation
from vaultgemma.checkpoints.folder import RunFolder
from vaultgemma.data.accounts import Accounts
from vaultgemma.data.sequences import Sequences
from vaultgemma.errors import InputError
from vaultgemma.evals.auditing import results
from vaultgemma.huggingface.source import Source, locate
from vaultgemma.jobs import tune
from vaultgemma.privacy import page, report
from vaultgemma.privacy.about import UNRECORDED, About
from vaultgemma.privacy.federation import last_runs
from vaultgemma.privacy.lineage import Lineage
from vaultgemma.storage import digests, files
from vaultgemma.train import validation

_log = logging.getLogger(__name__)
_LONGEST_NAME = 200


class _Found(NamedTuple):
    kind: Literal["run", "export", "federation"]
    lineage: Lineage
    about: About
    weights: page.Weights | None


def write(
    model: str | Path,
    out: str | Path,
    *,
    data_name: str | None = None,
    user_field: str | None = None,
    audits: Sequence[str | Path] = (),
) -> dict[str, Any]:
    """Write a model's statement as one HTML file, and return its report.

    Args:
        model: A run folder, RUN@STEP, a federation's folder, or an export as a folder or a hub name.
        out: The file. One that ends in .html or .htm is replaced.
        data_name: What the reader calls the data set. By default it goes by the name of its prepared folder.
        user_field: The column that said whose each record is, for a model that has not recorded it.
        audits: For each audit to attach, its audit.dir or a file with what `audit --json` printed.
    """
    path = _destination(out)
    _check_name("--data-name", data_name)
    _check_name("--user-field", user_field)
    stored, name, step = runs.find(model)
    found = _of_run(stored, model, step) if isinstance(stored, RunFolder) else _of_export(stored, model)
    # After the weights: a running job charges before it saves, so this covers every draw behind them.
    content = runs.read_report(model)
    own = last_runs(found.lineage)
    if not own and (data_name or audits):
        raise InputError(f"No run of vaultgemma lies behind {model}. Leave out --data-name and --audit.")
    _check_user_field(found, user_field)
    subject = page.Subject(
        name=stored.public_name if isinstance(stored, Source) else abouts.name_of(name),
        report=report.from_dict(content),
        validation_totals=_validation_totals(stored) if isinstance(stored, RunFolder) else (),
        audits=tuple(results.read(audit, [run.mechanism for run in own], found.about) for audit in audits),
        data_name=data_name,
        user_field=user_field,
        **found._asdict(),
    )
    files.write(path, page.html(subject).encode(), replace=True)
    _log.info("Wrote the statement to %s.", out)
    if own and not (data_name or found.about.data):
        _log.info("It names the data set by its id alone. Give its name with --data-name.")
    if _has_users(found.lineage) and not (user_field or found.about.columns):
        _log.info("The users' column is not recorded. Give it with --user-field.")
    return content


def _of_run(folder: RunFolder, model: str | Path, step: str | None) -> _Found:
    ledger, weights = folder.open_ledger(), None
    if step or folder.saved():
        read = runs.read_model(model)
        weights = page.Weights(digest=digests.sha256(read.weights), step=read.step)
        if folder.frozen.exists():
            unmerged = digests.sha256(runs.read_unmerged(folder, step or str(read.step)))
            weights = page.Weights(digest=unmerged, step=read.step, merged_digest=weights.digest)
    return _Found("run", ledger.lineage(), abouts.read(folder, ledger, asks_data=True), weights)


def _of_export(stored: Source | Path, model: str | Path) -> _Found:
    """Or of a federation's folder, whose model is one."""
    lineage, about, weights = Lineage(), About(), None
    if isinstance(stored, Source) or locate(stored / federation.SERVERS_MODEL):
        read = runs.read_model(model)
        lineage, about, weights = read.lineage, read.about, page.Weights(digest=digests.sha256(read.weights))
    if isinstance(stored, Source):
        is_known = about.software and not lineage.side_by_side  # A federation's export knows only its server.
        return _Found("export", lineage, about if is_known else about.joined(About(software=(UNRECORDED,))), weights)
    lineage, silos = runs.read_lineage(model), _silos_in(stored)
    for run in last_runs(lineage):
        about = about.joined(silos.get(run.run_id, About(software=(UNRECORDED,))))
    return _Found("federation", lineage, about, weights)


def _silos_in(folder: Path) -> dict[str, About]:
    """By run id, those that trained in a federation's own folder."""
    found = {}
    for name in files.entries(folder / federation.SILOS):
        if (silo := RunFolder(folder / federation.SILOS / name)).ledger.is_dir() and files.entries(silo.ledger):
            ledger = silo.open_ledger()
            found[ledger.own().run_id] = abouts.read(silo, ledger, asks_data=True)
    return found


def _validation_totals(folder: RunFolder) -> tuple[report.AccountTotal, ...]:
    """Only from an account that holds this run's scores: any other would give too small a total."""
    settings = folder.last_config().get("data", {})
    if searched := tune.validation_of(folder.path.parent):
        settings, folder = settings | {"validation": searched}, RunFolder(folder.path.parent)
    for elsewhere in dict.fromkeys([None, settings.get("account")]) if settings.get("validation") else ():
        with contextlib.suppress(InputError, OSError):
            accounts = Accounts(Sequences(settings["validation"]), elsewhere)
            names = [[item.name for item in kept.view().items.values()] for kept in accounts.kept]
            if all(validation.name_in_accounts(folder) in own for own in names):
                return tuple(accounts.totals())
    return ()


def _has_users(lineage: Lineage) -> bool:
    return any(run.mechanism.unit == "user" for run in last_runs(lineage))


def _check_user_field(found: _Found, user_field: str | None) -> None:
    if user_field and not _has_users(found.lineage):
        raise InputError("This model's unit is not the user, so no column names its units. Leave out --user-field.")
    if user_field and found.about.columns and user_field not in found.about.columns:
        recorded = " and ".join(map(repr, found.about.columns))
        raise InputError(f"--user-field is {user_field!r}, but the data was prepared with {recorded}. Leave it out.")


def _check_name(flag: str, name: str | None) -> None:
    if name is not None and not 0 < len(name.strip()) <= _LONGEST_NAME:
        raise InputError(f"{flag} must have from 1 to {_LONGEST_NAME} characters. Change it, or leave it out.")


def _destination(out: str | Path) -> Path:
    """Refuses a place where the page would take the place of something else, such as the data or the report."""
    path = files.stored_path(out)
    if not files.is_remote(path):
        path = path.resolve()
    if path.exists() and not (path.is_file() and (path.suffix.lower() in (".html", ".htm") or not path.stat().st_size)):
        raise InputError(f"--html {out} exists, and is not an HTML file. Name a file such as statement.html.")
    files.check_can_create(path, "--html")
    return path
