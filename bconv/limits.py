"""Checks that a size is in range. It loads no torch, so that a refusal is quick."""

from numbers import Integral


def check_size(name: str, value: object, most: int, *, least: int = 1) -> None:
    """Raises a ValueError unless `value` is a whole number from `least` to `most`.

    `name` is the argument, or a product of several, as the user would write it:

        check_size("envs × rollout", envs * rollout, 2**24)
    """
    if not (isinstance(value, Integral) and least <= int(value) <= most):
        raise ValueError(f"{name} must be a whole number from {least:,} to {most:,}; got {value!r}")
