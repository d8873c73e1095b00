"""`grad_step` and `optimizer.backward` give what backward and then a step give."""

import math
import weakref

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

import gradtx as gx
from gradtx.runtime.executors import routes
from tests.checks import assert_close, assert_same_bits, copy_of, t
from tests.transforms.catalogue import running_sum


@pytest.fixture(autouse=True, params=[0, 150], ids=["leaf by leaf", "in parcels"])
def _parcels(request, monkeypatch):
    """These trees are too small to be taken in during backward."""
    monkeypatch.setattr(routes, "PARCEL_BYTES", request.param)


leaf_by_leaf = pytest.mark.parametrize("_parcels", [0], indirect=True)


class Net(nn.Module):
    """A tied weight, a layer used twice, one that some calls leave out, and one never used."""

    reentrant = None

    def __init__(self, width=5):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(7, width), nn.Linear(width, 7, bias=False)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(4))
        self.head.weight = self.embed.weight
        self.layers[1].weight = nn.Parameter(self.layers[1].weight.detach().T)

    def forward(self, tokens, route=(0, 1, 0, 2)):
        x = self.embed(tokens)
        for layer in (self.layers[i] for i in route):
            plain = self.reentrant is None
            x = (layer(x) if plain else checkpoint(layer, x, use_reentrant=self.reentrant)).tanh()
        return nn.functional.cross_entropy(self.head(x), tokens.roll(1))


def guarded(*front):
    return gx.chain(
        gx.scale_loss(8.0), *front, gx.unscale(), gx.check_finite(), gx.clip_by_global_norm(0.1)
    )


def batch(call):
    tokens = torch.randint(7, (4,), generator=torch.Generator().manual_seed(call), device="cpu")
    return tokens.to(torch.get_default_device()), (0, 1, 0, 2) if call % 4 < 2 else (1, 0)


def seen(params, state):
    return params, gx.state_dict(state)


def in_turn(tx):
    def grad_step(fn, state, params, *args, module=None, **extra):
        grads, loss = gx.grad_and_value(fn, state, module=module)(params, *args)
        return *tx.step(grads, state, params, value=loss, **extra), loss

    return grad_step


def train(tx, grad_step, model, extra=lambda call: {}, calls=6, **options):
    def loss_fn(params, call):
        return functional_call(model, params, batch(call)) * (math.nan if call == 2 else 1)

    params = copy_of(gx.params(model))
    params["head.weight"] = params["embed.weight"]
    state, losses = tx.init(params), []
    for call in range(calls):
        params, state, loss = grad_step(loss_fn, state, params, call, **extra(call), **options)
        losses.append(loss)
    return seen(params, state), losses


CHAINS = {
    "window": gx.chain(guarded(gx.accumulate(2)), gx.adamw(0.1)),
    "loss": gx.chain(guarded(gx.accumulate(2)), gx.polyak_sgd(), gx.track_ema(0.5)),
    "callback": gx.chain(guarded(gx.accumulate(2)), running_sum(), gx.muon(0.1, layout="torch")),
    "moments first": gx.chain(gx.masked(gx.trace(0.5), "*.bias"), gx.accumulate(3), gx.sgd(0.1)),
    "check first": gx.chain(guarded(), gx.accumulate(2), gx.adam(0.1)),
    "no window": gx.chain(guarded(), gx.adam(0.1)),
}


@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize("name", CHAINS)
def test_it_equals_the_two_in_turn(name, donate):
    tx = CHAINS[name]
    found = train(tx, tx.grad_step, Net().double(), donate=donate)
    assert_close(found, train(tx, in_turn(tx), Net().double()), 1e-12, 1e-14)


@pytest.mark.sweep
@pytest.mark.parametrize("keyword", ["weight", "count"])
def test_weights_and_flush_on_every_back_end(backend, keyword):
    def extra(call):
        return {keyword: torch.tensor(call % 5), "flush": call in (3, 4), "donate": True}

    tx = gx.chain(guarded(gx.accumulate(3)), gx.sgd(0.1, 0.5))
    assert_close(*(train(tx, step, Net(), extra) for step in (tx.grad_step, in_turn(tx))), 1e-5)


def test_a_pure_call_changes_nothing_and_returns_aux():
    tx, params = CHAINS["window"], {"w": t(1, 2), "frozen": torch.tensor([1])}
    state = tx.init(params)
    for _ in range(2):
        before = copy_of((params, state))
        *new, (loss, aux) = tx.grad_step(
            lambda p: (p["w"].sum(), "aux"), state, params, has_aux=True
        )
        assert_same_bits((params, state), before)
        params, state = new
    assert (loss.item(), aux, loss.requires_grad, gx.report(state).step) == (3, "aux", False, 1)


def test_activation_checkpointing():
    tx, model = CHAINS["window"], Net().double()
    expected = train(tx, tx.grad_step, model)
    model.reentrant = False
    assert_close(train(tx, tx.grad_step, model, module=model), expected, 1e-12)
    model.reentrant = True
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        train(tx, tx.grad_step, model, module=model)


@leaf_by_leaf
@pytest.mark.parametrize(("name", "freed"), [("window", True), ("check first", False)])
def test_a_gradient_is_gone_before_the_next_layers_is_made(name, freed):
    def loss_fn(params):
        x = t(1, 2).requires_grad_()
        for w in params:
            w.register_hook(lambda grad: storages.append(weakref.ref(grad.untyped_storage())))
            x.register_hook(lambda _: alive.append(sum(ref() is not None for ref in storages)))
            x = (x * w).sin()
        return x.sum()

    tx, params = CHAINS[name], [t(1, 2) for _ in range(6)]
    state = tx.init(params)
    for _ in range(2):
        storages, alive = [], []
        params, state, _ = tx.grad_step(loss_fn, state, params, donate=True)
        assert max(alive) <= 1 if freed else max(alive) >= 5


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("window", "During backward, grad_step adds each gradient to the window."),
        ("check first", "in turn, as the chain needs the whole gradient"),
        ("no window", "in turn, as there is no window"),
    ],
)
@leaf_by_leaf
def test_explain_says_which_it_is(name, words):
    assert words in str(gx.explain(CHAINS[name].init(t(1))))


def test_sparse_half_precision_and_constant_losses():
    tx = gx.chain(gx.accumulate(2), gx.sgd(1.0))
    params = {"table": torch.zeros(3, 1), "half": t(0, dtype=torch.bfloat16)}

    def loss_fn(p):
        rows = nn.functional.embedding(torch.tensor([2, 2]), p["table"], sparse=True)
        return rows.sum() + p["half"].sum()

    params, state, _ = tx.grad_step(loss_fn, tx.init(params), params)
    params, *_ = tx.grad_step(lambda p: torch.ones(()), state, params, weight=0)
    assert (params["table"].flatten().tolist(), params["half"].item()) == ([0, 0, -2], -1)


def test_under_transforms_and_the_compiler(fresh_compiler):
    tx = gx.chain(gx.accumulate(1), gx.sgd(0.25))

    def stepped(w, state):
        return tx.grad_step(lambda w: w.square().sum(), state, w)[0]

    w = t(2, 4)
    compiled = torch.compile(stepped, fullgraph=True, backend="aot_eager")
    assert_close(compiled(w, tx.init(w)), w / 2)
    assert_close(torch.func.vmap(lambda w: stepped(w, tx.init(w)))(w), w / 2)
    assert_close(torch.func.grad(lambda w: stepped(w, tx.init(w)).sum())(w), t(0.5, 0.5))


def test_a_line_search_and_lookahead():
    tx, w = gx.lbfgs(), t(3, -1).double()
    state = tx.init(w)
    for _ in range(5):
        w, state, _ = tx.grad_step(lambda w, to: (w - to).square().sum(), state, w, 2.0)
    assert_close(w, t(2, 2), 1e-9)
    tx, pair = gx.lookahead(gx.sgd(1.0), 1, 0.5), gx.LookaheadParams.init_synced(t(0))
    assert tx.grad_step(torch.sum, tx.init(pair), pair)[0].slow == -0.5


def fail(_):
    raise MemoryError


def sum_of(params, factor):
    return factor * sum(params).sum()


def failing(params):
    """Backward raises after the gradient of the last leaf."""
    x = params[0] * 2
    x.register_hook(fail)
    return (x * params[1]).sum()


@leaf_by_leaf
def test_a_backward_that_raises_loses_only_the_open_window():
    tx, params = gx.chain(gx.accumulate(2), gx.sgd(1.0)), [t(1), t(1)]
    state = tx.init(params)
    before = copy_of(state)
    with pytest.raises(MemoryError):
        tx.grad_step(failing, state, params)
    with pytest.raises(TypeError, match="no stage takes wieght"):
        tx.grad_step(failing, state, params, donate=True, wieght=1)
    assert_same_bits(state, before)
    for _ in range(3):
        state = tx.grad_step(sum_of, state, params, 1, donate=True)[1]
    with pytest.raises(MemoryError):
        tx.grad_step(failing, state, params, donate=True)
    with pytest.raises(RuntimeError, match="used up"):
        tx.grad_step(failing, state, params)
    state = gx.latest(state)
    for _ in range(2):
        state = tx.grad_step(sum_of, state, params, 4, donate=True)[1]
    assert ([p.item() for p in params], gx.report(state).step) == ([-4, -4], 2)


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("name", ["window", "loss", "check first"])
def test_an_optimizers_backward(name, reentrant):
    runs = []
    for streams in True, False:
        model = Net().double()
        model.reentrant, optimizer = reentrant, gx.Optimizer(model, CHAINS[name], own_loop=True)
        for call in range(6):
            loss = model(*batch(call)) * (math.nan if call == 4 else 1)
            if streams:
                optimizer.backward(loss, weight=1 + call)
            else:
                optimizer.scaled(loss).backward()
            optimizer.param_groups[0]["lr"] = 0.1 / (1 + call)
            optimizer.step(**({} if streams else {"weight": 1 + call, "value": loss}))
            assert not streams or all(p.grad is None for p in model.parameters())
            optimizer.zero_grad()
        runs.append(seen(gx.params(model), optimizer))
    assert_close(*runs, 1e-12, 1e-14)
    assert_same_bits(runs[0][0]["layers.3.weight"], Net().double().layers[3].weight)


@leaf_by_leaf
def test_an_optimizer_refuses_what_would_lose_a_gradient():
    params = [t(1).requires_grad_(), t(1).requires_grad_()]
    optimizer = gx.Optimizer(params, gx.chain(gx.accumulate(1), gx.sgd(1.0)), own_loop=True)
    params[0].sum().backward()  # An earlier gradient counts, as in torch.
    optimizer.backward(params[1].sum() * 2)
    for call in optimizer.state_dict, optimizer.zero_grad, lambda: optimizer.backward(params[0][0]):
        with pytest.raises(RuntimeError, match=r"call optimizer.step\(\)"):
            call()
    with pytest.raises(TypeError, match=r"pass 'weight' to optimizer.backward"):
        optimizer.step(weight=2)
    params[0].sum().backward()
    with pytest.raises(RuntimeError, match=r"got a .grad after"):
        optimizer.step()
    params[0].grad = None
    optimizer.step()
    assert [p.item() for p in params] == [0, -1]
    with pytest.raises(MemoryError):
        optimizer.backward(failing(params))
    params[1].sum().backward()
    assert params[1].grad == 1  # No hook has taken it.
    assert gx.report(optimizer).step == 1 and optimizer.state_dict()["state"]
    optimizer.step()
    assert [p.item() for p in params] == [0, -2]


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("bits", [None, 8])
def test_weights_mapped_at_odd_addresses_stay_on_the_kernels(dtype, bits):
    def train(w):
        state, freed = tx.init(w), []
        for _ in range(4):
            state = tx.grad_step(loss_fn, state, w, freed, donate=True)[1]
        return w, gx.state_dict(state), gx.global_norm(w), [leaf.grad for leaf in freed]

    def loss_fn(w, freed):
        w.register_post_accumulate_grad_hook(freed.append)  # Only a streamed call fills .grad.
        return w.square().sum()

    adam = gx.store_moments(gx.adam(0.1), bits) if bits else gx.adam(0.1)
    tx, w = gx.chain(gx.accumulate(2), gx.clip_by_global_norm(1.0), adam), torch.randn(70_001)
    mapped = torch.frombuffer(bytearray(8 * len(w) + 1), dtype=dtype, count=len(w), offset=1)
    found = train(mapped.copy_(w))
    assert mapped.data_ptr() % 2 and found[3] == [None] * 4
    assert_same_bits(found[:3], train(w.to(dtype))[:3])


def test_a_keyword_that_was_meant_for_the_loss_is_named():
    tx, w = gx.sgd(0.1), t(1)
    with pytest.raises(TypeError, match="gives 'x' to the chain"):
        tx.grad_step(lambda w, x: (w * x).sum(), tx.init(w), w, x=2.0)
