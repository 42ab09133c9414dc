"""SignalTrading-v0 against the plain reference, and whether PPO can learn it."""

import math
import warnings

import numpy as np
import pytest
import torch
from pytest import approx
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.collectors import Collector
from torchrl.modules import IndependentNormal, ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

import sekai
from sekai import baselines
from tests.conformance.helpers import assert_same, random_actions
from tests.reference.signal_trading import SignalTrading

ID = "SignalTrading-v0"
MANY = {
    "n_assets": 3,
    "corr": 0.6,
    "strengths": (0.3, 0.1, 0.0),
    "half_lives": (0.5, 8, 2),
    "max_position": 50,
}
OPPOSED = {"n_assets": 2, "corr": -0.8, "risk_aversion": 2.0, "cost": 0.3}
HIDDEN = {"observe_signals": False, "lookback": 3}
NO_RISK, NO_COST = {"risk_aversion": 0.0, "max_position": 1e3}, {"cost": 0.0}


def scores(policies, episodes, **terms):
    env = sekai.make_tensor(ID, episodes, info=False, **terms)
    return sekai.evaluate(env, policies, episodes, progress=False)


@pytest.mark.parametrize("terms", [{}, MANY, OPPOSED, HIDDEN, MANY | HIDDEN], ids=str)
def test_an_episode_follows_the_reference(terms):
    env = sekai.make(ID, n_steps=8, **terms)
    actions = 1.5 * random_actions(env, 8)
    first, *expected = SignalTrading(n_steps=8, **terms).episode(np.random.default_rng(4), actions)
    assert_same(env.reset(seed=4), {"observation": first.observation, "info": first.info}, 1e-10)
    assert_same([env.step(action) for action in actions], expected, 1e-10)


@pytest.mark.parametrize("terms", [{}, MANY, OPPOSED, NO_RISK, NO_COST], ids=str)
def test_the_optimum_and_the_rules_equal_those_of_whole_matrices(terms):
    env = sekai.make(ID, n_steps=12, **terms)
    assert env.optimal_value() == approx(SignalTrading(n_steps=12, **terms).linear_policy()[0])
    env.reset(seed=0)
    seen = [env.step(action) for action in 0.1 * random_actions(env, 3)][-1].observation[:-1]
    rules = [(baselines.optimal, None), (baselines.myopic, env.cost), (baselines.markowitz, 0.0)]
    for policy, cost in rules if env.risk_aversion else rules[:2]:
        rule = SignalTrading(n_steps=12 - 3, **terms).linear_policy(cost)[1]
        assert policy(env, None) == approx(rule @ seen, rel=1e-5)
    assert not baselines.flat(env, None).any()


def test_the_known_value_and_the_lineup_at_the_defaults():
    env = sekai.make(ID)
    assert env.optimal_value() == approx(7.8805, abs=5e-5)
    assert list(baselines.for_env(env)) == ["myopic", "markowitz", "flat", "optimal", "random"]


@pytest.mark.parametrize(
    "terms", [MANY, MANY | HIDDEN, MANY | NO_COST | {"risk_aversion": 0.0}], ids=["seen", "hidden", "all in"]
)
def test_the_optimal_actions_earn_the_optimal_value(terms):
    row = scores(baselines.optimal, 10_000, n_steps=10, **terms)["optimal"]
    assert abs(row["regret"]) < 4 * row["std_error"] < 0.1 * row["mean"]


def test_a_limit_that_binds_makes_the_optimum_an_upper_bound():
    terms = {"n_steps": 10, "strengths": 1.0, "half_lives": 3, "cost": 0.0, "risk_aversion": 1.0}
    with pytest.warns(UserWarning, match="upper bound here: its positions have a deviation of up to 1,"):
        row = scores(baselines.optimal, 10_000, max_position=0.5, **terms)["optimal"]
    # The mean of x * f - x**2 / 2, for a standard normal f and x = clip(f, -0.5, 0.5).
    inside, density = math.erf(0.5 / math.sqrt(2)), math.exp(-1 / 8) / math.sqrt(2 * math.pi)
    clipped = (inside - density) / 2 + density - (1 - inside) / 8
    assert row["mean"] == approx(10 * clipped, abs=4 * row["std_error"])
    assert row["regret"] == approx(10 * (0.5 - clipped), abs=4 * row["std_error"])
    with warnings.catch_warnings(action="error"):
        sekai.make(ID, max_position=4, **terms).optimal_value()


def test_setting_parameters_in_mid_episode():
    env = sekai.make_tensor(ID, 4, n_steps=6, dtype=torch.float64)
    env.reset(seed=0)
    for _ in range(3):
        before = env.step(torch.full((4, 1), 5.0))["observation"]
    env.strengths, env.max_position, env.n_steps = (0.2, 0.0), 1.0, 2
    assert_same(env.observe()["observation"][:, :3], before[:, :3] * torch.tensor([2, 0, 1]))
    assert env.optimal_action().tolist() == [[1.0]] * 4
    assert env.step(env.optimal_action())["terminated"].all()
    with pytest.raises(ValueError, match="one entry a signal"):
        env.strengths = (0.1, 0.1, 0.1)


class Network(nn.Module):
    """One number from the two signals, the position and the time left, each brought to order one."""

    def __init__(self):
        super().__init__()
        self.register_buffer("input_scale", torch.tensor([10.0, 20.0, 1.0, 1.0]))
        self.layers = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1))

    def forward(self, observation):
        return self.layers(observation * self.input_scale)


class Trader(nn.Module):
    """The mean and deviation of the next position."""

    def __init__(self):
        super().__init__()
        self.mean, self.log_deviation = Network(), nn.Parameter(torch.tensor([-1.0]))

    def forward(self, observation):
        mean = self.mean(observation)
        return mean, self.log_deviation.exp().expand_as(mean).clone()


def trained_by_ppo(seed, iterations=200, frames=1024 * 25):
    torch.manual_seed(seed)
    env = sekai.compat.to_torchrl(sekai.make_tensor(ID, 1024, info=False))
    env.set_seed(seed)
    actor = ProbabilisticActor(
        TensorDictModule(Trader(), in_keys=["observation"], out_keys=["loc", "scale"]),
        in_keys=["loc", "scale"],
        distribution_class=IndependentNormal,
        return_log_prob=True,
    )
    critic = ValueOperator(Network(), in_keys=["observation"])
    advantage = GAE(gamma=0.95, lmbda=0.7, value_network=critic, average_gae=True)
    loss = ClipPPOLoss(actor, critic, entropy_bonus=False)
    optimizer = torch.optim.Adam(loss.parameters(), 5e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=iterations)
    collector = Collector(
        env,
        actor,
        frames_per_batch=frames,
        total_frames=frames * iterations,
        auto_register_policy_transforms=False,
    )
    for rollout in collector:
        with torch.no_grad():
            samples = advantage(rollout).exclude("next").reshape(-1)
        for rows in torch.randperm(frames).chunk(4):
            losses = loss(samples[rows])
            optimizer.zero_grad()
            (losses["loss_objective"] + losses["loss_critic"]).backward()
            optimizer.step()
        schedule.step()
    collector.shutdown()
    return actor


@pytest.mark.slow
def test_ppo_beats_myopic():
    with torch.random.fork_rng(devices=[]):
        actor = trained_by_ppo(seed=1)
    result = scores({"myopic": baselines.myopic, "ppo": actor}, 10_000)
    assert result["ppo"]["difference_low"] > 0
