"""What is compiled, what is shared, and what `explain` says of it."""

import math

import pytest
import torch
from torch.utils import _pytree as pytree

import gradtx as gx
from gradtx.compiler.cache import PROGRAMS_KEPT
from tests.checks import assert_close, t
from tests.reporting.test_report import Tags
from tests.transforms.catalogue import running_sum

FRONT = gx.chain(gx.scale_loss(), gx.unscale(), gx.check_finite(), gx.clip_by_global_norm(1.0))


def test_chains_that_differ_in_their_numbers_share_a_program():
    w = torch.zeros(41)
    state = gx.sgd(0.1).init(w)
    for rate in (0.1, 0.2, torch.tensor(0.3)):
        assert_close(gx.sgd(rate).step(w + 1, state, w)[0], w - rate)
    for end in (0.3, 0.4):
        assert_close(gx.sgd(gx.linear_schedule(end, 0, 9)).step(w + 1, state, w)[0], w - end)
    gx.sgd(0.1).step(None, state, w)
    assert len(state._plan.programs) == 2


def test_the_programs_of_a_plan_are_bounded(monkeypatch):
    monkeypatch.setenv("GRADTX_BACKEND", "torch")
    state = gx.elementwise(lambda g: g, name="rule").init(t(0))
    for n in range(PROGRAMS_KEPT + 3):
        assert gx.elementwise(lambda g, n=n: g + n, name="rule").update(t(1), state)[0] == 1 + n
    assert len(state._plan.programs) == PROGRAMS_KEPT


def test_a_repeated_call_notices_all_that_has_changed():
    tx, w = gx.chain(gx.clip_by_global_norm(9.0), gx.sgd(1.0)), torch.zeros(2, 2)
    state, g = tx.init(w), torch.tensor([[1.0, 2.0], [3.0, 4.0]])

    def step(grad, param=w):
        assert_close(tx.step(g, state, w)[0], -g)
        return tx.step(grad, state, param)[0]

    for grad in (g.T, g.half(), g.double(), g[:1].expand(2, 2), torch._neg_view(g)):
        assert_close(step(grad), -grad)
    assert_close(step(None), w)
    assert step(g.clone().requires_grad_()).requires_grad
    leaf = w.clone().requires_grad_()
    assert not step(g, leaf).requires_grad
    assert tx.step(g, state, leaf * 1)[0].requires_grad
    assert_close(torch.func.jvp(step, (g,), (g,))[1], -g)
    with pytest.raises(ValueError, match="shape"):
        step(g[0])


def test_overlaps_are_noticed_among_many_leaves():
    tx, params = gx.sgd(1.0), [torch.zeros(8) for _ in range(50)]
    grads = [torch.ones(8) for _ in params]
    state = tx.step(grads, tx.init(params), params, donate=True)[1]
    with pytest.raises(ValueError, match="'31' shares memory with the gradient '49'"):
        tx.step([*grads[:-1], params[31][:]], state, params, donate=True)


def test_dense_leaves_are_updated_where_they_lie():
    w = torch.randn(4, 3, 2, 2).to(memory_format=torch.channels_last)
    tx, g = gx.chain(FRONT, gx.adamw(0.1)), torch.randn_like(w)
    state = tx.step(g, tx.init(w), w, donate=True)[1]
    with torch.profiler.profile() as profile:
        tx.step(g, state, w, donate=True)
    assert not {event.name for event in profile.events()} & {"aten::copy_", "aten::clone"}


def test_members_of_a_batch_do_not_share_their_state():
    tx, params = gx.adam(0.1), torch.zeros(2, 3)
    states = torch.func.vmap(tx.init)(params)
    first, second = (pytree.tree_map(lambda x, i=i: x[i], states) for i in range(2))
    tx.step(torch.ones(3), first, params[0], donate=True)
    assert gx.report(second).step == 0 and not gx.state_dict(second)["scale_by_adam/mu/"].any()


@pytest.mark.parametrize(
    ("optimizer", "title"),
    [
        (gx.adamw(0.1), "A step: 2 passes, 32 bytes"),
        (gx.lamb(0.1), "A step: 3 passes, 48 bytes"),
        (gx.chain(gx.scale_by_lion(mode="smooth"), gx.sgd(0.1)), "A step: 2 passes, 24 bytes"),
    ],
)
def test_explain_counts_passes_and_bytes(optimizer, title):
    text = str(
        gx.explain(gx.chain(FRONT, optimizer).init([torch.ones(8)] * 1 + [torch.ones(3, 3)]))
    )
    measuring, *_, writing = (line for line in text.splitlines() if line.startswith("  pass"))
    assert text.startswith(title)
    assert "check_finite" in measuring and "clip_by_global_norm" in measuring
    assert "scale_by_learning_rate" in writing and "scale_by_learning_rate" not in measuring


def test_explain_says_what_the_host_does():
    tx = gx.chain(gx.accumulate(2), running_sum(), gx.sgd(lambda step: math.pi))
    shown = gx.explain(tx.init({"<b>": t(1)}))
    page = Tags(shown._repr_html_())
    for text in (str(shown), page.text):
        assert "a held call" in text and "running_sum is not fused" in text
        assert "calls the schedule of" in text and "window's position" in text
    assert page.tags <= {"div", "strong", "table", "tr", "th", "td"}
    assert "plain torch" in str(gx.explain(gx.sgd(0.1).init(torch.ones(1, dtype=torch.cfloat))))
