"""What importing gradtx, and eager code, load."""

import pytest

from tests.checks import python

EAGER = """
import sys
import torch
import gradtx as gx

slow = {"torch._dynamo", "torch._inductor", "torch.distributed.tensor", "sympy", "matplotlib"}
assert not (slow | {"numba", "triton"}) & set(sys.modules)
tx = gx.chain(
    gx.scale_loss(2.0), gx.accumulate(2), gx.unscale(), gx.check_finite(),
    gx.clip_by_global_norm(1.0), gx.elementwise(lambda g: 2 * g),
    gx.adamw(gx.cosine_decay_schedule(0.1, 9), weight_decay=lambda step: 0.1, mask="w"),
)
params = {"w": torch.ones(2), "b": torch.ones(2)}
state = tx.init(params)
for donate in False, True:
    grads, _ = gx.grad_and_value(lambda p: p["w"] @ p["b"], state)(params)
    params, state = tx.step(grads, state, params, donate=donate)
gx.global_norm(params), gx.report(state), gx.load_state_dict(state, gx.state_dict(state))
print(sorted(slow & set(sys.modules)))
"""

COMPILED = """
import torch

def train(w, go):
    tx = gx.sgd(0.5)
    step = lambda s: gx.global_norm(tx.step(w, s, w)[0])
    return torch.cond(go, step, lambda s: gx.global_norm(w), (tx.init(w),))

graph = torch.compile(train, fullgraph=True, backend="eager")
print(graph(torch.tensor([6.0, 8.0]), torch.tensor(True)).item())
"""


def test_eager_code_never_imports_the_compiler():
    assert python("-c", EAGER).strip() == "[]"


@pytest.mark.sweep
@pytest.mark.parametrize(
    "imports",
    [
        "import gradtx as gx",
        "import torch._dynamo, gradtx as gx",
        "import gradtx as gx, importlib.util; importlib.util.find_spec('torch._dynamo')",
        "import gradtx as gx, torch._inductor.compile_fx",
    ],
)
def test_compiling_works_in_any_order_of_imports(imports):
    assert python("-c", imports + COMPILED).strip() == "5.0"


@pytest.mark.sweep
def test_a_state_from_outside_goes_straight_into_cond():
    script = COMPILED.replace("(tx.init(w),))", "(state,))").replace("    tx = gx.sgd(0.5)\n", "")
    start = "import torch, gradtx as gx; tx = gx.sgd(0.5); state = tx.init(torch.zeros(2))"
    assert python("-c", start + script).strip() == "5.0"
