"""What the markets whose prices come from a model share: the feed, its limits and the opener."""

from collections.abc import Mapping
from typing import Any

from sekai.dynamics._opener import Opener, Restart
from sekai.dynamics._windows import MAX_HOST_ENVS
from sekai.finance._prices._feeds import Feed, ModelFeed
from sekai.finance._prices._samplers import RandomStart
from sekai.finance._prices._table_feeds import HostModelFeed
from sekai.finance._prices.models._base import check_path, refuse_varied_on_host, stays_on_device
from sekai.utils import _checks as check


def model_feed(
    model: Any,
    lookback: int,
    steps: int,
    steps_name: str,
    *,
    exogenous: tuple[str, ...] = (),
    takes_gaps: bool = False,
    flags: bool = False,
) -> Feed:
    """A feed that steps `model` in torch if it can, and otherwise simulates whole episodes on the host.

    An episode has `steps` steps. `steps_name` is what the market calls that parameter, for errors.
    """
    if unknown := [name for name in exogenous if name not in model.state_spec()]:
        raise ValueError(f"exogenous names {unknown[0]!r}, but the model has {list(model.state_spec())}")
    if getattr(model, "lists_assets", False) and not takes_gaps:
        raise ValueError("the model lists and delists assets; only Market-v0 takes such a model")
    if stays_on_device(model):
        return ModelFeed(model, max(lookback, 1), exogenous, flags)  # it always keeps the latest row
    refuse_varied_on_host(model)
    check_path(f"(lookback + {steps_name})", lookback + steps, model.n_assets)
    return HostModelFeed(model, lookback, steps, exogenous, takes_gaps, flags)


def check_host_batch(feed: HostModelFeed, num_envs: int, path_name: str) -> None:
    """Refuse a batch with too many paths from the host. `path_name` words a path's size, for errors."""
    check.size("num_envs, with a model that runs on the host,", num_envs, MAX_HOST_ENVS)
    check.elements(f"num_envs x {path_name}", num_envs, feed.n_rows - 1, feed.n_assets)


def ignored_sampler(sampler: object) -> dict[str, str]:
    """Why `sampler` has no effect on a simulated market, unless it is the default."""
    if type(sampler) is RandomStart:
        return {}
    return {"sampler": "it picks windows of a price history, and this market is simulated"}


class SimulationOpener(Opener):
    """A simulated market has no rows to choose from, but its model may have to run on the host."""

    def __init__(self, feed: Feed | None) -> None:
        self.feed = feed if isinstance(feed, HostModelFeed) else None
        self.on_host, self.pure = self.feed is not None, self.feed is None

    def read_options(self, options: Mapping[str, Any]) -> None:
        if options.get("start") is not None:
            raise ValueError("the reset option 'start' needs a price history; this market is simulated")
        super().read_options({name: value for name, value in options.items() if name != "start"})

    def open(self, restart: Restart) -> Any:
        return None if self.feed is None else self.feed.simulate(restart.generators)

    def state_dict(self) -> dict[str, Any]:
        return {} if self.feed is None else {"model": self.feed.host.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.feed is not None:
            self.feed.host.load_state_dict(state["model"])
