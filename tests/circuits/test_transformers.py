"""Attribution on transformers' own classes, as they load by default, and on attention."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import bconv
from tests.circuits.models import Call, assert_close, first, per_sample
from tests.nn.user_models import llama

# Neighbouring ids, which bfloat16 cannot tell apart. 0 pads.
X = torch.tensor([[0, 0, 601, 7, 5], [9, 3, 700, 4, 2]])
BASELINE = torch.tensor([[0, 0, 602, 7, 6], [8, 3, 701, 4, 2]])


class Padded(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(ids, attention_mask=ids != 0)


def last_logit(output):
    return output.logits[:, -1, 1]


def test_each_token_gets_the_share_of_its_embedding():
    shares = []
    for attention in "sdpa", "eager":
        a = bconv.attribute(Padded(llama(attention)), X, BASELINE, last_logit)
        assert_close(a.input.sum(1), a.total)
        assert_close(a.input, a.layers["model.model.embed_tokens"].sum(2))
        assert a.unexplained_by == {} and torch.equal(a.input != 0, X != BASELINE)
        shares.append(a.input)
    assert_close(*shares)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("as_index", [False, True])
def test_tokens_in_half_precision(dtype, as_index):
    embed = nn.Embedding(800, 4).to(dtype)
    model = Call(lambda ids: embed.weight[ids]) if as_index else embed
    a = bconv.attribute(model, X, BASELINE, lambda y: y.sum((1, 2)))
    assert_close(a.input, (embed(X).float() - embed(BASELINE).float()).sum(2))


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_what_another_padding_changes_is_reported(attention):
    a = bconv.attribute(
        Padded(llama(attention)), X[:1], torch.tensor([[0, 3, 701, 4, 2]]), last_logit
    )
    assert a.input.isfinite().all() and a.unexplained.abs() > 1e-2
    assert sum(a.unexplained_by.values()) == pytest.approx(float(a.unexplained), abs=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        lambda x: {},
        lambda x: {"is_causal": True, "scale": 0.7},
        lambda x: {"attn_mask": torch.ones(6, 6, dtype=torch.bool).tril(-1)},  # one row is empty
        lambda x: {"attn_mask": x[:, :1].sin()},
    ],
)
def test_fused_attention_has_the_shares_of_its_formula(options):
    def attend(x):
        return F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], enable_gqa=True, **options(x))

    x, baseline = torch.randn(2, 3, 4, 6, 6, dtype=torch.float64)
    found = []
    for backend in SDPBackend.FLASH_ATTENTION, SDPBackend.MATH:
        with sdpa_kernel(backend):
            found.append(a := bconv.attribute(Call(attend), x, baseline, per_sample))
        assert_close(per_sample(a.input), a.total)
    assert_close(found[0].input, found[1].input)


def test_torchs_own_transformer_is_exact():
    model = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).double().eval()
    a = bconv.attribute(model, *torch.randn(2, 3, 5, 8, dtype=torch.float64), first)
    assert_close(per_sample(a.input), a.total)
    assert torch.backends.mha.get_fastpath_enabled()


def test_a_few_thousand_tokens_may_be_too_many(monkeypatch):
    monkeypatch.setattr("bconv.spectra.memory.free_bytes", lambda device: 1 << 20)
    with pytest.raises(MemoryError, match="256 samples would take"):
        bconv.attribute(llama(), torch.ones(256, 32, dtype=torch.long), 2, last_logit)


def test_a_wrong_name_gets_the_nearest_of_many():
    model = nn.Sequential(nn.Sequential(*(nn.Tanh() for _ in range(40))))
    with pytest.raises(KeyError, match=r"it has 41, of which the nearest are '0\.37'"):
        bconv.patch(model, torch.ones(1, 2), "37")
