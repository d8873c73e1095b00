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
    """An optimizer is seldom given the wrapper, and parameters do not point to it. So it watches
    modules being called, until it sees the wrapper or is told to `stop`."""

    def __init__(self, params: Callable[[], Collection[Tensor]], module: nn.Module | None) -> None:
        self.params, self.saw_forward = params, False
        self._wrapper: Callable[[], DistributedDataParallel | None] = lambda: None
        self._hook: Callable[[], Any] | None = None
        if not (module is not None and self._found_in(module)) and has_peers():
            look = weakref.WeakMethod(self._look)
            hook = nn.modules.module.register_module_forward_pre_hook(
                lambda *call: (method := look()) and method(*call)
            )
            self._hook = weakref.finalize(self, hook.remove)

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

    def _found_in(self, module: nn.Module) -> bool:
        for wrapper in wrappers_in(module):
            if not set(self.params()).isdisjoint(wrapper.parameters()):
                self._wrapper = weakref.ref(wrapper)
        return self.wrapper is not None
