"""How a normalising wrapper shows its statistics and saves them, in any kind of env."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch

from sekai._engine.layer import Layer
from sekai.spaces._parts import Path, part_at, with_part
from sekai.tensor._statistics import Statistics, StatisticsStore
from sekai.tensor._wrapper import TensorWrapper
from sekai.utils import _checks as check
from sekai.utils._moments import RunningMeanStd, TensorMeanStd
from sekai.wrappers._layered import Layered, Setting

FORMAT = 1


class HoldsStatistics(Layered):
    """The attributes that the normalising wrappers share."""

    _statistics_name: ClassVar[str]
    epsilon = Setting()

    def _add_with_statistics(self, layer: Layer, shapes: dict[Path, tuple[int, ...]]) -> None:
        """`layer` shares `Statistics`, with moments of each of `shapes`."""
        base = self.unwrapped
        on = (base.device, TensorMeanStd) if base._kind == "tensor" else (torch.device("cpu"), RunningMeanStd)
        layer.store = self._store = StatisticsStore(shapes, *on)
        for one in self._store.each():
            one._columns = self._columns()
        self._add(layer)

    @property
    def update_running_mean(self) -> bool:
        """Set it to False to freeze the statistics."""
        return bool(self._store.learning)

    @update_running_mean.setter
    def update_running_mean(self, update: bool) -> None:
        self._store.learn(check.flag("update_running_mean", update))

    def statistics(self) -> dict[str, Any]:
        """A copy of the statistics and of `update_running_mean`, for any kind and number of envs."""
        saved = None
        for path, holder in zip(self._store.shapes, self._store.each(), strict=True):
            saved = with_part(saved, path, holder.state_dict())
        return {
            "format": FORMAT,
            self._statistics_name: saved,
            "update_running_mean": self.update_running_mean,
            **({"columns": columns} if (columns := self._columns()) else {}),
        }

    def _columns(self) -> dict[str, list[str]]:
        """The names of what the statistics describe, such as the market's features."""
        return {}

    def load_statistics(self, state: Mapping[str, Any]) -> None:
        """Restore what `statistics` returned, or raise a ValueError and change nothing."""
        name = self._statistics_name
        state = _within_snapshot(state, name)
        if not isinstance(state, Mapping) or not {"format", name, "update_running_mean"} <= set(state):
            raise ValueError(f"these are not the saved statistics of {type(self).__name__}: {state!r:.80}")
        if state["format"] != FORMAT:
            raise ValueError(
                f"the statistics have format {state['format']!r}; this sekai reads format {FORMAT}"
            )
        saved = self._by_layer(state[name], f"the saved {name}")
        moments = tuple(holder._read(one) for holder, one in zip(self._store.each(), saved, strict=True))
        _require_same_columns(state.get("columns"), self._columns())
        self.update_running_mean = state["update_running_mean"]
        self._store.value = Statistics(moments, self._store.learning)
        self._store.settle()

    def _replace_holders(self, holders: Any) -> None:
        name, shapes = self._statistics_name, self._store.shapes.values()
        for holder, shape in zip(self._by_layer(holders, name), shapes, strict=True):
            if not isinstance(holder, RunningMeanStd) or holder.shape != shape:
                raise ValueError(f"{name} needs a RunningMeanStd of shape {shape}, got {holder!r:.80}")
        _require_same_columns(self._by_layer(holders, name)[0]._columns, self._columns())
        self._store.holders = holders
        self._store.settle()

    def _by_layer(self, nested: Any, name: str) -> list[Any]:
        paths = list(self._store.shapes)
        try:
            return [part_at(nested, path) for path in paths]
        except (KeyError, TypeError, IndexError):
            raise ValueError(f"{name} must have the parts {paths}") from None


class NumpyNormalizer(HoldsStatistics):
    """In a single or vector env, the statistics are all that is saved."""

    def state_dict(self) -> dict[str, Any]:
        """A copy of the statistics and of `update_running_mean`."""
        return self.statistics()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what the normaliser of any kind of env saved."""
        self.load_statistics(state)


class TensorNormalizer(HoldsStatistics, TensorWrapper):
    """In a tensor env, the statistics are saved as a part of the snapshot."""

    def state_dict(self) -> dict[str, Any]:
        """The snapshot, from which `load_statistics` of any normaliser of this kind can also read."""
        return {**super().state_dict(), "statistics": self.statistics()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a snapshot, or take just the statistics that any kind of env's normaliser saved."""
        if isinstance(state, Mapping) and self._statistics_name in state:
            self.load_statistics(state)
        else:
            super().load_state_dict(state)

    def _statistics_inwards(self) -> list[dict[str, Any]]:
        return [self.statistics(), *super()._statistics_inwards()]


def _within_snapshot(state: Any, name: str) -> Any:
    """If `state` is a snapshot, the statistics of its outermost normaliser that has `name`."""
    if not isinstance(state, Mapping):
        return state
    inner = state.get("inner_statistics")
    held = [state.get("statistics"), *(inner if isinstance(inner, list) else ())]
    return next((one for one in held if isinstance(one, Mapping) and name in one), state)


def _require_same_columns(saved: Any, own: dict[str, list[str]]) -> None:
    for kind, names in own.items():
        if isinstance(saved, Mapping) and saved.get(kind, names) != names:
            raise ValueError(
                f"these statistics describe the {kind} {saved[kind]!r:.200}, not {names!r:.200}; to apply "
                'them by position, load the result of statistics() without its entry "columns"'
            )
