import pickle

import numpy as np
import pyarrow as pa
import pytest

from tests.data.inputs import read_all
from vaultgemma.data.sources.inputs import find
from vaultgemma.data.sources.record import Record
from vaultgemma.errors import InputError

ROWS = [{"id": 17, "text": "a"}, {"id": 18, "text": "b"}]
RECORDS = [Record("a", "17"), Record("b", "18")]


@pytest.mark.parametrize("form", [list, iter, pa.Table.from_pylist, lambda rows: [rows[:1], iter(rows[1:])]])
def test_records_are_read_from_any_iterable_or_table(form):
    assert read_all(form(ROWS), user_field="id") == RECORDS


@pytest.mark.extras
def test_a_data_frame_keeps_its_ids_as_they_are():
    import pandas as pd

    frame = pd.DataFrame({"id": [17, "18"], "text": ["a", "b"], "q": [None, np.nan]})
    for each in (frame, frame.set_index("id"), frame.astype({"id": "category"}), frame.assign(id=pd.array([17, 18]))):
        assert read_all(each, user_field="id", prompt_field="q") == RECORDS
    assert read_all(pd.DataFrame({0: [1, 2], "text": ["a", None]})) == [Record("a"), Record("")]
    with pytest.raises(InputError, match=r"row 1: .*lost digits"):
        read_all(pd.DataFrame({"id": np.float32([2**24 + 1]), "text": ["a"]}), user_field="id")


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"text": ["SECRET"]}, "type dict"),
        ([b"SECRET"], "Input 1 is of the type bytes"),
        ([["SECRET"]], "input 1, record 1: not a dict"),
        ([{"text": "a"}, {"SECRET": "SECRET"}], "input 1, record 2: there is no field 'text'"),
        ([ROWS, ROWS], "named twice"),
    ],
)
def test_other_values_are_refused_and_not_quoted(inputs, message):
    with pytest.raises(InputError, match=message) as caught:
        read_all(inputs)
    assert "SECRET" not in str(caught.value)


def test_records_go_to_no_worker_and_resume_no_job():
    (source,) = find([{"text": "SECRET"}])
    assert b"SECRET" not in pickle.dumps(source) and "SECRET" not in repr(source)
    assert source.stamp != find([{"text": "SECRET"}])[0].stamp
