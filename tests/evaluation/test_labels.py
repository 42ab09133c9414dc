"""Actions that are given by asset name."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from pytest import approx

import sekai
from sekai.vector import ProcVecEnv

PRICES = pd.DataFrame({"A": [1, 1, 1.1], "B": [1, 1, 0.8], "C": [1, 1, 1.5]})
FREE = {"lookback": 1, "transaction_cost": 0}


def gains(env, action, episodes=2):
    result = sekai.evaluate(env, {"only": lambda _: action}, episodes, progress=False)
    return np.expm1(result.returns["only"].to_numpy())


def weights(action, prices=PRICES, **options):
    return sekai.backtest(lambda _: action, prices, **FREE, **options).weights.iloc[0].tolist()


@pytest.mark.parametrize("market", ["Portfolio-v0", "Market-v0"])
@pytest.mark.parametrize("make", [sekai.make, sekai.make_vec, sekai.make_tensor])
def test_names_are_matched_on_every_front(make, market):
    env = make(market, data=PRICES, episode_length=1, **FREE)
    named = {"C": 0.1, "A": 0.5, "B": 0.2}
    for action in (named, pd.Series(named), pd.Series({"Cash": 2, "C": 1, "B": 2, "A": 5})):
        assert gains(env, action) == approx(0.05 - 0.04 + 0.05, abs=1e-6)


def test_each_env_can_have_its_own_row():
    env = sekai.make_tensor("Portfolio-v0", 2, data=PRICES, episode_length=1, allow_short=True, **FREE)
    named = {"C": torch.tensor([-1.0, 0]), "B": 0, "A": [0, 1]}
    for action in (named, pd.DataFrame({"C": [-1, 0], "B": 0, "A": [0, 1]})):
        assert gains(env, action) == approx([-0.5, 0.1], abs=1e-6)


def test_sub_envs_may_list_their_assets_in_other_orders():
    makers = [
        partial(sekai.make, "Market-v0", data=PRICES[[*order]], episode_length=1, **FREE)
        for order in ("ABC", "CAB")
    ]
    with ProcVecEnv(makers, num_workers=1, context="fork") as env:
        assert gains(env, {"B": 0, "A": 0, "C": 1}) == approx(0.5)


def test_integer_ids_are_names_and_a_default_index_is_not():
    prices = PRICES.set_axis([2, 1, 0], axis=1)
    assert weights({0: 0.1, 1: 0.2, 2: 0.3}, prices) == approx([0.3, 0.2, 0.1])
    assert weights(pd.Series([0.1, 0.2, 0.3, 0.4]), prices) == approx([0.1, 0.2, 0.3])


def test_names_follow_their_slots_and_an_unlisted_asset_needs_none():
    prices = PRICES.assign(A=np.nan)
    for action in ({"C": 0.6, "B": 0.3}, {"C": 0.6, "A": np.nan, "B": 0.3}):
        assert weights(action, prices, max_assets=2) == approx([0, 0.3, 0.6])


def test_an_asset_may_be_called_cash():
    assert weights({"cash": 0.2, "B": 0.1, "A": 0.3}, PRICES.rename(columns={"C": "cash"})) == approx(
        [0.3, 0.1, 0.2]
    )


def test_labels_that_are_not_the_assets_are_refused():
    with pytest.raises(ValueError, match="no value for the asset 'A'"):
        weights(pd.DataFrame([[1, 2, 3, 4]], columns=[*"wxyz"]))
    with pytest.raises(ValueError, match="'USD', which is not one of the assets"):
        weights(pd.Series({"B": 2, "A": 1, "C": 3, "USD": 4}))


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        ({"A": 0.5, "B": 0.5}, "no value for the asset 'C'"),
        ({"A": 0.5, "B": 0.5, "C": 0, "D": 1}, "names 'D'"),
        (pd.Series(0.25, [*"ABCA"]), "'A' twice"),
        ({"A": "much", "B": 0, "C": 0}, "a number for each name"),
    ],
)
def test_bad_names_are_refused(action, cause):
    with pytest.raises(ValueError, match=cause):
        weights(action)
