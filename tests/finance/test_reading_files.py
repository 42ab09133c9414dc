"""What `read_prices` and `read_book` both open, and the kinds of file that each reads or refuses."""

import bz2
import gzip
import io
import json
import lzma
import pickle
import tarfile
import zipfile

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from sekai.finance import read_book, read_prices
from tests.finance.order_flow_files import DATE, OPENING, lobster, mbo, tardis, written

pyarrow = pytest.importorskip("pyarrow")
pytestmark = pytest.mark.filterwarnings("error::UserWarning")

DAYS = pd.date_range("2023-02-13", periods=3, name="date")
PRICES = pd.DataFrame({"AA": [31.5, 32.25, 30.1], "BB": [7.0, 7.125, 0.3]}, DAYS)
COMPRESS = {
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda content: pyarrow.compress(content, "zstd", asbytes=True),
}


def zipped(contents):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in contents.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def tarred(contents):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, content in contents.items():
            entry = tarfile.TarInfo(f"./{name}")
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


def saved(folder, contents):
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def renamed(pattern, contents, convert=bytes):
    return {pattern.format(name): convert(content) for name, content in contents.items()}


CLUTTER = {"README.md": b"# Data", "job/manifest.json": b'{"files": []}', ".git/old.csv": b"\xff"}
PACKINGS = {
    "nested folders": lambda files: renamed("a [1]/b/{}", files) | CLUTTER,
    **{end: lambda files, end=end: renamed("{}" + end, files, COMPRESS[end]) for end in COMPRESS},
    "upper case": lambda files: renamed("{}.GZ", files, gzip.compress),
    "unpacked by a browser": lambda files: renamed("{}.gz", files),
    "compressed without saying so": lambda files: renamed("{}", files, gzip.compress),
    "a zip from a Mac": lambda files: {
        "all.zip": zipped(renamed("x/{}", files) | renamed("__MACOSX/x/._{}", files, lambda _: b"\0\5"))
    },
    "zstd in a zip": lambda files: {"all.zip": zipped(renamed("{}.zst", files, COMPRESS[".zst"]) | CLUTTER)},
    "a zip in a zip": lambda files: {"all.zip": zipped({"inner.zip": zipped(files)})},
    "a zip for each": lambda files: {f"{name}.zip": zipped({name: files[name]}) for name in files},
    "tar": lambda files: {"all.tar": tarred(files)},
    "tgz": lambda files: {"all.tgz": gzip.compress(tarred(files))},
    "tar.zst": lambda files: {"all.tar.zst": COMPRESS[".zst"](tarred(files))},
}


@pytest.mark.parametrize("packing", PACKINGS)
def test_both_readers_open_the_same_containers(tmp_path, packing):
    pair = lobster(tmp_path)
    flow = PACKINGS[packing]({path.name: path.read_bytes() for path in pair})
    assert read_book(saved(tmp_path / "flow", flow))._identity() == read_book(pair)._identity()
    bars = {f"{name}.csv": PRICES[name].rename("close").to_csv().encode() for name in PRICES}
    data = read_prices(saved(tmp_path / "bars", PACKINGS[packing](bars)))
    assert data.assets == ("AA", "BB")
    assert_array_equal(data.prices, PRICES)


def test_both_readers_take_open_files_and_iterators(tmp_path):
    pair = lobster(tmp_path)
    expected = read_book(pair)._identity()
    with pair[0].open() as messages, pair[1].open("rb") as book:
        assert read_book([messages, book])._identity() == expected
    unnamed = io.BytesIO(zipped({"a.csv": pair[0].read_bytes(), "b.csv": pair[1].read_bytes()}))
    assert read_book(unnamed, date=DATE)._identity() == expected
    assert read_book(tmp_path.glob("*.csv"))._identity() == expected
    assert_array_equal(read_prices(PRICES[[name]] for name in PRICES).prices, PRICES)


def test_links_lead_to_files_and_not_in_circles(tmp_path):
    folder = saved(tmp_path / "links", {"notes.txt": b"Nothing here"})
    PRICES.to_csv(tmp_path / "elsewhere.csv")
    (folder / "prices.csv").symlink_to(tmp_path / "elsewhere.csv")
    (folder / "again").symlink_to(folder)
    (folder / "gone.csv").symlink_to(tmp_path / "gone.csv")
    assert_array_equal(read_prices(folder).prices, PRICES)


def test_notes_in_another_encoding_do_not_stop_a_read(tmp_path):
    expected = read_book(lobster(tmp_path))._identity()
    assert (
        read_book(saved(tmp_path, {"ReadMe.txt": "© Universität".encode("cp1252")}))._identity() == expected
    )


def test_a_partition_names_its_asset(tmp_path):
    for name in PRICES:
        saved(tmp_path, {f"symbol={name}/part-0.parquet": PRICES[name].to_frame("close").to_parquet()})
    assert read_prices(tmp_path).assets == ("AA", "BB")


@pytest.mark.parametrize("reader", [read_prices, read_book])
@pytest.mark.parametrize("ending", [*COMPRESS, ".zip"])
def test_a_file_that_is_cut_off_is_refused(tmp_path, reader, ending):
    content = (PRICES.to_csv() if reader is read_prices else mbo(OPENING).to_csv()).encode()
    packed = zipped({"a.csv": content}) if ending == ".zip" else COMPRESS[ending](content)
    with pytest.raises(ValueError, match=f"a.csv{ending} is cut off or damaged"):
        reader(saved(tmp_path, {f"a.csv{ending}": packed[:-9]}))


LONG = PRICES.melt(var_name="ticker", value_name="close", ignore_index=False).reset_index()
WRITERS = {
    "a.feather": pd.DataFrame.to_feather,
    "a.json": lambda frame, path: frame.to_json(path, orient="records", date_format="iso", indent=2),
    "a.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True, date_format="iso"),
    "a.ndjson.gz": lambda frame, path: frame.assign(date=frame.date.dt.as_unit("ms").astype(int)).to_json(
        path, orient="records", lines=True
    ),
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("frame", [PRICES.reset_index(), LONG], ids=["wide", "long"])
def test_feather_and_json(tmp_path, name, frame):
    WRITERS[name](frame, tmp_path / name)
    for source in (tmp_path / name, tmp_path, io.BytesIO((tmp_path / name).read_bytes())):
        data = read_prices(source)
        assert data.assets == ("AA", "BB")
        assert_array_equal(data.timestamps, DAYS)
        assert_array_equal(data.prices, PRICES)


def test_json_keeps_tickers_as_text_and_reads_numbers_in_quotes():
    records = [
        {"date": f"2023-02-1{day}", "symbol": "0700", "close": f"1.{day}", "tags": []} for day in (3, 4)
    ]
    data = read_prices(io.StringIO(json.dumps(records)))
    assert data.assets == ("0700",) and data.prices[:, 0].tolist() == [1.3, 1.4]


@pytest.mark.parametrize("indent", [0, 2])
def test_json_of_another_shape_is_refused(indent):
    with pytest.raises(ValueError, match="one JSON object, not a list of records"):
        read_prices(io.StringIO(PRICES.to_json(date_format="iso", indent=indent)))


def databento_bars(encoding, **options):
    """Two instruments' bars, as Databento's own package writes them."""
    dbn = pytest.importorskip("databento_dbn")
    start, ids = int(DAYS[0].value), dbn.SType.INSTRUMENT_ID
    content = dbn.Metadata("MADE.UP", start, ids, ids, dbn.Schema.OHLCV_1D).encode()
    for day, row in PRICES.iterrows():
        for instrument, price in enumerate(row, 41):
            raw = round(price * 1e9)
            content += bytes(
                dbn.OHLCVMsg(35, 1, instrument, day.value, raw // 2, raw * 2, raw // 2, raw, 900)
            )
    if encoding == "DBN":
        return content
    transcoder = dbn.Transcoder(
        text := io.BytesIO(), getattr(dbn.Encoding, encoding), dbn.Compression.NONE, **options
    )
    transcoder.write(content)
    transcoder.flush()
    return text.getvalue()


@pytest.mark.parametrize("pretty", [False, True])
@pytest.mark.parametrize("encoding", ["DBN", "CSV", "JSON"])
def test_databentos_bars(tmp_path, encoding, pretty):
    content = databento_bars(encoding, pretty_px=pretty, pretty_ts=pretty, map_symbols=pretty)
    days = (
        b'[{"date": "2023-02-13", "condition": "available"}, {"date": "2023-02-14", "condition": "pending"}]'
    )
    download = {f"a.ohlcv-1d.{encoding.lower()}.zst": COMPRESS[".zst"](content), "condition.json": days}
    data = read_prices(saved(tmp_path, download), fields="open")
    assert data.assets == ("41", "42") and (data.field("volume") == 900).all()
    assert_array_equal(data.timestamps, DAYS)
    assert_array_equal(data.prices, PRICES)
    assert_array_equal(data.field("open"), PRICES / 2)


def test_databentos_symbols_and_missing_prices():
    bars = pd.read_csv(io.BytesIO(databento_bars("CSV", pretty_px=False, pretty_ts=False)))
    bars["symbol"] = ["AA", "BB"] * 3
    bars.loc[0, "close"] = 2**63 - 1
    data = read_prices(bars.set_index("ts_event"))
    assert data.assets == ("AA", "BB")
    assert_array_equal(data.prices, PRICES.where(PRICES != 31.5))


def test_databentos_bars_after_a_spreadsheet():
    header, rows = databento_bars("CSV", pretty_px=False, pretty_ts=False).decode().split("\n", 1)
    header = header.replace("_", " ").title()
    assert_array_equal(read_prices(io.StringIO(f"{header}\n{rows}")).prices, PRICES)
    with pytest.raises(ValueError, match="'Ts Event' has '#REF!' in row 2"):
        read_prices(io.StringIO(f"{header}\n{rows.replace(str(DAYS[0].value), '#REF!', 1)}"))


def test_large_whole_prices_of_other_vendors_stay_as_they_are():
    assert read_prices(pd.DataFrame({"ts_event": DAYS, "close": 91_000_000})).prices[0, 0] == 91e6


@pytest.mark.parametrize("reader", [read_prices, read_book])
@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("a.xls", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "an xls workbook"),
        ("a.7z", b"7z\xbc\xaf\x27\x1c", "a 7z or rar archive"),
        ("a.h5", b"\x89HDF\r\n", "an HDF5 file"),
        ("a.pkl", pickle.dumps([1]), "a pickle"),
        ("a.csv", b"<!DOCTYPE html><p>Too many requests", "an HTML or XML page"),
        ("a.gz", gzip.compress(b"\x00\x0cS\x00\x00\x00\x00", mtime=0), "raw ITCH"),
    ],
)
def test_another_kind_of_file_is_named(tmp_path, reader, name, content, kind):
    with pytest.raises(ValueError, match=f"{name}.* is {kind}"):
        reader(saved(tmp_path, {name: content}) / name)
    lobster(tmp_path) if reader is read_book else PRICES.to_csv(tmp_path / "prices.csv")
    with pytest.warns(UserWarning, match=f"{name}.* is {kind}"):
        reader(tmp_path)


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("timestamp,open,high,low,close,volume\n1676246400,2,3,1,2,1", "has price bars"),
        ("1676246400000,1.5,1.7,1.4,1.6,90,1676246459999,140.5,12,40,61.2,0", "has price bars"),
        ("901,1.5,20,30.0,1676246400000,true", "has Binance's trades"),
        (
            "id,price,qty,quote_qty,time,is_buyer_maker\n901,1.5,20,30.0,1676246400000,true",
            "has Binance's trades",
        ),
        (
            "update_id,best_bid_price,best_bid_qty,best_ask_price,best_ask_qty\n1,2,3,4,5",
            "has Binance's best",
        ),
        ("time,ask_amount,ask_price,bid_price,bid_amount\n1,2,3,4,5", "has .* quotes, but not all"),
        ("asks[0].price,asks[0].amount,bids[0].price,bids[0].amount\n11,2,10,4", "has book snapshots"),
        ('2023-02-13T00:00:01Z {"stream":"depth","data":{"b":[]}}', "has an exchange's own JSON stream"),
        ('{"e": "depthUpdate", "b": [[1, 2]], "a": [[3, 4]]}', "is JSON"),
        ("date,A,B,C\n20230213,100,101,102", "begins with 'date,A,B,C'"),
        ("date,A,B,C,D,E,F,G\n2023-02-13,1,2,3,4,5,6,7", "begins with"),
        ("0.5,0.25,0.1,0.3", "begins with"),
        ("3,101.5,102,101,101.75,5000", "begins with"),
    ],
)
def test_other_numbers_are_not_taken_for_lobster(tmp_path, text, fault):
    pair = lobster(tmp_path)
    expected = read_book(pair)._identity()
    with pytest.raises(ValueError, match=f"other.csv {fault}"):
        read_book([pair[0], saved(tmp_path, {"other.csv": f"{text}\n".encode()}) / "other.csv"])
    with pytest.warns(UserWarning, match=f"other.csv was left out, as it {fault}"):
        assert read_book(tmp_path)._identity() == expected


def test_liquidations_are_not_taken_for_trades(tmp_path):
    updates, trades = tardis([(1, True, "bid", 10, 1)], [(2, "sell", 10, 1)])
    with pytest.raises(ValueError, match="has Tardis's liquidations"):
        read_book([updates, written(trades, tmp_path / "venue_liquidations_2021-03-04_ABC.csv")])


def test_order_flow_is_not_taken_for_prices(tmp_path):
    updates, _ = tardis([(1, True, "bid", 10, 1), (2, False, "bid", 9, 1)], [])
    for source in (*lobster(tmp_path), mbo(OPENING), written(updates, tmp_path / "updates.csv")):
        with pytest.raises(ValueError, match="which read_book reads"):
            read_prices(source)


@pytest.mark.parametrize(
    "stamps",
    [
        ["26 00:00+01:00", "27 00:00+01:00", "28 01:00+02:00", "29 00:00+02:00"],
        ["26 00:00+09:00", "27 00:00+09:00", "27 23:00+08:00", "28 23:00+08:00"],
        ["26 00:00-02:00", "26 23:00-03:00", "28 00:00-03:00", "29 00:00-03:00"],
    ],
)
def test_daily_bars_keep_their_dates_when_the_clocks_change(stamps):
    data = read_prices(io.StringIO("time,close\n" + "".join(f"2022-03-{stamp},5.5\n" for stamp in stamps)))
    assert_array_equal(data.timestamps, np.datetime64("2022-03-26") + np.arange(4), strict=True)


def test_one_stray_row_does_not_move_the_days_and_hours_around_midnight_stay_hours():
    days = pd.date_range("2022-03-01", periods=8, tz="Asia/Tokyo")
    times = days.insert(3, days[2] + pd.Timedelta(hours=15))
    assert_array_equal(read_prices(pd.Series(5.5, times)).timestamps, times.tz_localize(None))
    hours = pd.date_range("2022-03-01 23:00", periods=3, freq="h", tz="Asia/Tokyo")
    assert_array_equal(read_prices(pd.Series(5.5, hours)).timestamps, hours.tz_convert(None))
