"""Frames of the episodes so far, for `render_mode="rgb_array"`."""

from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from sekai import plots
from sekai.compat._common._infos import as_dicts, own_infos, reset_infos
from sekai.core import VecStepResult
from sekai.plots._results import WEIGHT_PREFIX
from sekai.plots._style import matplotlib, panels

_HEIGHT, _WIDTH, _DPI = 480, 720, 80
_MOST_STEPS = 5000  # for one env
_MOST_NUMBERS = 2**22  # for all envs together
_QUOTES = ("mid_price", "bid", "ask", "inventory")
_KEPT = (*_QUOTES, "equity", "position", "weights", "shares_sold", "wealth", "positions", "delta")


class Recorder:
    """Keeps what a picture needs of the latest steps of a single env or of each sub-env, and draws it."""

    def __init__(self, env: Any) -> None:
        matplotlib("figure")  # fail now, and not in the middle of a run
        self._env, n = env, env.num_envs if env._kind == "vec" else 1
        self._steps: list[deque[dict[str, np.ndarray]]] = [deque() for _ in range(n)]
        self._books: list[np.ndarray | None] = [None] * n

    def record(self, index: int, info: Mapping[str, Any], book: Any, *, first: bool) -> None:
        """Add a step of env `index`, or begin its episode."""
        step = {key: np.array(info[key]) for key in _KEPT if key in info}
        steps, size = self._steps[index], 128 + sum(value.size for value in step.values())
        if first:
            steps.clear()
        if "timestamp" in info and np.asarray(info["timestamp"]).dtype.kind == "M":
            step["date"] = np.array(info["timestamp"])
        step["step"] = steps[-1]["step"] + 1 if steps else np.array(0)
        steps.append(step)
        if len(steps) > min(_MOST_STEPS, max(_MOST_NUMBERS // (size * len(self._steps)), 2)):
            steps.popleft()
        self._books[index] = None if book is None else np.array(book)

    def record_batch(self, infos: Mapping[int, Mapping[str, Any]], observations: Any, first: Any) -> None:
        """`record` for each env in `infos`; `first` is bool, one or `(n,)`."""
        books, first = book_of(observations), np.broadcast_to(first, len(self._steps))
        for index, info in infos.items():
            self.record(index, info, None if books is None else books[index], first=first[index])

    def record_step(self, result: VecStepResult) -> None:
        """Add a step in which the envs that finished began again."""
        parts = own_infos(result.infos, ~result.dones) + reset_infos(result.infos, result.dones)
        self.record_batch(as_dicts(parts), result.observations, result.dones)

    def frames(self) -> tuple[np.ndarray, ...]:
        """uint8 `(480, 720, 3)` for each env."""
        return tuple(_pixels(self._figure(index)) for index in range(len(self._steps)))

    def _figure(self, index: int) -> Any:
        steps, book = self._steps[index], self._books[index]
        shared = set.intersection(*map(set, steps)) if steps else set()
        series = {key: np.array([step[key] for step in steps]) for key in shared}
        if "equity" in series:
            return plots.backtest(self._account(series, index))
        if shared >= set(_QUOTES):
            mid, bid, ask, held = (series[key] for key in _QUOTES)
            return plots.quotes(mid, bid, ask, held, steps=series["step"])
        if shared >= {"shares_sold", "inventory"}:
            schedule = self._attribute("almgren_chriss_trajectory", index)
            return plots.liquidation(series["inventory"], schedule, periods=series["step"])
        if "wealth" in shared and shared & {"position", "positions"}:
            held = series["position" if "position" in shared else "positions"]
            return plots.positions(series["wealth"], held, series.get("delta"), steps=series["step"])
        if book is not None and book.shape[1:] == (4,):
            return plots.depth(book)
        figure, (axes,) = panels((8, 5))
        axes.set_axis_off()
        axes.text(0.5, 0.5, "no market to draw" if steps else "not reset yet", ha="center")
        return figure

    def _account(self, series: dict[str, np.ndarray], index: int) -> pd.DataFrame:
        columns = {"equity": series["equity"]}
        if "position" in series:
            columns[WEIGHT_PREFIX + "position"] = series["position"]
        elif "weights" in series:
            weights = series["weights"][:, :-1].T
            names = getattr(self._attribute("data", index), "assets", ())
            if not 0 < len(names) <= len(weights):  # simulated, or assets take turns in the slots
                names = [f"slot {i}" for i in range(len(weights))]
            columns |= {WEIGHT_PREFIX + name: held for name, held in zip(names, weights, strict=False)}
        return pd.DataFrame(columns, series.get("date", series["step"]))

    def _attribute(self, name: str, index: int) -> Any:
        """The attribute of env `index`, or the result if it is a method; None if there is none."""
        if not self._env.has_attr(name):
            return None
        if self._env._kind != "single":
            return self._env.call(name)[index]
        value = self._env.get_attr(name)
        return value() if callable(value) else value


def book_of(observation: Any) -> Any:
    """The order book in an observation or a batch of them, or None."""
    return observation.get("book") if isinstance(observation, Mapping) else None


def _pixels(figure: Any) -> np.ndarray:
    figure.set(dpi=_DPI, size_inches=(_WIDTH / _DPI, _HEIGHT / _DPI))
    canvas = matplotlib("backends.backend_agg").FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3].copy()
