"""A snapshot knows its env on another machine and in a later release, and still tells envs apart."""

import enum

import numpy as np
import pandas as pd
import pytest

from sekai import finance
from sekai.utils._fingerprint import fingerprint

DAYS = np.array(["2020-01-01", "2020-01-02"], "M8[D]")
Side = enum.IntEnum("Side", "bid ask")


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (0.1 + 0.2, 0.3),
        (np.float64(0.3), np.nextafter(0.3, 1)),
        (np.array([0.3, 0.0, np.nan]), np.array([0.1 + 0.2, -0.0, -np.nan], ">f8")),
        (np.array([1, 2], "i4"), np.array([1, 2], ">i8")),
        (DAYS.astype("M8[us]"), DAYS.astype("M8[ns]")),
        (DAYS[0], DAYS[0].astype("M8[ns]")),
        (np.array(["a", "b"], "U8"), np.array(["a", np.str_("b")], object)),
        (np.eye(2, 3), np.asfortranarray(np.eye(2, 3))),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
        (Side.ask, 2),
        ([lambda: 0 for _ in "a"][0], lambda: 0),
    ],
)
def test_what_varies_with_the_machine_or_a_library_is_left_out(one, other):
    assert fingerprint(one) == fingerprint(other)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (0.3, 0.3 + 1e-10),
        (np.array([0.3, 1.0]), np.array([0.3, 1.000001])),
        (np.ones((2, 3)), np.ones((3, 2))),
        (DAYS, DAYS + np.timedelta64(1, "ns")),
        (DAYS, DAYS + 1),
        (pd.Series([1.0, 2.0]), pd.Series([1.0, 3.0])),
        ({"a"}, {"b"}),
        (finance.GBM(), finance.GBM(sigma=0.3)),
        (finance.LogReturn(), finance.SimpleReturn()),
    ],
)
def test_other_values_have_other_fingerprints(one, other):
    assert fingerprint(one) != fingerprint(other)


def later_sampler(module):
    """FixedStart as a later release might have it: renamed, and with another argument."""

    class Renamed(finance.EpisodeSampler):
        _stored_name = "FixedStart"

        def __init__(self, start, jitter=0):
            self.start, self.jitter = start, jitter

    Renamed.__init__.__module__ = module
    return Renamed


def test_a_part_can_be_renamed_and_gain_an_argument():
    later = later_sampler("sekai.finance._prices._samplers")
    assert fingerprint(later(3)) == fingerprint(finance.FixedStart(3)) != fingerprint(later(3, jitter=1))


def test_a_users_part_is_described_with_its_defaults():
    assert fingerprint(later_sampler("mine")(3)) == "FixedStart(jitter=0, start=3)"
