"""Cautious updates and cautious weight decay."""

import pytest
import torch

import gradtx as gx
from tests.checks import assert_close, feed, t


def test_they_are_their_formulas(backend):
    stages = gx.scale_by_adam(), gx.cautious(), gx.add_decayed_weights(0.3, cautious=True)
    w, *gradients = torch.randn(5, 7, 9, dtype=torch.float64)
    plain = feed(gx.scale_by_adam(), gradients)[0]
    for g, u, found in zip(gradients, plain, feed(gx.chain(*stages), gradients, w)[0], strict=True):
        mask = (u * g > 0).double()
        u = u * mask / mask.mean()
        assert_close(found, u + 0.3 * w * (u * w >= 0), 1e-12)


def test_a_complex_update_is_kept_where_it_has_a_part_along_the_gradient():
    gradients = list(torch.randn(3, 40, dtype=torch.complex128))
    plain = feed(gx.trace(0.9), gradients)[0]
    found = feed(gx.chain(gx.trace(0.9), gx.cautious()), gradients)[0]
    for g, u, x in zip(gradients, plain, found, strict=True):
        mask = (u.real * g.real + u.imag * g.imag > 0).double()
        assert_close(x, u * mask / mask.mean(), 1e-12)
    assert not mask.all()


def test_nothing_kept_is_zero_and_tiny_elements_keep_their_sign():
    tx = gx.chain(gx.trace(1.0), gx.cautious())
    assert feed(tx, [t(5, 5), t(-1, -1)])[0][1].tolist() == [0, 0]
    assert_close(feed(tx, [t(1e-30, -1e-30)])[0][0], t(1e-30, -1e-30))


@pytest.mark.parametrize("stage", [gx.cautious(), gx.add_decayed_weights(0.1, cautious=True)])
def test_a_place_after_the_rate_is_refused(stage):
    params = {"a": t(1), "b": t(1)}
    for early in gx.adam(0.1), gx.adafactor(), gx.masked(gx.sgd(0.1), "a"):
        with pytest.raises(ValueError, match="between the moments and the rate"):
            gx.chain(early, stage).init(params)
    gx.partition({0: gx.adam(0.1), 1: stage}, {"a": 0, "b": 1}).init(params)
