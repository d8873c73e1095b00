"""The small things that functional loops lean on."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.func import vmap

import gradtx as gx
from tests.checks import ROOT, assert_close, assert_same_bits, feed, python, t


def test_map_passes_over_none_and_maps_a_state():
    params = {"a": t(1, 2), "b": [t(3)]}
    found = gx.tree.map(torch.sub, params, {"b": [None], "a": t(1, 1)})
    assert_same_bits(found, {"a": t(0, 1), "b": [t(3)]})
    assert gx.tree.map(torch.neg, {"a": None}) == {"a": None}
    tx = gx.chain(gx.accumulate(2), gx.adam(0.1))
    fresh, later = tx.init(params), feed(tx, [params] * 3)[1]
    stacked = gx.tree.map(lambda *x: torch.stack(x), (params, later), (params, later))
    assert_same_bits(gx.tree.map(lambda x: x[1], stacked), (params, later))
    assert gx.report(gx.tree.map(lambda _, y: y, fresh, later)) == gx.report(later)


def test_rates_in_a_dict_are_learned_through_grad_step():
    def loss(a, b):
        tx, w = gx.chain(gx.accumulate(1), gx.adam({"a": a, "*": b})), {"a": t(1, 2), "b": t(3)}
        w = gx.tree.cast(w, torch.float64)
        state = tx.init(w)
        for _ in range(3):
            w, state, _ = tx.grad_step(value, state, w, create_graph=True)
        return value(w)

    def value(w):
        return (w["a"] * w["b"]).sin().sum()

    assert torch.autograd.gradcheck(loss, [x.requires_grad_() for x in t(0.1, 0.2).double()])


NOISY = gx.add_noise(1.0, 0.0, key=5), gx.contrib.dpsgd(1.0, 1.0, 1.0, key=5)


@pytest.mark.parametrize("tx", NOISY, ids=["add_noise", "dpsgd"])
def test_members_get_their_own_noise(backend, tx):
    w, keys = torch.zeros(3, 2000), torch.tensor([0, 1, 2**32 + 1])
    g = w if tx is NOISY[0] else w[:, None]
    found = vmap(tx.update)(g, gx.set_hyperparams(vmap(tx.init)(w), key=keys))[0]
    assert (found.corrcoef() - torch.eye(3)).abs().max() < 0.1
    assert_close(found[0], tx.update(g[0], tx.init(w[0]))[0], 1e-5, 1e-6)
    state = gx.set_hyperparams(tx.init(w[0]), key=2**32 + 1)
    state = gx.load_state_dict(tx.init(w[0]), gx.state_dict(state))
    assert_close(found[2], tx.update(g[0], state)[0], 1e-5, 1e-6)
    with pytest.raises(ValueError, match="a whole number"):
        gx.set_hyperparams(state, key=0.5)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_folder_from_before_keys_could_be_set_loads(tmp_path):
    tx, w = NOISY[0], t(0, 0)
    state = feed(tx, [w])[1]
    old = {k: x.clone() for k, x in gx.state_dict(state).items() if not k.endswith(".key")}
    dcp.save(old | {"format_version": torch.tensor(2)}, checkpoint_id=tmp_path)
    dcp.load(saved := gx.state_dict(tx.init(w)), checkpoint_id=tmp_path)
    assert_same_bits(gx.load_state_dict(tx.init(w), saved), state)


def own_transform(size):
    return gx.stateless(lambda updates, _: gx.tree.scale(size, updates))


def renamed(size):
    return gx.scale(size)


@pytest.mark.parametrize("factory", [own_transform, renamed])
def test_set_hyperparams_sees_what_was_injected(factory):
    tx, w = gx.inject_hyperparams(factory)(size=2.0), {"w": t(1)}
    state = gx.set_hyperparams(tx.init(w), size=5.0)
    assert tx.update(w, state, w)[0]["w"] == 5 == state.hyperparams["size"]
    members = {"w": torch.ones(2, 1)}
    state = gx.set_hyperparams(vmap(tx.init)(members), size=t(3, 4))
    assert vmap(tx.update)(members, state, members)[0]["w"].tolist() == [[3], [4]]
    model = torch.nn.ParameterDict({"w": t(0)})
    optimizer = gx.set_hyperparams(gx.Optimizer(model, tx), size=7.0)
    model["w"].grad = t(1)
    optimizer.step()
    assert model["w"] == 7


def test_poisson_batches_are_divided_by_their_expected_size():
    def updates(noise, batches, *front):
        tx = gx.chain(*front, gx.contrib.dpsgd(1.0, 100.0, noise, key=3, expected_batch_size=8))
        return feed(tx, batches, torch.zeros(4000))[0][-1]

    examples = torch.ones(3, 4000)
    assert_close(updates(0.0, [examples]), torch.full((4000,), -3 / 8))
    for empty in examples[:0], None:
        assert_close(updates(0.02, [empty]).std().item(), 2 / 8, 0.05)
    window = updates(0.02, [examples[:1], examples[:0], examples[1:]], gx.accumulate(3))
    assert_close(window, updates(0.02, [examples]), 1e-5, 1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gx.l2_loss, r"0.5 \* \(predictions"),
        (lambda: gx.AdamW, "did you mean 'adamw'"),
        (lambda: gx.adam(lr=0.1), "write learning_rate="),
        (lambda: gx.adamw(0.1, betas=(0.9, 0.99)), "write b1= and b2="),
        (lambda: gx.sgd(0.1, dampening=0.1), "gx.from_torch"),
    ],
)
def test_other_libraries_names_say_what_to_write(call, message):
    with pytest.raises((AttributeError, TypeError), match=message):
        call()


@pytest.mark.sweep
def test_a_type_checker_gets_the_callers_tree_back(tmp_path):
    (tmp_path / "use.py").write_text(
        "from typing_extensions import assert_type\nimport torch\nimport gradtx as gx\n"
        "P = dict[str, torch.Tensor]\n"
        "def f(tx: gx.GradientTransformation, s: gx.State, p: P) -> None:\n"
        "    assert_type(tx.step(p, s, p)[0], P)\n"
        "    assert_type(tx.grad_step(sum, s, p)[0], P)\n"
        "    assert_type(gx.apply_updates(p, p), P)\n"
    )
    assert "Success" in python("-m", "mypy", tmp_path / "use.py", MYPYPATH=ROOT)
