"""MaskedBox on NumPy arrays and on batched tensors."""

import copy
import pickle

import gymnasium
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from sekai import Box, Dict, MaskedBox, space_utils

SLOTS = torch.tensor([[3, -1, 0], [-1, -7, -1], [1, 2, 0]])
COUNTS = torch.tensor([2, 0, 3])
ROWS = torch.arange(18.0).reshape(3, 3, 2)


def unbounded(**kwargs):
    return MaskedBox(-np.inf, np.inf, (2,), max_size=4, **kwargs)


def off_zero(**kwargs):
    return MaskedBox([1.0, -5.0], [3.0, -2.0], max_size=4, **kwargs)


def test_it_is_a_dict_of_values_and_then_a_mask():
    space = MaskedBox([-np.inf, 0.0], np.inf, max_size=8)
    assert isinstance(space, Dict) and list(space.keys()) == ["values", "mask"]
    assert (space["values"].shape, space["mask"].shape, space.element_shape) == ((8, 2), (8,), (2,))
    assert space.element_space == Box([-np.inf, 0.0], np.inf) and space.value_dtype == np.float32
    assert repr(space) == "MaskedBox([-inf, 0.0], inf, (2,), max_size=8, float32)"


def test_pack_and_unpack():
    space = unbounded()
    packed = space.pack([[1, 2], [3, 4]], slots=[2, 0])
    assert_array_equal(packed["values"], np.float32([[3, 4], [0, 0], [1, 2], [0, 0]]), strict=True)
    assert_array_equal(packed["mask"], np.int8([1, 0, 1, 0]), strict=True)
    values, slots = space.unpack(packed)
    assert (values.tolist(), slots.tolist()) == ([[3, 4], [1, 2]], [0, 2])
    assert space.pack([[1, 2]])["mask"].tolist() == [1, 0, 0, 0]
    assert space.pack([], slots=[])["mask"].tolist() == [0, 0, 0, 0]


def test_padding_is_in_bounds_and_rows_need_not_be():
    assert off_zero().empty()["values"].tolist() == [[1, -2]] * 4
    assert off_zero().empty() in off_zero()
    assert off_zero().pack([[9, 9]]) not in off_zero()
    assert (unbounded(fill_value=-1).empty()["values"] == -1).all()


@pytest.mark.parametrize("dtype", [np.bool_, np.uint8, np.uint16, np.int64, np.float16, np.float64])
@pytest.mark.parametrize("shape", [(), (2, 3)])
def test_any_dtype_and_shape(dtype, shape):
    space = MaskedBox(0, 1, shape, max_size=3, dtype=dtype)
    for member in (space.sample(), space.empty(), space.pack(np.ones((2, *shape)))):
        assert member in space and member["values"].dtype == dtype


@pytest.mark.parametrize(
    "kwargs",
    [{"max_size": 0}, {"max_size": 2.5}, {"max_size": 10**12}]
    + [{"max_size": 2, "fill_value": fill} for fill in (2, np.nan, "0", [0, 0, 0])],
)
def test_bad_arguments_are_refused(kwargs):
    with pytest.raises(ValueError, match=r"max_size|fill_value|limit"):
        MaskedBox(0, 1, (2,), **kwargs)


@pytest.mark.parametrize(
    ("values", "kwargs", "message"),
    [
        (np.ones((5, 2)), {}, "too many"),
        (np.ones((2, 3)), {}, "shape"),
        (np.ones(2), {}, "shape"),
        (np.ones((2, 2)), {"slots": [1, 1]}, "repeated"),
        (np.ones((2, 2)), {"slots": [0, 4]}, "from 0 to 3"),
        (np.ones((2, 2)), {"slots": [0, -1]}, "from 0 to 3"),
        (np.ones((2, 2)), {"slots": [0]}, "shape"),
        (np.ones((2, 2)), {"slots": [0.5, 1]}, "integers"),
        (torch.ones(1, 2, 2), {"slots": torch.tensor([[1, 1]])}, "repeated"),
        (torch.ones(1, 2, 2), {"slots": torch.tensor([[0, 4]])}, "from 0 to 3"),
        (torch.ones(1, 2, 2), {"slots": torch.tensor([[True, False]])}, "integers"),
        (torch.ones(1, 2, 2), {"counts": [3]}, "counts"),
        (torch.ones(1, 2, 2), {"counts": [-1]}, "counts"),
        (torch.ones(1, 6, 2), {"counts": [5]}, "too many"),
        (ROWS, {"slots": SLOTS, "counts": COUNTS}, "not both"),
    ],
)
def test_bad_rows_are_refused(values, kwargs, message):
    with pytest.raises(ValueError, match=message):
        unbounded().pack(values, **kwargs)


@pytest.mark.parametrize("make", [unbounded, off_zero])
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("kwargs", "slots"),
    [
        ({"slots": SLOTS}, SLOTS.tolist()),
        ({"counts": COUNTS}, [[0, 1], [], [0, 1, 2]]),
        ({}, [[0, 1, 2]] * 3),
    ],
)
def test_a_batch_of_tensors(make, compiled, kwargs, slots):
    space = make()
    torch.compiler.reset()
    pack = torch.compile(space.pack, fullgraph=True, backend="eager") if compiled else space.pack
    packed = pack(ROWS.double(), **kwargs)
    values, mask = np.zeros((3, 4, 2)) + space.fill_value, np.zeros((3, 4), dtype=bool)
    for env, targets in enumerate(slots):
        for row, slot in enumerate(targets):
            if slot >= 0:
                values[env, slot], mask[env, slot] = ROWS[env, row].numpy(), True
    assert_array_equal(packed["values"].numpy(), values, strict=True)
    assert_array_equal(packed["mask"].numpy(), mask, strict=True)

    on_meta = space.pack(ROWS.to("meta"), **{key: value.to("meta") for key, value in kwargs.items()})
    assert on_meta["values"].is_meta and on_meta["values"].shape == (3, 4, 2)


def test_rows_that_are_left_out_reach_no_value_or_gradient():
    rows = torch.full((1, 6, 2), torch.nan).index_fill(1, torch.tensor([1]), 3.0).requires_grad_()
    total = unbounded().pack(rows, [[-1, 2, -1, -1, -1, -1]])["values"].sum()
    total.backward()
    assert total.item() == 6 and rows.grad[0, :, 0].tolist() == [0, 1, 0, 0, 0, 0]


def test_a_sample_occupies_the_slots_of_its_mask():
    space = off_zero(seed=0)
    sample = space.sample(mask=[0, 1, 1, 0])
    assert sample in space and sample["mask"].tolist() == [0, 1, 1, 0]
    assert (sample["values"] == [1, -2]).all(axis=1).tolist() == [True, False, False, True]
    assert {int(space.sample()["mask"].sum()) for _ in range(100)} == {0, 1, 2, 3, 4}


def test_copies_are_equal_and_sample_alike():
    space = off_zero(seed=3)
    copies = [copy.deepcopy(space), pickle.loads(pickle.dumps(space)), off_zero(seed=3)]
    sample = space.sample()
    for other in copies:
        assert other == space and repr(other) == repr(space)
        np.testing.assert_equal(other.sample(), sample)
    assert space != unbounded() and unbounded() != unbounded(fill_value=1)
    assert space == gymnasium.spaces.Dict(space.spaces)


@pytest.mark.parametrize("batch_space", [space_utils.batch_space, gymnasium.vector.utils.batch_space])
def test_a_batch_of_the_space(batch_space):
    space = off_zero(seed=0)
    batch = batch_space(Dict(items=space), 3)["items"]
    assert isinstance(batch, MaskedBox) and space["mask"].shape == (4,)
    mask = np.eye(3, 4, dtype=np.int8)
    sample = batch.sample(mask=mask)
    assert sample in batch and batch.empty() in batch
    assert_array_equal(sample["mask"], mask)
    assert (sample["values"][mask == 0] == [1, -2]).all()
    members = list(gymnasium.vector.utils.iterate(batch, sample))
    assert all(member in space for member in members)
    np.testing.assert_equal(space_utils.concatenate(space, members), sample)
    assert batch.pack(ROWS.numpy(), counts=[2, 0, 3])["mask"].sum(axis=1).tolist() == [2, 0, 3]
