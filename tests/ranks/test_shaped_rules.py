"""Rules for leaves and matrices, and the optimizers made of them, on three ranks."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor
from torch.utils import _pytree as pytree

import gradtx as gx
from gradtx.distributed.dtensors import whole
from tests.checks import assert_close, t
from tests.ranks.pool import mesh_of, mine, on_ranks, only_me
from tests.ranks.test_released import plain_torch
from tests.ranks.test_sharded_state import collectives
from tests.reporting.watchers import watcher
from tests.transforms.shaped_rules import RULES, SHAPES, STEPS, by_loop, chain_of, drawn

WAYS = "ZeRO", "all-reduce", "FSDP2", "rows", "columns"
each_way = pytest.mark.parametrize(
    "way", [pytest.param(x, marks=[pytest.mark.sweep] * (x != "ZeRO")) for x in WAYS]
)


class Way:
    """One way to lay the same leaves and gradients over the ranks."""

    def __init__(self, name):
        self.name, self.dim = name, {"rows": 0, "columns": 1}.get(name)
        data = name in WAYS[:2]
        self.front = [gx.shard_reduce(scatter=name == "ZeRO", bucket_bytes=4096)] * data
        cut = {"mesh": mesh_of(tp=3), "placements": {"*": {"tp": Shard(self.dim or 0)}}}
        self.options = {} if self.dim is None else cut

    def own(self, tree):
        if self.dim is not None:
            return {k: mine(*x.tensor_split(3, self.dim)).clone() for k, x in tree.items()}
        return tree

    def held(self, tree):
        if self.name == "FSDP2":
            return {k: distribute_tensor(x, mesh_of(dp=3), [Shard(0)]) for k, x in tree.items()}
        return self.own(tree)

    def gradient(self, seed):
        return self.held(
            {k: x * (dist.get_rank() if self.front else 1) for k, x in drawn(seed).items()}
        )

    def train(self, make):
        tx, params = make(*self.front), self.held(drawn(0))
        state = tx.init(params, **self.options)
        for seed in range(1, STEPS + 1):
            params, state = tx.step(self.gradient(seed), state, params, donate=True)
            if seed == 3:  # By way of one process, which owns everything.
                alone = make().init(drawn(0), mesh=only_me())
                alone = gx.load_state_dict(alone, gx.state_dict(state, full=True))
                state = gx.load_state_dict(tx.init(params, **self.options), gx.state_dict(alone))
        return {k: whole(x) for k, x in params.items()}, state


@each_way
@pytest.mark.parametrize("name", RULES)
@on_ranks(3)
def test_against_a_float64_loop(name, way):
    with plain_torch():
        found = Way(way).train(lambda *front: chain_of(name, *front))[0]
    assert_close(found, Way(way).own(by_loop(name)), 1e-9, 1e-11)


@pytest.mark.sweep
@pytest.mark.parametrize("way", ["ZeRO", "columns"])
@pytest.mark.parametrize("name", ["columns", "matrix"])
@on_ranks(3)
def test_so_do_the_kernels(name, way):
    found = Way(way).train(lambda *front: chain_of(name, *front))[0]
    assert_close(found, Way(way).own(by_loop(name)), 1e-9, 1e-11)


OPTIMIZERS = {
    "adafactor": gx.adafactor(0.1, 4),
    "sm3": gx.sm3(0.1),
    "clipped": gx.chain(gx.adaptive_grad_clip(0.1, layout="torch"), gx.centralize(), gx.lamb(0.1)),
    "muon": gx.muon(0.1, "polar_express", layout="torch", split={"wide": 2}),
    "normuon": gx.normuon(0.1, layout="torch"),
    "soap": gx.soap(0.1, precondition_frequency=2, layout="torch"),
    "cautious": gx.chain(
        gx.trace(0.9), gx.cautious(), gx.add_decayed_weights(0.1, cautious=True), gx.scale(-0.1)
    ),
}


@each_way
@pytest.mark.parametrize("name", OPTIMIZERS)
@on_ranks(3)
def test_optimizers_and_their_norms_are_those_of_one_process(name, way):
    def make(*front):
        return gx.chain(*front, gx.check_finite(), OPTIMIZERS[name], gx.track_norms())

    with plain_torch():
        found, state = Way(way).train(make)
        expected = drawn(0)
        alone = make().init(expected, mesh=only_me())
        for seed in range(1, STEPS + 1):
            expected, alone = make().step(drawn(seed), alone, expected)
    assert_close(found, Way(way).own(expected), 1e-8, 1e-10)
    assert_close(*(gx.report(x).scalars(leaves=True) for x in (state, alone)), 1e-8)


@each_way
@on_ranks(3)
def test_a_rule_reports_what_it_does_in_one_process(way):
    def make(*front):
        return gx.chain(*front, gx.adamw(0.1), watcher())

    with plain_torch():
        state, params = Way(way).train(make)[1], drawn(0)
        alone = make().init(params, mesh=only_me())
        for seed in range(1, STEPS + 1):
            params, alone = make().step(drawn(seed), alone, params)
    assert_close(*(gx.report(x).tracked for x in (state, alone)), 1e-8, 1e-12)


@on_ranks(3)
def test_a_pipelines_stages_report_on_each_others_leaves():
    torch.manual_seed(0)
    stages = [{"w": torch.randn(4, 3)}, {"b": torch.randn(5), "d": torch.randn(2).double()}, {}]
    tx, own = gx.chain(gx.adam(0.1), watcher()), stages[dist.get_rank()]
    params = stages[0] | stages[1]
    with plain_torch():
        state = tx.step(own, tx.init(own, mesh=mesh_of(pp=3), pipeline="pp"), own)[1]
        alone = tx.step(params, tx.init(params, mesh=only_me()), params)[1]
    assert_close(*(gx.report(x).tracked for x in (state, alone)), 1e-6)


@pytest.mark.sweep
@pytest.mark.parametrize("way", WAYS[:2])
@on_ranks(3)
def test_kernels_track_norms_before_they_overwrite(way):
    def make(*front):
        return gx.chain(*front, gx.check_finite(), gx.adamw(0.1), gx.track_norms())

    found, state = Way(way).train(make)
    report = gx.report(state)
    assert_close(report.param_norms, {k: x.norm().item() for k, x in found.items()}, 1e-12)
    assert set(report.update_norms) == set(SHAPES)


@pytest.mark.parametrize("scatter", [False, True])
@on_ranks(3)
def test_a_rank_holds_its_share_and_sends_by_the_batch(scatter):
    counts = []
    for layers in 6, 30:
        params = {f"{i}.{n}": torch.ones(n, 16) for i in range(layers) for n in (16, 48)}
        tx = gx.soap(0.1, layout="torch")
        with plain_torch():
            alone, tx = (
                tx.init(params, mesh=only_me()),
                gx.chain(gx.shard_reduce(scatter=scatter), tx),
            )
            state = tx.init(params)
            with collectives() as seen:
                tx.step(pytree.tree_map(torch.randn_like, params), state, params)
        own, total = (sum(x.nbytes for x in pytree.tree_leaves(s)) for s in (state, alone))
        assert own <= 1.2 * total / 3
        counts.append(sum("alltoall" in name for name in seen))
    assert counts[0] == counts[1] == 4


@on_ranks(2)
def test_ranks_agree_on_a_spike_of_the_loss():
    tx, w = gx.chain(gx.shard_reduce(), gx.skip_spikes(warmup=2, loss_factor=2.0)), t(1, 1)
    state, reasons = tx.init(w), []
    for losses in (1, 1), (1, 1), (1, 2.5), (1, 9), (torch.nan, 1):
        _, state = tx.update(w, state, value=mine(*losses))
        reasons.append(gx.report(state).reason)
    assert reasons == [None, None, None, "spike", "spike"]
