import pickle

import gymnasium
import numpy as np
import pytest

from sekai import Box, Dict, Discrete, MaskedBox, Sequence, space_utils

TRADE = Box(0.0, 1.0, (2,))


@pytest.mark.parametrize("stack", [False, True])
@pytest.mark.parametrize("feature", [TRADE, Discrete(3, start=-1), Dict(b=TRADE, a=Discrete(2))])
def test_samples_are_members_of_every_length_and_repack(feature, stack):
    space = Sequence(feature, max_length=3, stack=stack, seed=0)
    samples = [space.sample() for _ in range(40)]
    assert {len(space.elements(x)) for x in samples} == {0, 1, 2, 3}
    for x in samples:
        assert x in space
        np.testing.assert_equal(space.pack(space.elements(x)), x)
    assert space.seed(0) == 0
    np.testing.assert_equal([space.sample() for _ in range(40)], samples)
    assert pickle.loads(pickle.dumps(space)) == space != Sequence(feature, stack=stack)


def test_pack_gives_a_tuple_or_one_array():
    assert Sequence(Discrete(3)).pack(iter([2, 0])) == (2, 0)
    stacked = Sequence(TRADE, max_length=2, stack=True)
    assert stacked.pack([]).shape == (0, 2)
    assert stacked.pack([[0.5, 1]]).dtype == np.float32
    with pytest.raises(ValueError, match="too many"):
        stacked.pack(np.zeros((3, 2)))
    with pytest.raises(ValueError, match="elements of"):
        stacked.pack(np.zeros((2, 3)))


@pytest.mark.parametrize("x", [np.zeros((3, 2)), np.zeros((0, 3)), np.full((1, 2), 2), 1.0, None, "ab"])
def test_non_members(x):
    assert x not in Sequence(TRADE, max_length=2, stack=True)
    assert x not in Sequence(TRADE, max_length=2)


def test_a_mask_fixes_the_length_and_the_elements():
    space = Sequence(Discrete(3), max_length=5, seed=0)
    assert space.sample(mask=(4, [0, 1, 0])) == (1, 1, 1, 1)
    assert {len(space.sample(mask=([0, 5], None))) for _ in range(20)} == {0, 5}
    for mask in [(6, None), (1.5, None), ([], None), 3]:
        with pytest.raises(ValueError, match="length"):
            space.sample(mask=mask)


def test_a_batch_of_sequences_is_a_tuple():
    space = Sequence(TRADE, stack=True, seed=0)
    batch = space_utils.concatenate(space, [space.sample() for _ in range(3)])
    assert batch in space_utils.batch_space(space, 3)
    assert batch in gymnasium.vector.utils.batch_space(space, 3)
    assert Sequence(MaskedBox(0, 1, max_size=2), stack=True).pack([])["mask"].shape == (0, 2)
