"""What the trader does to tensor books at a decision, and what it sees of them."""

import torch
from torch import Tensor

from sekai._tensors.portable import Portable
from sekai.finance._book.batched.book import ASK, BID, TRADER, Addition, Book, Matcher
from sekai.spaces._padding import pad


class Trader(Portable):
    """`touch` is the last bid and ask [N] that a book had together."""

    def __init__(self, matcher: Matcher, order_size: int, max_inventory: int, levels: int) -> None:
        self.matcher, self.order_size, self.max_inventory, self.levels = (
            matcher,
            order_size,
            max_inventory,
            levels,
        )

    def has_room(self, book: Book, side: int) -> Tensor:
        """[N] bool: whether a whole order on `side` keeps the inventory within its limit."""
        return side * book.inventory + self.order_size <= self.max_inventory

    def take(self, book: Book, wanted: Tensor) -> tuple[Book, Tensor]:
        """One fill of a market order for `wanted` [N] signed lots, and what is then left to take."""
        bid, ask = self.matcher.tops(book, without_trader=True)
        wanted = torch.where(((wanted > 0) & ask.exists) | ((wanted < 0) & bid.exists), wanted, 0)
        zero, place = torch.zeros_like(wanted), torch.where(wanted > 0, ask.place, bid.place)
        book, traded, _ = self.matcher.apply(
            book, place, wanted, zero > 0, Addition(zero, zero, zero), TRADER
        )
        return book, wanted - traded

    def quote(self, book: Book, bid_level: Tensor, ask_level: Tensor, touch: tuple[Tensor, Tensor]) -> Book:
        """Keep, move or cancel the bid and then the ask. A level [N] of 0 means no quote."""
        matcher, zero = self.matcher, torch.zeros_like(book.orders)
        others = matcher.tops(book, without_trader=True)
        for index, (side, level) in enumerate(((BID, bid_level), (ASK, ask_level))):
            level, place, other = (
                torch.where(self.has_room(book, side), level, 0),
                book.quotes[index],
                others[index],
            )
            target = torch.where(other.exists, other.price, touch[index]) - side * (level - 1)
            resting = matcher.signed_price(book, place)
            leads = ~other.exists | (resting >= side * other.price)
            stays = (place >= 0) & (level > 0) & ((resting == side * target) | ((level == 1) & leads))
            book = matcher.apply(
                book, place, zero, (place >= 0) & ~stays, Addition(zero, zero, zero), TRADER
            )[0]
            sides = torch.where((level > 0) & ~stays, zero + side, 0)
            new = matcher.passive(matcher.tops(book), sides, target, zero + self.order_size)
            book = matcher.apply(book, zero, zero, zero > 0, new, TRADER)[0]
        return book

    def see(
        self, book: Book, doubled_mid: Tensor, time_left: Tensor
    ) -> dict[str, Tensor | dict[str, Tensor]]:
        """The observation, in the dtype of `time_left` [N], the fraction of the session that remains."""
        dtype, matcher = time_left.dtype, self.matcher

        def from_mid(price: Tensor, mid: Tensor = doubled_mid) -> Tensor:
            return torch.where(price > 0, 2 * price - mid, 0).to(dtype) / 2

        levels = zip(*(matcher.depth(book, side, self.levels) for side in (BID, ASK)), strict=True)
        depth = [
            x for level in levels for price, volume in level for x in (from_mid(price), volume.to(dtype))
        ]

        signed, size = book.trade_prices, book.trade_prices.shape[1]
        rows = [
            from_mid(signed.abs(), doubled_mid[:, None]),
            book.trade_sizes.to(dtype),
            signed.sign().to(dtype),
        ]
        traded = signed != 0
        slots = torch.arange(size, device=signed.device) - (size - traded.sum(1, keepdim=True))
        trades, occupied = pad(torch.stack(rows, 2), slots.clamp(min=-1), size, 0.0)

        agent = [
            book.inventory.to(dtype) / self.max_inventory,
            time_left,
            *((place >= 0).to(dtype) for place in book.quotes),
        ]
        agent += [matcher.queue_ahead(book, place).to(dtype) for place in book.quotes]
        return {
            "book": torch.stack(depth, 1).unflatten(1, (self.levels, 4)),
            "trades": {"values": trades, "mask": occupied},
            "agent": torch.stack(agent, 1),
        }
