"""Values that are given for each asset are matched by name."""

import numpy as np
import pandas as pd
import pytest
import torch

import sekai
from sekai import finance, tensor

BY_NAME = {"OIL": 0.03, "GAS": 0.002, "UNUSED": 0.5}


def history(columns=("GAS", "OIL")):
    return pd.DataFrame(np.full((8, 2), 10.0), columns=list(columns))


def market(prices, id="Portfolio-v0", **kwargs):
    env = sekai.make(id, data=prices, lookback=1, episode_length=3, **kwargs)
    env.reset(seed=0)
    return env


def cost_of_the_first_asset(env):
    return env.step(np.array([1.0, 0, 0])).info["cost"]


@pytest.mark.parametrize("id", ["Portfolio-v0", "Market-v0"])
@pytest.mark.parametrize("kind", [dict, pd.Series])
@pytest.mark.parametrize(
    "cost",
    [
        lambda r: r,
        finance.ProportionalCost,
        finance.SpreadCost,
        lambda r: finance.NoCost() + finance.SpreadCost(r),
    ],
)
def test_a_rate_goes_to_the_asset_of_its_name(id, kind, cost):
    given = cost(kind(BY_NAME))
    assert cost_of_the_first_asset(market(history(), id, transaction_cost=given)) == pytest.approx(0.002)
    swapped = market(history(["OIL", "GAS"]), id)
    swapped.cost_model = given
    swapped.reward_fn = finance.SimpleReturn()
    assert cost_of_the_first_asset(swapped) == pytest.approx(0.03)


@pytest.mark.parametrize(
    ("prices", "rates", "expected"),
    [
        (history([7, 3]), pd.Series({3: 0.01, 7: 0.02}), 0.02),
        (history([1, 0]), {0: 0.01, 1: 0.02}, 0.02),
        (history([7, 3]), pd.Series({3.0: 0.01, 7.0: 0.02}), 0.02),
        (history(), pd.Series([0.01, 0.02]), 0.01),
        (history().to_numpy(), pd.Series({"Z": 0.01, "A": 0.02}), 0.01),
        (history().to_numpy(), {"asset_1": 0.01, "asset_0": 0.02}, 0.02),
    ],
)
def test_integer_ids_are_names_and_a_default_index_or_unnamed_assets_go_by_position(prices, rates, expected):
    assert cost_of_the_first_asset(market(prices, transaction_cost=rates)) == pytest.approx(expected)


@pytest.mark.parametrize("name", ["transaction_cost", "delisting_return"])
@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (pd.Series({"GAS": 0.1, "COAL": 0.1}), "no value for 'OIL'"),
        (pd.Series({"TIN": 0.1, "COAL": 0.1}), "no value for 'GAS'"),
        (pd.Series([0.1, 0.2, 0.3], ["GAS", "OIL", "GAS"]), "more than one value for 'GAS'"),
    ],
)
def test_a_missing_or_repeated_name_is_refused(name, values, cause):
    with pytest.raises(ValueError, match=f"{name}.*{cause}"):
        market(history(), "Market-v0", **{name: values})


def test_a_delisting_return_follows_an_integer_id():
    prices = history([52, 17])
    prices.loc[3:, 52] = np.nan
    env = market(prices, "Market-v0", transaction_cost=0, delisting_return=pd.Series({17: 0.0, 52: -0.25}))
    env.reset(options={"start": 2})
    assert env.step(np.array([1.0, 0, 0])).info["equity"] == pytest.approx(0.75)


def test_a_cost_that_is_called_directly_matches_labelled_trades():
    trades = pd.Series({"GAS": 1.0, "OIL": 0.1})
    assert finance.ProportionalCost(BY_NAME)(trades) == pytest.approx(0.005)
    assert finance.SpreadCost()(trades, spread=pd.Series(BY_NAME)) == pytest.approx(0.0025)


@pytest.mark.parametrize(
    ("model", "other"),
    [
        (finance.GBM, "sigma"),
        (finance.Heston, "theta"),
        (finance.GARCH, "s0"),
        (finance.MertonJumpDiffusion, "jump_std"),
    ],
)
def test_a_models_arguments_are_matched_with_each_other(model, other):
    names, matrix = ["A", "B", "C"], np.array([[1, 0.1, 0.5], [0.1, 1, -0.3], [0.5, -0.3, 1]])
    mu, values = pd.Series([0.1, 0.2, 0.3], names), pd.Series([0.01, 0.04, 0.09], names)
    corr = pd.DataFrame(matrix, names, names).loc[["C", "A", "B"], ["B", "C", "A"]]
    shuffled = model(mu=mu, corr=corr, **{other: values[::-1]})
    plain = model(mu=mu.to_numpy(), corr=matrix, **{other: values.to_numpy()})
    first, second = (one.simulate(np.random.default_rng(0), 5).prices for one in (shuffled, plain))
    assert np.array_equal(first, second)


def test_a_simulated_market_takes_its_names_from_labelled_arguments():
    model = finance.BlockBootstrap(history() * 0, s0={"OIL": 70, "GAS": 3})
    assert model.s0.tolist() == [3, 70]
    assert finance.ListingProcess(model, listing_rate=BY_NAME).listing_rate.tolist() == [0.002, 0.03]
    assert cost_of_the_first_asset(market(None, model=model, transaction_cost=BY_NAME)) == pytest.approx(
        0.002
    )
    env = market(None, mu={"GAS": 0.1, "OIL": 0.2})
    env.sigma, env.transaction_cost = BY_NAME, BY_NAME
    assert env.sigma.tolist() == env.transaction_cost.tolist() == [0.002, 0.03]


def test_regimes_that_order_their_assets_differently_are_refused():
    regimes = [finance.GBM(pd.Series([0.1, 0.2], list(order))) for order in ("AB", "BA")]
    with pytest.raises(ValueError, match="one order"):
        finance.RegimeSwitching(regimes, np.eye(2))


@pytest.mark.parametrize("id", ["Portfolio-v0", "Market-v0"])
def test_an_action_with_labels_goes_by_name(id):
    weights = pd.Series({"cash": 0.2, "OIL": 0.7, "GAS": 0.1})
    assert market(history(), id).step(weights).info["weights"] == pytest.approx([0.1, 0.7, 0.2])
    vec = sekai.make_vec(id, 2, data=history(), lookback=1, episode_length=3)
    vec.reset(seed=0)
    assert vec.step(pd.DataFrame([weights] * 2)).infos[1]["weights"] == pytest.approx([0.1, 0.7, 0.2])
    with pytest.raises(ValueError, match="no value for the asset 'GAS'"):
        market(history(), id).step(weights.rename({"GAS": "COAL"}))


FRONTS = {
    "single": lambda id, **kw: sekai.NormalizeObservation(sekai.make(id, **kw)),
    "sync": lambda id, **kw: sekai.VecNormalizeObservation(
        sekai.make_vec(id, 2, vectorization_mode="sync", **kw)
    ),
    "native": lambda id, **kw: sekai.VecNormalizeObservation(sekai.make_vec(id, 2, **kw)),
    "tensor": lambda id, **kw: tensor.NormalizeObservation(
        tensor.FlattenObservation(sekai.make_tensor(id, 2, **kw))
    ),
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("front", FRONTS.values(), ids=FRONTS)
def test_statistics_of_other_features_or_assets_are_refused(front):
    window = {"lookback": 1, "episode_length": 3}
    data = finance.MarketData(history()).with_fields(size=np.ones((8, 2)), value=np.ones((8, 2)))
    saved = front("Market-v0", data=data, features=["size", "value"], **window).statistics()
    front("Market-v0", data=data, features=["size", "value"], **window).load_statistics(saved)
    with pytest.raises(ValueError, match=r"features \['size', 'value'\].*\['value', 'size'\]"):
        front("Market-v0", data=data, features=["value", "size"], **window).load_statistics(saved)
    other = front("Market-v0", data=data, features=["value", "size"], **window)
    with pytest.raises(ValueError, match="features"):
        other.obs_rms = front("Market-v0", data=data, features=["size", "value"], **window).obs_rms
    saved = front("Portfolio-v0", data=history(), **window).statistics()
    swapped = front("Portfolio-v0", data=history(["OIL", "GAS"]), **window)
    with pytest.raises(ValueError, match="assets"):
        swapped.load_statistics(saved)
    del saved["columns"]
    swapped.load_statistics(saved | {"update_running_mean": False})
    assert not swapped.update_running_mean


def test_a_snapshot_holds_the_statistics_of_every_normaliser_in_its_stack():
    inner = tensor.NormalizeObservation(sekai.make_tensor("Trading-v0", 3))
    env = tensor.TimeLimit(tensor.NormalizeReward(inner), 5)
    env.reset(seed=0)
    env.step(torch.ones(3, dtype=torch.int64))
    for wrap, name in [(sekai.NormalizeObservation, "obs_rms"), (sekai.NormalizeReward, "return_rms")]:
        single = wrap(sekai.make("Trading-v0"))
        single.load_statistics(env.state_dict())
        assert getattr(single, name).state_dict() == env.get_attr(name).state_dict()


@pytest.mark.parametrize("cost", [lambda rates: rates, finance.ProportionalCost])
@pytest.mark.parametrize(
    ("columns", "rates", "cause"),
    [
        ([1, 0], pd.Series([0.01, 0.02]), "has the default index"),
        (["GAS", "OIL"], pd.Series([0.01, 0.02], [4, 9]), "no value for 'GAS'"),
        ([5, 7], {0: 0.01, 1: 0.02}, "no value for '5'"),
        (["GAS"], {"OIL": 0.01}, "no value for 'GAS'"),
    ],
)
def test_labels_that_name_no_asset_or_are_ambiguous_are_refused(cost, columns, rates, cause):
    with pytest.raises(ValueError, match=cause):
        market(pd.DataFrame(10.0, range(8), columns), transaction_cost=cost(rates))


def test_a_model_drops_no_asset_that_one_of_its_arguments_names():
    with pytest.raises(ValueError, match="sigma has values for more assets"):
        finance.GBM({"A": 0.1}, {"A": 0.1, "B": 0.2})


@pytest.mark.parametrize("rows", [pd.DataFrame, list])
@pytest.mark.parametrize(
    "make",
    [
        lambda **kw: sekai.VecClipAction(sekai.make_vec("Market-v0", 2, **kw)),
        lambda **kw: sekai.make_vec("Portfolio-v0", 2, wrappers=[sekai.ClipAction], **kw),
        lambda **kw: tensor.NormalizeObservation(sekai.make_tensor("Portfolio-v0", 2, **kw)),
    ],
    ids=["native", "sync", "tensor"],
)
def test_labelled_actions_go_by_name_through_wrappers_on_every_front(make, rows):
    env = make(data=history(), lookback=1, episode_length=3)
    env.reset(seed=0)
    result = env.step(rows([pd.Series({"OIL": oil, "GAS": 0.9 - oil, "cash": 0.1}) for oil in (0.7, 0.3)]))
    info = result["info"] if isinstance(env, tensor.TensorEnv) else sekai.stack_infos(result.infos)
    assert np.asarray(info["weights"][:, 0]) == pytest.approx([0.2, 0.6])
