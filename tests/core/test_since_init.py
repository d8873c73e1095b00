"""What has changed since `init`, or cannot be known, gives the right number or an error."""

import pytest
import torch
from torch import nn
from torch.func import grad, vmap
from torch.utils._pytree import tree_map

import gradtx as gx
from tests.checks import assert_close, feed, t


@pytest.fixture(params=["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.sweep)])
def run(request, fresh_compiler):
    if request.param == "eager":
        return lambda function: function
    return lambda function: torch.compile(function, fullgraph=True, backend=request.param)


def tied():
    return dict.fromkeys("ab", t(1, 2))


def test_two_equal_parts_of_a_tied_gradient_are_not_taken_for_one(run):
    def step(params, state):
        return tx.step(grad(lambda p: (p["a"] + p["b"]).square().sum())(params), state, params)[0]

    tx = gx.sgd(1.0)
    with pytest.raises(Exception, match="tied_grads"):
        run(step)(tied(), tx.init(tied()))
    assert_close(run(step)(tied(), tx.init(tied(), tied_grads="sum"))["a"], t(-7, -14))


def test_views_of_one_gradient_are_not_added_up_unasked(run):
    tx, g = gx.sgd(1.0), t(1, 1)
    grads = {"a": g.detach(), "b": g.detach()}
    with pytest.raises(Exception, match="tied_grads"):
        run(tx.step)(grads, tx.init(tied()), tied())
    assert_close(run(tx.step)(grads, tx.init(tied(), tied_grads="once"), tied())[0]["a"], t(0, 1))


def test_the_grad_of_a_tied_parameter_counts_once(run):
    tx, params = gx.sgd(1.0), dict.fromkeys("ab", nn.Parameter(t(1, 2)))
    params["a"].grad = t(1, 1)
    step = run(lambda p, state: tx.step({k: x.grad for k, x in p.items()}, state, p)[0])
    assert_close(step(params, tx.init(params))["b"], t(0, 1))


def test_each_examples_tied_gradient_is_not_guessed_either():
    tx, g = gx.contrib.dpsgd(1.0, 9.0, 0.0, key=0), torch.ones(3, 2)
    with pytest.raises(ValueError, match="tied_grads"):
        tx.step({"a": g, "b": g}, tx.init(tied()), tied())


@pytest.mark.parametrize("donate", [False, True])
def test_tied_names_that_have_parted_are_refused(run, donate):
    tx, grads, params = gx.sgd(1.0), {"a": t(1, 1), "b": t(2, 2)}, {"a": t(10, 10), "b": t(20, 20)}
    with pytest.raises(Exception, match=r"now differ.*find_ties=False"):
        run(tx.step)(grads, tx.init(tied()), params, donate=donate)
    assert_close(params, {"a": t(10, 10), "b": t(20, 20)})
    copies = {"a": t(10, 10), "b": t(10, 10)}
    assert_close(run(tx.step)(grads, tx.init(tied()), copies, donate=donate)[0]["b"], t(7, 7))


def test_parted_names_are_refused_in_a_window_and_under_vmap():
    tx, params = gx.chain(gx.accumulate(2), gx.sgd(1.0)), {"a": t(1, 2), "b": t(1, 3)}
    state = tx.init(tied())
    with pytest.raises(ValueError, match="now differ"):
        tx.grad_step(lambda p: p["b"].sum(), state, params, donate=True)
    with pytest.raises(ValueError, match="now differ"):
        vmap(lambda p: tx.step(p, state, p))(tree_map(lambda x: x[None], params))
    assert gx.report(state).reason is None


@pytest.mark.parametrize("window", [gx.identity(), gx.accumulate(2)], ids=["bare", "window"])
@pytest.mark.parametrize("trains", [True, False])
def test_freezing_or_unfreezing_after_init_is_refused(run, window, trains):
    params = {"a": nn.Parameter(t(1)), "b": nn.Parameter(t(1), trains)}
    state = (tx := gx.chain(window, gx.sgd(1.0))).init(params)
    params["b"].requires_grad_(not trains)
    with pytest.raises(Exception, match=f"'b' was {'frozen' if trains else 'unfrozen'} after init"):
        run(tx.grad_step)(lambda p: (p["a"] * p["b"]).sum(), state, params, donate=True)
    assert params["a"] == params["b"] == 1


WINDOWED = gx.chain(gx.accumulate(2), gx.sgd(1.0))


def chosen(keeps_old, w, state):
    new = WINDOWED.step(torch.ones_like(w), state, w)
    return tree_map(lambda old, new: torch.where(keeps_old, old, new), (w, state), new)


@pytest.mark.parametrize(("rejected", "end"), [([0, 0, 0, 0], -2), ([0, 1, 0, 0, 1, 1, 0], -2)])
def test_a_window_follows_a_choice_between_states(rejected, end):
    w, state = t(0), WINDOWED.init(t(0))
    for keeps_old in rejected:
        w, state = chosen(torch.tensor(bool(keeps_old)), w, state)
    assert w == end


def test_a_graph_that_chooses_between_states_is_refused_before_it_goes_wrong(fresh_compiler):
    step = torch.compile(chosen, fullgraph=True, backend="aot_eager")
    w, state = step(torch.tensor(False), t(0), WINDOWED.init(t(0)))
    with pytest.raises(RuntimeError, match="different places in their windows"):
        step(torch.tensor(False), w, state)


def test_members_at_different_places_in_their_windows_are_refused():
    w = torch.zeros(2, 1)
    w, state = vmap(chosen)(torch.tensor([True, False]), w, vmap(WINDOWED.init)(w))
    with pytest.raises(ValueError, match="different places in their windows"):
        vmap(chosen)(torch.tensor([False, False]), w, state)


@pytest.mark.parametrize("shares", [False, True])
def test_a_donated_state_is_refused_by_a_graph_too(run, shares):
    tx, w = gx.adam(0.1), t(0)
    step, first = run(lambda state: tx.step(t(1), state, w, donate=True)[1]), tx.init(w)
    again = gx.set_hyperparams(first, b1=0.5) if shares else first
    step(step(first))
    with pytest.raises(Exception, match="used up by a call with donate=True"):
        step(again)
    assert_close(w, t(-0.2), 1e-5)


def test_a_state_is_not_donated_twice_within_a_graph(run):
    tx, w = gx.adam(0.1), t(0)
    with pytest.raises(Exception, match="used up by a call with donate=True"):
        run(lambda s: [tx.step(t(1), s, w, donate=True) for _ in range(2)])(tx.init(w))


def test_each_multi_steps_answers_for_itself():
    two, three = gx.MultiSteps(gx.sgd(1.0), 2), gx.MultiSteps(gx.sgd(1.0), 3)
    tx = gx.partition({"a": two, "b": three}, {"a": "a", "b": "b"})
    state = feed(tx, [{"a": t(1), "b": t(1)}] * 2)[1]
    assert (two.has_updated(state), three.has_updated(state)) == (True, False)
    with pytest.raises(ValueError, match="0 of the 2"):
        gx.MultiSteps(gx.sgd(1.0), 2).has_updated(state)


def test_the_columns_of_one_matrix_are_not_compared_in_pairs():
    matrix, tx = torch.zeros(8, 5000), gx.sgd(1.0)
    columns = list(matrix.unbind(1))  # Pair by pair this would take minutes.
    tx.step([torch.ones(8)] * 5000, tx.init(columns), columns, donate=True)
    assert (matrix == -1).all()
    with pytest.raises(ValueError, match="'0' and '5000' overlap"):
        tx.init([*columns, matrix[3]])
