"""The market of docs/new_market.md, defined here so that it can be pickled."""

from tests.pages import ROOT, blocks

ID = "demo/Spread-v0"
_PAGE = ROOT / "docs" / "new_market.md"
SOURCE = blocks(_PAGE, "python")[0]
exec(compile(SOURCE, _PAGE, "exec"))
