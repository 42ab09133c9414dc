"""Features, exogenous series and their flags on the three markets that hold weights."""

import numpy as np
import pytest
import torch
from torchrl.envs.utils import check_env_specs

import sekai
from sekai import baselines, finance, tensor
from tests.conformance.cases import every_front, history
from tests.conformance.helpers import arrays, assert_same, random_actions

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
ROWS, LOOKBACK, STEPS, FIRST = 30, 4, 12, 6
WINDOW = {"lookback": LOOKBACK, "episode_length": STEPS + 1}
# Neither is in the order of the data.
OBSERVED = {"features": ["value", "size"], "exogenous": ["rate", "curve"]}
ASSETS = {"Trading-v0": 1, "Portfolio-v0": 3, "Market-v0": 3}
every_id = pytest.mark.parametrize("id", ASSETS)
with_and_without_flags = pytest.mark.parametrize("flags", [False, True])


def tables(n_assets, seed=0):
    """Side data of which some is undefined, and some a true 0."""
    rng = np.random.default_rng(seed)
    shapes = {"size": (ROWS, n_assets), "value": (ROWS, n_assets), "curve": (ROWS, 2), "rate": (ROWS,)}
    made = {name: rng.normal(size=shape) for name, shape in shapes.items()}
    for table in made.values():
        table[table > 0.6], table[table < -0.8] = np.nan, 0.0
    return made | {"prices": history(n_assets, ROWS)}


def market_data(made):
    return finance.MarketData(
        made["prices"],
        fields={name: made[name] for name in ("size", "value")},
        exogenous={name: made[name] for name in ("curve", "rate")},
    )


def make(front, id, **kwargs):
    if front == "single":
        return sekai.make(id, **kwargs)
    return (sekai.make_vec if front == "vec" else sekai.make_tensor)(id, 2, **kwargs)


def observations(env, options=None):
    """What the last env sees after a reset and after each of `STEPS` steps, as arrays by path."""
    result, seen = env.reset(seed=0, options=options), []
    for action in random_actions(env, STEPS + 1):
        observation = result["observation"] if isinstance(env, tensor.TensorEnv) else result[0]
        seen.append(arrays(observation, ... if isinstance(env, sekai.Env) else -1))
        result = env.step(action)
    return seen


def shown(columns, flags):
    values = [np.where(np.isnan(column), 0.0, column) for column in columns]
    return values + [np.where(np.isnan(column), 0.0, 1.0) for column in columns if flags]


def extended(id, plain, features, series):
    """The observation `plain` with columns of features, each (lookback, assets), and of series."""
    if id == "Trading-v0":
        windows = [*(column[:, 0] for column in features), *series]
        return {"": np.concatenate([plain[""][:-1], *windows, plain[""][-1:]])}
    wanted = plain | ({"market": np.stack(series, -1)} if series else {})
    if features and id == "Portfolio-v0":
        wanted["features"] = np.stack(features, -1)
    elif features:
        wanted["assets/values"] = np.dstack([plain["assets/values"], *(column.T for column in features)])
    return wanted


@every_front
@every_id
@with_and_without_flags
def test_a_history_shows_its_last_rows_beside_the_plain_observation(front, id, flags):
    made = tables(ASSETS[id])
    kwargs, start = WINDOW | {"data": market_data(made)}, {"start": FIRST}
    plain = observations(make(front, id, **kwargs, compile=False), start)
    seen = observations(make(front, id, **kwargs, **OBSERVED, defined_flags=flags), start)
    for step in range(STEPS + 1):
        rows = slice(FIRST + step + 1 - LOOKBACK, FIRST + step + 1)
        features = shown([made["value"][rows], made["size"][rows]], flags)
        series = shown([made["rate"][rows], *made["curve"][rows].T], flags)
        assert_same(seen[step], extended(id, plain[step], features, series), 1e-6)


@every_id
def test_features_need_no_exogenous_series(id):
    made = tables(ASSETS[id])
    kwargs, start = WINDOW | {"data": market_data(made)}, {"start": LOOKBACK}
    env = sekai.make(id, **kwargs, features="size", defined_flags=True)
    plain = observations(sekai.make(id, **kwargs), start)[0]
    wanted = extended(id, plain, shown([made["size"][1 : LOOKBACK + 1]], True), [])
    assert_same(observations(env, start)[0], wanted, 1e-6)
    assert env.observation_space.contains(env.reset(seed=0).observation)


def count(rows):
    """The state of both models below: the row, and its negative, which is undefined on odd rows."""
    return np.stack([rows, np.where(rows % 2, np.nan, -rows)], -1)


class CountsOnHost(finance.MarketModel):
    n_assets, dt = 1, 1 / 252

    def state_spec(self):
        return {"count": (2,)}

    def simulate(self, rng, n_steps, *, n_paths=None):
        prices = np.exp(rng.normal(0, 0.01, (n_steps + 1, 1)).cumsum(0))
        return finance.Simulation(prices, state={"count": count(np.arange(n_steps + 1.0))})


class CountsOnDevice(finance.TensorModel):
    n_assets, dt, pure = 1, 1 / 252, True

    def __init__(self):
        self.step_draws, self.initial_prices = finance.GBM().step_draws, torch.ones(1, dtype=torch.float64)

    def state_spec(self):
        return {"count": (2,)}

    def start(self, noise):
        return noise.normals.new_zeros(noise.normals.shape[0])

    def step(self, memory, log_prices, noise):
        return memory + 1, 0.01 * noise.normals

    def latent(self, memory):
        return {"count": torch.stack([memory, torch.where(memory % 2 > 0, torch.nan, -memory)], -1)}


@every_front
@every_id
@pytest.mark.parametrize("model", [CountsOnHost, CountsOnDevice])
def test_a_model_shows_its_state_with_flags(front, id, model):
    plain = observations(make(front, id, **WINDOW, model=model(), compile=False))
    seen = observations(make(front, id, **WINDOW, model=model(), exogenous="count", defined_flags=True))
    for step in range(STEPS + 1):
        series = shown(count(np.arange(1.0, LOOKBACK + 1) + step).T, True)
        assert_same(seen[step], extended(id, plain[step], [], series), 1e-6)


@every_id
@with_and_without_flags
def test_a_model_and_a_history_with_as_many_columns_have_one_space(id, flags):
    simulated = sekai.make(id, **WINDOW, model=CountsOnDevice(), exogenous="count", defined_flags=flags)
    real = sekai.make(id, **WINDOW, data=market_data(tables(1)), exogenous="curve", defined_flags=flags)
    assert simulated.observation_space == real.observation_space


@every_id
def test_later_rows_do_not_reach_an_observation(id):
    made, other, last = tables(ASSETS[id]), tables(ASSETS[id], seed=1), FIRST + 5
    changed = {name: np.concatenate([made[name][: last + 1], other[name][last + 1 :]]) for name in made}
    kwargs, start = WINDOW | OBSERVED | {"defined_flags": True}, {"start": FIRST}
    one = observations(sekai.make(id, data=market_data(made), **kwargs), start)
    two = observations(sekai.make(id, data=market_data(changed), **kwargs), start)
    assert_same(one[:6], two[:6])
    with pytest.raises(AssertionError):
        assert_same(one[6], two[6])


def test_a_new_listing_is_told_from_a_riskless_asset_and_an_empty_slot_has_no_flag():
    prices = np.column_stack([np.ones(ROWS), history(2, ROWS)])
    prices[:9, 1], prices[:20, 2] = np.nan, np.nan
    risk = finance.features.realized_volatility(finance.features.log_returns(prices), 5)
    risk[:, 2] = 1.0  # known before the asset lists
    data = finance.MarketData(prices, fields={"risk": risk})
    env = sekai.make("Market-v0", data=data, features="risk", defined_flags=True, **WINDOW)
    values = env.reset(options={"start": 11}).observation["assets"]["values"]
    np.testing.assert_array_equal(values[:, -1, 2:], [[0, 1], [0, 0], [0, 0]])


def test_flags_follow_their_assets_into_shared_slots():
    made = tables(3)
    made["prices"][:20, 0] = np.nan
    env = sekai.make(
        "Market-v0", data=market_data(made), max_assets=2, **WINDOW, **OBSERVED, defined_flags=True
    )
    values = env.reset(options={"start": LOOKBACK}).observation["assets"]["values"]
    wanted = shown([made[name][1 : LOOKBACK + 1, 1:].T for name in ("value", "size")], True)
    np.testing.assert_allclose(values[..., 2:], np.dstack(wanted), rtol=1e-6)


@every_id
def test_what_cannot_be_observed_is_refused(id):
    data = market_data(tables(ASSETS[id]))
    for kwargs, message in [
        ({"data": data, "features": ["sise"]}, "sise"),
        ({"data": data, "exogenous": ["size"]}, "exogenous series.*size"),
        ({"data": data, "features": ["size", "size"]}, "features must be distinct names"),
        ({"data": data, "features": ["size"], "defined_flags": "size"}, "defined_flags"),
        ({"features": ["size"]}, "a simulated market has none"),
        ({"exogenous": ["rate"]}, "exogenous names 'rate', but the model has"),
    ]:
        with pytest.raises(ValueError, match=message):
            sekai.make(id, **WINDOW, **kwargs)
    env = sekai.make(id, **WINDOW, data=data, **OBSERVED)
    for name, value in {"features": (), "exogenous": (), "defined_flags": True}.items():
        with pytest.raises(AttributeError, match="read-only"):
            setattr(env, name, value)
    with pytest.raises(ValueError, match="defined_flags would have no effect"):
        sekai.make(id, defined_flags=True)


@every_id
def test_flags_count_towards_the_limit_on_a_window(id):
    class Wide(CountsOnHost):
        def state_spec(self):
            return {"count": (60_000,)}

    with pytest.raises(ValueError, match="lookback x exogenous series"):
        sekai.make(id, model=Wide(), lookback=1000, exogenous="count", defined_flags=True)


@every_id
def test_statistics_name_the_columns(id):
    def normalized(**observed):
        env = sekai.make_tensor(id, 2, data=market_data(tables(ASSETS[id])), **WINDOW, **observed)
        return tensor.NormalizeObservation(env)

    env = normalized(**OBSERVED, defined_flags=True)
    assert all(np.isfinite(part).all() for part in observations(env)[-1].values())
    saved = env.statistics()
    assert saved["columns"] == OBSERVED
    normalized(**OBSERVED, defined_flags=True).load_statistics(saved)
    with pytest.raises(ValueError, match=r"features \['value', 'size'\].*\['size', 'value'\]"):
        normalized(**OBSERVED | {"features": ["size", "value"]}, defined_flags=True).load_statistics(saved)


@every_id
def test_torchrl_specs_fit(id):
    data = market_data(tables(ASSETS[id]))
    env = sekai.make_tensor(id, 2, data=data, **WINDOW, **OBSERVED, defined_flags=True)
    check_env_specs(sekai.compat.to_torchrl(env))


@with_and_without_flags
def test_feature_tilt_follows_a_feature_of_a_portfolio(flags):
    made = tables(3)
    env = sekai.make("Portfolio-v0", data=market_data(made), **WINDOW, **OBSERVED, defined_flags=flags)
    observation = env.reset(options={"start": FIRST}).observation
    scores = np.exp(3 * np.nan_to_num(made["size"][FIRST]))
    action = baselines.feature_tilt("size")(env, observation)
    np.testing.assert_allclose(action, [*scores / scores.sum(), 0], atol=1e-6)


@pytest.mark.parametrize("n_assets", [1, 3])
@pytest.mark.parametrize("observed", [{"features": ["size"]}, {"exogenous": ["rate"]}, {"features": ()}])
def test_backtest_chooses_market_v0_for_side_data(n_assets, observed):
    result = sekai.backtest(baselines.all_cash, market_data(tables(n_assets)), lookback=20, **observed)
    assert result.market == "Market-v0"


def test_backtest_shows_features_on_the_market_that_is_named():
    made = tables(1)

    def long_where_size_is_known(env, observation):
        return 1 + observation[:, -2].long()

    result = sekai.backtest(
        long_where_size_is_known,
        market_data(made),
        market="Trading-v0",
        lookback=LOOKBACK,
        features="size",
        defined_flags=True,
    )
    np.testing.assert_array_equal(result.weights.to_numpy()[:-1], ~np.isnan(made["size"][LOOKBACK:-1]))


@pytest.mark.slow
@pytest.mark.parametrize("id", ["Trading-v0", "Portfolio-v0"])
@pytest.mark.parametrize("source", ["history", "model"])
def test_a_compiled_env_shows_the_same(id, source):
    sources = {
        "history": OBSERVED | {"data": market_data(tables(ASSETS[id]))},
        "model": {"model": CountsOnDevice(), "exogenous": "count"},
    }
    kwargs = WINDOW | sources[source] | {"defined_flags": True}
    eager, compiled = (observations(sekai.make_tensor(id, 8, compile=on, **kwargs)) for on in (False, True))
    assert_same(compiled, eager, 1e-5)
