"""The exact order book, its background flow, and the session in which traders meet them."""

from sekai.finance._book.exact._flow import ZeroIntelligenceFlow
from sekai.finance._book.exact._matching import OrderBook
from sekai.finance._book.exact._records import Fill, Order, Side

__all__ = ["Fill", "Order", "OrderBook", "Side", "ZeroIntelligenceFlow"]
