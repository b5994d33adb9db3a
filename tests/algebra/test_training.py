import pytest
import torch
import torch.nn.functional as F

from bconv import FCBilinear
from bconv.algebra import AlgebraPlan, Mlp, from_logits, from_weights, make_task, train_seeds
from bconv.algebra.training import SeedData, seeded_model
from tests.oracle import assert_close


def test_two_input_layer():
    layer, x, y = FCBilinear(5, 3, bias=True), torch.randn(4, 1, 5), torch.randn(6, 5)
    u, v, a, b = (parameter.double() for parameter in layer.parameters())
    assert_close(layer(x, y), (x.double() @ u.T + a) * (y.double() @ v.T + b))
    assert_close(layer(y, y), layer(y).double())
    with pytest.raises(ValueError, match=r"y must have shape \[..., 5\]; got \[6, 4\]"):
        layer(x, y[:, :4])


@pytest.mark.parametrize("name", ["mul", "cycle"])
def test_weights_and_logits_give_the_same_matrices(name):
    task = make_task(name, 13)
    model = Mlp(task, ["bilinear"], embedding=4).double()
    assert_close(from_weights(model, task), from_logits(model, task), 1e-12)
    assert torch.linalg.matrix_rank(from_logits(model, task)).max() == (1 if task.is_cycle else 4)
    with pytest.raises(ValueError, match="use from_logits"):
        from_weights(Mlp(task, ["relu"]), task)
    model.layers[0].gate = "silu"
    with pytest.raises(ValueError, match="with no gate"):
        from_weights(model, task)


@pytest.mark.parametrize("kind", ["bilinear", "swiglu", "relu+bilinear"])
def test_batched_seeds_equal_a_plain_loop(kind):
    task, plan = make_task("add", 11), AlgebraPlan(seeds=2, steps=12, batch=25, weight_decay=0.5)
    a, b = task.pairs()
    for trained in train_seeds(task, kind, plan):
        model, data = seeded_model(task, kind, plan, trained.seed), SeedData(task, trained.seed)
        assert not set(data.training.tolist()) & set(data.validation.tolist())
        optimiser = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0.5)
        for rows in torch.cat([data.epoch(25) for _ in range(3)]):
            optimiser.zero_grad()
            F.cross_entropy(model(a[rows], b[rows]), task.table.flatten()[rows]).backward()
            optimiser.step()
        assert (trained.steps, trained.reached) == (12, False)
        torch.testing.assert_close(trained.model.state_dict(), model.state_dict())


def test_each_seed_is_kept_as_it_was_at_its_stop():
    task = make_task("cycle", 20)
    found = train_seeds(task, "bilinear", AlgebraPlan(seeds=2, learning_rate=3e-3))
    assert [(each.stop, each.seed, each.reached) for each in found] == [
        (stop, seed, True) for stop in ("accuracy", "loss") for seed in (0, 1)
    ]
    for each in found:
        loss = F.cross_entropy(each.model(*task.pairs()), task.table.flatten()).item()
        assert loss == pytest.approx(each.loss, rel=1e-4)
        assert (loss < 0.1) == (each.stop == "loss")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"models": ["tanh"]}, "unknown model"),
        ({"seeds": 0}, "seeds"),
        ({"weight_decay": -1}, "decay"),
    ],
)
def test_bad_plans(settings, message):
    with pytest.raises(ValueError, match=message):
        AlgebraPlan(**settings)
