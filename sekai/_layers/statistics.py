"""How a normalising wrapper holds its statistics, shows them and saves them, in any kind of env."""

import itertools
import json
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from sekai._layers.normalization import Normalizer, Statistics
from sekai._layers.settings import Setting
from sekai._tensors.trees import tree_map
from sekai.spaces._parts import Path, part_at, with_part
from sekai.utils import _checks as check
from sekai.utils._moments import Moments, RunningMeanStd
from sekai.utils._warnings import warn

FORMAT = 1


class StatisticsStore:
    """A normaliser's `Store`. It keeps RunningMeanStd objects, which users can read, share and replace."""

    def __init__(self, shapes: dict[Path, tuple[int, ...]], device: torch.device, holder: type) -> None:
        self.shapes, self.device = shapes, device
        self.holders: Any = None  # nested as the observation is
        for path, shape in shapes.items():
            self.holders = with_part(self.holders, path, holder(shape))
        self.learn(True)
        self.settle()

    @property
    def learning(self) -> Tensor:
        """[] bool."""
        return self._value.learning

    def learn(self, learning: bool) -> None:
        """Have steps update the statistics, or leave them frozen."""
        self._value = Statistics((), torch.tensor(learning, device=self.device))

    def settle(self) -> None:
        """Take the present moments as the baseline: what every rank knows, and a sync must not add again."""
        self.baseline: tuple[Moments, ...] = tuple(
            tree_map(torch.clone, holder._moments) for holder in self.each()
        )

    def each(self) -> list[RunningMeanStd]:
        """The holders, in the layer's order."""
        return [part_at(self.holders, path) for path in self.shapes]

    @property
    def value(self) -> Statistics:
        """The same object as was last set, unless a user has changed a holder since."""
        for path, moments in itertools.zip_longest(self.shapes, self._value.moments):
            if part_at(self.holders, path)._moments is not moments:
                self._value = Statistics(tuple(one._on(self.device) for one in self.each()), self.learning)
                break
        return self._value

    @value.setter
    def value(self, statistics: Statistics) -> None:
        for path, moments in zip(self.shapes, statistics.moments, strict=True):
            part_at(self.holders, path)._moments = moments
        self._value = statistics


class HoldsStatistics:
    """The attributes that the normalising wrappers share."""

    _statistics_name: ClassVar[str]
    epsilon = Setting()

    def _storing(self, layer: Normalizer, device: Any, holder: type = RunningMeanStd) -> Normalizer:
        """`layer`, with new statistics that this wrapper shows."""
        layer.store = self._store = StatisticsStore(layer.shapes, device, holder)
        for one in self._store.each():
            one._columns = self._columns()
        return layer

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
        _warn_of_other_columns(state.get("columns"), self._columns())
        self.update_running_mean = state["update_running_mean"]
        self._store.value = Statistics(moments, self._store.learning)
        self._store.settle()

    def _replace_holders(self, holders: Any) -> None:
        name, shapes = self._statistics_name, self._store.shapes.values()
        for holder, shape in zip(self._by_layer(holders, name), shapes, strict=True):
            if not isinstance(holder, RunningMeanStd) or holder.shape != shape:
                raise ValueError(f"{name} needs a RunningMeanStd of shape {shape}, got {holder!r:.80}")
        _warn_of_other_columns(self._by_layer(holders, name)[0]._columns, self._columns())
        self._store.holders = holders
        self._store.settle()

    def _by_layer(self, nested: Any, name: str) -> list[Any]:
        paths = list(self._store.shapes)
        try:
            return [part_at(nested, path) for path in paths]
        except (KeyError, TypeError, IndexError):
            raise ValueError(f"{name} must have the parts {paths}") from None


def _within_snapshot(state: Any, name: str) -> Any:
    """If `state` is a snapshot, the statistics of its outermost normaliser that has `name`."""
    if not isinstance(state, Mapping):
        return state
    inner = state.get("inner_statistics")
    held = [state.get("statistics"), *(inner if isinstance(inner, list) else ())]
    return next((one for one in held if isinstance(one, Mapping) and name in one), state)


def _warn_of_other_columns(saved: Any, own: dict[str, list[str]]) -> None:
    for kind, names in own.items():
        if isinstance(saved, Mapping) and saved.get(kind, names) != names:
            warn(
                f"these statistics describe the {kind} {saved[kind]!r:.200}, and are applied by position to "
                f"the {kind} {names!r:.200}"
            )


class HoldsObservationStatistics(HoldsStatistics):
    _statistics_name = "obs_rms"
    clip = Setting()
    unwrapped: Any

    def _columns(self) -> dict[str, list[str]]:
        if not self.unwrapped.has_attr("_column_names"):
            return {}
        names = self.unwrapped.get_attr("_column_names")
        return json.loads(names[0] if isinstance(names, list) else names)

    @property
    def obs_rms(self) -> Any:
        """A RunningMeanStd, or a dict of them for a Dict observation."""
        return self._store.holders

    @obs_rms.setter
    def obs_rms(self, holders: Any) -> None:
        self._replace_holders(holders)


class HoldsReturnStatistics(HoldsStatistics):
    _statistics_name = "return_rms"
    gamma = Setting()

    @property
    def return_rms(self) -> RunningMeanStd:
        """Of the discounted return."""
        return self._store.holders

    @return_rms.setter
    def return_rms(self, holder: RunningMeanStd) -> None:
        self._replace_holders(holder)
