"""What a market that holds weights shows beside the returns: features, and market-wide series."""

import math
from typing import Any

from torch import Tensor

from sekai.finance._prices._feeds import Feed
from sekai.spaces import Box
from sekai.utils import _checks as check
from sekai.utils._planned import check_planned_batch

MAX_WINDOW = 10**8  # numbers in the lookback of one env


def side_spaces(feed: Feed) -> dict[str, Box]:
    """The spaces "features" (lookback, A, F) and "market" (lookback, E), each if the feed has any columns."""
    spaces = {}
    if feed.feature_columns:
        shape = feed.lookback, feed.n_assets, feed.feature_columns
        spaces["features"] = _window_space("lookback x assets x features", shape)
    if feed.series_columns:
        spaces["market"] = series_space(feed)
    return spaces


def side_windows(feed: Feed, state: Any) -> dict[str, Tensor]:
    """[N, lookback, ...] for each of `side_spaces`, at the feed's `state`."""
    windows = {}
    if feed.feature_columns:
        windows["features"] = feed.features(state)
    if feed.series_columns:
        windows["market"] = feed.series(state)
    return windows


def series_space(feed: Feed) -> Box:
    """The space of `feed.series`."""
    return _window_space("lookback x exogenous series", (feed.lookback, feed.series_columns))


def _window_space(what: str, shape: tuple[int, ...]) -> Box:
    check.elements(what, *shape, at_most=MAX_WINDOW)
    check_planned_batch(what, *shape)
    return Box(-math.inf, math.inf, shape)
