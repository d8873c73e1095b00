"""Adding the shared arguments to each public docstring, which describes only its own."""

import inspect
import re
import textwrap
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from gradtx.manual.shared import SHARED

_STARS: dict[Any, str] = {
    inspect.Parameter.VAR_POSITIONAL: "*",
    inspect.Parameter.VAR_KEYWORD: "**",
}


def describe_arguments(modules: Iterable[ModuleType]) -> None:
    """Complete the `Args` of their public functions, classes and methods."""
    things = {id(x): x for m in modules for name in m.__all__ if callable(x := getattr(m, name))}
    for thing in things.values():
        members = vars(thing).items() if inspect.isclass(thing) else ()
        for x in thing, *(x for name, x in members if name[0] != "_" and inspect.isfunction(x)):
            if (inspect.isfunction(x) or inspect.isclass(x)) and x.__module__.startswith("gradtx"):
                x.__doc__ = x.__doc__ and _completed(x)


def _completed(thing: Any) -> str:
    paragraphs = inspect.cleandoc(thing.__doc__).split("\n\n")
    at = next(
        (i for i, x in enumerate(paragraphs) if x.startswith(("Args:", ">>>"))), len(paragraphs)
    )
    own = paragraphs.pop(at) if "".join(paragraphs[at:]).startswith("Args:") else ""
    entries = {
        m[1]: m[0] for m in re.finditer(r"^    \**(\w+):.*(\n        .*)*", own, re.MULTILINE)
    }
    lines = []
    for name, argument in inspect.signature(thing).parameters.items():
        if name in entries:
            lines.append(entries[name])
        elif name in SHARED and "Attributes:" not in thing.__doc__:
            stars = _STARS.get(argument.kind, "")
            text = f"    {stars}{name}: {SHARED[name]}"
            lines.append(
                text if len(text) < 96 else textwrap.fill(text, 96, subsequent_indent=" " * 8)
            )
    if lines:
        paragraphs.insert(at, "\n".join(["Args:", *lines]))
    return "\n\n".join(paragraphs)
