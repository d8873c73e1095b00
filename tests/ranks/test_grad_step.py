"""Buckets are sent during backward, in one order, and ZeRO-2 keeps few of them."""

import math
from contextlib import suppress

import pytest
import torch
import torch.distributed as dist
from torch.func import functional_call

import gradtx as gx
from benchmarks.overlap import Deep, early_share, gradient_peak
from tests.checks import assert_close, assert_same_bits, not_in_oldest_torch
from tests.core.test_grad_step import Net, batch, failing, guarded, in_turn
from tests.ranks.pool import Pool, mine, on_ranks

FRONTS = {
    "all-reduce": [gx.shard_reduce(scatter=False, bucket_bytes=200)],
    "window, all-reduce": [gx.accumulate(2), gx.shard_reduce(scatter=False, bucket_bytes=200)],
    "ZeRO-1": [gx.accumulate(2), gx.shard_reduce(bucket_bytes=200)],
    "ZeRO-2": [gx.shard_reduce(bucket_bytes=200, dtype=torch.float64), gx.accumulate(2)],
}
ROUTES = (0, 1, 0, 2), (2, 1), (), (1, 0)


def loss_of(run, call):
    """Ranks take other layers in other orders, and rank 1 meets a NaN."""
    rank = dist.get_rank()
    loss = run(batch(4 * call + rank)[0], ROUTES[(rank + call) % 4])
    return loss * (math.nan if (call, rank) == (2, 1) else 1)


@pytest.mark.sweep
@pytest.mark.parametrize("name", FRONTS)
@on_ranks(2, 4)
def test_ranks_that_differ_stay_in_step(name):
    def loss_fn(params, call):
        return loss_of(lambda *args: functional_call(model, params, args), call)

    tx, runs = gx.chain(guarded(*FRONTS[name]), gx.adamw(0.1)), []
    for step, donate in (tx.grad_step, False), (tx.grad_step, True), (in_turn(tx), True):
        params = gx.params(model := Net().double())
        state = tx.init(params)
        for call in range(6):
            weight = 1 + dist.get_rank()
            params, state, _ = step(loss_fn, state, params, call, donate=donate, weight=weight)
        runs.append((params, gx.state_dict(state, full=True)))
        assert (gx.report(state).skipped, gx.report(state).bad_ranks) == (1, (1,))
    assert_close(runs[:2], runs[1:], 1e-12, 1e-14)


@pytest.mark.sweep
@pytest.mark.parametrize("name", FRONTS)
@on_ranks(2)
def test_an_optimizer_with_reentrant_checkpoints_on_one_rank(name):
    runs = []
    for streams in True, False:
        model, tx = Net().double(), gx.chain(guarded(*FRONTS[name]), gx.adamw(0.1))
        model.reentrant, optimizer = mine(None, True), gx.Optimizer(model, tx, own_loop=True)
        for call in range(6):
            loss = loss_of(model, call)
            optimizer.backward(loss) if streams else optimizer.scaled(loss).backward()
            optimizer.step()
            optimizer.zero_grad()
        runs.append(gx.params(model))
    assert_close(*runs, 1e-12, 1e-14)
    assert_same_bits(runs[0]["layers.3.weight"], Net().double().layers[3].weight)


@on_ranks(2)
def test_ddp_still_averages_an_optimizers_gradients():
    model = torch.nn.Linear(1, 1, bias=False)
    ddp, start = torch.nn.parallel.DistributedDataParallel(model), model.weight.item()
    optimizer = gx.Optimizer(model, gx.chain(gx.accumulate(1), gx.sgd(1.0)), own_loop=True)
    optimizer.backward(ddp(torch.tensor([mine(1.0, 3.0)])).sum())
    optimizer.step()
    assert start - model.weight.item() == pytest.approx(2)


@not_in_oldest_torch("the shapes of a profiled list of tensors")
@pytest.mark.parametrize("scatter", [False, True])
@on_ranks(2)
def test_most_is_sent_during_backward_and_nothing_on_a_held_call(scatter):
    reduce = gx.shard_reduce(scatter=scatter, bucket_bytes=40_000)
    held, closing = early_share(gx.chain(gx.accumulate(2), reduce, gx.sgd(0.1)), Deep(24, 64), 2)
    assert held == (0, 0) and closing[0] >= 0.8 * closing[1] > 0


@pytest.mark.sweep
@on_ranks(2, 4)
def test_zero_2_holds_a_slice_and_a_few_buckets():
    model, bucket = Deep(96, 256), 4 * 257 * 256  # Wide, so that activations count for little.
    tx = gx.chain(gx.shard_reduce(bucket_bytes=bucket), gx.accumulate(2), gx.sgd(0.1))
    assert gradient_peak(tx, model) <= (96 / dist.get_world_size() + 12) * bucket


def _fail_on_one_rank():
    tx = gx.chain(gx.shard_reduce(bucket_bytes=4), gx.sgd(1.0))
    params = [torch.ones(1), torch.ones(1)]
    state = tx.init(params)
    with pytest.raises(mine(MemoryError, RuntimeError)) as raised:
        tx.grad_step(mine(failing, lambda p: (p[0] * 2 * p[1]).sum()), state, params)
    return str(raised.value)


@pytest.mark.sweep
def test_other_ranks_fail_within_the_timeout():
    pool = Pool(2, timeout=15)
    try:
        pool.start(_fail_on_one_rank)
        message = pool.results(patience=240)[1]
    finally:
        pool.close()
    assert "another rank has died, raised" in message


@on_ranks(2)
def test_ranks_that_all_fail_can_go_on():
    tx = gx.chain(gx.shard_reduce(bucket_bytes=4), gx.sgd(1.0))
    params = [torch.ones(1), torch.ones(1)]
    state = tx.init(params)
    with suppress(MemoryError):
        tx.grad_step(failing, state, params, donate=True)
    params, *_ = tx.grad_step(lambda p: sum(p).sum() * mine(1, 3), state, params)
    assert [p.item() for p in params] == [-1, -1]
