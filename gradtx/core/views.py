"""What a chain and a state show of themselves, without reading the device."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from gradtx.core.plan import Plan, stage_names
from gradtx.core.stage import Stage
from gradtx.display.numbers import counted, size
from gradtx.display.page import Page, Table
from gradtx_kernels.kernel import name_of


def chain_view(stages: Sequence[Stage]) -> Page:
    rows = [
        (name, ", ".join(stage.arguments()), " and ".join(stage.selections()) or "all")
        for name, stage in zip(stage_names(stages), stages, strict=True)
    ]
    table = Table(("stage", "arguments", "leaves"), rows, most=40)
    return Page(f"Chain of {counted(len(stages), 'stage')}", [], [table])


def state_view(plan: Plan, tensors: Mapping[str, Any], position: int, spent: bool) -> Page:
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
    return Page(f"State of {size(memory.total())}", notes, tables, "bad" if spent else "plain")
