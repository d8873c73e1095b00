"""Ranks fail together and say why."""

import json
import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard

import gradtx as gx
from tests.checks import python, t
from tests.ranks.pool import Pool, mesh_of, mine, on_ranks

REDUCE, W = gx.shard_reduce(), {"w": t(1, 2)}
# What the error must say, and the faulty `init`.
FAULTS = {
    r"'w' is .*\(2,\).* on rank 0 and .*\(1,\)": lambda: REDUCE.init(mine(W, {"w": t(1)})),
    "'v' is missing on rank 0": lambda: REDUCE.init(mine(W, W | {"v": t(1)})),
    "float16": lambda: REDUCE.init(mine(W, {"w": t(1, 2).half()})),
    "'frozen': True": lambda: REDUCE.init(W, frozen=mine(None, "w")),
    r"the chain.*max_norm=1.*max_norm=2": lambda: gx.chain(
        REDUCE, gx.clip_by_global_norm(mine(1, 2))
    ).init(W),
    "right order": lambda: gx.chain(mine(gx.chain(), gx.adam(0.1)), REDUCE).init(W),
    "is a float": lambda: REDUCE.init(mine(W, {"w": 1.0})),
    r"'dq', but the mesh has \['tp'\]": lambda: gx.shard_reduce(mine("tp", "dq")).init(
        W, mesh=mesh_of(tp=2)
    ),
    "there is no mesh": lambda: gx.shard_reduce("dp").init(W),
    "'pt', but the mesh": lambda: placed({"w": {mine("tp", "pt"): Shard(0)}}),
    r"Shard\(3\), but it has 1 dims": lambda: placed({"w": {"tp": Shard(3)}}),
    "matches no leaf": lambda: placed({"v": {"tp": Shard(0)}}),
    "use Shard": lambda: placed({"w": {"tp": "shard"}}),
    "'w' is on pipeline stages 0 and 1": lambda: piped(W),
    "tied across pipeline stages": lambda: piped(mine(W, {"v": t(1)}), ties=[("w", "v")]),
}


def placed(placements):
    return gx.check_finite().init(W, mesh=mesh_of(tp=2), placements=placements)


def piped(params, **options):
    return gx.check_finite().init(params, mesh=mesh_of(pp=2), pipeline="pp", **options)


@pytest.mark.parametrize("message", FAULTS)
@on_ranks(2)
def test_init_fails_on_every_rank(message):
    with pytest.raises((ValueError, TypeError), match=message):
        FAULTS[message]()
    dist.barrier()


@on_ranks(4)
def test_replicas_of_a_piece_must_have_one_length():
    mesh, piece = mesh_of(dp=2, tp=2), {"w": torch.ones(mine(2, 3, 2, 4))}
    with pytest.raises(ValueError, match=r"same piece of 'w' have the lengths \[2, 3, 4\]"):
        gx.shard_reduce("dp").init(piece, mesh=mesh, placements={"w": {"tp": Shard(0)}})
    with pytest.raises(ValueError, match="name some"):
        REDUCE.init(W, mesh=mesh)


@on_ranks(2)
def test_a_checkpoint_that_is_bad_on_one_rank_fails_on_both():
    state = gx.chain(REDUCE, gx.adam(0.1)).init(W)
    saved = gx.state_dict(state)
    saved.pop(mine("nothing", "scale_by_adam/mu/w"), None)
    with pytest.raises(ValueError, match="scale_by_adam/mu/w"):
        gx.load_state_dict(state, saved)


def _step_without(fate):
    state = REDUCE.init(W)
    if dist.get_rank() == 1:
        return os._exit(1) if fate == "dies" else None
    with pytest.raises(RuntimeError, match="another rank has died"):
        REDUCE.update(W, state)
    return "raised"


@pytest.mark.sweep
@pytest.mark.parametrize("fate", ["dies", "stays away"])
def test_a_missing_rank_is_an_error_within_the_timeout(fate):
    pool = Pool(2, timeout=120)
    try:
        pool.start(_shorten_timeout)
        pool.results()
        pool.start(_step_without, fate)
        assert pool.pipes[0].poll(60)
        assert pool.pipes[0].recv() == (True, "raised")
    finally:
        pool.close()


def _shorten_timeout():
    REDUCE.update(W, REDUCE.init(W))
    dist.group.WORLD.set_timeout(timedelta(seconds=3))


@pytest.mark.sweep
def test_a_70b_layout_is_planned_for_1024_ranks():
    script = "import json, gradtx, benchmarks.simulated as s; "
    row = json.loads(python("-c", script + "print(json.dumps(s.plan('', gradtx.adamw(0.1))))"))
    ranks, parameters, moments = row["ranks"], row["parameters"], row["moment bytes per rank"]
    assert ranks == 1024 and 68e9 < parameters < 72e9
    assert moments <= 1.05 * 8 * parameters / ranks
