"""Inputs, float64 references and comparisons for the launchers' tests."""

import dataclasses
from dataclasses import dataclass

import bconv_kernels as kernels
import torch
import torch.nn.functional as F
from torch import Tensor

from tests.oracle import GATES

CHANNELS_LAST = torch.channels_last
# Relative RMS error. The halves allow eight roundings' worth: 2^-(mantissa bits + 1) / √3 each.
TOLERANCE = {
    torch.float32: 2e-6,
    torch.float16: 8 * 2**-11 / 3**0.5,
    torch.bfloat16: 8 * 2**-8 / 3**0.5,
}


def normal(*shape, dtype=torch.float32):
    """The same values with a GPU as without."""
    return torch.randn(shape, device="cpu").to(torch.get_default_device(), dtype)


def blank(shape, dtype, memory_format=torch.contiguous_format):
    """Filled with what no kernel should leave behind."""
    filler = float("nan") if dtype.is_floating_point else 255
    return torch.full(shape, filler, dtype=dtype).to(memory_format=memory_format)


def exact(tensor):
    return tensor.detach().double()


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    return ((exact(actual) - expected).norm() / expected.norm()).item()


def assert_close(actual, expected, tolerance):
    for name, value in actual.items():
        error = relative_error(value, expected[name])
        assert error <= tolerance, f"{name}: relative RMS error {error:.3g}"


@dataclass
class Layer:
    """A convolution's arguments and the gradient of its output."""

    problem: kernels.Problem
    x: Tensor
    weights: list[Tensor]
    biases: list[Tensor | None]
    grad: Tensor

    def candidates(self):
        return {candidate.name: candidate for candidate in kernels.conv_candidates(self.problem)}

    def run(self, name, memory_format=CHANNELS_LAST, wanted=("x", "weights", "biases")):
        """The named candidate's outputs and the wanted gradients."""
        p, candidate = self.problem, self.candidates()[name]
        stacked = p.branches * p.out_channels
        out = blank(self.grad.shape, p.dtype, memory_format)
        saved = 0 if p.activation.is_identity else stacked
        branches = blank((p.batch, saved, *p.out_size), p.dtype, CHANNELS_LAST)
        candidate.forward(self.x, self.weights, self.biases, out, branches)
        buffers = {
            "x": blank(self.x.shape, p.dtype, memory_format),
            "weights": blank((stacked, *self.weights[0].shape[1:]), p.dtype),
            "biases": blank((stacked,), p.dtype),
        }
        if wanted:
            gradients = [buffers["x"] if "x" in wanted else None] + [
                buffers[key].chunk(p.branches) if key in wanted else [None] * p.branches
                for key in ("weights", "biases")
            ]
            candidate.backward(self.grad, self.x, self.weights, branches, *gradients)
        results = {"out": out, "branches": branches} if saved else {"out": out}
        return results | {key: buffers[key] for key in wanted}

    def activate(self, branches):
        gate = self.problem.gate or ("none" if len(branches) == 2 else "relu")
        opened = GATES[None if gate == "none" else gate](branches[0])
        return opened * branches[1] if len(branches) == 2 else opened

    def reference(self):
        p = self.problem
        x = exact(self.x).requires_grad_()
        weights = torch.cat([exact(weight) for weight in self.weights]).requires_grad_()
        zeros = torch.zeros(p.out_channels, dtype=torch.float64)
        biases = torch.cat([zeros if b is None else exact(b) for b in self.biases]).requires_grad_()
        sums = [
            F.conv2d(x, weight, bias, p.stride, p.padding, p.dilation, p.groups)
            for weight, bias in zip(
                weights.chunk(p.branches), biases.chunk(p.branches), strict=True
            )
        ]
        out = self.activate(sums)
        out = out + x if p.residual else out
        out.backward(exact(self.grad))
        gradients = {"x": x.grad, "weights": weights.grad, "biases": biases.grad}
        return {"out": out.detach(), "branches": torch.cat(sums, 1).detach(), **gradients}


def random_layer(
    shape,
    out_channels,
    kernel,
    *,
    biased=(True, True),
    dtype=torch.float32,
    tf32=False,
    memory_format=CHANNELS_LAST,
    **geometry,
):
    """A layer with one branch for each entry of `biased`."""
    x = normal(*shape, dtype=dtype).contiguous(memory_format=memory_format)
    patch = (shape[1] // geometry.get("groups", 1), *kernel)
    scale = torch.Size(patch).numel() ** -0.5
    weights = [normal(out_channels, *patch, dtype=dtype) * scale for _ in biased]
    biases = [normal(out_channels, dtype=dtype) if wanted else None for wanted in biased]
    problem = kernels.conv_problem(x, weights, **geometry)
    problem = dataclasses.replace(problem, tf32=tf32)
    grad = normal(shape[0], out_channels, *problem.out_size, dtype=dtype)
    return Layer(problem, x, weights, biases, grad.contiguous(memory_format=memory_format))
