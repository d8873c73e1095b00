"""`value=`, and optax's other optional keywords."""

import pytest
import torch

import gradtx as gx
from tests.checks import assert_same_bits, t


@pytest.mark.parametrize("compiled", [False, True])
def test_optional_keywords_are_ignored_where_no_stage_takes_them(compiled, fresh_compiler):
    tx, w, g = gx.adam(0.1), t(1, 2), t(3, -4)
    expected = tx.step(g, tx.init(w), w)

    def step(state, w, loss):
        return tx.step(g, state, w, donate=True, value=loss, grad=g, value_fn=lambda w: w.sum())

    step = torch.compile(step, fullgraph=True, backend="aot_eager") if compiled else step
    assert_same_bits(step(tx.init(w), w, torch.ones((), requires_grad=True)), expected)
    with pytest.raises(TypeError, match="no stage takes loss="):
        tx.step(g, tx.init(w), w, loss=1.0)
