import datetime
import io
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest

from sekai.cli import main
from sekai.finance import read_prices
from sekai.finance._reading.prices import _numbers

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

DAYS = pd.to_datetime(["2024-03-12", "2024-03-13", "2024-03-14"])
CLOSES = [1200.5, 1210.25, 1190.75]
VOLUMES = [1_200_000, 950_000, 30_500]
OTHERS = [7.5, 7.25, 7.75]
WIDE = pd.DataFrame({"A": CLOSES, "NA": OTHERS}, DAYS.rename("Date"))
BARS = pd.DataFrame({"Open": 1000.5, "Close": CLOSES, "Volume": VOLUMES}, WIDE.index)
LEVELS = pd.concat({"A": BARS, "NA": BARS.assign(Close=OTHERS)}, axis=1, names=["Ticker", "Price"])
LONG = LEVELS.stack("Ticker", future_stack=True)


def read(text, **options):
    return read_prices(io.StringIO(text), **options)


def table(header, row, dates="%Y-%m-%d", footer=""):
    cells = zip(DAYS.strftime(dates), CLOSES, VOLUMES, OTHERS, strict=True)
    return "\n".join([header, *(row.format(d=d, c=c, v=v, o=o) for d, c, v, o in cells), footer])


def assert_closes(data, assets=None):
    np.testing.assert_array_equal(data.timestamps, DAYS.to_numpy("datetime64[D]"), strict=True)
    assert data.prices.T.tolist() == [CLOSES, OTHERS][: len(assets or "A")]
    assert assets is None or data.assets == assets


def swap_marks(text):
    return text.translate(str.maketrans(".,", ",."))


PLAIN = table("Date,Close,Volume", "{d},{c},{v}")


@pytest.mark.parametrize(
    "text",
    [
        *(PLAIN.replace(",", separator) for separator in (",", ";", "\t", "|", " ", " , ")),
        "\ufeff" + PLAIN.upper().replace("\n", "\r\n"),
        PLAIN.replace("\n", ",\n\n,,\n"),
        'Prices of a fund\n"Two\nlines"\nExported:,2024-04-01,1,2,3\n\n'
        + PLAIN
        + "Total,3601.5,9\nSource: us",
        "From,2024-03-12\n" + PLAIN + "2024-03-17,null,null\n2024-03-12,1200.5,1200000",
        table("Date,Close,Volume\n,USD,shares", "{d},{c},{v}"),
        table("Date,Close,Adj Close,Volume", "{d},{c},,{v}"),
        table("Volume,Close/Last,Date", '"{v:,}","${c:,}",{d}'),
        table(",Date,Close,Volume", "1,{d},{c},{v}"),
        table("Close,Volume", "{d},{c},{v}"),
        table("<DATE>\t<CLOSE>\t<TICKVOL>\t<VOL>\t<SPREAD>", "{d}\t{c}\t{v}\t0\t15"),
        table("timestamp,1. open,4. close,5. volume", "{d},{o},{c},{v}"),
        table("t,o,h,l,c,v", "{d},1,2,1,{c},{v}"),
        table("日期,开盘,收盘,成交量", "{d},{o},{c},{v}"),
        swap_marks(table("Datum;Schlusskurs (EUR);Stücke", "{d};{c:,} €;{v:,}")),
        swap_marks(table("Date;Clôture;Volume", "{d};{c:,};{v}")).replace(".", "\u202f"),
        "Date,Price,Vol.\n2024-03-14,1190.75,30.5K\n2024-03-13,1210.25,0.95M\n2024-03-12,1200.5,1.2M",
    ],
)
def test_spellings_of_one_asset(text):
    data = read(text)
    assert_closes(data, ("asset_0",))
    assert data.field("volume")[:, 0].tolist() == VOLUMES


def test_the_adjusted_close_is_the_price_and_the_raw_one_gives_the_value_traded():
    data = read(table("Date,Close,Adj Close**,Volume", "{d},1300,{c},{v}"))
    assert_closes(data, ("asset_0",))
    assert (data.prices * data.field("volume"))[:, 0] / 1300 == pytest.approx(VOLUMES)
    assert set(data.fields) == {"close", "volume"}


@pytest.mark.parametrize(
    "dates",
    ["%Y%m%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y", "%Y.%m.%d", '"%b %d, %Y"', "%d-%b-%y", "%d März %Y"]
    + ['"%A, %B %d, %Y"', "%Y年%m月%d日", "%Y-%m-%d 00:00:00+09:00", "%Y-%m-%dT20:00:00-05:00", "%Y%m%d0000"],
)
def test_spellings_of_dates(dates):
    assert_closes(read(table("When,A,NA", "{d},{c},{o}", dates)), ("A", "NA"))


@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns"])
def test_epochs(unit):
    frame = WIDE.set_axis(pd.Index(DAYS.as_unit(unit).asi8, name="stamp"))
    assert_closes(read(frame.to_csv() + "\n\n"), ("A", "NA"))
    assert_closes(read_prices(frame), ("A", "NA"))


def test_spreadsheet_days():
    assert_closes(read("Date,Close\n45363,1200.5\n45364,1210.25\n45365,1190.75"))


@pytest.mark.parametrize("clocks", [("09:30", "16:00"), ("93000", "160000"), ("9:30 AM", "4:00 PM")])
@pytest.mark.parametrize("date", ["20240313", "3/13/2024"])
def test_a_date_and_a_time_of_day(date, clocks):
    data = read(f"Date,Time,Close\n{date},{clocks[0]},1.5\n{date},{clocks[1]},2.5")
    assert list(pd.to_datetime(data.timestamps).strftime("%F %R")) == ["2024-03-13 09:30", "2024-03-13 16:00"]


def test_intraday_rows_cross_a_clock_change():
    utc = pd.date_range("2024-11-03 04:00", periods=8, freq="30min")
    frame = pd.DataFrame({"Close": np.arange(1.0, 9)}, utc.tz_localize("UTC").tz_convert("America/New_York"))
    for data in (read_prices(frame), read(frame[::-1].to_csv())):
        np.testing.assert_array_equal(data.timestamps, utc)
        assert data.prices[:, 0].tolist() == list(range(1, 9))


@pytest.mark.parametrize("form", ["frame", "csv", "parquet", "xlsx"])
@pytest.mark.parametrize(
    "frame",
    [
        WIDE,
        WIDE.reset_index(),
        LEVELS,
        LEVELS.reset_index(),
        LEVELS.swaplevel(axis=1).sort_index(axis=1),
        LEVELS.set_axis([f"{ticker}.{field}" for ticker, field in LEVELS], axis=1),
        LONG,
        LONG[::-1].reset_index(),
        LONG["Close"].rename("Wert").rename_axis(["Tag", "Fonds"]).to_frame(),
    ],
)
def test_layouts_of_two_assets(tmp_path, frame, form):
    path = tmp_path / f"prices.{form}"
    if form == "xlsx":
        frame.to_excel(path, merge_cells=frame.columns.nlevels > 1)
    elif form != "frame":
        getattr(frame, f"to_{form}")(path)
    assert_closes(read_prices(frame if form == "frame" else path), ("A", "NA"))


def test_tickers_stay_text():
    assert read(table("date,symbol,close", "{d},0700,{c}")).assets == ("0700",)
    assert read(table("date,symbol,close", "{d},NA,{c}")).assets == ("NA",)
    assert_closes(read(table("Date,LOW,OPEN", "{d},{c},{o}")), ("LOW", "OPEN"))
    assert_closes(read(table("Date,7203,COIN", "{d},{c},{o}")), ("7203", "COIN"))
    assert_closes(read(table("Price,Close,Open\nTicker,A,A\nDate,,", "{d},{c},{o}")), ("A",))


@pytest.mark.parametrize(
    "suffix", ["csv", "csv.gz", "csv.bz2", "csv.xz", "zip", "tar", "tar.gz", "parquet", "xlsx"]
)
def test_paths_and_open_files(tmp_path, suffix):
    path = tmp_path / f"BRK.B.{suffix}"
    {"parquet": BARS.to_parquet, "xlsx": BARS.to_excel}.get(suffix, BARS.to_csv)(path)
    with path.open("rb") as file:
        for source in (path, str(path), [path], file, tmp_path):
            assert_closes(read_prices(source), ("BRK.B",))


def test_a_workbook_with_a_sheet_for_each_asset(tmp_path):
    with pd.ExcelWriter(tmp_path / "book.xlsx") as book:
        pd.DataFrame({"About": ["Made up"]}).to_excel(book, sheet_name="Notes", index=False)
        BARS.to_excel(book, sheet_name="A", startrow=3, startcol=2)
        late = BARS.assign(Close=OTHERS, Time=datetime.time(0))
        late.to_excel(book, sheet_name="B")
    assert_closes(read_prices(tmp_path / "book.xlsx"), ("A", "B"))


def test_a_folder_is_joined_on_time(tmp_path):
    BARS.to_csv(tmp_path / "A.csv")
    BARS.iloc[[0, 2]].to_csv(tmp_path / "B.tsv", sep="\t")
    BARS[1:].to_parquet(tmp_path / "C.parquet")
    for stray in ("README.md", "notes.txt", "._A.csv"):
        (tmp_path / stray).write_text("Downloaded on 2024-04-01, 3 files\nby hand\n")
    with pytest.warns(UserWarning, match="'B'.*2024-03-13.*forward_fill") as caught:
        data = read_prices(tmp_path)
    assert len(caught) == 1 and "'C'" not in str(caught[0].message)
    assert data.assets == ("A", "B", "C")
    assert data.mask.T.tolist() == [[1, 1, 1], [1, 0, 1], [0, 1, 1]]
    (tmp_path / "D.csv").write_text(PLAIN.replace("1210.25", "0"))
    with pytest.raises(ValueError, match=r"D\.csv.*row 3"):
        read_prices(tmp_path)


def test_a_hundredfold_jump_is_kept_with_a_warning():
    with pytest.warns(UserWarning, match="hundredfold.*2024-03-13"):
        assert read(PLAIN.replace("1210.25", "12.1")).prices[1, 0] == 12.1


@pytest.mark.parametrize(
    ("text", "argument", "value", "first"),
    [
        ("Date,A\n01/02/2024,1.5\n02/02/2024,2.5", "dayfirst", True, ("2024-02-01", 1.5)),
        ("Date,A\n01/02/2024,1.5\n02/02/2024,2.5", "dayfirst", False, ("2024-01-02", 1.5)),
        ("Date;A\n2024-01-02;1.234\n2024-01-03;1.250", "decimal", ",", ("2024-01-02", 1234)),
        ("Date;A\n2024-01-02;1.234\n2024-01-03;1.250", "decimal", ".", ("2024-01-02", 1.234)),
        ('Date,A\n2024-01-02,"1,234"\n2024-01-03,"1,250"', "decimal", ".", ("2024-01-02", 1234)),
        ("2024-01-02,1.5\n2024-01-03,2.5", "names", ["date", "close"], ("2024-01-02", 1.5)),
        ("A title\n2024-01-02,1.5,2\n2024-01-03,2.5,2", "names", ["date", "A", "B"], ("2024-01-02", 1.5)),
        (table("Date,Bid,Ask", "{d},{c},{o}"), "price", "ask", ("2024-03-12", 7.5)),
        (table("Date,Open,High,Low,Fin", "{d},1,2,1,{c}"), "price", "Fin", ("2024-03-12", 1200.5)),
        (table("Date,Close,Adj Close", "{d},{c},inf"), "price", "Close", ("2024-03-12", 1200.5)),
        (table("Date,Fund,Close", "{d},1,{c}\n{d},2,{o}"), "asset", "Fund", ("2024-03-12", 1200.5)),
    ],
)
def test_a_doubt_names_the_argument_that_settles_it(text, argument, value, first):
    with pytest.raises(ValueError, match=f"{argument}="):
        read(text)
    data = read(text, **{argument: value})
    assert (str(data.timestamps[0]), data.prices[0, 0]) == first


def test_a_late_number_settles_the_decimal_mark():
    cells = ["1.234"] * 300 + ["1.234,5"]
    frame = pd.DataFrame({"A": cells}, pd.date_range("2020-01-01", periods=301))
    assert read(frame.to_csv(sep=";")).prices[[0, -1], 0].tolist() == [1234, 1234.5]


@pytest.mark.parametrize("rows", [10, 60, 400])
def test_bars_under_unknown_names_are_told_from_assets(rows):
    days = pd.date_range("2020-01-01", periods=rows)
    for seed in range(10):
        random = np.random.default_rng(seed)
        walks = 100 * np.exp(0.01 * random.standard_normal((rows + 1, 4)).cumsum(0))
        opens, closes = walks[:-1, 0], walks[1:, 0]
        wicks = 1 + 0.005 * random.random((2, rows))
        highs, lows = np.maximum(opens, closes) * wicks[0], np.minimum(opens, closes) / wicks[1]
        bars = pd.DataFrame({"W": opens, "X": highs, "Y": lows, "Z": closes}, days)
        with pytest.raises(ValueError, match="behave like.*price="):
            read_prices(bars)
        np.testing.assert_array_equal(read_prices(bars, price="Z").prices[:, 0], closes)
        assert read_prices(bars, price=list(bars)).n_assets == 4
        assert read_prices(pd.DataFrame(walks[1:], days)).n_assets == 4


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        *(("1210.25", cell, "'Close'.*row 3") for cell in ("0", "-1", "(4.5)", "inf", "dear", "5%", "1.2.3")),
        ("950000", "-4", "'Volume'.*row 3"),
        ("2024-03-14", "2024-13-45", "'Date'.*row 4"),
        ("2024-03-1", "24031", "'Date'.*row 2"),
        ("2024-03-14", "", "'Date'.*row 4"),
        ("2024-03-12", "soon", "'Date'.*row 2"),
        ("2024-03-13", "2024-03-12", "'Close'.*row 2.*row 3.*duplicate"),
        ("1210.25", "1,210.25", "row 3 has more fields"),
        ("\n2024-03-14", "\nDate,Volume,Close\n2024-03-14", "row 4.*another table"),
    ],
)
def test_a_fault_names_its_column_and_row(old, new, message):
    with pytest.raises(ValueError, match=message):
        read(PLAIN.replace(old, new))


@pytest.mark.parametrize(
    "options", [{"decimal": ";"}, {"dayfirst": "no"}, {"price": "X"}, {"names": ["a"]}, {"encoding": "x"}]
)
def test_bad_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        read(PLAIN, **options)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_must_be_named(tmp_path, encoding):
    path = tmp_path / "prices.csv"
    path.write_text(PLAIN.replace("Close", "Clôture"), encoding)
    with pytest.raises(ValueError, match="encoding="):
        read_prices(path)
    assert_closes(read_prices(path, encoding=encoding))


def test_the_limit_comes_before_the_grid():
    count = 100_000
    days = pd.date_range("2020", periods=count, freq="min")
    with pytest.raises(ValueError, match="limit of 250,000,000"):
        read_prices(pd.DataFrame({"date": days, "ticker": np.arange(count), "close": 1.0}))


def test_clean_numbers_are_not_read_cell_by_cell(monkeypatch):
    monkeypatch.delattr(_numbers, "_plain")
    for text in (WIDE.to_csv(), WIDE.to_csv(sep=";", decimal=","), LONG.to_csv(), LEVELS.to_csv()):
        assert_closes(read(text), ("A", "NA"))


def test_the_command_line_reads_a_file(tmp_path, capsys):
    path = tmp_path / "prices.csv"
    days = pd.date_range("2020-01-01", periods=300)
    pd.DataFrame(np.tile([1.0, 2, 3, 4, 5, 6, 7], (300, 1)), days).to_csv(path, header=False)
    command = ["info", "Portfolio-v0", "--prices", str(path)]
    for arguments, cause in (
        (command, "names="),
        ([*command, "--read", "colour=red"], "colour"),
        ([*command[:3], str(tmp_path / "none.csv")], "No such file"),
        ([*command[:2], "--read", "dayfirst=True"], "--prices"),
    ):
        assert main(arguments) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert cause in line
    assert main([*command, "--read", "names=date,A,B,C,D,E,F,G"]) == 0
    assert "(8,)" in capsys.readouterr().out


def dated(header, *rows):
    return "\n".join([header, *(f"2024-03-{day},{row}" for day, row in enumerate(rows, 11))])


@pytest.mark.parametrize(("first", "row"), [("1,010.5", 2), ("999.5", 3)])
def test_a_number_beyond_the_header_is_refused(first, row):
    with pytest.raises(ValueError, match=f"row {row} has more fields"):
        read(dated("date,close", first, "1,011.5", "1,012.5"))


@pytest.mark.parametrize("dates", ["12/30/68 12/31/68 01/02/69", "30-Dec-68 31-Dec-68 02-Jan-69"])
def test_two_digit_years_are_in_the_past(dates):
    data = read("date,close\n" + "".join(f"{date},10\n" for date in dates.split()))
    assert data.timestamps.astype(str).tolist() == ["1968-12-30", "1968-12-31", "1969-01-02"]


def test_five_bars_with_a_volume_are_told_from_five_assets():
    closes = [100.13, 99.99, 100.63, 100.74, 100.2, 100.56]
    bars = [f"{o},{max(o, c) + 0.3:.2f},{min(o, c) - 0.3:.2f},{c},123456" for o, c in pairwise(closes)]
    with pytest.raises(ValueError, match="price="):
        read(dated("date,w,x,y,z,q", *bars))
    with pytest.raises(ValueError, match="behave like"):
        read(dated("date,w,x,y,z,q", *bars) + "\nSource,made,up,by,us")
    assets = [f"{c},{2 * c},{150 - c},{c / 3},123456" for c in closes[1:]]
    assert read(dated("date,w,x,y,z,q", *assets)).assets == tuple("wxyzq")


def test_columns_of_one_name_need_names():
    text = dated("date,AA,AA", "1,4", "2,5")
    with pytest.raises(ValueError, match=r"two columns share the name 'AA'.*names="):
        read(text)
    assert read(text, names=["date", "A", "B"]).prices.tolist() == [[1, 4], [2, 5]]


def test_a_neighbour_of_the_same_size_shows_thousands():
    assert read(dated("date,close", '"1,010"', "998", '"1,020"')).prices[:, 0].tolist() == [1010, 998, 1020]
    with pytest.raises(ValueError, match="decimal="):
        read(dated("date,close", '"1,010"', "1", '"1,020"'))


@pytest.mark.parametrize("text", ["dear", "#REF!"])
@pytest.mark.parametrize(("names", "cells"), [("AA", "1.5"), ("AA,CC", "1.5,7.5")])
def test_a_column_of_text_is_left_out_with_a_warning(text, names, cells):
    rows = [f"{cells},{text}"] * 3
    with pytest.warns(UserWarning, match="text instead of prices: 'BB'"):
        assert read(dated(f"date,{names},BB", *rows)).assets == tuple(names.split(","))
    assert read(dated(f"date,{names},Currency", *rows)).assets == tuple(names.split(","))
