"""`read_prices(..., fields=)`: opens, highs and lows on the scale of the price, and other columns."""

import io
import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from sekai.finance import read_prices

BARS = ["open", "high", "low"]
DATES = pd.Index(pd.date_range("2024-03-04", periods=3), name="Date")
# A split of two for one before the last row.
RAW = pd.DataFrame(
    {"Open": [98.0, 102, 53], "High": [104.0, 108, 56], "Low": [96.0, 100, 50], "Close": [100.0, 106, 55]},
    DATES,
).assign(**{"Adj Close": [50.0, 53, 55]})
ADJUSTED = {"open": [49, 51, 53], "high": [52, 54, 56], "low": [48, 50, 50]}
TWO = pd.concat({"AA": RAW, "BB": 3 * RAW}, axis=1, names=["Ticker", "Price"])


def csv(frame):
    return io.StringIO(frame.to_csv())


def folder(path):
    for ticker in ("AA", "BB"):
        TWO[ticker][::-1].to_csv(path / f"{ticker}.csv", sep=";", decimal=",")
    return path


def workbook(path, level):
    pytest.importorskip("openpyxl")
    with pd.ExcelWriter(path / "book.xlsx") as book:
        for name in TWO.columns.unique(level):
            sheet = TWO.xs(name, axis=1, level=level)
            (sheet.iloc[::-1, ::-1] if name == "Open" else sheet).to_excel(book, sheet_name=name)
    return path / "book.xlsx"


LAYOUTS = {
    "tickers over fields": lambda _: csv(TWO),
    "fields over tickers": lambda _: csv(TWO.swaplevel(axis=1)),
    "frame": lambda _: TWO,
    "joined names": lambda _: csv(TWO.set_axis([".".join(pair) for pair in TWO.columns], axis=1)),
    "long": lambda _: csv(TWO.stack("Ticker").sample(frac=1, random_state=0)),
    "folder": folder,
    "a sheet for each asset": lambda path: workbook(path, "Ticker"),
    "a sheet for each field": lambda path: workbook(path, "Price"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_is_adjusted_as_the_close_is(layout, tmp_path):
    with warnings.catch_warnings(action="error", category=UserWarning):
        data = read_prices(LAYOUTS[layout](tmp_path), fields=BARS)
    assert data.assets == ("AA", "BB")
    for name in BARS:
        assert_allclose(data.field(name), np.outer(ADJUSTED[name], [1, 3]))


def test_only_what_is_asked_for_is_read():
    assert list(read_prices(RAW).fields) == ["close"]
    assert list(read_prices(RAW.assign(High="broken"), fields=["Open", "close"]).fields) == ["close", "open"]


def test_a_raw_price_goes_with_the_raw_open():
    both = RAW.assign(adjOpen=[1.0, 2, 3])
    assert_allclose(read_prices(both, price="Close", fields="open").field("open")[:, 0], RAW["Open"])
    only_adjusted = RAW.drop(columns="Open").assign(adj_open=ADJUSTED["open"])
    assert_allclose(read_prices(only_adjusted, price="Close", fields="open").field("open")[:, 0], RAW["Open"])


@pytest.mark.parametrize("label", ["adjOpen", "Adj. Open", "Open (adjusted)", "open_adj"])
def test_the_vendors_own_adjusted_open_wins(label):
    data = read_prices(RAW.assign(**{label: [49.5, 51.5, 53.5]}), fields="open")
    assert_allclose(data.field("open")[:, 0], [49.5, 51.5, 53.5])


@pytest.mark.parametrize(
    ("label", "message"),
    [("Adj Close", "no second close to scale by"), ("Close", "outside the low and the high")],
)
def test_an_open_that_cannot_be_adjusted_gets_a_warning(label, message):
    with pytest.warns(UserWarning) as caught:
        read_prices(RAW.drop(columns="Close").rename(columns={"Adj Close": label}), fields="open")
    assert any(message in str(one.message) for one in caught)


def test_an_open_of_zero_is_treated_as_a_price_of_zero_is():
    frame = RAW.assign(Open=[0, 102, 53])
    with pytest.raises(ValueError, match="column 'Open' has '0' in row 0.*nonpositive='missing'"):
        read_prices(frame, fields="open")
    assert_allclose(
        read_prices(frame, fields="open", nonpositive="missing").field("open")[:, 0], [np.nan, 51, 53]
    )


def test_another_column_is_read_as_written():
    data = read_prices(RAW.assign(**{"Funding Rate": [1e-4, np.nan, -2e-4]}), fields="funding_rate")
    assert_allclose(data.field("funding_rate")[:, 0], [1e-4, np.nan, -2e-4])


def test_an_asset_without_the_field_gets_a_warning():
    with pytest.warns(UserWarning, match="found no 'open' for 'asset_1'"):
        data = read_prices([RAW, RAW[["Close"]]], fields="open")
    assert_allclose(data.field("open"), np.column_stack([ADJUSTED["open"], [np.nan] * 3]))


@pytest.mark.parametrize("name", ["open", "volume", "funding"])
def test_a_field_that_no_asset_has_is_refused(name):
    closes = pd.DataFrame({"AA": [1.0, 2, 3], "OPEN": [7.0, 9, 8], "BB": [30.0, 20, 25]}, DATES)
    with pytest.raises(ValueError, match=f"fields= asks for '{name}', but no asset has any.*'AA'"):
        read_prices(closes, fields=name)


def test_repeated_rows_must_agree_on_the_open():
    with pytest.raises(ValueError, match="duplicate with another open"):
        read_prices(pd.concat([RAW, RAW[-1:].assign(Open=54)]), fields="open")
