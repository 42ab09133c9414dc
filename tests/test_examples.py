import argparse
import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import sekai
from sekai.finance import BookData, read_book
from tests.markets.order_flow import random_messages, records

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, "--iterations", "2", "--no-compile", *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    return run


def closes(rows=500):
    moves = np.random.default_rng(0).normal(0.0005, 0.01, (rows, 3))
    dates = pd.bdate_range("2020-01-01", periods=rows)
    return pd.DataFrame(100 * np.exp(moves.cumsum(0)), dates, ["A", "B", "C"])


def test_market_maker_is_scored_beside_the_closed_form(run, tmp_path):
    lines = run("train_market_maker.py", "--plot", tmp_path / "demo.png")
    *_, closed_form, learned = (line.split() for line in lines)
    assert "regret" in lines[0] and (tmp_path / "demo.png").exists()
    assert closed_form[0] == "avellaneda-stoikov"
    assert float(closed_form[1]) == pytest.approx(56.76, abs=0.2)
    assert learned[0] == "learned"
    assert 30 < float(learned[1]) < 59.3


def deep_hedging(monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", ["deep_hedging.py", *map(str, arguments)])
    runpy.run_path(str(EXAMPLES / "deep_hedging.py"), run_name="__main__")
    return capsys.readouterr().out.splitlines()


@pytest.mark.slow
def test_deep_hedging_closes_most_of_the_gap_and_draws_its_band(monkeypatch, capsys, tmp_path):
    small = ("--iterations", 40, "--test-episodes", 4000, "--plot", tmp_path / "bands.png")
    lines = deep_hedging(monkeypatch, capsys, *small)
    means = {line.split()[0]: float(line.split()[1]) for line in lines[1:5]}
    closed = (means["learned"] - means["delta_hedge"]) / (means["optimal"] - means["delta_hedge"])
    assert float(lines[-1].split()[1].rstrip("%")) / 100 == pytest.approx(closed, abs=2e-3)
    assert 0.8 < closed < 1.05 and (tmp_path / "bands.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "bad", [("--iterations", 0), ("--test-episodes", 1), ("--plot", "missing/bands.png")]
)
def test_deep_hedging_refuses_a_bad_option_before_training(monkeypatch, capsys, bad):
    with pytest.raises(SystemExit, match="2"):
        deep_hedging(monkeypatch, capsys, *bad)
    assert bad[0] in capsys.readouterr().err.splitlines()[-1]


def test_the_portfolio_study_trades_only_later_rows_and_saves_what_it_decides_with(run, tmp_path):
    prices = closes()
    # Training takes 152 rows after a warm-up of 120. From then on every asset gains 0.1% a day, so any
    # earlier return would show in the report.
    prices.iloc[272:] = np.outer(1.001 ** np.arange(1, 229), prices.iloc[271])
    prices.loc[: prices.index[150], "C"] = np.nan  # it lists late
    prices.to_csv(tmp_path / "closes.csv")
    files = ("--prices", tmp_path / "closes.csv", "--save", tmp_path / "p.pt", "--plot", tmp_path / "p.png")
    lines = run("train_portfolio.py", *files, "--folds", 2, "--seeds", 1)

    days = prices.index.strftime("%Y-%m-%d")
    assert [line.split()[-1] for line in lines if line.startswith(("At a", "The same"))] == [
        "0.1%",
        "0.0%",
        "0.5%",
    ]
    assert lines[1] == f"From {days[271]} to {days[-1]}, 228 periods on Market-v0, in 2 folds"
    growth, weekdays_a_year = 1.001**228 * 0.999, 365.25 * 5 / 7  # buying in costs 0.1%
    yearly = next(line for line in lines if line.startswith("equal weight")).split()[-4]
    assert float(yearly.rstrip("%")) / 100 == pytest.approx(growth ** (weekdays_a_year / 228) - 1, abs=1e-3)
    assert lines[3].startswith("learned") and "nan" not in lines[3] and (tmp_path / "p.png").exists()

    example, saved = runpy.run_path(str(EXAMPLES / "train_portfolio.py")), torch.load(tmp_path / "p.pt")
    policy, data = example["Allocator"](), example["with_features"](sekai.finance.MarketData(prices))
    policy.load_state_dict(saved["policy"])

    def normalized(env):
        env = example["WRAPPERS"][0](env)
        env.load_statistics(saved["statistics"])
        return env

    wrappers = [normalized, sekai.tensor.ActionMaskObservation]
    weights = sekai.decide(policy, data[-2:], wrappers=wrappers, **example["MARKET"])
    assert [line.split() for line in lines[-3:]] == [[name, f"{weights[name]:.1%}"] for name in "ABC"]
    market = sekai.make_tensor("Market-v0", 1, data=data[-3:], episode_length=1, **example["MARKET"])
    served = torch.export.load(tmp_path / "p.pt2").module()(market.reset()["observation"].to_dict())
    decided = sekai.decide(policy, data[-3:-1], wrappers=wrappers, **example["MARKET"])
    assert served[0, :3].tolist() == pytest.approx(decided.tolist(), abs=1e-5)


def test_order_flow_sets_its_terms_on_the_earlier_part_and_is_scored_on_the_later(run, tmp_path):
    BookData.simulate(duration=100).save(tmp_path / "made_up.book")
    tiny = ("--books", 16, "--session-length", 5, "--latency", 0.1, "--maker-fee", 1e-5)
    files = ("--book", tmp_path / "made_up.book", "--plot", tmp_path / "episode.png")
    lines = run("train_on_order_flow.py", *tiny, *files)
    earlier, later = read_book(tmp_path / "made_up.book").split(0.7)
    assert lines[:2] == [f"trained on {earlier}", f"tested on  {later}"]
    assert (tmp_path / "episode.png").exists() and any("quotes filled" in line for line in lines)

    example = runpy.run_path(str(EXAMPLES / "train_on_order_flow.py"))
    _, settings = example["parse_arguments"]()
    part, _ = example["split"]([read_book(tmp_path / "made_up.book")], settings)
    terms = example["quoting_terms"](example["measure"](part, settings), settings)
    assert lines[2].endswith(f"inventory_penalty {terms['inventory_penalty']}")
    market = sekai.make_tensor(
        "BookReplay-v0", 16, data=later, session_length=5, latency=0.1, maker_fee=1e-5, **terms
    )
    market.reset(seed=1)
    total = sum(market.step(torch.ones(16, 3, dtype=torch.int64))["reward"].mean().item() for _ in range(5))
    joined, learned = (
        float(next(line for line in lines if line.startswith(name)).removeprefix(name).split()[0])
        for name in ("join both quotes", "learned")
    )
    assert total != 0 and joined == pytest.approx(total, abs=0.006)
    assert np.isfinite(learned)


def test_an_order_flow_agent_executes_in_two_instruments_and_has_its_costs_printed(run, tmp_path):
    for seed, symbol in enumerate("AB"):
        records(random_messages(seed), symbol).to_csv(tmp_path / f"{symbol}.csv")
    books = ("--book", tmp_path / "A.csv", "--book", tmp_path / "B.csv")
    lines = run("train_on_order_flow.py", "--task", "execution", "--books", 16, "--session-length", 5, *books)
    assert [line.split()[4] for line in lines[:4]] == ["A:", "A:", "B:", "B:"]
    for name in ("twap", "vwap in hindsight", "learned"):
        returns, _, costs = (line.removeprefix(name).split() for line in lines if line.startswith(name))
        assert float(costs[0]) == pytest.approx(-float(returns[0]), abs=0.011) and float(costs[0]) != 0


def test_the_order_flow_dealer_favours_neither_side():
    example = runpy.run_path(str(EXAMPLES / "train_on_order_flow.py"))
    dealer = example["Dealer"](example["Scales"](spread=2, variance=1, queue=10, trade=1, volume=9), 5)
    torch.nn.init.normal_(dealer.layers[-1].weight)
    book, agent = torch.tensor([[-1.0, 3, 1, 20], [-2, 7, 4, 9]]), torch.tensor([0.4, 1, 1, 0, 2, 0])
    mirrored = torch.tensor([[-1.0, 20, 1, 3], [-4, 9, 2, 7]]), torch.tensor([-0.4, 1, 0, 1, 0, 2])
    flow = torch.tensor([0.5, -1, 0])
    bid, ask, market_order = dealer(book, agent, flow).split([6, 6, 3])
    assert not torch.allclose(bid, ask)
    torch.testing.assert_close(dealer(*mirrored, -flow), torch.cat([ask, bid, market_order.flip(0)]))


def test_a_missing_order_flow_file_gets_one_line(run, tmp_path, capsys):
    with pytest.raises(SystemExit, match="1"):
        run("train_on_order_flow.py", "--book", tmp_path / "absent.zip")
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and "absent.zip" in line


def test_competing_makers_are_scored_for_each_number_on_fresh_episodes(run, tmp_path):
    tiny = ("--makers", 3, 1, "--traders", 8, "--test-episodes", 32, "--session-length", 5)
    lines = run("train_competing_makers.py", *tiny, "--plot", tmp_path / "makers.png")
    # Spreads and then profits, for one maker and for three: the number, and three means with their margins.
    table = np.array([line.replace("±", "").split() for line in lines if line.count("±") == 3], float)
    assert table[:, 0].tolist() == [1, 3, 1, 3] and np.isfinite(table).all()
    assert (tmp_path / "makers.png").exists()

    example = runpy.run_path(str(EXAMPLES / "train_competing_makers.py"))
    settings = argparse.Namespace(session_length=5, device="cpu", compile=False)
    market = example["make_market"](32, 3, settings, info=True)
    result, spread, profit = market.reset(seed=1), 0.0, 0.0
    for _ in range(5):
        result = market.step(sekai.baselines.inventory_skew(market, result["observation"]))
        spread += result["info", "spread"].float().mean().item() / 5
        profit += result["reward"].mean(1).numpy()
    assert table[1, 3] == pytest.approx(spread, abs=0.006)
    assert table[3, 1:3] == pytest.approx([profit.mean(), 1.96 * profit.std(ddof=1) / 32**0.5], abs=0.006)
    assert table[2, 1] == table[2, 5] != 0  # a lone maker has no learned rivals


@pytest.mark.parametrize("bad", [("--makers", 0), ("--test-episodes", 1), ("--plot", "missing/makers.png")])
def test_competing_makers_refuse_a_bad_option_before_training(run, capsys, bad):
    with pytest.raises(SystemExit, match="2"):
        run("train_competing_makers.py", *bad)
    assert bad[0] in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "No such file"),
        ("", "empty"),
        ("Date,A\n2020-01-01,1\n2020-01-02,1,2,3\n", "fields"),
        ("Date,A\n2020-01-01,1\n2020-01-02,dear\n", "numbers"),
        (closes(100).to_csv(), "100 rows"),
        (closes().to_csv(index=False), "dates"),
    ],
    ids=["missing", "empty", "ragged", "words", "short", "no dates"],
)
def test_a_bad_price_file_gets_one_line(run, tmp_path, capsys, text, cause):
    path = tmp_path / "closes.csv"
    if text is not None:
        path.write_text(text)
    with pytest.raises(SystemExit, match="1"):
        run("train_portfolio.py", "--prices", path)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and cause in line
