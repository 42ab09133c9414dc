"""Order-level matching for N books at once. Every change to a book touches exactly one order.

A book is a row of orders, oldest first, so that an order's place is its time priority. Removing one
shifts the younger ones down.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from sekai._tensors.kernels import along_envs
from sekai._tensors.portable import Portable

BID, ASK = 1, -1
BACKGROUND, TRADER = -1, 0
_OWNER_BITS = 7


class Book(NamedTuple):
    """Integers, [N] unless noted."""

    keys: Tensor  # [N, C] side * price, shifted left to make room for a place; 0 for no order
    claims: Tensor  # [N, C] the size, with the owner plus 1 in the low bits
    orders: Tensor  # how many rest
    best: tuple[Tensor, Tensor]  # the highest rank (key minus place) among the bids, and among the asks
    quotes: tuple[Tensor, Tensor]  # the places of the trader's bid and ask; -1 for none
    last_price: Tensor
    trade_prices: Tensor  # [N, T] the last trades, newest last, signed by the taker's side; 0 for none
    trade_sizes: Tensor  # [N, T]
    inventory: Tensor  # the trader's, in lots
    cash: Tensor  # int64, in ticks
    fills: Tensor


class Top(NamedTuple):
    """The first order in line on one side; each [N]."""

    exists: Tensor
    price: Tensor
    place: Tensor


class Addition(NamedTuple):
    """A limit order for the books where `side` is not 0; each [N]. It must not cross."""

    side: Tensor
    price: Tensor
    size: Tensor | int


class Matcher(Portable):
    """The pure functions of books that hold up to `capacity` orders, priced up to `highest_price`."""

    def __init__(self, capacity: int, highest_price: int) -> None:
        self.capacity, self.shift = capacity, capacity.bit_length()
        self.dtype = torch.int32 if highest_price << self.shift < 2**30 else torch.int64
        self.nobody = torch.iinfo(self.dtype).min // 2  # the rank of an empty side
        self.highest_price = -self.nobody >> self.shift

    def filled(self, signed_prices: Tensor, sizes: Tensor, last_price: int, max_trades: int) -> Book:
        """Books of background orders: `signed_prices` [K], oldest first, with `sizes` [N, K]."""
        sizes, room = sizes.to(self.dtype), (0, self.capacity - sizes.shape[1])
        keys = pad((signed_prices.to(self.dtype) << self.shift).expand_as(sizes), room)
        zero, trades = sizes.new_zeros(len(sizes)), sizes.new_zeros(len(sizes), max_trades)
        return Book(
            *(
                keys,
                pad(sizes << _OWNER_BITS, room),
                zero + sizes.shape[1],
                self._best(keys),
                (zero - 1, zero - 1),
            ),
            *(zero + last_price, trades, trades, zero, zero.long(), zero),
        )

    def tops(self, book: Book, *, without_trader: bool = False) -> tuple[Top, Top]:
        """The best bid and the best ask."""
        best = book.best
        if without_trader:
            best = self._best(torch.where(owner_of(book.claims) == TRADER, 0, book.keys))
        bid, ask = best
        bid_place, ask_place = (-rank & ((1 << self.shift) - 1) for rank in best)
        return (
            Top(bid > 0, (bid + bid_place) >> self.shift, bid_place),
            Top(ask > self.nobody, -(ask + ask_place) >> self.shift, ask_place),
        )

    def signed_price(self, book: Book, place: Tensor) -> Tensor:
        """[N] of the order at `place`, positive for a bid."""
        return self._at(book.keys, place) >> self.shift

    def nth_background(self, book: Book, n: Tensor) -> Tensor:
        """[N] the place of the background order that has `n` older ones."""
        first, second = (torch.where(place < 0, self.capacity, place) for place in book.quotes)
        place = torch.where(n >= torch.minimum(first, second), n + 1, n)
        return torch.where(place >= torch.maximum(first, second), place + 1, place)

    def apply(
        self, book: Book, place: Tensor, wanted: Tensor, cancels: Tensor, new: Addition, actor: int
    ) -> tuple[Book, Tensor, Tensor]:
        """In each book, `actor` does at most one thing: take, cancel, or add `new`.

        The order at `place` is taken for up to `wanted` lots (positive to buy, 0 for none), or cancelled
        where `cancels`. Returns the books, the signed lots traded, and the side that lost an order, or 0.
        """
        key, claim = self._at(book.keys, place), self._at(book.claims, place)
        resting, price = claim >> _OWNER_BITS, key.abs() >> self.shift
        size = along_envs(torch.minimum(resting, wanted.abs()))
        traded, adds = size * wanted.sign(), new.side != 0
        removes = cancels | ((size > 0) & (size == resting))

        gap = along_envs(torch.where(removes, place, self.capacity))
        written = along_envs(torch.where(adds, book.orders, place))
        key_written = torch.where(adds, (new.side * new.price) << self.shift, key)
        claim_written = torch.where(
            adds, (new.size << _OWNER_BITS) + (actor + 1), claim - (size << _OWNER_BITS)
        )
        keys = _edited(book.keys, gap, written, key_written)
        quotes = [torch.where(at == gap, -1, torch.where(at > gap, at - 1, at)) for at in book.quotes]
        if actor == TRADER:
            quotes = [
                torch.where(new.side == side, written, at)
                for side, at in zip((BID, ASK), quotes, strict=True)
            ]

        bought = traded if actor == TRADER else torch.where(owner_of(claim) == TRADER, -traded, 0)
        after = Book(
            keys=keys,
            claims=_edited(book.claims, gap, written, claim_written),
            orders=book.orders + new.side.abs() - removes.to(size.dtype),
            best=self._best(keys),
            quotes=(quotes[0], quotes[1]),
            last_price=torch.where(size > 0, price, book.last_price),
            trade_prices=_appended(book.trade_prices, size, price * wanted.sign()),
            trade_sizes=_appended(book.trade_sizes, size, size),
            inventory=book.inventory + bought,
            cash=book.cash - bought.long() * price,
            fills=book.fills + bought.sign().abs(),
        )
        return after, traded, torch.where(removes, key.sign(), 0)

    def passive(self, tops: tuple[Top, Top], side: Tensor, price: Tensor, size: Tensor | int) -> Addition:
        """The order nearest `price` that neither crosses nor goes below one tick, if there is one."""
        bid, ask = tops
        as_bid = torch.where(ask.exists, torch.minimum(price, ask.price - 1), price).clamp(min=1)
        as_ask = torch.where(bid.exists, torch.maximum(price, bid.price + 1), price).clamp(min=1)
        blocked = (side == BID) & ask.exists & (ask.price <= 1)
        return Addition(torch.where(blocked, 0, side), torch.where(side == BID, as_bid, as_ask), size)

    def depth(self, book: Book, side: int, levels: int) -> list[tuple[Tensor, Tensor]]:
        """(price, volume), each [N], of the best occupied levels; both 0 where there are fewer."""
        keys, sizes = torch.where(book.keys * side > 0, book.keys, self.nobody), book.claims >> _OWNER_BITS
        found, bound = [], torch.full_like(book.orders, -self.nobody)
        for _ in range(levels):
            bound = torch.where(keys < bound[:, None], keys, self.nobody).amax(1)
            volume = torch.where(book.keys == bound[:, None], sizes, 0).sum(1)
            found.append((torch.where(bound > self.nobody, bound.abs() >> self.shift, 0), volume))
        return found

    def queue_ahead(self, book: Book, place: Tensor) -> Tensor:
        """[N] the volume that is older than the order at `place`, at its price; 0 where `place` is -1."""
        ahead = (book.keys == self._at(book.keys, place)[:, None]) & (_places(book.keys) < place[:, None])
        return torch.where(ahead, book.claims >> _OWNER_BITS, 0).sum(1)

    def _best(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        # A better price has the higher key on both sides, and of equal keys the older has the higher rank.
        ranks = keys - _places(keys)
        return ranks.amax(1), torch.where(keys < 0, ranks, self.nobody).amax(1)

    def _at(self, values: Tensor, place: Tensor) -> Tensor:
        return along_envs(values.gather(1, place.clamp(0, self.capacity - 1).long()[:, None])[:, 0])


def owner_of(claims: Tensor) -> Tensor:
    """-1 for the background, and a trader's number otherwise."""
    return (claims & ((1 << _OWNER_BITS) - 1)) - 1


def _places(row: Tensor) -> Tensor:
    return torch.arange(row.shape[1], dtype=row.dtype, device=row.device)


def _edited(row: Tensor, gap: Tensor, written: Tensor, value: Tensor) -> Tensor:
    """`row` [N, C] with `value` at `written`, and closed up over `gap`."""
    places = _places(row)
    kept = torch.where(places == written[:, None], along_envs(value)[:, None], row)
    return along_envs(torch.where(places >= gap[:, None], _moved_down(row), kept))


def _appended(row: Tensor, size: Tensor, value: Tensor) -> Tensor:
    """`row` [N, T] with `value` pushed in at the end, in the books whose `size` is not 0."""
    pushed = torch.where(_places(row) == row.shape[1] - 1, along_envs(value)[:, None], _moved_down(row))
    return along_envs(torch.where(size[:, None] > 0, pushed, row))


def _moved_down(row: Tensor) -> Tensor:
    return pad(row.T[1:], (0, 0, 0, 1)).T
