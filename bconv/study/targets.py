"""What an ablation acts on: which eigenfilters, in what order, and how they are taken out."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from bconv.agents import Impala
from bconv.envs.maze_engine import Frames
from bconv.spectra import Spectrum
from bconv.study.actions import action_spectra
from bconv.study.eigenfilters import probe_filters
from bconv.study.interventions import intervene, substitute
from bconv.study.layers import (
    DENSE,
    LOGITS,
    bilinear_convolutions,
    bilinear_named,
    layer_input,
    mix_channels,
)
from bconv.study.probes import Probe
from bconv.study.scales import output_scales, random_rotation, scaled_spectrum, truncated_channels
from bconv.study.study_plan import TARGETS

Masks = Mapping[str, Tensor]
Means = Mapping[str, Tensor]
# From a layer's input, its output and the output to edit, which for the actions is the logits.
_Edit = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class Target:
    """k counts filters in each row of `places`, which holds each filter's place in the order."""

    agent: Impala
    name: str
    spectra: Mapping[str, Spectrum]
    places: Mapping[str, Tensor]

    def masks(self, k: int, generator: torch.Generator | None = None) -> Masks:
        """The top k filters or, with a generator, k random ones."""
        check_counts(self.name, [k], min(each.shape[1] for each in self.places.values()))
        masks = {}
        for layer, places in self.places.items():
            if generator:
                places = torch.rand(places.shape, generator=generator).argsort(1)
            eigenvalues = self.spectra[layer].eigenvalues
            masks[layer] = (places < k).view(eigenvalues.shape).to(eigenvalues.device)
        return masks

    @torch.no_grad()
    def means(self, masks: Masks, frames: Frames | Tensor) -> Means:
        """The filters' mean output over the frames, for each direction and place."""
        return {
            name: self._chosen(name, mask)[0]
            .reconstruct(layer_input(self.agent, name, frames))
            .mean(0)
            for name, mask in masks.items()
            if mask.any()
        }

    @contextmanager
    def keeping(self, masks: Masks) -> Iterator[None]:
        """Truncates the layers to the masks' filters, as the paper does."""
        with ExitStack() as stack:
            for name, mask in masks.items():
                self._check_unedited(name)
                if self.spectra[name].directions is None:
                    layer = truncated_channels(self.agent, name, mask)
                    stack.enter_context(substitute(self.agent, name, layer))
                else:
                    stack.enter_context(self._edited(name, self._truncation(name, mask)))
            yield

    @contextmanager
    def removing(
        self, masks: Masks, means: Means, generator: torch.Generator | None = None
    ) -> Iterator[None]:
        """Replaces the masks' filters by their means.

        With a generator it is the control: an edit of the same size, in a random direction.
        """
        with ExitStack() as stack:
            for name, mask in masks.items():
                self._check_unedited(name)
                if mask.any():
                    edit = self._removal(name, mask, means[name], generator)
                    stack.enter_context(self._edited(name, edit))
            yield

    def _truncation(self, name: str, mask: Tensor) -> _Edit:
        (chosen, rows), spectrum = self._chosen(name, mask), self.spectra[name]
        head, write, read = self.agent.logits_fc, self._write(name), spectrum.directions

        def edit(x: Tensor, y: Tensor, output: Tensor) -> Tensor:
            # As a difference, so that other interventions on these layers still count.
            kept = mix_channels(chosen.contributions(x).sum(2), write[rows])
            if self.name == "actions":
                return head.bias + kept + (output - F.linear(y, head.weight, head.bias))
            assert read is not None
            return output + kept - mix_channels(y - x if spectrum.residual else y, read.T @ write)

        return edit

    def _removal(
        self, name: str, mask: Tensor, mean: Tensor, generator: torch.Generator | None
    ) -> _Edit:
        chosen, rows = self._chosen(name, mask)
        write = self._write(name, generator)[rows]
        return lambda x, _, output: output - mix_channels(chosen.reconstruct(x) - mean, write)

    def _chosen(self, name: str, mask: Tensor) -> tuple[Spectrum, Tensor]:
        """The mask's filters alone, in the directions that have any; and those directions' rows."""
        (rows,) = mask.any(1).nonzero(as_tuple=True)
        places = mask.byte().argsort(descending=True, stable=True)[:, : int(mask.sum(1).max())]
        taken = self.spectra[name].take(places)
        eigenvalues = taken.eigenvalues * mask.gather(1, places)
        return replace(taken, eigenvalues=eigenvalues, residual=False)[rows], rows

    def _write(self, name: str, generator: torch.Generator | None = None) -> Tensor:
        """[m, C]: the output's change for a unit step along each direction, or a random one."""
        spectrum = self.spectra[name]
        steps = torch.eye(len(spectrum)).to(spectrum.vectors)
        if self.name == "actions":
            if generator:
                # Within the centred logits, or softmax would ignore a part of the control.
                basis = torch.linalg.qr((steps - steps.mean(0))[:, :-1]).Q
                return basis @ random_rotation(len(steps) - 1, generator).to(basis) @ basis.T
            return steps
        scales = output_scales(self.agent, name).to(steps)
        steps = steps / scales if spectrum.directions is None else spectrum.directions * scales
        if generator:
            steps = steps @ random_rotation(steps.shape[1], generator).to(steps)
        return steps * scales

    def _check_unedited(self, name: str) -> None:
        if "forward" in vars(self.agent.get_submodule(name)):
            raise ValueError(
                f"{name} is already substituted or ablated, and this ablation would undo that; "
                "choose both sets of filters in one keep_filters"
            )

    @contextmanager
    def _edited(self, name: str, edit: _Edit) -> Iterator[None]:
        """The actions are edited in the logits, so that the value is left alone."""
        unhooked = self.agent.get_submodule(name).forward
        seen: dict[str, Tensor] = {}

        def forward(x: Tensor) -> Tensor:
            y = unhooked(x)
            if self.name != "actions":
                return edit(x, y, y)
            seen.update(x=x, y=y)
            return y.clone()

        with ExitStack() as stack:
            stack.enter_context(substitute(self.agent, name, forward))
            if self.name == "actions":
                edit_logits = intervene(self.agent, LOGITS, lambda z: edit(seen["x"], seen["y"], z))
                stack.enter_context(edit_logits)
            yield


@torch.no_grad()
def make_target(agent: Impala, name: str, probe: Probe | None = None) -> Target:
    layers = target_layers(agent, name, probe.layer if probe else None)
    if name == "probe":
        assert probe is not None
        if len(probe.weights) > 1:
            raise ValueError(
                f"the probe for {probe.concept!r} has {len(probe.classes)} classes, each with its "
                "own filters; fit one for a single class against the rest"
            )
        filters = probe_filters(agent, probe)
        places = filters.ranking().argsort()[None].cpu()
        return Target(agent, name, {probe.layer: filters.spectrum}, {probe.layer: places})
    spectra = {
        n: action_spectra(agent) if name == "actions" else scaled_spectrum(agent, n) for n in layers
    }
    orders = {
        n: torch.arange(s.eigenvalues.shape[1]).expand(s.eigenvalues.shape)
        for n, s in spectra.items()
    }
    return Target(agent, name, spectra, orders)


def target_layers(agent: Impala, name: str, probe_layer: str | None) -> list[str]:
    if name not in TARGETS:
        raise ValueError(f"unknown target {name!r}; choose one of {', '.join(TARGETS)}")
    if name == "probe":
        if probe_layer is None:
            raise ValueError("the target 'probe' needs a probe, such as fit_probe's")
        layers = [probe_layer]
    else:
        convolutions = bilinear_convolutions(agent)
        layers = {"last-conv": convolutions[-1:], "all-convs": convolutions}.get(name) or [DENSE]
    bilinear_named(agent, layers[0])
    return layers


def target_rank(agent: Impala, name: str, probe_layer: str | None = None) -> int:
    """The largest k, from shapes alone."""
    first = target_layers(agent, name, probe_layer)[0]
    layer = bilinear_named(agent, first)
    channels, size = len(layer.weight_u), layer.weight_u[0].numel() + (layer.bias_u is not None)
    if name in ("last-conv", "all-convs"):
        return min(2, size)
    if name == "actions" or first == DENSE:
        return min(2 * channels, size)
    side = 64 >> (1 + int(first.split(".")[1]))
    return min(channels, side**2) * min(2 * channels, size)


def check_counts(name: str, counts: Iterable[int], rank: int) -> list[int]:
    """The distinct counts, in rising order."""
    distinct = set()
    for k in counts:
        if not 0 <= k <= rank:
            raise ValueError(f"k must be 0 to {rank}, the number of {TARGETS[name]}; got {k}")
        distinct.add(k)
    return sorted(distinct)


@contextmanager
def ablated(
    agent: Impala,
    target: str,
    k: int,
    *,
    remove: bool = False,
    probe: Probe | None = None,
    frames: Frames | Tensor | None = None,
) -> Iterator[None]:
    """For the length of the block, the agent has only the target's top k filters, or lacks them.

    `target` is "actions", "last-conv", "all-convs", or "probe" with a `probe`. With `remove`, the
    filters are replaced by their mean over `frames`, uint8 [N, 64, 64, 3], from the agent's game.

        with ablated(agent, "actions", 1, remove=True, frames=typical_frames):
            logits, values = agent(other_frames)
    """
    made = make_target(agent, target, probe)
    masks = made.masks(k)
    if not remove:
        edit = made.keeping(masks)
    elif frames is None or not len(frames):
        raise ValueError(
            "remove=True replaces filters by their mean, and got no frames to take it over; "
            "pass frames=, a few hundred from the agent's game, such as played_frames gives"
        )
    else:
        edit = made.removing(masks, made.means(masks, frames))
    with edit:
        yield
