"""Every use of torch's private API in this package."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.utils._cxx_pytree  # noqa: F401  Mirrors torch's pytree nodes in optree's NAMESPACE.
from torch._subclasses.fake_tensor import fake_tensor_tls
from torch.nn.utils.stateless import _reparametrize_module as reparametrize
from torch.utils._pytree import MappingKey, register_pytree_node

__all__ = [
    "NAMESPACE",
    "MappingKey",
    "closures_allowed",
    "flat_mesh",
    "register_pytree_node",
    "reparametrize",
]

NAMESPACE = "torch"


@contextmanager
def closures_allowed() -> Iterator[None]:
    """While tracing, let a schedule or a user's transform use real tensors that it closes over."""
    before = fake_tensor_tls.allow_non_fake_inputs_override
    fake_tensor_tls.allow_non_fake_inputs_override = True
    try:
        yield
    finally:
        fake_tensor_tls.allow_non_fake_inputs_override = before


def flat_mesh(mesh: Any) -> Any:
    """Several dims of a mesh as one. torch makes the process group once and keeps it."""
    return mesh._flatten()
