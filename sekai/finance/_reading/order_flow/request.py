"""One call of `read_book`: its arguments, its progress, and the instrument that it reads."""

from collections.abc import Collection, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from tqdm.auto import tqdm

from sekai.finance._book.recorded import building
from sekai.finance._data._gaps import some
from sekai.finance._reading.order_flow import layouts
from sekai.finance._reading.order_flow.cells import Cells
from sekai.utils import _checks as check

_SILENT_SECONDS = 2.0


class Progress:
    """The limit on messages, and one bar at a time, which appears only once its stage has taken a while."""

    def __init__(self, is_shown: bool) -> None:
        self._new = partial(
            tqdm, unit_scale=True, delay=_SILENT_SECONDS, leave=False, disable=None if is_shown else True
        )
        self._bar = tqdm(disable=True)
        self._messages: dict[str, float] = {}

    def begin(self, stage: str, total: int, unit: str) -> None:
        self.close()
        self._bar = self._new(total=total, desc=stage, unit=unit)

    def advance(self, amount: int) -> None:
        self._bar.update(amount)

    def close(self) -> None:
        self._bar.close()

    def expect(self, title: str, layout: str | None, messages: float) -> None:
        """Take the latest estimate of one table's messages, and refuse if all tables hold too many.

        Estimates come from a file's size and the lines read so far, so the refusal need not wait for a count.
        """
        if layout != layouts.LOBSTER_BOOK:  # whose rows repeat the messages of its twin
            self._messages[title] = messages
        others = " and the other files" if len(self._messages) > 1 else ""
        what = f"the estimated length of {title}{others}"
        check.size(what, sum(self._messages.values()), building.MAX_MESSAGES, "messages")


class Request(NamedTuple):
    """The checked arguments of `read_book`."""

    tick_size: float | None
    lot_size: float | None
    levels: int
    symbol: str | None
    midnight: int | None  # of `date`, in nanoseconds
    accept_partial_book: bool
    title: str  # of the whole source
    progress: Progress


class OneInstrument:
    """Passes on the rows of the symbol that was asked for, or refuses a second one if none was."""

    def __init__(self, request: Request, venue_column: str) -> None:
        self._wanted, self._title, self._venue_column = request.symbol, request.title, venue_column
        self._seen: dict[str, None] = {}  # in order
        self._venue: str | None = None
        self.symbol = ""  # of the rows that were passed on

    def rows(self, blocks: Iterable[Cells]) -> Iterator[Cells]:
        for block in blocks:
            block = self._of_symbol(block)
            if self._venue_column in block.frame and len(block.frame):
                self._refuse_second_venue(block)
            yield block

    def refuse_no_rows(self) -> ValueError:
        """The error for a source in which nothing was found."""
        if self._wanted is None or not self._seen:
            return ValueError(f"{self._title} has no messages")
        return no_such_symbol(self._title, self._wanted, self._seen)

    def _of_symbol(self, block: Cells) -> Cells:
        # Databento's files may have numeric ids in place of symbols, or beside them.
        named = [block.words(column) for column in ("symbol", "instrument_id") if column in block.frame]
        named = [(indices, words) for indices, words in named if any(words)]
        if not named:
            return block
        indices, words = named[0]
        self._seen |= dict.fromkeys(filter(None, words))
        if self._wanted is not None:
            is_wanted = np.zeros(len(block.frame), bool)
            for indices, words in named:
                is_wanted |= np.array([word.lower() == self._wanted.lower() for word in words])[indices]
            self.symbol = self._wanted
            return block.take(is_wanted)
        self.symbol = next(iter(self._seen))
        is_other = np.array([word not in (self.symbol, "") for word in words])[indices]
        if is_other.any():
            raise several_symbols(block.origin.at(int(is_other.argmax())), self._seen)
        return block

    def _refuse_second_venue(self, block: Cells) -> None:
        indices, words = block.words(self._venue_column)
        self._venue = words[0] if self._venue is None else self._venue
        block.origin.refuse(
            (np.array(words) != self._venue)[indices],
            block.frame[self._venue_column],
            f"{self._venue_column} changes to {{}}, and two venues share no queue; keep the rows of one",
        )


def several_symbols(where: str, symbols: Collection[str]) -> ValueError:
    return ValueError(f"{where}: there are several symbols ({some(list(symbols))}); choose one with symbol=")


def no_such_symbol(title: str, wanted: str, symbols: Collection[str]) -> ValueError:
    return ValueError(f"{title} has no symbol {wanted!r}, only {some(list(symbols))}")


def of_one_symbol(symbols: list[str], request: Request) -> list[bool]:
    """Which files to read, given the symbol of each, or "" for one that does not say."""
    named = sorted(set(symbols) - {""})
    if request.symbol is None:
        if len(named) > 1:
            raise several_symbols(request.title, named)
        return [True] * len(symbols)
    chosen = [symbol.lower() in (request.symbol.lower(), "") for symbol in symbols]
    if not any(chosen):
        raise no_such_symbol(request.title, request.symbol, named)
    return chosen
