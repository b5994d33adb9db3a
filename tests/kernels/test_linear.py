import bconv_kernels as kernels
import pytest
import torch

from tests.kernels.support import TOLERANCE, assert_close, blank, random_layer


@pytest.mark.parametrize(
    ("rows", "features", "out_features", "options"),
    [
        (70, 37, 41, {}),
        (3, 20, 20, {"biased": (False,), "residual": True}),
        (1, 1, 1, {}),
        (5, 130, 8, {"dtype": torch.bfloat16}),
    ],
    ids=["ragged", "relu", "scalar", "bfloat16"],
)
def test_values_and_gradients(rows, features, out_features, options):
    layer = random_layer((rows, features, 1, 1), out_features, (1, 1), **options)
    expected = {
        key: value.squeeze((2, 3)) if value.ndim == 4 else value
        for key, value in layer.reference().items()
    }
    # Transposed in memory.
    x, grad, *weights = (
        t.flatten(1).T.contiguous().T for t in (layer.x, layer.grad, *layer.weights)
    )
    candidates = kernels.linear_candidates(
        kernels.linear_problem(x, weights, layer.problem.residual)
    )
    assert {candidate.name for candidate in candidates} >= {"direct-64", "stacked"}
    for candidate in candidates:
        actual = {key: blank(value.shape, x.dtype) for key, value in expected.items()}
        out, branches, grad_x, *stacked = actual.values()
        candidate.forward(x, weights, layer.biases, out, branches)
        candidate.backward(
            grad, x, weights, branches, grad_x, *(g.chunk(len(weights)) for g in stacked)
        )
        assert_close(actual, expected, TOLERANCE[x.dtype])
