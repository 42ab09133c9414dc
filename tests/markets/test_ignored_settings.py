"""A setting either reaches the market, or gets a warning that says why not."""

import copy

import gymnasium
import numpy as np
import pytest

import sekai
from sekai import finance, tensor

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
SELLER = "OptimalExecution-v0"


def lifted():
    return tensor.from_numpy(lambda: sekai.make(SELLER, max_episode_steps=9), 2)


ENVS = {
    "bare": lambda: sekai.make(SELLER),
    "limited": lambda: sekai.make(SELLER, max_episode_steps=9),
    "stack": lambda: sekai.RecordEpisodeStatistics(sekai.ClipAction(sekai.make(SELLER, max_episode_steps=9))),
    "tensor": lambda: sekai.make_tensor(SELLER, 2, max_episode_steps=9),
    "lifted": lifted,
    "native": lambda: sekai.VecNormalizeReward(sekai.make_vec(SELLER, 2)),
    "sync": lambda: sekai.make_vec(SELLER, 2, wrappers=[sekai.FlattenObservation]),
    "wrapped sync": lambda: sekai.VecClipAction(sekai.make_vec(SELLER, 2, vectorization_mode="sync")),
}
every_env = pytest.mark.parametrize("make", ENVS.values(), ids=ENVS)


def first_reward(env):
    env.reset(seed=0)
    result = env.step(np.ones((2, 1) if hasattr(env, "num_envs") else 1, np.float32))
    return np.mean(result["reward"].numpy() if isinstance(env, tensor.TensorEnv) else result[1])


@every_env
def test_an_assignment_reaches_the_market_and_reads_back(make):
    env, before = make(), first_reward(sekai.make(SELLER))
    env.fixed_cost = 0.5625
    if env.has_attr("update_running_mean"):
        env.update_running_mean = False
    assert first_reward(env) == pytest.approx(before - 1e4 * 0.5 / 50, rel=1e-5)
    assert env.fixed_cost == copy.deepcopy(env).fixed_cost == 0.5625
    env.set_attr("fixed_cost", 0.25)
    assert env.fixed_cost == np.mean(env.get_attr("fixed_cost")) == 0.25


@every_env
@pytest.mark.parametrize("assign", [setattr, lambda env, name, value: env.set_attr(name, value)])
def test_a_typo_is_refused_with_the_near_name(make, assign):
    env = make()
    with pytest.raises(AttributeError, match="no parameter 'sigam'; did you mean 'sigma'"):
        assign(env, "sigam", 0.5)
    assert not (hasattr(env, "sigam") or env.has_attr("sigam"))


def test_a_list_that_is_assigned_to_a_sync_batch_goes_whole_to_each_env():
    vec = sekai.make_vec("Portfolio-v0", 2, vectorization_mode="sync", n_assets=2)
    vec.sigma = [0.1, 0.3]
    assert [env.sigma.tolist() for env in vec.envs] == [[0.1, 0.3]] * 2


@pytest.mark.parametrize(
    ("name", "value", "cause"), [("lookback", 3, "read-only"), ("sigma", -1, "at least 0")]
)
def test_what_the_market_refuses_through_a_wrapper_raises_and_changes_nothing(name, value, cause):
    env = sekai.make("Trading-v0", max_episode_steps=9)
    before = getattr(env.unwrapped, name)
    with pytest.raises((AttributeError, ValueError), match=cause):
        setattr(env, name, value)
    assert getattr(env.unwrapped, name) == before


def test_wrappers_keep_their_own_attributes_and_so_do_a_users():
    inner = sekai.RecordEpisodeStatistics(sekai.TransformReward(sekai.make("Trading-v0"), abs), 3)
    outer = sekai.RecordEpisodeStatistics(sekai.TransformReward(inner, float), 5)
    assert (inner.return_queue.maxlen, inner.env.func, outer.env.func) == (3, abs, float)
    own = type("Own", (sekai.Wrapper,), {})(inner)
    own.sigma = "mine"
    assert own.unwrapped.sigma == 0.2 and not hasattr(outer, "sigma")


MODEL, PRICES = {"model": finance.GBM()}, {"data": np.ones((300, 1))}


@pytest.mark.parametrize("make", [sekai.make, sekai.make_vec, sekai.make_tensor])
@pytest.mark.parametrize(
    ("id", "others", "name", "value", "cause"),
    [
        ("Trading-v0", MODEL, "sigma", 0.5, "come from the model"),
        ("Trading-v0", PRICES, "s0", 5.0, "come from the price history"),
        ("Portfolio-v0", MODEL, "mu", 0.5, "come from the model"),
        ("Portfolio-v0", PRICES, "corr", 0.5, "come from the price history"),
        ("Market-v0", MODEL, "dt", 1 / 12, "its own dt"),
        ("Trading-v0", {}, "sampler", "sequential", "simulated"),
        ("Market-v0", {}, "borrow_rate", 0.1, "allow_short"),
        ("Market-v0", {}, "margin_rate", 0.1, "max_leverage"),
    ],
)
def test_a_value_without_effect_is_refused_when_it_is_given_or_set(make, id, others, name, value, cause):
    with pytest.raises(ValueError, match=f"{name} would have no effect.*{cause}"):
        make(id, **others, **{name: value})
    env = make(id, **others)
    with pytest.raises(ValueError, match=f"{name} would have no effect.*{cause}"):
        setattr(env, name, value)
    env.reward_fn = finance.SimpleReturn()  # which the refused value does not hinder


def test_capital_that_no_cost_reads_gets_a_warning():
    with pytest.warns(UserWarning, match="capital is ignored.*starts at 1"):
        sekai.make("Trading-v0", capital=500)


def test_the_same_values_get_no_warning_where_they_have_an_effect():
    model = finance.GBM(dt=1 / 12)
    kwargs = {"allow_short": True, "max_leverage": 2, "borrow_rate": 0.1, "margin_rate": 0.1, "capital": 500}
    env = sekai.make("Market-v0", model=model, dt=1 / 12, transaction_cost=finance.FixedCost(1), **kwargs)
    assert env.capital == 500
    with pytest.warns(UserWarning, match="n_assets is ignored"):
        sekai.make("Portfolio-v0", prices=model.history(300, seed=0), n_assets=4)


@pytest.mark.parametrize(
    "bridge",
    [
        lambda: gymnasium.make(f"sekai/{SELLER}", disable_env_checker=True).unwrapped,
        lambda: gymnasium.make_vec(f"sekai/{SELLER}", 2),
        lambda: sekai.compat.to_sb3(sekai.make_vec(SELLER, 2)),
        lambda: sekai.compat.to_torchrl(sekai.make_tensor(SELLER, 2, max_episode_steps=9)),
    ],
    ids=["gymnasium", "gymnasium vector", "sb3", "torchrl"],
)
def test_an_assignment_reaches_the_market_through_a_bridge(bridge):
    env = bridge()
    env.sigma, env.note = 0.5, "kept"
    inner = env.tensor_env if hasattr(env, "tensor_env") else env.sekai_env
    assert inner.unwrapped.sigma == env.sigma == 0.5 and env.note == "kept"


def test_n_assets_that_contradicts_a_model_is_refused():
    with pytest.raises(ValueError, match="n_assets would have no effect: the model has 2"):
        sekai.make("Portfolio-v0", n_assets=7, model=sekai.finance.GBM(sigma=[0.1, 0.2]))
