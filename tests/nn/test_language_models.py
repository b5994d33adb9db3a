"""`find_bilinear`, `replace` and `fuse` on transformers' own Llama."""

import threading
import types

import torch
from torch import nn

import bconv
from bconv import internals
from tests.nn.user_models import llama
from tests.oracle import assert_close

IDS = torch.tensor([[9, 3, 700, 4, 2]])


def test_a_key_value_cache_is_left_as_found():
    model = llama(act="linear")
    first = model(IDS[:, :3])
    cache = next(value for value in first.values() if hasattr(value, "get_seq_length"))
    name = next(key for key, value in first.items() if value is cache)  # it has been renamed
    assert len(bconv.find_bilinear(model, IDS[:, 3:], **{name: cache})) == 2
    assert cache.get_seq_length() == 3


def test_inputs_that_a_copy_would_spoil_are_shared():
    class Model(nn.Module):
        def forward(self, *inputs):
            seen.extend(inputs)

    seen, model = [], Model()
    shared = [object(), nn.Linear(2, 2), types.SimpleNamespace(lock=threading.Lock())]
    bconv.find_bilinear(model, *shared, types.SimpleNamespace(owner=model))
    assert all(a is b for a, b in zip(shared, seen, strict=False)) and seen[-1].owner is model


def test_generating_with_a_replaced_product_watches_its_block_alone():
    model, edited, watched = llama(act="linear"), llama(act="linear"), set()
    edited.model.layers[1].mlp.up_proj.weight.data *= -1
    found, name = bconv.find_bilinear(model, IDS), "model.layers.1.mlp.gate_proj*up_proj"
    for index, layer in enumerate(model.model.layers):
        layer.mlp.act_fn.register_forward_hook(
            lambda *_, index=index: watched.update([index] if internals.function_modes() else [])
        )
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    with found.replace({name: lambda x: -found[name](x)}):
        logits = model.generate(IDS, **options).logits
    assert_close(torch.cat(logits), torch.cat(edited.generate(IDS, **options).logits))
    assert watched == {1}


def test_fuse_lists_the_first_of_many_layers(capsys):
    bconv.fuse(llama())
    assert " ".join(capsys.readouterr().out.split()).endswith("1.mlp.gate_proj and 3 more")
