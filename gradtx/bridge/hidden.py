"""`hidden_matrices`."""

from collections.abc import Sequence

from torch import nn

from gradtx.bridge.modules import trainable
from gradtx.layout.holders import Holder, holders_in

_NORMS = nn.LayerNorm, nn.RMSNorm


def hidden_matrices(
    model: nn.Module, head: nn.Module | Sequence[nn.Module] | None = None
) -> list[str]:
    """The selector for Muon's `matrices=`: a model's weights, less its embeddings and its head.

    It goes by the modules, whatever they are called. The head is what `get_output_embeddings()`
    gives, or a layer that is tied to an embedding, or that has an output for each of its rows.
    Failing those it is the last layer, unless that gives vectors of an embedding's width.

    Args:
        model: The module whose `gx.params` are trained.
        head: The output layers, for a model in which those rules do not find them. `()` is none.

    >>> from torch.nn import Embedding, Linear, Sequential
    >>> gx.hidden_matrices(Sequential(Embedding(9, 4), Linear(4, 8), Linear(8, 9)))
    ['1.weight']
    """
    params, holders = trainable(model), holders_in(model)
    heads = _heads(model) if head is None else head if isinstance(head, list | tuple) else [head]
    for stranger in (x for x in heads if not any(x is part for part in model.modules())):
        what = "another model's" if isinstance(stranger, nn.Module) else repr(stranger)
        raise ValueError(f"head takes the model's own modules, such as model.head, not {what}")
    others = [*heads, *(part for part in model.modules() if isinstance(part, _NORMS))]
    left_out = {id(p) for part in others for p in part.parameters()}
    return [
        name
        for name, p in params.items()
        # A parameter whose first dim is 1 is broadcast over a batch, as a ViT's positions are.
        if p.ndim > 1 and len(p) > 1 and id(p) not in left_out
        if holders[id(p)] is not Holder.EMBEDDING
    ]


def _heads(model: nn.Module) -> list[nn.Module]:
    parts, holders = list(model.modules()), holders_in(model)
    asked = (x.get_output_embeddings() for x in parts if hasattr(x, "get_output_embeddings"))  # type: ignore[operator]
    if declared := [x for x in asked if isinstance(x, nn.Module)]:
        return declared
    tables = [x for x in parts if isinstance(x, nn.Embedding | nn.EmbeddingBag)]
    layers = {x: sides for x in parts if x not in tables and (sides := _sides(x, holders))}
    if tied := [x for x in layers if any(x.weight is table.weight for table in tables)]:
        return tied
    # A hidden layer may also have an output for each embedding row, but then another layer has that
    # many inputs.
    rows = {x.num_embeddings for x in tables} - {inputs for _, inputs in layers.values()}
    if scoring := [x for x, (outputs, _) in layers.items() if outputs in rows]:
        return scoring[-1:]
    widths = {x.embedding_dim for x in tables}
    return [x for x in list(layers)[-1:] if layers[x][0] not in widths]


def _sides(part: nn.Module, holders: dict[int, Holder]) -> tuple[int, int] | None:
    """A layer's numbers of outputs and inputs."""
    weight = getattr(part, "weight", None)
    if isinstance(part, _NORMS) or getattr(weight, "ndim", 0) < 2:
        return None
    first, second = weight.shape[:2]  # type: ignore[union-attr]
    return (second, first) if holders.get(id(weight)) is Holder.TRANSPOSED else (first, second)
