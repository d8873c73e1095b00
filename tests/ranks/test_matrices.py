"""Muon's share of work on each rank, and L-BFGS and `gx.tree` across ranks."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor
from torch.utils.flop_counter import FlopCounterMode

import gradtx as gx
from gradtx.distributed.dtensors import whole
from gradtx.transforms import stacked
from gradtx.transforms.matrices import MuonDimensionNumbers
from tests.checks import assert_close, assert_same_bits, t
from tests.ranks.pool import mesh_of, on_ranks, only_me, run
from tests.ranks.test_released import plain_torch

BLOCK = {"qkv": (24, 8), "out": (8, 8), "up": (32, 8), "down": (8, 32), "bias": (8,)}
SHAPES = {f"{i}.{name}": shape for i in range(6) for name, shape in BLOCK.items()}
SHAPES["experts"] = 5, 16, 8
MUON = gx.muon(
    0.1, layout="torch", muon_weight_dimension_numbers={"experts": MuonDimensionNumbers(2, 1)}
)


def drawn(seed):
    draw = torch.Generator().manual_seed(seed)
    return {k: torch.randn(s, generator=draw, dtype=torch.float64) for k, s in SHAPES.items()}


def spread(tree):
    mesh = mesh_of(dp=dist.get_world_size())
    return {k: distribute_tensor(x, mesh, [Shard(0)]) for k, x in tree.items()}


def gathered(tree):
    return {k: None if x is None else whole(x) for k, x in tree.items()}


def counted(tx, params, gradients):
    """The parameters after these steps, and the floating-point operations of Newton-Schulz."""
    real, flops, state = stacked.Stacker.__call__, [], tx.init(params)

    def counting(*args, **named):
        with FlopCounterMode(display=False) as counter:
            result = real(*args, **named)
        flops.append(counter.get_total_flops())
        return result

    with mock.patch.object(stacked.Stacker, "__call__", counting):
        for grads in gradients:
            params, state = tx.step(grads, state, params, donate=True)
    return params, sum(flops)


def share_of_muon(how):
    size, rank = dist.get_world_size(), dist.get_rank()
    by_rank = [[drawn(10 * step + r) for r in range(size)] for step in (1, 2)]
    means = [gx.tree.scale(1 / size, gx.tree.add(*grads)) for grads in by_rank]
    with plain_torch():
        expected, total = counted(MUON, drawn(0), means)
        if how == "DTensors":
            found, own = counted(MUON, spread(drawn(0)), map(spread, means))
        else:
            tx = gx.chain(gx.shard_reduce(scatter=how == "ZeRO", bucket_bytes=2048), MUON)
            found, own = counted(tx, drawn(0), [grads[rank] for grads in by_rank])
    found = gathered(found)
    assert_close(found, expected, 1e-10, 1e-12)
    return {k: x.tolist() for k, x in found.items()}, own, total


@pytest.mark.parametrize("how", ["ZeRO", "all-reduce", "DTensors"])
@pytest.mark.parametrize("size", [2, pytest.param(4, marks=pytest.mark.sweep)])
def test_each_matrix_is_orthogonalised_on_one_rank(size, how):
    params, shares, (total, *_) = zip(*run(size, share_of_muon, how), strict=True)
    assert all(theirs == params[0] for theirs in params)
    assert sum(shares) == total > 0 and max(shares) <= 1.2 * total / size


@pytest.mark.parametrize("how", ["ZeRO", "DTensors"])
@on_ranks(2)
def test_fields_are_those_of_one_process(how):
    alone = gx.chain(gx.adam(0.1), gx.scale_by_lbfgs(2))
    tx = gx.chain(gx.shard_reduce(bucket_bytes=2048), alone) if how == "ZeRO" else alone
    results = []
    for chain, form in (tx, dict if how == "ZeRO" else spread), (alone, dict):
        with plain_torch():
            params = form(drawn(0))
            params, state = chain.step(form(drawn(1)), chain.init(params), params)
            mu = gx.tree.get(state, "mu")
            assert all(type(mu[k]) is type(params[k]) for k in params)
            before = gx.tree.norm(mu), gx.tree.vdot(mu, params), gx.tree.max(mu), gathered(mu)
            nu = gx.tree.mul(params, params)
            state = gx.tree.set(state, nu=nu, count=7, updates=gx.tree.random_like(3, params))
            assert_same_bits(gathered(gx.tree.get(state, "nu")), gathered(nu))
            results.append((before, gathered(chain.update(form(drawn(2)), state, params)[0])))
    assert_close(*results, 1e-9, 1e-12)


@on_ranks(2)
def test_a_line_search_refuses_ranks():
    with pytest.raises(ValueError, match="cannot run across ranks"):
        gx.chain(gx.shard_reduce(), gx.lbfgs()).init(t(1))
    with pytest.raises(ValueError, match="cannot run across ranks"):
        gx.lbfgs().init(spread(drawn(0)))
    with pytest.raises(ValueError, match="replicas under DDP"):
        gx.lbfgs().init(t(1))
    gx.lbfgs().init(t(1), mesh=only_me())
    with pytest.raises(ValueError, match="pipeline stages"):
        gx.scale_by_lbfgs().init({str(dist.get_rank()): t(1)}, mesh=mesh_of(pp=2), pipeline="pp")
