"""How a normalising wrapper holds its statistics, shows them and saves them, on any front."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch

from sekai._engine.batch import Slot
from sekai._layers.normalization import Normalizer, Statistics
from sekai._layers.parts import part_at, with_part
from sekai._layers.settings import Setting
from sekai._tensors.trees import tree_map
from sekai.utils import _checks as check
from sekai.utils._moments import Moments, RunningMeanStd

FORMAT = 1


class StatisticsSlot(Slot):
    """Keeps `pooled` in RunningMeanStd objects, so that users can read, share and replace them."""

    layer: Normalizer

    def __init__(self, layer: Normalizer, device: torch.device, holder: type = RunningMeanStd) -> None:
        self.layer, self.own, self.started, self.device = layer, None, False, device
        self.holders: Any = None  # nested as the observation is
        for path, shape in layer.shapes.items():
            self.holders = with_part(self.holders, path, holder(shape))
        self.learning = torch.ones((), dtype=torch.bool, device=device)
        self.settle()

    def settle(self) -> None:
        """Take the present moments as the baseline: what every rank knows, and a sync must not add again."""
        self.baseline: tuple[Moments, ...] = tuple(
            tree_map(torch.clone, holder._moments) for holder in self.each()
        )

    def each(self) -> list[RunningMeanStd]:
        """The holders, in the layer's order."""
        return [part_at(self.holders, path) for path in self.layer.shapes]

    @property
    def pooled(self) -> Statistics:
        return Statistics(tuple(holder._on(self.device) for holder in self.each()), self.learning)

    @pooled.setter
    def pooled(self, statistics: Statistics) -> None:
        for holder, moments in zip(self.each(), statistics.moments, strict=True):
            holder._moments = moments
        self.learning = statistics.learning


class HoldsStatistics:
    """The attributes that the normalising wrappers share."""

    _slot: Any
    _statistics_name: ClassVar[str]
    epsilon = Setting()

    @property
    def update_running_mean(self) -> bool:
        """Set it to False to freeze the statistics."""
        return bool(self._slot.learning)

    @update_running_mean.setter
    def update_running_mean(self, update: bool) -> None:
        self._slot.learning = torch.full_like(self._slot.learning, check.flag("update_running_mean", update))

    def statistics(self) -> dict[str, Any]:
        """A copy of the statistics and of `update_running_mean`, for any front and any number of envs."""
        saved = None
        for path, holder in zip(self._slot.layer.shapes, self._slot.each(), strict=True):
            saved = with_part(saved, path, holder.state_dict())
        return {
            "format": FORMAT,
            self._statistics_name: saved,
            "update_running_mean": self.update_running_mean,
        }

    def load_statistics(self, state: Mapping[str, Any]) -> None:
        """Restore what `statistics` returned, or raise a ValueError and change nothing."""
        name = self._statistics_name
        state = state.get("statistics", state) if isinstance(state, Mapping) else state
        if not isinstance(state, Mapping) or not {"format", name, "update_running_mean"} <= set(state):
            raise ValueError(f"these are not the saved statistics of {type(self).__name__}: {state!r:.80}")
        if state["format"] != FORMAT:
            raise ValueError(
                f"the statistics have format {state['format']!r}; this sekai reads format {FORMAT}"
            )
        saved = self._by_layer(state[name], f"the saved {name}")
        moments = tuple(holder._read(one) for holder, one in zip(self._slot.each(), saved, strict=True))
        self.update_running_mean = state["update_running_mean"]
        self._slot.pooled = Statistics(moments, self._slot.learning)
        self._slot.settle()

    def _replace_holders(self, holders: Any) -> None:
        name, shapes = self._statistics_name, self._slot.layer.shapes.values()
        for holder, shape in zip(self._by_layer(holders, name), shapes, strict=True):
            if not isinstance(holder, RunningMeanStd) or holder.shape != shape:
                raise ValueError(f"{name} needs a RunningMeanStd of shape {shape}, got {holder!r:.80}")
        self._slot.holders = holders
        self._slot.settle()

    def _by_layer(self, nested: Any, name: str) -> list[Any]:
        paths = list(self._slot.layer.shapes)
        try:
            return [part_at(nested, path) for path in paths]
        except (KeyError, TypeError, IndexError):
            raise ValueError(f"{name} must have the parts {paths}") from None


class HoldsObservationStatistics(HoldsStatistics):
    _statistics_name = "obs_rms"
    clip = Setting()

    @property
    def obs_rms(self) -> Any:
        """A RunningMeanStd, or a dict of them for a Dict observation."""
        return self._slot.holders

    @obs_rms.setter
    def obs_rms(self, holders: Any) -> None:
        self._replace_holders(holders)


class HoldsReturnStatistics(HoldsStatistics):
    _statistics_name = "return_rms"
    gamma = Setting()

    @property
    def return_rms(self) -> RunningMeanStd:
        """Of the discounted return."""
        return self._slot.holders

    @return_rms.setter
    def return_rms(self, holder: RunningMeanStd) -> None:
        self._replace_holders(holder)
