"""A program: the launches, collectives and callbacks of one kind of call, and their operands."""

from collections import defaultdict
from collections.abc import Callable, Iterable, KeysView
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from gradtx.compiler.graph import Kind
from gradtx.core.context import Hook
from gradtx.distributed.process_group import ProcessGroup
from gradtx_kernels.ir import Elements, Extent
from gradtx_kernels.kernel import Cell, Kernel, ScalarKernel
from gradtx_kernels.packing import Packing

# The buffers that cells lie in, as indices into the address table. 0 and 1 are the back end's.
WORKSPACE, OVERRIDDEN, OLD_NUMBERS, NEW_NUMBERS = range(2, 6)


@dataclass(frozen=True, eq=False)
class Buffer:
    """Tensors with a value for each element of one group's leaves."""

    group: int
    dtype: torch.dtype
    packing: Packing
    shaped: bool = False  # Whether the tensors are the leaves in their shapes, rather than flat.
    pool: ProcessGroup | None = None  # The process group that keeps the memory between calls.
    span: int = 1  # The number of elements that share a value.
    # The tensors' shapes, if they are a stage's own.
    shapes: tuple[tuple[int, ...], ...] | None = None


class View(NamedTuple):
    """A buffer, or this rank's slice of it, as a kernel's operand."""

    buffer: Buffer
    packing: Packing  # The buffer's packing, or that of this rank's slice within it.
    # The summary that the buffer holds, if several of a pass's elements share an entry.
    summary: Elements | None = None


class Scalar(NamedTuple):
    """A kernel's operand that is a number for the tree or for each leaf."""

    cell: Cell
    positions: tuple[int, ...] | None  # Where a group's leaves are in the vector, if it is one.


class Part(NamedTuple):
    """The operands that a kernel takes from one group."""

    elements: Elements
    columns: tuple[View, ...]
    scalars: tuple[Scalar, ...]
    measures: tuple[int, ...]  # The numbers by which a `Fold` finds them.


class Pass(NamedTuple):
    """One launch over the elements of all groups that need the same kernel."""

    kernel: Kernel
    parts: tuple[Part, ...]
    stages: tuple[str, ...]


class Row(NamedTuple):
    """One reduction of a `Fold`: the cells that it writes, and the measures that it reads."""

    cells: tuple[Cell, ...]  # Norms, NaN counts and inf counts.
    measures: tuple[tuple[int, tuple[int, ...]], ...]  # Each with the positions of its leaves.


class Fold(NamedTuple):
    """The instruction that reduces what passes have measured to statistics for each leaf."""

    ord: float
    rows: tuple[Row, ...]


class Scalars(NamedTuple):
    """One launch that computes numbers and vectors."""

    kernel: ScalarKernel


@dataclass(frozen=True, eq=False)
class Exchange:
    """A collective, as a function from the tensors of some buffers to those of others."""

    name: str
    run: Callable[[list[list[torch.Tensor]]], Any]
    sent: tuple[Extent, ...]
    received: tuple[Extent, ...]
    dtype: torch.dtype | None = None  # The dtype that is sent, if not that of the arithmetic.
    pool: ProcessGroup | None = None
    data_sum: bool = False  # It adds up over data ranks, which all run the same program.
    # `run` also returns a function that waits for the end, which a `Wait` calls.
    only_starts: bool = False


class Collective(NamedTuple):
    exchange: Exchange
    sent: tuple[Buffer, ...] = ()
    received: tuple[Buffer, ...] = ()
    # Without buffers, the exchange works in place on these cells, which lie end to end.
    cells: tuple[Cell, ...] = ()


class Wait(NamedTuple):
    collective: Collective


class Commit(NamedTuple):
    """Keep the tensors that a stage's callback returned, where these gates are open."""

    stage: str
    tree: Cell
    leaves: Cell


class Callback(NamedTuple):
    hook: Hook
    inputs: tuple[tuple[Buffer, ...], ...]  # For each input, a buffer for each group.
    numbers: tuple[Scalar, ...]
    outputs: tuple[tuple[Buffer, ...], ...]
    gates: Commit | None  # If the stage's state can be written batch by batch.


class Allocate(NamedTuple):
    buffers: tuple[Buffer, ...]


class Free(NamedTuple):
    buffers: tuple[Buffer, ...]


Instruction = Pass | Fold | Scalars | Collective | Wait | Callback | Commit | Allocate | Free


def buffers_of(instruction: Instruction) -> list[Buffer]:
    match instruction:
        case Pass(parts=parts):
            return [view.buffer for part in parts for view in part.columns]
        case Collective(_, sent, received):
            return [*sent, *received]
        case Wait(collective):
            return buffers_of(collective)
        case Callback(inputs=inputs, outputs=outputs):
            return [buffer for buffers in (*inputs, *outputs) for buffer in buffers]
    return []


def buffers_in(code: Iterable[Instruction]) -> KeysView[Buffer]:
    """In the order of their first use."""
    return dict.fromkeys(buffer for x in code for buffer in buffers_of(x)).keys()


@dataclass(eq=False)
class Program:
    """The instructions of one kind of call, in three phases, and the memory that they use."""

    kind: Kind
    intake: list[Instruction]  # These run while backward does, if gradients arrive one by one.
    checking: list[Instruction]  # These may fail, and leave the caller's state usable.
    writing: list[Instruction]
    gradients: list[Buffer]  # By group.
    parameters: list[Buffer]
    results: list[Buffer]
    state: dict[tuple[str, ...], Buffer]  # By the keys of their tensors.
    new_state: dict[tuple[str, ...], Buffer]
    inputs: dict[int, Cell]  # By input index. These cells come first in the workspace.
    constants: dict[Cell, tuple[float, ...]]
    words: int  # The size of the workspace.
    written: list[str]  # The keys of the state's tensors that change.
    # The replays that are idle, by back end and stream.
    replays: dict[Any, list[Any]] = field(default_factory=lambda: defaultdict(list))
    on_torch: dict[Any, Any] = field(default_factory=dict)  # Kept by the reference executor.

    @property
    def calls_back(self) -> bool:
        return any(isinstance(instruction, Callback) for instruction in self.checking)

    @property
    def uses_params(self) -> bool:
        """Whether it needs the parameters' memory, which a held call seldom does."""
        unused = self.kind.held and buffers_in(self.instructions).isdisjoint(self.parameters)
        return self.kind.has_params and not unused

    @property
    def writes_early(self) -> bool:
        """Whether `checking` may overwrite some of the caller's state."""
        return self.kind.donates and any(isinstance(x, Callback) and x.gates for x in self.checking)

    @property
    def instructions(self) -> list[Instruction]:
        return self.intake + self.checking + self.writing
