"""Queries about Dynamo's model of a value, a `variable`. They use Dynamo's private API.

Dynamo traces the public functions here. Should a new torch break that API, those that an ordinary
compiled step uses fall back to a safe answer, and the others raise an error that says so.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from types import CellType, FunctionType
from typing import Any

import torch
from torch._dynamo.comptime import comptime

_NO_ANSWER = "no answer"
_BROKEN = (
    f"gradtx cannot look into the compiled function under torch {torch.__version__}, whose private "
    "API has changed. Make the chain and call init outside the compiled function, and "
    "differentiate or vmap steps without compiling them; or use an earlier torch"
)


def at_compile_time(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function` once, with fake tensors. The graph is guarded on the other arguments."""
    if not torch.compiler.is_dynamo_compiling():  # Dynamo has given up on the caller's frame.
        return function(*args)
    return _ask(_result, (function, *args))


def is_new(value: Any) -> bool:
    """Whether the compiled function made or changed `value`."""
    return _ask(_is_new, value)


def is_input(tensor: torch.Tensor) -> bool:
    """Whether `tensor` came from outside the compiled function.

    Only such a tensor can be given a new attribute.
    """
    return not _ask(_is_new, tensor, True)


def mark_static(tensors: list[Any]) -> None:
    """Tell Inductor that these inputs keep their addresses.

    Otherwise it would not use a CUDA graph, as the inputs are written to.
    """
    _ask(_mark_static, tensors, None)


def attributes_of(value: Any) -> tuple[str, ...]:
    """The names in an object's `__dict__`, which Dynamo cannot list in torch 2.11."""
    return _ask(_attributes, value)


def closure_of(function: Any) -> tuple[Any, ...]:
    """The parts of a function that was defined inside the compiled function.

    They are a function with its code and globals, its cells' values, and both kinds of defaults.
    """
    return _ask(_closure, function)


def control_flow() -> tuple[str, ...]:
    """The names of the control-flow operators, such as `scan`, whose body is being traced."""
    return _ask(_control_flow, None, ())


def is_for_inductor() -> bool:
    """Whether Inductor will compile the graph."""
    return _ask(_is_for_inductor, None, True)


def make_returnable(value: Any, leaves: list[torch.Tensor]) -> None:
    """Let a body of `scan` or `cond` return a new object, as it can a tuple of these leaves."""
    _ask(_make_returnable, (value, leaves), None)


def _ask(question: Callable[[Any, Any], Any], value: Any, answer: Any = _NO_ANSWER) -> Any:
    """Call `question(tracer, variable)` on `value` at compile time. `answer` is the fallback."""
    comptime(_answer)
    if isinstance(answer, str) and answer == _NO_ANSWER:
        raise RuntimeError(_BROKEN)
    return answer


def _answer(context: Any) -> None:
    """Run by `comptime` inside `_ask`: it reads that frame's locals, and sets its `answer`."""
    with suppress(AttributeError, KeyError):  # What a private name raises once it is gone.
        tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
        names = tracer.symbolic_locals
        answer = names["question"].as_python_constant()(tracer, names["value"].realize())
        names["answer"] = torch._dynamo.variables.VariableTracker.build(tracer, answer)


def _result(tracer: Any, call: Any) -> Any:
    function, *args = _real(tracer, call)
    with tracer.fake_mode:
        try:
            return function(*args)
        # The function's own error, which `_answer` must not take for a change in Dynamo's API.
        except (AttributeError, KeyError) as error:
            raise RuntimeError(repr(error)) from error


def _mark_static(tracer: Any, tensors: Any) -> None:
    for variable in (item.realize() for item in tensors.items):
        if variable.is_tensor() and (node := variable.as_proxy().node).op == "placeholder":
            node.meta["tensor_dict"].setdefault("_dynamo_static_input_type", "unguarded")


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


def _is_for_inductor(tracer: Any, _: Any) -> bool:
    return tracer.output.compiler_fn._compiler_name == "inductor"
