import io

import numpy as np
import pandas as pd
import pytest

from sekai import plots

pytest.importorskip("matplotlib")
NAMES = ["$\\nonsense{$", "_hidden"]


def drawn(figure):
    figure.savefig(io.BytesIO(), format="raw")
    return figure.axes


def test_a_comparison_survives_endless_intervals_and_odd_names():
    columns = ["mean", "ci_low", "ci_high", "difference", "difference_low", "difference_high"]
    frame = pd.DataFrame([[1, -np.inf, np.inf, 0, 0, 0], [3, 2, 4, 2, -np.inf, np.inf]], NAMES, columns)
    means, gaps = drawn(plots.comparison(frame, optimum=9))
    assert [label.get_text() for label in means.get_yticklabels()] == NAMES
    assert 9 < means.get_xlim()[1] < 11
    assert gaps.get_xlabel().endswith(NAMES[0])


def test_shorts_hang_below_zero_and_names_stay_text():
    frame = pd.DataFrame({"equity": [1, 2, 1], f"weight:{NAMES[0]}": 0.5, f"weight:{NAMES[1]}": -0.3})
    _, drawdown, weights = drawn(plots.backtest(frame))
    assert drawdown.dataLim.y0 == -0.5
    assert weights.dataLim.intervaly.tolist() == pytest.approx([-0.3, 0.5])
    assert [text.get_text() for text in weights.get_legend().get_texts()] == NAMES[::-1]


def test_depth_reads_both_layouts_and_skips_padding():
    book = ([99, 98, 0], [1, 2, 0], [101, 102, 104], [3, 4, 5])
    for given in (book, np.array(book).T):
        bars = drawn(plots.depth(given))[0].patches
        assert [round(bar.get_center()[0]) for bar in bars] == [99, 98, 101, 102, 104]
        assert [bar.get_height() for bar in bars] == [1, 2, 3, 4, 5]


def test_liquidation_draws_each_path_and_the_closed_form():
    lines = drawn(plots.liquidation([[4, 4], [3, 1], [0, 0]], [4, 2, 0]))[0].lines
    assert [list(line.get_ydata()) for line in lines] == [[4, 3, 0], [4, 1, 0], [4, 2, 0]]


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="ask must have 2 rows"):
        plots.quotes([1, 2], [1, 2], [1], [0, 0])
    with pytest.raises(ValueError, match="equity"):
        plots.backtest(pd.DataFrame({"a": [1]}))
