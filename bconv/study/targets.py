"""Chooses the eigenfilters that an ablation keeps or removes, and makes the edit."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from bconv.envs.maze_engine import Frames
from bconv.nn import BConv2D, FCBilinear
from bconv.spectra import Spectrum
from bconv.study.actions import along_actions
from bconv.study.components import Components, Masks
from bconv.study.eigenfilters import probe_filters
from bconv.study.interventions import changed_output, substitute
from bconv.study.layers import (
    bilinear_convolutions,
    bilinear_named,
    bilinear_names,
    channel_axis,
    check_called_once,
    last_for_policy,
    layer_names,
    mix_channels,
    output_shapes,
    sample_frames,
)
from bconv.study.passes import layer_input
from bconv.study.probes import Probe
from bconv.study.readout import Readout
from bconv.study.scales import (
    expand_scales,
    form_rank,
    output_scales,
    random_rotation,
    scaled_spectrum,
    truncated_channels,
)
from bconv.study.study_plan import COUNTED, COUNTS, LAYER_COMPONENTS, LAYER_FILTERS, TARGETS

Means = dict[str, Tensor]
# From a layer's input, its output and the output to edit, which for the actions is the logits.
_Edit = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class Target:
    """The ranked eigenfilters that an ablation acts on.

    `places` holds each filter's rank within its row, and k counts filters in each row.
    """

    agent: nn.Module
    spectra: Mapping[str, Spectrum]
    places: Mapping[str, Tensor]
    readout: Readout | None = None  # if the target is the actions

    @property
    def layers(self) -> list[str]:
        return list(self.spectra)

    def masks(self, k: int, generator: torch.Generator | None = None) -> Masks:
        """The top k filters or, with a generator, k random ones."""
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
        check_called_once(self.agent, self.layers, frames)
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
        write, read = self._write(name), spectrum.directions

        def edit(x: Tensor, y: Tensor, output: Tensor) -> Tensor:
            # As a difference, so that other interventions on these layers still count.
            kept = mix_channels(chosen.contributions(x).sum(2), write[rows])
            if self.readout:
                return kept + (output - y @ self.readout.weight.T)
            assert read is not None
            return output + kept - mix_channels(y - x if spectrum.residual else y, read.T @ write)

        return edit

    def _removal(
        self, name: str, mask: Tensor, mean: Tensor, generator: torch.Generator | None
    ) -> _Edit:
        chosen, rows = self._chosen(name, mask)
        write, axis = self._write(name, generator)[rows], chosen.patches.channel_axis
        return lambda x, _, output: output - mix_channels(chosen.reconstruct(x) - mean, write, axis)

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
        if self.readout:
            if generator:
                # Within the centred logits, or softmax would ignore a part of the control.
                basis = torch.linalg.qr((steps - steps.mean(0))[:, :-1]).Q
                return basis @ random_rotation(len(steps) - 1, generator).to(basis) @ basis.T
            return steps
        channels = len(bilinear_named(self.agent, name).weight_u)
        scales = expand_scales(output_scales(self.agent, name), channels).to(steps)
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
        seen: list[Tensor] = []

        def forward(x: Tensor) -> Tensor:
            y = unhooked(x)
            if not self.readout:
                return edit(x, y, y)
            seen[:] = x, y
            return y.clone()

        with ExitStack() as stack:
            stack.enter_context(substitute(self.agent, name, forward))
            if self.readout:
                last = self.agent.get_submodule(self.readout.logits_layer)
                stack.enter_context(
                    changed_output(last, "the logits", lambda z: edit(seen[0], seen[1], z))
                )
            yield


@dataclass(frozen=True, eq=False)
class TargetSpec:
    """A target's kind, layers and largest k, known before anything is decomposed."""

    kind: str  # a key of COUNTED
    layers: list[str]
    rank: int  # the largest k
    readout: Readout | None = None

    @staticmethod
    def of(
        agent: nn.Module,
        target: str,
        probe_layer: str | None = None,
        frames: Frames | Tensor | None = None,
    ) -> "TargetSpec":
        if target == "actions":
            readout = Readout.of(agent, frames)
            return TargetSpec(target, [readout.dense], _rank(agent, readout.dense), readout)
        shapes = output_shapes(agent, frames)
        if target == "probe":
            if probe_layer is None:
                raise ValueError("the target 'probe' needs a probe, such as fit_probe's")
            rank, shape = _rank(agent, probe_layer), _shape(shapes, probe_layer)
            return TargetSpec(target, [probe_layer], min(shape[0], shape[1:].numel()) * rank)
        if target in TARGETS:
            called = [n for n in shapes if isinstance(agent.get_submodule(n), BConv2D)]
            layers = [name for name in called if name in bilinear_convolutions(agent)]
            if not layers:
                for name in called:
                    bilinear_named(agent, name)  # names the gate
                raise ValueError(
                    f"{target} needs a BConv2D, and this agent has no such layer; name a layer"
                )
            if target == "last-conv":
                layers = [
                    last_for_policy(agent, layers, sample_frames(agent, frames)) or layers[-1]
                ]
            return TargetSpec(target, layers, min(2, *(_rank(agent, name) for name in layers)))
        if target not in dict(agent.named_modules()) or not target:
            raise ValueError(
                f"unknown target {target!r}; choose one of {', '.join(TARGETS)}, or a layer: "
                f"{', '.join(layer_names(agent))}"
            )
        if len(shape := _shape(shapes, target)) == 0:
            raise ValueError(f"{target} gives one number for each frame, and so has no channels")
        if target in bilinear_names(agent, BConv2D, FCBilinear):
            return TargetSpec(LAYER_FILTERS, [target], min(2, _rank(agent, target)))
        return TargetSpec(LAYER_COMPONENTS, [target], (1, *shape)[channel_axis(len(shape) + 1)])

    def checked(self, counts: Iterable[int]) -> list[int]:
        """The distinct counts, in rising order."""
        distinct = set()
        for k in counts:
            if not 0 <= k <= self.rank:
                raise ValueError(
                    f"k must be 0 to {self.rank}, the number of {COUNTED[self.kind]}; got {k}"
                )
            distinct.add(k)
        return sorted(distinct)

    def usual_counts(self) -> list[int]:
        return [k for k in COUNTS[self.kind] if k <= self.rank]

    def needs_frames(self, remove: bool) -> bool:
        return remove or self.kind == LAYER_COMPONENTS

    @torch.no_grad()
    def build(
        self, agent: nn.Module, probe: Probe | None = None, frames: Frames | Tensor | None = None
    ) -> Target | Components:
        if self.kind == LAYER_COMPONENTS:
            assert frames is not None
            return Components.of(agent, self.layers[0], frames)
        if self.kind == "probe":
            assert probe is not None
            if len(probe.weights) > 1:
                raise ValueError(
                    f"the probe for {probe.concept!r} has {len(probe.classes)} classes, each with "
                    "its own filters; fit one for a single class against the rest"
                )
            filters = probe_filters(agent, probe)
            places = filters.ranking().argsort()[None].cpu()
            return Target(agent, {probe.layer: filters.spectrum}, {probe.layer: places})
        spectra = {
            name: along_actions(agent, self.readout)
            if self.readout
            else scaled_spectrum(agent, name)
            for name in self.layers
        }
        orders = {
            n: torch.arange(s.eigenvalues.shape[1]).expand(s.eigenvalues.shape)
            for n, s in spectra.items()
        }
        return Target(agent, spectra, orders, self.readout)


def _rank(agent: nn.Module, name: str) -> int:
    return form_rank(bilinear_named(agent, name))


def _shape(shapes: Mapping[str, torch.Size], name: str) -> torch.Size:
    if name not in shapes:
        raise ValueError(
            f"{name} gives no output for each frame; choose one of {', '.join(shapes)}"
        )
    return shapes[name]


@contextmanager
def ablated(
    agent: nn.Module,
    target: str,
    k: int,
    *,
    remove: bool = False,
    probe: Probe | None = None,
    frames: Frames | Tensor | None = None,
) -> Iterator[None]:
    """A context in which a module has only a target's top k filters, or lacks them.

    Args:
        agent: any module.
        target: "actions", "last-conv", "all-convs", "probe", or a layer's name.
        k: how many eigenfilters of each action, of each channel or of the probe. In a layer that is
            not bilinear, how many principal components of its output over `frames`.
        remove: replace the top k by their mean over `frames`, instead of keeping only them.
        probe: for the target "probe".
        frames: [N, ...], a few hundred typical inputs. They are needed for means and components,
            and by a module that does not take uint8 [N, 64, 64, 3].

    Example:
        >>> from bconv import study
        >>> agent = bconv.Bimpala(3, 4, 8)
        >>> frames = torch.randint(256, (2, 64, 64, 3), dtype=torch.uint8)
        >>> with study.ablated(agent, "actions", 0):
        ...     logits, values = agent(frames)
        >>> torch.allclose(logits[0], logits[1], atol=1e-6)  # only the biases are left
        True
    """
    frames = frames if frames is None or len(frames) else None
    spec = TargetSpec.of(agent, target, probe.layer if probe else None, frames)
    spec.checked([k])
    if frames is None and spec.needs_frames(remove):
        raise ValueError(
            "this ablation replaces what it drops by its mean, and got no frames to take it over; "
            "pass frames=, a few hundred from the agent's game, such as played_frames gives"
        )
    chosen = spec.build(agent, probe, frames)
    masks = chosen.masks(k)
    if remove:
        assert frames is not None
        edit = chosen.removing(masks, chosen.means(masks, frames))
    else:
        edit = chosen.keeping(masks)
    with edit:
        yield
