import io

import pandas as pd
import pytest

from sekai.finance import read_prices

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

DAYS = pd.bdate_range("2022-09-12", periods=5)
CLOSES = [31.5, 32.25, 30.75, 33.5, 34.25]


def read(text, **options):
    return read_prices(io.StringIO(text), **options)


def column(*cells):
    return "Date;Close\n" + "".join(f"{cell};{close}\n" for cell, close in zip(cells, CLOSES, strict=False))


def stamps(data):
    return list(pd.to_datetime(data.timestamps))


@pytest.mark.parametrize("place", [0, 1, 2])
@pytest.mark.parametrize("order", [[4, 3, 2, 1, 0], [2, 0, 4, 1, 3]])
@pytest.mark.parametrize(
    ("name", "cells"),
    [
        *(("bucket", DAYS.as_unit(unit).asi8) for unit in ("s", "ms", "us", "ns")),
        ("bucket", DAYS.as_unit("s").asi8.astype(float)),
        ("bucket", [f"{epoch:,}" for epoch in DAYS.as_unit("s").asi8]),
        ("session", DAYS.strftime("%Y%m%d").astype(int)),
        ("name", DAYS.strftime("%d %b %Y")),
        ("value", DAYS),
        ("NAV_DT", (DAYS - pd.Timestamp("1899-12-30")).days),
    ],
)
def test_times_are_found_under_any_name_in_any_place(name, cells, order, place):
    for frame in (pd.DataFrame({"open": 30.5, "close": CLOSES}), pd.DataFrame({"A": CLOSES, "B": 2.5})):
        frame.insert(place, name, cells)
        frame = frame.iloc[order].reset_index(drop=True)
        for data in (read(frame.to_csv(index=False)), read_prices(frame)):
            assert stamps(data) == list(DAYS)
            assert data.prices[:, 0].tolist() == CLOSES and name not in data.assets


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("seen", [1662975003.25, 1662975001.5]),
        ("seen", [473472000, 473385600]),
        ("step", [8, 7]),
        ("year", [1996, 1995]),
        ("month", [199601, 199512]),
        ("label", ["1996Q1", "1995Q4"]),
    ],
)
def test_the_newest_row_first_is_turned_round(name, cells):
    data = read(pd.DataFrame({"close": [2.5, 1.5], name: cells}).to_csv(index=False))
    assert data.prices[:, 0].tolist() == [1.5, 2.5]


def test_a_title_and_totals_around_times_in_a_late_column():
    frame = pd.DataFrame({"ticker": "X", "open": 30.5, "close": CLOSES, "mark": DAYS.as_unit("s").asi8})
    total = f"Total,152.5,{sum(CLOSES)},{frame['mark'].sum()}"
    data = read(f"Weekly report\n{frame[::-1].to_csv(index=False)}{total}")
    assert (stamps(data), data.assets, data.prices[:, 0].tolist()) == (list(DAYS), ("X",), CLOSES)


def test_times_in_the_middle_of_many_assets():
    frame = pd.DataFrame({f"F{number}": CLOSES for number in range(40)})
    for cells in (DAYS, DAYS.as_unit("s").asi8):
        dated = pd.concat([frame.iloc[:, :20], pd.Series(cells, name="mark"), frame.iloc[:, 20:]], axis=1)
        data = read(dated[::-1].to_csv(index=False))
        assert (stamps(data), data.assets) == (list(DAYS), tuple(frame))


@pytest.mark.parametrize(
    "cells",
    [["10:02", "10:01", "10:00"], ["week 3, 2022", "week 2, 2022", "week 1, 2022"], [44818, 44817, 44816]],
)
def test_what_may_be_times_gets_a_warning(cells):
    with pytest.warns(UserWarning, match="order given.*'mark'.*time="):
        read(pd.DataFrame({"close": CLOSES[:3], "mark": cells}).to_csv(index=False))


def test_large_numbers_are_not_times():
    data = read("close,worth\n1.5,312345678\n2.5,298765431\n2.25,305555551")
    assert data.timestamps.tolist() == [0, 1, 2]
    assert read("date,T,X\n2022-09-12,17,1500000001\n2022-09-13,18,1500000007").assets == ("T", "X")
    assert read("X,T\n1.5,18\n2.5,17").assets == ("X", "T")


@pytest.mark.parametrize(
    "cells",
    [
        [1_600_000_000, 1_590_000_000, 1_580_000_000],
        [1_590_000_000, 1_560_000_000, 1_530_000_000],
        [1_500_000_000] * 3,
        range(1_700_000_000, 1_600_000_000, -400_009),
        range(310_000_001, 310_000_031),
        [20_111_299, 20_110_101, 20_109_950],
    ],
)
def test_amounts_and_ids_get_no_dates(cells):
    closes = [1.5 + row for row in range(len(cells))]
    with pytest.warns(UserWarning, match="order given.*'shares'"):
        data = read(pd.DataFrame({"close": closes, "shares": cells}).to_csv(index=False))
    assert not data.is_datetime and data.prices[:, 0].tolist() == closes


@pytest.mark.parametrize("name", ["ts_event", "mark"])
@pytest.mark.parametrize("place", [0, 1])
def test_times_win_over_ids(name, place):
    frame = pd.DataFrame({"close": CLOSES, name: DAYS.as_unit("s").asi8})
    frame.insert(place, "trade_id", range(1_600_000_009, 1_600_000_004, -1))
    assert stamps(read(frame.to_csv(index=False))) == list(DAYS)


@pytest.mark.parametrize(
    "columns",
    [
        {"close": CLOSES, "mark": DAYS.as_unit("s").asi8 + 7},
        {"mark": range(1_662_975_001, 1_662_975_006), "close": CLOSES},
        {"close": CLOSES, "mark": DAYS.as_unit("s").asi8, "due": DAYS.as_unit("s").asi8 + 86_400},
    ],
)
def test_a_guess_at_the_times_gets_a_warning(columns):
    text = pd.DataFrame(columns)[::-1].to_csv(index=False)
    with pytest.warns(UserWarning, match="guessed that column 'mark'"):
        assert read(text).prices[:, 0].tolist() == CLOSES
    assert read(text, time="mark").is_datetime


@pytest.mark.parametrize("years", [[2012, 2011, 2010], [2012.25, 2012.0, 2011.75]])
@pytest.mark.parametrize("place", [0, 2])
def test_years_are_used_or_pointed_out(years, place):
    frame = pd.DataFrame({"A": [3.5, 2.5, 1.5], "B": 4.5})
    frame.insert(place, "mark", years)
    for name in ("Jahr", "FY", "Fiscal Year", "Année"):
        data = read(frame.rename(columns={"mark": name}).to_csv(index=False))
        assert (data.assets, data.timestamps.tolist()) == (("A", "B"), years[::-1])
        assert data.prices[:, 0].tolist() == [1.5, 2.5, 3.5]
    with pytest.warns(UserWarning, match="order given.*'mark'"):
        read(frame.to_csv(index=False))


def test_years_that_repeat_are_only_pointed_out():
    with pytest.warns(UserWarning, match="order given.*'FY'"):
        assert read("FY,part,close\n2011,2,1.5\n2012,1,2.5\n2012,2,3.5").n_steps == 3


def test_a_second_column_of_times_is_no_asset():
    frame = pd.DataFrame({"date": DAYS, "A": CLOSES, "mark": DAYS.as_unit("ms").asi8})
    assert read(frame.to_csv(index=False)).assets == ("A",)


@pytest.mark.parametrize("spelling", ["%H:%M", "%I %p", "%Y-%m-%d %H:%M", "epoch"])
@pytest.mark.parametrize("tickers", [None, "ticker", "fund"])
def test_a_finer_column_of_times_is_used_wherever_it_is(spelling, tickers):
    times = pd.date_range("2022-09-12 10:00", periods=5, freq="h")
    marks = times.as_unit("s").asi8 if spelling == "epoch" else times.strftime(spelling)
    frame = pd.DataFrame({"date": "2022-09-12", "close": CLOSES, "mark": marks})
    frame = pd.concat([frame.assign(**{tickers: name}) for name in "XY"]) if tickers else frame
    data = read(frame[::-1].to_csv(index=False))
    assert stamps(data) == list(times)
    assert data.prices.T.tolist() == [CLOSES] * (2 if tickers else 1)


@pytest.mark.parametrize(
    ("cells", "first"),
    [
        (["2022-09-12 11-AM", "2022-09-12 01-PM"], "2022-09-12 11:00"),
        (["2022-09-12 12-AM", "2022-09-12 12-PM"], "2022-09-12 00:00"),
        (["9/13/2022 3pm", "9/13/2022 4 PM"], "2022-09-13 15:00"),
        (["9/13/2022\xa03:10\u202fPM", "9/13/2022 3:11 PM"], "2022-09-13 15:10"),
        (["13.09.2022 9h05", "13.09.2022 10h05"], "2022-09-13 09:05"),
        (["20220912  09:00:00 Asia/Tokyo", "20220912  09:05:00 Asia/Tokyo"], "2022-09-12 00:00"),
        (["2022-07-12 09:30 America/New_York", "2022-07-12 15:00 Europe/London"], "2022-07-12 13:30"),
        (["2022-07-12 09:30 ET", "2022-07-12 09:31 ET"], "2022-07-12 13:30"),
        (["2022-09-12 10:00 HKT", "2022-09-12 11:00 HKT"], "2022-09-12 02:00"),
        ([f"2022-09-12T{hour}:00+02:00[Europe/Rome]" for hour in (10, 11)], "2022-09-12 08:00"),
        ([f"2022-09-12 {hour}:00:00 +0530 IST" for hour in (10, 11)], "2022-09-12 04:30"),
        ([f"Mon Sep 12 {hour}:00:00 EDT 2022" for hour in (10, 11)], "2022-09-12 14:00"),
        ([f"Mon Sep 12 2022 {hour}:00:00 GMT+0200 (Summer Time)" for hour in (10, 11)], "2022-09-12 08:00"),
        (["2022-Q2", "2022-Q3"], "2022-04-01"),
        (["2022M09", "2022M10"], "2022-09-01"),
        (["2022-W37-1", "2022-W38-1"], "2022-09-12"),
    ],
)
def test_spellings_of_times(cells, first):
    data = read(column(*cells))
    assert (stamps(data)[0], data.prices[:, 0].tolist()) == (pd.Timestamp(first), CLOSES[:2])


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ("2022-11-06 03:00 Moon/Base", "zone is unknown"),
        ("2022-11-06 01:30 US/Eastern", "change of the clocks"),
        ("2022-11-06 03:00", "lacks a UTC offset"),
        ("2022-11-06 13-PM", "not a date or time"),
    ],
)
def test_a_time_that_names_no_one_moment_is_refused(second, cause):
    with pytest.raises(ValueError, match=f"row 3, .*{cause}"):
        read(column("2022-11-06 00:30 US/Eastern", second))


@pytest.mark.parametrize("midnight", ["", " 00:00:00+09:00"])
def test_a_live_row_after_daily_bars(midnight):
    days = [f"2022-09-{day}{midnight}" for day in (12, 13, 14)]
    assert stamps(read(column(*days, "2022-09-15 08:41:07+09:00"))) == list(DAYS[:4])
    live = pd.Timestamp("2022-09-14 08:41:07")
    assert stamps(read(column(*days, f"{live}+09:00"))) == [*DAYS[:3], live]


def in_utc(zone, days=DAYS, hour=0):
    return (days + pd.Timedelta(hours=hour)).tz_localize(zone).tz_convert("UTC")


@pytest.mark.parametrize("zone", ["Europe/Paris", "Europe/London", "Asia/Kolkata", "Australia/Brisbane"])
@pytest.mark.parametrize("form", ["frame", "text", "epochs"])
def test_midnights_in_utc_return_to_their_own_day(zone, form):
    frame = pd.concat(
        pd.DataFrame({"date": in_utc(where), "ticker": name, "close": CLOSES})
        for name, where in (("EAST", zone), ("WEST", "America/Chicago"))
    )
    if form == "epochs":
        frame["date"] = pd.DatetimeIndex(frame["date"]).as_unit("s").asi8
    with pytest.warns(UserWarning, match="moved daily bars such as 2022-09-11"):
        data = read_prices(frame) if form == "frame" else read(frame.to_csv(index=False))
    assert (stamps(data), data.prices.T.tolist()) == (list(DAYS), [CLOSES] * 2)


@pytest.mark.parametrize("zone", ["Europe/Lisbon", "Asia/Tokyo"])
def test_midnights_in_a_western_zone_return_to_their_own_day(zone):
    days = pd.bdate_range("2022-01-10", periods=5)
    with pytest.warns(UserWarning, match="moved daily bars"):
        assert stamps(read(column(*in_utc(zone, days).tz_convert("America/Denver")))) == list(days)


def test_a_week_from_sunday_in_its_own_zone_stays():
    days = pd.date_range("2022-09-11", periods=5)
    assert stamps(read(column(*(f"{day:%F} 15:00+03:00" for day in days)))) == list(days)


@pytest.mark.parametrize(("zone", "hour"), [("Asia/Riyadh", 15), ("Asia/Dubai", 15), ("Asia/Qatar", 16)])
def test_closes_around_noon_in_utc_keep_their_day(zone, hour):
    days = pd.bdate_range("2022-09-11", periods=40, freq="C", weekmask="Sun Mon Tue Wed Thu")
    closes = in_utc(zone, days, hour)
    for cells, expected in ((closes, days), (closes.as_unit("s").asi8, closes.tz_localize(None))):
        with pytest.warns(UserWarning, match="may be the next day's"):
            data = read(pd.DataFrame({"date": cells, "close": 4.5}).to_csv(index=False))
        assert stamps(data) == list(expected)


@pytest.mark.parametrize("zone", ["Pacific/Auckland", "Australia/Sydney"])
def test_midnights_around_noon_in_utc_all_keep_their_day(zone):
    midnights = in_utc(zone, pd.bdate_range("2022-09-19", periods=20))  # the clocks change
    with pytest.warns(UserWarning, match="may be the next day's"):
        assert stamps(read_prices(pd.Series(4.5, midnights))) == list(midnights.tz_localize(None).normalize())


def test_a_time_that_is_midnight_nowhere_keeps_its_day():
    days = pd.date_range("2022-09-11", periods=5)
    assert stamps(read(column(*in_utc("UTC", days, 15.5)))) == list(days)


def test_evening_closes_keep_their_day():
    assert stamps(read(column(*in_utc("America/New_York", hour=16)))) == list(DAYS)


@pytest.mark.parametrize("days", [DAYS[1:], pd.date_range("2022-09-09", periods=5)])
def test_weekdays_that_cannot_tell_get_a_warning(days):
    with pytest.warns(UserWarning, match="may be the next day's.*exchange's zone"):
        read(column(*in_utc("Asia/Seoul", days)))
    assert stamps(read_prices(pd.Series(4.5, in_utc("Asia/Seoul", days).tz_convert("Asia/Seoul")))) == list(
        days
    )
