"""What a step launches, and that its launches alone are the step, as a CUDA graph needs."""

import math
from contextlib import contextmanager, nullcontext
from importlib import import_module

import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils import _pytree as pytree

import gradtx as gx
from gradtx.runtime.executors import routes
from gradtx_kernels import dispatch
from tests.checks import assert_same_bits, copy_of
from tests.conftest import BACKENDS
from tests.kernels.launches import compiling

on_triton = pytest.mark.parametrize("backend", BACKENDS[2:], indirect=True)
SCHEDULE = gx.warmup_cosine_decay_schedule(0.01, 0.1, 3, 20)
each_rate = pytest.mark.parametrize("rate", [0.1, SCHEDULE], ids=["constant", "schedule"])


def guarded(*stages):
    front = gx.scale_loss(4.0, growth_interval=3), gx.unscale(), gx.check_finite()
    return gx.chain(*front, gx.clip_by_global_norm(1.0), *stages)


def tree(leaves=2):
    return [torch.randn(3, 2 + i % 3) for i in range(leaves)]


def running_sum():
    def update(grads, state, params=None):
        total = pytree.tree_map(torch.add, state, grads)
        return total, total

    return gx.GradientTransformation(lambda p: pytree.tree_map(torch.zeros_like, p), update)


class Loop:
    """Donated steps, of which the first has been taken."""

    def __init__(self, tx, params, grads):
        self.tx, self.params, self.grads = tx, copy_of(params), copy_of(grads)
        self.state = tx.init(self.params)
        self.step()

    def step(self, **extra):
        self.params, self.state = self.tx.step(
            self.grads, self.state, self.params, donate=True, **extra
        )

    def saved(self):
        return copy_of(self.params), gx.state_dict(self.state)


@contextmanager
def recording():
    """Triton's launches are listed, and not run."""
    launches = []
    module = import_module("gradtx_kernels.triton_backend.launch")
    real = module.launch
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "launch", lambda *args: launches.append(lambda: real(*args)))
        yield launches


@contextmanager
def capturing():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dispatch, "capturing", lambda device: True)
        yield


def operations(work):
    """A dispatch mode would send the step through the custom operator, so this profiles."""
    with profile(activities=[ProfilerActivity.CPU], acc_events=True) as profiler:
        work()
    outermost = (event.name for event in profiler.events() if event.cpu_parent is None)
    return [name.removeprefix("aten::") for name in outermost if name.startswith("aten::")]


@on_triton
@each_rate
@pytest.mark.parametrize("leaves", [1, 20])
def test_a_step_is_four_launches_and_an_upload_of_what_changed(backend, rate, leaves):
    loop = Loop(guarded(gx.adamw(rate)), tree(leaves), tree(leaves))
    for moved, upload in [(False, []), (True, ["empty", "copy_"]), (False, [])]:
        loop.grads = copy_of(loop.grads) if moved else loop.grads
        with recording() as launches:
            work = operations(loop.step)
        assert 0 < len(launches) <= 4
        assert [name for name in work if name != "detach"] == upload


@on_triton
@pytest.mark.parametrize(
    "stage", [gx.lamb(0.1), gx.scale_by_trust_ratio(), gx.adaptive_grad_clip(0.01)],
    ids=["lamb", "scale_by_trust_ratio", "adaptive_grad_clip"],
)  # fmt: skip
def test_launches_do_not_grow_with_the_leaves(backend, stage):
    counts = []
    for leaves in (1, 20):
        with recording() as launches:
            loop = Loop(guarded(stage), tree(leaves), tree(leaves))
            launches.clear()
            work = operations(loop.step)
        counts.append(len(launches))
    assert counts[0] == counts[1] > 0
    assert len(work) < leaves  # Not a fixed number: a temporary that moves takes an upload.


@pytest.mark.parametrize("backend", ["numba"], indirect=True)
@each_rate
@pytest.mark.parametrize("leaves", [1, 200])
def test_a_donated_step_takes_few_torch_operations(backend, rate, leaves):
    loop = Loop(guarded(gx.adamw(rate)), tree(leaves), tree(leaves))
    loop.grads = tree(leaves)
    assert len(operations(loop.step)) <= 12
    assert gx.report(loop.state).step == 2


@pytest.mark.sweep
@on_triton
@pytest.mark.parametrize("optimizer", [gx.adamw, gx.lamb])
def test_ten_replays_of_one_calls_launches_are_ten_calls(backend, optimizer):
    start = guarded(optimizer(SCHEDULE)), tree(), tree()
    called, replayed = Loop(*start), Loop(*start)
    with capturing(), recording() as launches:
        replayed.step()
    reports = []
    for i in range(10):
        called.grads = tree()
        if i == 4:
            called.grads[1][0, 0] = math.nan
        for target, grad in zip(replayed.grads, called.grads, strict=True):
            target.copy_(grad)
        called.step()
        for launch in launches:
            launch()
        assert_same_bits(replayed.saved(), called.saved())
        reports.append(gx.report(replayed.state))
    assert [r.applied for r in reports] == [i != 4 for i in range(10)]
    assert [r.loss_scale for r in reports] == [4, 8, 8, 8, 4, 4, 4, 8, 8, 8]
    assert len({r.learning_rate for r in reports}) >= 9


@on_triton
def test_eager_steps_do_not_disturb_a_captured_one(backend):
    start = guarded(gx.adamw(SCHEDULE)), tree(), tree()
    called, mixed = Loop(*start), Loop(*start)
    with capturing(), recording() as launches:
        mixed.step()
    captured, mixed.grads = mixed.grads, tree()
    for grads in (mixed.grads, captured):
        called.grads = grads
        called.step()
    mixed.step()
    for launch in launches:
        launch()
    assert_same_bits(mixed.saved(), called.saved())


@pytest.mark.sweep
@pytest.mark.parametrize(
    "stages",
    [
        [gx.accumulate(2), guarded(gx.adamw(SCHEDULE), gx.track_ema(0.9))],
        [guarded(running_sum(), gx.sgd(0.1))],
        [guarded(gx.adafactor(0.1, min_dim_size_to_factor=3))],
    ],
    ids=["adamw", "custom", "adafactor"],
)
def test_no_tensor_of_the_state_moves_under_donation(backend, stages):
    loop = Loop(gx.chain(*stages), tree(), tree())
    first, before = pytree.tree_leaves((loop.params, loop.state)), loop.saved()
    addresses = [x.data_ptr() for x in first]  # `first` keeps them from being handed out again.
    for value in (1.0, math.nan, 2.0):
        loop.grads[0].fill_(value)
        loop.step()
        assert [x.data_ptr() for x in pytree.tree_leaves((loop.params, loop.state))] == addresses
    assert not torch.equal(loop.params[0], before[0][0])


def refused(reason):
    return pytest.raises(RuntimeError, match=f"cannot be captured in a CUDA graph: .*{reason}")


@compiling
@pytest.mark.parametrize(
    ("stages", "reason"),
    [
        ([gx.accumulate(2), gx.sgd(0.1)], "the host keeps the window's position"),
        ([gx.sgd(lambda step: 0.1)], "the host calls the schedule of"),
        ([running_sum(), gx.sgd(0.1)], "running_sum runs Python"),
    ],
    ids=["window", "schedule", "callback"],
)
def test_a_refused_capture_gives_its_reason_and_loses_nothing(backend, stages, reason):
    start = gx.chain(*stages), tree(), tree()
    loop, undisturbed = Loop(*start), Loop(*start)
    with capturing(), refused(reason):
        loop.step()
    assert_same_bits(loop.saved(), undisturbed.saved())
    loop.step()
    undisturbed.step()
    assert_same_bits(loop.saved(), undisturbed.saved())


@on_triton
def test_a_capture_refuses_a_tensor_on_another_device(backend):
    loop = Loop(gx.chain(gx.accumulate(1), gx.sgd(0.1, momentum=0.9)), tree(), tree())
    before, elsewhere = loop.saved(), "meta" if loop.params[0].is_cpu else "cpu"
    with capturing(), refused("the host reads a hyperparameter or weight; move that tensor"):
        loop.step(weight=torch.ones((), device=elsewhere))
    assert_same_bits(loop.saved(), before)


@on_triton
@pytest.mark.parametrize("rate", ["tensor", "schedule", "scheduler on the host"])
def test_an_optimizers_step_is_captured(backend, rate):
    def started():
        torch.manual_seed(0)
        model, tx = torch.nn.Linear(2, 1), gx.adamw(SCHEDULE if rate == "schedule" else 0.1)
        own = {"lr": torch.tensor(0.2)} if rate == "tensor" else {}
        optimizer = gx.Optimizer([{"params": model.parameters(), **own}], tx)
        torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1)
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        return model, optimizer

    (model, optimizer), (expected, eager) = started(), started()
    if rate == "scheduler on the host":
        with capturing(), refused("a scheduler sets lr of group 0 on the host"):
            optimizer.step()
        return assert_same_bits(model.state_dict(), expected.state_dict())
    with capturing(), recording() as launches:
        optimizer.step()
    for launch in 3 * launches:
        launch()
    for _ in range(3):
        eager.step()
    assert_same_bits(model.state_dict(), expected.state_dict())
    assert gx.report(optimizer).step == 4


@on_triton
def test_a_graph_takes_a_step_twice_and_another_state_needs_an_eager_step(backend):
    start = guarded(gx.adamw(0.1)), tree(), tree()
    loop, called = Loop(*start), Loop(*start)
    with capturing(), recording() as launches:
        loop.step()
        loop.step()
        with pytest.raises(RuntimeError, match="run one such step before each capture"):
            called.step()
    for launch in launches:
        launch()
    called.step()
    called.step()
    assert_same_bits(loop.saved(), called.saved())


def window_step(tx, state, params, **extra):
    def loss_fn(params):
        return sum(x.square().sum() for x in params)

    return tx.grad_step(loss_fn, state, params, donate=True, **extra)[1]


@on_triton
@pytest.mark.parametrize("parcel", [0, routes.PARCEL_BYTES])
def test_grad_step_with_an_open_window_is_captured(backend, parcel, monkeypatch):
    monkeypatch.setattr(routes, "PARCEL_BYTES", parcel)
    tx, start, ends = gx.chain(gx.accumulate(None), gx.sgd(0.1, 0.5)), tree(), []
    for mode in nullcontext, capturing:
        state = tx.init(params := copy_of(start))
        state = window_step(tx, window_step(tx, state, params), params, flush=True)
        with mode():
            for flush in False, False, True:
                state = window_step(tx, state, params, flush=flush)
        ends.append((params, gx.state_dict(state)))
    assert_same_bits(*ends)


@on_triton
@pytest.mark.parametrize("parcel", [2000, routes.PARCEL_BYTES])
def test_small_leaves_share_their_launches_in_backward(backend, parcel, monkeypatch):
    monkeypatch.setattr(routes, "PARCEL_BYTES", parcel)
    stages = gx.accumulate(1), gx.check_finite(), gx.clip_by_global_norm(1.0), gx.adamw(0.1)
    tx, params = gx.chain(*stages), tree(100)
    with recording() as launches:
        window_step(tx, tx.init(params), params)
    assert 0 < len(launches) <= 10
