"""What the default LimitOrderBook-v0 looks like when nobody trades in it, for any engine to be held to."""

import numpy as np

# name: (mean, standard deviation across episodes), from 30 episodes of 300 steps
REFERENCE = {
    "spread": (1.065, 0.021),
    "depth 1": (13.26, 0.65),
    "depth 2": (13.02, 0.59),
    "depth 3": (8.86, 0.36),
    "depth 4": (5.81, 0.30),
    "depth 5": (3.77, 0.20),
    "fills": (6.48, 0.18),
    "orders": (32.3, 0.7),
    "mid change": (0.49, 0.09),
}
# name: (mean, half of its last digit), for figures that are known without a standard deviation
ROUNDED = {
    "one-tick spreads": (0.94, 0.005),
    "mid moves": (0.22, 0.005),
    "market orders": (3.99, 0.005),
    "lots": (11.98, 0.005),
    "bid levels": (5.7, 0.05),
    "width": (13.0, 0.05),
}
_EPISODES = 30


def episode_statistics(*, spread, mid, depth, **counts):
    """One value for each episode, by name, from samples taken after each step.

    `spread` and `mid` are `(episodes, steps)`, and `depth` is `(episodes, steps, 5, 2)`: the lots at the best
    levels of each side. These may follow, each `(episodes, steps)`: `fills`, `lots` and `market_orders`
    within the step, resting `orders`, occupied `bid_levels`, and `width`, highest less lowest resting price.
    """
    spread, depth, moves = np.asarray(spread), np.asarray(depth), np.diff(np.asarray(mid, float))
    return {
        "spread": spread.mean(1),
        "one-tick spreads": (spread == 1).mean(1),
        "mid change": moves.std(1),
        "mid moves": (moves != 0).mean(1),
        **{f"depth {level + 1}": depth[:, :, level].mean((1, 2)) for level in range(5)},
        **{name.replace("_", " "): np.asarray(values).mean(1) for name, values in counts.items()},
    }


def disagreements(**samples):
    """{name: (measured, expected)} for each statistic that is 3.5 standard errors or more off."""
    found = {}
    for name, values in episode_statistics(**samples).items():
        own = values.std(ddof=1)
        if name in REFERENCE:
            (expected, theirs), rounding = REFERENCE[name], 0
        else:
            (expected, rounding), theirs = ROUNDED[name], own
        error = np.sqrt(own**2 / len(values) + theirs**2 / _EPISODES)
        if not abs(values.mean() - expected) < 3.5 * error + rounding:
            found[name] = (values.mean(), expected)
    return found
