import numpy as np
import pytest

from sekai import Box, Dict, Discrete, MaskedBox, MultiBinary, MultiDiscrete, Sequence, Tuple
from sekai.spaces.space_utils import flatdim, flatten, flatten_space, unflatten

SET = MaskedBox(-9, 9, (2,), max_size=2)


def test_layout_is_key_order_one_hot_and_values_before_mask():
    space = Dict(z=Discrete(3, start=-1), set=SET, a=MultiDiscrete([2, 3]))
    x = {"a": [1, 0], "set": SET.pack([[4, 5]], slots=[1]), "z": 1}
    assert flatten(space, x).tolist() == [0, 0, 1, 0, 0, 4, 5, 0, 1, 0, 1, 1, 0, 0]


@pytest.mark.parametrize(
    ("space", "dtype"),
    [
        (Box(-np.inf, 1, (2, 3)), np.float32),
        (Box(0, 9, (2,), np.int64), np.float32),
        (Discrete(4, start=2), np.float32),
        (MultiDiscrete([[2, 3], [4, 1]], start=[[1, 0], [-2, 5]]), np.float32),
        (Dict(set=SET, rest=Tuple([MultiBinary((2, 2)), Discrete(2)])), np.float32),
        (Tuple([Discrete(2), Box(0, 1, (2,), np.float64)]), np.float64),
    ],
)
def test_round_trip(space, dtype):
    space.seed(0)
    flat_space = flatten_space(space)
    assert (type(flat_space), flat_space.dtype, flat_space.shape) == (Box, dtype, (flatdim(space),))
    for _ in range(10):
        x = space.sample()
        flat = flatten(space, x)
        assert flat.dtype == dtype and flat in flat_space
        assert unflatten(space, flat) in space
        np.testing.assert_equal(unflatten(space, flat), x)


@pytest.mark.parametrize(
    "call", [flatdim, flatten_space, lambda s: flatten(s, {}), lambda s: unflatten(s, [])]
)
def test_a_sequence_must_be_padded_first(call):
    with pytest.raises(ValueError, match="PadSequenceObservation"):
        call(Dict(wide=Box(0, 1, dtype=np.float64), tape=Sequence(Box(0, 1))))


def test_bad_elements_are_refused():
    with pytest.raises(ValueError, match="not in"):
        flatten(Discrete(3), -1)
    with pytest.raises(ValueError, match="shape"):
        flatten(Box(0, 1, (2,)), np.zeros(3))
    with pytest.raises(ValueError, match="shape"):
        unflatten(Discrete(3), [1, 0])
