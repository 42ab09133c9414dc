"""An account kept in shares and cash, which trades at the open."""

import numpy as np


def equity_at_each_close(closes, opens, targets, rate, every=1):
    """`closes` and `opens` are (T, A) from the first decision's row on, and `targets` is (T - 1, A)."""
    shares, cash, equities = np.zeros(closes.shape[1]), 1.0, []
    for step, target in enumerate(targets):
        prices = opens[step + 1]
        if step % every == 0:
            worth = shares @ prices + cash
            worth -= rate * np.abs(target * worth - shares * prices).sum()
            shares, cash = target * worth / prices, (1 - target.sum()) * worth
        equities.append(shares @ closes[step + 1] + cash)
    return np.array(equities)
