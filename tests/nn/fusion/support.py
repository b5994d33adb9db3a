"""Compares a fused model with the plain one, which runs in float64."""

import contextlib
from unittest import mock

import torch
from torch import Tensor, nn

import bconv
from bconv.ops.prepared import Prepared
from tests.nn.user_models import Pair
from tests.oracle import assert_close

# The first call finds a pair, and the later ones count on it.
CALLS = 3


def fuse(model):
    return bconv.fuse(model, verbose=False)


def block(forward, channels=4, size=3, **options):
    """A `Pair` with this `forward`."""
    return type("Block", (Pair,), {"forward": forward})(channels, size, **options)


def images(channels=4):
    return torch.randn(2, channels, 6, 6)


def results(model, *inputs):
    """Its outputs, then their gradients to the inputs and the parameters."""
    dtype = next(model.parameters()).dtype
    leaves = [x.to(dtype).detach().requires_grad_() for x in inputs]
    torch.manual_seed(1)
    outputs = model(*[x.clone() for x in leaves])
    outputs = [outputs] if isinstance(outputs, Tensor) else outputs
    outputs = [getattr(y, "logits", y) for y in outputs]
    if not any(y.requires_grad for y in outputs):
        return outputs
    loss = sum((y * torch.arange(y.numel()).view(y.shape).cos()).sum() for y in outputs)
    leaves += [p for p in model.parameters() if p.requires_grad]
    return [*outputs, *torch.autograd.grad(loss, leaves, allow_unused=True)]


def assert_same(fused, plain, *inputs, tolerance=1e-5):
    for _ in range(CALLS):
        expected = results(plain.double(), *inputs)
        for ours, theirs in zip(results(fused, *inputs), expected, strict=True):
            assert (ours is None) == (theirs is None)
            if ours is not None:
                assert type(ours) is Tensor
                assert_close(ours, theirs, tolerance)


@contextlib.contextmanager
def backward_passes():
    """Yields a list of what the kernels' backward passes computed."""
    passes, backward = [], Prepared.backward

    def noting(self, tensors, *rest):
        call = self.rebuild(tensors)
        kind = "pool" if len(tensors) == 1 else "conv" if call.weight_v is None else "pair"
        passes.append("residual pair" if getattr(call, "residual", False) else kind)
        return backward(self, tensors, *rest)

    with mock.patch.object(Prepared, "backward", noting):
        yield passes


def passes_of(model, *inputs):
    with backward_passes() as passes:
        results(model, *inputs)
    return passes


class Negated:
    def forward(self, x):
        return -super().forward(x)


class NegatedPair(Negated, Pair):
    pass


class NegatedConv(Negated, nn.Conv2d):
    pass


class NegatedPool(Negated, nn.MaxPool2d):
    pass


def taken_over(old, way, kind=None):
    """A module of a subclass, or of that kind, made from the old one's attributes."""
    kind = kind or next(each for each in Negated.__subclasses__() if issubclass(each, type(old)))
    new = kind.__new__(kind)
    new.__dict__ = vars(old) if way == "shared" else dict(vars(old))
    new.stride = (2, 2)
    return new
