"""Trains all seeds of a model as one batched computation."""

import copy
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.func import functional_call, stack_module_state, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.optim.adamw import adamw

from bconv.algebra.models import Mlp
from bconv.algebra.plan import EQUAL_LOSS, TARGET_ACCURACY, WEIGHT_DECAY, AlgebraPlan
from bconv.algebra.tasks import Task
from bconv.spectra.memory import check_bytes

ACCURACY, LOSS = "accuracy", "loss"
# A cycle is learned in a few hundred steps, and its measures follow the logits' scale closely.
_STEPS_BETWEEN_CHECKS = {False: 100, True: 5}


@dataclass(frozen=True, eq=False)
class Trained:
    """One seed's model when it first met a stop's condition, or at the end of the budget."""

    model: Mlp
    seed: int
    stop: str
    reached: bool
    steps: int
    accuracy: float
    loss: float


def weight_decay(task: Task, plan: AlgebraPlan) -> float:
    default = 0.0 if task.is_cycle else WEIGHT_DECAY
    return default if plan.weight_decay is None else plan.weight_decay


def seeded_model(task: Task, model: str, plan: AlgebraPlan, seed: int) -> Mlp:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return Mlp(task, plan.layers(model), plan.embedding, plan.hidden)


def check_memory(task: Task, model: str, plan: AlgebraPlan) -> None:
    """Refuses sizes that are each within their limit, but together would not fit in memory."""
    kinds, embedding, hidden = plan.layers(model), plan.embedding, plan.hidden
    weights = task.symbols * (embedding + hidden)
    weights += 2 * hidden * (2 * embedding + (len(kinds) - 1) * hidden)
    pairs = task.table.numel()
    at_once = pairs if task.is_cycle else min(pairs, max(plan.batch, pairs // 10))
    activations = at_once * (embedding + len(kinds) * hidden + task.size)
    # With each weight's gradient, two moments and copies; and each seed's shuffled table.
    training = plan.seeds * (7 * weights + 4 * activations + 16 * pairs)
    measuring = 4 * pairs * (embedding + hidden)
    if kinds == ["bilinear"]:
        measuring += 16 * task.size * embedding**2  # from_weights' forms
    check_bytes(
        f"{plan.seeds:,} seeds of {model} on {task.name}",
        4 * (training + measuring),
        torch.device("cpu"),
        "Lower seeds, depth, embedding, hidden or batch",
    )


class SeedData:
    """One seed's split and order of batches, which all models share."""

    def __init__(self, task: Task, seed: int) -> None:
        self.generator = torch.Generator().manual_seed(seed)
        self.training, self.validation = task.split(self.generator)

    def epoch(self, batch: int) -> Tensor:
        """[batches, batch] entries. Those that fill no whole batch sit this epoch out."""
        batch = min(batch, len(self.training))
        order = torch.randperm(len(self.training), generator=self.generator)
        return self.training[order[: len(order) // batch * batch]].view(-1, batch)


class Ensemble:
    """The seeds' weights, stacked. Their losses add up, so each gets its own gradient.

    At these sizes Python, vmap and autograd cost more than the arithmetic, so a step runs a trace
    of the bare operations.
    """

    def __init__(self, task: Task, model: str, plan: AlgebraPlan) -> None:
        models = [seeded_model(task, model, plan, seed) for seed in range(plan.seeds)]
        self.template, self.weights = models[0], stack_module_state(models)[0]
        self.data = [SeedData(task, seed) for seed in range(plan.seeds)]
        self.batch = min(plan.batch, len(self.data[0].training))
        self.columns = torch.stack([*task.pairs(), task.table.flatten()])
        self.validation = self.columns[:, torch.stack([d.validation for d in self.data])]
        self._batches = self._endless_batches()

        example = self.validation.new_zeros(3, plan.seeds, self.batch)
        # In their gradients' layout, since the fused optimiser pairs elements by their place.
        gradients = self._gradients(example, *self.weights.values())
        for (name, weight), gradient in zip(self.weights.items(), gradients, strict=True):
            self.weights[name] = torch.empty_like(gradient).copy_(weight.detach()).requires_grad_()
        weights = list(self.weights.values())
        trace = make_fx(lambda *tensors: _as_stored(self._gradients(*tensors)))(example, *weights)
        self._traced, weights = _without_idle_views(trace).forward, _as_stored(weights)
        averages, squares = ([torch.zeros_like(weight) for weight in weights] for _ in range(2))
        self._adamw = functools.partial(
            adamw,
            weights,
            exp_avgs=averages,
            exp_avg_sqs=squares,
            max_exp_avg_sqs=[],
            state_steps=[torch.zeros(()) for _ in weights],
            fused=True,
            amsgrad=False,
            maximize=False,
            beta1=0.9,
            beta2=0.999,
            lr=plan.learning_rate,
            weight_decay=weight_decay(task, plan),
            eps=1e-8 * self.batch,  # the gradients are sums over the batch, not means
        )

    @torch.no_grad()
    def step(self) -> None:
        self._adamw(list(self._traced(next(self._batches), *self.weights.values())))

    @torch.no_grad()
    def validate(self) -> tuple[list[float], list[float]]:
        """Each seed's accuracy and loss."""
        a, b, answers = self.validation
        logits = self._logits(list(self.weights.values()), a, b)
        losses = F.cross_entropy(logits.flatten(0, 1), answers.flatten(), reduction="none")
        right = logits.argmax(2) == answers
        return right.double().mean(1).tolist(), losses.view_as(answers).mean(1).tolist()

    def model(self, seed: int) -> Mlp:
        model = copy.deepcopy(self.template)
        model.load_state_dict({name: weight[seed] for name, weight in self.weights.items()})
        return model

    def _logits(self, weights: Sequence[Tensor], a: Tensor, b: Tensor) -> Tensor:
        named = dict(zip(self.weights, weights, strict=True))
        return vmap(lambda own, *inputs: functional_call(self.template, own, inputs))(named, a, b)

    def _gradients(self, batch: Tensor, *weights: Tensor) -> Sequence[Tensor]:
        a, b, answers = batch
        with torch.enable_grad():
            logits = self._logits(weights, a, b)
        # The cross-entropy's gradient, in one pass over the logits where autograd takes four.
        errors = logits.detach().softmax(2).scatter_(2, answers[..., None], -1, reduce="add")
        return torch.autograd.grad(logits, weights, errors)

    def _endless_batches(self) -> Iterator[Tensor]:
        while True:
            entries = torch.stack([data.epoch(self.batch) for data in self.data], 1)
            yield from self.columns[:, entries].movedim(1, 0).contiguous()


def _as_stored(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Contiguous views. The fused optimiser would copy any other gradient."""
    return [(each if each.is_contiguous() else each.mT).detach() for each in tensors]


def _without_idle_views(trace: fx.GraphModule) -> fx.GraphModule:
    """Removes the views that change nothing, of which vmap leaves many."""
    aten = torch.ops.aten
    views = [op.default for op in (aten.view, aten._unsafe_view, aten.expand, aten.detach)]
    for node in list(trace.graph.nodes):
        if node.target in views and node.meta["val"].shape == node.args[0].meta["val"].shape:
            node.replace_all_uses_with(node.args[0])
            trace.graph.erase_node(node)
    trace.recompile()
    return trace


def train_seeds(task: Task, model: str, plan: AlgebraPlan | None = None) -> list[Trained]:
    """Trains all seeds of one model on a task, as one batched computation.

    A seed is taken at over 99% validation accuracy; on a cycle at 100%, and again at equal loss.
    One that does not get there is taken after the plan's last step.

    Args:
        task: what to learn.
        model: "bilinear", "swiglu", "relu", or a stack such as "bilinear+relu".
        plan: the sizes and the training; by default `AlgebraPlan()`.

    Returns:
        A list with an entry for each seed and stop. It has the `model`, `seed`, `stop`, `steps`,
        `accuracy` and `loss`, and says whether it `reached` that stop.

    Example:
        >>> from bconv import algebra
        >>> task, plan = algebra.make_task("add", 5), algebra.AlgebraPlan(seeds=2, steps=2)
        >>> first, second = algebra.train_seeds(task, "bilinear", plan)
        >>> algebra.from_weights(first.model, task).shape
        torch.Size([5, 5, 5])
    """
    plan = plan or AlgebraPlan()
    check_memory(task, model, plan)
    stops = (ACCURACY, LOSS) if task.is_cycle else (ACCURACY,)
    ensemble, found = Ensemble(task, model, plan), {}
    for step in range(1, plan.steps + 1):
        ensemble.step()
        if step % _STEPS_BETWEEN_CHECKS[task.is_cycle] and step < plan.steps:
            continue
        for seed, (accuracy, loss) in enumerate(zip(*ensemble.validate(), strict=True)):
            for stop in stops:
                # With one wrong state, no power of a cycle's matrix would be always right.
                accurate = accuracy == 1 if task.is_cycle else accuracy > TARGET_ACCURACY
                reached = accurate and (stop == ACCURACY or loss < EQUAL_LOSS)
                if (stop, seed) not in found and (reached or step == plan.steps):
                    copied = ensemble.model(seed)
                    found[stop, seed] = Trained(copied, seed, stop, reached, step, accuracy, loss)
        if len(found) == len(stops) * plan.seeds:
            break
    return [found[key] for key in sorted(found)]
