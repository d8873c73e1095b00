"""What a chain and a state show of themselves. Only a batch of states reads the device."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gradtx.core import outcomes
from gradtx.core.members import batch_shape, member_names, settings
from gradtx.core.plan import NUMBERS, OVERRIDES, Plan, stage_names
from gradtx.core.printing import arguments, selections
from gradtx.core.stage import Stage
from gradtx.display.numbers import counted, number, size
from gradtx.display.page import Page, Table
from gradtx.layout.aliasing import visible
from gradtx_kernels.kernel import name_of


def chain_view(stages: Sequence[Stage]) -> Page:
    rows = [
        (name, ", ".join(arguments(stage)), " and ".join(selections(stage)) or "all")
        for name, stage in zip(stage_names(stages), stages, strict=True)
    ]
    table = Table(("stage", "arguments", "leaves"), rows, most=40)
    return Page(f"Chain of {counted(len(stages), 'stage')}", [], [table])


def state_view(
    plan: Plan, tensors: Mapping[str, Any], declared: Sequence[str], position: int, spent: bool
) -> Page:
    layout = plan.layout
    elements = sum(sum(group.packing.sizes) for group in layout.groups)
    frozen = sum(outline is not None for outline in layout.frozen.values())
    notes = [
        f"{counted(len(layout.leaves), 'trained leaf', 'trained leaves')} with "
        f"{counted(elements, 'element')}, and {frozen:,} frozen."
    ]
    if ranks := layout.topology.process_group:
        mesh = layout.topology.sizes
        notes.append(f"This is rank {ranks.rank} of {ranks.size}, in a mesh of {mesh}.")
    if plan.every:
        notes.append(f"The window holds {position} of {plan.every} calls.")
    memory = Counter[str]()
    for key, tensor in tensors.items():
        if hasattr(tensor, "numel"):  # tree_map may have put anything here.
            memory[key.partition("/")[0]] += tensor.numel() * tensor.itemsize
    if elements and not batch_shape(plan, tensors):
        each = sum(memory[name] for name in plan.names) / elements
        notes.append(f"Its stages hold {each:.3g} bytes a parameter.")
    if spent:
        notes.append("It has been donated, and cannot be used again.")
    groups = [
        (
            f"{name_of(group.dtype)} on {group.device}",
            f"{len(group.leaves):,}",
            f"{sum(group.packing.sizes):,}",
            len(group.packing.lengths),
            group.leaves[0].path,
        )
        for group in layout.groups
    ]
    ties = [(" = ".join(leaf.names), leaf.shape) for leaf in layout.leaves if len(leaf.names) > 1]
    tables = [
        Table(("stage", "memory"), [(name, size(memory[name])) for name in plan.names], most=40),
        Table(("group", "leaves", "elements", "chunks", "first leaf"), groups),
        Table(("tied", "shape"), ties),
    ]
    title = f"State of {size(memory.total())}"
    if shape := batch_shape(plan, tensors):
        title = f"Batch of {' x '.join(map(str, shape))} states, {size(memory.total())} in all"
        if visible(tensors[NUMBERS]):
            tables = [_members(plan, tensors, declared, shape), tables[-1]]
    return Page(title, notes, tables, "bad" if spent else "plain")


def _members(
    plan: Plan, tensors: Mapping[str, Any], declared: Sequence[str], shape: Sequence[int]
) -> Table:
    rows = tensors[NUMBERS].flatten(end_dim=-2).tolist()

    def column(key: str, show: Callable[[float], str] = number) -> list[str]:
        return [show(row[plan.entries[key].offset]) for row in rows]

    columns = {
        "member": member_names(shape),
        **settings(declared, tensors[OVERRIDES]),
        "step": column(outcomes.STEP),
        "skipped": column(outcomes.SKIPPED),
        "last call": column(outcomes.OUTCOME, lambda x: outcomes.OUTCOMES[int(x)]),
        "grad_norm": column(outcomes.NORM, lambda x: "" if x < 0 else number(x)),
        "loss_scale": column(plan.scale) if plan.scale else [],
    }
    shown = {name: cells for name, cells in columns.items() if any(cells)}
    return Table(list(shown), list(zip(*shown.values(), strict=True)), most=40)
