"""Running one kernel on a back end, with no compiler in between."""

from importlib import import_module

import numpy as np
import pytest
import torch

from gradtx_kernels.backend import Operands
from gradtx_kernels.kernel import Kernel, Step, name_of
from tests.conftest import BACKENDS

compiling = pytest.mark.parametrize("backend", BACKENDS[1:], indirect=True)


def module(backend):
    return import_module(f"gradtx_kernels.{backend}_backend")


def frame_for(backend, tensors, numbers=(), workspace=0):
    """A frame with the tensors from entry 2 on, then the numbers. None has the address 0."""
    table = 2 + len(tensors)
    head = table + len(numbers)
    frame = module(backend).frame(head, head + workspace, torch.empty(0).device)
    frame.head[2:table] = [0 if x is None else x.data_ptr() for x in tensors]
    frame.head[table:].view(np.float64)[:] = numbers
    frame.upload()
    return frame


class Steps(list):
    def __call__(self, op, *args, attr=None, length=None):
        """Adds a step, and gives its number."""
        self.append(Step(op, args, attr, length))
        return len(self) - 1

    def kernel(self, dtypes, stores=(), measures=(), guard=None):
        names = tuple(map(name_of, dtypes))
        wide = "float64" if "float64" in names else "float32"
        return Kernel(tuple(self), tuple(stores), tuple(measures), names, wide, guard)


def run(backend, kernel, leaves, scalars=None):
    """`leaves` and `scalars` have a row for each leaf. Gives (measures, leaves, 3) statistics.

    A column is passed as its storage and an offset. One that is None gets an offset too.
    """
    count, measures = len(leaves), len(kernel.measures)
    flat = [x for row in leaves for x in row]
    bases = [None if x is None else x.as_strided((1,), (1,), 0) if len(x) else x for x in flat]
    offsets = np.array([1 << 40 if x is None else x.storage_offset() for x in flat])
    sizes = np.array([next(len(x) for x in row if x is not None) for row in leaves])
    numbers = np.array([] if scalars is None else scalars).ravel()
    blocks = -(-sizes // module(backend).block(kernel))
    head, results = 2 + len(flat) + len(numbers), 3 * measures * count
    every = np.tile(blocks, measures)
    partials = (head + results + 3 * (every.cumsum() - every)).reshape(measures, count)
    frame = frame_for(backend, bases, numbers, results + 3 * int(every.sum()))
    operands = Operands(
        sizes,
        2 + np.arange(len(flat)).reshape(count, -1),
        offsets.reshape(count, -1),
        2 + len(flat) + np.arange(len(numbers)).reshape(count, -1),
        partials.T,
    )
    module(backend).elementwise(kernel, operands, frame)()
    words = head + np.arange(results).reshape(measures, count, 3)
    for (_, ord), first, into in zip(kernel.measures, partials, words, strict=True):
        module(backend).fold(ord, np.column_stack([first, blocks, into]), frame)()
    return frame.memory[head : head + results].view(measures, count, 3)


EXACT = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "neg": torch.neg,
    "abs": torch.abs,
    "floor": torch.floor,
    "detach": torch.detach,
    "lt": lambda a, b: (a < b).to(a.dtype),
    "le": lambda a, b: (a <= b).to(a.dtype),
    "eq": lambda a, b: (a == b).to(a.dtype),
    "where": lambda a, b: torch.where(a != 0, b, a),
    "round_float16": lambda a: a.float().half().to(a.dtype),
    "round_bfloat16": lambda a: a.float().bfloat16().to(a.dtype),
    "round_float32": lambda a: a.float().to(a.dtype),
}
ROUNDED = {op: getattr(torch, op) for op in ("sqrt", "exp", "log", "pow", "tanh", "sigmoid", "cos")}
_ARGS = dict.fromkeys(["add", "sub", "mul", "div", "lt", "le", "eq", "pow"], (0, 1))
_ARGS["where"] = (0, 1, 0)


def every_operation(steps, length=None):
    """Adds each operation on the steps 0 and 1."""
    return [steps(op, *_ARGS.get(op, (0,)), length=length) for op in EXACT | ROUNDED]


def hard_pairs(dtype):
    """All pairs of special values, ordinary ones, and powers whose logarithm is large."""
    info = torch.finfo(dtype)
    special = [0, 1e-9, 0.3, 0.5, 1, 2, 2.5, 3, 50, info.tiny / 8, info.max, torch.inf, torch.nan]
    special = torch.tensor(special, dtype=dtype)
    special = torch.cat([special, -special])
    bases = torch.cat([torch.rand(200, dtype=dtype) * 2, 1 - torch.rand(100, dtype=dtype) / 1e3])
    exponents = (torch.rand_like(bases) * 2 - 1) * np.log(info.max) / bases.log()
    pairs = [torch.cartesian_prod(special, special).T, torch.randn(2, 300, dtype=dtype) * 3]
    return torch.cat([*pairs, torch.stack([bases, exponents])], 1).contiguous()


def check_every_operation(a, b, results):
    info = torch.finfo(a.dtype)
    for (op, function), result in zip((EXACT | ROUNDED).items(), results, strict=True):
        expected = function(*(a.double(), b.double())[: 1 + (op in _ARGS)]).to(a.dtype)
        rtol, atol = (0, 0) if op in EXACT else (4 * info.eps, info.tiny)
        torch.testing.assert_close(
            result, expected, rtol=rtol, atol=atol, equal_nan=True, msg=f"{op}: {{}}".format
        )
        zero = (expected == 0) & (result == 0)
        assert torch.equal(result[zero].signbit(), expected[zero].signbit()), op
