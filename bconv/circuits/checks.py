"""Refuses the models and inputs that attribution and patching cannot take."""

import difflib
from typing import Any

from torch import Tensor, nn

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
DROPOUTS += (nn.AlphaDropout, nn.FeatureAlphaDropout)  # type: ignore[assignment]
# What a model that takes only the whole batch may raise on a part of it.
WHOLE_BATCH_ERRORS = (RuntimeError, AssertionError, IndexError, ValueError)
# An error lists this many names at most. A language model has hundreds of layers.
MOST_LISTED = 30


def check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module; got {type(model).__name__}")
    for name, module in model.named_modules():
        label = f"{name or 'the model'} ({type(module).__name__})"
        is_batch_norm = isinstance(module, BATCH_NORMS)
        if is_batch_norm and module.running_mean is None:
            raise ValueError(
                f"{label} has no running statistics, so each sample's output depends on the "
                "others in its batch; it needs track_running_stats=True"
            )
        if module.training and (is_batch_norm or (isinstance(module, DROPOUTS) and module.p > 0)):
            raise ValueError(f"{label} is in training mode; call model.eval() first")


def check_operation(name: str, args: Any, module: str) -> None:
    """For dropout and batch norms that are called as functions."""
    draws = name == "bernoulli" or (name == "native_dropout" and args[2] is not False)
    if draws or (name.endswith("batch_norm") and args[3] is not None and args[5] is True):
        what = "dropout" if draws else "a batch norm"
        raise ValueError(
            f"{module or 'the model'} runs {what} in training mode; call model.eval() first"
        )


def check_batch(name: str, x: Any) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor of shape [N, ...]; got {type(x).__name__}")
    if x.dim() == 0 or len(x) == 0:
        raise ValueError(
            f"{name} must have shape [N, ...] with N of 1 or more; got {list(x.shape)}"
        )
    if x.is_complex():
        raise TypeError(f"{name} must be real; got {x.dtype}")


def unknown_name(kind: str, name: Any, names: Any) -> str:
    if len(names) > MOST_LISTED:
        nearest = ", ".join(map(repr, difflib.get_close_matches(str(name), names, 5, cutoff=0)))
        listed = f"{len(names)}, of which the nearest are {nearest}"
    else:
        listed = ", ".join(map(repr, names)) or "none"
    return f"the model computed no {kind} named {name!r}; it has {listed}"
