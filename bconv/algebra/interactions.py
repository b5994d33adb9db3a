"""M[k, a, b]: class k's logit for the inputs a and b."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bconv.algebra.models import Mlp
from bconv.algebra.tasks import Task
from bconv.nn import FCBilinear
from bconv.spectra import b_sym


@torch.no_grad()
def from_logits(model: Mlp, task: Task) -> Tensor:
    """For any model, by running it on every pair."""
    return model(*task.pairs()).T.unflatten(1, task.table.shape).double()


@torch.no_grad()
def from_weights(model: Mlp, task: Task) -> Tensor:
    """For one bilinear layer, without running it."""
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
