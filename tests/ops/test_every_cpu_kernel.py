"""One small call of each C++ kernel: quick enough for scripts/check-old-cpu.sh to emulate."""

import pytest
import torch

from bconv import bconv2d
from bconv.ops import bilinear_linear, conv_pool_stem
from bconv.ops.cpu import conv, schedule
from bconv.ops.pool import max_pool2d
from tests.oracle import assert_matches, two_convs

F = torch.nn.functional


@pytest.mark.parametrize(("direct", "chunked"), [(True, False), (False, False), (False, True)])
def test_convolutions(cpu_kernels, monkeypatch, direct, chunked):
    def first_of_kind(task):
        plans = list(schedule.candidate_schedules(task))
        return next(p for p in plans if (p.direct, p.chunk.rows > 0) == (direct, chunked))

    monkeypatch.setattr(conv, "choose_schedule", first_of_kind)
    tensors = [torch.randn(2, 5, 9, 8), *torch.randn(2, 5, 5, 3, 3), *torch.randn(2, 5)]
    assert_matches(bconv2d, two_convs, tensors, padding=1, residual=True)


def test_small_groups(cpu_kernels):
    tensors = [torch.randn(2, 10, 9, 8), *torch.randn(2, 10, 2, 3, 3), *torch.randn(2, 10)]
    assert_matches(bconv2d, two_convs, tensors, padding=1, groups=5, gate="silu")


def test_linear(cpu_kernels):
    tensors = [torch.randn(7, 9), *torch.randn(2, 5, 9)]
    assert_matches(bilinear_linear, lambda x, u, v: F.linear(x, u) * F.linear(x, v), tensors)


def test_pool(cpu_kernels):
    pools = [lambda x, pool=pool: pool(x, 7, 2, 3) for pool in (max_pool2d, F.max_pool2d)]
    assert_matches(*pools, [torch.randn(2, 5, 9, 8)])


def test_stem(cpu_kernels):
    frames = torch.randint(256, (2, 9, 8, 3), dtype=torch.uint8)

    def plain(weight, bias):
        images = frames.permute(0, 3, 1, 2).double() / 255
        return F.max_pool2d(F.conv2d(images, weight, bias, padding=1), 3, 2, 1)

    tensors = [torch.randn(5, 3, 3, 3), torch.randn(5)]
    assert_matches(lambda *each: conv_pool_stem(frames, *each, 3, 2, 1), plain, tensors)
