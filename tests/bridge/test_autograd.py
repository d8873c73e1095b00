import pytest
import torch
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

import gradtx as gx
from tests.checks import assert_close, assert_same_bits, copy_of, t

SCALED = gx.chain(gx.scale_loss(8.0), gx.unscale(), gx.check_finite(), gx.sgd(0.1))


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.norm, self.b = (
            torch.nn.Linear(3, 3),
            torch.nn.BatchNorm1d(3),
            torch.nn.Linear(3, 3),
        )
        self.b.weight = self.a.weight
        self.a.bias.requires_grad_(False)
        self.unused = torch.nn.Parameter(t(1))

    def forward(self, x, saving=False):
        x = self.norm(self.a(x))
        x = (
            checkpoint(lambda x: self.b(x).tanh(), x, use_reentrant=False)
            if saving
            else self.b(x).tanh()
        )
        return x.square().mean()


def test_it_gives_what_backward_gives():
    model, x = Net(), torch.randn(4, 3)
    params = dict(model.named_parameters(remove_duplicate=False))

    def loss_fn(params, x, *, aux):
        return functional_call(model, params, x), aux

    grads, (loss, aux) = gx.grad_and_value(loss_fn, SCALED.init(params), has_aux=True)(
        params, x, aux="x"
    )
    assert (model.norm.num_batches_tracked, aux, loss.requires_grad) == (1, "x", False)
    assert [name for name, g in grads.items() if g is None] == ["unused", "a.bias", "b.weight"]
    assert all(p.grad is None for p in model.parameters())
    (8 * model(x)).backward()
    assert_close(loss, model(x).detach())
    assert_close(
        {k: g for k, g in grads.items() if g is not None},
        {k: p.grad for k, p in model.named_parameters() if p.grad is not None},
    )


def test_activation_checkpointing_after_ten_pure_steps():
    model, x = Net(), torch.randn(4, 3)
    params, own = gx.params(model), copy_of(gx.params(model))
    state = SCALED.init(params)

    def gradients(saving, **options):
        return gx.grad_and_value(
            lambda p: functional_call(model, p, (x, saving)), state, **options
        )(params)[0]

    for _ in range(10):
        params, state = SCALED.step(gradients(True, module=model), state, params)
    assert_same_bits(gradients(True, module=model), gradients(False))
    assert_same_bits(gx.params(model), own)
    with pytest.raises(RuntimeError, match="module=model"):
        gradients(True)


def test_a_compiled_function_works(fresh_compiler):
    loss_fn = torch.compile(lambda w: w.sin().sum(), backend="aot_eager")
    with torch.no_grad():
        assert_close(gx.grad_and_value(loss_fn, SCALED.init(t(1)))(t(1))[0], 8 * t(1).cos())


def test_the_loss_must_be_a_scalar():
    with pytest.raises(TypeError, match="0-d tensor"):
        gx.grad_and_value(lambda w: w, SCALED.init(t(1, 2)))(t(1, 2))


def test_params_share_memory_and_assign_is_all_or_nothing():
    model = Net()
    params = gx.params(model)
    assert list(params) == ["unused", "a.weight", "norm.weight", "norm.bias", "b.bias"]
    assert params["a.weight"].data_ptr() == model.b.weight.data_ptr()
    for bad, message in [
        ({"c.bias": t(1)}, r"no parameter 'c\.bias'"),
        ({"b.bias": t(1)}, "shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            gx.assign(model, {"unused": t(5)} | bad)
    assert model.unused == 1
    gx.assign(model, {"a.weight": torch.eye(3), "unused": None})
    assert_close(model.b.weight, torch.eye(3))


def test_a_reused_submodule_gets_its_own_weights_back():
    layer = torch.nn.Linear(2, 2)
    model, weight = torch.nn.Sequential(layer, layer), layer.weight
    params = gx.params(model)
    gx.grad_and_value(lambda _: model(t(1, 2)).sum(), SCALED.init(params), module=model)(params)
    assert layer.weight is weight


def test_reentrant_checkpointing_is_refused():
    model = torch.nn.Linear(2, 1)
    params, x = gx.params(model), t(1, 2).requires_grad_()
    differentiate = gx.grad_and_value(
        lambda _: checkpoint(model, x, use_reentrant=True).sum(), SCALED.init(params), module=model
    )
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        differentiate(params)
