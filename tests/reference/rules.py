"""Constraints, stops and margin for one account, in plain Python and in prices rather than returns.

Weights are dicts by asset. A constraint maps (target, held, prices, money) to new weights.
"""

import math


def max_weight(caps):
    return lambda target, *_: {a: min(max(weight, -caps[a]), caps[a]) for a, weight in target.items()}


def group_cap(groups, caps):
    def rule(target, *_):
        gross = {group: sum(abs(w) for a, w in target.items() if groups[a] == group) for group in caps}
        return {a: w * min(caps[groups[a]] / (gross[groups[a]] or 1), 1) for a, w in target.items()}

    return rule


def max_turnover(limit):
    def rule(target, held, *_):
        factor = min(limit / (sum(abs(target[a] - held[a]) for a in target) or 1), 1)
        return {a: held[a] + factor * (target[a] - held[a]) for a in target}

    return rule


def min_trade(size):
    return lambda target, held, *_: {a: w if abs(w - held[a]) >= size else held[a] for a, w in target.items()}


def whole(lots):
    """Towards zero, unless it is within float32's rounding of the next number."""
    return math.copysign(math.floor(abs(lots) + min(abs(lots) * 2**-21, 0.01)), lots)


def whole_shares(lot):
    def rule(target, held, prices, money):
        rounded = {a: whole(target[a] * money / prices[a] / lot) * lot * prices[a] / money for a in prices}
        return held | {a: weight for a, weight in rounded.items() if abs(target[a] - held[a]) > 5e-7}

    rule.rounds = True
    return rule


def constrained(rules, target, held, prices, money, limit):
    """`prices` has the assets that can be traded."""
    held = {asset: held.get(asset, 0.0) for asset in target}
    for rule in rules:
        changed = rule(target, held, prices, money)
        target = {asset: changed[asset] if asset in prices else weight for asset, weight in target.items()}
    kept = {
        a: math.copysign(min(abs(w), abs(held[a])), w) if w * held[a] > 0 else 0.0 for a, w in target.items()
    }
    room, bought = max(limit - sum(map(abs, kept.values())), 0), sum(abs(target[a] - kept[a]) for a in target)
    target = {a: kept[a] + (target[a] - kept[a]) * (room / bought if bought > room else 1) for a in target}
    if bought > room and rules and hasattr(rules[-1], "rounds"):
        rounded = rules[-1](target, held, prices, money)
        return {a: rounded[a] if a in prices else weight for a, weight in target.items()}
    return target


def whole_bar(before, open, high, low, close, fills_at_the_open):
    """(open, high, low) of the part of a bar after the fill, where any of the three may be missing."""
    if math.isnan(open) and (fills_at_the_open or (math.isnan(high) and math.isnan(low))):
        return close, close, close
    prices = [price for price in (open, high, low, close) if not math.isnan(price)]
    high = max(price for price in (open, high, close) if not math.isnan(price))
    low = min(price for price in (open, low, close) if not math.isnan(price))
    assert low <= min(prices) and max(prices) <= high
    return min(max(before, low), high) if math.isnan(open) else open, high, low


def through_a_bar(weight, entry, open, high, low, stop_loss, take_profit):
    """(the price of the exit or None, the worst price that the position sees)."""
    stop_loss, take_profit = (math.inf if level is None else level for level in (stop_loss, take_profit))
    if weight > 0:
        stop, profit = entry * (1 - stop_loss), entry * (1 + take_profit)
        if open <= stop or open >= profit:
            return open, open
        return (stop, stop) if low <= stop else (profit if high >= profit else None, low)
    stop, profit = entry * (1 + stop_loss), entry * (1 - take_profit)
    if open >= stop or open <= profit:
        return open, open
    return (stop, stop) if high >= stop else (profit if low <= profit else None, high)
