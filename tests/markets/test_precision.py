"""float32 loses no sum and makes no other choice than float64, whatever torch's settings are."""

import contextlib
import math

import numpy as np
import pytest
import torch

import sekai
from sekai import finance, tensor
from sekai._tensors.random import BITS, Draws, Noise
from tests.conformance.cases import cases_where, is_first
from tests.conformance.helpers import assert_same, random_actions, rollout

SECOND = 1 / (252 * 23_400)


def last_step(env, action, steps):
    env.reset(seed=0)
    for _ in range(steps):
        result = env.step(action)
    return result


def test_interest_below_the_resolution_of_float32_adds_up():
    kwargs = {
        "data": np.ones((2002, 1)),
        "lookback": 1,
        "episode_length": 2000,
        "dt": 1e-6,
        "cash_rate": 0.02,
    }
    info = last_step(sekai.make_tensor("Market-v0", 1, **kwargs), torch.tensor([[0.0, 1]]), 2000)["info"]
    assert info["equity"].dtype == torch.float32
    assert info["equity"].item() == pytest.approx((1 + 2e-8) ** 2000, abs=1e-7)


def test_equity_comes_back_from_below_what_float32_can_show():
    prices = np.exp(np.concatenate([[0], -2.0 * np.arange(61), 2.0 * np.arange(1, 61) - 120]))
    env = sekai.make_tensor(
        "Trading-v0", 1, prices=prices, lookback=1, episode_length=120, transaction_cost=0
    )
    assert last_step(env, torch.tensor([2]), 60)["info", "equity"] > 0
    assert last_step(env, torch.tensor([2]), 120)["info", "equity"].item() == pytest.approx(1, rel=1e-4)


class Leap(finance.TensorModel):
    """Rises by e in the first step, and then creeps."""

    n_assets, dt, step_draws, initial_prices = 1, 1 / 252, Draws(), torch.ones(1, dtype=torch.float64)

    def step(self, memory, log_prices, noise):
        return None, torch.where(log_prices < 0.5, 1.0, 2e-8 + 0 * log_prices)


def test_small_moves_of_a_price_and_small_rewards_add_up():
    env = sekai.make_tensor("Trading-v0", 1, model=Leap(), lookback=1, episode_length=500)
    env = tensor.RecordEpisodeStatistics(tensor.TransformReward(env, lambda r: torch.where(r < 0, 1.0, r)))
    info = last_step(env, torch.tensor([2]), 500)["info"]
    assert info["price"].item() == pytest.approx(math.exp(1 + 500 * 2e-8), rel=3e-7)
    assert info["episode", "episode_return"].item() == pytest.approx(1 + 499 * 2e-8, rel=3e-7)


BOOTSTRAP = finance.BlockBootstrap(np.random.default_rng(1).normal(0, 0.01, 777), block_size=2)


@pytest.mark.parametrize(
    "model",
    [
        BOOTSTRAP,
        finance.RegimeSwitching([BOOTSTRAP, finance.GBM()], [[0.9, 0.1], [0.5, 0.5]]),
        finance.ListingProcess(BOOTSTRAP),
        finance.MertonJumpDiffusion(jump_intensity=2e5),
    ],
    ids=lambda model: type(model).__name__,
)
def test_both_dtypes_make_the_same_choices(model):
    narrow, wide = (
        sekai.make_tensor("Market-v0", 300, model=model, lookback=60, dtype=dtype).reset(seed=3)[
            "observation"
        ]
        for dtype in (torch.float32, torch.float64)
    )
    assert torch.allclose(narrow["assets", "values"].double(), wide["assets", "values"], atol=1e-4)


@pytest.mark.parametrize(
    ("model", "name", "chance"),
    [
        (finance.MertonJumpDiffusion(jump_intensity=0.1, dt=SECOND), "jumps", 0.1 * SECOND),
        (finance.RegimeSwitching([finance.GBM()] * 2, [[1 - 1e-8, 1e-8], [0, 1]], initial=0), "regime", 1e-8),
    ],
    ids=["jump", "regime"],
)
def test_an_event_too_rare_for_float32_has_its_chance(model, name, chance):
    model, highest = model.to(torch.device("cpu"), torch.float32), 2**BITS - 1 - torch.arange(100)[:, None]
    noise = Noise(highest.int(), torch.zeros(100, model.step_draws.normals))
    memory, _ = model.step(model.start(noise), torch.zeros(100, 1), noise)
    assert model.latent(memory)[name].sum() == pytest.approx(chance * 2**BITS, abs=1)


class ReadsUniforms(finance.GBM):
    def __init__(self):
        super().__init__()
        self.step_draws = Draws(uniforms=1)

    def step(self, memory, log_prices, noise):
        assert noise.uniforms.dtype == torch.float32
        return None, noise.uniforms / 100


def test_a_users_model_inside_a_built_in_one_gets_fractions():
    env = sekai.make_tensor("Market-v0", 50, model=finance.ListingProcess(ReadsUniforms()))
    returns = env.reset(seed=0)["observation", "assets", "values"][..., 0]
    assert 0.0099 < returns.max() < 0.01 and returns.min() >= 0


@contextlib.contextmanager
def setting(get, set, value):
    before = get()
    set(value)
    try:
        yield
    finally:
        set(before)


SETTINGS = {
    "autocast": lambda: torch.autocast("cpu"),
    "matmul": lambda: setting(
        torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "medium"
    ),
    "float64": lambda: setting(torch.get_default_dtype, torch.set_default_dtype, torch.float64),
    "bfloat16": lambda: setting(torch.get_default_dtype, torch.set_default_dtype, torch.bfloat16),
}


def assert_unchanged_by(name, make):
    actions = random_actions(make())
    with SETTINGS[name]():
        results = rollout(make(), actions)
    assert_same(results, rollout(make(), actions))


@pytest.mark.parametrize("name", ["float64", "bfloat16", "autocast"])
@cases_where(is_first, quick=lambda case: case.id != "LimitOrderBook-v0")
def test_torchs_settings_change_no_market(case, name):
    assert_unchanged_by(name, case.tensor)


@pytest.mark.parametrize("name", SETTINGS)
def test_torchs_settings_change_no_correlated_price(name):
    assert_unchanged_by(name, lambda: sekai.make_tensor("Portfolio-v0", 64, n_assets=40, lookback=4))


@pytest.mark.parametrize("is_pure", [True, False])
def test_autocast_does_not_reach_a_users_model(is_pure):
    class Mixing(finance.GBM):
        pure = is_pure

        def step(self, memory, log_prices, noise):
            return None, noise.normals @ torch.full((3, 3), 0.00123)

    assert_unchanged_by("autocast", lambda: sekai.make_tensor("Portfolio-v0", 4, model=Mixing(n_assets=3)))


def test_a_model_without_initial_prices_is_refused_before_it_runs():
    model = type("Priceless", (Leap,), {"initial_prices": None})()
    for use in (
        lambda: sekai.make("Trading-v0", model=model),
        lambda: finance.ListingProcess(model),
        lambda: model.simulate(np.random.default_rng(0), 3),
    ):
        with pytest.raises(ValueError, match="Priceless must set initial_prices"):
            use()


def test_a_fixed_cost_is_a_number_when_equity_in_currency_underflows():
    falling = 1e-5 ** np.arange(12.0)
    cost = finance.FixedCost(0.0)
    env = sekai.make_tensor(
        "Trading-v0", 1, prices=falling, lookback=1, episode_length=10, transaction_cost=cost, capital=1e-15
    )
    env.reset(seed=0)
    for _ in range(10):
        assert env.step(torch.tensor([2]))["info", "cost"] == 0


def test_impact_without_volatility_is_zero_when_the_share_of_the_volume_overflows():
    data = finance.MarketData(np.ones(4), fields={"volume": np.full(4, 1e-30)})
    cost = finance.SquareRootImpact()
    env = sekai.make_tensor(
        "Trading-v0", 1, prices=data, lookback=2, episode_length=1, transaction_cost=cost, capital=1e15
    )
    env.reset(seed=0)
    assert env.step(torch.tensor([2]))["info", "cost"] == 0
