"""The guarantee. To believe the ε of a plain run, read these files in this order. They are the core.

    privacy/mechanism.py     every number that ε depends on
    privacy/schemes.py       what ties the sampler, the noise and the accountant together
    privacy/secret.py        where the keys come from
    privacy/sampling.py      a draw's units
    data/loader.py           those units as a batch
    privacy/gradient.py      a batch's noisy gradient
    privacy/randomness.py    the noise itself
    train/step.py            the update, from that gradient alone
    train/loop.py            the steps, with the secret kept inside
    train/releases.py        paying before anything is written
    privacy/ledger.py        the record of what was paid
    privacy/losses.py        one draw's privacy loss
    privacy/accounting.py    the ε of many draws
    privacy/lineage.py       the ε of a run and of those behind it

Hosts that cache their data pass rows to each other by data/exchange.py, which has its own argument.
The core takes on trust that a unit's loss reads that unit alone, that a prepared sequence belongs to one unit, and that
`storage.files`, `runtime.sharding` and `hosts` do what they say. It also trusts `train.start.open_run` to begin at the
first draw that is not charged, and to refuse other data or settings. A contract in pyproject.toml limits its imports.
Unless train.clipping=vmap, some norms come from options/bookkeeping.py or fused.py. Documents and users are put into
microbatches by options/by_size.py. Each has its own argument.

The total over all runs on a data set rests on `account`, options/adaptive.py, data/account*.py and train/budget.py.
The ε if silos are honest rests on `if_honest`, options/shared_noise.py, options/mixture.py and federated/shared_sum.py.
That a user's presence is protected rests on options/presence.py and data/stages/padding.py.
Beside it, `settings` and `calibration` turn a request into a mechanism, `report`, `statement`, `federation` and
`page` state the result, and each file in options/ changes one part of the core and has its own argument.
"""
