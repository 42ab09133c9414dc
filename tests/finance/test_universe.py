"""The slot rule, on names and on tensors."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sekai.finance.universe import SlotMap, assign_slots


def test_incumbents_stay_and_newcomers_take_the_lowest_free_slots():
    slots = SlotMap(4)
    assert slots.update("abcd"[i] for i in range(4)).tolist() == [0, 1, 2, 3]
    assert slots.update(["d", "z", "b"]).tolist() == [3, 0, 1]
    assert slots.assets == ("z", "b", None, "d")
    assert slots.changed.tolist() == [True, False, True, False]
    np.testing.assert_array_equal(slots.mask, np.int8([1, 1, 0, 1]), strict=True)
    assert (len(slots), "z" in slots, "a" in slots) == (3, True, False)
    assert (slots.slot_of("d"), slots.slot_of("a")) == (3, None)

    slots.update(["b", "d", "z"])
    assert not slots.changed.any()
    assert slots.update([]).dtype == np.int64 and slots.changed.tolist() == [True, True, False, True]
    slots.update(["a"])
    slots.reset()
    assert slots.assets == (None,) * slots.max_slots and not slots.changed.any() and len(slots) == 0


@pytest.mark.parametrize(
    ("present", "message"),
    [(["b", "b"], "duplicate"), (["a", "b", "c"], "too many"), ([None], "None"), ("ab", "collection")],
)
def test_a_refused_update_changes_nothing(present, message):
    slots = SlotMap(2)
    slots.update(["a"])
    with pytest.raises(ValueError, match=message):
        slots.update(present)
    assert slots.assets == ("a", None) and slots.changed.tolist() == [True, False]


@pytest.mark.parametrize("max_slots", [0, 1.5, float("nan"), "3", 10**12])
def test_a_bad_number_of_slots_is_refused(max_slots):
    with pytest.raises(ValueError, match="max_slots"):
        SlotMap(max_slots)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(0, 2**32), st.integers(0, 9), st.integers(1, 7), st.floats(0.1, 0.9))
def test_the_tensor_rule_equals_slot_map(seed, n_assets, n_slots, share_listed):
    listings = np.random.default_rng(seed).random((8, 3, n_assets)) < share_listed
    owners, maps = torch.full((3, n_slots), -1), [SlotMap(n_slots) for _ in range(3)]
    for listed in listings:
        before = owners
        owners = assign_slots(before, torch.from_numpy(listed))
        for env, slots in enumerate(maps):
            incumbents_first = sorted(np.flatnonzero(listed[env]), key=lambda asset: asset not in slots)
            slots.update(incumbents_first[:n_slots])
            assert owners[env].tolist() == [-1 if asset is None else asset for asset in slots.assets]
            assert (owners != before)[env].tolist() == slots.changed.tolist()


def test_the_tensor_rule_is_one_graph_and_reads_nothing():
    owners = torch.tensor([[4, -1, 2], [3, 4, 2]])
    listed = torch.tensor([[1, 1, 1, 1, 0], [1, 0, 0, 0, 1]], dtype=torch.bool)
    compiled = torch.compile(assign_slots, fullgraph=True, backend="eager")
    assert compiled(owners, listed).tolist() == [[0, 1, 2], [0, 4, -1]]
    assert assign_slots(owners.to("meta"), listed.to("meta")).shape == (2, 3)


@pytest.mark.parametrize("listed", [torch.ones(2, 4), torch.ones(3, 4, dtype=torch.bool)])
def test_the_tensor_rule_refuses_other_types_and_shapes(listed):
    with pytest.raises(ValueError, match="listed"):
        assign_slots(torch.full((2, 3), -1), listed)
