"""Faults across ranks that other libraries had, each with its right answer."""

import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import gradtx as gx
from tests.checks import assert_close, assert_same_bits, t
from tests.ranks.pool import mesh_of, mine, on_ranks

either_way = pytest.mark.parametrize("scatter", [False, True])


def once(tx, grads, extra=None, **layout):
    params = {name: t(0) if g is None else torch.zeros_like(g) for name, g in grads.items()}
    updates, state = tx.update(grads, tx.init(params, **layout), **(extra or {}))
    return updates, gx.report(state)


def sharded(*globs, dim="tp"):
    mesh = mesh_of(**{dim: dist.get_world_size()})
    return {"mesh": mesh, "placements": {glob: {dim: Shard(0)} for glob in globs}}


@pytest.mark.sweep
@on_ranks(2, 4)
def test_partial_norms_are_not_rounded_to_bfloat16():
    whole = (30 * torch.randn(4001)).bfloat16()
    piece = whole.tensor_split(dist.get_world_size())[dist.get_rank()]
    report = once(gx.clip_by_global_norm(1.0), {"w": piece}, **sharded("w"))[1]
    assert report.grad_norm == pytest.approx(whole.double().norm().item(), rel=1e-6)
    reduced = once(gx.chain(gx.shard_reduce(), gx.check_finite()), {"w": whole})[1]
    assert reduced.grad_norm == pytest.approx(report.grad_norm, rel=1e-6)


@on_ranks(2)
def test_a_norm_over_shards_has_all_of_float64s_range():
    for size in 1e-300, 1e-160, 1.0, 1e160, 1e300:
        piece = size * mine(t(3), t(-4)).double()
        updates, report = once(gx.clip_by_global_norm(size), {"w": piece}, **sharded("w"))
        assert report.grad_norm == pytest.approx(5 * size, rel=1e-14, abs=0)
        assert_close(updates["w"], piece / 5, 1e-14, 0)


@pytest.mark.sweep
@pytest.mark.parametrize(("ord", "norm"), [(math.inf, 4), (1, 7), (2, 5), (3, 91 ** (1 / 3))])
@on_ranks(2)
def test_orders_over_shards(ord, norm):
    piece = mine(t(3), t(-4))
    report = once(gx.clip_by_global_norm(1.0, ord=ord), {"w": piece}, **sharded("w"))[1]
    assert report.grad_norm == pytest.approx(norm) == report.leaf_norms["w"]
    tensor = DTensor.from_local(piece, mesh_of(tp=2), [Shard(0)])
    assert gx.global_norm(tensor, ord).item() == pytest.approx(norm)


@on_ranks(2)
def test_one_bad_shard_makes_all_skip():
    tx = gx.chain(gx.scale_loss(8.0), gx.unscale(), gx.check_finite())
    updates, report = once(tx, {"w": mine(t(math.inf), t(8))}, **sharded("w"))
    assert (updates["w"].item(), report.loss_scale, report.bad_ranks) == (0, 4, (0,))
    assert report.offenders == (("w", 0, 1),)
    assert "rank 0" in str(report)


@on_ranks(2)
def test_a_nan_in_any_replica_is_seen():
    report = once(gx.check_finite(), {"w": mine(t(1), t(math.nan))}, mesh=mesh_of(tp=2))[1]
    assert (report.reason, report.bad_ranks, report.offenders) == (
        "nonfinite",
        (1,),
        (("w", 1, 0),),
    )


@either_way
@on_ranks(2)
def test_a_missing_gradient_is_zero(scatter):
    grads = mine({"a": t(2), "b": t(4)}, {"a": t(4), "b": None})
    assert_close(once(gx.shard_reduce(scatter=scatter), grads)[0], {"a": t(3), "b": t(2)})


@either_way
@on_ranks(2)
def test_weights_and_counts(scatter):
    tx, grads = gx.shard_reduce(scatter=scatter), {"w": mine(t(4), t(8))}
    assert once(tx, grads, {"weight": mine(1, 3)})[0]["w"].item() == 7
    assert once(tx, grads, mine({}, {"count": torch.tensor(3)}))[0]["w"].item() == 3
    tx, grads = gx.chain(gx.check_finite(), tx), {"w": mine(t(math.nan), t(8))}
    assert once(tx, grads, {"weight": mine(0, 3)})[0]["w"].item() == 8
    assert once(tx, grads, {"weight": 0})[1].reason == "empty"


@on_ranks(2)
def test_replicated_leaves_count_once_beside_shards():
    report = once(gx.check_finite(), {"w": t(2), "norm": t(1)}, **sharded("w"))[1]
    assert report.grad_norm == pytest.approx(3)


@on_ranks(2)
def test_uneven_and_empty_shards():
    report = once(
        gx.check_finite(), {"w": mine(t(3, 4), t()), "v": mine(t(), t(12))}, **sharded("*")
    )[1]
    assert report.grad_norm == pytest.approx(13)


@on_ranks(2)
def test_a_tie_across_stages():
    grads = mine({"embed": t(1, 1)}, {"head": t(2, 3), "x": t(12)})
    layout = {"mesh": mesh_of(pp=2), "pipeline": "pp", "ties": [("embed", "head")]}
    updates, report = once(gx.check_finite(), grads, **layout)
    assert updates[mine("embed", "head")].tolist() == [3, 4]
    assert report.grad_norm == pytest.approx(13)
    assert report.leaf_norms == pytest.approx({"embed": 5, "x": 12})


@pytest.mark.sweep
@on_ranks(4)
def test_a_stage_with_nothing_to_train_still_takes_part():
    grads = mine({"a": t(1)}, {}, {"f": t(9)}, {"b": t(2), "x": t(4)})
    layout = {"mesh": mesh_of(pp=4), "pipeline": "pp", "ties": [("a", "b")], "frozen": "f"}
    tx = gx.chain(gx.check_finite(), gx.masked(gx.clip_by_global_norm(2.0), "x"))
    updates, report = once(tx, grads, **layout)
    assert report.grad_norm == pytest.approx(5)
    assert_close(updates, mine({"a": t(3)}, {}, {"f": t(0)}, {"b": t(3), "x": t(2)}))


@on_ranks(2)
def test_experts_without_a_reduction():
    grads = {"expert": mine(t(3), t(4)), "w": t(12)}
    assert once(gx.check_finite(), grads, **sharded("expert", dim="dp"))[
        1
    ].grad_norm == pytest.approx(13)


@either_way
@on_ranks(2)
def test_an_expert_is_divided_but_not_summed(scatter):
    tx, layout = gx.shard_reduce(scatter=scatter), sharded("expert", dim="dp")
    grads = {"expert": mine(t(2 + 4), t(0))}
    for extra in ({}, {"count": 1}, {"count": mine(0, 2)}):
        assert once(tx, grads, extra, **layout)[0]["expert"].item() == mine(3, 0)
    checked = gx.chain(gx.check_finite(), tx)
    assert once(checked, {"expert": t(math.nan)}, {"count": 0}, **layout)[1].reason == "empty"
    with pytest.raises(ValueError, match="count="):
        once(tx, grads, {"weight": 1}, **layout)
    with pytest.raises(ValueError, match="right order is: shard_reduce, clip"):
        once(gx.chain(gx.clip_by_global_norm(1.0), tx), grads, **layout)


@either_way
@on_ranks(2)
def test_float16_is_sent_as_float32(scatter):
    grad = t(40000, 2**-24, dtype=torch.float16)
    assert_same_bits(once(gx.shard_reduce(scatter=scatter), {"w": grad})[0]["w"], grad.float())
    narrow = once(
        gx.shard_reduce(scatter=scatter, dtype=torch.float16), {"w": t(40000, 1 + 2**-12)}
    )[0]
    assert narrow["w"].tolist() == [40000, 1]


@either_way
@on_ranks(2)
def test_clipping_before_the_reduction_is_each_ranks_own(scatter):
    tx = gx.chain(gx.check_finite(), gx.clip_by_global_norm(1.0), gx.shard_reduce(scatter=scatter))
    updates, report = once(tx, {"w": mine(t(3, 4), t(0, 0.5))})
    assert_close(updates["w"], t(0.3, 0.65))
    assert report.grad_norm == mine(5, 0.5)


@on_ranks(4)
def test_a_data_ranks_own_norm_spans_its_shards():
    tx = gx.chain(
        gx.check_finite(), gx.clip_by_global_norm(1.0), gx.accumulate(2), gx.shard_reduce("dp")
    )
    state = tx.init({"w": t(0)}, mesh=mesh_of(dp=2, tp=2), placements={"w": {"tp": Shard(0)}})
    _, state = tx.update({"w": mine(t(3), t(4), t(5), t(12))}, state)
    assert gx.report(state).grad_norm == pytest.approx(mine(5, 5, 13, 13))
    updates, state = tx.update({"w": mine(t(1), t(1), t(1), t(math.nan))}, state)
    assert_close(updates["w"], mine(*[t((3 / 5 + 5 / 13) / 2), t((4 / 5 + 12 / 13) / 2)] * 2))
    assert (gx.report(state).skipped, gx.report(state).bad_ranks) == (1, (3,))


@pytest.mark.sweep
@on_ranks(4)
def test_several_meshes_and_partial_gradients_in_one_tree():
    mesh, whole = mesh_of(dp=2, tp=2), torch.randn(5, 3)
    forms = {"both": (mesh, [Shard(0), Shard(1)]), "tp": (mesh["tp"], [Shard(0)])}
    forms |= {"dp": (mesh["dp"], [Shard(1)]), "sum": (mesh["tp"], [Replicate()])}
    params = {k: distribute_tensor(torch.zeros(5, 3), *f) for k, f in forms.items()} | {
        "plain": t(0)
    }
    grads = {k: distribute_tensor(whole, *f) for k, f in forms.items()} | {"plain": t(2)}
    grads["sum"] = DTensor.from_local(whole / 2, mesh["tp"], [Partial()])
    norm = math.sqrt(4 * whole.double().square().sum() + 4)
    assert gx.global_norm(grads).item() == pytest.approx(norm)
    for tx in (
        gx.clip_by_global_norm(1.0),
        gx.chain(gx.shard_reduce("dp"), gx.clip_by_global_norm(1.0)),
    ):
        updates, state = tx.update(grads, tx.init(params))
        assert gx.report(state).grad_norm == pytest.approx(norm)
        for name in forms:
            assert updates[name].placements == params[name].placements
            assert_close(updates[name].full_tensor(), whole / norm)


@on_ranks(2)
def test_tied_gpt2_trains_with_its_weight_in_one_bucket():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_layer": 1, "n_head": 2, "n_embd": 8, "vocab_size": 40, "n_positions": 8}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).eval()
    tokens, params = torch.randint(40, (4, 8)), {k: v.clone() for k, v in gx.params(model).items()}
    params["lm_head.weight"] = params["transformer.wte.weight"]
    tx = gx.chain(gx.shard_reduce(scatter=False), gx.clip_by_global_norm(0.1), gx.sgd(1.0, 0.9))
    state, optimizer = tx.init(params), torch.optim.SGD(model.parameters(), 1.0, 0.9)

    def loss(params, x):
        return torch.func.functional_call(model, params, x, {"labels": x}).loss

    for _ in range(3):
        grads, _ = gx.grad_and_value(loss, state)(params, mine(*tokens.chunk(2)))
        params, state = tx.step(grads, state, params)
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        assert gx.report(state).grad_norm == pytest.approx(norm.item(), rel=1e-4)
    assert params["lm_head.weight"] is params["transformer.wte.weight"]
    assert_close(params, model.state_dict(), atol=1e-6)
    moments = [v for k, v in gx.state_dict(state).items() if k.startswith("trace/")]
    assert sum(map(torch.numel, moments)) == sum(map(torch.numel, model.parameters()))
