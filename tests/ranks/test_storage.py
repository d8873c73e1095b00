"""Narrow state rounds as in one process, however it is split."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Shard, distribute_tensor

import gradtx as gx
from tests.checks import assert_close, assert_same_bits, copy_of
from tests.ranks.pool import mesh_of, mine, on_ranks

ALONE = gx.chain(gx.store_moments(gx.sgd(2.0**-6, 0.5), 8), gx.master_weights(8))


def tree(seed):
    draw = torch.Generator().manual_seed(seed)
    shapes = {"a": (6, 64), "b": (45, 7), "c": (), "d": (2, 128)}
    return {k: (1 + torch.rand(s, generator=draw)).bfloat16() for k, s in shapes.items()}


def train(tx, place=lambda tree: tree, start=None, steps=range(3), **options):
    params, state = start or (place(tree(0)), tx.init(place(tree(0)), **options))
    for i in steps:
        params, state = tx.step(place(tree(1 + i)), state, params, donate=True)
    return params, state


def assert_as_alone(state):
    """Its whole checkpoint holds what one process would."""
    loaded = gx.load_state_dict(ALONE.init(tree(0)), gx.state_dict(state, full=True))
    ours, theirs = (gx.state_dict(x) for x in (loaded, train(ALONE)[1]))
    assert_same_bits(*({k: x for k, x in y.items() if ":" in k} for y in (ours, theirs)))


@pytest.mark.sweep
@pytest.mark.parametrize("executor", ["torch", "numba"])
@on_ranks(2, 4)
def test_zero_and_replicas(executor, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRADTX_BACKEND", executor)
        for scatter in False, True:
            tx = gx.chain(gx.shard_reduce(scatter=scatter, bucket_bytes=2000), ALONE)
            params, state = train(tx)
            assert_same_bits(params, train(ALONE)[0])
            assert_as_alone(state)
        dcp.save(gx.state_dict(state), checkpoint_id=tmp_path)
        dcp.load(saved := gx.state_dict(fresh := tx.init(params)), checkpoint_id=tmp_path)
        resumed = train(tx, start=(params, gx.load_state_dict(fresh, saved)), steps=[3])
        assert_same_bits(resumed[0], train(ALONE, steps=range(4))[0])


@pytest.mark.parametrize("declared", [False, True])
@on_ranks(2)
def test_shards_and_pieces(declared):
    def place(tree):
        if declared:
            return {
                k: mine(*x.chunk(2, axes[k])).clone() if k in axes else x for k, x in tree.items()
            }
        return {
            k: distribute_tensor(x, mesh, [Shard(axes[k])]) if k in axes else x
            for k, x in tree.items()
        }

    mesh, axes = mesh_of(tp=2), {"a": 0, "b": 0, "d": 1}
    options = {"mesh": mesh, "placements": {k: {"tp": Shard(axis)} for k, axis in axes.items()}}
    params, state = train(ALONE, place, **(options if declared else {}))
    assert_close(params, place(train(ALONE)[0]), 0)
    assert_as_alone(state)
    loaded = gx.load_state_dict(
        ALONE.init(params, **(options if declared else {})), gx.state_dict(state)
    )
    assert_same_bits(loaded._tensors, state._tensors)


@on_ranks(2)
def test_an_optimizer_resumes_from_its_own_slices():
    tx, runs = gx.chain(gx.shard_reduce(), ALONE), [tree(0), tree(0)]
    for resumes, params in enumerate(runs):
        leaves = [(name, x.requires_grad_()) for name, x in params.items()]
        optimizer = gx.Optimizer(leaves, tx, own_loop=True)
        for i in range(3):
            for name, grad in tree(1 + i).items():
                params[name].grad = grad
            optimizer.step()
            if resumes:
                saved, optimizer = optimizer.state_dict(), gx.Optimizer(leaves, tx, own_loop=True)
                optimizer.load_state_dict(copy_of(saved))
    assert_same_bits(*runs)
