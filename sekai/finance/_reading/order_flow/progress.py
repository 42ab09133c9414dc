"""How far a read has come: a bar for the user, and the limit on messages."""

from functools import partial

from tqdm.auto import tqdm

from sekai.finance._book.recorded import building
from sekai.finance._reading.order_flow import layouts
from sekai.utils import _checks as check

_SILENT_SECONDS = 2.0


class Progress:
    """One bar at a time, which appears only once its stage has taken a while."""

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
