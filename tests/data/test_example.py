import jax
import numpy as np
import pytest

from vaultgemma.data import example

END = 1
# The end of one document, a whole one with a prompt of two tokens, an empty one, and padding.
STORED = np.array([9, END, -2 - 0, -2 - 7, 8, END, END, -1, -1])


@pytest.mark.parametrize(
    ("completions_only", "scored"), [(False, [1, 1, 1, 1, 1, 1, 1, 0, 0]), (True, [1, 1, 0, 0, 1, 1, 1, 0, 0])]
)
def test_the_stored_format_is_decoded_into_tokens_a_mask_and_segments(completions_only, scored):
    decoded = example.from_stored(STORED, END, completions_only=completions_only)
    assert decoded.tokens.tolist() == [9, END, 0, 7, 8, END, END, 0, 0]
    assert decoded.loss_mask.tolist() == scored
    assert decoded.segments.tolist() == [1, 1, 2, 2, 2, 2, 3, 0, 0]


def test_each_row_counts_its_own_documents_even_if_the_end_token_has_the_id_of_padding():
    decoded = example.from_stored(np.array([[5, 0, 6], [7, 0, -1]]), 0, completions_only=False)
    assert decoded.segments.tolist() == [[1, 1, 2], [1, 1, 0]]


def test_a_step_compiled_for_abstract_examples_takes_real_ones():
    compiled = jax.jit(lambda given: given).lower(example.abstract(STORED.shape)).compile()
    for real in (example.from_stored(STORED, END, completions_only=True), example.from_tokens(STORED.clip(0))):
        assert [part.dtype for part in real] == [part.dtype for part in compiled(real)]
