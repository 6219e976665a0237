import sys
import types

import numpy as np
import pytest

from vaultgemma.data.filters.chain import Filters
from vaultgemma.data.filters.settings import FilterConfig
from vaultgemma.errors import InputError, RunError


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_list_matches_whole_words_and_phrases(tmp_path, encoding):
    (tmp_path / "list").write_bytes("rat\r\n# fine\r\n\r\nSnake Oil\r\na$$\r\n毒药\r\n🖕\r\n".encode(encoding))
    filters = Filters(FilterConfig(unsafe_words=str(tmp_path / "list")))
    for text in ("A RAT!", "snake-\noil", "ｒáｔ", "r\u200bat", "an A$$.", "这是毒药吗", "你是a$$吗", "ok🖕"):
        assert filters.apply(text).dropped == "unsafe_words"
    for text in ("A fine heart rate", "oil for a snake", "药毒", "ba$$"):
        assert filters.apply(text).dropped is None


def test_matches_count_different_entries(tmp_path):
    (tmp_path / "list").write_text("rat\nsnake\n")
    filters = Filters(FilterConfig(unsafe_words=str(tmp_path / "list"), unsafe_matches=2))
    assert [filters.apply(text).dropped for text in ("rat rat", "rat snake")] == [None, "unsafe_words"]


def test_an_empty_list_is_refused(tmp_path):
    (tmp_path / "list").write_text("# To do\n")
    with pytest.raises(InputError, match="no entries"):
        Filters(FilterConfig(unsafe_words=str(tmp_path / "list")))


@pytest.fixture
def hooked(monkeypatch):
    def build(function):
        monkeypatch.setitem(sys.modules, "hook", types.SimpleNamespace(score=function))
        return Filters(FilterConfig(classifier="hook:score"))

    return build


def test_a_classifier_scores_the_redacted_text(hooked):
    filters = hooked({"a": True, "b": np.float32(0.5), "c": False, "[EMAIL]": 0.4}.get)
    reasons = [filters.apply(text).dropped for text in ("a", "b", "c", "ann@example.com")]
    assert reasons == ["classifier", "classifier", None, None]


@pytest.mark.parametrize("function", [float, sys.exit, str, lambda _: None, lambda _: float("nan")])
def test_a_broken_classifier_stops_the_job_without_quoting(hooked, function):
    with pytest.raises(RunError, match="hook:score") as caught:
        hooked(function).apply("confidential")
    assert "confidential" not in str(caught.value)
    assert caught.value.__context__ is None
