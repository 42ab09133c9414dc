import pickle
import tracemalloc

import gymnasium
import numpy as np
import pytest

from sekai.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space, Tuple
from sekai.spaces.space_utils import batch_space, concatenate, iterate

pytestmark = pytest.mark.filterwarnings("error")

SPACES = [
    Box(np.array([-np.inf, 0.1, -np.inf]), np.array([np.inf, 0.7, 2.0])),
    Box(-2, 5, (2, 2), np.int32),
    Box(0, 1, ()),
    Discrete(3, start=-1),
    MultiDiscrete([2, 4], start=[1, -2]),
    MultiBinary((2, 3)),
    Tuple([Discrete(2), Box(0, 1, (2,))]),
    Dict(z=Box(0, 1, (2,)), a=Tuple([Discrete(2), MultiBinary(2)])),
]


@pytest.mark.parametrize("space", SPACES, ids=repr)
def test_seeded_samples_repeat_and_belong(space):
    assert isinstance(space, Space)
    assert space.seed(np.int64(7)) == 7
    drawn = space.seed()
    first = space.sample()
    twin = pickle.loads(pickle.dumps(space))
    twin.seed(drawn)
    np.testing.assert_equal(twin.sample(), first)
    assert twin == space
    assert first in space
    assert all(junk not in space for junk in ("text", None, [[1], [1, 2]]))
    with pytest.raises(ValueError, match="seed"):
        space.seed(-1)


@pytest.mark.parametrize("space", SPACES, ids=repr)
def test_batching_round_trips(space):
    space.seed(0)
    items = [space.sample() for _ in range(4)]
    batch, batched = concatenate(space, items), batch_space(space, 4)
    assert isinstance(batched, Space)
    assert batch in batched
    assert batched.sample() in batched
    np.testing.assert_equal(list(iterate(space, batch)), items)
    theirs = gymnasium.vector.utils.batch_space(space, 4)
    assert isinstance(theirs, Space)
    np.testing.assert_equal(list(gymnasium.vector.utils.iterate(theirs, batch)), items)


def test_reprs():
    assert repr(Box(-np.inf, np.inf, (30, 4))) == "Box(-inf, inf, (30, 4), float32)"
    assert repr(Box([-1, 0], 1)) == "Box([-1.0, 0.0], 1.0, (2,), float32)"
    assert repr(Box(0, [0.1, 0.2])) == "Box(0.0, [0.1, 0.2], (2,), float32)"
    assert (
        repr(Dict({"b": MultiBinary(3), "a": Discrete(2)})) == "Dict('b': MultiBinary(3), 'a': Discrete(2))"
    )


def test_bounded_box_samples_as_numpy_does():
    expected = np.random.default_rng(3).uniform([-1, 0], 2, (5, 2)).astype(np.float32)
    np.testing.assert_array_equal(Box([-1, 0], 2, (5, 2), seed=3).sample(), expected, strict=True)


def test_membership():
    box = Box(0.1, 0.7, (2,))
    assert [0.1, 0.7] in box
    assert all(x not in box for x in ([0.1, 0.71], [0.2, np.nan], [0.2], [0.2, 1e300]))
    assert [0.5] not in Box(0, 3, (1,), np.int64)
    assert [x in Discrete(2) for x in (1, np.int8(1), 1.0, True, 2, -1)] == [True] * 2 + [False] * 4


def test_masked_box_components_are_nearest_zero():
    batch = batch_space(Box([1, -3, -1], [2, -2, 1], seed=0), 2)
    sample = batch.sample(mask=np.array([[0, 0, 0], [1, 1, 1]]))
    assert sample.dtype == np.float32
    assert sample[0].tolist() == [1, -2, 0]
    assert (sample[1] != sample[0]).all()


def test_masked_discrete():
    space = Dict(side=Discrete(3, start=-1), free=Discrete(2), seed=0)
    assert {space.sample(mask={"side": [True, False, True]})["side"] for _ in range(40)} == {-1, 1}


@pytest.mark.parametrize("mask", [([0, 1], [1, 0, 1]), np.array([[0, 1, 1], [1, 0, 1]])])
def test_masked_multi_discrete(mask):
    space = MultiDiscrete([2, 3], seed=0, start=[0, 10])
    assert {tuple(space.sample(mask=mask)) for _ in range(40)} == {(1, 10), (1, 12)}
    assert set(map(tuple, batch_space(space, 40).sample(mask=[mask] * 40))) == {(1, 10), (1, 12)}


@pytest.mark.parametrize(
    ("call", "word"),
    [
        (lambda: Discrete(2).sample(mask=[0, 0]), "no action"),
        (lambda: Discrete(2).sample(mask=[1]), "shape"),
        (lambda: Discrete(2).sample(mask=[1, 2]), "zeros and ones"),
        (lambda: MultiDiscrete([1, 2]).sample(mask=np.array([[0, 1], [1, 1]])), "no action"),
        (lambda: Box(0, 1, (2,)).sample(mask=[1, 1, 1]), "mask"),
        (lambda: Dict(a=Discrete(2)).sample(mask={"b": [1, 1]}), "keys"),
        (lambda: Box(np.nan, 1), "low"),
        (lambda: Box(0, [1e300]), "high"),
        (lambda: Discrete(2.5), "n must"),
        (lambda: MultiDiscrete([2.5]), "nvec"),
    ],
)
def test_bad_arguments(call, word):
    with pytest.raises(ValueError, match=word):
        call()


def test_a_large_batched_box_takes_no_memory():
    box = Box(-np.inf, np.inf, (30, 4))
    tracemalloc.start()
    batch = batch_space(box, 100_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert batch.low.shape == batch.shape == (100_000, 30, 4)
    assert peak < 1_000_000


def test_bounds_of_unequal_shapes_are_named():
    with pytest.raises(ValueError, match="low and high"):
        Box([0, 0], [1, 1, 1])
