import dataclasses

import jax
import pytest

from tests import small
from vaultgemma.model import decoder
from vaultgemma.privacy.options import bookkeeping


@pytest.mark.parametrize("scan_layers", [True, False])
def test_a_loss_that_uses_its_weights_twice_gets_the_right_gradient_and_the_decoder_keeps_its_slots(scan_layers):
    model, kept = dataclasses.replace(small.MODEL, scan_layers=scan_layers), []

    def halves(*given):
        return 0.5 * decoder.unit_loss(*given) + 0.5 * decoder.unit_loss(*given)

    def summed(loss):
        rows = small.batch(small.rows(2), 2)
        return lambda: small.clipped_sum(model, "bookkeeping", small.mesh(1), 1.0, small.weights(), rows, loss=loss)

    def noted(loss, weights, slots, example, real=bookkeeping.used_once):
        usable = real(loss, weights, slots, example)
        kept.append(jax.tree.structure(usable) == jax.tree.structure(slots))
        return usable

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bookkeeping, "used_once", noted)
        jax.eval_shape(summed(None))
    assert kept == [True]
    if scan_layers:
        assert small.distance(jax.jit(summed(halves))(), small.one_at_a_time(small.rows(2), 1.0)) < 1e-5
