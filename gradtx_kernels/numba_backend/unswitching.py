"""Loop unswitching: a copy of a loop for each outcome of a test that holds for a whole block.

Such tests are whether a step is skipped, and which of a rule's traces a leaf takes. LLVM leaves
them as selects, and so computes both sides for every element.
"""

from collections.abc import Callable

from gradtx_kernels.kernel import Kernel, Step
from gradtx_kernels.source import needed, nested, varying

# Each copy takes time to compile, so it must save this many steps, and tests nest only this deep.
_LEAST_SAVED, _DEEPEST = 3, 2


def unswitched(
    kernel: Kernel, loop: Callable[[Kernel], list[str]], depth: int = _DEEPEST
) -> list[str]:
    """The lines of `loop(kernel)`, under an `if` for the tests that save the most."""
    work, moving = _work(kernel), varying(kernel)
    tests = sorted({step.args[0] for step in work if step.op == "where"} - moving)
    sides = {test: (_taking(kernel, test, 1), _taking(kernel, test, 2)) for test in tests}
    saved = {test: len(work) - max(len(_work(x)) for x in pair) for test, pair in sides.items()}
    test = max(tests, key=saved.__getitem__, default=None)
    if test is None or not depth or saved[test] < _LEAST_SAVED:
        return loop(kernel)
    passed, failed = (unswitched(side, loop, depth - 1) for side in sides[test])
    return nested(f"if v{test} != 0:", passed) + nested("else:", failed)


def _taking(kernel: Kernel, test: int, side: int) -> Kernel:
    """The kernel in which every "where" on this test is a copy of its argument `side`."""
    steps = (
        Step("detach", (x.args[side],)) if x.op == "where" and x.args[0] == test else x
        for x in kernel.steps
    )
    return kernel._replace(steps=tuple(steps))


def _work(kernel: Kernel) -> list[Step]:
    """The steps that cost something for each element."""
    roots = [i for i, _ in (*kernel.stores, *kernel.measures)]
    steps = (kernel.steps[i] for i in needed(kernel.steps, roots, varying(kernel).__contains__))
    return [step for step in steps if step.op != "detach"]
