"""The books of a snapshot of format 1, which packed each order into two numbers."""

from collections.abc import Mapping

import torch
from torch import Tensor

from sekai.finance._book.accounts import Account
from sekai.finance._book.batched import traders
from sekai.finance._book.batched.matcher import Orders
from sekai.finance._book.batched.state import Books, View

_OWNER_BITS = 7


def unpacked(tensors: Mapping[str, Tensor], levels: int) -> tuple[Books, View, Account]:
    """From the market's tensors, by their names in that format."""
    keys, claims = tensors["book/keys"].long(), tensors["book/claims"].long()
    owners = torch.where(keys != 0, claims % 2**_OWNER_BITS - 1, 0)
    orders = Orders(keys >> keys.shape[1].bit_length(), claims >> _OWNER_BITS, owners)

    # Trades had their empty rows first, and the taker's side as the sign of the price.
    signed, sizes = tensors["book/trade_prices"].long(), tensors["book/trade_sizes"].long()
    empty_last = (signed == 0).long().argsort(dim=1, stable=True)
    trades = torch.stack([signed.abs(), sizes, signed.sign()], 2).take_along_dim(empty_last[:, :, None], 1)

    touch = torch.stack([tensors["touch/0"], tensors["touch/1"]], 1).long()
    inventory, cash = (tensors[f"book/{name}"].long()[:, None] for name in ("inventory", "cash"))
    books = Books(orders, tensors["book/last_price"].long(), touch, trades)
    return books, traders.view(orders, 1, levels), Account(inventory, cash, torch.zeros_like(cash).double())
