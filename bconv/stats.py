"""Computes estimates with confidence intervals."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy import special  # scipy.stats would add a second to every command

CONFIDENCE = 0.95
RESAMPLES = 400


@dataclass(frozen=True)
class Estimate:
    """A value estimated from samples, with its confidence interval. It formats as a number does.

    Attributes:
        value: the estimate.
        low: the interval's lower end; None where one sample gives no interval.
        high: its upper end, or None.
        count: the number of samples.

    Example:
        >>> from bconv.stats import Estimate
        >>> f"{Estimate(0.42, 0.39, 0.451, 1000):.1%}"
        '42.0% [39.0%, 45.1%]'
    """

    value: float
    low: float | None
    high: float | None
    count: int

    def within(self, least: float, most: float = math.inf) -> "Estimate":
        """The same estimate, with its interval cut off at the values that are possible."""
        if self.low is None or self.high is None:
            return self
        return replace(self, low=max(float(least), self.low), high=min(float(most), self.high))

    def at_least(self, threshold: float) -> bool | None:
        """Whether the true value reaches `threshold`; None if the interval spans it, or is missing.

        >>> from bconv.stats import Estimate
        >>> Estimate(0.983, 0.947, 1.0, 30).at_least(0.99) is None
        True
        """
        if self.low is None or self.high is None or self.low < threshold <= self.high:
            return None
        return self.low >= threshold

    def __format__(self, spec: str) -> str:
        """f"{estimate:.1%}" gives "42.0% [39.0%, 45.1%]"."""
        if self.low is None or self.high is None:
            return format(self.value, spec)
        return f"{self.value:{spec}} [{self.low:{spec}}, {self.high:{spec}}]"


def wilson_interval(successes: int, trials: int, confidence: float = CONFIDENCE) -> Estimate:
    """A share of successes, with Wilson's interval, which keeps its width at 0% and at 100%.

    Args:
        successes: from 0 to `trials`.
        trials: the number of independent trials.
        confidence: the interval's level.

    Returns:
        An :class:`Estimate` of the share.

    Example:
        >>> from bconv.stats import wilson_interval
        >>> f"{wilson_interval(20, 20):.0%}"
        '100% [84%, 100%]'
    """
    _check_confidence(confidence)
    if trials < 1 or not 0 <= successes <= trials:
        raise ValueError(
            f"need at least 1 trial and 0 to `trials` successes; got {successes} of {trials}"
        )
    z, share = float(special.ndtri((1 + confidence) / 2)), float(successes / trials)
    centre = (successes + z * z / 2) / (trials + z * z)
    half_width = z * math.sqrt(successes * (1 - share) + z * z / 4) / (trials + z * z)
    low = 0.0 if successes == 0 else float(centre - half_width)
    high = 1.0 if successes == trials else float(centre + half_width)
    return Estimate(share, low, high, int(trials))


def mean_interval(samples: Iterable[float], confidence: float = CONFIDENCE) -> Estimate:
    """The mean of independent samples, with Student's t interval.

    Args:
        samples: finite numbers, such as one score for each training seed.
        confidence: the interval's level.

    Returns:
        An :class:`Estimate` of the mean. One sample gives no interval.

    Example:
        >>> from bconv.stats import mean_interval
        >>> f"{mean_interval([9.0, 9.5, 10.0]):.1f}"
        '9.5 [8.3, 10.7]'
    """
    _check_confidence(confidence)
    values = np.fromiter(samples, np.float64)
    count = len(values)
    if count == 0:
        raise ValueError("a mean needs at least 1 sample; got none")
    if not np.isfinite(values).all():
        raise ValueError(f"samples must be finite; got {values[~np.isfinite(values)][0]}")
    mean = float(values.mean())
    if count == 1:
        return Estimate(mean, None, None, 1)
    quantile = special.stdtrit(count - 1, (1 + confidence) / 2)
    half_width = float(quantile * values.std(ddof=1) / math.sqrt(count))
    return Estimate(mean, mean - half_width, mean + half_width, count)


def difference_interval(a: Estimate, b: Estimate, factor: float = 1.0) -> Estimate:
    """a − factor·b for a positive factor, with Newcombe's interval from the two intervals.

    It takes the estimates to be independent, so it is too wide where they rise and fall together.

    >>> from bconv.stats import difference_interval, wilson_interval
    >>> f"{difference_interval(wilson_interval(56, 70), wilson_interval(48, 80)):.2f}"
    '0.20 [0.05, 0.33]'
    """
    value, count = a.value - factor * b.value, min(a.count, b.count)
    if a.low is None or a.high is None or b.low is None or b.high is None:
        return Estimate(value, None, None, count)
    below = math.hypot(a.value - a.low, factor * (b.high - b.value))
    above = math.hypot(a.high - a.value, factor * (b.value - b.low))
    return Estimate(value, value - below, value + above, count)


def bootstrap_interval(
    statistic: Callable[[NDArray[np.float64]], NDArray[np.float64]], groups: NDArray
) -> Estimate:
    """A percentile interval for a statistic of samples that depend on each other within `groups`.

    `statistic` maps weights [draws, samples], how often each sample was drawn, to values [draws].
    """
    names, member = np.unique(groups, return_inverse=True)
    even = np.full(len(names), 1 / len(names))
    draws = np.random.default_rng(0).multinomial(len(names), even, RESAMPLES)[:, member]
    value, *values = statistic(np.vstack([np.ones(len(member)), draws]))
    low, high = np.nanquantile(values, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    return Estimate(float(value), float(min(low, value)), float(max(high, value)), len(names))


def score_interval(
    statistic: Callable[[NDArray[np.float64]], NDArray[np.float64]], groups: NDArray
) -> Estimate:
    """`bootstrap_interval` for a score in [0, 1], such as F1, but never narrower than Wilson's.

    Resampling finds no spread in a perfect score, however few the samples are.

    >>> from bconv.stats import score_interval
    >>> f"{score_interval(lambda weights: np.ones(len(weights)), np.arange(60)):.2f}"
    '1.00 [0.94, 1.00]'
    """
    found = bootstrap_interval(statistic, groups)
    share = wilson_interval(round(found.value * len(groups)), len(groups))
    ends = [end for each in (found, share) for end in (each.low, each.high) if end is not None]
    return replace(found, low=min(ends), high=max(ends))


def _check_confidence(confidence: float) -> None:
    if not 0 < confidence < 1:
        raise ValueError(f"confidence must lie between 0 and 1, such as 0.95; got {confidence}")
