"""`explain`: the program that a step runs."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from gradtx.compiler import program as p
from gradtx.compiler.cache import program_for
from gradtx.compiler.graph import Kind
from gradtx.compiler.intake import fills_window, sends
from gradtx.core.chain import Chain
from gradtx.core.plan import Plan
from gradtx.core.state import State, state_of
from gradtx.display.numbers import counted, size
from gradtx.display.page import Page, Table
from gradtx.runtime.backward import WHOLE, obstacle
from gradtx.runtime.executors.capture import obstacles
from gradtx.runtime.inputs import variants_of
from gradtx_kernels.dispatch import choose

Line = tuple[str, str, float]  # What runs, what it does, and the bytes that it moves.


@dataclass(frozen=True, repr=False)
class Explanation:
    page: Page

    def __repr__(self) -> str:
        return self.page.text()

    def _repr_html_(self) -> str:
        return self.page.html()


def explain(state: State) -> Explanation:
    """The program of a donated `step`, to print or to show in a notebook.

    It lists each pass with the stages that are fused into it and the bytes that it moves for each
    parameter, each collective, and why anything runs unfused. It runs and builds nothing.

    >>> tx = gx.chain(gx.check_finite(), gx.clip_by_global_norm(1.0), gx.adamw(1e-3))
    >>> print(str(gx.explain(tx.init(torch.zeros(8)))).splitlines()[0])
    A step: 2 passes, 32 bytes a parameter
    """
    state = state_of(state, moments=False)
    plan, chain = state._plan, state._chain
    elements = max(sum(sum(group.packing.sizes) for group in plan.layout.groups), 1)
    dtypes = tuple(group.dtype for group in plan.layout.groups)
    kind = Kind(False, True, True, True, None, dtypes, variants_of(chain, plan)[0])
    kinds = (
        {"a closing call": kind, "a held call": kind._replace(held=True)}
        if plan.windowed
        else {"a step": kind}
    )
    programs = [program_for(chain, plan, kind) for kind in kinds.values()]
    tables, totals = [], []
    for name, program in zip(kinds, programs, strict=True):
        lines = list(_lines(program, plan))
        rows = [(what, f"{n / elements:.3g}" if n else "", how) for what, how, n in lines]
        tables.append(Table((name, "bytes a parameter", "what it does"), rows, most=40))
        passes = counted(sum(what == "pass" for what, *_ in lines), "pass", "passes")
        moved = sum(n for what, _, n in lines if what == "pass") / elements
        totals.append(f"{name}: {passes}, {moved:.3g} bytes a parameter")
    title = "; ".join(totals)
    return Explanation(
        Page(title[0].upper() + title[1:], list(_notes(chain, plan, programs[0])), tables)
    )


def _notes(chain: Chain, plan: Plan, program: p.Program) -> Iterator[str]:
    layout = plan.layout
    if not layout.fusable:
        yield "It runs on plain torch, as kernels take only real leaves that lie on one device."
    elif backend := choose(layout.home):
        yield f"It runs on {backend.__name__.split('.')[-1].partition('_')[0].title()}'s kernels."  # type: ignore[attr-defined]
    else:
        yield f"It runs on plain torch, as no kernels for {layout.home.type} are in use."
    for name, *_ in chain.schedules.values():
        yield f"The host calls the schedule of {name} on every step."
    if why := next(obstacles(chain, plan, program), None):
        yield f"It cannot be captured in a CUDA graph: {why}."
    yield _note_on_backward(chain, plan, program.kind._replace(streams=True))


def _note_on_backward(chain: Chain, plan: Plan, kind: Kind) -> str:
    why = obstacle(chain, plan)
    program = None if why else program_for(chain, plan, kind)
    if not program or not (intake := program.intake):
        return f"grad_step takes backward and the step in turn, as {why or WHOLE}."
    done = ["adds each gradient to the window"] * fills_window(program)
    if any(map(sends, intake)) and plan.layout.overlaps:
        done.append("sends each bucket")
    return (
        f"During backward, grad_step {' and '.join(done) or 'fills the buckets'}. Under torch.func "
        "and torch.compile it takes the two in turn."
    )


def _bytes(views: Iterable[p.View]) -> int:
    return sum(sum(view.packing.sizes) * view.buffer.dtype.itemsize for view in views)


def buffer_bytes(buffers: Sequence[p.Buffer]) -> int:
    return sum(sum(buffer.packing.lengths) * buffer.dtype.itemsize for buffer in buffers)


def _lines(program: p.Program, plan: Plan) -> Iterator[Line]:
    for instruction in program.instructions:
        match instruction:
            case p.Pass(kernel, parts, stages):
                used = [step.attr for step in kernel.steps if step.op == "read"]
                used += [column for _, column in kernel.stores]
                verbs = ["measures"] * bool(kernel.measures) + ["writes"] * bool(kernel.stores)
                verbs = ["reduces"] if kernel.reduces else verbs
                leaves = sum(len(plan.layout.groups[part.elements.group].leaves) for part in parts)
                how = f"{' and '.join(verbs)} {counted(leaves, 'leaf', 'leaves')}"
                moved = _bytes(part.columns[column] for part in parts for column in used)
                what = "pass" if parts[0].elements.shapes is None else "summaries"
                yield what, f"{how}: {', '.join(stages) or 'a copy'}", moved
            case p.Fold(ord):
                yield "fold", f"each leaf's {ord:g}-norm, NaNs and infs, from its blocks'", 0
            case p.Scalars(kernel):
                yield (
                    "scalars",
                    counted(sum(bool(step.args) for step in kernel.steps), "operation"),
                    0,
                )
            case p.Collective(exchange, _, _, cells) if cells:
                numbers = sum(1 if cell.length is None else cell.length for cell in cells)
                yield exchange.name, f"exchanges {counted(numbers, 'number')}", 0
            case p.Collective(exchange, sent, received):
                moved = max(buffer_bytes(sent), buffer_bytes(received))
                tensors = sum(len(buffer.packing.lengths) for buffer in sent)
                yield (
                    exchange.name,
                    f"exchanges {size(moved)} in {counted(tensors, 'tensor')}",
                    moved,
                )
            case p.Callback(hook):
                yield "callback", f"{hook.stage} is not fused, as {hook.why}", 0
