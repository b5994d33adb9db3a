"""Defines `Spectrum`: a layer's eigenvalues and eigenfilters, their responses and their file."""

import json
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bconv.display import Displayed
from bconv.spectra.arguments import Indices, as_count, as_filter_indices, as_indices
from bconv.spectra.backend import is_traced
from bconv.spectra.data import Data, moments
from bconv.spectra.patches import Patches
from bconv.spectra.span import Span, shared_span
from bconv.spectra.units import product_units, units_needed
from bconv.storage import FileFormat, FilePath

FORMAT = FileFormat("bconv-spectrum", version=1, noun="spectrum")
# Reconstruction runs about this many product units at a time, to bound its memory.
UNITS_PER_PASS = 128
PATCHES_PER_FILTER = 8
# The optional tensors that have a row for each direction.
_BY_DIRECTION = ("directions", "linear", "constants")


@dataclass(frozen=True, eq=False, repr=False)
class Spectrum(Displayed):
    """A layer's eigenvalues and eigenfilters: r for each of m directions. `decompose` makes it.

    Along direction j, the layer's product is Σ_i λ_ji (filters_ji ∗ x + offsets_ji)².
    `spectrum[j]`, `spectrum[2:5]` and `spectrum[[4, 1]]` choose directions, and keep their axis;
    `top` and `take` choose filters.

    The methods that take x, the layer's input, are differentiable in x, and treat the spectrum as a
    constant.

    Attributes:
        eigenvalues: [m, r], at first by falling magnitude.
        vectors: [m, r, D]: each filter, flattened, and then its offset if the layer has biases.
        directions: [m, C_out] or [m, C_out, h, w], on the layer's own output; None stands for one
            per output channel.
        residual: whether the layer adds its input.
        precise: the eigenvalues and vectors in float64 if the layer's weights differ widely in
            size, since its terms can then be far larger than their sum; otherwise None.
        linear: [m, C_in, K_h, K_w], the residual as one filter for each direction, if directions
            have extent or maps were folded in; otherwise None.
        constants: [m], what the biases of folded maps add to each direction, or None.
        is_hand_made: whether it was built, or changed with `dataclasses.replace`, by other code
            than `decompose`, or widened from 16 bits. Its filters then need not be eigenvectors, so
            `attribute` and `patch` check them less strictly.

    Example:
        >>> layer, x = bconv.BConv2D(8, 16, 3), torch.randn(2, 8, 12, 12)
        >>> spectrum = bconv.decompose(layer)
        >>> torch.allclose(spectrum.reconstruct(x), layer(x), atol=1e-4)
        True
        >>> spectrum[:4].top(1).contributions(x).shape
        torch.Size([2, 4, 1, 10, 10])
        >>> spectrum.save("spectrum.safetensors")
        >>> bconv.Spectrum.load("spectrum.safetensors")
        Spectrum(filters=[16, 2, 8, 3, 3], dtype=torch.float32)
    """

    eigenvalues: Tensor
    vectors: Tensor
    directions: Tensor | None
    patches: Patches
    residual: bool
    precise: tuple[Tensor, Tensor] | None = None
    linear: Tensor | None = None
    constants: Tensor | None = None
    # No argument sets it, so `dataclasses.replace` resets it.
    is_hand_made: bool = field(default=True, init=False)

    def __post_init__(self) -> None:
        shape = (*self.eigenvalues.shape, self.patches.size)
        if self.vectors.shape != shape or len(shape) != 3:
            raise ValueError(
                f"eigenvalues and vectors must have shapes [m, r] and [m, r, {shape[-1]}]; "
                f"got {list(self.eigenvalues.shape)} and {list(self.vectors.shape)}"
            )
        mix = self.directions
        if mix is not None and (mix.dim() not in (2, 4) or len(mix) != shape[0]):
            raise ValueError(
                f"directions must have shape [{shape[0]}, C_out] or [{shape[0]}, C_out, h, w]; "
                f"got {list(mix.shape)}"
            )
        for name, wanted in (
            ("linear", [shape[0], *self.patches.shape]),
            ("constants", [shape[0]]),
        ):
            if (tensor := getattr(self, name)) is not None and list(tensor.shape) != wanted:
                raise ValueError(f"{name} must have shape {wanted}; got {list(tensor.shape)}")
        if self.precise and [part.shape for part in self.precise] != [shape[:2], shape]:
            object.__setattr__(self, "precise", None)  # left over from `dataclasses.replace`

    @property
    def filters(self) -> Tensor:
        """The eigenfilters, [m, r, C_in, K_h, K_w] or [m, r, in_features]."""
        return self.patches.weights(self.vectors)

    @property
    def offsets(self) -> Tensor:
        """The filters' constant terms, [m, r]. They are zero without biases."""
        return self.patches.biases(self.vectors)

    @property
    def labels(self) -> list[str]:
        """Each direction's name, as "channel 24" if all are single channels, or "direction 0".

        Example:
            >>> bconv.decompose(bconv.FCBilinear(8, 32))[[24, 16]].labels
            ['channel 24', 'channel 16']
        """
        if self.directions is None:
            return [f"channel {number}" for number in range(len(self))]
        if self.directions.dim() == 2 and len(self):
            channels = self.directions.argmax(1)
            if (self.directions == F.one_hot(channels, self.directions.shape[1])).all():
                return [f"channel {number}" for number in channels.tolist()]
        return [f"direction {number}" for number in range(len(self))]

    def __repr__(self) -> str:
        return f"Spectrum(filters={list(self.filters.shape)}, dtype={self.vectors.dtype})"

    def __len__(self) -> int:
        return len(self.eigenvalues)

    def __getitem__(self, directions: int | slice | Indices) -> "Spectrum":
        """The spectrum along some of the directions. An int keeps the axis, with m = 1."""
        device = self.vectors.device
        if isinstance(directions, tuple):
            raise TypeError(
                "a Spectrum is indexed by direction alone; for filter i of direction j, write "
                "spectrum[j].take([i])"
            )
        if isinstance(directions, slice):
            directions = range(len(self))[directions]
        rows = as_indices("directions", directions, len(self), device).flatten()
        chosen = {name: tensor[rows] for name, tensor in self._by_direction().items()}
        if self.directions is None:
            chosen["directions"] = F.one_hot(rows, len(self)).to(self.vectors)
        return self._select(rows, **chosen)

    def top(self, k: int) -> "Spectrum":
        """The spectrum with the first k filters of each direction, or all if there are fewer.

        Example:
            >>> spectrum = bconv.decompose(bconv.BConv2D(3, 8, 3), torch.randn(4, 8))
            >>> spectrum.top(2).eigenvalues.shape
            torch.Size([4, 2])
        """
        return self._select((slice(None), slice(as_count("k", k))))

    def take(self, indices: Indices) -> "Spectrum":
        """The spectrum with only some filters of each direction.

        Args:
            indices: the filters' numbers: [k] for all directions alike, or [m, k].

        Example:
            >>> spectrum = bconv.decompose(bconv.BConv2D(3, 8, 3), torch.randn(4, 8))
            >>> spectrum.take([0, 5, -1]).eigenvalues.shape
            torch.Size([4, 3])
        """
        columns = as_filter_indices("indices", indices, self.eigenvalues)
        rows = torch.arange(len(self), device=columns.device)[:, None]
        return self._select((rows, columns))

    def moments(self, data: Data) -> tuple[Tensor, Tensor]:
        """The mean and the variance of each filter's contribution, both [m, r] in float64.

        They run over all samples and places of `data`: the layer's inputs, as a tensor or as an
        iterable of batches. It is read a part at a time.

        Example:
            >>> spectrum = bconv.decompose(bconv.BConv2D(8, 16, 3))
            >>> means, variances = spectrum.moments(torch.randn(10, 8, 12, 12))
            >>> variances.shape
            torch.Size([16, 2])
        """
        # One span serves all the parts, each of which may be too small to repay it.
        shape, span = self.eigenvalues.shape, self._span()

        def contributions(x: Tensor) -> Tensor:
            return self._contributions(self.patches.as_input(x, self.vectors), span).flatten(1, 2)

        both = moments(contributions, "data", data, self.patches, shape.numel())
        means, variances = (each.view(shape) for each in both)
        return means, variances

    def by_variance(self, data: Data) -> "Spectrum":
        """The same filters, by the falling variance of their contributions on `data`.

        A large eigenvalue may belong to a filter that the data never excites. See `moments` for
        `data`.

        Example:
            >>> layer, x = bconv.FCBilinear(8, 16), torch.randn(100, 8)
            >>> ranked = bconv.decompose(layer, torch.randn(3, 16)).by_variance(x)
            >>> simpler = bconv.keep_filters(layer, 2, ranked)
        """
        return self.take(self.moments(data)[1].argsort(dim=1, descending=True, stable=True))

    def _by_direction(self) -> dict[str, Tensor]:
        return {name: t for name in _BY_DIRECTION if (t := getattr(self, name)) is not None}

    def _select(self, index: Any, **changes: Any) -> "Spectrum":
        precise = self.precise and (self.precise[0][index], self.precise[1][index])
        values, vectors = self.eigenvalues[index], self.vectors[index]
        return self._replace(eigenvalues=values, vectors=vectors, precise=precise, **changes)

    def _replace(self, **changes: Any) -> "Spectrum":
        return marked(replace(self, **changes), is_hand_made=self.is_hand_made)

    def unrounded(self) -> tuple[Tensor, Tensor]:
        """The eigenvalues and vectors as exactly as they are known, without a gradient.

        They are [m, r] and [m, r, D], in float64 where there is a `precise` copy. A vector is a
        flattened filter, and then its offset if the layer has biases.
        """
        shown = self.eigenvalues.detach(), self.vectors
        if self.precise is None:
            return shown
        # An entry that the user has changed counts as it stands.
        values, vectors = (
            exact.where(exact.to(rounded.dtype) == rounded, rounded)
            for exact, rounded in zip(self.precise, shown, strict=True)
        )
        return values, vectors

    def extremes(self) -> Tensor:
        """The indices of each direction's highest and lowest eigenvalue, [m, 2].

        Example:
            >>> spectrum = bconv.decompose(bconv.BConv2D(3, 8, 3), torch.randn(4, 8))
            >>> spectrum.take(spectrum.extremes()).eigenvalues[0].sign()
            tensor([ 1., -1.]...)
        """
        return torch.stack([self.eigenvalues.argmax(1), self.eigenvalues.argmin(1)], 1)

    def activations(self, x: Tensor) -> Tensor:
        """Each filter's response, filter ∗ x + offset, with the layer's stride and padding.

        Args:
            x: the layer's input, [N, C_in, H, W] or [..., in_features].

        Returns:
            [N, m, r, H′, W′], at the size of the layer's output; or [..., m, r].

        Example:
            >>> spectrum = bconv.decompose(bconv.BConv2D(3, 8, 3), torch.randn(4, 8))
            >>> spectrum.activations(torch.randn(2, 3, 7, 7)).shape
            torch.Size([2, 4, 16, 5, 5])
        """
        x = self.patches.as_input(x, self.vectors)
        return self._activations(x, self._span_for(x))

    def _span(self) -> Span | None:
        # In a precise spectrum, a shared basis would mix large responses into small ones.
        return None if self.precise else shared_span(self.vectors)

    def _span_for(self, x: Tensor) -> Span | None:
        """None if x has too few patches to repay the span, which costs as much as 2·r of them."""
        count = x.numel() // x.shape[self.patches.channel_axis]
        return self._span() if count >= PATCHES_PER_FILTER * self.vectors.shape[1] else None

    def _activations(self, x: Tensor, span: Span | None) -> Tensor:
        if span is None:
            responses = self.patches.respond(x, self.vectors.flatten(0, 1))
        elif self.patches.is_conv:
            maps = self.patches.respond(x, span.basis)
            responses = span.coordinates.flatten(0, 1) @ maps.flatten(-2)
            responses = responses.unflatten(-1, maps.shape[-2:])
        else:
            responses = F.linear(
                self.patches.respond(x, span.basis), span.coordinates.flatten(0, 1)
            )
        return responses.unflatten(self.patches.channel_axis, self.eigenvalues.shape)

    def contributions(self, x: Tensor) -> Tensor:
        """Each filter's λ · activation². A direction's add up to the product along it.

        Args:
            x: the layer's input, [N, C_in, H, W] or [..., in_features].

        Returns:
            A tensor of the shape of `activations(x)`.

        Example:
            >>> layer, x = bconv.FCBilinear(5, 3), torch.randn(2, 5)
            >>> torch.allclose(bconv.decompose(layer).contributions(x).sum(2), layer(x), atol=1e-5)
            True
        """
        x = self.patches.as_input(x, self.vectors)
        return self._contributions(x, self._span_for(x))

    def _contributions(self, x: Tensor, span: Span | None) -> Tensor:
        if self.precise and x.dtype != torch.float64:
            return self.to(torch.float64).contributions(x.double()).to(x.dtype)
        values, activations = self.eigenvalues.detach(), self._activations(x, span)
        values = values[:, :, None, None] if self.patches.is_conv else values
        if activations.requires_grad or activations.dtype != values.dtype or is_traced(values):
            return activations.square() * values
        return activations.square_().mul_(values)  # fresh pages take longer than the arithmetic

    def reconstruct(self, x: Tensor) -> Tensor:
        """The output along each direction, from these filters, a residual and any folded maps.

        Args:
            x: the layer's input, [N, C_in, H, W] or [..., in_features].

        Returns:
            [N, m, H′, W′], at the size of the layer's output; or [..., m].

        Example:
            >>> layer, head, x = bconv.FCBilinear(5, 8), torch.randn(3, 8), torch.randn(2, 5)
            >>> rebuilt = bconv.decompose(layer, head).reconstruct(x)
            >>> torch.allclose(rebuilt, layer(x) @ head.T, atol=1e-4)
            True
        """
        x = self.patches.as_input(x, self.vectors)
        axis = self.patches.channel_axis
        if not self.eigenvalues.numel():
            y = self.contributions(x).sum(axis)
        else:
            values, vectors = self.unrounded()
            inputs = x.double() if self.precise else x
            count = max(1, int(units_needed(values).max()))
            step, parts = max(1, UNITS_PER_PASS // count), []
            for part in zip(values.split(step), vectors.split(step), strict=True):
                u, v = product_units(*part, count)
                units = self.patches.multiply(inputs, u.flatten(0, 1), v.flatten(0, 1))
                parts.append(units.unflatten(axis, (len(u), count)).sum(axis))
            y = torch.cat(parts, axis)
            y = y.to(x.dtype) if self.precise else y
        if self.constants is not None:
            y = y + (self.constants[:, None, None] if self.patches.is_conv else self.constants)
        if self.linear is not None:
            return y + replace(self.patches, biased=False).respond(x, self.linear.flatten(1))
        if not self.residual:
            return y
        if self.directions is None:
            return y + x
        return y + torch.einsum("mc,...chw->...mhw", self.directions, x)

    def effective_rank(self) -> Tensor:
        """About how many filters matter along each direction: [m], and differentiable.

        It is the exponential of the entropy of `|λ| / Σ|λ|`, or 0 where all λ are zero.

        Example:
            >>> spectrum = bconv.decompose(bconv.BConv2D(3, 8, 3), torch.randn(4, 8))
            >>> spectrum.top(1).effective_rank().tolist()
            [1.0, 1.0, 1.0, 1.0]
        """
        sizes = self.eigenvalues.abs()
        total = sizes.sum(1, keepdim=True)
        shares = sizes / total.where(total > 0, 1)
        entropy = -(shares * shares.where(shares > 0, 1).log()).sum(1)
        return entropy.exp() * (total[:, 0] > 0)

    def detach(self) -> "Spectrum":
        """The same spectrum, with eigenvalues that carry no gradient."""
        return self._replace(eigenvalues=self.eigenvalues.detach())

    def to(self, target: torch.device | torch.dtype | str) -> "Spectrum":
        """The spectrum on another device, or in another dtype.

        Args:
            target: a device or a floating-point dtype. Float64 shows all digits of `precise`.

        Example:
            >>> bconv.decompose(bconv.FCBilinear(5, 3)).to(torch.float64)
            Spectrum(filters=[3, 2, 5], dtype=torch.float64)
        """
        if isinstance(target, torch.dtype) and not target.is_floating_point:
            raise TypeError(f"a spectrum needs a floating-point dtype; got {target}")
        values, vectors = self.eigenvalues.to(target), self.vectors.to(target)
        moved: dict[str, Any] = {name: t.to(target) for name, t in self._by_direction().items()}
        precise = None
        if self.precise:
            exact_values, exact_vectors = (part.to(vectors.device) for part in self.unrounded())
            precise = exact_values, exact_vectors
            values = values - values.detach() + exact_values.to(values)
            vectors = exact_vectors.to(vectors)
        result = self._replace(eigenvalues=values, vectors=vectors, precise=precise, **moved)
        # Once widened again, its dtype would no longer tell how roughly it holds the eigenpairs.
        was_rounded = self.vectors.itemsize < 4 <= vectors.itemsize and not precise
        return marked(result, is_hand_made=True) if was_rounded else result

    def save(self, path: FilePath) -> None:
        """Writes a safetensors file at `path`. A failed save leaves an older file whole."""
        patches = asdict(self.patches)
        # Releases before 0.4.0 refuse this key, so it stays in just the files they would misread.
        is_spatial = self.directions is not None and self.directions.dim() == 4
        if not (
            is_spatial or any(self.patches.skip) or self._by_direction().keys() - {"directions"}
        ):
            del patches["skip"]
        layer = {"patches": patches, "residual": self.residual, "hand_made": self.is_hand_made}
        FORMAT.save(path, self._tensors(), {"layer": json.dumps(layer)})

    @staticmethod
    def load(path: FilePath) -> "Spectrum":
        """The spectrum that `save` wrote at `path`, on the CPU. Loading runs no code."""
        tensors, metadata = FORMAT.load(path)
        try:
            layer = json.loads(metadata["layer"])
            fields = layer["patches"].items()
            patches = Patches(**{k: tuple(v) if isinstance(v, list) else v for k, v in fields})  # type: ignore[arg-type]
            arrays = tensors["eigenvalues"], tensors["vectors"], tensors.get("directions")
            extras, precise = (tensors.get("linear"), tensors.get("constants")), None
            if "precise_vectors" in tensors:
                precise = tensors["precise_eigenvalues"], tensors["precise_vectors"]
            spectrum = Spectrum(*arrays, patches, layer["residual"], precise, *extras)
            return marked(spectrum, is_hand_made=layer.get("hand_made", False))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} does not hold a whole spectrum: {error!r}") from error

    def _tensors(self) -> dict[str, Tensor]:
        tensors = {"eigenvalues": self.eigenvalues, "vectors": self.vectors}
        if self.precise:
            values, vectors = self.unrounded()
            tensors |= {"precise_eigenvalues": values, "precise_vectors": vectors}
        return tensors | self._by_direction()


def filter_labels(spectrum: Spectrum) -> list[str]:
    """A caption for each filter, direction by direction."""
    return [
        f"{label}, filter {i}, λ = {value:+.3g}"
        for label, values in zip(spectrum.labels, spectrum.eigenvalues.tolist(), strict=True)
        for i, value in enumerate(values)
    ]


def marked(spectrum: Spectrum, *, is_hand_made: bool) -> Spectrum:
    """Sets that field of a new spectrum, and returns it."""
    object.__setattr__(spectrum, "is_hand_made", is_hand_made)
    return spectrum
