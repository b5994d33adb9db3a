"""Linear probes: logistic regression on a layer's output, beside two controls."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn

from bconv.records import Record
from bconv.spectra.patches import check_finite
from bconv.stats import Estimate, score_interval
from bconv.storage import FileFormat, FilePath
from bconv.study.examples import Examples
from bconv.study.layers import layer_names, logits_layer, sample_frames, trace_calls
from bconv.study.passes import activations, layer_outputs
from bconv.study.scales import centred, expand_scales, output_scales
from bconv.study.untrained import untrained

FORMAT = FileFormat("bconv-probe", version=1, noun="probe")
# scikit-learn's C, for centred features, in the units of scales.py, whose mean squared length is 1.
INVERSE_PENALTY = 1000.0
_LARGEST_GRAM = 4096
_GRAM_ROWS = 256


@dataclass(frozen=True, eq=False)
class Probe:
    """A linear classifier of a layer's output, as :func:`fit_probe` gives.

    Args:
        layer: the layer's name.
        concept: the concept's name.
        classes: two have one score, which is positive for the second; more have one each.
        weights: [scores, ...], each of the shape of the layer's output for one frame.
        biases: [scores].

    Example:
        >>> from bconv import study
        >>> probe = study.Probe("fc", "sign", ["minus", "plus"], torch.ones(1, 2), torch.zeros(1))
        >>> probe.predict(torch.tensor([[1.0, 2.0], [1.0, -2.0]])).tolist()
        ['plus', 'minus']
    """

    layer: str
    concept: str
    classes: Sequence[bool | int | float | str]
    weights: Tensor
    biases: Tensor

    def scores(self, outputs: Tensor) -> Tensor:
        """The scores [N, scores] for `outputs`, the layer's, of shape [N, ...]."""
        rows = outputs.reshape(len(outputs), -1)
        rows = rows if rows.is_floating_point() else rows.to(self.weights.dtype)
        weights = self.weights.reshape(len(self.weights), -1).to(rows)
        return torch.addmm(self.biases.to(rows), rows, weights.T)

    def predict(self, outputs: Tensor) -> NDArray:
        """The likeliest classes [N] for `outputs`, the layer's, of shape [N, ...]."""
        scores = self.scores(outputs).cpu()
        best = (scores[:, 0] > 0).long() if scores.shape[1] == 1 else scores.argmax(1)
        return np.array(self.classes)[best.numpy()]

    def save(self, path: FilePath) -> None:
        """Writes the probe to `path`, as a safetensors file."""
        notes = {"layer": self.layer, "concept": self.concept, "classes": json.dumps(self.classes)}
        FORMAT.save(path, {"weights": self.weights, "biases": self.biases}, notes)

    @staticmethod
    def load(path: FilePath) -> "Probe":
        """Reads the probe that `save` wrote to `path`."""
        tensors, notes = FORMAT.load(path)
        try:
            classes, arrays = json.loads(notes["classes"]), (tensors["weights"], tensors["biases"])
            return Probe(notes["layer"], notes["concept"], classes, *arrays)
        except (KeyError, ValueError) as error:
            raise ValueError(f"{path} does not hold a whole probe: {error!r}") from error


@dataclass(frozen=True)
class ProbeScore:
    """One probe's F1 on the test groups; with more than two classes, its mean over them."""

    concept: str
    layer: str
    f1: Estimate
    shuffled: Estimate  # fitted to shuffled labels
    untrained: Estimate  # fitted to a network with fresh weights


@dataclass(frozen=True)
class ProbeScores(Record):
    """The scores from `probe_layers`."""

    FORMAT = "bconv-probe-scores"
    NOUN = "probes' scores"

    rows: list[ProbeScore]


def fit_probe(
    agent: nn.Module, layer: str, examples: Examples, concept: str | None = None
) -> Probe:
    """Fits a logistic regression for one concept to the output of any layer.

    Args:
        agent: any module.
        layer: the layer's name.
        examples: only their part to fit on is seen.
        concept: its name, if the examples have several.

    Returns:
        A :class:`Probe`.

    Example:
        >>> from bconv import study
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
        >>> x = torch.linspace(-1, 1, 40)[:, None].sign() * torch.ones(4)
        >>> examples = study.Examples(x, {"positive": x[:, 0] > 0}, groups=np.arange(40) % 20)
        >>> probe = study.fit_probe(model, "0", examples)
        >>> probe.predict(study.activations(model, x[[0, -1]], "0")["0"]).tolist()
        [False, True]
    """
    (name, labels), fit = examples.label(concept), examples.rows["fit"]
    outputs = activations(agent, examples.frames[fit], layer)[layer]
    logits = logits_layer(trace_calls(agent, sample_frames(agent, examples.frames)))
    return _Regression(agent, layer, outputs, layer == logits).fit(name, labels[fit])


def probe_layers(
    agent: nn.Module, examples: Examples, layers: Sequence[str] | None = None
) -> tuple[ProbeScores, list[Probe]]:
    """Fits a probe for every concept to each layer, and scores it beside two controls.

    Args:
        agent: any module.
        examples: probes are fitted to one part of them, and scored on another.
        layers: their names; by default, all that the module calls.

    Returns:
        The scores and the probes, in one order. Each of the scores' `rows` has `concept`, `layer`
        and three F1 scores with intervals: the probe's `f1`, one for `shuffled` labels, and one for
        the `untrained` module.

    Example:
        >>> from bconv import study
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
        >>> x = torch.linspace(-1, 1, 40)[:, None].sign() * torch.ones(4)
        >>> examples = study.Examples(x, {"positive": x[:, 0] > 0}, groups=np.arange(40) % 20)
        >>> scores, probes = study.probe_layers(model, examples, ["0", "2"])
        >>> [(row.layer, row.f1.value) for row in scores.rows]
        [('0', 1.0), ('2', 1.0)]
    """
    names = layer_names(agent, examples.frames) if layers is None else layers
    (fit, _, test), random = examples.rows.values(), np.random.default_rng(examples.seed)
    frames = examples.frames[np.concatenate([fit, test])]
    logits = logits_layer(trace_calls(agent, sample_frames(agent, frames)))

    def fitted(shuffled: bool) -> Iterator[tuple[Probe, list[Estimate]]]:
        for layer, outputs in layer_outputs(agent, frames, names):
            regression = _Regression(agent, layer, outputs[: len(fit)], layer == logits)
            for concept, labels in examples.labels.items():
                probes = [regression.fit(concept, labels[fit])]
                if shuffled:
                    probes.append(regression.fit(concept, random.permutation(labels[fit])))
                yield probes[0], [f1(probe, outputs[len(fit) :]) for probe in probes]

    def f1(probe: Probe, outputs: Tensor) -> Estimate:
        truth, guesses = examples.labels[probe.concept][test], probe.predict(outputs)
        return f1_interval(truth, guesses, probe.classes, examples.groups[test])

    trained = list(fitted(shuffled=True))
    with untrained(agent, examples.seed):
        fresh = {(p.concept, p.layer): score for p, (score,) in fitted(shuffled=False)}
    rows = [
        ProbeScore(p.concept, p.layer, own, shuffled, fresh[p.concept, p.layer])
        for p, (own, shuffled) in trained
    ]
    return ProbeScores(rows), [probe for probe, _ in trained]


def f1_interval(truth: NDArray, guesses: NDArray, classes: Sequence, groups: NDArray) -> Estimate:
    scored = np.array(classes[1:] if len(classes) == 2 else classes)
    actual, claimed = (1.0 * (labels[:, None] == scored) for labels in (truth, guesses))

    def f1(weights: NDArray[np.float64]) -> NDArray[np.float64]:
        hits, total = weights @ (actual * claimed), weights @ (actual + claimed)
        return (2 * hits / np.maximum(total, 1)).mean(1)

    return score_interval(f1, groups)


class _Regression:
    """Fits any number of labellings of one set of outputs.

    Penalised weights lie in the span of the examples. With fewer examples than features, the
    solver gets the examples' coordinates in that span: a smaller problem with the same solution.
    """

    def __init__(self, agent: nn.Module, layer: str, outputs: Tensor, is_logits: bool) -> None:
        check_finite(f"the output of {layer}", outputs)
        self.layer, self.shape = layer, outputs.shape[1:]
        self.dtype = torch.promote_types(outputs.dtype, torch.float32)
        x = outputs.to("cpu", torch.float64, copy=True, memory_format=torch.contiguous_format)
        self.units = expand_scales(output_scales(agent, layer), x[0].numel())
        x = (centred(x, 1) if is_logits else x).reshape(len(x), -1).div_(self.units)
        self.mean = x.mean(0)
        self.scale = float(x.sub_(self.mean).norm()) / len(x) ** 0.5 or 1.0
        self.x = self.coordinates = x.div_(self.scale)
        if len(x) < min(x.shape[1], _LARGEST_GRAM):
            # Cholesky reads the lower triangle alone.
            gram = x.new_zeros(len(x), len(x))
            for start in range(0, len(x), _GRAM_ROWS):
                end = start + _GRAM_ROWS
                gram[start:end, :end] = x[start:end] @ x[:end].T
            gram.diagonal().add_(1e-9)
            self.coordinates = torch.linalg.cholesky(gram)

    def fit(self, concept: str, labels: NDArray) -> Probe:
        classes, numbers = np.unique(labels, return_inverse=True)
        # Scaling the features stands in for `C`, which scikit-learn 1.10 renames.
        root = INVERSE_PENALTY**0.5
        solver = LogisticRegression(
            class_weight="balanced", solver="newton-cg", tol=1e-6, max_iter=200
        )
        weights = root * torch.from_numpy(
            solver.fit(root * self.coordinates.numpy(), numbers).coef_
        )
        if self.coordinates is not self.x:
            mix = torch.linalg.solve_triangular(self.coordinates, weights, upper=False, left=False)
            weights = mix @ self.x
        weights = weights / self.scale
        biases = torch.from_numpy(solver.intercept_) - weights @ self.mean
        shaped = (weights / self.units).view(len(weights), *self.shape)
        return Probe(
            self.layer, concept, classes.tolist(), shaped.to(self.dtype), biases.to(self.dtype)
        )
