"""Made-up order-level messages, and the recording that reading them gives."""

import functools
import random
import tempfile
from pathlib import Path

import pandas as pd

from sekai.finance import read_book
from tests.reference.replay import SECOND, Message

OPEN = pd.Timestamp("2024-03-05 10:00:00").value


def at(seconds):
    """The time that many seconds after the open."""
    return pd.Timestamp(OPEN + round(seconds * SECOND))


def records(messages, symbol="MADE"):
    """The messages in Databento's layout."""
    rows = [
        {
            "ts_recv": time,
            "ts_event": time,
            "action": action,
            "side": "NBA"[side],
            "price": f"{price / 100:.9f}",
        }
        | {"size": size, "order_id": order_id, "flags": 0, "symbol": symbol}
        for time, action, side, price, size, order_id in messages
    ]
    return pd.DataFrame(rows)


def recording(messages, **options):
    """The messages as `read_book` reads them from a file."""
    with tempfile.TemporaryDirectory() as folder:
        records(messages).to_csv(Path(folder) / "made_up.csv", index=False)
        return read_book(Path(folder) / "made_up.csv", **{"tick_size": 0.01, "lot_size": 1} | options)


def scripted(*messages, until=10):
    """Ten lots bid at 99 (order 1) and 97, ten offered at 101 (order 3) and 103, and then `messages`.

    Their times are in seconds after the open.
    """
    first = [(1, 99), (1, 97), (-1, 101), (-1, 103)]
    listed = [(0, "A", side, price, 10, number) for number, (side, price) in enumerate(first, 1)]
    listed += [*messages, (until, "A", 1, 50, 1, 999)]
    return recording([Message(at(seconds).value, *rest) for seconds, *rest in listed])


@functools.cache
def random_messages(seed, seconds=60, first=OPEN):
    """A small, lively book with every kind of message. Some fall exactly on a decision or an arrival."""
    rng, orders, messages, time, ids = random.Random(seed), {}, [], first, iter(range(1, 10**9))

    def send(*message):
        messages.append(Message(time, *message))

    def queue(side):
        return sorted(
            (key for key in orders if orders[key][0] == side), key=lambda key: -side * orders[key][1]
        )

    def new_price(side):
        return orders[queue(-side)[0]][1] - side * rng.randint(1, 6) if queue(-side) else 1000 - side

    def add(side):
        order_id = next(ids)
        orders[order_id] = [side, new_price(side), rng.randint(1, 9)]
        send("A", *orders[order_id], order_id)

    def cancel(order_id, lots):
        send("C", *orders[order_id][:2], lots, order_id)
        orders[order_id][2] -= lots
        if not orders[order_id][2]:
            del orders[order_id]

    def modify(order_id):
        side, price, size = orders[order_id]
        changed = [side, rng.choice([price, price, new_price(side)]), rng.randint(1, 9)]
        if changed[1] != price or changed[2] > size:
            del orders[order_id]  # so that it goes to the back
        orders[order_id] = changed
        send("M", *changed, order_id)

    def trade(side):
        for order_id in queue(side)[: rng.randint(1, 3)]:
            _, price, size = orders[order_id]
            aggressor, lots = next(ids), rng.choice([size, size, rng.randint(1, size)])
            style = rng.choice(["plain", "aggressor's fill", "implied", "no fills", "iceberg"])
            send("T", 0 if style == "implied" else -side, price, lots, aggressor)
            if style == "aggressor's fill":
                send("F", -side, price, lots, aggressor)
            if style != "no fills":
                send("F", 0 if style == "implied" else side, price, lots, order_id)
            if style == "iceberg" and lots == size:
                del orders[order_id]  # so that it goes to the back
                orders[order_id] = [side, price, rng.randint(1, size)]
                send("M", *orders[order_id], order_id)
                break
            if lots < size:
                orders[order_id][2] -= lots
                send("M", *orders[order_id], order_id)
                break
            cancel(order_id, lots)

    for side in (1, -1) * 8:
        add(side)
    while time < first + seconds * SECOND:
        time += rng.randint(1, SECOND // 8)
        time += -time % (SECOND // 4) if rng.random() < 0.1 else 0
        side, kind = rng.choice((1, -1)), rng.random()
        if kind < 0.4 or len(queue(side)) < 5:
            add(side)
        elif kind < 0.6:
            order_id = rng.choice(queue(side))
            cancel(order_id, rng.choice([1, orders[order_id][2]]))
        elif kind < 0.75:
            modify(rng.choice(queue(side)))
        elif kind < 0.92:
            trade(side)
        else:
            send("T", 0, orders[queue(side)[0]][1] - side * rng.choice([0, 0.5, 1]), rng.randint(1, 4), 0)
    return tuple(messages)
