"""Gives the site the docstrings that `help` shows, which gradtx completes as it is imported."""

import inspect
import re
from functools import reduce
from importlib import import_module

import griffe


class AsImported(griffe.Extension):
    def on_instance(self, *, obj, **_):
        if obj.docstring and (obj.is_function or obj.is_class) and "._" not in obj.path:
            names = obj.path.removeprefix(obj.module.path + ".").split(".")
            text = inspect.getdoc(reduce(getattr, names, import_module(obj.module.path)))
            obj.docstring.value = re.sub(
                r"^>>>.*(\n.+)*", "```pycon\n\\g<0>\n```", text, flags=re.M
            )
