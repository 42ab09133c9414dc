"""Trading and Portfolio episodes in plain Python floats.

An episode is a list of `Step`s, the reset first. It stops at its end or when the actions run out.
`start` is the row of the first decision (`lookback` by default). Without `timestamps`, the info's
timestamp is the step index.
"""

import math
from typing import Any, NamedTuple

GROWTH_FLOOR = 1e-12


class Step(NamedTuple):
    observation: Any
    reward: float
    terminated: bool
    truncated: bool
    info: dict


def action_to_weights(action, allow_short=False):
    """Target weights, cash last."""
    if allow_short:
        targets = [min(max(float(a), -1.0), 1.0) for a in action]
        gross = sum(abs(w) for w in targets)
        if gross > 1:
            targets = [w / gross for w in targets]
        return [*targets, 1 - sum(targets)]
    scores = [max(float(a), 0.0) for a in action]
    if sum(scores) == 0:
        return [*scores[:-1], 1.0]
    return [score / sum(scores) for score in scores]


def portfolio_episode(prices, actions, *, allow_short=False, **settings):
    """`prices` has a row for each time and a column for each asset. See `_episode` for the settings."""
    targets = [action_to_weights(action, allow_short)[:-1] for action in actions]
    return _episode([[float(price) for price in row] for row in prices], targets, _portfolio_view, **settings)


def trading_episode(prices, actions, *, positions=(-1.0, 0.0, 1.0), **settings):
    """`prices` is one series, and each action is an index into `positions`."""
    targets = [[float(positions[int(action)])] for action in actions]
    return _episode([[float(price)] for price in prices], targets, _trading_view, **settings)


def _portfolio_view(window, held, prices, returns, info):
    weights = [*held, 1 - sum(held)]
    extra = {"portfolio_value": info["equity"], "weights": weights, "asset_returns": returns}
    return {"returns": window, "weights": weights}, info | extra


def _trading_view(window, held, prices, returns, info):
    extra = {"position": held[0], "price": prices[0], "asset_return": returns[0]}
    return [row[0] for row in window] + held, info | extra


def _episode(
    prices,
    targets,
    view,
    *,
    lookback=30,
    episode_length=252,
    transaction_cost=1e-3,
    start=None,
    timestamps=None,
    dt=1 / 252,
):
    start = lookback if start is None else start
    assets = range(len(prices[0]))

    def report(row, held, equity, returns, cost, turnover):
        rows = range(row - lookback + 1, row + 1)
        window = [[math.log(prices[t][i] / prices[t - 1][i]) for i in assets] for t in rows]
        timestamp = row - start if timestamps is None else timestamps[row]
        info = {"equity": equity, "cost": cost, "turnover": turnover, "timestamp": timestamp, "dt": dt}
        return view(window, held, prices[row], returns, info)

    equity, held = 1.0, [0.0 for _ in assets]
    observation, info = report(start, held, equity, [0.0 for _ in assets], 0.0, 0.0)
    steps = [Step(observation, 0.0, False, False, info)]

    for elapsed, target in enumerate(targets[:episode_length], start=1):
        row = start + elapsed
        turnover = sum(abs(target[i] - held[i]) for i in assets)
        cost = transaction_cost * turnover
        returns = [prices[row][i] / prices[row - 1][i] - 1 for i in assets]
        earned = 1 + sum(target[i] * returns[i] for i in assets)

        # Each factor is checked alone: two negative ones would multiply to a positive growth.
        wiped_out = 1 - cost <= 0 or earned <= 0
        if wiped_out:
            growth, equity, held = GROWTH_FLOOR, 0.0, [0.0 for _ in assets]
        else:
            growth = (1 - cost) * earned
            equity *= growth
            held = [target[i] * (1 + returns[i]) / earned for i in assets]

        observation, info = report(row, held, equity, returns, cost, turnover)
        truncated = elapsed == episode_length and not wiped_out
        steps.append(Step(observation, math.log(growth), wiped_out, truncated, info))
        if wiped_out:
            break
    return steps
