"""What only a GPU can show. `make gpu` runs these."""

import math

import pytest
import torch
import torch.distributed as dist

import gradtx as gx
from gradtx.distributed.process_group import ProcessGroup
from tests.checks import assert_close, assert_same_bits, copy_of
from tests.conftest import GPU
from tests.kernels.test_gpu_path import full_chain, on, train
from tests.kernels.test_replay import SCHEDULE, guarded

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not GPU, reason="needs a GPU")]


def random_like(tree):
    return {name: torch.randn_like(leaf) for name, leaf in tree.items()}


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_a_step_never_waits_for_the_gpu():
    tx, weight = full_chain(), torch.ones((), device="cuda")
    train(tx, tx.init(on("cuda")), on("cuda"), on("cuda"), weight)  # Compiles.
    arguments = tx, tx.init(on("cuda")), on("cuda"), on("cuda"), weight
    torch.cuda.set_sync_debug_mode("error")
    try:
        numbers = train(*arguments)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert numbers["step"].item() == 2


def test_a_tree_on_two_devices_steps_as_on_one():
    tx, mixed = full_chain(), on("cpu") | {"w": torch.ones(40, device="cuda")}
    results = [train(tx, tx.init(p), p, copy_of(p), 2) for p in (mixed, on("cpu"))]
    assert_close(*results)


def test_a_cuda_graph_of_a_donated_step_replays_as_eager_steps():
    tx, batch = guarded(gx.adamw(SCHEDULE)), torch.randn(40, device="cuda")

    def step(params, state):
        leaves = {name: p.detach().requires_grad_() for name, p in params.items()}
        loss = (leaves["w"] * batch).square().sum() + leaves["b"].float().square().sum()
        grads = torch.autograd.grad(gx.scaled(loss, state), list(leaves.values()))
        return tx.step(dict(zip(leaves, grads, strict=True)), state, params, donate=True)

    eager, graphed = (step(p, tx.init(p)) for p in (on("cuda"), on("cuda")))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        graphed = step(*graphed)
    for i in range(14):
        batch.normal_()
        if i == 4:
            batch[0] = math.nan
        eager = step(*eager)
        if i in (10, 11):  # Eager steps, and then the graph again.
            graphed = step(*graphed)
        else:
            graph.replay()
        assert_same_bits(*((params, gx.state_dict(state)) for params, state in (graphed, eager)))
    report = gx.report(graphed[1])
    assert (report.step, report.skipped, report.loss_scale) == (14, 1, 32)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("donate", [False, True])
def test_reduce_overhead_works_in_an_ordinary_loop(fresh_compiler, donate):
    tx = gx.chain(gx.check_finite(), gx.clip_by_global_norm(1.0), gx.adamw(0.1))
    step, history = torch.compile(tx.step, fullgraph=True, mode="reduce-overhead"), []
    eager, compiled = ((p, tx.init(p)) for p in (on("cuda"), on("cuda")))
    for _ in range(6):
        history.append(random_like(eager[0]))  # Kept, so that no address comes again.
        eager = tx.step(history[-1], eager[1], eager[0])
        compiled = step(history[-1], compiled[1], compiled[0], donate=donate)
    assert_close(*((params, gx.state_dict(state)) for params, state in (compiled, eager)))


def test_the_optimizer_follows_torchs_adamw():
    ours, theirs = (torch.nn.Linear(70, 300, device="cuda", dtype=torch.float64) for _ in range(2))
    theirs.load_state_dict(ours.state_dict())
    optimizers = [
        gx.Optimizer(ours, gx.chain(gx.check_finite(), gx.adamw(0.01, weight_decay=0.1))),
        torch.optim.AdamW(theirs.parameters(), 0.01, weight_decay=0.1),
    ]
    schedulers = [torch.optim.lr_scheduler.StepLR(o, 3, 0.5) for o in optimizers]
    for batch in torch.randn(10, 8, 70, device="cuda", dtype=torch.float64):
        for model, optimizer, scheduler in zip((ours, theirs), optimizers, schedulers, strict=True):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
            scheduler.step()
    assert_close(ours.state_dict(), theirs.state_dict())


@pytest.fixture
def one_rank(tmp_path, monkeypatch):
    if not dist.is_nccl_available():
        pytest.skip("needs NCCL")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")  # 127.0.0.1
    monkeypatch.setenv("NCCL_SOCKET_FAMILY", "AF_INET")
    store = dist.FileStore(str(tmp_path / "store"), 1)
    dist.init_process_group("nccl", store=store, rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("scatter", [False, True])
def test_a_step_on_one_nccl_rank_is_the_step_alone(one_rank, scatter):
    grads, results = [random_like(on("cuda")) for _ in range(3)], []
    for reduce in (gx.shard_reduce(scatter=scatter), gx.identity()):
        tx = gx.chain(reduce, gx.check_finite(), gx.clip_by_global_norm(1.0), gx.adamw(0.1))
        params = on("cuda")
        state = tx.init(params)
        for grad in grads:
            params, state = tx.step(grad, state, params, donate=True)
        results.append(params)
    assert_close(*results)


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_nccl_takes_each_collective(one_rank, device):
    """A step leaves them out on one rank, so they are called here. Each is then a copy."""
    group = ProcessGroup(dist.group.WORLD)
    tensors = [torch.randn(n, device=device) for n in (1, 7, 300, 5, 1 << 17)]
    for exchange in (group.all_reduce, group.reduce_scatter, group.all_gather):
        assert_same_bits(exchange(copy_of(tensors)), tensors)
    group.broadcast(sent := copy_of(tensors), [0] * len(tensors))
    assert_same_bits(sent, tensors)
