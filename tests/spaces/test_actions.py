import numpy as np
import pytest

from sekai.errors import InvalidAction
from sekai.spaces import Box, Dict, Discrete, MultiDiscrete
from sekai.spaces._actions import checked_action, checked_nested_action

BOX, SIDE, PAIR = Box(0, 1, (2,)), Discrete(3, start=-1), MultiDiscrete([2, 3])


@pytest.mark.parametrize(
    ("space", "action", "batch", "dtype"),
    [
        (BOX, [5, -5], None, np.float64),
        (BOX, np.ones((3, 2)), 3, np.float64),
        (SIDE, -1, None, np.int64),
        (SIDE, np.array([1, 0], np.uint8), 2, np.int64),
        (PAIR, (1, 2), None, np.int64),
    ],
)
def test_good_actions_come_back_as_new_arrays(space, action, batch, dtype):
    clean = checked_action(space, action, batch)
    np.testing.assert_array_equal(clean, np.array(action, dtype), strict=True)
    assert not np.shares_memory(clean, action)


@pytest.mark.parametrize(
    ("space", "action", "batch", "reason"),
    [
        (BOX, 0.5, None, "shape"),
        (BOX, [[1], [1, 2]], None, "shape"),
        (BOX, ["a", "b"], None, "finite"),
        (BOX, [[0, 0], [0, np.inf], [np.nan, 0]], 3, "sub-env 1 is not finite"),
        (SIDE, 1.0, None, "integer"),
        (SIDE, True, None, "integer"),
        (SIDE, 2, None, "range"),
        (SIDE, 10**30, None, "range"),
        (SIDE, np.uint64(2**64 - 1), None, "range"),
        (SIDE, [0, 1, -2], 3, "sub-env 2 is out of range"),
        (PAIR, [2, 2], None, "range"),
    ],
)
def test_bad_actions_name_the_cause(space, action, batch, reason):
    with pytest.raises(InvalidAction, match=reason):
        checked_action(space, action, batch)


def test_nested_actions_are_checked_part_by_part():
    space = Dict(size=BOX, side=SIDE)
    assert checked_nested_action(space, {"size": [[2, 3]], "side": [1]}, 1)["size"].tolist() == [[2, 3]]
    with pytest.raises(InvalidAction, match="range"):
        checked_nested_action(space, {"size": [[2, 3]], "side": [5]}, 1)
    with pytest.raises(InvalidAction, match="keys"):
        checked_nested_action(space, {"side": [1]}, 1)
