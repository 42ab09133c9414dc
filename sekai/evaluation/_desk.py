"""What a trading desk asks of a policy in a recorded book: how it was filled, and what came after."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from sekai._engine.front import Front
from sekai._tensors.trees import tree_map
from sekai.dynamics._replay.base import CLOSING_ORDER, MARKET_ORDER, QUOTE, Replaying
from sekai.dynamics._replay.execution_replay import ExecutionReplay
from sekai.evaluation._costs import costs_by_path

HORIZONS = (1, 10)  # steps
MAX_FILLS = 5_000_000  # that are kept of one policy


def has_a_desk(env: Any) -> bool:
    """Whether `env` replays a book and its state can be read, which that of a batch of single envs cannot."""
    return isinstance(env.unwrapped, Front) and isinstance(env.unwrapped.dynamics, Replaying)


class Desk:
    """Keeps one policy's fills and the totals of its activity, and its first episode step by step."""

    def __init__(self) -> None:
        self._totals: dict[str, Tensor] = {}
        self._steps: list[dict[str, Tensor]] = []
        self._fills: list[dict[str, np.ndarray]] = []  # of each step, in ticks and lots
        self._rounds: list[np.ndarray] = []  # (3, paths) the first row, the last row and the recording
        self._n_fills = self._first_path = 0

    @property
    def has_all_fills(self) -> bool:
        return self._n_fills <= MAX_FILLS

    def begin(self, env: Front, alive: np.ndarray) -> None:
        """A round of episodes has been reset, of which the first ones, those `alive` [N], count."""
        market, state = env._current()
        self._decisions, self._books = market._tables.decisions, market._books()
        self._is_a_list, self.decision_interval = market._is_a_list, market.decision_interval
        self._n_steps, self._latency = market.n_steps, market._tables.latency
        self._is_execution, self._orders = isinstance(market, ExecutionReplay), np.array(market.orders())
        self._steps_left = torch.tensor(self._decisions.steps_left, device=state.row.device)
        self._first_path = sum(paths.shape[1] for paths in self._rounds)
        paths = torch.stack([state.row, state.row, market._tables.recording(state.row)])
        self._rounds.append(paths.cpu().numpy()[:, alive])
        if not self._first_path:
            self._keep_step(market, state)

    def add(self, env: Front, alive: np.ndarray) -> None:
        """One step, which counts in the episodes that were `alive` [N] before it."""
        market, state = env._current()
        row, report, counts = state.row, state.report, torch.from_numpy(alive).to(state.row.device)
        bought: Tensor = torch.stack(report.bought) * counts  # [orders, N]
        lots, is_quote = bought.abs(), torch.from_numpy(self._orders == QUOTE).to(row.device)
        gains = {name: getattr(report, name) for name in ("lots_beyond_depth", "quotes_placed", "quotes_hit")}
        gains |= {"lots": lots.sum(0), "passive_lots": lots[is_quote].sum(0)}
        for steps in HORIZONS:
            # History goes on after an episode, so only a break in the recording leaves a fill out.
            is_known = self._steps_left[row] >= steps
            move = market._doubled_mid(torch.where(is_known, row + steps, row)) - market._doubled_mid(row - 1)
            gains[f"move_{steps}"] = bought.sum(0) * move / 2 * is_known
            gains[f"lots_{steps}"] = gains["lots"] * is_known
        for name, gain in gains.items():
            self._totals[name] = self._totals.get(name, 0) + (gain * counts).sum()

        last_rows = self._rounds[-1][1]
        last_rows += alive[: len(last_rows)]
        self._keep_fills(market, state, bought, is_quote)
        if not self._first_path and alive[0]:
            self._keep_step(market, state)

    def _keep_fills(self, market: Replaying, state: Any, bought: Tensor, is_quote: Tensor) -> None:
        row, report, lots = state.row, state.report, bought.abs()
        value = torch.stack(report.cash).abs()
        as_maker, as_taker = market.fees(row, True, lots, value), market.fees(row, False, lots, value)
        fees = torch.where(is_quote[:, None], as_maker, as_taker)
        order, env = bought.nonzero().unbind(1)
        self._n_fills += len(env)
        if self.has_all_fills:
            fills = {"path": self._first_path + env, "row": row[env], "order": order.to(torch.int8)}
            fills |= {"bought": bought[order, env], "value": value[order, env], "fee": fees[order, env]}
            fills["beyond_depth"] = report.lots_beyond_depth[env]
            self._fills.append({name: values.cpu().numpy() for name, values in fills.items()})

    def fills(self) -> pd.DataFrame:
        """As `Evaluation.fills` describes them."""
        hidden = ["beyond_depth"] if self._is_a_list else ["beyond_depth", "recording"]
        return self._all_fills().drop(columns=hidden)

    def costs(self, markouts: Sequence[float]) -> pd.DataFrame:
        """A row for each path."""
        first, last, recording = np.concatenate(self._rounds, 1)
        times = self._decisions.time.view("M8[ns]")
        spans = {"start": times[first], "end": times[last], "close": times[first + self._n_steps]}
        paths = pd.DataFrame({"recording": recording, **spans})
        return costs_by_path(self._all_fills(), paths, self._books, markouts, self._is_execution)

    def measures(self) -> dict[str, float]:
        """Each is NaN where nothing was placed or traded."""
        ratios = {"quotes_filled": ("quotes_hit", "quotes_placed"), "passive_share": ("passive_lots", "lots")}
        ratios["beyond_depth"] = ("lots_beyond_depth", "lots")
        ratios |= {f"mid_move_{steps}": (f"move_{steps}", f"lots_{steps}") for steps in HORIZONS}
        totals = {name: float(total) for name, total in self._totals.items()}
        return {name: totals[part] / (totals[whole] or math.nan) for name, (part, whole) in ratios.items()}

    def episode(self) -> pd.DataFrame:
        """A row for each decision of the first episode, as `Evaluation.episode` describes it."""
        steps = tree_map(lambda *values: torch.stack(values).cpu().numpy(), *self._steps)
        times, depth = self._decisions.time[steps.pop("row")].view("M8[ns]"), steps.pop("depth")
        for level in range(depth.shape[1]):
            for column, name in enumerate(("bid_price", "bid_size", "ask_price", "ask_size")):
                steps[f"{name}_{level + 1}"] = depth[:, level, column]
        frame = pd.DataFrame(steps, pd.DatetimeIndex(times, name="time"))
        prices = [name for name in frame if "price" in name or "quote" in name]
        frame[prices] = frame[prices].replace(0, np.nan)
        return frame

    def _all_fills(self) -> pd.DataFrame:
        """In currency and units, by path and time."""
        if not self.has_all_fills:
            raise ValueError(
                f"a policy had {self._n_fills:,} fills, but only {MAX_FILLS:,} are kept; use fewer episodes"
            )
        kept = tree_map(lambda *steps: np.concatenate(steps), *self._fills)
        recording, kind = np.concatenate(self._rounds, 1)[2, kept["path"]], self._orders[kept["order"]]
        tick, lot = np.array([(book.tick_size, book.lot_size) for book in self._books])[recording].T
        times, lots = self._decisions.time, abs(kept["bought"])
        time = np.where(kind == MARKET_ORDER, times[kept["row"] - 1] + self._latency, times[kept["row"]])
        columns = {
            "path": kept["path"],
            "time": time.view("M8[ns]"),
            "side": np.sign(kept["bought"]).astype(np.int64),
            "price": kept["value"] / lots * tick,
            "size": lots * lot,
            "passive": kind == QUOTE,
            "fee": kept["fee"] * tick * lot,
            "recording": recording,
            "beyond_depth": kept["beyond_depth"] * (kind == CLOSING_ORDER) * lot,
        }
        return pd.DataFrame(columns).sort_values(["path", "time"], ignore_index=True)

    def _keep_step(self, market: Replaying, state: Any) -> None:
        bid, ask, inventory = market.moment(state)
        step = {"row": state.row, "inventory": inventory, "bid_quote": bid, "ask_quote": ask}
        step = {name: values[0].clone() for name, values in step.items()}
        step["depth"] = market._depth(state.row[:1])[0]
        bought, cash = (torch.stack(orders)[:, 0] for orders in (state.report.bought, state.report.cash))
        for lots_name, price_name, side in (("bought", "buy_price", 1), ("sold", "sell_price", -1)):
            lots, value = (side * bought).clamp(min=0).sum(), (-side * cash).clamp(min=0).sum()
            step |= {lots_name: lots.long(), price_name: torch.where(lots > 0, value / lots, 0.0)}
        self._steps.append(step)
