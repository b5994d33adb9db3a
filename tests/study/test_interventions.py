import pytest
import torch

from bconv import keep_filters
from bconv.study import (
    Probe,
    ablated,
    activations,
    intervene,
    layer_input,
    layer_names,
    probe_filters,
    record,
    substitute,
)
from bconv.study.scales import output_scales
from bconv.study.study_plan import TARGETS
from bconv.study.targets import TargetSpec

BLOCK = "conv_seqs.1.res_block0"


def test_activations_are_what_the_agent_computes(agent, frames):
    with record(agent, *layer_names(agent)) as seen:
        logits, _ = agent(frames)
    torch.testing.assert_close(activations(agent, frames.numpy()), seen)
    assert len(seen) == 12
    assert seen["logits_fc"] is logits


def test_blocks_compose_and_always_restore(agent, frames):
    before, keys = agent(frames), list(agent.state_dict())
    identity = keep_filters(agent.get_submodule(BLOCK), 0)
    with (
        pytest.raises(KeyError),
        intervene(agent, BLOCK, lambda y: 2 * y),
        substitute(agent, BLOCK, torch.zeros_like),
    ):
        with substitute(agent, BLOCK, identity), record(agent, BLOCK, "conv_seqs.1.pool") as seen:
            agent(frames)
        torch.testing.assert_close(seen[BLOCK], 2 * seen["conv_seqs.1.pool"])
        assert not activations(agent, frames, BLOCK)[BLOCK].any()
        raise KeyError
    torch.testing.assert_close(agent(frames), before, rtol=0, atol=0)
    assert list(agent.state_dict()) == keys


def test_ablations_do_not_undo_each_other(agent, frames):
    with ablated(agent, "last-conv", 0), pytest.raises(ValueError, match="already"):
        ablated(agent, "all-convs", 1).__enter__()
    with intervene(agent, "hidden_fc", torch.zeros_like), ablated(agent, "actions", 16):
        logits, _ = agent(frames)
    expected = agent.logits_fc.bias.expand(5, -1).log_softmax(1)
    torch.testing.assert_close(logits.log_softmax(1), expected, atol=1e-5, rtol=0)


def test_mistakes_are_named(agent, frames):
    with pytest.raises(ValueError, match="unknown layer 'block'; choose one of conv, conv_seqs"):
        activations(agent, frames, "block")
    with pytest.raises(ValueError, match="unknown layer"), record(agent, BLOCK, "block"):
        pass
    assert not agent.get_submodule(BLOCK)._forward_hooks
    with pytest.raises(ValueError, match="must return a tensor"), intervene(agent, BLOCK, len):
        agent(frames)
    with pytest.raises(ValueError, match=r"shape \[N, 64, 64, 3\]"):
        activations(agent, frames[0])
    with pytest.raises(ValueError, match="pass frames="), ablated(agent, "actions", 1, remove=True):
        pass


@torch.no_grad()
def test_action_ablation_equals_dense_truncation(agent, frames):
    with record(agent, "hidden_fc", inputs=True) as seen:
        logits, values = agent(frames)
    dense = agent.hidden_fc
    x = torch.cat([seen["hidden_fc"], torch.ones(5, 1)], 1).double()
    u, v = (
        torch.cat([weight, bias[:, None]], 1).double()
        for weight, bias in ((dense.weight_u, dense.bias_u), (dense.weight_v, dense.bias_v))
    )
    head, units = agent.logits_fc.weight.double(), torch.ones(x.shape[1]).double()
    units[:-1] = agent.conv.weight.flatten(1).norm(dim=1).repeat_interleave(64)
    forms = torch.einsum("ac,ci,cj->aij", head - head.mean(0), u * units, v * units)
    eigenvalues, vectors = torch.linalg.eigh((forms + forms.mT) / 2)
    shares = eigenvalues * torch.einsum("ni,aij->naj", x / units, vectors).square()
    top = (shares * (eigenvalues.abs().argsort(1, descending=True).argsort(1) < 3)).sum(2).float()
    for remove, expected in (
        (False, top + agent.logits_fc.bias),
        (True, logits - top + top.mean(0)),
    ):
        with ablated(agent, "actions", 3, remove=remove, frames=frames):
            torch.testing.assert_close(agent(frames), (expected, values), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("target", ["last-conv", "all-convs"])
def test_two_filters_are_a_whole_channel(agent, frames, target):
    with ablated(agent, target, 2):
        whole = agent(frames)
    with ablated(agent, target, 1):
        assert not torch.allclose(agent(frames)[0], whole[0], atol=1e-3)
    torch.testing.assert_close(whole, agent(frames), atol=1e-5, rtol=1e-4)


def random_probe(agent, frames, layer=BLOCK):
    weights = torch.randn_like(activations(agent, frames, layer)[layer][:1])
    return Probe(layer, "any", [0, 1], weights, torch.zeros(1))


@pytest.mark.parametrize("layer", [BLOCK, "hidden_fc"])
@torch.no_grad()
def test_a_probes_score_keeps_the_kept_filters_share(agent, frames, layer):
    probe, x = random_probe(agent, frames, layer), layer_input(agent, layer, frames)
    filters = probe_filters(agent, probe)
    parts, top = filters.parts(x), filters.contributions(x, filters.ranking()[:3]).sum(1)
    scores = {False: parts.skip + top, True: parts.total() - top + top.mean()}
    for remove, expected in scores.items():
        with ablated(agent, "probe", 3, remove=remove, probe=probe, frames=frames):
            found = probe.scores(activations(agent, frames, layer)[layer])[:, 0]
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("target", TARGETS)
@torch.no_grad()
def test_removal_keeps_the_mean_and_its_control_is_as_large(agent, frames, target):
    agent.double()
    made = TargetSpec.of(agent, target, BLOCK).build(agent, random_probe(agent, frames))
    masks = made.masks(1)
    layer = "logits_fc" if target == "actions" else next(iter(masks))
    means, units = made.means(masks, frames), output_scales(agent, layer)
    intact, edits = activations(agent, frames, layer)[layer], []
    for generator in (None, torch.Generator().manual_seed(0)):
        with made.removing(masks, means, generator):
            edit = (activations(agent, frames, layer)[layer] - intact).movedim(1, -1) / units
        edits.append(edit - edit.mean(-1, keepdim=True) if target == "actions" else edit)
    removal, control = edits
    assert removal.mean(0).norm() < 1e-9 * removal.norm()
    torch.testing.assert_close(control.norm(dim=-1), removal.norm(dim=-1), atol=1e-12, rtol=1e-5)
    assert (control - removal).norm() > 0.1 * removal.norm()
