"""A missing extra is named, and installed from the source folder."""

import sys

import pandas as pd
import pytest

import sekai
from sekai.cli import main


@pytest.fixture
def without(monkeypatch):
    def without(package):
        for name in [package, *(name for name in sys.modules if name.startswith(f"{package}."))]:
            monkeypatch.setitem(sys.modules, name, None)

    return without


@pytest.mark.parametrize(("package", "file"), [("pyarrow", "prices.parquet"), ("openpyxl", "prices.xlsx")])
def test_files(package, file, without, tmp_path):
    pytest.importorskip(package)
    table = pd.DataFrame({"close": [1.0, 2.0]})
    (table.to_parquet if package == "pyarrow" else table.to_excel)(tmp_path / file)
    without(package)
    with pytest.raises(ImportError, match=r"pip install '\.\[files\]'"):
        sekai.finance.read_prices(tmp_path / file)


def test_plots(without, capsys):
    without("matplotlib")
    with pytest.raises(ImportError, match=r"pip install '\.\[plots\]'"):
        sekai.compat.to_gymnasium(sekai.make("Trading-v0"), render_mode="rgb_array")
    assert main(["evaluate", "Trading-v0", "--plot", "out.png"]) == 2
    assert "pip install '.[plots]'" in capsys.readouterr().err
