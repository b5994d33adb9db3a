"""Computes a model's interaction matrices: M[k, a, b] is class k's logit for inputs a and b."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bconv.algebra.models import Mlp
from bconv.algebra.tasks import Task
from bconv.nn import FCBilinear
from bconv.spectra import b_sym


@torch.no_grad()
def from_logits(model: Mlp, task: Task) -> Tensor:
    """Any model's interaction matrices, found by running it on every pair.

    Args:
        model: an `Mlp` for the task.
        task: it gives the pairs.

    Returns:
        M [classes, a, b] in float64, where M[k, a, b] is class k's logit for the inputs a and b.

    Example:
        >>> from bconv import algebra
        >>> task = algebra.make_task("add", 7)
        >>> algebra.from_logits(algebra.Mlp(task, ["relu"]), task).shape
        torch.Size([7, 7, 7])
    """
    return model(*task.pairs()).T.unflatten(1, task.table.shape).double()


@torch.no_grad()
def from_weights(model: Mlp, task: Task) -> Tensor:
    """A bilinear model's interaction matrices, read from its weights without running it.

    Args:
        model: an `Mlp` for the task, with one bilinear layer.
        task: it gives the pairs.

    Returns:
        M [classes, a, b] in float64, as from `from_logits`.

    Example:
        >>> from bconv import algebra
        >>> task = algebra.make_task("add", 7)
        >>> model = algebra.Mlp(task, ["bilinear"])
        >>> read, run = algebra.from_weights(model, task), algebra.from_logits(model, task)
        >>> torch.allclose(read, run, atol=1e-5)
        True
    """
    layer = model.layers[0]
    if len(model.layers) > 1 or not isinstance(layer, FCBilinear) or layer.gate:
        raise ValueError(
            "only a model of one bilinear layer, with no gate, can be read so; use from_logits"
        )
    # layer(x, y) is a one-input layer on [x; y], and each class's form is that one's corner.
    size = layer.in_features
    joined = FCBilinear(2 * size, layer.out_features, device="meta")
    u, v = F.pad(layer.weight_u, (0, size)), F.pad(layer.weight_v, (size, 0))
    joined.take_parameters(nn.Parameter(u.double()), nn.Parameter(v.double()), None, None)
    forms = 2 * b_sym(joined, model.head.weight.double())[:, :size, size:]
    firsts, seconds = (model.embedding.weight[each.unique()].double() for each in task.pairs())
    return firsts @ forms @ seconds.T
