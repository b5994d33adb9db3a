"""Top examples and optimised inputs, on models whose receptive fields and optima are known."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bconv
from bconv import BConv2D, FCBilinear, decompose, visualise_filters
from bconv.circuits import visualisation
from tests.oracle import assert_close

# Each model's field, and the first pixel and the stride of its places.
FIELDS = {
    "one convolution": (lambda: [nn.Conv2d(3, 4, (3, 5))], (3, 5), 0, 1),
    "dilated": (lambda: [nn.Conv2d(3, 4, 3, padding=3, dilation=3)], (7, 7), -3, 1),
    "circular": (lambda: [nn.Conv2d(3, 4, 3, 1, 1, padding_mode="circular")], (3, 3), -1, 1),
    "pooled": (
        lambda: [
            *(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True)),
            *(nn.MaxPool2d(3, 2, 1), BConv2D(4, 4, 3, padding=1, residual=True, gate="silu")),
        ],
        (9, 9),
        -4,
        2,
    ),
    "patches": (lambda: [nn.Conv2d(3, 4, 4, 4)], (4, 4), 0, 4),
}


def last(model):
    return str(len(model) - 1)


@pytest.mark.parametrize("name", FIELDS)
def test_examples_are_the_extremes_cropped_to_the_field(name):
    layers, size, first, stride = FIELDS[name]
    model, x = nn.Sequential(*layers()).eval(), torch.randn(12, 3, 16, 20)
    found, y = visualise_filters(model, last(model), x, top=4, steps=0), model(x).detach()
    assert found.examples.shape == (4, 2, 4, 3, *size) and found.optimised is None
    padded = F.pad(x, [9] * 4, value=torch.nan)
    for side, sign in enumerate((1, -1)):
        scores, samples = (sign * y).amax((2, 3)).T.topk(4)
        assert_close(found.activations[:, side], sign * scores)
        assert torch.equal(found.samples[:, side], samples)
        for channel, rank in torch.cartesian_prod(torch.arange(4), torch.arange(4)).tolist():
            sample = samples[channel, rank]
            place = divmod(int((sign * y[sample, channel]).argmax()), y.shape[3])
            top, left = (first + stride * index for index in place)
            assert found.corners[channel, side, rank].tolist() == [top, left]
            crop = padded[sample, :, top + 9 :, left + 9 :][:, : size[0], : size[1]]
            torch.testing.assert_close(found.examples[channel, side, rank], crop, equal_nan=True)


def test_a_crop_alone_gives_an_eigenfilters_activation():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.MaxPool2d(2), BConv2D(4, 4, 3, bias=True))
    spectrum = decompose(model[2], torch.randn(2, 4), top=2)
    found = visualise_filters(model, "2", torch.randn(20, 3, 16, 16), spectrum, top=2, steps=20)
    assert found.labels[3] == f"direction 1, filter 1, λ = {spectrum.eigenvalues[1, 1]:+.3g}"
    for i in range(4):
        crops = torch.cat([found.examples[i].flatten(0, 1), found.optimised[i]])
        expected = torch.cat([found.activations[i].flatten(), found.optimised_activations[i]])
        assert_close(spectrum.activations(model[:2](crops)).flatten(1)[:, i], expected)
    made, real = found.optimised_activations, found.activations[:, :, 0]
    assert (made[:, 0] > real[:, 0]).all() and (made[:, 1] < real[:, 1]).all()
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_linear_filters_optimum_follows_the_datas_covariance():
    """It is a multiple of Σw, ten standard deviations out."""
    model, noise = nn.Sequential(nn.Conv2d(2, 3, 12)), torch.randn(4000, 2, 12, 12)
    x = 500 + noise + noise.roll(1, 3) + noise[:, :1] / 2
    state = torch.get_rng_state()
    with torch.inference_mode():
        found = visualise_filters(model, "0", x, [2, 0], steps=30)
    assert torch.equal(torch.get_rng_state(), state)
    weights = model[0].weight[[2, 0]].flatten(1)
    patterns = weights @ x.flatten(1).T.cov()
    change = 10 * patterns / (patterns * weights).sum(1, keepdim=True).sqrt()
    # The rest is the sampling error of that covariance, about √(288 / 4000).
    assert_close((found.optimised - x.mean(0)).flatten(2), torch.stack([change, -change], 1), 0.3)
    assert_close(
        found.optimised_activations.diff().flatten(), -20 * model(x).std(0)[[2, 0], 0, 0], 0.03
    )
    assert found.labels == ["channel 2", "channel 0"]


def test_a_relu_that_the_mean_image_closes():
    model, x = nn.Sequential(nn.Conv2d(1, 2, 5), nn.ReLU()), torch.randn(200, 1, 7, 7)
    model[0].bias.data.fill_(-1)
    found = visualise_filters(model, "1", x, steps=20)
    assert (found.optimised_activations[:, 0] > found.activations[:, 0, 0]).all()


def test_batches_change_nothing(monkeypatch):
    model, x = (
        nn.Sequential(nn.Conv2d(3, 2, 3), nn.ReLU()).double(),
        torch.rand(9, 3, 6, 6).double(),
    )
    whole = visualise_filters(model, "1", x, top=4, steps=3)
    monkeypatch.setattr(visualisation, "PIXELS_PER_PASS", 3 * 36)
    parts = visualise_filters(model, "1", iter([x[:0], x[:2], x[2:]]), top=4, steps=3)
    for name in ("examples", "samples", "optimised", "limits"):
        torch.testing.assert_close(getattr(parts, name), getattr(whole, name))
    assert whole.optimised.min() >= x.min() and whole.optimised.max() <= x.max()


def test_an_agents_frames():
    agent, frames = bconv.Bimpala(3, 4, 8), torch.randint(256, (4, 64, 64, 3), dtype=torch.uint8)
    spectrum = decompose(agent.conv_seqs[0].res_block1, top=1)[0]
    found = visualise_filters(agent, "conv_seqs.0.res_block1", frames, spectrum, top=9, steps=2)
    assert found.examples.shape == (1, 2, 4, 3, 13, 13)
    assert found.optimised.min() >= 0 and 128 < found.optimised.max() <= 255


def test_dense_layers_see_the_whole_image():
    model, x = nn.Sequential(nn.Flatten(), FCBilinear(30, 4)), torch.randn(8, 5, 6)
    found = visualise_filters(model, "1", x, decompose(model[1])[0], top=1, steps=2)
    assert torch.equal(found.examples[:, :, :, 0], x[found.samples])
    with pytest.raises(ValueError, match="leave size out"):
        visualise_filters(model, "1", x, size=3)


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mlp = nn.Conv2d(3, 6, 4, 4), FCBilinear(6, 5)

    def forward(self, x):
        tokens = self.embed(x).flatten(2).mT
        return self.mlp(torch.cat([tokens, torch.ones_like(tokens[:, :1])], 1))


def test_a_tokens_field_is_its_patch():
    model, x = Tokens(), torch.randn(5, 3, 12, 16)
    found = visualise_filters(model, "mlp", x, [3], top=2, steps=2)
    assert_close(model(found.examples[0, 0])[:, 0, 3], found.activations[0, 0])
    assert_close(model(found.optimised[0])[:, 0, 3], found.optimised_activations[0])
    found = visualise_filters(model, "mlp", x, decompose(model.mlp)[:2], top=2, steps=0)
    assert found.examples.shape == (4, 2, 2, 3, 4, 4)


class ChannelsLast(nn.Module):
    def forward(self, x):
        return x.movedim(1, 3)


def test_channels_are_found_on_either_axis():
    model, x = nn.Sequential(nn.Conv2d(3, 6, 3), ChannelsLast()), torch.randn(4, 3, 8, 8)
    first, second = (visualise_filters(model, name, x, [5, 1], steps=0) for name in "01")
    assert torch.equal(first.examples, second.examples)


def test_size_crops_a_model_that_sees_everything():
    model = nn.Sequential(nn.GroupNorm(1, 1), nn.AvgPool2d(2))
    x = torch.zeros(1, 1, 16, 16)
    x[0, 0, 10:12, 4:6] = 1
    assert visualise_filters(model, "1", x, steps=0).examples.shape[-2:] == (16, 16)
    found = visualise_filters(model, "1", x, steps=1, size=4)
    assert torch.equal(found.examples[0, 0, 0, 0], F.pad(torch.ones(2, 2), [1] * 4))


class Picky(nn.Module):
    def __init__(self, convert):
        super().__init__()
        self.convert, self.conv, self.unused = convert, nn.Conv2d(3, 2, 3), nn.ReLU()

    def forward(self, x):
        return self.conv(self.convert(x))


class Centred(nn.Module):
    """Keeps a running mean, even in evaluation mode."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, x):
        centred = x - self.mean
        self.mean.lerp_(x.detach().mean(), 0.01)
        return centred


def test_running_statistics_keep_no_nan():
    model = Picky(Centred())
    found = visualise_filters(model, "conv", torch.randn(2, 3, 8, 8), steps=1)
    assert found.examples.shape[-2:] == (3, 3) and model.convert.mean.isfinite()


@pytest.mark.parametrize(("size", "side"), [(None, 8), (3, 3)])
def test_a_model_that_asserts_its_inputs_range(size, side):
    def checked(x):
        assert x.min() >= 1
        return x

    model, x = Picky(checked), 1 + torch.rand(2, 3, 8, 8)
    found = visualise_filters(model, "conv", x, top=1, steps=1, size=size)
    assert found.examples.shape[-2:] == (side, side)
    assert_close(found.activations[:, 0, 0], model(x).detach().amax((0, 2, 3)))


def test_errors():
    model, x = Picky(lambda x: x), torch.randn(2, 3, 8, 8)
    for arguments, options, error, message in [
        (("nope", x), {}, ValueError, "no module named 'nope'.*'conv'"),
        (("unused", x), {}, ValueError, "did not call its module 'unused'"),
        (("conv", x[:0]), {}, ValueError, "at least one image"),
        (("conv", x.flatten(1)), {}, ValueError, "data must be images"),
        (("conv", x.numpy()), {}, TypeError, "got ndarray"),
        (("conv", [x, x[..., 1:]]), {}, ValueError, "of one shape"),
        (("conv", x / 0), {}, ValueError, "data must be finite"),
        (("conv", x, [2]), {}, IndexError, "filters must be from 0 to 1"),
        (("conv", x, []), {}, ValueError, "at least one filter"),
        (("conv", x, decompose(BConv2D(2, 2, 3))), {}, ValueError, "the input of 'conv' must be"),
        (("conv", x), {"top": 0}, ValueError, "top must be a whole number"),
        (("conv", x), {"top": 10_000, "size": 10_000}, MemoryError, "fewer filters"),
    ]:
        with pytest.raises(error, match=message):
            visualise_filters(model, *arguments, **options)
    assert not model.conv._forward_hooks and not model.conv._forward_pre_hooks
    with pytest.raises(ValueError, match="training mode"):
        visualise_filters(nn.Sequential(nn.BatchNorm2d(3)), "0", x)
    with pytest.raises(ValueError, match="steps=0"):
        visualise_filters(Picky(torch.Tensor.detach), "conv", x)
    by_dtype = Picky(lambda x: x if x.is_floating_point() else x / 255)
    with pytest.raises(TypeError, match="its answers differ"):
        visualise_filters(by_dtype, "conv", (x.abs() * 50).byte())


def test_the_masks_example(tmp_path, monkeypatch, capsys):
    example = Path(__file__).parents[2] / "examples" / "digit_masks.py"
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path), "--steps", "200", "--seeds", "1"])
    runpy.run_path(str(example), run_name="__main__")
    rows = re.findall(r"^(\w+, [\d.]+): ([\d.]+)% \S+ ([\d.]+)%", capsys.readouterr().out, re.M)
    accuracy, fooled = ({row[0]: float(row[i]) for row in rows} for i in (1, 2))
    assert accuracy["mask, 0"] > 85
    assert fooled["mask, 0.3"] > 3 * fooled["shuffled, 0.3"]
    assert (tmp_path / "filters-masks.png").exists()
