"""Where a name is optax's, so are the arguments, the defaults and the numbers."""

import fnmatch
import inspect
import re
import sys

import numpy as np
import pytest
import torch

import gradtx as gx
from tests.checks import ROOT, assert_close
from tests.transforms import optax_table
from tests.transforms.optax_table import CHAINS, FUNCTIONS, SCHEDULES, SHAPES

jax = pytest.importorskip("jax")
optax = pytest.importorskip("optax")
jax.config.update("jax_enable_x64", True)
pytestmark = pytest.mark.filterwarnings("ignore:.*(optimistic_adam|global_norm).* is deprecated")


class Library:
    """A package's names, with those of its contrib."""

    def __init__(self, package):
        self.package = package

    def __getattr__(self, name):
        return getattr(self.package, name, None) or getattr(self.package.contrib, name)


def both(source):
    return (eval(source, dict(vars(optax_table), torch=torch, o=Library(o))) for o in (gx, optax))


def as_torch(tree):
    return jax.tree.map(lambda x: torch.tensor(np.array(x)), tree)


def compare(source, steps, compile):
    """Steps both, and returns their states."""
    ours, theirs = both(source)
    draw = np.random.default_rng(0)
    start, *gradients = (
        {k: draw.normal(size=s) for k, s in SHAPES.items()} for _ in range(1 + steps)
    )
    params, expected = as_torch(start), jax.tree.map(jax.numpy.asarray, start)
    state, their_state = ours.init(params), theirs.init(expected)
    update = compile(theirs.update)
    for grads, value in zip(gradients, draw.uniform(0.5, 3, steps).tolist(), strict=True):
        params, state = ours.step(as_torch(grads), state, params, value=value)
        grads = jax.tree.map(jax.numpy.asarray, grads)
        extra = {"value": value} if ours._chain.needs_value else {}
        updates, their_state = update(grads, their_state, expected, **extra)
        expected = optax.apply_updates(expected, updates)
    # optax keeps schedules and Adafactor's decay and momentum in float32.
    tolerance = 1e-5 if re.search("schedule|adafactor|factored", source) else 1e-9
    assert_close(params, as_torch(expected), tolerance, tolerance)
    return state, their_state


@pytest.mark.sweep
@pytest.mark.parametrize("source", CHAINS)
def test_ten_steps(source, monkeypatch):
    monkeypatch.setenv("GRADTX_BACKEND", "torch")
    with jax.disable_jit():
        compare(source, 10, lambda update: update)


@pytest.mark.sweep
@pytest.mark.parametrize("source", CHAINS)
def test_fifty_steps_on_kernels(source):
    compare(source, 50, jax.jit)


@pytest.mark.parametrize("source", SCHEDULES)
def test_schedules(source):
    ours, theirs = both(source)
    for step in range(50):
        assert ours(step) == pytest.approx(float(theirs(step)), rel=1e-6, abs=1e-12)
        assert ours(torch.tensor(step)).item() == ours(step)


@pytest.mark.parametrize("source", FUNCTIONS)
def test_functions(source):
    draw = np.random.default_rng(0)
    trees = {name: {k: draw.normal(size=s) for k, s in SHAPES.items()} for name in "AB"}
    trees["EXAMPLES"] = [draw.normal(size=(5, *s)) for s in SHAPES.values()]
    ours = eval(source, {"o": Library(gx), **as_torch(trees)})
    theirs = eval(source, {"o": Library(optax), **jax.tree.map(jax.numpy.asarray, trees)})
    assert_close(jax.tree.leaves(ours), as_torch(jax.tree.leaves(theirs)), 1e-9)


def public(module):
    return {name for name in dir(module) if name[0] != "_" and name not in sys.stdlib_module_names}


@pytest.mark.parametrize("part", ["", "contrib.", "schedules.", "tree.", "tree_utils."])
def test_every_name_of_optax_is_here_or_listed_as_left_out(part):
    page = (ROOT / "docs" / "optax.md").read_text()
    listed = re.findall(r"`([\w.*]+)`", page.split("## Left out")[1].split("\n#")[0])
    ours, theirs = (getattr(o, part[:-1]) if part else o for o in (gx, optax))
    missing = {part + name for name in public(theirs) - public(ours)}
    assert not missing - {name for glob in listed for name in fnmatch.filter(missing, glob)}
    for name in missing if part in ("", "contrib.") else ():
        with pytest.raises(AttributeError, match="leaves that part of optax out"):
            getattr(ours, name.removeprefix(part))


def test_every_shared_name_is_compared():
    """In the table, or where it takes more than a row."""
    files = [
        "optax_table",
        "test_wrappers",
        "test_lbfgs",
        "test_noise",
        "test_muon",
        "../test_tree",
    ]
    text = "".join((ROOT / "tests" / "transforms" / f"{name}.py").read_text() for name in files)
    names = {name.removeprefix("contrib.") for name in SHARED}
    assert sorted(names - set(re.findall(r"\w+", text))) == []


SHARED = {
    f"{prefix}{name}": (getattr(ours, name), getattr(theirs, name))
    for prefix, ours, theirs in (("", gx, optax), ("contrib.", gx.contrib, optax.contrib))
    for name in ours.__all__
    if inspect.isfunction(getattr(ours, name)) and hasattr(theirs, name)
}
ONLY_OURS = {"ord", "layout", "matrices", "cautious", "expected_batch_size"}
ONLY_OURS |= {"ns_dtype", "split", "bias_correction"}
DTYPES = {"dtype_momentum", "param_dtype"}  # Their defaults are JAX's objects.


@pytest.mark.parametrize("name", sorted(SHARED.keys() - {"chain", "global_norm"}))
def test_signatures(name):
    ours, theirs = (inspect.signature(function).parameters for function in SHARED[name])
    assert [p for p in ours if p in theirs or p not in ONLY_OURS] == list(theirs)
    for key in ours.keys() & theirs.keys() - DTYPES:
        default = theirs[key].default
        if not inspect.isfunction(default) and not hasattr(default, "update"):
            assert ours[key].default == default, key


@pytest.mark.parametrize(
    "source",
    [
        "o.adam(0.1, mu_dtype=torch.float16)",
        "o.sgd(0.1, accumulator_dtype=torch.float16)",
        "o.adafactor(dtype_momentum=torch.float16)",
        "o.muon(0.1, preconditioning='qr')",
        "o.muon(0.1, ns_coeffs='fast')",
        "o.muon(0.1, muon_weight_dimension_numbers=())",
    ],
)
def test_what_is_not_supported_is_refused(source):
    with pytest.raises(
        (ValueError, TypeError),
        match=r"dtype|preconditioning|ns_coeffs|dimension numbers",
    ):
        next(both(source))


@pytest.mark.parametrize(
    "source", ["o.adam(0.1, eps=0.0)", "o.rmsprop(0.1, eps=0.0)", "o.adafactor(0.1, 2, eps=0.0)"]
)
def test_a_zero_gradient_gives_no_nan(source):
    tx, param = next(both(source)), torch.ones(3, 3)
    assert_close(tx.step(torch.zeros(3, 3), tx.init(param), param)[0], param)


def test_adam_on_complex_leaves():
    ours, theirs = both("o.adamw(0.1)")
    z, g = np.array([1 + 2j, -3j]), np.array([3 - 4j, 1j])
    update = ours.update(torch.tensor(g), ours.init(torch.tensor(z)), torch.tensor(z))[0]
    assert_close(update, torch.tensor(np.array(theirs.update(g, theirs.init(z), z)[0])))
    with pytest.raises(TypeError, match="complex"):
        gx.lion(0.1).init(torch.tensor(z))
