import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import sekai
from sekai.compat import to_gymnasium, to_sb3
from sekai.compat._common import _rendering

pytest.importorskip("matplotlib")
MARKETS = ["Trading", "Portfolio", "Market", "MarketMaking", "OptimalExecution", "LimitOrderBook"]
MARKETS += ["Hedging", "SignalTrading"]


@pytest.mark.parametrize("market", MARKETS)
def test_frames_follow_the_episode(market):
    env = gymnasium.make(f"sekai:sekai/{market}-v0", render_mode="rgb_array", disable_env_checker=True)
    env.reset(seed=0)
    env.action_space.seed(0)
    first = env.render()
    for _ in range(3):
        env.step(env.action_space.sample())
    later = env.render()
    assert first.shape == later.shape == (480, 720, 3)
    assert later.dtype == np.uint8
    assert (first != later).any()


@pytest.mark.filterwarnings("ignore:.*(symmetric|alternative render modes)")
def test_gymnasiums_checker_passes():
    check_env(to_gymnasium(sekai.make("MarketMaking-v0"), render_mode="rgb_array"))


@pytest.mark.parametrize(("mode", "steps"), [("NextStep", 3), ("SameStep", 2)])
def test_a_restart_clears_a_sub_envs_picture(mode, steps):
    env = gymnasium.make_vec(
        "sekai:sekai/OptimalExecution-v0", 2, n_steps=2, render_mode="rgb_array", autoreset_mode=mode
    )
    env.reset(seed=0)
    start = env.render()
    env.step(np.array([[0.2], [0.7]], np.float32))
    assert not np.array_equal(*env.render())
    for _ in range(steps - 1):
        env.step(np.array([[0.2], [0.7]], np.float32))
    assert isinstance(start, tuple)
    assert np.array_equal(env.render(), start)


def test_memory_is_capped_and_nothing_is_kept_by_default(monkeypatch):
    monkeypatch.setattr(_rendering, "_MOST_STEPS", 4)
    env = to_gymnasium(sekai.make("Trading-v0"), render_mode="rgb_array")
    env.reset(seed=0)
    for _ in range(9):
        env.step(2)
    assert [step["step"] for step in env._recorder._steps[0]] == [6, 7, 8, 9]
    assert to_gymnasium(sekai.make("Trading-v0")).render() is None


def test_stable_baselines_gets_images():
    pytest.importorskip("stable_baselines3")
    env = to_sb3(sekai.make_vec("Portfolio-v0", 2), render_mode="rgb_array")
    env.reset()
    env.step(np.ones((2, 6), np.float32))
    assert [image.shape for image in env.get_images()] == [(480, 720, 3)] * 2
