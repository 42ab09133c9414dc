"""Order flow that a release saved keeps opening, and keeps the fingerprint that snapshots hold."""

from pathlib import Path

import pytest

from sekai.finance import BookData
from sekai.finance._book.recorded import storage
from sekai.utils._fingerprint import fingerprint
from tests.finance.order_flow_files import ASK, depth, events, spans

BOOKS = Path(__file__).parent / "books"


@pytest.mark.parametrize("version", range(1, storage.FORMAT + 1))
def test_a_saved_day_opens(version):
    """For a new format, load the day of the format before and save it in a new folder."""
    data = BookData.load(BOOKS / f"format_{version}" / "day.npz")
    assert (data.symbol, data.tick_size, data.lot_size) == ("ABC", 0.01, 1)
    assert depth(data, "2021-03-04 05:01:43Z") == [[1999, 1998], [15, 40], [2001, 2003], [20, 60]]
    assert events(data)[3] == (103, "fill", ASK, 2001, 10, 100)
    assert (spans(data._recording.sessions), spans(data._recording.halts)) == ([(100, 120)], [(110, 120)])
    assert fingerprint(data) == "BookData(content='a235950aa315eb7b', lot_size=1.0, tick_size=0.01)"


def test_the_moves_of_format_2_open():
    data = BookData.load(BOOKS / "format_2" / "move.npz")
    assert events(data, after=2) == [(3, "remove", ASK, 41, 8, 2), (3, "move", ASK, 42, 6, 3)]
