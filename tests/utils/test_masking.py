import numpy as np
import pytest
import torch

import sekai
from sekai import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple, get_action_mask
from sekai.utils.masking import action_mask_space, flatten_action_mask

PAIR = MultiDiscrete([2, 3])


class Masked(sekai.Wrapper):
    def __init__(self, env, mask):
        super().__init__(env)
        self.mask = mask

    def action_mask(self):
        return self.mask


class Separate(sekai.VecEnv):
    """Answers for sub-envs that each have a mask of their own."""

    reset = step = None

    def __init__(self, space, masks):
        self.action_space, self.masks, self.num_envs = space, masks, len(masks)

    def has_attr(self, name):
        return True

    def call(self, name):
        return self.masks


class Batched(Separate):
    call = None

    def action_mask(self):
        return self.masks


def test_the_outermost_mask_wins():
    env = sekai.make("Trading-v0")
    assert get_action_mask(sekai.Wrapper(env)) is None
    assert get_action_mask(sekai.Wrapper(Masked(Masked(env, [1, 0, 0]), [0, 1, 1]))) == [0, 1, 1]


def test_the_agent_is_passed_on():
    class Game:
        def action_mask(self, agent):
            return [agent == 0, agent == 1]

    assert get_action_mask(Game(), 0) == [True, False]


def test_native_and_tensor_masks_are_the_listings():
    vec, tensor = sekai.make_vec("Market-v0", 3), sekai.make_tensor("Market-v0", 3, dtype=torch.float64)
    listed = vec.reset(seed=0).observations["assets"]["mask"]
    tensor.reset(seed=0)
    np.testing.assert_equal(get_action_mask(vec)[:, :-1], listed)
    np.testing.assert_equal(get_action_mask(tensor).numpy(), get_action_mask(vec))
    assert get_action_mask(sekai.make_vec("Trading-v0", 2)) is None
    assert get_action_mask(sekai.make_tensor("Trading-v0", 2)) is None


@pytest.mark.parametrize(
    ("kind", "space", "masks", "actions"),
    [
        (Separate, Discrete(3, start=-1), [[1, 0, 0], [0, 0, 1]], [-1, 1]),
        (Separate, PAIR, [([0, 1], [1, 0, 0]), np.array([[1, 0, 1], [0, 0, 1]])], [[1, 0], [0, 2]]),
        (Separate, Box(0, 1, (2,)), [0, [0, 0]], [[0, 0], [0, 0]]),
        (Separate, MultiBinary(2), [[0, 1], [1, 1]], [[0, 1], [1, 1]]),
        (Separate, Dict(a=Tuple([Discrete(2)])), [{"a": ([0, 1],)}, {"a": ([1, 0],)}], {"a": ([1, 0],)}),
        (Batched, Discrete(2), np.array([[0, 1], [1, 0]]), [1, 0]),
        (Batched, PAIR, (np.array([[0, 1], [1, 0]]), np.array([[1, 0, 0], [0, 0, 1]])), [[1, 0], [0, 2]]),
    ],
)
def test_stacked_masks_steer_the_batch_space(kind, space, masks, actions):
    vec = kind(space, masks)
    np.testing.assert_equal(vec.batch_action_space.sample(mask=get_action_mask(vec)), actions)


def test_a_sub_env_without_a_mask_allows_everything():
    assert get_action_mask(Separate(Discrete(2), [None, [0, 1]])).tolist() == [[1, 1], [0, 1]]
    assert get_action_mask(Separate(Discrete(2), [None, None])) is None


@pytest.mark.parametrize(
    ("space", "mask", "flat"),
    [
        (Discrete(3), [False, True, True], [0, 1, 1]),
        (Discrete(2), np.eye(2), [[1, 0], [0, 1]]),
        (Discrete(2), None, [1, 1]),
        (PAIR, ([0, 1], [1, 0, 1]), [0, 1, 1, 0, 1]),
        (PAIR, np.array([[0, 1, 1], [1, 0, 1]]), [0, 1, 1, 0, 1]),
        (PAIR, np.array([[[0, 1, 1], [1, 0, 1]]]), [[0, 1, 1, 0, 1]]),
        (PAIR, (np.array([[0, 1]]), np.array([[1, 0, 1]])), [[0, 1, 1, 0, 1]]),
        (Box(0, 1, (2, 2)), [0, 1], [0, 1, 0, 1]),
        (Box(0, 1, (2,)), [[0], [1]], [[0, 0], [1, 1]]),
    ],
)
def test_flattening(space, mask, flat):
    result = flatten_action_mask(space, mask)
    assert result.dtype == np.int8 and result.tolist() == flat
    assert action_mask_space(space) == MultiBinary(result.shape[-1])


@pytest.mark.parametrize(
    ("space", "mask"),
    [
        (Discrete(3), [1, 1]),
        (Discrete(2), [2, 1]),
        (PAIR, ([1, 1],)),
        (PAIR, np.ones(5)),
        (Box(0, 1), [1, 1]),
    ],
)
def test_bad_masks_are_refused(space, mask):
    with pytest.raises(ValueError, match="mask"):
        flatten_action_mask(space, mask)


def test_other_spaces_have_no_flat_mask():
    with pytest.raises(TypeError, match="Discrete, MultiDiscrete or Box"):
        action_mask_space(MultiBinary(2))
