"""`model.history`: one simulated path as a dated MarketData."""

import math
import warnings

import numpy as np
import pandas as pd
import pytest

import sekai
from sekai import finance
from sekai.finance import GARCH, GBM, MarketModel, Simulation, features


class Stairs(MarketModel):
    """A user's model whose prices rise by one a row, and whose state is whatever it is given."""

    n_assets, dt = 2, 1 / 52

    def __init__(self, **rows):
        self.rows = rows

    def state_spec(self):
        return {name: np.shape(row) for name, row in self.rows.items()}

    def simulate(self, rng, n_steps, *, n_paths=None):
        state = {name: np.stack([row] * (n_steps + 1)) for name, row in self.rows.items()}
        return Simulation(np.arange(n_steps + 1)[:, None] + [1.0, 10.0], state=state)


MODELS = [
    GBM(n_assets=2, corr=0.5),
    GARCH(),
    finance.Heston(n_assets=3),
    finance.MertonJumpDiffusion(jump_intensity=50),
    finance.MeanReverting(),
    finance.CointegratedPair(),
    finance.BlockBootstrap(np.linspace(-0.01, 0.01, 50)),
    finance.default_market(4),
    finance.Randomized(lambda rng: GBM(sigma=rng.uniform(0.1, 0.5))),
    finance.ListingProcess(Stairs(level=1.5)),
    Stairs(level=1.5),
]


@pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)
def test_a_history_is_the_path_that_simulate_gives(model):
    data, path = model.history(40, seed=3), model.simulate(np.random.default_rng(3), 39)
    assert isinstance(data, finance.MarketData) and data.is_datetime and len(data) == 40
    np.testing.assert_array_equal(data.prices, path.prices)
    assert set(data.exogenous) == set(model.state_spec())
    for name, rows in path.state.items():
        np.testing.assert_array_equal(data.exogenous_series(name), rows)


def test_the_seed_decides_the_path():
    first, again, other, fresh, fresher = (GBM().history(9, seed).prices for seed in (0, 0, 1, None, None))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other) and not np.array_equal(fresh, fresher)


@pytest.mark.parametrize(
    "dt", [1 / 252, 1 / 365, 1 / 365.25, 1 / 52, 1 / 12, 1, 1 / (252 * 6.5), 1 / (252 * 390), 0.0137, 1e-9]
)
def test_the_dates_give_back_the_models_dt(dt):
    data = GBM(dt=dt).history(60, seed=0)
    for part in (data, data[:2], data[17:24]):
        assert part.periods_per_year == pytest.approx(1 / dt, rel=1e-8)
    assert GBM.fit(data).dt == pytest.approx(dt, rel=1e-9)


@pytest.mark.parametrize("dt", [1 / 252, 1 / 12, 1 / (252 * 390)])
def test_a_market_on_a_history_takes_the_models_dt(dt):
    env = sekai.make("Trading-v0", data=GBM(dt=dt).history(20, seed=0), lookback=2, episode_length=5)
    assert env.unwrapped.dt == pytest.approx(dt, rel=1e-9)


@pytest.mark.parametrize(("days", "third"), [(1, "2000-01-05"), (7, "2000-01-17")])
def test_steps_of_whole_days_give_plain_dates(days, third):
    assert str(GBM(dt=days / 365.25).history(3, seed=0).timestamps[2]) == third


@pytest.mark.parametrize(("dt", "n_rows"), [(1 / 252, 100_000), (1, 20_000), (100 * math.pi, 5_000)])
def test_a_history_may_outlast_the_calendar(dt, n_rows):
    """Nanoseconds end in 2262, Python's dates in 9999, and microseconds after 292,000 years."""
    data = GBM(sigma=1e-3, dt=dt).history(n_rows, seed=0)
    assert len(data) == n_rows and data.periods_per_year == pytest.approx(1 / dt, rel=1e-9)
    assert data.split(0.5)[1].periods_per_year == pytest.approx(1 / dt, rel=1e-9)


def test_a_history_has_the_models_asset_names():
    named = GBM(sigma=pd.Series({"oil": 0.3, "gold": 0.1}))
    assert named.history(5, 0).assets == finance.ListingProcess(named).history(5, 0).assets == ("oil", "gold")
    assert Stairs().history(5, 0).assets == ("asset_0", "asset_1")


def test_listings_are_gaps_and_are_not_taken_for_holidays():
    model = finance.ListingProcess(GBM(n_assets=3), listing_rate=100, delisting_rate=100)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        data = model.history(50, seed=0)
    assert not data.mask.all()
    np.testing.assert_array_equal(data.mask, model.simulate(np.random.default_rng(0), 49).mask)


def test_a_state_becomes_a_series_if_it_holds_finite_numbers():
    model = Stairs(grid=np.eye(2), calm=True, word="bull", endless=np.inf, empty=np.zeros(0))
    series = model.history(3, seed=0).exogenous
    assert {name: rows[0].tolist() for name, rows in series.items()} == {"grid": [1, 0, 0, 1], "calm": 1}


def test_a_market_shows_added_features_and_the_state():
    data = finance.Heston(n_assets=2).history(30, seed=0)
    data = data.with_fields(momentum=features.momentum(data.prices, 3))
    options = {"exogenous": "variance", "lookback": 4, "episode_length": 5}
    env = sekai.make("Market-v0", data=data, features="momentum", **options)
    seen = env.reset(seed=0, options={"start": 10}).observation
    momentum = np.log(data.prices[10] / data.prices[7])
    np.testing.assert_allclose(seen["assets"]["values"][:, -1, 2], momentum, rtol=1e-5)
    np.testing.assert_allclose(seen["market"][-1], data.exogenous["variance"][10], rtol=1e-5)
    simulated = sekai.make("Market-v0", model=finance.Heston(n_assets=2), **options)
    assert simulated.observation_space["market"] == env.observation_space["market"]


@pytest.mark.parametrize(
    ("model", "n_rows", "seed", "message"),
    [
        (GBM(), 1, 0, "n_rows must be at least 2"),
        (GBM(), 2.5, 0, "n_rows must be a whole number"),
        (GBM(), 10**12, 0, "n_rows x assets .* beyond the limit"),
        (GBM(), 10, -1, "seed must be at least 0"),
        (GBM(dt=1e-18), 10, 0, "at least a nanosecond apart"),
        (GBM(dt=1e9), 10, 0, "span of the history.* beyond the limit"),
        (GBM(mu=1, dt=1), 1001, 0, "out of the range of a float in 1,000 years, ask for fewer rows"),
        (MarketModel(), 10, 0, "the n_assets of MarketModel"),
    ],
)
def test_a_history_that_cannot_be_made_is_refused(model, n_rows, seed, message):
    with pytest.raises(ValueError, match=message):
        model.history(n_rows, seed)
