"""What kind of layer holds each parameter, which says what its axes mean."""

import enum
import re
from collections.abc import Mapping

from torch import nn

_WEIGHT = re.compile(r"(^|[._])weight(_[^.]*|\.original\d*)?$")
# Not `experts.0`, which is a single expert.
_EXPERTS = re.compile(r"experts?[^.]*(\.[^.]*[^.\d][^.]*)?$")


class Holder(enum.Enum):
    UNKNOWN = "a module that gradtx was not given"
    CONVOLUTION = "a convolution"
    TRANSPOSED = "a layer whose outputs are its second axis"
    OTHER = "any other layer"
    EMBEDDING = "an embedding"


def holders_in(model: nn.Module) -> dict[int, Holder]:
    """Each parameter's holder, by its id. A head tied to an embedding counts as the embedding."""
    found: dict[int, Holder] = {}
    for part in model.modules():
        own = list(part.parameters(recurse=False))
        if nn.utils.parametrize.is_parametrized(part):
            own += part.get_submodule("parametrizations").parameters()
        for param in own:
            if (holder := _holder(part)) is Holder.EMBEDDING or id(param) not in found:
                found[id(param)] = holder
    return found


def _holder(part: nn.Module) -> Holder:
    if isinstance(part, nn.Embedding | nn.EmbeddingBag):
        return Holder.EMBEDDING
    if isinstance(part, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return Holder.CONVOLUTION
    if isinstance(part, nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d):
        return Holder.TRANSPOSED
    # transformers' Conv1D is a linear layer that holds (in, out), and keeps `out` as `nf`.
    is_conv1d = any(kind.__name__ == "Conv1D" for kind in type(part).__mro__)
    return Holder.TRANSPOSED if is_conv1d and hasattr(part, "nf") else Holder.OTHER


def is_torchs(path: str, layout: str | None, holders: Mapping[str, Holder]) -> bool:
    """Whether a leaf is read as torch stores weights, and not as optax does."""
    return layout == "torch" if layout else path in holders or bool(_WEIGHT.search(path))


def is_stack(path: str, holders: Mapping[str, Holder]) -> bool:
    """Whether one of torch's weights that has three dims is a stack of matrices, not a kernel."""
    holder = holders.get(path, Holder.UNKNOWN)
    return holder is Holder.OTHER or (holder is Holder.UNKNOWN and bool(_EXPERTS.search(path)))
