"""The tables that can be read, and how each is recognised."""

import re
from collections.abc import Collection
from itertools import count, takewhile
from typing import Any

import numpy as np

LOBSTER_MESSAGES = "LOBSTER messages"
LOBSTER_BOOK = "LOBSTER orderbook rows"
MBO = "Databento MBO records"
MBP = "Databento MBP records"
UPDATES = "depth updates"
BEST_LEVELS = "book snapshots or quotes"
TRADES = "trades"

MBP_COLUMNS = ("ts_recv", "action", "side", "price", "size")  # beside those of the levels
MBO_COLUMNS = (*MBP_COLUMNS, "order_id")
MESSAGE_COLUMNS = ("time", "type", "order id", "size", "price", "direction")
# Databento's, by the `rtype` of their records.
_SCHEMAS: dict[float, str] = {0: "trades", 1: "mbp-1", 10: "mbp-10", 18: "status", 19: "definition"}
_SCHEMAS |= {20: "imbalance", 24: "statistics", 160: "mbo", 177: "cmbp-1", 192: "cbbo-1s", 193: "cbbo-1m"}
_SCHEMAS |= {32: "ohlcv-1s", 33: "ohlcv-1m", 34: "ohlcv-1h", 35: "ohlcv-1d"}
_SCHEMAS |= {194: "tcbbo", 195: "bbo-1s", 196: "bbo-1m", 197: "tbbo"}
SCHEMAS_OF: dict[str | None, tuple[str, ...]] = {MBO: ("mbo",), MBP: ("mbp-1", "mbp-10")}
# The bid price, bid size, ask price and ask size of a numbered level, at Databento and at Tardis.
_NUMBERED_LEVELS = (
    ("bid_px_{:02}", "bid_sz_{:02}", "ask_px_{:02}", "ask_sz_{:02}"),
    ("bids[{}].price", "bids[{}].amount", "asks[{}].price", "asks[{}].amount"),
)
_QUOTE_COLUMNS = ["bid_price", "bid_amount", "ask_price", "ask_amount"]
_LEVEL_COLUMNS = ("ask price", "ask size", "bid price", "bid size")
_NO_RAW_PRICE = 9e18  # the largest int64 stands for none
_LEAST_RAW_PRICE = 1e6  # 0.001 if raw, and dearer than anything that trades if not
NO_PRICE = 9_999_999_999  # of an empty level in LOBSTER's orderbook, with either sign
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)
# Tables that are known and not read, by a pattern for their header or first row, with commas between cells.
_OTHERS = {
    "Tardis's option chains": r"strike_price,.*mark_iv",
    "an exchange's own JSON stream": r'\{_?"',
    "book snapshots or quotes, but not all of their columns": r"asks\[0\]\.price|ask_amount,ask_price",
    "Tardis's derivative tickers": r"funding_rate,.*mark_price",
    "Binance's best prices": r"best_bid_price,best_bid_qty",
    "Binance's depth in percent": r"percentage,depth,notional",
    "Binance's trades": r"is_buyer_maker|^([\d.]+,){5,6}(true|false)",
    "price bars, which read_prices reads": r"(^|,)<?(adj_)?close>?(,|$)|^1\d{9,15},\d+\.\d+(,[\d.]+){4}",
}

EXPECTED = (
    "LOBSTER's messages (6 numbers a row) and orderbook (4 a level); Databento's mbo "
    f"({', '.join(MBO_COLUMNS)}), mbp-10 or mbp-1; or trades (timestamp, side, price, amount) with depth "
    f"updates (timestamp, is_snapshot, side, price, amount), quotes (timestamp, {', '.join(_QUOTE_COLUMNS)}) "
    "or Tardis's book snapshots. Numbers must have no decimal commas or thousands marks"
)


def of_header(cells: list[Any]) -> tuple[str | None, list[str]]:
    """The layout that has these column names, or None, and the names as the readers spell them."""
    names = [re.sub(r"[\s-]+", "_", str(cell).strip().lower()) for cell in cells]
    present = set(names)
    has_levels, has_a_time = bool(level_columns(present)), bool(present & {"timestamp", "local_timestamp"})
    if has_levels and present.issuperset(MBP_COLUMNS):
        return MBP, names
    if present.issuperset(MBO_COLUMNS):
        return MBO, names
    if has_a_time and present >= {"side", "price", "amount"}:
        return (UPDATES if "is_snapshot" in present else TRADES), names
    return (BEST_LEVELS if has_a_time and has_levels and "strike_price" not in present else None), names


def level_columns(names: Collection[str]) -> list[list[str]]:
    """For each level that the columns `names` show: those of its bid price, bid size, ask price, ask size."""
    has_all = set(names).issuperset
    for patterns in _NUMBERED_LEVELS:
        numbered = ([pattern.format(level) for pattern in patterns] for level in count())
        if levels := list(takewhile(has_all, numbered)):
            return levels
    return [_QUOTE_COLUMNS] if has_all(_QUOTE_COLUMNS) else []


def other_kind(names: list[str], first_row: list[Any], file_name: str = "") -> str | None:
    """What a table holds, if that is known and not read. Some have all the columns of one that is."""
    layout = of_header(names)[0]
    if {"ts_recv", "ts_event"}.intersection(names):
        rtype = str(dict(zip(names, first_row, strict=False)).get("rtype", ""))
        schema = schema_of(rtype) if rtype else "mbp-1" if "bid_px_00" in names else "mbo"
        if schema in SCHEMAS_OF[MBP] and layout != MBP:
            return f"Databento's schema {schema}, but not all of its columns"
        if schema not in (*SCHEMAS_OF[MBO], *SCHEMAS_OF[MBP]):
            return f"Databento's schema {schema}, not mbo, mbp-10 or mbp-1"
    if layout:
        return "Tardis's liquidations" if layout == TRADES and "liquidations" in file_name.lower() else None
    line = ",".join(names)
    return None if of_numbers(names)[0] else next((k for k in _OTHERS if re.search(_OTHERS[k], line)), None)


def schema_of(rtype: str) -> str:
    """The name of the Databento schema whose records have this `rtype`, which is a number or a name."""
    return _SCHEMAS.get(float(rtype), f"with rtype {rtype}") if is_number(rtype) else rtype.lower()


def in_currency(prices: np.ndarray) -> np.ndarray:
    """Databento's `(N, ...)` prices, which are in billionths unless they were asked for as decimals."""
    prices = np.where(prices > _NO_RAW_PRICE, np.nan, prices)
    known = prices[prices > 0]
    is_raw = len(known) and np.median(known) >= _LEAST_RAW_PRICE and not (known % 1).any()
    return prices / 1e9 if is_raw else prices


def of_numbers(cells: list[str]) -> tuple[str | None, list[str]]:
    """The LOBSTER layout that has this row, or None, and a name for each cell: "" if it is spare.

    Many files have six numbers a row or a multiple of four, so the values must make sense too.
    """
    numbers = [float(cell) for cell in takewhile(is_number, cells)]
    others = sum(map(bool, cells[len(numbers) :]))
    # Newer message files have a seventh column, which names the market participant.
    if len(numbers) == 6 and others <= 1:
        seconds, kind, *_, direction = numbers
        if 0 <= seconds <= 86_400 and kind in range(1, 8) and direction in (-1, 0, 1):
            return LOBSTER_MESSAGES, [*MESSAGE_COLUMNS, *[""] * (len(cells) - 6)]
    if numbers and len(numbers) % 4 == 0 and not others and all(map(float.is_integer, numbers)):
        ask, ask_size, bid, bid_size = numbers[:4]
        if 0 < bid <= ask < 10 * bid or NO_PRICE in (ask, -bid) or 0 in (ask_size, bid_size):
            return LOBSTER_BOOK, book_columns(len(numbers) // 4) + [""] * (len(cells) - len(numbers))
    return None, []


def book_columns(levels: int) -> list[str]:
    """The columns of a LOBSTER orderbook file, in its order."""
    return [f"{name} {level + 1}" for level in range(levels) for name in _LEVEL_COLUMNS]


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None
