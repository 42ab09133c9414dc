"""What a trading desk asks of a policy in a recorded book: how it was filled, and what came after."""

import math
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from sekai._engine.front import Front
from sekai._tensors.trees import tree_map
from sekai.dynamics._replay.base import Moment, Replaying

HORIZONS = (1, 10)  # steps


def has_a_desk(env: Any) -> bool:
    """Whether `env` replays a book and its state can be read, which that of a batch of single envs cannot."""
    return isinstance(env.unwrapped, Front) and isinstance(env.unwrapped.dynamics, Replaying)


class Desk:
    """Adds up one policy's activity over all episodes, and keeps the first episode step by step."""

    def __init__(self) -> None:
        self._totals: dict[str, Tensor] = {}
        self._steps: list[dict[str, Tensor]] = []
        self._rounds = 0

    def begin(self, market: Replaying, state: Any) -> None:
        """A round of episodes has been reset."""
        self._rounds += 1
        self._decisions = market._tables.decisions
        self._steps_left = torch.tensor(self._decisions.steps_left, device=state.row.device)
        if self._rounds == 1:
            self._keep(market, market.moment(state))

    def add(self, market: Replaying, state: Any, alive: Tensor) -> None:
        """One step, which counts in the episodes that were `alive` [N] before it."""
        moment = market.moment(state)
        row, activity = moment.row, moment.activity
        gains = {name: total for name, total in activity._asdict().items() if name != "traded"}
        for steps in HORIZONS:
            # History goes on after an episode, so only a break in the recording leaves a fill out.
            is_known = self._steps_left[row] >= steps
            move = market._doubled_mid(torch.where(is_known, row + steps, row)) - market._doubled_mid(row - 1)
            gains[f"move_{steps}"] = activity.traded.lots * move.double() / 2 * is_known
            gains[f"lots_{steps}"] = activity.lots * is_known
        for name, gain in gains.items():
            self._totals[name] = self._totals.get(name, 0) + torch.where(alive, gain, 0).double().sum()
        if self._rounds == 1 and alive[0]:
            self._keep(market, moment)

    def measures(self) -> dict[str, float]:
        """Each is NaN where nothing was placed or traded."""
        ratios = {"quotes_filled": ("quotes_hit", "quotes_placed"), "passive_share": ("passive_lots", "lots")}
        ratios["beyond_depth"] = ("lots_beyond_depth", "lots")
        ratios |= {f"mid_move_{steps}": (f"move_{steps}", f"lots_{steps}") for steps in HORIZONS}
        totals = {name: float(total) for name, total in self._totals.items()}
        return {name: totals[part] / (totals[whole] or math.nan) for name, (part, whole) in ratios.items()}

    def episode(self) -> pd.DataFrame:
        """A row for each decision of the first episode; docs/replay.md lists the columns."""
        steps = tree_map(lambda *values: torch.stack(values).cpu().numpy(), *self._steps)
        times, depth = self._decisions.time[steps.pop("row")].view("M8[ns]"), steps.pop("depth")
        for level in range(depth.shape[1]):
            for column, name in enumerate(("bid_price", "bid_size", "ask_price", "ask_size")):
                steps[f"{name}_{level + 1}"] = depth[:, level, column]
        frame = pd.DataFrame(steps, pd.DatetimeIndex(times, name="time"))
        prices = [name for name in frame if "price" in name or "quote" in name]
        frame[prices] = frame[prices].replace(0, np.nan)
        return frame

    def _keep(self, market: Replaying, moment: Moment) -> None:
        moment = tree_map(lambda values: values[:1].clone(), moment)
        activity, traded = moment.activity, moment.activity.traded
        step = {"row": moment.row, "depth": market._depth(moment.row), "inventory": moment.inventory}
        step |= {"bid_quote": moment.quotes[0], "ask_quote": moment.quotes[1]}
        # Buys and sales are told apart by their sums and their differences.
        for lots_name, price_name, sign in (("bought", "buy_price", 1), ("sold", "sell_price", -1)):
            lots = (activity.lots + sign * traded.lots).double() / 2
            value = (traded.made + traded.taken - sign * traded.cash).double() / 2
            step |= {lots_name: lots.long(), price_name: torch.where(lots > 0, value / lots, 0.0)}
        self._steps.append({name: values[0] for name, values in step.items()})
