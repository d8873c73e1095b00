"""Every transform under ZeRO and on DTensors, what each rank holds, and what it sends."""

import functools
import math
from contextlib import contextmanager, nullcontext

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils import _pytree as pytree

import gradtx as gx
from gradtx.distributed import process_group
from tests.checks import assert_close, assert_same_bits, copy_of, t
from tests.ranks.pool import mesh_of, mine, on_ranks, only_me
from tests.transforms.catalogue import CATALOGUE, LONG_TAIL
from tests.transforms.test_contract import assert_alike, told, train, tree

# Each chain builds several kernels on each rank, so by default most run on plain torch.
_ON_KERNELS = ("chain", "lamb", "adaptive_grad_clip", "master_weights", "GradientTransformation")


def _marks(name, executor="torch"):
    return [pytest.mark.sweep] * (name in LONG_TAIL or (executor != "torch" and name != "chain"))


every_transform = pytest.mark.parametrize(
    ("name", "executor"),
    [
        pytest.param(name, executor, marks=[pytest.mark.slow] * slow + _marks(name, executor))
        for name in sorted(CATALOGUE.keys() - {"shard_reduce"})
        for executor, slow in (("torch", False), ("numba", name not in _ON_KERNELS))
    ],
)


def on_executor(body):
    @functools.wraps(body)
    def test(name, executor):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("GRADTX_BACKEND", executor)
            body(name, executor)

    return test


def on_its_own(tx, **options):
    """Each rank runs the same steps, so its `value=` needs no reducing."""
    return train(tx.step, tx, state=tx.init(tree(0), mesh=only_me()), **options)


def stage_entries(state):
    saved = gx.state_dict(state, full=True)
    return {key: saved[key] for key in sorted(saved) if not key.startswith("report/")}


@every_transform
@on_ranks(2)
@on_executor
def test_zero_equals_one_process(name, executor):
    alone = CATALOGUE[name]
    tx = gx.chain(gx.shard_reduce(bucket_bytes=64), alone)
    expected = on_its_own(alone, steps=range(3))
    params, state = train(tx.step, tx, steps=range(3), donate=True, weight=0.5)
    assert_alike((params, stage_entries(state)), (expected[0], stage_entries(expected[1])))
    state = gx.load_state_dict(tx.init(params), gx.state_dict(state))
    assert_alike(
        told(tx.update, tx)(tree(9), state, params, weight=0.5)[0],
        told(alone.update, tx)(tree(9), expected[1], expected[0])[0],
    )
    if name == "track_ema":
        assert_alike(gx.ema_params(state), gx.ema_params(expected[1]))


@every_transform
@on_ranks(2)
@on_executor
def test_dtensors_equal_one_process(name, executor):
    def spread(tree):
        return {
            k: distribute_tensor(v.contiguous(), mesh_of(dp=2), [Shard(0)]) if v.ndim else v
            for k, v in tree.items()
        }

    def step(grads, *rest, **options):
        return tx.step(spread(grads), *rest, **options)

    tx = CATALOGUE[name]
    params, state = train(step, tx, spread(tree(0)), steps=range(3), donate=True)
    state = gx.load_state_dict(tx.init(params), gx.state_dict(state))
    params, state = train(step, tx, params, state, steps=[3])
    expected = on_its_own(tx)
    params = {k: v.full_tensor() if v.ndim else v for k, v in params.items()}
    assert_alike((params, stage_entries(state)), (expected[0], stage_entries(expected[1])))


@pytest.mark.sweep
@on_ranks(2)
def test_declared_pieces_and_whole_leaf_rules():
    layout = {"mesh": mesh_of(tp=2), "placements": {"w": {"tp": Shard(0)}}}
    params = {"w": mine(t(1), t(2, 3))}
    whole = {"w": t(1, 2, 3)}
    for tx in gx.lamb(0.1), gx.adafactor(), gx.adaptive_grad_clip(0.1):
        expected = tx.step({"w": t(4, -5, 6)}, tx.init(whole), whole)[0]["w"]
        found = tx.step({"w": mine(t(4), t(-5, 6))}, tx.init(params, **layout), params)[0]["w"]
        assert_close(found, mine(expected[:1], expected[1:]))
    tx = CATALOGUE["GradientTransformation"]
    state = tx.update(params, tx.init(params, **layout))[1]
    assert gx.state_dict(state, full=True)["running_sum/sum.w"].tolist() == [1, 2, 3]
    assert_same_bits(gx.load_state_dict(tx.init(params, **layout), gx.state_dict(state)), state)


@on_ranks(2, 4)
def test_each_rank_holds_its_share_of_the_moments():
    params = {"embed": torch.ones(1, 301, 48), "tiny": torch.ones(3)}
    params |= {f"layer{i}": torch.ones(48, 50) for i in range(9)}
    state = gx.chain(gx.shard_reduce(bucket_bytes=20_000), gx.adamw(0.1)).init(params)
    held = sum(leaf.untyped_storage().nbytes() for leaf in pytree.tree_leaves(state))
    assert held <= 1.05 * 2 * sum(p.nbytes for p in params.values()) / dist.get_world_size()


@contextmanager
def collectives():
    """The names of the real collectives that run in the block."""
    seen = []
    with torch.profiler.profile() as profile:
        yield seen
    seen += [event.name for event in profile.events() if event.name.startswith("c10d::")]


@on_ranks(4)
def test_held_calls_send_nothing_and_skips_send_the_same():
    tx = gx.chain(gx.scale_loss(), gx.accumulate(2), gx.shard_reduce("dp"), gx.unscale())
    tx, params = (
        gx.chain(tx, gx.check_finite(), gx.clip_by_global_norm(1.0), gx.adamw(0.1)),
        {"w": t(1), "n": t(1)},
    )
    placements = {"w": {"tp": Shard(0)}, "n": {"tp": Partial()}}
    state, sent = tx.init(params, mesh=mesh_of(dp=2, tp=2), placements=placements), []
    for value in (1, 1, mine(1, 1, math.nan, 1), 1):
        with collectives() as seen:
            params, state = tx.step({"w": t(1), "n": t(value)}, state, params)
            report = gx.report(state)
        sent.append(seen)
    assert sent[0] == sent[2] == [] and sent[1] == sent[3] != []
    assert report.bad_ranks == (2,)


@pytest.mark.parametrize("ord", [2, math.inf])
@on_ranks(2)
def test_one_collective_serves_the_check_and_the_norm(ord):
    tx, params = gx.chain(gx.check_finite(), gx.clip_by_global_norm(1.0, ord=ord)), {"w": t(1)}
    with collectives() as seen:
        tx.update(params, tx.init(params))
    assert seen == []
    state = tx.init(params, mesh=mesh_of(tp=2), placements={"w": {"tp": Shard(0)}})
    with collectives() as seen:
        tx.update(params, state)
    assert len(seen) == 1


@contextmanager
def treated_as_large():
    """Makes gloo use its stand-ins for the native collectives, whatever the size."""
    threshold, process_group.BULKY = process_group.BULKY, 0
    try:
        yield
    finally:
        process_group.BULKY = threshold


@pytest.mark.sweep
@on_ranks(2, 4)
def test_gloos_stand_ins_agree_with_the_native_collectives():
    tx = gx.chain(
        gx.shard_reduce(bucket_bytes=64), CATALOGUE["GradientTransformation"], gx.adamw(0.1)
    )
    expected = train(tx.step, tx)
    with treated_as_large():
        for donate in (False, True):
            assert_same_bits(train(tx.step, tx, donate=donate), expected)


@pytest.mark.sweep
@pytest.mark.parametrize(("scatter", "large"), [(False, False), (True, False), (True, True)])
@on_ranks(2)
def test_data_parallelism_compiles(scatter, large):
    with treated_as_large() if large else nullcontext():
        _compiled_equals_eager(scatter, "inductor" if scatter else "aot_eager")


def _compiled_equals_eager(scatter, backend):
    torch.compiler.reset()
    tx = gx.chain(
        gx.shard_reduce(scatter=scatter),
        gx.check_finite(),
        gx.clip_by_global_norm(1.0),
        gx.adamw(0.1),
    )
    results = []
    for step in (tx.step, torch.compile(tx.step, fullgraph=True, backend=backend)):
        params = tree(0)
        state = tx.init(params)
        for i in range(4):
            grads = tree(10 * i + dist.get_rank()) | (
                {"b": torch.tensor(mine(1.0, math.nan))} if i == 1 else {}
            )
            params, state = step(grads, state, params, donate=True, weight=torch.tensor(mine(1, 2)))
        results.append((params, state))
    assert_alike(*results)
    assert gx.report(state).bad_ranks == (1,)


@on_ranks(4)
def test_the_optimizer_on_fsdp2_with_tensor_parallelism():
    def model():
        torch.manual_seed(1)
        return torch.nn.Sequential(torch.nn.Linear(5, 6), torch.nn.Tanh(), torch.nn.Linear(6, 3))

    mesh, whole, split = mesh_of(dp=2, tp=2), model(), model()
    parallelize_module(split, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    fully_shard(split, mesh=mesh["dp"])
    tx = gx.chain(gx.check_finite(), gx.clip_by_global_norm(0.1), gx.adamw(0.01))
    optimizers = gx.Optimizer(whole, tx), gx.Optimizer(split, tx)
    for x in torch.randn(4, 8, 5):
        whole(x).square().mean().backward()
        split(x.chunk(2)[mesh.get_local_rank("dp")]).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        with collectives() as seen:
            saved = optimizers[1].state_dict()
        assert seen == []
        optimizers[1].load_state_dict(saved)
        assert gx.report(optimizers[1]).grad_norm == pytest.approx(
            gx.report(optimizers[0]).grad_norm
        )
    assert_close([p.full_tensor() for p in split.parameters()], list(whole.parameters()), atol=1e-6)
    portable = gx.load_state_dict(tx.init(gx.params(split)), gx.state_dict(optimizers[1]))
    expected = gx.state_dict(optimizers[1], full=True)
    # The leaves' counts are equal, so a functional state keeps just one.
    expected = {key: x for key, x in expected.items() if "/count/" not in key}
    assert_close(gx.state_dict(portable, full=True), expected)


@on_ranks(2)
def test_an_optimizers_slice_does_not_load_on_another_rank():
    optimizer = gx.Optimizer(
        torch.nn.Linear(4, 4), gx.chain(gx.shard_reduce(), gx.adam(0.1)), own_loop=True
    )
    optimizer.step()
    saved = [optimizer.state_dict()]
    optimizer.load_state_dict(copy_of(saved[0]))
    dist.broadcast_object_list(saved, 0)
    if dist.get_rank() == 1:
        with pytest.raises(ValueError, match="that of rank 0 of 2"):
            optimizer.load_state_dict(saved[0])


@on_ranks(2)
def test_a_users_state_keeps_its_placements_through_a_skip():
    def init(params):
        return {"plain": torch.ones(()), "pending": params.sum()}

    tx = gx.GradientTransformation(init, lambda u, s, p: (u, dict.fromkeys(s, u.sum())))
    tx, param = (
        gx.chain(gx.check_finite(), tx),
        distribute_tensor(t(1, 2), mesh_of(dp=2), [Shard(0)]),
    )
    state = tx.init(param)
    for grad, expected in ((param * math.nan, [1, 3]), (2 * param, [6, 6])):
        state = gx.load_state_dict(state, gx.state_dict(tx.update(grad, state)[1]))
        saved = gx.state_dict(state, full=True)
        assert [v.item() for k, v in saved.items() if k.endswith(("plain", "pending"))] == expected


@on_ranks(2)
def test_a_step_on_dtensors_compiles():
    torch.compiler.reset()
    tx, param = (
        gx.chain(gx.clip_by_global_norm(1.0), gx.sgd(5.0)),
        distribute_tensor(t(3, 4), mesh_of(dp=2), [Shard(0)]),
    )
    step = torch.compile(tx.step, fullgraph=True, backend="aot_eager")
    for donate in (False, True):
        new, _ = step(2 * param, tx.init(param), param.clone(), donate=donate)
        assert_close(new.full_tensor(), t(0, 0), atol=1e-6)
