"""What a new run commits to, and how it takes its folder, its place in the accounts and its ledger."""

import contextlib
import dataclasses
import functools
import logging

from jax.sharding import Mesh

from vaultgemma.data.accounts import Accounts
from vaultgemma.data.sequences import Sequences
from vaultgemma.errors import InputError
from vaultgemma.privacy import band_choice, calibration
from vaultgemma.privacy.ledger import Ledger, Plan
from vaultgemma.privacy.mechanism import Mechanism
from vaultgemma.privacy.settings import MOST_BANDS, PrivacyConfig
from vaultgemma.train import (
    budget,
    memory,
    public_text,
    texts,
)
from vaultgemma.train.preflight import Examined, Options, privacy_request

_log = logging.getLogger(__name__)
_MOST_EXPOSED = 10  # The most that delta times the number of units may be.


def entry_of(found: Examined, paid_by: Sequences | None = None, *, is_here: bool = True) -> budget.Entry:
    accounts = Accounts(paid_by or found.data, found.config.data.account)
    return budget.Entry(accounts, found.folder, found.ledger, is_here=is_here)


def claim(found: Examined, entry: budget.Entry, options: Options, mesh: Mesh, held: contextlib.ExitStack) -> Ledger:
    """Take the folder for this job, and begin its ledger if the run is new."""
    reserved = options.reserved
    if found.ledger:
        if reserved:
            reserved.check(found.ledger.plan)
        held.enter_context(found.folder.claim())
        found.ledger.check_current()
        entry.check_resume(found.ledger, found.config.debug.not_private() if found.course.steps else [])
        return found.ledger
    most, reasons = most_bands(found, mesh), found.not_private
    if reserved:
        plan, reasons = _plan_of(found, reserved.mechanism, None), [*reasons, *reserved.not_private]
        reserved.check(plan := dataclasses.replace(plan, search=reserved.search))
    else:
        plan = new_plan(found, options.driver, most)
    entry.check(plan, reasons, remake := functools.partial(at_epsilon, found, most))
    held.enter_context(found.folder.claim())
    entry.reserve(plan, reasons, remake)
    return Ledger.create(found.folder.ledger, plan, reasons)


def at_epsilon(found: Examined, most_bands: int, epsilon: float) -> Mechanism:
    """The run's mechanism, had it asked for this ε with no trust."""
    asked = dataclasses.replace(found.config.privacy, epsilon=None, total_epsilon=epsilon, noise_multiplier=None)
    return _calibrated(found, most_bands, asked)


def _calibrated(found: Examined, most_bands: int, config: PrivacyConfig) -> Mechanism:
    return calibration.plan(config, found.data.units, found.data.unit, found.data.paddings, most_bands, found.shared)


def most_bands(found: Examined, mesh: Mesh, room: int | None = None) -> int:
    """That privacy.bands=auto may take, on the devices of this mesh or on ones with so many bytes."""
    if found.data.unit != "sequence" and not found.data.group_key:
        return 1
    return memory.most_bands(found.config, texts.row_shape(found.config.data, found.data), mesh, room)


def new_plan(found: Examined, driver: str | None = None, most_bands: int = MOST_BANDS) -> Plan:
    """What a new run commits to. This calibrates, and writes nothing."""
    config, data, start = found.config.privacy, found.data, found.origin.start
    if config.enabled:
        if config.bands not in (1, "auto") and data.unit != "sequence" and not data.group_key:
            raise InputError(
                f"data.train is older than banded noise, and has no key to hide the order of its {data.unit}s. "
                "Prepare it again, or set privacy.bands=1."
            )
        _check_delta(config, data)
        _log.info("Calibrating for %s %ss%s.", f"{data.units:,}", data.unit, _blanks_in_words(data))
    calibrate = functools.partial(_calibrated, found, most_bands)
    mechanism = budget.within_total(config, calibrate, data, start, is_shared=found.shared is not None)
    return _plan_of(found, mechanism, driver)


def _plan_of(found: Examined, mechanism: Mechanism, driver: str | None) -> Plan:
    data, settings = found.data, privacy_request(found.config.privacy)
    plan = Plan(mechanism=mechanism, data_id=data.id, settings=settings, start=found.origin.start, silo=driver)
    plan = dataclasses.replace(plan, sources=data.source_ids, assumptions=data.assumptions)
    return public_text.named_in(plan, found.public)


def _blanks_in_words(data: Sequences) -> str:
    return ", blank ones included, which count in privacy.batch_size too" if data.paddings else ""


def _check_delta(config: PrivacyConfig, data: Sequences) -> None:
    """Refuse a delta at which ε says nothing."""
    default = dataclasses.replace(config, delta=None).delta_for(data.units, data.paddings)
    delta, is_fixed = config.delta or default, any(padding.epsilon for padding in data.paddings)
    if config.delta is None and not is_fixed:
        return
    fix = f"Lower it, or set privacy.delta=null for {default:.3g}."
    if is_fixed:  # A δ that followed the padded number would have to hold for every number that it might have been.
        fix = f"Set privacy.delta to a power of ten under one over the most {data.unit}s that such data could have."
    if delta > _MOST_EXPOSED / data.units:
        raise InputError(
            f"privacy.delta is {delta}, which is over {_MOST_EXPOSED}/N: a run could publish about "
            f"{delta * data.units:,.0f} of the {data.units:,} {data.unit}s and keep any ε. {fix}"
        )
    if delta >= sum(size * steps for size, steps in config.schedule()) / data.units:
        raise InputError(
            f"privacy.delta is {delta}, and a {data.unit} is no likelier than that to be sampled at all, so "
            f"any noise would give ε = 0. {fix}"
        )
    if config.delta is None and delta > 1 / data.units:
        _log.warning("The default δ of %g is large for %s %ss. %s", delta, f"{data.units:,}", data.unit, fix)


def notes_on_bands(ledger: Ledger) -> list[str]:
    mechanism, asked, notes = ledger.plan.mechanism, ledger.plan.settings.get("bands", 1), []
    if mechanism.clip_norm and asked == "auto":
        chosen = f"{mechanism.bands} bands" if mechanism.bands > 1 else "independent noise"
        notes.append(f"privacy.bands=auto comes to {chosen}, which the run keeps on any devices.")
    elif mechanism.clip_norm and mechanism.bands < asked:
        notes.append(
            f"There are fewer bands than privacy.bands={asked}: each needs a step, and a batch of units of its own."
        )
    return [*notes, band_choice.resumes_in_words(mechanism)] if mechanism.bands > 1 else notes
