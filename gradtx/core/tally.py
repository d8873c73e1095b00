"""The numbers that are added up along with a gradient, over a window's calls or over ranks."""

from collections.abc import Mapping
from dataclasses import replace

from gradtx.core.grads import Grads, inverse
from gradtx.core.outcomes import OWN_FAULT
from gradtx.core.value import Value, lift, where


def tally(g: Grads) -> dict[str, Value]:
    """This gradient's share of each total. A stage keeps only those that its chain needs."""
    return {
        "weight": where(g.ok, g.weight, 0),
        "seen": g.brought & g.ok,  # For each leaf, whether it has a gradient.
        "value": g.summed_value,
        # After a sum over ranks, nothing else shows which rank had the NaN or inf.
        OWN_FAULT: g.ok & g.own_fault(g.ord),
    }


def with_totals(g: Grads, totals: Mapping[str, Value]) -> Grads:
    """The gradient with the weight, presence, loss and fault that these sums of `tally` give."""
    weight = totals["weight"]
    return replace(
        g,
        weight=weight,
        present=totals["seen"] > 0 if "seen" in totals else lift(1),
        value=totals["value"] * inverse(weight) if "value" in totals else g.value,
        earlier_fault=totals.get(OWN_FAULT, g.earlier_fault),
    )
