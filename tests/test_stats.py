import math

import numpy as np
import pytest
from scipy import stats

from bconv.stats import (
    Estimate,
    difference_interval,
    mean_interval,
    score_interval,
    wilson_interval,
)


@pytest.mark.parametrize(
    ("successes", "trials", "low", "high"),
    [(50, 100, 0.4038, 0.5962), (0, 20, 0.0, 0.1611), (20, 20, 0.8389, 1.0)],
)
def test_wilson_interval(successes, trials, low, high):
    share = wilson_interval(successes, trials)
    assert (share.value, share.count) == (successes / trials, trials)
    assert (share.low, share.high) == pytest.approx((low, high), abs=5e-5)


@pytest.mark.parametrize("confidence", [0.5, 0.95, 0.999])
@pytest.mark.parametrize("trials", [1, 7, 1000])
def test_wilson_interval_is_scipys(trials, confidence):
    for successes in {0, 1, trials // 3, trials - 1, trials}:
        share = wilson_interval(successes, trials, confidence)
        expected = stats.binomtest(successes, trials).proportion_ci(confidence, method="wilson")
        assert (share.low, share.high) == pytest.approx(tuple(expected), rel=1e-12)


def test_mean_interval_uses_students_t():
    mean = mean_interval([1, 2, 3])
    half_width = 4.30265 / math.sqrt(3)
    assert (mean.value, mean.low, mean.high) == pytest.approx(
        (2, 2 - half_width, 2 + half_width), abs=1e-5
    )
    assert f"{mean:.1f}" == "2.0 [-0.5, 4.5]"


def test_one_sample_has_no_interval_and_equal_samples_no_width():
    assert mean_interval([7]) == Estimate(7, None, None, 1)
    assert f"{mean_interval([7]):.0f}" == "7"
    assert mean_interval([7, 7]) == Estimate(7, 7, 7, 2)


def test_an_interval_that_spans_the_threshold_decides_nothing():
    share = Estimate(0.983, 0.947, 0.999, 30)
    assert [share.at_least(t) for t in (0.9, 0.947, 0.95, 0.99, 1)] == [
        True,
        True,
        None,
        None,
        False,
    ]
    assert Estimate(1, None, None, 1).at_least(0.5) is None


def test_a_difference_has_newcombes_interval():
    found = difference_interval(wilson_interval(56, 70), wilson_interval(48, 80))
    assert (found.value, found.low, found.high) == pytest.approx((0.2, 0.0524, 0.3339), abs=5e-5)


def test_a_perfect_score_on_few_samples_is_uncertain():
    found = score_interval(lambda weights: np.ones(len(weights)), np.arange(20) // 2)
    assert (found.value, found.low, found.high) == pytest.approx((1, 0.8389, 1), abs=5e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: wilson_interval(0, 0), "0 of 0"),
        (lambda: wilson_interval(3, 2), "3 of 2"),
        (lambda: wilson_interval(1, 2, confidence=95), "such as 0.95"),
        (lambda: mean_interval([]), "got none"),
        (lambda: mean_interval([1, math.nan]), "finite"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
