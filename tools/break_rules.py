"""Break each privacy rule in a copy of the code, and check that its test then fails.

usage: tools/run python tools/break_rules.py [WORD]   (WORD selects faults by name)
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent


class Fault(NamedTuple):
    name: str  # Begins with the rule's number in docs/privacy.md.
    source: str
    right: str
    wrong: str
    test: str  # A file under tests/, and words for pytest's -k.


# fmt: off
FAULTS = [
    Fault("1 a resume accepts other settings", "train/inputs.py",
          'check_unchanged("privacy", plan.settings, _request(config))', "pass",
          "train/test_loop.py resume_refuses"),
    Fault("1 a resume accepts other data", "train/inputs.py",
          "data.id != plan.data_id", "False",
          "train/test_loop.py resume_refuses"),
    Fault("1 the microbatch moves the cap", "sharding.py",
          "return -(-units // rows), rows", "return units // rows, rows",
          "data/test_loader.py any_layout"),
    Fault("1 hosts may differ in their settings", "train/loop.py",
          "hosts.check_agreement(inputs.shared_by_hosts(config, data, heldout))", "pass",
          "train/test_hosts.py different_settings"),
    Fault("2 every lane reads the first share", "data/loader.py",
          "shares[np.argsort(order)]", "shares[0 * order]",
          "data/test_loader.py any_layout"),
    Fault("1 N leaves out an emptied unit", "data/preparing/cleaning.py",
          "table = np.array(rows, DOCUMENT)", "table = np.array([row for row in rows if row[3]], DOCUMENT)",
          "data/test_units.py emptied_one_stays"),
    Fault("2 the rate is 2% high", "privacy/sampling.py",
          "log1p(-batch_size /", "log1p(-1.02 * batch_size /",
          "privacy/test_sampling.py accounted_rate"),
    Fault("2 truncation keeps the first units", "privacy/sampling.py",
          "indices[np.sort(shuffled[: phase.max_batch_size])]", "indices[: phase.max_batch_size]",
          "privacy/test_sampling.py favours_no_unit"),
    Fault("2 an empty batch is redrawn", "privacy/sampling.py",
          "return indices[indices < dataset_size]",
          "return indices[indices < dataset_size] if indices[0] < dataset_size else "
          "_poisson(stream, dataset_size, batch_size)",
          "privacy/test_sampling.py not_redrawn"),
    Fault("3 devices sum before clipping", "privacy/gradient.py",
          "total, norms = clip_and_sum(grads,", "total, norms = clip_and_sum(jax.lax.psum(grads, 'fsdp'),",
          "privacy/test_gradient.py devices_meet_once"),
    Fault("3 the model axis clips each shard alone", "privacy/gradient.py",
          "norms = jnp.sqrt(bookkeeping.guarded(squared, magnitude))",
          "norms = jnp.sqrt(bookkeeping.guarded(squared, magnitude) / jax.sharding.get_abstract_mesh().shape['model'])",
          "privacy/test_gradient.py model_axis"),
    Fault("3 book-keeping drops the cross terms among a unit's sequences", "privacy/bookkeeping.py",
          "terms = [left * right]",
          "terms = [left * right * (jnp.arange(left.shape[-1])[:, None] // 12 == jnp.arange(left.shape[-1]) // 12)]",
          "privacy/test_gradient.py clipped_as_one"),
    Fault("3 a user is split between sources", "data/preparing/intake.py",
          "else _hash(owner)", "else _hash([owner, index])",
          "data/test_units.py across_sources"),
    Fault("3 a user is split between spellings", "data/sources/reading.py",
          "users.canonical(cells.user)", "str(cells.user)",
          "data/test_units.py across_sources"),
    Fault("3 a sequence mixes users", "data/preparing/grouping.py",
          "np.cumsum(owned) - owned, counts", "np.maximum(np.cumsum(owned) - owned - 2, 0), counts",
          "data/test_units.py across_sources"),
    Fault("3 deduplication crosses users", "data/preparing/deduplication.py",
          'key if self._job.unit == "user" else 0', "0",
          "data/test_units.py only_within_a_unit"),
    Fault("3 mixing weighs a unit's text", "data/preparing/mixing.py",
          'piece.characters if job.unit == "sequence" else piece.documents', "piece.characters",
          "data/test_units.py changes_no_other"),
    Fault("3 one user's notes steer the choice among another's", "data/loader.py",
          "secret, draw, int(units.flat[row]))", "secret, draw, owned.start)",
          "train/test_units.py 50_notes"),
    Fault("3 the norm misses a weight", "privacy/gradient.py",
          "(leaf) for leaf in leaves])", "(leaf) for leaf in leaves[1:]])",
          "privacy/test_gradient.py one_more_row"),
    Fault("3 the norm is in half precision", "privacy/gradient.py",
          "jnp.square(grad.astype(jnp.float32))", "jnp.square(grad)",
          "privacy/test_gradient.py half_precision"),
    Fault("3 a NaN is multiplied by zero", "privacy/gradient.py",
          "jnp.where(finite, row * scale, 0)", "row * scale",
          "privacy/test_clipping_properties.py whatever_it_holds"),
    Fault("3 padding rows count", "privacy/gradient.py",
          "is_real & finite", "finite",
          "privacy/test_gradient.py wherever_they_lie"),
    Fault("3 book-keeping drops the tied table's cross term", "privacy/bookkeeping.py",
          "terms.append(2 * ", "terms.append(0 * ",
          "privacy/test_gradient.py tied_weights"),
    Fault("3 book-keeping trusts a cancelled norm", "privacy/bookkeeping.py",
          "2.0**-13 * jnp", "0 * jnp",
          "privacy/test_bookkeeping.py nearly_cancel"),
    Fault("3 book-keeping rounds its scaled factor", "privacy/bookkeeping.py",
          "[high.astype(dtype), (scaled - high).astype(dtype)]", "[high.astype(dtype)]",
          "privacy/test_bookkeeping.py clipped_exactly"),
    Fault("3 book-keeping sums a Gram entry in one run", "privacy/bookkeeping.py",
          "_LONGEST_RUN = 512", "_LONGEST_RUN = 2**30",
          "privacy/test_bookkeeping.py in_runs"),
    Fault("3 book-keeping keeps a NaN factor", "privacy/bookkeeping.py",
          "jnp.any(~finite)", "jnp.all(~finite)",
          "privacy/test_bookkeeping.py not_finite"),
    Fault("3 book-keeping ignores underflow", "privacy/bookkeeping.py",
          " + underflow", "",
          "privacy/test_bookkeeping.py any_scale"),
    Fault("4 the noise ignores the clip norm", "privacy/gradient.py",
          "phase.noise_multiplier * (mechanism.clip_norm or 0)", "phase.noise_multiplier",
          "privacy/test_gradient.py accounted_scale"),
    Fault("4 the step adds no noise", "train/step.py",
          "transformation.update(noisy,", "transformation.update(total,",
          "train/test_step.py one_noise"),
    Fault("4 weights share noise", "privacy/randomness.py",
          "(counters, stream, 0, 0)", "(counters, 0, 0, 0)",
          "privacy/test_gradient.py shared_by_no"),
    Fault("4 steps share noise", "train/loop.py",
          "secret.noise_key(draw)", "secret.noise_key(0)",
          "train/test_loop.py fresh_secret"),
    Fault("4 the tails stop short", "privacy/randomness.py",
          "(low + 0.5) * 2.0**-96", "2.0**-65",
          "privacy/test_randomness.py ten_deviations"),
    Fault("5 ChaCha has 8 rounds", "privacy/randomness.py",
          "fori_loop(0, 10,", "fori_loop(0, 4,",
          "privacy/test_randomness.py rfc_8439"),
    Fault("5 a resume reuses the secret", "train/loop.py",
          "secret = Secret() if", "secret = Secret.from_debug_seed(0) if",
          "train/test_loop.py fresh_secret"),
    Fault("5 the secret is logged", "train/loop.py",
          "self.releases = Releases(", "_log.debug(secret._bits.hex()); self.releases = Releases(",
          "train/test_loop.py nothing_secret"),
    Fault("5 each host keeps its own secret", "train/loop.py",
          "secret.share(hosts.from_leader)", "pass",
          "train/test_hosts.py share_one_secret"),
    Fault("5 a key is compiled into a program", "train/loop.py",
          "(step(state, batch, secret.noise_key(draw), np.int32(draw)))",
          "(step(state, batch, jax.jit(lambda: secret.noise_key(draw) + 0)(), np.int32(draw)))",
          "train/test_interruptions.py compilation_cache"),
    Fault("6 truncation is free", "privacy/accounting.py",
          "cap if overflow > negligible else dataset_size", "dataset_size",
          "privacy/test_accounting.py reference"),
    Fault("6 round-off is ignored", "privacy/accounting.py",
          "0) + round_off", "0) + 1e-300",
          "privacy/test_accounting.py round_off_bound"),
    Fault("6 epsilon is rounded to nearest", "privacy/accounting.py",
          "nearest if nearest >= value", "nearest if True",
          "privacy/test_accounting.py rounding"),
    Fault("6 calibration overspends", "privacy/calibration.py",
          "return _with(draft, max_batch_size=enough)", "return _with(draft, max_batch_size=too_small)",
          "privacy/test_calibration.py never_overspends"),
    Fault("7 a metric comes before its charge", "train/releases.py",
          "            self._ledger.spend(through=draws)",
          "            self._log.write(self._rows, self.guarantee)\n            self._ledger.spend(through=draws)",
          "train/test_loop.py charged_before"),
    Fault("7 a host does not learn that the charge failed", "hosts.py",
          "if not len(failed):", "if failure is None:",
          "train/test_hosts.py no_host_writes"),
    Fault("7 a charge in a bucket overwrites another", "buckets.py",
          '"overwrite" if replace else "create"', '"overwrite"',
          "test_buckets.py one_of_many"),
    Fault("7 a rollback refunds steps", "train/loop.py",
          "start = ledger.draws_spent", "start = int(state.step)",
          "train/test_loop.py stay_spent"),
    Fault("7 a charge overwrites another", "files.py",
          "(os.replace if replace else os.link)", "os.replace",
          "privacy/test_ledger.py one_of_many"),
    Fault("7 a charge is not synced", "files.py",
          "        sync(partial)\n", "",
          "privacy/test_ledger.py syncs"),
    Fault("7 a shortened ledger is accepted", "runs.py",
          "if released > ledger.draws_spent", "if False",
          "train/test_loop.py shortened_ledger"),
    Fault("7 another run's checkpoint is accepted", "runs.py",
          "if entry not in ledger.digests", "if False",
          "train/test_loop.py another_runs"),
    Fault("7 earlier runs are not composed", "privacy/report.py",
          "_epsilons(lineage.composed(), mechanism.delta)", "_epsilons((own,), mechanism.delta)",
          "privacy/test_lineage.py different_sizes"),
    Fault("7 only the last earlier run is inherited", "privacy/ledger.py",
          "(*before.runs, own)", "(*before.runs[-1:], own)",
          "train/test_starting.py every_run_behind"),
    Fault("7 an earlier run's declaration makes data disjoint", "privacy/lineage.py",
          "protected[index].data_id != data_id", "False",
          "privacy/test_lineage.py its_own_data"),
    Fault("7 starting weights may change under the ledger", "train/starting.py",
          "digests.sha256(model.weights) != self.start.weights_digest", "False",
          "train/test_starting.py moved_on"),
    Fault("7 the same data may be declared disjoint", "train/starting.py",
          "any(run.data_id == data.id for run in lineage.runs):", "False:",
          "train/test_starting.py does_not_fit"),
    Fault("8 an earlier run's debug switch is forgotten", "privacy/report.py",
          "[*run.not_private, *(", "[*(",
          "privacy/test_lineage.py broken_rule"),
    Fault("8 an earlier run's data may be held out", "train/starting.py",
          "run.data_id == heldout.id", "False",
          "train/test_starting.py disjoint_data"),
    Fault("8 a prompt field hides text from the tokenizer's guard", "data/preparing/intake.py",
          "{document.text, *_fields(job, document)}", "{document.text}",
          "data/test_prompts.py tokenizers_guard"),
    Fault("8 raw statistics are logged", "train/step.py",
          "statistics if raw_statistics else None", "statistics",
          "train/test_loop.py nothing_secret"),
    Fault("8 the fingerprint leaves the data", "train/saving.py",
          '"data_id": data.id', '"data_id": data.fingerprint',
          "train/test_loop.py nothing_secret"),
    Fault("8 a debug switch on a resume is forgotten", "train/releases.py",
          ", not_private=reasons)", ")",
          "train/test_loop.py for_good"),
    Fault("8 a private tokenizer is forgotten", "train/loop.py",
          "*data.not_private, ", "",
          "data/test_units.py trained_on_the_inputs"),
    Fault("8 the report calls a run without noise private", "privacy/report.py",
          "    if math.isinf(planned):", "    if False:",
          "privacy/test_report.py said_plainly"),
]
# fmt: on


def is_caught(fault: Fault) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        for name in ("vaultgemma", "tests", "configs"):
            shutil.copytree(ROOT / name, Path(scratch, name), ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "pyproject.toml", scratch)
        source = Path(scratch, "vaultgemma", fault.source)
        source.write_text(source.read_text(encoding="utf-8").replace(fault.right, fault.wrong), encoding="utf-8")
        file, words = fault.test.split(maxsplit=1)
        command = [sys.executable, "-m", "pytest", "-n0", "-xq", "--tb=line", f"tests/{file}", "-k", words]
        done = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
    caught = done.returncode == 1 and "1 failed" in done.stdout
    reason = next((line for line in done.stdout.splitlines() if line.startswith("E ")), "")
    print(f"{'caught' if caught else 'MISSED'}  {fault.name}  {reason[1:100].strip()}", flush=True)
    return caught


if __name__ == "__main__":
    chosen = [fault for fault in FAULTS if "".join(sys.argv[1:]) in fault.name]
    if not chosen:
        sys.exit("No fault has that in its name.")
    sys.exit(0 if sum(map(is_caught, chosen)) == len(chosen) else 1)
