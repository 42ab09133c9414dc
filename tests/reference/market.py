"""A Market episode on a history, in plain Python floats.

Tables have a row for each time and a column for each asset, with NaN for what is missing. An episode is a
list of `Step`s, the reset first, and their infos also hold the slots' `owners` and the `action_mask`.
"""

import math
import statistics
from typing import NamedTuple

from tests.reference import rules
from tests.reference.ledger import GROWTH_FLOOR, Step


def known(value):
    return not math.isnan(value)


def last_known(values):
    return next(filter(known, reversed(values)), math.nan)


def per_asset(value, asset):
    return float(value[asset] if hasattr(value, "__len__") else value)


class Row(NamedTuple):
    """What is known at a decision. The tables stop at its row, so nothing here can look ahead."""

    prices: list
    fields: dict
    lookback: int
    halts: bool = False

    def listed(self):
        return [asset for asset, price in enumerate(self.prices[-1]) if known(price)]

    def returns(self, asset):
        path = [row[asset] for row in self.prices]
        before = [last_known(path[: t + 1]) for t in range(len(path))] if self.halts else path
        return [math.log(path[t] / before[t - 1]) for t in range(len(path) - self.lookback, len(path))]

    def spread(self, asset):
        return self.fields["spread"][-1][asset]

    def volatility(self, asset):
        defined = [value for value in self.returns(asset) if known(value)]
        return statistics.pstdev(defined) if len(defined) >= 2 else math.nan

    def volume(self, asset):
        positive = [row[asset] for row in self.fields["volume"] if row[asset] > 0]
        return positive[-1] * self.prices[-1][asset] if positive else math.nan

    def filled(self, measure, asset, fallback=None):
        """The asset's own value, or else the median of the listed assets, or else the fallback."""
        if known(measure(asset)):
            return measure(asset)
        others = [measure(other) for other in self.listed() if known(measure(other))]
        return statistics.median(others) if others else fallback


# A cost prices one trade of `size`, a fraction of the account's `money`.


def proportional_cost(rate):
    return lambda row, asset, size, money: per_asset(rate, asset) * size


def quoted_spread_cost(fallback=None):
    return lambda row, asset, size, money: row.filled(row.spread, asset, fallback) / 2 * size


def impact_cost(coefficient, fallback=None):
    def cost(row, asset, size, money):
        participation = size * money / row.filled(row.volume, asset)
        rate = coefficient * row.filled(row.volatility, asset, fallback) * math.sqrt(participation)
        return size * min(rate, 1.0)

    return cost


def fixed_cost(amount, threshold=1e-6):
    return lambda row, asset, size, money: amount / money if size > threshold else 0.0


DEFAULT_COSTS = (proportional_cost(1e-3),)


# A reward is worked out afresh from the outcomes of the episode so far, so it keeps no memory.


class Outcome(NamedTuple):
    growth: float
    equity: float
    turnover: float


def log_return(outcomes):
    return math.log(outcomes[-1].growth)


def simple_return(outcomes):
    return outcomes[-1].growth - 1


def profit_and_loss(outcomes):
    equities = [1.0, *(outcome.equity for outcome in outcomes)]
    return equities[-1] - equities[-2]


def mean_variance(outcomes, risk_aversion):
    return log_return(outcomes) - risk_aversion / 2 * log_return(outcomes) ** 2


def turnover_penalty(outcomes):
    return outcomes[-1].turnover


def drawdown_penalty(outcomes):
    equities = [1.0, *(outcome.equity for outcome in outcomes)]
    before, after = (1 - path[-1] / max(path) for path in (equities[:-1], equities))
    return max(after - before, 0.0)


def differential_sharpe(outcomes, eta):
    mean = square = 0.0
    for outcome in outcomes[:-1]:
        mean += eta * (outcome.growth - 1 - mean)
        square += eta * ((outcome.growth - 1) ** 2 - square)
    latest, variance = simple_return(outcomes), square - mean**2
    if variance <= 0:
        return 0.0
    change = (square * (latest - mean) - mean * (latest**2 - square) / 2) / variance**1.5
    return change if abs(change) <= 100 else 100.0 if latest > mean else -100.0


def seat(owners, listed, n_assets, halted=()):
    """The asset in each slot, or None. With room for every asset, each has the slot of its column."""
    if len(owners) >= n_assets:
        return [slot if slot in listed or slot in halted else None for slot in range(len(owners))]
    owners = [owner if owner in listed or owner in halted else None for owner in owners]
    for asset in listed:
        if asset not in owners and None in owners:
            owners[owners.index(None)] = asset
    return owners


def target_weights(action, owners, allow_short, max_leverage, max_position):
    """{asset: weight} for the assets that have a slot."""
    asked = {asset: float(action[slot]) for slot, asset in enumerate(owners) if asset is not None}
    if allow_short:
        asked = {asset: min(max(weight, -max_position), max_position) for asset, weight in asked.items()}
        gross = sum(abs(weight) for weight in asked.values())
        scale = max_leverage / gross if gross > max_leverage else 1.0
    else:
        asked = {asset: max(score, 0.0) for asset, score in asked.items()}
        total = sum(asked.values()) + max(float(action[-1]), 0.0)
        scale = max_leverage / total if total > 0 else 0.0
    return {asset: scale * weight for asset, weight in asked.items()}


def beside(frozen, target, max_leverage):
    """The `frozen` weights, and the rest of `target` cut down to what they leave of the leverage."""
    room = max(max_leverage - sum(map(abs, frozen.values())), 0.0)
    free = {asset: weight for asset, weight in target.items() if asset not in frozen}
    gross = sum(map(abs, free.values()))
    return frozen | {
        asset: weight * (room / gross if gross > room else 1.0) for asset, weight in free.items()
    }


def asset_window(row, asset, features):
    """`lookback` rows of: the log return, whether it is defined, and each feature."""
    if asset is None:
        return [[0.0] * (2 + len(features)) for _ in range(row.lookback)]
    window = []
    for t, value in enumerate(row.returns(asset), start=-row.lookback):
        entries = [value, float(known(value)), *(row.fields[name][t][asset] for name in features)]
        window.append([entry if known(entry) else 0.0 for entry in entries])
    return window


def market_window(series, t, lookback):
    """The last `lookback` rows of every series, side by side. A series has one number a row, or a list."""
    window = []
    for at in range(t - lookback + 1, t + 1):
        parts = [table[at] if isinstance(table[at], list) else [table[at]] for table in series]
        window.append([entry if known(entry) else 0.0 for part in parts for entry in part])
    return window


def market_episode(
    prices,
    actions,
    *,
    start,
    fields=None,
    series=None,
    max_assets=None,
    features=(),
    exogenous=(),
    lookback=20,
    episode_length=252,
    costs=DEFAULT_COSTS,
    reward=log_return,
    allow_short=False,
    max_leverage=1.0,
    cash_rate=0.0,
    margin_rate=None,
    borrow_rate=0.0,
    capital=1e6,
    dt=1 / 252,
    delisting_return=0.0,
    fill="close",
    rebalance_every=1,
    funding=None,
    gaps="delist",
    constraints=(),
    stop_loss=None,
    take_profit=None,
    maintenance_margin=None,
    max_position=1.0,
):
    """`fields` and `series` map names to lists; `features` and `exogenous` name those that are observed."""
    n_assets = len(prices[0])
    margin_rate = cash_rate if margin_rate is None else margin_rate

    def row_at(t):
        known_fields = {name: table[: t + 1] for name, table in (fields or {}).items()}
        return Row(prices[: t + 1], known_fields, lookback, gaps == "halt")

    def halted_at(t):
        paths = [[known(row[asset]) for row in prices] for asset in range(n_assets)]
        in_a_gap = [a for a, path in enumerate(paths) if not path[t] and any(path[:t]) and any(path[t:])]
        return in_a_gap if gaps == "halt" else []

    def mark(t, asset):
        return last_known([row[asset] for row in prices[: t + 1]])

    def rate_at(rate, t, asset=None):
        """A number, or the latest value of a series or a field, where other assets stand in for a new one."""
        if not isinstance(rate, str):
            return rate
        if rate in series:
            return [value for value in series[rate][: t + 1] if known(value)][-1]
        present = row_at(t).listed() + halted_at(t)
        so_far = {a: [row[a] for row in fields[rate][: t + 1] if known(row[a])] for a in present}
        latest = {a: values[-1] for a, values in so_far.items() if values}
        return latest.get(asset, statistics.median(latest.values()))

    has_stops, entries = stop_loss is not None or take_profit is not None, {}

    def costs_of(t, sizes, money):
        return sum(model(row_at(t), asset, size, money) for asset, size in sizes.items() for model in costs)

    def within_the_bar(t, target, held, at_fill):
        """Each position's exit, if any, and its worst moment, with the last close as 1. It notes entries."""
        exits, worst = {}, {}
        for asset, weight in target.items():
            last = mark(t, asset)
            if weight * held.get(asset, 0.0) <= 0:
                entries[asset] = at_fill[asset] * last
            if weight and known(prices[t + 1][asset]):
                bar = [fields[name][t + 1][asset] for name in ("open", "high", "low")]
                bar = rules.whole_bar(last, *bar, prices[t + 1][asset], fill == "next_open")
                price, lowest = rules.through_a_bar(weight, entries[asset], *bar, stop_loss, take_profit)
                worst[asset] = lowest / last
                exits |= {} if price is None else {asset: price / last}
        return exits, worst

    def report(t, owners, held, equity, turnover, cost, financing, exits=()):
        tradable = [None if asset in halted_at(t) else asset for asset in owners]
        mask = [int(asset is not None) for asset in tradable]
        weights = [held.get(asset, 0.0) for asset in owners]
        gross = float(sum(abs(weight) for weight in weights))
        weights.append(1.0 - sum(weights))
        observation = {
            "assets": {
                "values": [asset_window(row_at(t), asset, features) for asset in tradable],
                "mask": mask,
            },
            "portfolio": weights,
            "account": [math.log(max(equity, GROWTH_FLOOR)), gross],
        }
        if exogenous:
            observation["market"] = market_window([series[name] for name in exogenous], t, lookback)
        info = {
            "equity": equity,
            "turnover": turnover,
            "cost": cost,
            "financing": financing,
            "gross_exposure": gross,
            "n_assets": sum(mask),
            "weights": weights,
            "timestamp": t,
            "dt": dt,
            "owners": [-1 if asset is None else asset for asset in owners],
            "action_mask": mask if allow_short else [*mask, 1],
        }
        if has_stops:
            gains = {a: math.copysign(1, w) * (mark(t, a) / entries[a] - 1) for a, w in held.items() if w}
            observation["entry_returns"] = [gains.get(asset, 0.0) for asset in owners]
            info["stopped"] = [asset in exits for asset in owners]
        if isinstance(cash_rate, str):
            info["cash_rate"] = rate_at(cash_rate, max(t - 1, start))
        return observation, info

    equity, held, outcomes = 1.0, {}, []
    owners = seat([None] * (max_assets or n_assets), row_at(start).listed(), n_assets, halted_at(start))
    observation, info = report(start, owners, held, equity, 0.0, 0.0, 0.0)
    steps = [Step(observation, 0.0, False, False, info)]

    for t, action in enumerate(actions[:episode_length], start=start):
        frozen = {asset: held.get(asset, 0.0) for asset in halted_at(t) if asset in owners}
        room = max_leverage if allow_short else max(max_leverage - sum(frozen.values()), 0.0)
        tradable = [None if asset in frozen else asset for asset in owners]
        target = beside(
            frozen, target_weights(action, tradable, allow_short, room, max_position), max_leverage
        )
        has_orders = any(abs(weight - held.get(asset, 0.0)) > 1e-7 for asset, weight in target.items())
        survivors = row_at(t + 1).listed() + halted_at(t + 1)
        # What each asset is worth at the next row, and where the trade is made, with its last close as 1.
        at_close = {
            asset: mark(t + 1, asset) / mark(t, asset)
            if asset in survivors
            else 1 + per_asset(delisting_return, asset)
            for asset in target
        }
        at_fill, overnight = dict.fromkeys(target, 1.0), 1.0
        if fill == "next_open":
            for asset in target:
                opens = known(prices[t + 1][asset]) and known(fields["open"][t + 1][asset])
                at_fill[asset] = fields["open"][t + 1][asset] / mark(t, asset) if opens else at_close[asset]
            overnight = 1 + sum(weight * (at_fill[asset] - 1) for asset, weight in held.items())
            target = {asset: target[asset] for asset in target if asset in survivors and overnight > 0}
            held = {asset: held.get(asset, 0.0) * at_fill[asset] / overnight for asset in target}
            if gaps == "halt":
                frozen = {
                    asset: held[asset] for asset in held if asset in frozen or asset in halted_at(t + 1)
                }
                target = beside(frozen, target, max_leverage)
        if fill == "next_open" and not has_orders:
            target = held
        if constraints and overnight > 0:
            fills = {asset: mark(t, asset) * at_fill[asset] for asset in target if asset not in frozen}
            target = rules.constrained(
                constraints, target, held, fills, capital * equity * overnight, max_leverage
            )
        if (t - start) % rebalance_every:
            target = held

        sizes = {asset: abs(weight - held.get(asset, 0.0)) for asset, weight in target.items()}
        sizes = {asset: size for asset, size in sizes.items() if asset not in frozen}
        turnover = float(sum(sizes.values()))
        cost = float(costs_of(t, sizes, capital * equity * overnight))

        cash = 1 - sum(target.values())
        fees = sum(max(-weight, 0.0) * rate_at(borrow_rate, t, asset) for asset, weight in target.items())
        financing = dt * (cash * rate_at(cash_rate if cash >= 0 else margin_rate, t) - fees)
        for asset in target if funding else ():
            if asset in survivors and known(fields[funding][t + 1][asset]):
                financing -= target[asset] * fields[funding][t + 1][asset]
        watched = has_stops or maintenance_margin is not None
        exits, worst = within_the_bar(t, target, held, at_fill) if watched else ({}, {})
        returns = {asset: exits.get(asset, at_close[asset]) / at_fill[asset] - 1 for asset in target}
        earned = 1 + sum(target[asset] * returns[asset] for asset in target) + financing

        wiped_out = 1 - cost <= 0 or earned <= 0 or overnight <= 0
        if maintenance_margin is not None:
            values = [weight * worst.get(a, at_close[a]) / at_fill[a] for a, weight in target.items()]
            wiped_out |= cash + sum(values) <= maintenance_margin * sum(map(abs, values))
            wiped_out |= fill == "next_open" and maintenance_margin * sum(map(abs, held.values())) >= 1
        growth = overnight * (1 - cost) * earned
        held = {a: target[a] * (1 + returns[a]) / earned for a in target if a in survivors and earned > 0}
        if sales := {asset: abs(held.pop(asset)) for asset in exits if asset in held}:
            paid = costs_of(t, sales, capital * equity * growth)
            growth, cost, turnover = (
                growth * (1 - paid),
                1 - (1 - cost) * (1 - paid),
                turnover + sum(sales.values()),
            )
        if wiped_out:
            growth, equity, held = GROWTH_FLOOR, 0.0, {}
        else:
            equity *= growth
        outcomes.append(Outcome(growth, equity, turnover))

        owners = seat(owners, row_at(t + 1).listed(), n_assets, halted_at(t + 1))
        observation, info = report(t + 1, owners, held, equity, turnover, cost, financing, exits)
        truncated = len(outcomes) == episode_length and not wiped_out
        steps.append(Step(observation, reward(outcomes), wiped_out, truncated, info))
        if wiped_out:
            break
    return steps
