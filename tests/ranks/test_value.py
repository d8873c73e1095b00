"""Losses, sums over the tree and numbers for each leaf, against one process."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor

import gradtx as gx
from tests.checks import assert_close, t
from tests.ranks.pool import mesh_of, mine, on_ranks, only_me
from tests.transforms.catalogue import LONG_TAIL
from tests.transforms.test_contract import assert_alike, train, tree
from tests.transforms.test_value import POLYAK, polyak

REDUCING = ["novograd", "scale_by_distance_over_gradients", "prodigy", "polyak_sgd", "zero_nans"]


@pytest.mark.parametrize("window_first", [False, True])
@on_ranks(2)
def test_the_value_is_the_weighted_mean_over_ranks_and_a_resumed_window(window_first):
    front = [gx.shard_reduce(), gx.accumulate(2)]
    tx, w = gx.chain(*(front[::-1] if window_first else front), POLYAK), t(0, 0)
    first = mine({"value": 8.0, "weight": 1}, {"value": 4.0, "weight": 2})
    second = mine({"value": torch.nan, "weight": 0}, {"value": 0.8, "weight": 5})
    saved = gx.state_dict(tx.update(t(3, 4), tx.init(w), **first)[1])
    assert saved["accumulate/value"] == 16
    found = tx.update(t(3, 4), gx.load_state_dict(tx.init(w), saved), **second)[0]
    assert_close(found, polyak(t(3, 4), 2.5))


@on_ranks(2)
def test_ranks_that_shard_the_model_take_the_mean_of_their_values():
    g = distribute_tensor(t(3, 4), mesh_of(dp=2), [Shard(0)])
    found = POLYAK.update(g, POLYAK.init(g), value=mine(1.0, 4.0))[0]
    assert_close(found.full_tensor(), polyak(t(3, 4), 2.5))


@on_ranks(2)
def test_replicas_that_gradtx_does_not_know_of_are_refused():
    with pytest.raises(ValueError, match=r"sees only this rank's value=.*mesh="):
        POLYAK.init(t(0))
    for mesh, value in (mesh_of(dp=2), 2.5), (only_me(), mine(1.0, 4.0)):
        found = POLYAK.update(t(3, 4), POLYAK.init(t(0, 0), mesh=mesh), value=mine(1.0, 4.0))[0]
        assert_close(found, polyak(t(3, 4), value))


@pytest.mark.sweep
@pytest.mark.parametrize("name", REDUCING)
@on_ranks(2, 4)
def test_a_pipeline_under_zero_equals_one_process(name):
    def own(tree):
        return {k: v for k, v in tree.items() if (k == "w") == (mesh["pp"].get_local_rank() == 0)}

    def step(grads, *rest, **options):
        return tx.step(own(grads), *rest, **options)

    alone, mesh = LONG_TAIL[name], mesh_of(pp=2, dp=dist.get_world_size() // 2)
    tx, params = gx.chain(gx.shard_reduce("dp"), alone), own(tree(0))
    fresh = tx.init(params, mesh=mesh, pipeline="pp")
    params, state = train(step, tx, params, fresh, steps=range(2))
    state = gx.load_state_dict(fresh, gx.state_dict(state, full=True))
    params, state = train(step, tx, params, state, steps=[2, 3])
    expected, their_state = train(alone.step, alone, state=alone.init(tree(0), mesh=only_me()))
    assert_alike(params, own(expected))
    saved, theirs = gx.state_dict(state, full=True), gx.state_dict(their_state)
    for key in (key for key in theirs if not key.startswith("report/")):
        assert_alike(saved[key], theirs[key])
