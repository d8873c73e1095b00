"""Scheduling: the graph is cut at reductions, collectives and callbacks, into a program.

Elements are stored only where a collective or callback needs them in memory. Every pass computes
the rest again from what it reads, and all writes to state and parameters come last, except
a window's where gradients arrive one by one, and a matrix rule's. Only norms for the report come
after them.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import takewhile
from typing import Any

from torch import Tensor

from gradtx.compiler import program as p
from gradtx.compiler.graph import Graph, Kind
from gradtx.compiler.intake import intake_length
from gradtx.compiler.passes import Stores, columns_of, is_operand, lower_pass
from gradtx.compiler.places import Places, length_of, whole
from gradtx.compiler.shard import is_sliced
from gradtx.core.plan import NUMBERS, Plan
from gradtx.distributed.process_group import ProcessGroup
from gradtx.layout import slices
from gradtx_kernels import ir
from gradtx_kernels.ir import Elements, Node
from gradtx_kernels.kernel import IN_PASSING, Cell, Kernel, ScalarKernel, Step, lower

_CUTS = ("fold", "collective", "callback", "reduce", "summary", "store")


def schedule(graph: Graph, plan: Plan, kind: Kind) -> p.Program:
    return _Scheduler(graph, plan, kind).run()


def _cuts_behind(roots: Iterable[Node]) -> list[Node]:
    """The nearest nodes that these depend on and at which the graph is cut."""
    return [n for n in ir.walk(roots, lambda n: n.op in _CUTS) if n.op in _CUTS]


def _can_measure(stores: Stores | None) -> bool:
    """Whether a pass that makes these stores can take measures too."""
    steps = ir.walk([n for n, _ in stores or ()], is_operand)
    return bool(stores) and all(n.op != "span_max" for n in steps)


class _Scheduler:
    def __init__(self, graph: Graph, plan: Plan, kind: Kind) -> None:
        self.graph, self.plan, self.kind, self.groups = graph, plan, kind, plan.layout.groups
        nodes = list(ir.walk([*graph.effects, *graph.outputs]))
        self.places = Places(plan, kind, [n for n in nodes if n.op == "input"])
        self.results: dict[Node, list[Node]] = defaultdict(list)
        self.unmeasured: dict[Any, list[Node]] = defaultdict(list)
        for n in nodes:
            if n.op == "result":
                self.results[n.args[0]].append(n)
            elif n.op == "measure":
                self.unmeasured[n.extent].append(n)
        self.measured: dict[Node, int] = {}
        self.done: set[Node] = set()
        self.code: list[p.Instruction] = []

    def run(self) -> p.Program:
        graph, places = self.graph, self.places
        first = list(takewhile(lambda n: n.op != "writes", graph.effects))
        later = graph.effects[len(first) + 1 :]
        self.effects(first)
        folds = _cuts_behind([*graph.outputs, *(arg for n in later for arg in n.args)])
        folds = [n for n in folds if n.op == "fold"]
        passing = dict.fromkeys(m for n in folds for m in n.args if m.attr == IN_PASSING)
        self.require(
            [*(n for n in folds if not passing.keys() & n.args), *(m.args[0] for m in passing)]
        )
        new_state = {chunks: places.written[chunks] for chunks in graph.chunks}
        stores: dict[Elements, list[tuple[Node, p.View]]] = defaultdict(list)
        for chunks, n in graph.chunks.items():
            if places.buffers.get(n) is not new_state[chunks]:
                stores[Elements(chunks.group, chunks.sliced)].append((n, whole(new_state[chunks])))
        for old, n in graph.kept.items():
            stores[old.extent].append((n, places.kept_view(old, new=True)))  # type: ignore[index]
        kept_old, kept_new = ({k: x[i] for k, x in places.kept.items()} for i in range(2))
        gathers: list[list[p.Instruction]] = []
        for i, n in graph.results.items():
            target = self._gather(i, gathers) if is_sliced(n) else whole(places.results[i])
            stores[Elements(i, is_sliced(n))].append((n, target))
        stored = [places.buffers[n] for n in graph.effects if n.op == "store"]
        given = {*places.parameters, *places.state.values(), *kept_old.values(), *stored}
        fresh = {view.buffer: None for pairs in stores.values() for _, view in pairs}
        fresh |= dict.fromkeys(places.results[i] for i in graph.results)
        if made := tuple(buffer for buffer in fresh if buffer not in given):
            # Allocate at the start, if that costs no memory, so that addresses are uploaded once.
            self.code.insert(len(self.code) if first else 0, p.Allocate(made))
        checking = len(self.code)
        gates = [gate for pair in graph.commits.values() for gate in pair]
        self.last_passes(stores, [m for m in passing if m not in self.measured], gates, later)
        self.code += map(self._commit, graph.commits)
        # Each group's exchange starts before the previous group's is waited for and unpacked.
        for this, last in zip([*gathers, []], [[], *gathers], strict=True):
            self.code += [*this[:1], *last[1:]]
        results = [places.results[i] for i in graph.results]
        kept = {*given, *places.gradients, *results, *new_state.values(), *kept_new.values()}
        code = list(_with_frees(self.code, kept))
        checking = next((i for i, x in enumerate(code) if x is self.code[checking]), len(code))
        committed = [f"{name}/{key}" for name in graph.commits for key in self.plan.trees[name]]
        committed += [key for keys in kept_new for key in keys]
        early = intake_length(code, checking, places.gradients, stored) if self.kind.streams else 0
        return p.Program(
            self.kind,
            code[:early],
            code[early:checking],
            code[checking:],
            places.gradients,
            places.parameters,
            results,
            {chunks.keys: buffer for chunks, buffer in places.state.items()} | kept_old,
            {chunks.keys: buffer for chunks, buffer in new_state.items()} | kept_new,
            places.inputs,
            {cell: values for values, cell in places.constants.items()},
            places.words,
            [NUMBERS, *(key for chunks in new_state for key in chunks.keys), *committed],
        )

    def effects(self, effects: Sequence[Node]) -> None:
        for effect in effects:
            self.require(effect.args)
            getattr(self, f"_{effect.op}")(effect)
            self.done.add(effect)

    def last_passes(
        self,
        stores: Mapping[Elements, Stores],
        measures: Sequence[Node],
        gates: Sequence[Node],
        later: Sequence[Node],
    ) -> None:
        """Emit the writes and the small state, which comes last if the writes take measures."""
        # Slices first: they may read parameters that a pass over whole leaves writes.
        stores = dict(sorted(stores.items(), key=lambda x: not x[0].sliced))
        if not any(n.op == "writes" for n in self.graph.effects):
            return self.passes(stores, [], gates, last=True)
        apart = [m for m in measures if not _can_measure(stores.get(m.extent))]  # type: ignore[arg-type]
        self.passes({}, apart)
        self.passes(stores, [m for m in measures if m not in self.measured], gates)
        self.effects(later)
        self.require(self.graph.entries.values())
        self.scalars((), last=True)

    def require(self, roots: Iterable[Node]) -> None:
        """Emit the reductions that these values need, with as many as possible in one pass."""
        folds = [n for n in _cuts_behind(roots) if n not in self.done]
        if not folds:
            return
        self.require(m.args[0] for fold in folds for m in fold.args if m not in self.measured)
        folds = [fold for fold in folds if fold not in self.done]
        measures = {m: None for fold in folds for m in fold.args if m not in self.measured}
        self.passes({}, list(measures))
        rows = defaultdict(list)
        for fold in folds:
            cells = tuple(self.places.new_cell(fold.extent) for _ in range(3))
            self.places.cells |= {n: cells[n.attr] for n in self.results[fold]}
            sources = [(self.measured[m], self._positions(fold, m)) for m in fold.args]
            rows[fold.attr].append(p.Row(cells, tuple(sources)))
        self.code += [p.Fold(ord, tuple(some)) for ord, some in rows.items()]
        self.done.update(folds)

    def _positions(self, fold: Node, measure: Any) -> tuple[int, ...]:
        return self.places.positions(fold.extent, self.groups[measure.extent.group].numbers)

    def passes(
        self,
        stores: Mapping[Elements, Stores],
        measures: Sequence[Node],
        numbers: Sequence[Node] = (),
        last: bool = False,
        reduces: str | None = None,
    ) -> None:
        """Emit passes for these stores and measures, after their scalars and `numbers`."""
        work: dict[Any, list[Node]] = {elements: [] for elements in stores}
        for m in measures:
            work.setdefault(m.extent, []).append(m)
        lowered, stages = {}, {}
        for elements, own in work.items():
            roots = [*(n for n, _ in stores.get(elements, ())), *(m.args[0] for m in own)]
            # A measure may read an element twice, so none joins a pass that overwrites the state.
            if not reduces and not any(
                view.buffer in self.places.state.values() for _, view in stores.get(elements, ())
            ):
                own += self._free_measures(elements, roots, own)
            self.measured |= {m: len(self.measured) + i for i, m in enumerate(own)}
            lowered[elements] = lower_pass(
                elements, stores.get(elements, ()), own, self.places, reduces
            )
            stages[elements] = self._stages([*roots, *own])
        self.scalars([*numbers, *(n for x in lowered.values() for n in x.scalars)], last=last)
        launches: dict[tuple[Kernel, bool, bool], list[p.Part]] = defaultdict(list)
        for elements, (kernel, columns, scalars) in lowered.items():
            numbers_of = self.groups[elements.group].numbers
            operands = tuple(self.places.scalar(n, numbers_of) for n in scalars)
            found = tuple(self.measured[m] for m in work[elements])
            part = p.Part(elements, columns, operands, found)
            launches[kernel, elements.sliced, elements.shapes is None].append(part)
        for (kernel, *_), parts in launches.items():
            names = {name for part in parts for name in stages[part.elements]}
            ordered = tuple(name for name in self.plan.names if name in names)
            self.code.append(p.Pass(kernel, tuple(parts), ordered))

    def _free_measures(self, elements: Elements, roots: list[Node], own: list[Node]) -> list[Node]:
        """Later measures that can be taken now, with nothing more to read."""
        waiting = [m for m in self.unmeasured[elements] if m not in self.measured and m not in own]
        read = columns_of(roots) if waiting else set()
        ready = (m for m in waiting if self.done.issuperset(_cuts_behind(m.args)))
        return [m for m in ready if columns_of(m.args) <= read]

    def _stages(self, roots: Sequence[Node]) -> set[str]:
        reached = ir.walk(roots, lambda n: n.op == "result" or n.op in _CUTS)
        return {name for n in reached if n.op != "result" for name in self.graph.origins.get(n, ())}

    def scalars(
        self, needed: Iterable[Node], copies: Sequence[tuple[Node, Cell]] = (), last: bool = False
    ) -> None:
        """Emit one launch that puts numbers in the workspace, and with `last` the small state."""
        places = self.places
        new = {n: places.new_cell(n.extent) for n in dict.fromkeys(needed) if n not in places.cells}
        stores = [*new.items(), *copies]
        for key, n in self.graph.entries.items() if last else ():
            entry = self.plan.entries[key]
            if not (self.kind.donates and n.op == "entry" and n.attr == key):
                stores.append((n, Cell(p.NEW_NUMBERS, entry.offset, length_of(entry.extent))))
        stores = [(n, cell) for n, cell in stores if cell.length != 0]

        def load(n: Any) -> Step:
            if cell := places.cell(n):
                return Step("load", attr=cell, length=cell.length)
            at = places.constant(tuple(map(float, places.positions(n.args[0].extent, n.extent))))
            return Step("take", attr=(places.cell(n.args[0]), at), length=at.length)

        if stores:
            roots = [n for n, _ in stores]
            steps, at = lower(roots, lambda n: n.op == "take" or bool(places.cell(n)), load)
            cells = (cell for _, cell in stores)
            self.code.append(p.Scalars(ScalarKernel(steps, tuple(zip(at, cells, strict=True)))))
        places.cells |= new

    def store(self, values: Sequence[tuple[Node, Elements, p.Buffer]], numbers: Any = ()) -> None:
        stores = defaultdict(list)
        for n, elements, buffer in values:
            stores[elements].append((n, whole(buffer)))
        if values:
            self.code.append(p.Allocate(tuple(buffer for *_, buffer in values)))
        self.passes(stores, [], numbers)

    def _collective(self, n: Node) -> None:
        exchange, places = n.attr, self.places
        if not isinstance(exchange.sent[0], Elements):
            cells = tuple(map(places.new_cell, exchange.sent))
            self.scalars((), list(zip(n.args, cells, strict=True)))
            places.cells |= {result: cells[result.attr] for result in self.results[n]}
            self.code.append(p.Collective(exchange, cells=cells))
            return
        sent, received = (
            tuple(places.packed(elements, exchange.dtype, exchange.pool) for elements in side)
            for side in (exchange.sent, exchange.received)
        )
        self.store(list(zip(n.args, exchange.sent, sent, strict=True)))
        places.buffers |= {result: received[result.attr] for result in self.results[n]}
        self.code.append(p.Collective(exchange, sent, received))

    def _store(self, n: Any) -> None:
        target = self.places.buffers[n] = self.places.written[n.attr]
        self.code += [] if self.kind.donates else [p.Allocate((target,))]
        self.passes({n.extent: [(n.args[0], whole(target))]}, [])

    def _callback(self, n: Node) -> None:
        (hook, parts), places = n.attr, self.places
        buffers, stores = [], []
        orders = dict(zip(hook.groups, hook.stacking or (), strict=False))

        def flat(elements: Elements) -> p.Buffer:
            order = orders.get(elements.group)
            return places.packed(elements) if order is None else places.stacked(elements, order)

        for arg, elements in zip(n.args, parts * hook.inputs, strict=False):
            if arg.op == "parameter" and hook.whole:
                buffers.append(places.parameters[elements.group])
            else:  # A copy of its own, which it may write to.
                buffers.append(flat(elements))
                stores.append((arg, elements, buffers[-1]))
        numbers, width = n.args[len(buffers) :], len(parts)
        gates = self.graph.commits.get(hook.stage, ()) if orders else ()
        gates = gates if self.done.issuperset(_cuts_behind(gates)) else ()
        self.store(stores, [*numbers, *gates])
        outputs = tuple(
            tuple(flat(x) if orders else places.separate(x, None, hook.whole) for x in parts)
            for _ in range(hook.outputs)
        )
        for result in self.results[n]:
            places.buffers[result] = outputs[result.attr[0]][hook.groups.index(result.attr[1])]
        leaves = [number for g in hook.groups for number in self.groups[g].numbers]
        inputs = tuple(tuple(buffers[i * width : (i + 1) * width]) for i in range(hook.inputs))
        operands = tuple(places.scalar(number, leaves) for number in numbers)
        early = self._commit(hook.stage) if gates else None
        self.code.append(p.Callback(hook, inputs, operands, outputs, early))

    def _commit(self, stage: str) -> p.Commit:
        return p.Commit(stage, *(self.places.cells[gate] for gate in self.graph.commits[stage]))

    def _reduce(self, n: Any) -> None:
        how, elements = n.attr
        target = self.places.buffers[n] = self.places.packed(n.extent)
        self.code.append(p.Allocate((target,)))
        self.passes(
            {elements: [(n.args[0], whole(target)._replace(summary=n.extent))]}, [], reduces=how
        )

    def _summary(self, n: Any) -> None:
        target = self.places.buffers[n] = self.places.packed(n.extent, n.attr)
        self.store([(n.args[0], n.extent, target)])

    def _gather(self, i: int, code: list[list[p.Instruction]]) -> p.View:
        """The view for this rank's slice of a group's results.

        The instructions that gather the other ranks' slices are appended to `code`.
        """
        group, places, target = self.groups[i], self.places, self.places.results[i]
        ranks = self.plan.layout.topology.along(group.sharding.reduce)
        assert ranks is not None
        if ranks.spells_out(
            group.device, sum(group.packing.sizes) * target.dtype.itemsize // len(group.leaves)
        ):
            # For large leaves on gloo, sending each slice in place saves two passes.
            send = p.Exchange("broadcast", lambda b: slices.complete(group, b[0], ranks), (), ())
            code.append([p.Collective(send, (target,))])
            return places.slice_of(target)
        mine, everyone = (places.packed(Elements(i, s), target.dtype, ranks) for s in (True, False))
        gather = p.Exchange("all_gather", partial(_begin_gather, ranks), (), (), only_starts=True)
        value = ir.node("gathered", extent=Elements(i))
        places.buffers[value] = everyone
        kernel, columns, _ = lower_pass(Elements(i), [(value, whole(target))], [], places)
        unpack = p.Pass(kernel, (p.Part(Elements(i), columns, (), ()),), ())
        code.append([start := p.Collective(gather, (mine,), (everyone,)), p.Wait(start), unpack])
        return whole(mine)


def _begin_gather(ranks: ProcessGroup, buffers: list[list[Tensor]]) -> Any:
    tensors, wait = ranks.begin("all_gather", buffers[0])
    return [tensors], wait


def _with_frees(code: Sequence[p.Instruction], kept: set[p.Buffer]) -> Iterator[p.Instruction]:
    """The code, with a `Free` after the last use of each buffer that is not in `kept`."""
    last = {buffer: i for i, x in enumerate(code) for buffer in p.buffers_of(x)}
    for i, instruction in enumerate(code):
        yield instruction
        used = dict.fromkeys(p.buffers_of(instruction))
        if dead := tuple(b for b in used if last[b] == i and b not in kept):
            yield p.Free(dead)
