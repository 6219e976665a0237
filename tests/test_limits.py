"""Input past a limit gets an answer or a refusal, and users' text stays text."""

import dataclasses
import errno
import sys
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest
from markdown_it import MarkdownIt

from tests.huggingface.folders import model as model_of
from vaultgemma.checkpoints import checkpoint
from vaultgemma.cli import compilation_cache as cache
from vaultgemma.cli import output
from vaultgemma.errors import InputError
from vaultgemma.huggingface import exporting
from vaultgemma.privacy.ledger import Ledger
from vaultgemma.privacy.lineage import Lineage
from vaultgemma.runtime import markup
from vaultgemma.storage import files

HOSTILE = "<img src=x> [a](b) `c` *d* _e_ | &amp; ~~f~~ www.g.org\n# h"


def test_the_calculator_answers_or_refuses_at_its_limits(call, ask):
    full = "epsilon --dataset-size 1000 --batch-size 1000 --delta 1e-5"
    assert ask(f"{full} --steps 100000000 --noise-multiplier 20000")["epsilon"] == pytest.approx(1.993, abs=0.01)
    assert ask(f"{full} --steps 100000000 --noise-multiplier 1")["epsilon"] > 5e7
    status, _, errors = call(f"{full} --steps 1 --epsilon 2 --max-batch-size {10**23}")
    assert status == 2 and "max_batch_size" in errors


def test_a_deeply_nested_ledger_entry_is_damage(tmp_path):
    (tmp_path / "00000000.json").write_text("[" * 100_000)
    with pytest.raises(InputError, match="damaged"):
        Ledger.open(tmp_path)


@pytest.mark.parametrize(
    ("is_terminal", "shown"), [(True, r"a\x1b[2J\x9b\r" + "\té\n"), (False, "a\x1b[2J\x9b\r\té\n")]
)
def test_control_characters_are_escaped_on_a_terminal_alone(capsys, monkeypatch, is_terminal, shown):
    for stream in (sys.stdout, sys.stderr):
        monkeypatch.setattr(stream, "isatty", lambda: is_terminal)
    output.show(False, {}, "a\x1b[2J\x9b\r\té")
    output.explain(InputError("a\x1b[2J\x9b\r\té"))
    assert capsys.readouterr() == (shown, f"error: {shown}")


def test_a_usage_error_escapes_the_arguments_that_it_quotes(call, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    status, _, errors = call("report a", "b\x1b]0;c")
    assert status == 2 and "\x1b]" not in errors and r"b\x1b]0;c" in errors


def test_a_name_is_text_in_the_model_card(tmp_path):
    exporting.export(dataclasses.replace(model_of(), lineage=Lineage(foreign=(HOSTILE,))), tmp_path / "out")
    (line,) = [line for line in (tmp_path / "out/README.md").read_text().splitlines() if "descends" in line]
    *_, last = MarkdownIt().enable("strikethrough").parseInline(line)[0].children
    assert last.type == "text" and HOSTILE.replace("\n", r"\n") in last.content
    assert markup.in_markdown("a_b, c.d") == "a_b, c.d"


def test_a_weight_that_the_exporter_does_not_know_is_refused(tmp_path):
    model = model_of()
    with pytest.raises(InputError, match=r"has gate\.bias"):
        exporting.export(dataclasses.replace(model, weights=model.weights | {"gate.bias": np.ones(2)}), tmp_path / "a")
    assert not list(tmp_path.iterdir())


def test_a_failed_write_names_its_file_and_the_reason(tmp_path, monkeypatch, capsys):
    def full(*_):
        raise OSError(errno.EFBIG, "File too large")

    monkeypatch.setattr(Path, "write_bytes", full)
    with pytest.raises(OSError, match="too large") as caught:
        files.write(tmp_path / "a.json", b"", replace=True)
    assert output.explain(caught.value) == 1
    assert capsys.readouterr().err == f"error: {tmp_path}/a.json: File too large.\n"
    assert (
        checkpoint._cause(ValueError(f"Error writing {'/deep' * 99} [OS error 27: File too large]")) == "File too large"
    )


def test_a_broken_entry_of_the_compilation_cache_is_replaced(compilation_cache, monkeypatch):
    def cached_once(x):
        return x + 14

    def compile_afresh():
        again = type(cached_once)(cached_once.__code__, {})  # JAX remembers nothing of a new function.
        with warnings.catch_warnings():
            monkeypatch.setattr(warnings, "showwarning", lambda message, *_, **__: shown.append(message))
            cache.use_default()
            jax.jit(again).lower(1.0).compile()

    shown = []
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    try:
        compile_afresh()
        (entry,) = compilation_cache.glob("jit_cached_once-*")
        entry.write_bytes(entry.read_bytes()[:9])
        compile_afresh()
        compile_afresh()
    finally:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    assert len(shown) == 1 and entry.stat().st_size > 9
