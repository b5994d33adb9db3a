"""Models in plain PyTorch, in the styles of the networks that users bring. None imports bconv.

`MODELS[name]()` gives a small model and a tuple of inputs for it.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical


class Pair(nn.Module):
    """`a(x) * b(x)`. The options go to both convolutions."""

    def __init__(self, channels=16, size=7, **options):
        super().__init__()
        options = {"padding": size // 2} | options
        self.a = nn.Conv2d(channels, channels, size, **options)
        self.b = nn.Conv2d(channels, channels, size, **options)

    def forward(self, x):
        return self.a(x) * self.b(x)


class ResidualPair(Pair):
    def forward(self, x):
        return x + self.a(x) * self.b(x)


class BimpalaBlock(nn.Module):
    def __init__(self, channels, size, late_biases):
        super().__init__()
        self.conv0 = nn.Conv2d(channels, channels, size, padding=size // 2, bias=False)
        self.conv1 = nn.Conv2d(channels, channels, size, padding=size // 2, bias=False)
        self.late_biases = late_biases
        if late_biases:
            self.b0, self.b1 = map(nn.Parameter, torch.randn(2, channels, 1, 1) / 4)

    def forward(self, x):
        assert x.shape[1] == self.conv0.in_channels
        skip = x
        if self.late_biases:
            x = (self.conv0(x) + self.b0) * (self.conv1(x) + self.b1)
        else:
            x = self.conv0(x) * self.conv1(x)
        return x + skip


class BimpalaStage(nn.Module):
    def __init__(self, inputs, channels, size, late_biases):
        super().__init__()
        self.conv = nn.Conv2d(inputs, channels, size, padding=size // 2) if inputs else None
        self.max_pool2d = nn.MaxPool2d(kernel_size=size, stride=2, padding=size // 2)
        self.res_block0 = BimpalaBlock(channels, size, late_biases)
        self.res_block1 = BimpalaBlock(channels, size, late_biases)

    def forward(self, x):
        if self.conv is not None:
            x = self.conv(x)
        return self.res_block1(self.res_block0(self.max_pool2d(x)))


class PaperBimpala(nn.Module):
    """The published agent: frames [N, side, side, 3] of 0-255 to a `Categorical` and values."""

    def __init__(self, size=7, width=32, hidden=256, side=64):
        super().__init__()
        self.conv = nn.Conv2d(3, width, size, padding=size // 2)
        self.conv_seqs = nn.ModuleList(BimpalaStage(None, width, size, False) for _ in range(3))
        self.hidden_fc1 = nn.Linear(width * (side // 8) ** 2, hidden, bias=False)
        self.hidden_fc2 = nn.Linear(width * (side // 8) ** 2, hidden, bias=False)
        self.logits_fc, self.value_fc = nn.Linear(hidden, 15), nn.Linear(hidden, 1)

    def features(self, x):
        x = self.conv(x)
        for stage in self.conv_seqs:
            x = stage(x)
        x = torch.flatten(x, start_dim=1)
        return self.hidden_fc1(x) * self.hidden_fc2(x)

    def forward(self, obs):
        assert obs.ndim == 4
        assert obs.max() <= 255
        x = self.features((obs / 255.0).permute(0, 3, 1, 2))
        return Categorical(logits=self.logits_fc(x)), self.value_fc(x)


class BiasedBimpala(PaperBimpala):
    """The paper's other form: a convolution opens each stage, and biases are added afterwards."""

    def __init__(self, size=3, widths=(16, 32, 32), hidden=256, side=64):
        super().__init__(size, widths[-1], hidden, side)
        self.conv = nn.Identity()
        self.conv_seqs = nn.ModuleList(
            BimpalaStage(inputs, width, size, True)
            for inputs, width in zip((3, *widths), widths, strict=False)
        )
        self.bfc1, self.bfc2 = map(nn.Parameter, torch.randn(2, hidden) / 4)

    def features(self, x):
        for stage in self.conv_seqs:
            x = stage(x)
        x = torch.flatten(x, start_dim=1)
        return (self.hidden_fc1(x) + self.bfc1) * (self.hidden_fc2(x) + self.bfc2)


class Bilinear(nn.Linear):
    """In tdooms's style: one `nn.Linear` of twice the width, cut in halves, then a gate."""

    def __init__(self, d_in, d_out, bias=False, gate=None):
        super().__init__(d_in, 2 * d_out, bias=bias)
        self.gate = {None: nn.Identity, "relu": nn.ReLU, "silu": nn.SiLU}[gate]()

    def forward(self, x):
        left, right = super().forward(x).chunk(2, dim=-1)
        return self.gate(left) * right

    @property
    def w_l(self):
        return self.weight.chunk(2)[0]

    @property
    def w_r(self):
        return self.weight.chunk(2)[1]


class BilinearClassifier(nn.Module):
    def __init__(self, d_input=784, d_hidden=256, layers=2, gate=None):
        super().__init__()
        self.embed = nn.Linear(d_input, d_hidden, bias=False)
        self.blocks = nn.ModuleList(Bilinear(d_hidden, d_hidden, gate=gate) for _ in range(layers))
        self.head = nn.Linear(d_hidden, 10, bias=False)

    def forward(self, x):
        x = self.embed(x.flatten(start_dim=1))
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


class ChannelNorm(nn.Module):
    """Layer normalisation of each pixel, written out."""

    def __init__(self, channels):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))

    def forward(self, x):
        centred = x - x.mean(1, keepdim=True)
        y = centred / (centred.pow(2).mean(1, keepdim=True) + 1e-6).sqrt()
        return self.weight.view(1, -1, 1, 1) * y + self.bias.view(1, -1, 1, 1)


class SimpleGate(nn.Module):
    def forward(self, x):
        first, second = x.chunk(2, dim=1)
        return first * second


class NAFBlock(nn.Module):
    """NAFNet's block. Its two scales start at zero there, which would hide errors here."""

    def __init__(self, c=32):
        super().__init__()
        self.norm1, self.norm2, self.sg = ChannelNorm(c), ChannelNorm(c), SimpleGate()
        self.conv1 = nn.Conv2d(c, 2 * c, 1)
        self.conv2 = nn.Conv2d(2 * c, 2 * c, 3, padding=1, groups=2 * c)
        self.sca = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(c, c, 1))
        self.conv3 = nn.Conv2d(c, c, 1)
        self.conv4, self.conv5 = nn.Conv2d(c, 2 * c, 1), nn.Conv2d(c, c, 1)
        self.beta, self.gamma = map(nn.Parameter, torch.randn(2, 1, c, 1, 1))

    def forward(self, inp):
        x = self.sg(self.conv2(self.conv1(self.norm1(inp))))
        y = inp + self.conv3(x * self.sca(x)) * self.beta
        return y + self.conv5(self.sg(self.conv4(self.norm2(y)))) * self.gamma


class ConvBN(nn.Sequential):
    def __init__(self, inputs, outputs, size=1, groups=1, with_bn=True):
        super().__init__()
        self.add_module("conv", nn.Conv2d(inputs, outputs, size, 1, size // 2, groups=groups))
        if with_bn:
            self.add_module("bn", nn.BatchNorm2d(outputs))


class StarBlock(nn.Module):
    """StarNet's block. With `act=nn.Identity`, its product is bilinear."""

    def __init__(self, dim=32, ratio=3, act=nn.ReLU6):
        super().__init__()
        self.dwconv = ConvBN(dim, dim, 7, groups=dim)
        self.f1 = ConvBN(dim, ratio * dim, with_bn=False)
        self.f2 = ConvBN(dim, ratio * dim, with_bn=False)
        self.g = ConvBN(ratio * dim, dim)
        self.dwconv2 = ConvBN(dim, dim, 7, groups=dim, with_bn=False)
        self.act = act()

    def forward(self, x):
        skip = x
        x = self.dwconv(x)
        x1, x2 = self.f1(x), self.f2(x)
        return skip + self.dwconv2(self.g(self.act(x1) * x2))


class TanhSigmoid(nn.Module):
    """One convolution cut in halves, then tanh × sigmoid."""

    def __init__(self, channels=32, size=7):
        super().__init__()
        self.conv = nn.Conv2d(channels, 2 * channels, size, padding=size // 2)

    def forward(self, x):
        value, gate = self.conv(x).chunk(2, dim=1)
        return torch.tanh(value) * torch.sigmoid(gate)


class MaskedConv2d(nn.Conv2d):
    """Sees the rows above and the pixels to the left. It masks its weights through `.data`."""

    def __init__(self, inputs, outputs, size, centre):
        super().__init__(inputs, outputs, size, padding=size // 2)
        seen = torch.arange(size * size) < size * size // 2 + centre
        self.register_buffer("mask", seen.view(size, size).float())

    def forward(self, x):
        self.weight.data *= self.mask
        return super().forward(x)


class GatedPixelLayer(nn.Module):
    def __init__(self, channels, size):
        super().__init__()
        half = size // 2
        self.vertical = nn.Conv2d(channels, 2 * channels, (half + 1, size), padding=(half, half))
        self.horizontal = nn.Conv2d(channels, 2 * channels, (1, half + 1), padding=(0, half))
        self.link = nn.Conv2d(2 * channels, 2 * channels, 1)
        self.out = nn.Conv2d(channels, channels, 1)

    @staticmethod
    def gate(x):
        value, gate = x.split(x.size(1) // 2, dim=1)
        return value.tanh() * gate.sigmoid()

    def forward(self, v, h):
        above = self.vertical(v)[:, :, : v.size(2)]
        left = self.horizontal(h)[:, :, :, : h.size(3)]
        return self.gate(above), h + self.out(self.gate(left + self.link(above)))


class GatedPixelCNN(nn.Module):
    def __init__(self, channels=32, size=7, layers=2):
        super().__init__()
        self.first = MaskedConv2d(1, channels, size, centre=False)
        self.layers = nn.ModuleList(GatedPixelLayer(channels, size) for _ in range(layers))
        self.head = nn.Sequential(nn.ReLU(inplace=True), nn.Conv2d(channels, 4, 1))

    def forward(self, x):
        h = self.first(x)
        v = F.pad(h, (0, 0, 1, -1))
        for layer in self.layers:
            v, h = layer(v, h)
        return self.head(h)


def llama_mlp(hidden=16, intermediate=40, act="silu"):
    """transformers' own module, whose import takes seconds. With `act="linear"` it is bilinear."""
    from transformers.models.llama.modeling_llama import LlamaConfig, LlamaMLP

    sizes = {"hidden_size": hidden, "intermediate_size": intermediate, "num_attention_heads": 2}
    return LlamaMLP(LlamaConfig(**sizes, hidden_act=act))


def llama(attention="sdpa", act="silu"):
    """A whole language model of two layers, with grouped keys. Each call gives the same one."""
    from transformers.models.llama.modeling_llama import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 800, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "attn_implementation": attention}
    config = LlamaConfig(**sizes, **heads, hidden_act=act, initializer_range=0.3)
    torch.manual_seed(0)
    return LlamaForCausalLM(config).eval()


def frames(count=2, side=16):
    return torch.randint(256, (count, side, side, 3)).float()


MODELS = {
    "bimpala": lambda: (PaperBimpala(5, 8, 16, side=16), (frames(),)),
    "biased bimpala": lambda: (BiasedBimpala(3, (4, 8, 8), 16, side=16), (frames(),)),
    "tdooms": lambda: (BilinearClassifier(36, 16), (torch.randn(3, 1, 6, 6),)),
    "nafnet": lambda: (NAFBlock(8), (torch.randn(2, 8, 10, 10),)),
    "starnet": lambda: (StarBlock(8), (torch.randn(2, 8, 10, 10),)),
    "pixelcnn": lambda: (GatedPixelCNN(8, 5), (torch.randn(2, 1, 10, 10),)),
    "llama": lambda: (llama_mlp(), (torch.randn(2, 5, 16),)),
}
