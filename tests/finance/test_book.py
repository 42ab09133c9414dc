"""OrderBook, against a plain list of orders, and the background flow, on tapes written by hand."""

import numpy as np
import pytest
from pytest import approx

from sekai.finance import Fill, Order, OrderBook, Side, ZeroIntelligenceFlow

BID, ASK = Side.BID, Side.ASK


class ListBook:
    """Every order in one list, sorted afresh for each match."""

    def __init__(self):
        self.orders, self.last_id = [], 0

    def submit(self, side, price, quantity, owner, time):
        self.last_id += 1
        fills = []
        for maker in sorted(self.orders, key=lambda order: (side * order.price, order.order_id)):
            if quantity and maker.side != side and (price is None or side * maker.price <= side * price):
                lots = min(quantity, maker.quantity)
                fills.append(
                    Fill(maker.price, lots, maker.order_id, self.last_id, maker.owner, owner, side, time)
                )
                self.resize(maker, maker.quantity - lots)
                quantity -= lots
        if price is not None and quantity:
            self.orders.append(Order(self.last_id, side, price, quantity, owner, time))
        return (self.last_id if price is None or quantity else None), fills

    def resize(self, order, quantity):
        index = self.orders.index(order)
        self.orders[index : index + 1] = [order._replace(quantity=quantity)] if quantity else []

    def at(self, side, price):
        return [order for order in self.orders if (order.side, order.price) == (side, price)]


def test_a_partly_filled_order_keeps_its_place():
    book = OrderBook()
    x, y = (book.limit(ASK, 100, 4, owner)[0] for owner in (7, 8))
    book.market(BID, 1)
    assert book.market(BID, 4) == (4, [Fill(100, 3, x, 4, 7, -1, BID, 0), Fill(100, 1, y, 4, 8, -1, BID, 0)])
    assert (book.get(x), book.get(y).quantity, book.last_price) == (None, 3, 100)


@pytest.mark.parametrize("seed", range(3))
def test_the_book_agrees_with_a_sorted_list(seed):
    rng, book, plain = np.random.default_rng(seed), OrderBook(), ListBook()
    for time in range(500):
        book.time = time
        side, (price, quantity, owner) = Side(rng.choice([1, -1])), rng.integers([1, 1, -1], [9, 7, 2])
        kind = rng.integers(10) if plain.orders else 0
        if kind < 7:
            assert book.limit(side, price, quantity, owner) == plain.submit(
                side, price, quantity, owner, time
            )
        elif kind == 7:
            assert book.market(side, quantity, owner) == plain.submit(side, None, quantity, owner, time)
        else:
            order = plain.orders[rng.integers(len(plain.orders))]
            left = rng.integers(order.quantity)
            assert book.reduce(order.order_id, left) if left else book.cancel(order.order_id)
            plain.resize(order, left)

        assert len(book) == len(plain.orders)
        assert book.orders_of(owner) == [order for order in plain.orders if order.owner == owner]
        assert book.n_orders_of(owner) == len(book.orders_of(owner))
        assert book.volume_at(side, price) == sum(order.quantity for order in plain.at(side, price))
        for order in plain.orders:
            queue = plain.at(order.side, order.price)
            assert book.queue_ahead(order.order_id) == sum(o.quantity for o in queue[: queue.index(order)])
        depth = []
        for side in Side:
            prices = sorted({o.price for o in plain.orders if o.side == side}, reverse=side == BID)
            assert book.n_levels(side) == len(prices)
            prices = [*prices, 0, 0, 0][:3]
            depth += [prices, [sum(o.quantity for o in plain.at(side, price)) for price in prices]]
        assert [column.tolist() for column in book.depth(3)] == depth
        bid, ask = depth[0][0] or None, depth[2][0] or None
        assert (book.best_bid(), book.best_ask()) == (bid, ask)
        assert (book.mid(), book.spread()) == (((bid + ask) / 2, ask - bid) if bid and ask else (None, None))
        assert not (bid and ask) or bid < ask


def test_absent_orders_and_a_cleared_book():
    book = OrderBook()
    book.limit(BID, 5, 2)
    book.market(ASK, 1)
    book.time = 3.0
    book.clear()
    assert (len(book), book.time, book.last_price) == (0, 0, None)
    assert (book.cancel(1), book.reduce(1, 1), book.get(1)) == (False, False, None)
    with pytest.raises(KeyError):
        book.queue_ahead(1)
    assert book.limit(BID, 5, 1) == (1, [])


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("side", lambda book: book.limit(0, 5, 1)),
        ("price", lambda book: book.limit(ASK, 0, 1)),
        ("price", lambda book: book.limit(ASK, 4.5, 1)),
        ("quantity", lambda book: book.market(ASK, 0)),
        ("owner", lambda book: book.market(ASK, 1, "me")),
        ("quantity", lambda book: book.reduce(1, 3)),
        ("quantity", lambda book: book.reduce(1, 0)),
        ("levels", lambda book: book.depth(10**12)),
        ("cross", lambda book: ZeroIntelligenceFlow().initialise(book, np.random.default_rng(0), mid=3)),
        ("until", lambda book: ZeroIntelligenceFlow().advance(book, np.random.default_rng(0), -1.0)),
        ("until", lambda book: ZeroIntelligenceFlow().advance(book, np.random.default_rng(0), np.nan)),
        ("until", lambda book: ZeroIntelligenceFlow().advance(book, np.random.default_rng(0), 1e14)),
    ],
)
def test_a_bad_argument_changes_nothing(name, call):
    book = OrderBook()
    book.limit(BID, 5, 3)
    with pytest.raises(ValueError, match=name):
        call(book)
    assert (book.orders_of(-1), book.time) == ([Order(1, BID, 5, 3, -1, 0)], 0)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("limit_rate", 0),
        ("limit_rate", 1e7),
        ("market_rate", -1),
        ("cancel_rate", np.nan),
        ("max_offset", 2.5),
        ("max_offset", 10**5),
        ("offset_decay", np.inf),
        ("mean_size", 0.5),
    ],
)
def test_bad_flows_are_refused(name, value):
    with pytest.raises(ValueError, match=name):
        ZeroIntelligenceFlow(**{name: value})


@pytest.mark.parametrize(("mid", "lowest", "orders"), [(100, 90, 60), (3, 1, 36)])
def test_the_first_orders_surround_the_mid(mid, lowest, orders):
    book = OrderBook()
    ZeroIntelligenceFlow().initialise(book, np.random.default_rng(0), mid=mid)
    assert (len(book), book.mid(), book.spread(), book.last_price) == (orders, mid, 2, mid)
    assert {order.price for order in book.orders_of(-1)} == set(range(lowest, mid + 11)) - {mid}


def test_the_tape_has_the_stated_distributions():
    tape = ZeroIntelligenceFlow(max_offset=3, offset_decay=1, mean_size=5)._tape(np.random.default_rng(0))
    events = np.array([next(tape) for _ in range(20_000)])
    weights = np.exp(-np.arange(1.0, 4))
    assert np.bincount(events[:, 3].astype(int)) / 20_000 == approx([0, *weights / weights.sum()], abs=0.01)
    assert np.delete(events.mean(0), 3) == approx([1, 0.5, 0, 5, 0.5], abs=0.04)
    assert np.delete(events.var(0), 3) == approx([1, 1 / 12, 1, 4, 1 / 12], rel=0.06)
    assert np.corrcoef(events.T) == approx(np.eye(6), abs=0.03)


LIMIT, MARKET, CANCEL = 0.0, 0.5, 0.999  # at unit rates, with up to three background orders


def replay(orders, *events):
    """The (side, price, quantity) of the background orders after `events`: kind, side, offset, size, pick."""
    book, flow = OrderBook(), ZeroIntelligenceFlow(1, 1, 1)
    for order in orders:
        book.limit(*order)
    flow._tape = lambda rng: iter([*((0.1, *event) for event in events), (1e9, LIMIT, 1, 1, 1, 0)])
    flow.advance(book, None, 5)
    assert book.time == 5
    return [order[1:4] for order in book.orders_of(-1)]


def test_limit_orders_are_placed_from_the_opposite_best_price():
    behind = [(BID, 8, 1), (ASK, 17, 1)]
    quotes = [*behind, (BID, 10, 1, 0), (ASK, 15, 1, 0)]
    events = (LIMIT, 1, 2, 3, 0), (LIMIT, -1, 1, 4, 0), (LIMIT, 1, 20, 5, 0)
    assert replay(quotes, *events) == [*behind, (BID, 13, 3), (ASK, 14, 4), (BID, 1, 5)]
    assert replay([(ASK, 1, 1)], *[(LIMIT, 1, 1, 1, 0)] * 2) == [(ASK, 1, 1)]


def test_cancels_pick_background_orders_by_age():
    orders = [(BID, 9, 1, 0), (BID, 8, 1), (ASK, 11, 1), (ASK, 12, 1)]
    assert replay(orders, (CANCEL, 1, 1, 1, 0.5)) == [(BID, 8, 1), (ASK, 12, 1)]


def test_an_emptied_side_is_refilled_from_the_next_event():
    orders, refill = [(BID, 9, 1), (ASK, 11, 1)], (CANCEL, 1, 4, 6, 0)
    assert replay(orders, (MARKET, 1, 1, 5, 0), refill) == [(BID, 9, 1), (ASK, 13, 6)]
    assert replay(orders, (CANCEL, -1, 1, 1, 0), refill) == [(ASK, 11, 1), (BID, 7, 6)]
    assert replay(orders[:1], refill) == [(BID, 9, 1), (ASK, 13, 6)]


def test_a_side_with_only_a_traders_quote_is_empty_to_the_flow():
    orders, refill = [(BID, 9, 1), (ASK, 11, 1), (ASK, 500, 9, 0)], (CANCEL, 1, 4, 6, 0)
    # The market order stops short of 500, and the next bid counts from the refill.
    after = replay(orders, (MARKET, 1, 1, 5, 0), refill, (LIMIT, 1, 1, 2, 0))
    assert after == [(BID, 9, 1), (ASK, 13, 6), (BID, 12, 2)]


def test_two_traders_who_sweep_both_sides_cannot_name_the_next_price():
    orders = [(BID, 9, 1), (ASK, 11, 1), (ASK, 500, 1, 0), (ASK, 9, 1, 0), (BID, 500, 2, 1)]
    assert replay(orders, (CANCEL, 1, 1, 1, 0), (CANCEL, 1, 2, 1, 0)) == [(BID, 10, 1), (ASK, 12, 1)]
