import io

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from sekai.finance import read_prices

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

DAYS = pd.bdate_range("2022-09-12", periods=3, name="date")
RAW, ADJUSTED = np.array([90.0, 93.0, 32.0]), np.array([30.0, 31.0, 32.0])  # three for one
UNITS, ADJUSTED_UNITS = np.array([2e5, 3e5, 8e5]), np.array([6e5, 9e5, 8e5])


def read(columns, **options):
    return read_prices(io.StringIO(pd.DataFrame(columns, DAYS).to_csv()), **options)


def volume(columns, **options):
    return read(columns, **options).field("volume")[:, 0]


@pytest.mark.parametrize(
    "name",
    ["adjVolume", "Adj. Volume", "adjusted_volume", "volume_adj", "Volume (adj)", "split_adjusted_volume"],
)
@pytest.mark.parametrize("step", [1, -1])
def test_each_price_goes_with_its_own_volume(name, step):
    columns = dict(
        [("close", RAW), ("volume", UNITS), ("adj close", ADJUSTED), (name, ADJUSTED_UNITS)][::step]
    )
    assert_array_equal(volume(columns), ADJUSTED_UNITS)
    assert_array_equal(volume(columns, price="close"), UNITS)
    del columns["volume"]
    assert "volume" not in read(columns, price="close").fields


def test_adjusted_volume_under_tickers():
    fields = {"close": RAW, "volume": UNITS, "adjClose": ADJUSTED, "adjVolume": ADJUSTED_UNITS}
    levels = {(field, ticker): cells for field, cells in fields.items() for ticker in "XY"}
    for columns in (levels, {f"{ticker}_{field}": cells for (field, ticker), cells in levels.items()}):
        assert read(columns).field("volume").T.tolist() == [list(ADJUSTED_UNITS)] * 2


def test_a_raw_volume_is_scaled_for_each_asset_with_a_warning_of_a_split():
    frame = pd.concat(
        pd.DataFrame({"ticker": ticker, "close": raw, "adjusted_close": ADJUSTED, "volume": UNITS}, DAYS)
        for ticker, raw in (("SPLIT", RAW), ("YIELD", ADJUSTED * [2.02, 2.02, 2]))
    )
    with pytest.warns(UserWarning, match="scaled column 'volume' for a split"):
        data = read_prices(frame.iloc[[2, 4, 0, 5, 1, 3]])
    assert_allclose(data.field("volume").T, [ADJUSTED_UNITS, UNITS * [2.02, 2.02, 2]])


@pytest.mark.parametrize("more", [{}, {"adjVolume": UNITS}], ids=["alone", "beside one adjusted for splits"])
def test_dividends_do_not_shrink_the_value_traded(more):
    data = read({"Close": ADJUSTED, "Adj Close": ADJUSTED * [0.6, 0.63, 0.63], "Volume": UNITS} | more)
    assert_allclose((data.prices * data.field("volume"))[:, 0], ADJUSTED * UNITS)


def test_a_row_without_a_raw_close_keeps_its_volume():
    columns = {"Adj Close": ADJUSTED, "Volume": UNITS}
    assert_allclose(volume(columns | {"Close": ADJUSTED * [np.nan, 1.5, np.nan]}), UNITS * 1.5)
    assert_array_equal(volume(columns | {"Close": np.nan}), UNITS)


@pytest.mark.parametrize(
    "name",
    [
        "$ Volume",
        "Volume_(Currency)",
        "volumeto",
        "volume_notional",
        "Volume Amount",
        "volume_cash",
        "volume_fiat",
    ],
)
def test_a_volume_in_currency_becomes_units(name):
    assert_allclose(volume({"close": RAW, name: RAW * UNITS}), UNITS)
    assert_array_equal(volume({"close": RAW, name: RAW * UNITS * 1.2, "Volume AVAX": UNITS}), UNITS)


@pytest.mark.parametrize("name", ["Volume USD", "Volume (EUR)", "volume_usdt", "VolumeCHF"])
def test_a_currency_code_alone_gets_a_warning(name):
    with pytest.warns(UserWarning, match="by the price, going only by its name"):
        assert_allclose(volume({"close": RAW, name: RAW * UNITS}), UNITS)
    assert_array_equal(volume({"close": RAW, name: RAW * UNITS * 1.2, "Volume AVAX": UNITS}), UNITS)


@pytest.mark.parametrize(
    ("code", "base", "quoted"), [("EUR", "EURJPY", "SOL-EUR"), ("USDT", "USDT/TRY", "USDCUSDT")]
)
def test_a_volume_in_the_base_currency_is_units(code, base, quoted):
    frame = pd.concat(
        pd.DataFrame({"symbol": symbol, "close": RAW, f"Volume {code}": cells}, DAYS)
        for symbol, cells in ((base, UNITS), (quoted, UNITS * RAW))
    )
    assert_allclose(read_prices(frame).field("volume").T, [UNITS, UNITS])


def test_an_adjusted_volume_beside_a_plain_close_gets_a_warning():
    with pytest.warns(UserWarning, match="'adjVolume' is adjusted, but column 'close'"):
        read({"close": RAW, "adjVolume": ADJUSTED_UNITS})


def test_whole_prices_under_a_word_for_tickers():
    assert read({"X": RAW, "COIN": [70, 72, 70]}).assets == ("X", "COIN")
    assert read({"code": [7, 7, 7], "fix": RAW}).assets == ("7",)
    frame = pd.concat(pd.DataFrame({"COIN": coin, "fix": RAW}, DAYS) for coin in (1, 2))
    assert read_prices(frame).assets == ("1", "2")


def test_other_signs_of_currency():
    assert_allclose(volume({"close": RAW, "volume": [f"${cell:,.1f}" for cell in RAW * UNITS]}), UNITS)
    with pytest.warns(UserWarning, match="currency.*market cap"):
        assert_allclose(volume({"close": RAW, "volume": RAW * UNITS, "Market Cap": RAW * 5e6}), UNITS)
    for cap in (RAW * 5e6, RAW * 5e3):
        assert_array_equal(volume({"close": RAW, "volume": UNITS, "Market Cap": cap}), UNITS)


@pytest.mark.parametrize(("base", "quote", "price"), [("ETH", "BTC", RAW / 1000), ("EUR", "JPY", RAW)])
def test_the_numbers_show_which_side_of_a_pair_is_units(base, quote, price):
    columns = {"close": price, f"Volume {quote}": UNITS * price * 1.01, f"Volume {base}": UNITS}
    assert_array_equal(volume(columns), UNITS)


@pytest.mark.parametrize("name", ["total_volume", "quote_volume", "turnover", "Volume Weighted Price"])
def test_a_column_that_may_not_count_units_is_no_volume(name):
    assert set(read({"close": RAW, name: RAW * UNITS}).fields) == {"close"}


@pytest.mark.parametrize(
    ("price", "units"), [("prccd", "cshtrd"), ("LTP", "No. of Shares"), ("adjcp", "TOTTRDQTY")]
)
def test_other_names(price, units):
    data = read({"open": RAW + 1, price: RAW, units: UNITS})
    assert (data.prices[:, 0].tolist(), data.field("volume")[:, 0].tolist()) == (list(RAW), list(UNITS))


def test_a_mark_for_no_volume():
    assert_array_equal(volume({"close": RAW, "volume": [-1, 40, -99]}), [np.nan, 40, np.nan])
    assert "volume" not in read({"close": RAW, "volume": -1}).fields
    assert_array_equal(volume({"close": RAW, "volume": -1, "tick_volume": UNITS}), UNITS)


def test_prices_that_are_not_positive():
    columns = {"X": [0, -4.5, 5.5], "Y": [2.5, 2.25, 0]}
    with pytest.raises(ValueError, match=r"'X'.*row 2.*nonpositive='abs'.*nonpositive='missing'"):
        read(columns)
    assert_array_equal(read(columns, nonpositive="abs").prices[:, 0], [np.nan, 4.5, 5.5])
    assert_array_equal(
        read(columns, nonpositive="missing").prices.T, [[np.nan, np.nan, 5.5], [2.5, 2.25, np.nan]]
    )
    with pytest.warns(UserWarning, match="gap.*2022-09-13"):
        assert_array_equal(read({"close": [3, 0, 4]}, nonpositive="missing").prices[:, 0], [3, np.nan, 4])
    with pytest.raises(ValueError, match="no prices"):
        read({"close": [0, -1, 0]}, nonpositive="missing")
    with pytest.raises(ValueError, match="finite"):
        read({"close": [3, -np.inf, 4]}, nonpositive="abs")
    with pytest.raises(ValueError, match="nonpositive"):
        read({"close": RAW}, nonpositive="drop")


@pytest.mark.parametrize("name", ["RET", "retx", "Daily Return", "log_ret", "FUND_returns", "pct_chg"])
def test_returns_are_not_taken_for_prices_unnoticed(name):
    columns = {name: [0.02, 0.01, 0.03]}
    with pytest.warns(UserWarning, match=f"'{name}' seems to hold returns"):
        read(columns)
    assert read(columns, price=name).prices[0, 0] == 0.02


def test_an_index_of_total_returns_is_a_price():
    assert read({"Total Return": RAW, "RETAIL": RAW / 50}).n_assets == 2


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_line_breaks_inside_names(end):
    text = 'date,"Blue\nChips","Small\n\nCaps"\n2022-09-12,1.5,7.5\n2022-09-13,2.5,8.5\n'.replace("\n", end)
    data = read_prices(io.StringIO(text))
    assert data.assets == ("Blue\nChips", "Small\n\nCaps")
    assert data.prices.tolist() == [[1.5, 7.5], [2.5, 8.5]]
    with pytest.raises(ValueError, match="row 6"):
        read_prices(io.StringIO(text.replace("8.5", "0")))
    assert_array_equal(read({"Close": RAW, "Adj\nClose": ADJUSTED}).prices[:, 0], ADJUSTED)
