"""Made-up order flow in the vendors' layouts, and a plain view of what was read from it."""

import pandas as pd

from sekai.finance._book.recorded.recording import ADD, FILL, HIDDEN, MOVE, REMOVE, UNKNOWN

SECOND = 10**9
DATE = "2021-03-04"
MIDNIGHT = pd.Timestamp(DATE).value
KINDS = {ADD: "add", REMOVE: "remove", FILL: "fill", HIDDEN: "hidden", MOVE: "move"}
BID, ASK = 1, -1

# seconds, type, order id, size, price, direction
MESSAGES = [
    (100, 1, 11, 30, 200100, -1),
    (101, 1, 12, 20, 199900, 1),
    (102, 2, 12, 5, 199900, 1),
    (103, 4, 11, 10, 200100, -1),
    (104, 5, 0, 7, 200050, 1),
    (105, 3, 5, 40, 199800, 1),
    (106, 6, -1, 500, 200000, -1),
]
# ask price, ask size, bid price, bid size, for two levels
BOOK = [
    (200100, 30, 199800, 40, 200300, 60, -9999999999, 0),
    (200100, 30, 199900, 20, 200300, 60, 199800, 40),
    (200100, 30, 199900, 15, 200300, 60, 199800, 40),
    (200100, 20, 199900, 15, 200300, 60, 199800, 40),
    (200100, 20, 199900, 15, 200300, 60, 199800, 40),
    (200100, 20, 199900, 15, 200300, 60, -9999999999, 0),
    (200100, 20, 199900, 15, 200300, 60, -9999999999, 0),
]
# seconds, action, side, price, size, order id, and perhaps flags
OPENING = [(1, "A", "B", 10.00, 5, 1), (2, "A", "A", 10.25, 8, 2)]


def seconds(time):
    return None if time == UNKNOWN else (int(time) - MIDNIGHT) / SECOND


def events(data, after=-1):
    """(seconds, kind, side, price, size, seconds of entry or None) of each event."""
    rows = zip(*(column.tolist() for column in data._recording.events), strict=True)
    listed = [(seconds(time), KINDS[kind], *rest, seconds(entered)) for time, kind, *rest, entered in rows]
    return [event for event in listed if event[0] > after]


def spans(stretches):
    return [tuple(map(seconds, pair)) for pair in stretches]


def depth(data, when, levels=2):
    return [side.tolist() for side in data.depth(when, levels)]


def write_rows(path, rows):
    path.write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    return path


def lobster(folder, messages=MESSAGES, book=BOOK, date=DATE, symbol="ABC", close=57600000):
    """The paths of the messages and of the book."""
    stem = f"{symbol}_{date}_0_{close}"
    return (
        write_rows(folder / f"{stem}_message_2.csv", messages),
        write_rows(folder / f"{stem}_orderbook_2.csv", book),
    )


def mbo(records, symbol="ABC"):
    """A DataFrame with integer times and decimal prices."""
    rows = [(MIDNIGHT + round(time * SECOND), *rest, 0)[:7] for time, *rest in records]
    columns = ["ts_recv", "action", "side", "price", "size", "order_id", "flags"]
    return pd.DataFrame(rows, columns=columns).assign(symbol=symbol)


def tardis(updates, trades):
    """From (seconds, is_snapshot, side, price, amount) and (seconds, side, price, amount)."""

    def frame(rows, columns):
        stamped = [
            ("venue", "ABC", *[MIDNIGHT // 1000 + round(time * 1e6)] * 2, *rest) for time, *rest in rows
        ]
        return pd.DataFrame(stamped, columns=["exchange", "symbol", "timestamp", "local_timestamp", *columns])

    return (
        frame(updates, ["is_snapshot", "side", "price", "amount"]),
        frame(trades, ["side", "price", "amount"]),
    )


def written(frame, path):
    frame.to_csv(path, index=False)
    return path
