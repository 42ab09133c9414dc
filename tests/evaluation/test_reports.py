"""Reports at their edges: ties, tiny equity, seats, names and files."""

import io
import os

import numpy as np
import pandas as pd
import pytest

import sekai
from sekai import baselines, tensor
from sekai.finance import metrics
from sekai.utils._files import replacing
from tests.evaluation.test_causality import prices


@pytest.mark.parametrize(
    ("asked", "settings", "held"),
    [
        ({"x": 0.5, "y": 0.1, "z": 0.2}, {"max_leverage": 3}, [0.5, 0.1, 0]),
        ({"x": 1.5, "y": 0.5, "cash": -1}, {"max_leverage": 3}, [1.5, 0.5, 0]),
        ({"x": 0.3, "y": 0.1, "cash": 0.6}, {"max_leverage": 0.5}, [0.3, 0.1, 0]),
        ({"x": 0.2, "y": 0.2, "z": 0.6, "cash": 0}, {}, [0.2, 0.2, 0]),
        (
            {"x": 0.2, "y": 0.2, "z": np.nan},
            {"wrappers": [lambda env: tensor.RescaleAction(env, -1, 1)]},
            [0.2, 0.2, 0],
        ),
        ({"x": 3, "y": 1}, {"max_leverage": 2}, [1.5, 0.5, 0]),
        ({"x": 1, "y": 1, "cash": 2}, {}, [0.25, 0.25, 0]),
        ({"x": 3, "y": -1}, {"allow_short": True}, [0.75, -0.25, 0]),
    ],
)
def test_weights_by_name_are_the_weights_held(asked, settings, held):
    table = prices(35)
    table.iloc[10:, 2] = np.nan
    assert sekai.backtest(lambda _: asked, table, **settings).weights.iloc[0].tolist() == pytest.approx(held)


@pytest.mark.parametrize(("level", "loss"), [(0.9, 0.25 / 3), (0.8, 0.05), (0.99, 0.2)])
def test_ties_do_not_dilute_the_tail_loss(level, loss):
    returns = np.array([-0.2, -0.05] + [0.0] * 19)
    table = np.column_stack([returns, 2 * returns[::-1]])
    assert metrics.conditional_value_at_risk(table, level) == pytest.approx([loss, 2 * loss])


def test_risk_is_measured_where_float32_equity_underflows():
    falling = np.exp(np.random.default_rng(0).normal(-0.5, 0.1, 300).cumsum())
    env = sekai.make_tensor(
        "Trading-v0", 1, prices=falling, lookback=1, episode_length=298, transaction_cost=0
    )
    row = sekai.evaluate(env, baselines.buy_and_hold, 1, progress=False)["buy_and_hold"]
    assert row["sharpe"] == pytest.approx(metrics.sharpe_ratio(falling[2:] / falling[1:-1] - 1), rel=1e-5)


def test_policies_take_turns_in_the_seats_unless_they_are_named_after_them():
    def returns(**policies):
        env = sekai.make_tensor("LimitOrderBook-v0", 4, n_agents=3, session_length=10)
        return sekai.evaluate(env, policies, 6, progress=False).returns.to_numpy()

    one, two, three = baselines.join_both_quotes, baselines.inventory_skew, baselines.no_quotes
    rotated = returns(a=one, b=two, c=three)
    for turn in range(3):
        seated = {f"trader_{(seat + turn) % 3}": policy for seat, policy in enumerate((one, two, three))}
        np.testing.assert_array_equal(rotated[turn::3], np.roll(returns(**seated), -turn, 1)[turn::3])
    assert rotated[:, 0].any() and not rotated[:, 2].any()


def test_names_that_collide_are_refused_before_any_training():
    def never(data, seed):
        pytest.fail("it trained")

    sizes = {"train_size": 40, "test_size": 10, "progress": False}
    with pytest.raises(ValueError, match=r"two accounts would be named 'a \(seed 1\)'"):
        sekai.walk_forward(
            {"a": never}, prices(), seeds=2, baselines={"a (seed 1)": baselines.all_cash}, **sizes
        )
    with pytest.raises(ValueError, match="read the same"):
        sekai.walk_forward({1: never, "1": never}, prices(), **sizes)


def test_control_characters_in_names_stay_harmless(tmp_path):
    name = "a\x1b[2J\x00\r\u202eb"
    policies = {name: baselines.equal_weight, "cash": baselines.all_cash}
    study = sekai.backtest(policies, prices().rename(columns={"x": name}))
    evaluation = sekai.evaluate(
        sekai.make_tensor("Portfolio-v0", 2, episode_length=2), policies, 2, progress=False
    )
    for result in (study, evaluation):
        assert r"a\x1b[2J\x00\r\u202eb" in str(result) and str(result).replace("\n", "").isprintable()
    for result in (study, evaluation, study.backtests[name]):
        figure = result.plot()
        texts = [
            text.get_text()
            for text in figure.findobj(
                lambda artist: hasattr(artist, "get_fontsize") and hasattr(artist, "get_text")
            )
        ]
        assert any(r"\x1b" in text for text in texts) and all(
            text.replace("\n", "").isprintable() for text in texts
        )


class TestWriting:
    def test_a_failure_leaves_the_old_file_and_nothing_else(self, tmp_path):
        (path := tmp_path / "kept.txt").write_text("old")
        for target in (path, tmp_path / "new.txt"):
            with pytest.raises(KeyboardInterrupt), replacing(target) as draft:
                draft.write_text("half")
                raise KeyboardInterrupt
        assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]

    @pytest.mark.parametrize("link", [os.symlink, os.link])
    def test_permissions_and_links_stay(self, tmp_path, link):
        (path := tmp_path / "a.csv").write_text("old")
        path.chmod(0o640)
        link(path, other := tmp_path / "b.csv")
        result = sekai.backtest(baselines.equal_weight, prices())
        result.to_csv(other)
        assert path.samefile(other) and path.stat().st_mode & 0o777 == 0o640
        assert len(pd.read_csv(path)) == len(result.frame) and len(list(tmp_path.iterdir())) == 2

    def test_the_name_sets_the_compression_and_a_stream_is_written_to(self, tmp_path):
        result, stream = sekai.backtest(baselines.equal_weight, prices()), io.StringIO()
        result.to_csv(tmp_path / "a.csv.gz"), result.to_csv(stream)
        pd.testing.assert_frame_equal(
            pd.read_csv(tmp_path / "a.csv.gz"), pd.read_csv(io.StringIO(stream.getvalue()))
        )

    def test_a_folder_that_is_missing_is_named(self, tmp_path):
        with pytest.raises(FileNotFoundError, match="there is no folder"), replacing(tmp_path / "no" / "a"):
            pass
