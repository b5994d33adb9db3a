"""Holds `fuse`, which speeds up a model and leaves its code alone."""

import textwrap

from torch import nn

from bconv.nn.fusion.copying import Model, copy_of
from bconv.nn.fusion.methods import install
from bconv.nn.fusion.survey import Finding, findings, may_have_old_keys

__all__ = ["fuse"]

_MOST_NAMES = 12


def fuse(model: Model, *, verbose: bool = True) -> Model:
    """A copy of `model` whose `nn.Conv2d` and `nn.MaxPool2d` layers run on bconv's kernels.

    The copy runs the model's own code, and has the same classes, attributes, hooks and `state_dict`
    keys. Only its speed and its rounding differ. A call that PyTorch does faster stays there, and
    `x + a(x) * b(x)` runs as one layer.

    Args:
        model: any module. It is left as it is.
        verbose: print what was sped up, and why the rest was left.

    Returns:
        The copy. It has its own parameters, so make the optimiser afterwards.

    Example:
        >>> model = nn.Sequential(nn.Conv2d(3, 32, 7), nn.Tanh(), nn.MaxPool2d(3, 2))
        >>> fast, x = bconv.fuse(model, verbose=False), torch.randn(2, 3, 32, 32)
        >>> torch.allclose(fast(x), model(x), atol=1e-4)
        True
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module; got {type(model).__name__}")
    model = copy_of(model)
    paths: dict[Finding, list[str]] = {}
    for path, module in model.named_modules():
        methods = ["load"] if may_have_old_keys(module) else []
        for finding in findings(module):
            paths.setdefault(finding, []).append(path or "the model")
            if finding.method and finding.method not in methods:
                methods.append(finding.method)
        if methods:
            install(module, methods)
    if verbose:
        print(_listing(paths))
    return model


def _listing(paths: dict[Finding, list[str]]) -> str:
    def section(title: str, is_sped_up: bool) -> list[str]:
        lines = [
            textwrap.fill(
                f"{finding.remark}: {_first_of(names)}",
                100,
                initial_indent="  ",
                subsequent_indent="    ",
                break_long_words=False,
            )
            for finding, names in paths.items()
            if bool(finding.method) == is_sped_up
        ]
        return [title, *lines] if lines else []

    faster = section("On bconv's kernels, at the sizes where they are faster:", True)
    nothing = "Nothing is sped up: there is no nn.Conv2d or nn.MaxPool2d that the kernels take."
    return "\n".join([*(faster or [nothing]), *section("Left to PyTorch:", False)])


def _first_of(names: list[str]) -> str:
    more = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {more} more" if more > 0 else "")
