"""Price files: a source gives sheets, each sheet gives a panel, and the panels are joined on time."""

from sekai.finance._data.reading._read import read_prices

__all__ = ["read_prices"]
