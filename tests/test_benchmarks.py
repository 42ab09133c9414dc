import json
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import torch

import sekai
from benchmarks import cuda, scaling, training
from benchmarks.__main__ import main
from benchmarks.report import crossover, machine, rates, table
from benchmarks.timing import BASELINES, IN_JAX, ONE_BY_HAND, REPLAY, Player, actions
from tests.conformance.helpers import assert_same
from tests.pages import ROOT


def returns(market, moves):
    env = BASELINES[market](len(moves[0]))
    return sum(env.step(move)[1] for move in moves)


def shapes(tree, skip):
    if isinstance(tree, dict):
        return {key: shapes(part, skip) for key, part in tree.items()}
    return tree.shape[skip:]


def test_a_toy_run_is_saved_and_reported_again(tmp_path, capsys):
    files = ["--results", str(tmp_path / "results.json"), "--plot", str(tmp_path / "speed.png")]
    toy = "--markets OptimalExecution-v0 --fronts tensor make_vec make --sizes 2 4 --seconds 0"
    main([*toy.split(), *files])
    table, results = capsys.readouterr().out, json.loads((tmp_path / "results.json").read_text())
    timed = {(row["front"], row["envs"]) for row in results["markets"]["OptimalExecution-v0"]}
    batched = {(front, n) for front in ("numpy", "tensor", "make_vec") for n in (2, 4)}
    assert timed == {("numpy", 1), ("make", 1), *batched}
    (tmp_path / "speed.png").unlink()
    main(["--report", *files])
    assert capsys.readouterr().out == table and np.__version__ in table
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")


def toy_run(folder, options):
    files = ["--results", str(folder / "results.json"), "--plot", str(folder / "speed.png")]
    main([*options.split(), "--seconds", "0", *files])
    markets = json.loads((folder / "results.json").read_text())["markets"]
    rows = {(market, row["front"], row["envs"]): row for market in markets for row in markets[market]}
    assert len(rows) == sum(map(len, markets.values()))
    return rows


def test_a_run_replaces_the_rows_that_it_measures_and_keeps_the_others(tmp_path):
    seller, dealer = "OptimalExecution-v0", "MarketMaking-v0"
    before = toy_run(tmp_path, f"--markets {seller} {dealer} --fronts tensor make_vec --sizes 2 4")
    after = toy_run(tmp_path, f"--markets {seller} --fronts tensor --sizes 4 8")
    assert before.keys() < after.keys()
    changed = {key for key, row in after.items() if row != before.get(key)}
    assert changed == {(seller, front, n) for front in ("numpy", "tensor") for n in (4, 8)}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (json.dumps({"machine": machine("cpu") | {"cpu": "abacus"}, "markets": {}}), "cpu: abacus there"),
        ("[]", "not a results file"),
        ("notes", "not a results file"),
    ],
    ids=["another machine", "other json", "text"],
)
def test_a_foreign_results_file_is_refused_before_measuring(tmp_path, capsys, monkeypatch, content, cause):
    monkeypatch.setattr("benchmarks.__main__.measure", lambda *_: pytest.fail("it measured"))
    (tmp_path / "results.json").write_text(content)
    with pytest.raises(SystemExit, match="2"):
        toy_run(tmp_path, "")
    message = capsys.readouterr().err
    assert cause in message and "pass another --results" in message
    assert (tmp_path / "results.json").read_text() == content


def test_a_toy_scaling_run_compares_scattered_ends_with_joint_ones(capsys):
    scaling.main(["scattered", "--envs", "64", "--rounds", "1"])
    (line,) = capsys.readouterr().out.splitlines()
    ends = np.array(re.findall(r"([\d.]+)% of envs a step, on ([\d.]+)% of steps", line), float) / 100
    early, seller, leveraged, trader = ends
    assert seller == pytest.approx(1 / 25, abs=1e-4) and trader == pytest.approx(1 / 252, abs=1e-4)
    # With a 5% chance of selling out in each period, an episode lasts (1 - 0.95**25) / 0.05 steps.
    assert early[0] == pytest.approx(0.05 / (1 - 0.95**25), rel=0.1)
    assert early[1] > 0.9 and leveraged[1] > 10 * trader[1]


def test_the_dealer_by_hand_earns_the_exact_value():
    earned = returns("MarketMaking-v0", np.full((200, 2000, 2), 0.8, np.float32))
    exact = sekai.make("MarketMaking-v0").unwrapped.exact_value(lambda seen: np.full((len(seen), 2), 0.8))
    assert earned.mean() == pytest.approx(exact, abs=4 * float(earned.std()) / 2000**0.5)


def test_the_seller_by_hand_earns_the_optimal_value():
    market = sekai.make("OptimalExecution-v0").unwrapped.dynamics
    earned = returns(
        "OptimalExecution-v0", market.almgren_chriss_actions().numpy()[:, None].repeat(20_000, 1)
    )
    assert earned.mean() == pytest.approx(market.optimal_value(), abs=4 * earned.std() / 20_000**0.5)


@pytest.mark.parametrize(
    ("market", "policy", "value"),
    [
        ("Hedging-v0", lambda seen: seen[:, 3:], -0.6777),  # the delta hedge
        ("SignalTrading-v0", lambda seen: seen[:, :3].sum(1, keepdims=True) / 1.1, 6.1971),  # myopic
    ],
    ids=["hedger", "signal trader"],
)
def test_a_rule_by_hand_earns_its_exact_value(market, policy, value):
    env = BASELINES[market](20_000)
    observation, earned = env.observe(), 0
    for _ in range(env.horizon):
        observation, reward, _ = env.step(policy(observation))
        earned += reward
    assert observation.dtype == reward.dtype == np.float32
    assert earned.mean() == pytest.approx(value, abs=4 * float(earned.std()) / 20_000**0.5)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_the_replay_by_hand_trades_as_the_market_does(seed):
    env, by_hand = sekai.make(REPLAY), BASELINES[REPLAY](1, seed)
    env.reset(options={"start": np.datetime64(by_hand.seconds[by_hand.row].time, "ns")})
    for move in np.random.default_rng(seed).integers((6, 6, 3), size=(by_hand.horizon - 1, 1, 3)):
        result, (observation, reward, _) = env.step(move[0]), by_hand.step(move)
        assert_same([observation, reward[0]], [result.observation, result.reward], 1e-6)


@pytest.mark.parametrize(
    "market", [pytest.param(one, marks=[pytest.mark.slow] * (one == REPLAY)) for one in BASELINES]
)
def test_baselines_have_the_markets_observation_and_horizon(market):
    env, by_hand = sekai.make(market), BASELINES[market](1)
    env.reset(seed=0)
    for move in actions(market, 1):
        result, (observation, reward, done) = env.step(move[0]), by_hand.step(move)
        assert done[0] == result.done and np.isfinite(reward).all()
    assert result.done
    assert shapes(observation, int(market not in ONE_BY_HAND)) == shapes(result.observation, 0)


def test_the_crossover_is_interpolated_on_log_axes():
    numpy = {100: 2.0, 10_000: 2.0}
    assert crossover({100: 1.0, 10_000: 4.0}, numpy) == "below about 1,000 envs"
    assert crossover({100: 3.0, 10_000: 4.0}, numpy) == "at no size measured"
    assert crossover({100: 1.0, 10_000: 1.0}, numpy) == "at every size measured"
    assert crossover({100: 3.0, 10_000: 1.0}, numpy) == "at 10,000 envs"


def test_a_toy_run_of_a_large_universe_reports_its_figures(capsys):
    scaling.main(["universe", "--envs", "2", "--rounds", "1"])
    found = re.findall(r"\d[\d,.]*", capsys.readouterr().out)
    assert len(found) == 3 and all(float(one.replace(",", "")) > 0 for one in found[-2:])


def test_toy_runs_of_collection_and_of_ppo_fill_their_tables(capsys):
    toy = ["--markets", "MarketMaking-v0", "--envs", "16", "--steps", "100", "--rounds", "1", "--no-jax"]
    training.main(["collection", *toy])
    rows = [line.split("|")[2:6] for line in capsys.readouterr().out.splitlines()[2:]]
    assert [row[0].strip() for row in rows] == ["constant", "small actor"]
    assert all(float(cell) >= 0 for row in rows for cell in row[1:])
    training.main(["ppo", *toy])
    shares = [int(share) for share in re.findall(r"(-?\d+)%", capsys.readouterr().out)]
    assert len(shares) == 4 and sum(shares) == pytest.approx(100, abs=2)


def test_only_the_front_on_all_cores_gets_more_than_one_thread(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 3)
    seen = []
    monkeypatch.setattr(Player, "_play", lambda self: seen.append(torch.get_num_threads()))
    for front in ("numpy", "tensor", "all_cores"):
        Player("OptimalExecution-v0", front, 2, "cpu").rate()
    assert seen == [1, 1, 3] and torch.get_num_threads() == 1


def jax_returns(market, scans):
    """Run in a process of its own, as JAX's threads would be in the way of the tests that fork."""
    player = Player(market, "jax_scan" if scans else "jax_step", 4000, "cpu")
    results = [player.env.step(move) for move in player.moves]
    rewards, done = (np.stack([one[part] for one in results]).reshape(-1, 4000) for part in (1, 2))
    return rewards.sum(0), done, shapes(results[-1][0], 1 + scans)


@pytest.mark.slow
@pytest.mark.parametrize("market", IN_JAX)
def test_the_peer_in_jax_plays_the_same_market_as_numpy(market):
    expected, by_hand = returns(market, actions(market, 4000)), BASELINES[market](1)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for earned, done, shown in pool.map(jax_returns, [market] * 2, [False, True]):
            assert earned.mean() == pytest.approx(
                expected.mean(), abs=4 * float((earned - expected).std()) / 4000**0.5
            )
            assert earned.std() == pytest.approx(expected.std(), rel=0.1)
            assert len(done) == by_hand.horizon and done[-1].all() and not done[:-1].any()
            assert shown == shapes(by_hand.observe(), 1)


def jax_collected_returns(action):
    from benchmarks import in_jax

    return [
        np.asarray(in_jax.collecting("MarketMaking-v0", action, 200, hidden)()[2]) for hidden in (None, 4)
    ]


@pytest.mark.slow
def test_collection_in_jax_earns_the_exact_value_of_its_constant_action():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        constant, acted = pool.submit(jax_collected_returns, np.full((2000, 2), 0.8, np.float32)).result()
    exact = sekai.make("MarketMaking-v0").unwrapped.exact_value(lambda seen: np.full((len(seen), 2), 0.8))
    assert constant.sum(0).mean() == pytest.approx(exact, abs=4 * float(constant.sum(0).std()) / 2000**0.5)
    assert acted.shape == constant.shape == (200, 2000) and not np.array_equal(acted, constant)


@pytest.mark.parametrize(("free", "total"), [(1, 2), (5, 8), (23, 24), (78, 80)])
def test_the_builders_of_the_gpu_benchmark_share_the_free_memory(monkeypatch, free, total):
    monkeypatch.setattr("os.cpu_count", lambda: 16)
    count, share = cuda.builders(26, free * 2**30, total * 2**30)
    assert count == {1: 1, 5: 1, 23: 5, 78: 16}[free]
    assert count * (share * total + 1) == pytest.approx(free)  # a GiB each is left for CUDA itself


def test_a_batch_that_is_too_large_for_the_card_has_no_rate(monkeypatch):
    def too_large(self):
        raise torch.OutOfMemoryError

    assert cuda.rate("OptimalExecution-v0", 2, "cpu", 0) > 0
    monkeypatch.setattr(Player, "_play", too_large)
    assert cuda.rate("OptimalExecution-v0", 2, "cpu", 0) is None


def test_the_figures_of_the_readme_and_the_speed_page_are_those_that_were_measured():
    results = json.loads((ROOT / "benchmarks/results.json").read_text())
    assert table(results).split("\n\n")[1] in (ROOT / "docs/speed.md").read_text()
    pattern = r"\| `(\S+)` \| ([\d.,]+)( million)? \| ([\d.]+)×"
    claims = re.findall(pattern, (ROOT / "README.md").read_text())
    assert {claim[0] for claim in claims} == results["markets"].keys()
    for market, rate, millions, multiple in claims:
        own, by_hand = (rates(results["markets"][market], front) for front in ("tensor", "numpy"))
        largest = max(own)
        assert float(rate.replace(",", "")) * (1e6 if millions else 1) == pytest.approx(
            own[largest], rel=0.05
        )
        assert float(multiple) == pytest.approx(own[largest] / by_hand[largest], rel=0.04)
