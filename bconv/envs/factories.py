"""Converts between a user's environment or agent and its name, `module:attribute`.

Importing runs code, so only a name that the user gives is imported, and never one from a file.
"""

import importlib
import re
from typing import Any


def name_of(given: Any) -> str:
    """A string as it is; `module:name` for a function, a class or an instance of one."""
    if isinstance(given, str):
        return given
    factory = getattr(given, "func", given)  # of a functools.partial
    named = factory if hasattr(factory, "__qualname__") else type(factory)
    return f"{named.__module__}:{named.__name__}"


def label_of(name: str) -> str:
    """The name without its module, fit to name a folder."""
    return re.sub(r"[^\w.]+", "-", name.rpartition(":")[2]).strip("-.") or "unnamed"


def import_attribute(argument: str, name: str) -> Any:
    """Imports `module:attribute`; None if the module lacks it. An error names `argument`."""
    module, _, attribute = name.partition(":")
    try:
        return getattr(importlib.import_module(module), attribute, None)
    except Exception as error:  # importing runs the user's code
        raise ValueError(f"{argument} {name!r} could not be imported: {error!r}") from error
