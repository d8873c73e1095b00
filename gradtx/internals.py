"""Every use of torch's private API in this package."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import CellType, FunctionType
from typing import Any

import torch.utils._cxx_pytree  # Mirrors torch's pytree nodes in optree's NAMESPACE.
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack as outside_transforms
from torch._subclasses.fake_tensor import FakeTensor, fake_tensor_tls
from torch.nn.utils.stateless import _reparametrize_module as reparametrize
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import MappingKey, register_pytree_node

__all__ = [
    "NAMESPACE",
    "MappingKey",
    "called_by_dcp",
    "closures_allowed",
    "flat_mesh",
    "optimizer_hooks",
    "outside_transforms",
    "register_pytree_node",
    "registries",
    "reparametrize",
    "step_is_watched",
    "with_piece",
]

NAMESPACE = "torch"
_DCP = "torch.distributed.checkpoint"


@contextmanager
def closures_allowed() -> Iterator[None]:
    """While tracing, let a schedule or a user's transform use real tensors that it closes over."""
    before = fake_tensor_tls.allow_non_fake_inputs_override
    fake_tensor_tls.allow_non_fake_inputs_override = True
    try:
        yield
    finally:
        fake_tensor_tls.allow_non_fake_inputs_override = before


def is_fake(tensor: torch.Tensor) -> bool:
    return type(tensor) is FakeTensor


def require(holds: torch.Tensor, message: str) -> None:
    """A check that a graph can hold, of all of `vmap`'s members. It does not wait for a GPU."""
    holds = torch.func.debug_unwrap(holds)
    with outside_transforms():
        torch._assert_async(holds.all(), message)


def flat_mesh(mesh: Any) -> Any:
    """Several dims of a mesh as one. torch makes the process group once and keeps it."""
    return mesh._flatten()


def with_piece(dtensor: Any, piece: torch.Tensor) -> Any:
    """A DTensor like this one around another local tensor, wherever that lies."""
    return type(dtensor)(piece, dtensor._spec, requires_grad=False)


def registries(model: torch.nn.Module) -> list[dict[str, Any]]:
    """The dicts that hold its parameters and submodules: far quicker to watch than to walk."""
    return [held for part in model.modules() for held in (part._parameters, part._modules)]


def optimizer_hooks(optimizer: torch.optim.Optimizer, when: str) -> list[Any]:
    """Those that hosts have registered, as with `register_state_dict_pre_hook`."""
    return list(getattr(optimizer, f"_optimizer_{when}_hooks").values())


def hand_over_hooks(old: torch.optim.Optimizer, new: torch.optim.Optimizer) -> None:
    """Give `new` the hooks around `old`'s step, and tell `old`'s schedulers that it is stepped."""
    new._optimizer_step_pre_hooks.update(old._optimizer_step_pre_hooks)
    new._optimizer_step_post_hooks.update(old._optimizer_step_post_hooks)
    vars(old)["_opt_called"] = True


def version_of(tensor: Any) -> int | None:
    """It rises whenever a tensor is written to."""
    return getattr(tensor, "_version", None)


def step_is_watched(optimizer: torch.optim.Optimizer) -> bool:
    """Whether hooks or a profiler need torch's wrapper of `step`, which a small step notices."""
    return bool(
        _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or torch.autograd._profiler_enabled()
    )


def called_by_dcp() -> bool:
    """Whether torch.distributed.checkpoint is the caller, and so all ranks make this call.

    It uses the same methods as any other host, so only the stack shows it.
    """
    frame = inspect.currentframe()
    while frame and not frame.f_globals.get("__name__", "").startswith(_DCP):
        frame = frame.f_back
    return frame is not None


def before_dcp_plans(edit: Callable[[dict[str, Any], Any], None]) -> None:
    """If `dcp.load` is the caller, have it `edit` the entries to read, given the folder's keys.

    It hands its planner to nothing that it loads into, so only the stack shows it.
    """
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "set_up_planner":
        frame = frame.f_back
    planner = frame and frame.f_locals.get("self")
    if planner is None or not hasattr(planner, "allow_partial_load"):
        return
    plan = planner.create_local_plan

    def edited() -> Any:
        vars(planner).pop("create_local_plan", None)  # The planner may be used again.
        edit(planner.state_dict, planner.metadata.state_dict_metadata)
        return plan()

    planner.create_local_plan = edited


def creation_order(node: Any) -> int:
    """Backward runs the nodes of a graph from the last that was made to the first."""
    return node._sequence_nr()


@contextmanager
def untraced() -> Iterator[None]:
    """Real tensors, whatever tracer or `torch.func` transform is running."""
    with _disable_current_modes(), outside_transforms():
        yield


@contextmanager
def with_autograd() -> Iterator[None]:
    """Inside a custom operator, where torch has turned it off."""
    key = torch._C.DispatchKey.AutogradFunctionality
    with torch._C._SetExcludeDispatchKeyGuard(key, False), torch.enable_grad():
        yield


def eagerly(function: Callable[..., Any], *args: Any) -> Any:
    """A call that Dynamo keeps out of."""
    return torch._dynamo.disable(function)(*args)


def graph_break(reason: str) -> None:
    torch._dynamo.graph_break(reason)


def accept_as_operand(kind: type) -> None:
    """`torch.cond` takes any pytree, but Dynamo's check knows only tuples, lists and dicts."""
    module: Any = torch._dynamo.variables.higher_order_ops
    find = module.find_mismatched_vars

    def find_others(*args: Any, **keywords: Any) -> Any:
        return {x for x in find(*args, **keywords) if getattr(x, "value_type", None) is not kind}

    module.find_mismatched_vars = find_others


# Dynamo traces the functions below. Each asks it about its own picture of a value, a `variable`.


def at_compile_time(function: Callable[..., Any], *args: Any) -> Any:
    """Call it once, with fake tensors. The graph is guarded on the other arguments."""
    if not torch.compiler.is_dynamo_compiling():  # It has given up on the caller's frame.
        return function(*args)
    return _ask(_result, (function, *args))


def is_new(value: Any) -> bool:
    """Whether the compiled function made or changed it."""
    return _ask(_is_new, value)


def attributes_of(value: Any) -> tuple[str, ...]:
    """The names in an object's `__dict__`, which Dynamo cannot list in torch 2.11."""
    return _ask(_attributes, value)


def closure_of(function: Any) -> tuple[Any, ...]:
    """Of a new function: one with its code and globals, its cells' values, and both defaults."""
    return _ask(_closure, function)


def control_flow() -> tuple[str, ...]:
    """Which of `scan`, `cond` and torch's other loops this is the body of."""
    return _ask(_control_flow, None)


def make_returnable(value: Any, leaves: list[torch.Tensor]) -> None:
    """Let a body of `scan` or `cond` return a new object, as it can a tuple of these leaves."""
    _ask(_make_returnable, (value, leaves))


def _ask(question: Callable[[Any, Any], Any], value: Any) -> Any:
    from torch._dynamo.comptime import comptime

    answer = None
    comptime(_answer)
    return answer


def _answer(context: Any) -> None:
    tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    names = tracer.symbolic_locals
    answer = names["question"].as_python_constant()(tracer, names["value"].realize())
    names["answer"] = torch._dynamo.variables.VariableTracker.build(tracer, answer)


def _result(tracer: Any, call: Any) -> Any:
    function, *args = _real(tracer, call)
    with tracer.fake_mode:
        return function(*args)


def _real(tracer: Any, variable: Any) -> Any:
    dynamo: Any = torch._dynamo
    variables, variable = dynamo.variables, variable.realize()
    if isinstance(variable, variables.TupleVariable | variables.ListVariable):
        return tuple(_real(tracer, item) for item in variable.items)
    if variable.is_tensor():
        return variable.as_proxy().node.meta["example_value"]
    if isinstance(variable, variables.SymNodeVariable):
        return variable.evaluate_expr(tracer.output)
    if variable.source and not isinstance(variable, variables.ConstantVariable):
        dynamo.guards.install_guard(variable.make_guard(dynamo.guards.GuardBuilder.ID_MATCH))
    if isinstance(variable, variables.UserDefinedObjectVariable):
        return variable.value
    return variable.as_python_constant()


def _is_new(tracer: Any, variable: Any) -> bool:
    if variable.is_tensor():
        return variable.source is None
    variables: Any = torch._dynamo.variables
    if isinstance(variable, variables.UserDefinedObjectVariable):
        return bool(variable.mutation_type) and tracer.output.side_effects.is_modified(variable)
    return isinstance(variable, variables.NestedUserFunctionVariable)


def _attributes(tracer: Any, variable: Any) -> tuple[str, ...]:
    deleted = torch._dynamo.variables.DeletedVariable
    changed = tracer.output.side_effects.store_attr_mutations.get(variable, {})
    return tuple(k for k, x in (vars(variable.value) | changed).items() if type(x) is not deleted)


def _closure(tracer: Any, function: Any) -> tuple[Any, ...]:
    cells = function.closure.items if function.closure else ()
    values = tuple(map(tracer.output.side_effects.load_cell, cells))
    like = _scopes(function.get_code()).setdefault(
        id(function.f_globals),
        FunctionType(function.get_code(), function.f_globals, closure=(CellType(),) * len(cells)),
    )
    return like, values, function.defaults, function.kwdefaults


@cache
def _scopes(code: Any) -> dict[int, FunctionType]:
    return {}


def _make_returnable(tracer: Any, pair: Any) -> None:
    variable, leaves = pair.items
    if _control_flow(tracer, None):  # At the body's end, Dynamo forgets new attributes.
        vars(variable.value).update(tracer.output.side_effects.store_attr_mutations[variable])
        variable.as_proxy = leaves.as_proxy


def _control_flow(tracer: Any, _: Any) -> tuple[str, ...]:
    graph, names = tracer.output.current_tracer, set[str]()
    while graph.parent:
        graph, names = graph.parent, names | {getattr(graph.source_target, "__name__", "")}
    return tuple(names & {"scan", "cond", "while_loop", "map_impl", "associative_scan"})
