"""How far a result is from float64 PyTorch's, and how far it may be."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

# bconv may have this multiple of plain PyTorch's error. Its transforms reach 2.4 on a GPU.
PLAIN_MULTIPLE = 4


def relative_rms_error(actual: Tensor, expected: Tensor) -> float:
    error = (actual.detach().to(expected) - expected.detach()).norm()
    return (error / expected.detach().norm()).item() if error != 0 else 0.0


def largest_limit(epsilon: float) -> float:
    """The error that no form may exceed. Long sums make errors of many ε in float32 and float64."""
    return max(16 * epsilon, min(1e-4, 1e3 * epsilon))


def limit_beside(plain_error: float, epsilon: float) -> float:
    """bconv's limit. The floor is for where plain PyTorch is lucky, or declines to use TF32."""
    floor = largest_limit(epsilon) / 8
    return min(max(floor, PLAIN_MULTIPLE * plain_error), largest_limit(epsilon))


def checked_error(
    who: str, what: str, actual: Tensor, expected: Tensor, limit: float, element_limit: float
) -> float:
    """The relative RMS error. Raises ArithmeticError if it is NaN or over `limit`.

    A few wrong elements hide in the RMS of millions, so each one's error is held to
    `element_limit`, as a share of the largest element.
    """
    if actual.shape != expected.shape:
        raise ArithmeticError(
            f"{who}: the shape of the {what} is {list(actual.shape)}, not {list(expected.shape)}"
        )
    error = relative_rms_error(actual, expected)
    if not error <= limit:
        raise ArithmeticError(
            f"{who}: the relative error of the {what} is {error:.1e}, over {limit:.1e}"
        )
    worst, largest = (actual.detach().to(expected) - expected).abs().max(), expected.abs().max()
    if not worst <= element_limit * largest:
        raise ArithmeticError(
            f"{who}: an element of the {what} is off by {worst / largest:.1e} of the largest, "
            f"over {element_limit:.1e}"
        )
    return error


def checked_errors(
    who: str,
    actual: Mapping[str, Tensor],
    expected: Mapping[str, Tensor],
    epsilon: float,
    plain_errors: Mapping[str, float],
) -> dict[str, float]:
    """`checked_error` of each tensor, beside plain PyTorch's error where that is given."""
    largest, errors = largest_limit(epsilon), {}
    for name, value in expected.items():
        limit = limit_beside(plain_errors[name], epsilon) if name in plain_errors else largest
        errors[name] = checked_error(who, name, actual[name], value, limit, largest)
    return errors


def fill_with_nan(results: Iterable[Tensor]) -> None:
    """Memory gets reused, so a kernel that wrote nothing could inherit another's right values."""
    for result in results:
        result.detach().fill_(torch.nan)
