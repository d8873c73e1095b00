"""Finding the `DistributedDataParallel` wrapper of some parameters."""

import weakref
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gradtx.distributed.process_group import has_peers


def wrappers_in(module: nn.Module) -> list[DistributedDataParallel]:
    return [part for part in module.modules() if isinstance(part, DistributedDataParallel)]


class Lookout:
    """Finds the DDP wrapper of some parameters, through global module hooks.

    An optimizer is seldom given the wrapper, and parameters do not point to it, so this watches for
    modules being wrapped. To find an earlier wrapper it also watches modules being called, which
    slows each call, until it sees the wrapper or is told to `stop`.
    """

    def __init__(self, params: Callable[[], Collection[Tensor]], module: nn.Module | None) -> None:
        self.params, self.saw_forward = params, False
        self._wrapper: Callable[[], DistributedDataParallel | None] = lambda: None
        self._hook: Callable[[], Any] | None = None
        found = module is not None and self._found_in(module)
        if has_peers():
            _while_alive(self._wrapped, nn.modules.module.register_module_module_registration_hook)
            if not found:
                register = nn.modules.module.register_module_forward_pre_hook
                self._hook = _while_alive(self._look, register)

    @property
    def wrapper(self) -> DistributedDataParallel | None:
        return self._wrapper()

    def stop(self) -> None:
        if self._hook:
            self._hook()
            self._hook = None

    def _look(self, module: nn.Module, _: Any) -> None:
        if not torch.compiler.is_compiling():
            self.saw_forward = True
            if self._found_in(module):
                self.stop()

    def _wrapped(self, parent: nn.Module, _: str, child: nn.Module | None) -> None:
        if not isinstance(parent, DistributedDataParallel) or child is None:
            return
        if not set(self.params()).isdisjoint(child.parameters()):
            self._wrapper = weakref.ref(parent)

    def _found_in(self, module: nn.Module) -> bool:
        for wrapper in wrappers_in(module):
            if not set(self.params()).isdisjoint(wrapper.parameters()):
                self._wrapper = weakref.ref(wrapper)
        return self.wrapper is not None


def _while_alive(method: Any, register: Callable[..., Any]) -> Callable[[], Any]:
    """Register a global hook that does not keep the method's object alive. Returns its remover."""
    weak = weakref.WeakMethod(method)
    handle = register(lambda *args: (alive := weak()) and alive(*args))
    return weakref.finalize(method.__self__, handle.remove)
