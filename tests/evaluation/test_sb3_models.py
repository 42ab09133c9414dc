"""Stable-Baselines3's models as policies, against the library's own loop over `to_sb3`."""

import itertools
import subprocess
import sys

import numpy as np
import pytest
import torch

import sekai
from sekai.compat import to_sb3
from sekai.compat._policies import require_policy
from sekai.evaluation._policies import acting
from sekai.vector import make_seed_sequence

sb3 = pytest.importorskip("stable_baselines3")
contrib = pytest.importorskip("sb3_contrib")
VecNormalize = sb3.common.vec_env.VecNormalize

SHORT = {"episode_length": 6, "lookback": 3}
PRICES = 100 * np.exp(np.random.default_rng(0).normal(0, 0.05, (10, 3)).cumsum(0))  # one episode of SHORT
SMALL_BUFFER = {"buffer_size": 10}


def untrained(algorithm, env, network="MlpPolicy", **settings):
    """With weights large enough that its actions depend on what it sees."""
    model = algorithm(network, env, seed=0, device="cpu", policy_kwargs={"net_arch": [16]}, **settings)
    with torch.no_grad():
        for weights in model.policy.parameters():
            weights.normal_(0, 0.3)
    return model


def own_returns(model, env, steps=6):
    """Each sub-env's return over its first episode, with nothing of `evaluate` involved."""
    observation, state, total = env.reset(), None, 0.0
    for _ in range(steps):
        action, state = model.predict(observation, state, deterministic=True)
        observation, reward, _, _ = env.step(action)
        total += reward
    return total


def returns(env, policy, episodes=2):
    return sekai.evaluate(env, policy, episodes, progress=False).returns.to_numpy()[:, 0]


def fronts(name, **parameters):
    return (
        sekai.make(name, **parameters),
        sekai.make_vec(name, 2, **parameters),
        sekai.make_vec(name, 2, vectorization_mode="sync", **parameters),
        sekai.make_tensor(name, 2, **parameters),
        sekai.make_tensor(name, 1, dtype=torch.float64, **parameters),
    )


@pytest.mark.parametrize(
    ("algorithm", "network", "settings", "name", "prices"),
    [
        (sb3.PPO, "MultiInputPolicy", {}, "Market-v0", PRICES),
        (sb3.SAC, "MultiInputPolicy", SMALL_BUFFER, "Portfolio-v0", PRICES),
        (sb3.DQN, "MlpPolicy", SMALL_BUFFER, "Trading-v0", PRICES[:, 0]),
        (contrib.MaskablePPO, "MlpPolicy", {}, "Trading-v0", PRICES[:, 1]),
        (contrib.RecurrentPPO, "MultiInputLstmPolicy", {}, "Portfolio-v0", PRICES),
    ],
)
def test_a_model_earns_on_every_front_what_it_earns_in_its_own_loop(
    algorithm, network, settings, name, prices
):
    given = {"data": prices, **SHORT}
    if name == "Trading-v0":
        given["positions"] = (-1, 0.5, 1)  # so that no choice earns nothing
    bridge = to_sb3(sekai.make_vec(name, 1, **given))
    model = untrained(algorithm, bridge, network, **settings)
    model.exploration_rate = 1.0  # DQN would act at random if it explored
    wanted = own_returns(model, bridge)[0]
    assert abs(wanted) > 1e-3
    for env in fronts(name, **given):
        np.testing.assert_allclose(returns(env, model), wanted, atol=1e-5)
    np.testing.assert_allclose(returns(env, model.policy), wanted, atol=1e-5)


def test_each_sub_env_has_its_own_recurrent_state():
    vec = sekai.make_vec("Portfolio-v0", 3, vectorization_mode="sync", **SHORT)
    bridge = to_sb3(vec)
    model = untrained(contrib.RecurrentPPO, bridge, "MultiInputLstmPolicy")
    bridge._seeds = list(make_seed_sequence(0, 3))
    wanted = own_returns(model, bridge)
    np.testing.assert_allclose(returns(vec, model, 3), wanted, atol=1e-6)
    np.testing.assert_allclose(returns(sekai.make("Portfolio-v0", **SHORT), model, 3), wanted, atol=1e-6)


def test_a_collector_starts_each_episode_without_recurrent_state_and_keeps_it_in_a_checkpoint():
    bridge = to_sb3(sekai.make_vec("Portfolio-v0", 1, data=PRICES, **SHORT))
    model = untrained(contrib.RecurrentPPO, bridge, "MultiInputLstmPolicy")
    wanted = own_returns(model, bridge)[0]

    def collector():
        env = sekai.make_tensor("Portfolio-v0", 2, data=PRICES, **SHORT)
        return sekai.compat.Collector(env, model, frames_per_batch=2 * 4)

    first, resumed = collector(), collector()
    batches = [next(iter(first))]
    resumed.load_state_dict(first.state_dict())  # four steps into the first episode
    batches += itertools.islice(resumed, 2)
    rewards = torch.cat([batch["next", "reward"] for batch in batches], 1)
    np.testing.assert_allclose(rewards.reshape(2, 2, 6).sum(2), wanted, atol=1e-5)


class OneAllowed(sekai.Env):
    """Allows one action, which it does not show, and pays for taking it. Neither space starts at 0."""

    observation_space, action_space = sekai.Discrete(2, start=7), sekai.Discrete(3, start=-1)

    def reset(self, seed=None, options=None):
        self.steps = 0
        return sekai.ResetResult(8, {})

    def step(self, action):
        reward = float(action == self.steps % 3 - 1)
        self.steps += 1
        return sekai.StepResult(8, reward, False, self.steps == 6, {})

    def action_mask(self):
        return np.eye(3, dtype=np.int8)[self.steps % 3]


def test_a_maskable_model_gets_the_masks_of_every_front():
    vec = sekai.SyncVecEnv([OneAllowed] * 2)
    model = untrained(contrib.MaskablePPO, to_sb3(vec))
    for env in (OneAllowed(), vec, sekai.tensor.from_numpy([OneAllowed] * 2)):
        assert returns(env, model).tolist() == [6, 6]
    assert returns(vec, untrained(sb3.PPO, to_sb3(vec))).tolist() == [2, 2]


def test_the_statistics_of_vec_normalize_are_applied_and_left_alone(tmp_path):
    bridge = VecNormalize(to_sb3(sekai.make_vec("Portfolio-v0", 1, data=PRICES, **SHORT)), norm_reward=False)
    model = untrained(sb3.PPO, bridge, "MultiInputPolicy")
    own_returns(model, bridge)
    bridge.training = False
    wanted, count = own_returns(model, bridge), bridge.obs_rms["returns"].count
    bridge.training = True
    env = sekai.make_tensor("Portfolio-v0", 1, data=PRICES, **SHORT)
    np.testing.assert_allclose(returns(env, model, 1), wanted, atol=1e-5)
    assert bridge.obs_rms["returns"].count == count
    assert abs(returns(env, model.policy, 1) - wanted) > 1e-4

    model.save(tmp_path / "model")
    loaded = sb3.PPO.load(tmp_path / "model", env=bridge, device="cpu")
    np.testing.assert_allclose(returns(env, loaded, 1), wanted, atol=1e-5)


def test_a_backtest_of_a_model():
    bridge = to_sb3(sekai.make_vec("Market-v0", 1, data=PRICES, **SHORT))
    model = untrained(sb3.PPO, bridge, "MultiInputPolicy")

    def policy(env, observation):
        with acting(model, env) as act:
            return act(env, observation)

    equity = sekai.backtest(policy, PRICES, market="Market-v0", lookback=3).equity
    assert np.log(equity.iloc[-1]) == pytest.approx(own_returns(model, bridge)[0], abs=1e-5)


@pytest.mark.slow
def test_a_model_plays_one_of_several_traders_and_stays_in_training_mode():
    parameters = {"n_agents": 2, "session_length": 3}
    env = sekai.make_tensor("LimitOrderBook-v0", 2, **parameters)
    alone = to_sb3(sekai.make_vec("LimitOrderBook-v0", 1, session_length=3))
    model = untrained(contrib.MaskablePPO, alone, "MultiInputPolicy")
    model.policy.set_training_mode(True)
    result = sekai.evaluate(env, [model, sekai.baselines.no_quotes], 2, progress=False)
    assert list(result.returns) == ["MaskablePPO", "no_quotes"]
    assert model.policy.training


def test_other_spaces_than_those_of_training_are_refused():
    model = untrained(sb3.PPO, to_sb3(sekai.make_vec("Portfolio-v0", 1, **SHORT)), "MultiInputPolicy")
    with pytest.raises(ValueError, match=r"PPO model observes .*\(3, 5\).*env shows .*\(4, 5\)"):
        returns(sekai.make("Portfolio-v0", lookback=4), model)
    with pytest.raises(ValueError, match="env shows {account: .*assets_values"):
        returns("Market-v0", model)
    with pytest.raises(ValueError, match=r"acts in Box\(0.0, 1.0, \(6,\).*env takes Box\(-1.0, 1.0, \(5,\)"):
        returns(sekai.make("Portfolio-v0", allow_short=True, **SHORT), model)
    with pytest.raises(ValueError, match=r"env takes Box\(-1.0, 1.0, \(6,\)"):
        returns(sekai.wrappers.RescaleAction(sekai.make("Portfolio-v0", **SHORT), -1.0, 1.0), model)
    require_policy("model", model)
    with pytest.raises(
        ValueError, match=r"'model' must be a function.*Stable-Baselines3 model, got 'ppo.zip'"
    ):
        require_policy("model", "ppo.zip")


@pytest.mark.slow
def test_the_library_is_imported_only_when_it_is_used_and_needs_no_other_bridge_first():
    program = (
        "import sys, sekai; sekai.evaluate('Trading-v0', episodes=2, progress=False);"
        "assert 'stable_baselines3' not in sys.modules;"
        "sekai.compat.to_sb3(sekai.make_vec('Trading-v0', 1))"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_model_that_was_trained_under_sekais_normaliser_is_not_silently_shown_raw_numbers():
    trained_on = sekai.VecNormalizeObservation(sekai.make_vec("Trading-v0", 2, episode_length=3))
    model = sb3.PPO("MlpPolicy", to_sb3(trained_on), device="cpu")
    with pytest.warns(UserWarning, match="trained on normalised observations"):
        sekai.evaluate(sekai.make_tensor("Trading-v0", 2, episode_length=3), model, 2, progress=False)
