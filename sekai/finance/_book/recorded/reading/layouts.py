"""The tables that can be read, and how each is recognised."""

import re
from typing import Any

LOBSTER_MESSAGES = "LOBSTER messages"
LOBSTER_BOOK = "LOBSTER orderbook rows"
MBO = "Databento MBO records"
UPDATES = "depth updates"
TRADES = "trades"

MBO_COLUMNS = ("ts_recv", "action", "side", "price", "size", "order_id")
MESSAGE_COLUMNS = ("time", "type", "order id", "size", "price", "direction")
# Databento's, by the `rtype` of their records.
_SCHEMAS: dict[float, str] = {0: "trades", 1: "mbp-1 or tbbo", 10: "mbp-10", 18: "status", 19: "definition"}
_SCHEMAS |= {
    20: "imbalance",
    24: "statistics",
    32: "ohlcv-1s",
    33: "ohlcv-1m",
    34: "ohlcv-1h",
    35: "ohlcv-1d",
}
_SCHEMAS |= {160: "mbo", 177: "cmbp-1", 192: "cbbo-1s", 193: "cbbo-1m", 194: "tcbbo"}
_SCHEMAS |= {195: "bbo-1s", 196: "bbo-1m", 197: "tbbo"}
_LEVEL_COLUMNS = ("ask price", "ask size", "bid price", "bid size")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)

EXPECTED = (
    "LOBSTER's messages (6 numbers a row) and orderbook (4 a level); Databento's MBO "
    f"({', '.join(MBO_COLUMNS)}); or depth updates (timestamp, is_snapshot, side, price, amount) with trades "
    "(timestamp, side, price, amount)"
)


def of_header(cells: list[Any]) -> tuple[str | None, list[str]]:
    """The layout that has these column names, or None, and the names as the readers spell them."""
    names = [re.sub(r"[\s-]+", "_", str(cell).strip().lower()) for cell in cells]
    present = set(names)
    if present.issuperset(MBO_COLUMNS):
        return MBO, names
    if present >= {"side", "price", "amount"} and present & {"timestamp", "local_timestamp"}:
        return (UPDATES if "is_snapshot" in present else TRADES), names
    return None, names


def other_schema(names: list[str], first_row: list[Any]) -> str | None:
    """The name of a Databento table's schema, unless it is mbo. Some others have all of mbo's columns."""
    if not {"ts_recv", "ts_event"}.intersection(names):
        return None
    rtype = str(dict(zip(names, first_row, strict=False)).get("rtype", ""))
    if rtype and schema_of(rtype) != "mbo":
        return schema_of(rtype)
    if "bid_px_00" in names and not rtype:
        return "mbp-10" if "bid_px_01" in names else "mbp-1 or tbbo"
    return None


def schema_of(rtype: str) -> str:
    """The name of the Databento schema whose records have this `rtype`, which is a number or a name."""
    return _SCHEMAS.get(float(rtype), f"with rtype {rtype}") if is_number(rtype) else rtype.lower()


def of_numbers(cells: list[str]) -> tuple[str | None, list[str]]:
    """The layout without a header that has this row, or None, and a name for each cell: "" if it is spare."""
    width = max((place + 1 for place, cell in enumerate(cells) if cell), default=0)
    # Newer message files have a seventh column, which names the market participant.
    has_six_numbers = width == 6 or (width == 7 and not is_number(cells[6]))
    if has_six_numbers and all(map(is_number, cells[:2])) and sum(map(is_number, cells)) >= 5:
        layout, names = LOBSTER_MESSAGES, list(MESSAGE_COLUMNS)
    elif width and width % 4 == 0 and sum(map(is_number, cells)) >= max(width - 1, 4):
        layout, names = LOBSTER_BOOK, book_columns(width // 4)
    else:
        return None, []
    return layout, names + [""] * (len(cells) - len(names))


def book_columns(levels: int) -> list[str]:
    """The columns of a LOBSTER orderbook file, in its order."""
    return [f"{name} {level + 1}" for level in range(levels) for name in _LEVEL_COLUMNS]


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None
