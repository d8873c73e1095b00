"""`init` inside a compiled function."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from gradtx.core.plan import Plan
from gradtx.core.stage import Role, first_with
from gradtx.core.state import Lineage, State
from gradtx.distributed.dtensors import is_dtensor
from gradtx.distributed.process_group import has_peers
from gradtx.dynamo.chains import Inputs, chain_after, chain_inputs, resolved
from gradtx.dynamo.recipes import Recipe, described, keep, kept, rebuilt
from gradtx.dynamo.tracer import at_compile_time
from gradtx.internals import outside_transforms
from gradtx.layout.build import Options
from gradtx.layout.paths import Tree
from gradtx.layout.walk import by_path, mapped
from gradtx.transformation.initialise import first_state, initialise


class _Site:
    """A call of `init`. Its first trace makes the plan, which later traces and runs then keep."""

    plan: Plan | None = None

    def __init__(self, recipe: Recipe, frozen: Sequence[str]) -> None:
        self.recipe, self.frozen = recipe, frozen


def _new_site(recipe: Recipe, frozen: Sequence[str]) -> str:
    return keep(_Site(recipe, frozen))


def compiled_init(transformation: Any, params: Tree, options: Options) -> State | None:
    """The first state, made in the graph. If other ranks take part: a graph break, and None."""
    leaves = by_path(params)
    if options.mesh is None and not any(is_dtensor(x) for x in leaves.values()):
        # Only Dynamo knows a Parameter from a tensor.
        frozen = [p for p, x in leaves.items() if isinstance(x, Parameter) and not x.requires_grad]
        found: list[tuple[Tensor, bool]] = []
        recipe = described((mapped(lambda _, x: x, params), options), found)
        name, inputs = (
            at_compile_time(_new_site, recipe, frozen),
            chain_inputs(transformation, True),
        )
        values, hyperparams = _traced(inputs, name, [x for x, _ in found])
        if (plan := getattr(kept, name).plan) is not None:
            chain = chain_after(transformation, inputs, hyperparams)
            return State(chain, plan, dict(zip(plan.tensors, values, strict=True)), 0, Lineage())
    torch._dynamo.graph_break(
        "init across ranks communicates; call it outside the compiled function"
    )
    return None


@torch.compiler.allow_in_graph
def _traced(inputs: Inputs, name: str, leaves: Sequence[Tensor]) -> tuple[list[Tensor], ...]:
    site = getattr(kept, name)
    params, options = rebuilt(site.recipe, leaves)
    with resolved(inputs, next(iter(leaves), None)) as (chain, tensors, _):
        if site.plan is None:
            if first_with(Role.REDUCE, chain.stages) and has_peers():
                return [], []
            with outside_transforms():
                site.plan = initialise(chain, _stand_ins(params, site.frozen), options)._plan
        state = first_state(chain, site.plan.layout, params)
    return list(state._tensors.values()), [x.detach() for x in tensors.values()]


def _stand_ins(params: Tree, frozen: Sequence[str]) -> Tree:
    """Fake tensors like `params`, with fixed sizes.

    Fakes have no addresses by which to find ties, so tied leaves become one object.
    """
    views: dict[Hashable, Tensor] = {}

    def stand_in(path: str, x: Any) -> Any:
        if not isinstance(x, Tensor) or x.layout != torch.strided:
            return x
        whole = torch.func.debug_unwrap(x)
        shape, strides = ([int(n) for n in sizes] for sizes in (x.shape, x.stride()))
        view = id(whole.untyped_storage()), int(whole.storage_offset()), x.dtype, *shape, *strides
        blank = torch.empty_strided(shape, strides, dtype=x.dtype, device=x.device)
        return views.setdefault(view, Parameter(blank, False) if path in frozen else blank)

    return mapped(stand_in, params)
