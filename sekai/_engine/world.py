"""One running market, which an env and all wrappers around it share, and the base of what steps it."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch

from sekai._engine.layer import Layer
from sekai._engine.state import EnvState
from sekai._parameters.settings import Settings, settings_of, swept_values
from sekai._parameters.variation import Variation
from sekai._tensors.trees import tree_map
from sekai.dynamics import Dynamics
from sekai.errors import ResetRequired
from sekai.utils._planned import planned_place


class World:
    """The parameters and the state of a batch of `num_envs`, or of a single env if that is None.

    `original` is the market as it was given, and `dynamics` is its copy on the device and in the dtype.
    `variation` has the parameters that differ between envs.
    """

    def __init__(
        self,
        dynamics: Dynamics,
        num_envs: Any,
        device: torch.device,
        dtype: torch.dtype,
        shown_dtype: torch.dtype | None = None,
    ) -> None:
        self.num_envs, self.device, self.dtype, self._shown_dtype = num_envs, device, dtype, shown_dtype
        self.dynamics, self.original = self._bound(dynamics), dynamics
        # A single env may be one of several that a vector env makes, and that share a `PerEnv`.
        self.place, self._among = planned_place() if num_envs is None else (0, int(num_envs))
        self.variation = self._variation(dynamics)
        self.observed_parameters: set[str] = set()  # the varied ones that a wrapper shows
        self._sweep: Settings | None = None
        self.opener = self.dynamics.opener(num_envs, device)
        self.state = EnvState(opener=self.opener._first_memory())
        # What the host knows without reading the state: the steps since all rows began together.
        self.clock: int | None = None
        self.version = 0  # goes up with every change that the functions built so far do not know of
        self.wrappers_made = 0
        self.on_cpu = device.type == "cpu"
        dynamics._warn_of_ignored()

    def __getstate__(self) -> dict[str, Any]:
        """A window may be a view of a buffer that later steps write to, and that a pipe would share."""
        return vars(self) | {"state": tree_map(_with_own_memory, self.state)}

    @property
    def reads_are_free(self) -> bool:
        """Whether the host may look at values: there is no device to stall, or the market does so anyway."""
        dynamics = self.dynamics
        return self.on_cpu or dynamics.on_host or dynamics._waits_for_device or self.opener.on_host

    def market_in(self, state: EnvState) -> Dynamics:
        """`dynamics` with each env's own parameters in `state`, for use outside a step."""
        market = self.variation.applied(self.dynamics, state.parameters)
        if state.parameters is not None:
            market.assign(_find_settings=lambda: self.settings(lambda: state))
        return market

    def settings(self, running_state: Callable[[], EnvState]) -> Settings:
        """A plain market for each env. Only drawn parameters need the state, and so a running episode."""
        varied = self.variation.varied
        if (swept := swept_values(varied)) is None:
            values = running_state().parameters.values
            return settings_of(self.original, {varied[name]: values[name].cpu().numpy() for name in varied})
        if self._sweep is None:
            envs = slice(self.place, self.place + (self.num_envs or 1))
            self._sweep = settings_of(self.original, {one: table[envs] for one, table in swept.items()})
        return self._sweep

    def adopt(self, dynamics: Dynamics, changed: str, state: EnvState, draw: Callable[..., Any]) -> EnvState:
        """Run `dynamics`, which differs in the parameter `changed`. Returns `state` for it to continue.

        `draw(variation)` gives values to running episodes, for a parameter that is newly varied.
        """
        bound = self._bound(dynamics)
        variation = self._variation(dynamics)
        for name in self.observed_parameters:
            if name not in variation.varied or variation.shape_of(name) != self.variation.shape_of(name):
                raise ValueError(
                    f"a ParameterObservation shows {name}, so that must stay a Uniform, LogUniform or PerEnv "
                    "of the same shape; Uniform(x, x) holds it at x"
                )
        dynamics._warn_of_ignored(changed)
        if changed in dynamics.opener_parameters:
            self.opener = bound.opener(self.num_envs, self.device)
            state = state._replace(opener=self.opener._first_memory())
        if state.market is not None:
            for part in bound._host_parts:
                if part not in self.dynamics._host_parts:  # it joins in mid-episode, with no memory
                    part.restart(None)
            kept = variation.unchanged(self.variation, state.parameters.values) if state.parameters else {}
            parameters = variation.parameters(bound, draw(variation) | kept)
            market = variation.applied(bound, parameters).carry(state.market, changed)
            state = state._replace(market=market, parameters=parameters)
        self.dynamics, self.original, self.version = bound, dynamics, self.version + 1
        self.variation, self._sweep = variation, None
        return state

    def _variation(self, dynamics: Dynamics) -> Variation:
        variation = Variation(dynamics)
        variation.require_envs(self._among)
        return variation.to(self.device, self.dtype)

    def _bound(self, dynamics: Dynamics) -> Dynamics:
        if self.num_envs is None:
            for part in dynamics._host_parts:
                part.batched = False
        else:
            dynamics.check_batch(self.num_envs)
        bound = dynamics.to(self.device, self.dtype)
        bound.assign(_shown_dtype=self._shown_dtype)
        vars(bound).pop("parameters", None)  # the original's, cached
        return bound


def _with_own_memory(leaf: Any) -> Any:
    is_view = isinstance(leaf, torch.Tensor) and leaf.untyped_storage().nbytes() > leaf.nbytes
    return leaf.clone() if is_view and not leaf.requires_grad else leaf


class Runner:
    """Steps a world under some of the wrappers around it. Each wrapper has a runner of its own."""

    def __init__(self, world: World) -> None:
        self.world = world
        self.layers: tuple[Layer, ...] = ()
        self._keys: dict[int, None] = {}  # of the layers in `EnvState.wrappers`, as an ordered set
        self._has_stores = False
        self._space: Any = None
        self._version = -1  # of the world, when `_built` was made
        self._built: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_version": -1, "_built": None}

    def under(self, layer: Layer) -> Self:
        """A runner of the same world under one more wrapper."""
        outer = copy.copy(self)
        outer.layers, outer._keys = (*self.layers, layer), self._keys | {self.world.wrappers_made: None}
        outer._has_stores = self._has_stores or layer.store is not None
        outer._space = self._space if layer.space is None else layer.space
        self.world.wrappers_made += 1
        self.world.observed_parameters.update(layer.parameter_names)
        return outer

    def set_limit(self, layer: Any, limit: int) -> None:
        """Have `layer` end episodes on another step, under whichever wrappers it runs."""
        layer.max_episode_steps = limit
        self.world.version += 1

    @property
    def market(self) -> Dynamics:
        """The market's parameters and pure functions, on the device."""
        return self.world.dynamics

    def current(self) -> tuple[Dynamics, Any]:
        """The market with each env's own parameters, and its state [N, ...]."""
        state = self.running_tensors()
        return self.world.market_in(state), state.market

    def plain_markets(self) -> Settings | None:
        """A market with plain parameters for each env. None if no parameter differs between them."""
        return self.world.settings(self.running_tensors) if self.world.variation else None

    def running_tensors(self) -> EnvState:
        """`running_state` as the market's functions take it."""
        return self.running_state()

    def read_options(self, options: Sequence[Any]) -> list[Any] | None:
        """Validate a dict of reset options or None for each env. None if there is nothing to read."""
        read = {id(one): one for one in options if one is not None}
        read = {identity: self.world.opener.read_options(one) for identity, one in read.items()}
        return [read.get(id(one)) for one in options] if read else None

    @property
    def observation_space(self) -> Any:
        """The space of the outermost wrapper that changes the observation, or else the market's."""
        return self.world.dynamics.observation_space if self._space is None else self._space

    @property
    def started(self) -> bool:
        """Whether the market and each of the wrappers have been reset."""
        state = self.world.state
        return state.market is not None and state.wrappers.keys() >= self._keys.keys()

    @property
    def state(self) -> EnvState:
        """The state of the market and of these wrappers."""
        state = self.world.state
        if state.wrappers.keys() != self._keys.keys():  # it also holds others', or lacks some of these
            state = state._replace(wrappers={key: state.wrappers.get(key) for key in self._keys})
        if self._has_stores or len(state.shared) != len(self.layers):
            state = state._replace(shared=tuple([layer.store and layer.store.value for layer in self.layers]))
        return state

    @property
    def own_state(self) -> Any:
        """The state of the outermost wrapper; None before its first reset."""
        return self.world.state.wrappers.get(max(self._keys))

    @own_state.setter
    def own_state(self, own: Any) -> None:
        if self.started:
            self.world.state = self.world.state._replace(
                wrappers=self.world.state.wrappers | {max(self._keys): own}
            )

    def running_state(self) -> EnvState:
        """`state`, or ResetRequired if there is no episode yet."""
        state = self.world.state
        fits = state.wrappers.keys() == self._keys.keys() and len(state.shared) == len(self.layers)
        if fits and state.market is not None and not self._has_stores:
            return state  # there is nothing to pick out, and this is called on every step
        if not self.started:
            raise ResetRequired("No episode is running: call reset() first, without a mask")
        return self.state

    def commit(self, state: EnvState, clock: int | None = None) -> None:
        """Make `state` the current one. A step does so last of all, so one that fails changes nothing."""
        world = self.world
        if state.market is None:  # no wrapper has a state yet
            state = state._replace(wrappers={})
        elif world.state.wrappers and not world.state.wrappers.keys() <= state.wrappers.keys():
            state = state._replace(wrappers=world.state.wrappers | state.wrappers)
        try:
            self._write(state, clock)
        except KeyboardInterrupt:  # some stores may hold the new state already
            self._write(state, clock)
            raise

    def _write(self, state: EnvState, clock: int | None) -> None:
        for layer, shared in zip(self.layers, state.shared, strict=True) if self._has_stores else ():
            if layer.store is not None:
                layer.store.value = shared
        self.world.state, self.world.clock = state, clock
