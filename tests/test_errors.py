"""One message names flags on the command line, and arguments in Python."""

import pickle

import pytest

from vaultgemma.data.prepare import prepare
from vaultgemma.errors import InputError, RunError, naming_flags


@pytest.mark.parametrize("kind", [InputError, RunError])
@pytest.mark.parametrize(
    ("written", "in_python"),
    [
        ("--seq-len is 0.", "`sequence_length` is 0."),
        ("Pass --unit user --user-field NAME.", 'Pass `unit="user"` `user_field="NAME"`.'),
        ("Pass --header-line 2, or --skip-broken.", "Pass `reading.header_line=2`, or `reading.skip_broken=True`."),
        ("Run `tfds build --file_format x` on models--a--b/--c.", None),
    ],
)
def test_a_message_names_what_its_caller_would_write(kind, written, in_python):
    error = pickle.loads(pickle.dumps(kind(written)))  # As from a worker, which does not know who called.
    with naming_flags():
        assert str(error) == written
    assert str(error) == (in_python or written)


def test_the_same_mistake_in_both_places(call, tmp_path):
    assert "--seq-len is 0" in call("prepare a.txt --out o --seq-len 0 --tokenizer bytes")[2]
    with pytest.raises(InputError, match="`sequence_length` is 0"):
        prepare("a.txt", tmp_path / "o", sequence_length=0, tokenizer="bytes")
