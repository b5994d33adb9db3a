"""The hook by which a notebook asks a result for its picture."""

from pkgutil import resolve_name

# A plug-in, found by name when a notebook asks: results work without it and its libraries.
_RENDERER = "bconv.notebook.views:to_html"


class Displayed:
    """A base for results that show themselves in a notebook, or as text without the `lab` extra."""

    def _repr_html_(self) -> str | None:
        try:
            return resolve_name(_RENDERER)(self)
        except ModuleNotFoundError:  # some views import more when they are called
            return None
