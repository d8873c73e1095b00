"""Checkpoints loaded after the model, the chain or the precision has changed."""

import logging

import pytest
import torch

import gradtx as gx
from tests.checks import assert_close, assert_same_bits, t

PREFIXES = ["", "_orig_mod.", "module.", "module._orig_mod.", "_orig_mod.module."]
AB = {"a": t(1, 2), "b": t(3)}


@pytest.fixture(autouse=True)
def _plain_torch(monkeypatch):
    monkeypatch.setenv("GRADTX_BACKEND", "torch")


def gradient(param, i):
    return (i + torch.arange(param.numel()) + param.numel()).cos().view_as(param).to(param.dtype)


def train(tx, params, steps, state=None):
    state = tx.init(params) if state is None else state
    for i in steps:
        params, state = tx.step({k: gradient(p, i) for k, p in params.items()}, state, params)
    return params, state


def resumed(tx, params, saved, steps, **options):
    return train(tx, params, steps, gx.load_state_dict(tx.init(params), saved, **options))


def torch_adam(param, steps):
    param = param.clone()
    optimizer = torch.optim.Adam([param], 0.1)
    for i in steps:
        param.grad = gradient(param, i)
        optimizer.step()
    return param


def summing():
    def init(params):
        return {"total": {name: torch.zeros_like(p) for name, p in params.items()}}

    def update(grads, state, params=None):
        total = {name: state["total"][name] + grad for name, grad in grads.items()}
        return total, {"total": total}

    return gx.GradientTransformation(init, update)


def wrapped(prefix, tree):
    return {prefix + name: leaf for name, leaf in tree.items()}


@pytest.mark.parametrize("format_1", [False, True])
@pytest.mark.parametrize("loader", PREFIXES[:3])
@pytest.mark.parametrize("saver", PREFIXES)
def test_the_prefixes_of_wrappers_do_not_matter(saver, loader, format_1):
    tx = gx.chain(summing(), gx.adamw(0.1, weight_decay=0.5, mask="fc.w"), gx.adafactor(0.1))
    start = {"fc.w": t(1, 2), "fc.b": t(3)}
    params, state = train(tx, wrapped(saver, start), range(2))
    saved = gx.state_dict(state)
    assert saved.keys() == gx.state_dict(tx.init(start)).keys()
    if format_1:  # As the release spelled them.
        saved = {key.replace("fc.", f"{saver}fc."): value for key, value in saved.items()}
    params = {loader + name.removeprefix(saver): p for name, p in params.items()}
    end = resumed(tx, params, saved, range(2, 4))[0]
    assert_same_bits(end, wrapped(loader, train(tx, start, range(4))[0]))


def test_a_submodule_called_module_keeps_its_state_when_it_gains_a_sibling():
    tx = gx.adam(0.1)
    params, state = train(tx, {"module.w": t(1, 2)}, range(2))
    end = resumed(tx, params | {"v": t(3)}, gx.state_dict(state), range(2, 4), strict=False)[0]
    assert_close(end["module.w"], torch_adam(t(1, 2), range(4)), rtol=1e-5)


@pytest.mark.parametrize("inner", [gx.sgd, gx.adam])
def test_a_reordered_partition_keeps_moments_and_rates_by_label(inner):
    parts, labels = {"fast": inner(1.0), "slow": inner(0.1)}, {"a": "fast", "b": "slow"}
    tx, other = gx.partition(parts, labels), gx.partition(dict(reversed(parts.items())), labels)
    state = gx.set_hyperparams(tx.init(AB), **{"scale_by_learning_rate.learning_rate": 0.5})
    params, state = train(tx, AB, range(2), state)
    expected = train(gx.partition(parts | {"fast": inner(0.5)}, labels), AB, range(4))[0]
    assert_close(resumed(other, params, gx.state_dict(state), range(2, 4))[0], expected)


def scales(tx, saved):
    state = gx.load_state_dict(tx.init(AB), saved)
    updates = tx.update({name: torch.ones_like(p) for name, p in AB.items()}, state)[0]
    return [update[0].item() for update in updates.values()]


def test_a_set_hyperparameter_stays_with_its_mask():
    some, every = gx.masked(gx.scale(2.0), "a"), gx.scale(3.0)
    fresh = gx.chain(some, every).init(AB)
    first, second = (
        gx.state_dict(gx.set_hyperparams(fresh, **{f"{name}.step_size": 5.0}))
        for name in ("scale", "scale_1")
    )
    assert scales(gx.chain(every, some), first) == [15, 3]
    assert scales(gx.chain(every, some), second) == [10, 5]
    assert scales(every, second) == [5, 5]
    with pytest.raises(ValueError, match="was set, and may be any of"):
        scales(every, first)
    first["hyperparams/scale.step_size"][0] = 1  # As the release wrote it.
    assert scales(gx.chain(some, every), first) == [15, 3]


def test_a_set_hyperparameter_is_not_guessed_among_equal_stages():
    once, twice = gx.scale(2.0), gx.chain(gx.scale(2.0), gx.scale(3.0))
    for saver, loader in (once, twice), (twice, once):
        saved = gx.state_dict(gx.set_hyperparams(saver.init(AB), **{"scale.step_size": 5.0}))
        with pytest.raises(ValueError, match="was set, and may be any of"):
            scales(loader, saved)


@pytest.mark.parametrize("added", [True, False])
def test_stages_without_state_may_come_and_go(added):
    plain = gx.adam(0.1)
    guarded = gx.chain(gx.check_finite(), gx.clip_by_global_norm(9.0), gx.clip(9.0), plain)
    saver, loader = (plain, guarded) if added else (guarded, plain)
    state = gx.set_hyperparams(saver.init(AB), learning_rate=0.3)
    params, state = train(saver, AB, range(2), state)
    end, state = resumed(loader, params, gx.state_dict(state), range(2, 4))
    assert_close(end, train(gx.adam(0.3), AB, range(4))[0])
    assert gx.report(state).step == 4


def test_a_new_leaf_starts_afresh_and_a_removed_one_is_dropped(caplog):
    tx = gx.adam(0.1)
    params, state = train(tx, AB, range(3))
    params, saved = {"a": params["a"], "c": t(4, 5, 6)}, gx.state_dict(state)
    with pytest.raises(ValueError, match=r"lacks 'scale_by_adam/mu/c'.*mu/b'.*strict=False"):
        resumed(tx, params, saved, ())
    with caplog.at_level(logging.WARNING, "gradtx"):
        params, state = resumed(tx, params, saved, range(3, 5), strict=False)
    assert "fresh state for 'scale_by_adam/mu/c'" in caplog.text
    assert "dropped 'scale_by_adam/mu/b'" in caplog.text
    saved = gx.state_dict(state)
    assert saved["format_version"] == 3
    assert (saved["scale_by_adam/count/a"], saved["scale_by_adam/count/c"]) == (5, 2)
    end = resumed(tx, params, saved, range(5, 7))[0]
    expected = {"a": torch_adam(AB["a"], range(7)), "c": torch_adam(t(4, 5, 6), range(3, 7))}
    assert_close(end, expected, rtol=1e-5)


def test_a_leaf_of_another_shape_starts_afresh():
    tx = gx.adam(0.1)
    params, state = train(tx, AB, range(3))
    params["b"] = t(4, 5, 6)
    end = resumed(tx, params, gx.state_dict(state), range(3, 5), strict=False)[0]
    expected = {"a": torch_adam(AB["a"], range(5)), "b": torch_adam(t(4, 5, 6), range(3, 5))}
    assert_close(end, expected, rtol=1e-5)


def test_a_new_stage_starts_afresh_and_a_removed_one_is_dropped(caplog):
    params, state = train(gx.sgd(0.1, momentum=0.9), AB, range(3))
    with pytest.raises(ValueError, match="lacks 'scale_by_adam/count'"):
        resumed(gx.adam(0.1), params, gx.state_dict(state), ())
    with caplog.at_level(logging.WARNING, "gradtx"):
        end, state = resumed(gx.adam(0.1), params, gx.state_dict(state), range(3, 5), strict=False)
    assert "fresh state for 'scale_by_adam/count'" in caplog.text
    assert "dropped 'trace/trace/a'" in caplog.text
    assert_close(end, {k: torch_adam(p, range(3, 5)) for k, p in params.items()}, rtol=1e-5)
    assert gx.report(state).step == 5


def test_a_run_with_master_weights_changes_its_precision_and_back():
    tx = gx.chain(gx.adam(0.1), gx.master_weights())
    params, state = AB, tx.init(AB)
    oracle = {name: p.clone() for name, p in params.items()}
    stock = torch.optim.Adam(oracle.values(), 0.1)
    for n, dtype in enumerate([torch.float32, torch.bfloat16, torch.float32]):
        steps = range(2 * n, 2 * n + 2)
        params = {name: p.to(dtype) for name, p in params.items()}
        for name, p in oracle.items():
            p.copy_(params[name])
        for i in steps:
            for name, p in oracle.items():
                p.grad = gradient(params[name], i).float()
            stock.step()
        params, state = resumed(tx, params, gx.state_dict(state), steps)
        assert_close(params, {name: p.to(dtype) for name, p in oracle.items()}, rtol=1e-5)


def test_an_optimizers_counts_go_into_a_functional_state():
    params = {name: p.clone().requires_grad_() for name, p in AB.items()}
    tx = gx.adam(0.1)
    optimizer = gx.Optimizer(list(params.items()), tx)
    for i in range(3):
        for name, p in params.items():
            p.grad = gradient(p, i) if name == "a" or i == 2 else None
        optimizer.step()
    saved, params = gx.state_dict(optimizer), {name: p.detach() for name, p in params.items()}
    expected = {"a": torch_adam(AB["a"], range(5)), "b": torch_adam(AB["b"], range(2, 5))}
    assert_close(resumed(tx, params, saved, range(3, 5))[0], expected, rtol=1e-5)
    del saved["scale_by_adam/count/b"]
    with pytest.raises(ValueError, match="lacks 'scale_by_adam/count/b'"):
        resumed(tx, params, saved, ())


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("moment", ["t", "seen", "m"])
def test_no_moment_is_dropped_for_its_name(moment, version):
    tx, params = (
        gx.elementwise(lambda g, m: (g, m + g), [moment], name="own"),
        {"a": t(1), "b": t(1)[0]},
    )
    saved = gx.state_dict(tx.init(params)) | {"format_version": torch.tensor(version)}
    with pytest.raises(ValueError, match=f"it has 'own/{moment}/b'"):
        gx.load_state_dict(gx.masked(tx, "a").init(params), saved)
