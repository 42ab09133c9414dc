"""`evaluate` against plain loops."""

import json

import numpy as np
import pytest
import torch
from pytest import approx
from tensordict.nn import TensorDictModule
from torchrl.modules import MaskedCategorical, ProbabilisticActor

import sekai
from sekai import baselines, tensor
from sekai.cli import main
from sekai.finance import metrics
from tests.conformance.cases import CASES, WINDOW, every_market, history
from tests.conformance.helpers import assert_same_future, under_way

LEVERED = next(case for case in CASES if case.name == "levered")


def evaluate(*args, **kwargs):
    return sekai.evaluate(*args, progress=False, **kwargs)


def always(index):
    return lambda env, observation: np.full(np.shape(observation)[:-1], index)


def test_each_path_counts_its_first_episode_whatever_the_batch_size():
    env = LEVERED.tensor(50, autoreset=False)
    env.reset(seed=3)
    returns = sum(env.step(torch.full((50,), 2))["reward"] for _ in range(4)).numpy()
    assert len(set(env.elapsed_steps.tolist())) > 1
    result = evaluate(
        LEVERED.tensor(7), {"flat": always(1), "long": always(2), "again": always(2)}, 50, 3, baseline="again"
    )
    assert result.returns["long"].to_numpy() == approx(returns, abs=1e-4)
    row = result["flat"]
    assert (row["difference"], result["long"]["difference_high"]) == approx((-returns.mean(), 0))
    assert result["long"]["std_error"] == approx(returns.std(ddof=1) / 50**0.5, rel=1e-5)


@pytest.mark.parametrize("front", ["single", "vec", "sync", "tensor"])
def test_a_sequential_sampler_gives_every_policy_the_same_consecutive_windows(front):
    prices = history(1)[:, 0]
    settings = WINDOW | {"prices": prices, "sampler": "sequential", "transaction_cost": 0}
    make = {"single": sekai.make, "tensor": sekai.make_tensor}.get(front, sekai.make_vec)
    env = make(
        "Trading-v0",
        *[3] * (front != "single"),
        **settings | ({"vectorization_mode": "sync"} if front == "sync" else {}),
    )
    result = evaluate(env, {"a": always(2), "b": always(2)}, episodes=5)
    for name in "ab":
        assert result.returns[name].to_numpy() == approx(np.diff(np.log(prices[3:24:4])), abs=1e-6)
    steps = prices[4:24] / prices[3:23] - 1
    assert result["a"]["sharpe"] == approx(metrics.sharpe_ratio(steps), rel=1e-3)
    assert result["a"]["max_drawdown"] == approx(metrics.max_drawdown(steps.reshape(5, 4).T).mean(), rel=1e-3)
    assert result.independent_episodes == approx(5)


def test_random_windows_are_those_of_a_seeded_reset():
    env = sekai.make_tensor("Trading-v0", 9, prices=history(1), **WINDOW)
    assert evaluate(env, always(2), 9, 4).starts.tolist() == env.reset(seed=4)["info", "timestamp"].tolist()


def test_normalisers_are_frozen_and_the_env_is_left_as_it_was():
    def build():
        env = tensor.NormalizeReward(
            tensor.NormalizeObservation(tensor.RecordEpisodeStatistics(under_way(LEVERED)))
        )
        env.reset(seed=1)
        env.step(torch.zeros(6, dtype=torch.int64))
        return env

    env, counts = build(), set()

    def watching(env, observation):
        counts.add(env.get_attr("obs_rms").count)
        return always(2)(env, observation)

    assert evaluate(env, watching, 12)["watching"]["mean"] == approx(
        evaluate(LEVERED.tensor(), always(2), 12).returns.to_numpy().mean(), rel=1e-5
    )
    assert len(counts) == 1 and env.update_running_mean
    assert_same_future(env, build())


@pytest.mark.parametrize("front", ["single", "tensor"])
def test_modules_and_actors_act_deterministically(front):
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Dropout(0.5))

    class Greedy(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = network

        def forward(self, observation):
            return self.network(observation).argmax(-1)

    actor = ProbabilisticActor(
        TensorDictModule(network, ["observation"], ["logits"]),
        {"logits": "logits", "mask": "action_mask"},
        distribution_class=MaskedCategorical,
    )
    env = getattr(LEVERED, front)()
    env = (tensor if front == "tensor" else sekai).ActionMaskObservation(env)
    masked = evaluate(env, {"actor": actor}, 10).returns["actor"]
    assert masked.tolist() == evaluate(env.unwrapped, Greedy(), 10).returns["Greedy"].tolist()
    assert network.training


def test_regret_is_given_only_where_the_optimum_applies():
    env = sekai.make_tensor("OptimalExecution-v0", 4, sigma=0.0)
    result = evaluate(tensor.NormalizeObservation(env), episodes=4)
    assert result.to_frame()["regret"].min() == approx(0, abs=1e-3) and result.optimum == env.optimal_value()
    assert "regret" not in evaluate(tensor.TimeLimit(env, 3), episodes=4).to_frame()


@pytest.mark.parametrize("make", [sekai.make, sekai.make_vec, sekai.make_tensor])
def test_the_seed_decides_the_random_baselines_actions(make):
    first, second = (evaluate(make("Trading-v0", episode_length=9), baselines.random, 3) for _ in range(2))
    assert first.returns.equals(second.returns)


@every_market
def test_every_market_has_baselines_to_compare(case):
    result = evaluate(case.tensor(), episodes=8)
    assert list(result.to_frame().index) == list(baselines.for_env(case.tensor()))
    # A desk's measures of fills are undefined for a policy that has none; test_desk.py checks them.
    of_a_desk = (
        result.to_frame().filter(regex="^(quotes_filled|passive_share|beyond_depth|mid_move_)").columns
    )
    assert np.isfinite(result.to_frame().drop(columns=of_a_desk).to_numpy()).all()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"episodes": 0}, "episodes"),
        ({"policies": {}}, "empty"),
        ({"policies": {"a": 1}}, "'a'"),
        ({"baseline": "x"}, "baseline"),
    ],
)
def test_bad_arguments_are_named(settings, cause):
    with pytest.raises(ValueError, match=cause):
        evaluate(LEVERED.tensor(), **settings)


def test_the_command_prints_json_and_saves_a_picture(capsys, tmp_path):
    picture = tmp_path / "out.png"
    assert (
        main(["evaluate", "OptimalExecution-v0", "--episodes", "50", "--json", "--plot", str(picture)]) == 0
    )
    assert json.loads(capsys.readouterr().out)["optimum"] == approx(-320.342, abs=1e-3)
    assert picture.read_bytes().startswith(b"\x89PNG")
    assert main(["evaluate", "Trading-v0", "--prices", str(tmp_path / "absent.csv")]) == 2
    assert len(capsys.readouterr().err.splitlines()) == 1


def test_the_reward_scale_of_each_sub_env_is_undone():
    scaled = LEVERED.vec(2, wrappers=[sekai.NormalizeReward])
    scaled.envs[1].return_rms.var = 9.0
    plain = evaluate(LEVERED.vec(2, vectorization_mode="sync"), [always(2), always(0)], 5)
    assert evaluate(scaled, [always(2), always(0)], 5).returns.to_numpy() == approx(plain.returns.to_numpy())


def test_a_recurrent_actor_keeps_its_state_through_an_episode_and_no_further():
    from tensordict.nn import TensorDictModule, TensorDictSequential
    from torchrl.modules import GRUModule

    torch.manual_seed(0)
    gru = GRUModule(input_size=2, hidden_size=2, in_key="observation", out_key="memory")
    actor = TensorDictSequential(gru, TensorDictModule(torch.sigmoid, ["memory"], ["action"]))

    def by_hand(env, observation):
        hidden = None if observation[0, 1] == 1 else by_hand.hidden  # all of the time is left at a start
        output, by_hand.hidden = gru.gru(observation[:, None], hidden)
        return output[:, 0].sigmoid()

    def forgetful(observation):
        return gru.gru(observation[:, None])[0][:, 0].sigmoid()

    env = sekai.make_tensor("MarketMaking-v0", 4, n_steps=9)
    means = evaluate(env, {"actor": actor, "by hand": by_hand, "forgetful": forgetful}, 8).to_frame()["mean"]
    assert means["actor"] == pytest.approx(means["by hand"]) != means["forgetful"]
