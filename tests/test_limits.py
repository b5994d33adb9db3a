import numpy as np
import pytest

from bconv.limits import check_size


@pytest.mark.parametrize("value", [1, 5000, 2, 0, 5001, np.int64(7), 10**24, 2.5, "3", None])
def test_only_whole_numbers_in_range_pass(value):
    if value in (2, 7, 5000):
        check_size("envs", value, 5000, least=2)
        return
    with pytest.raises(ValueError) as refusal:
        check_size("envs", value, 5000, least=2)
    assert str(refusal.value) == f"envs must be a whole number from 2 to 5,000; got {value!r}"
