"""Making Ctrl-C wait for a step's writes, so that the weights and the state stay a pair."""

from _signal import SIGINT, getsignal, signal  # type: ignore[import-not-found]
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def uninterrupted(function: Callable[..., T], *args: Any) -> T:
    """Call `function`, delaying a first Ctrl-C until it returns. A second takes effect at once.

    It uses `_signal` directly, as the enums of the module `signal` cost a fifth of a small step.
    """
    handler, waiting = getsignal(SIGINT), []  # type: ignore[var-annotated]
    if not callable(handler):
        return function(*args)
    swapped = True
    try:
        try:
            signal(SIGINT, lambda *got: handler(*waiting.pop()) if waiting else waiting.append(got))
        except ValueError:  # This is not the main thread, and no handler runs in it.
            swapped = False
        return function(*args)
    finally:
        if swapped:
            signal(SIGINT, handler)
        if waiting:
            handler(*waiting.pop())
