"""The market and the state that an env shares with its wrappers, and the changing of its parameters."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any

import numpy as np
import torch

from sekai._engine.backends import Settings
from sekai._engine.state import EnvState
from sekai._engine.streams import unseeded_streams
from sekai._parameters.settings import PlainMarkets, settings_of, swept_values
from sekai._parameters.variation import Variation
from sekai._tensors.trees import copied
from sekai.dynamics import Dynamics
from sekai.utils._fingerprint import fingerprint
from sekai.utils._planned import planned_place
from sekai.utils._warnings import warn


class Common:
    """Of `num_envs` envs, or of a single env if that is None.

    Attributes:
        original: the market as it was given.
        dynamics: its copy on the device and in the dtype.
        variation: the parameters that differ between envs.
        envs: [N] the envs' places in a `PerEnv`, which several single envs of a vector env may share.
    """

    def __init__(self, dynamics: Dynamics, num_envs: int | None, settings: Settings) -> None:
        self._num_envs, self._settings, device = num_envs, settings, settings.device
        first, self._among = planned_place() if num_envs is None else (0, num_envs)
        self._places = slice(first, first + (num_envs or 1))
        _require_effect(dynamics)
        self.original, (self.dynamics, self.variation) = dynamics, self._bound(dynamics)
        # Only now is it known that the batch is not absurdly large.
        self.envs = torch.arange(self._places.start, self._places.stop, device=device)
        self.opener = self.dynamics.opener(num_envs, device)
        self.state = EnvState(opener=self.opener._first_memory())
        if num_envs is not None:
            zero = torch.zeros(1, dtype=torch.int64, device=device)
            streams = unseeded_streams(num_envs, settings.env_offset, device)
            self.state = self.state._replace(streams=streams, samples=zero, invalid=zero.clone())
        self.version = 0  # goes up with every change that the backends do not know of
        self.wrappers_made = 0
        self.running_hook: str | None = None  # a user's hook that must not read `state`, while it runs
        self.observed_parameters: set[str] = set()  # the varied ones that a wrapper shows
        self._sweep: PlainMarkets | None = None  # the plain markets of a `PerEnv`, once asked for

    def __getstate__(self) -> dict[str, Any]:
        """The state may lie in a kernel's memory, which later steps write to, and a pipe would share."""
        return vars(self) | {"state": copied(self.state)}

    def adopt(
        self, dynamics: Dynamics, changed: str, state: EnvState, rng: np.random.Generator | None
    ) -> EnvState:
        """Take `dynamics`, which differs in the parameter `changed`, and return `state` as it needs that.

        Only a single env has an `rng`.
        """
        bound, variation = self._bound(dynamics)
        for name in self.observed_parameters:
            if name not in variation.varied or variation.shape_of(name) != self.variation.shape_of(name):
                raise ValueError(
                    f"a ParameterObservation shows {name}, so that must stay a Uniform, LogUniform or PerEnv "
                    "of the same shape; Uniform(x, x) holds it at x"
                )
        _require_effect(dynamics, changed)
        if changed in dynamics.opener_parameters:
            self.opener = bound.opener(self._num_envs, self._settings.device)
            state = state._replace(opener=self.opener._first_memory())
        if state.market is not None:
            for part in bound._host_parts:
                if part not in self.dynamics._host_parts:  # it joins in mid-episode, with no memory
                    part.restart(None)
            if rng is None:
                values = variation.from_keys(state.streams.key, self.envs)
            else:
                values = variation.from_generator(rng, self.envs)
            kept = variation.unchanged(self.variation, state.parameters.values) if state.parameters else {}
            parameters = variation.parameters(bound, values | kept)
            market = variation.applied(bound, parameters).carry(state.market, changed)
            state = state._replace(market=market, parameters=parameters)
        self.original, self.dynamics, self.variation = dynamics, bound, variation
        self._sweep, self.version = None, self.version + 1
        return state

    def plain_markets(self, running_state: Callable[[], EnvState]) -> PlainMarkets | None:
        """A market with plain parameters for each env. None if no parameter differs between them."""
        if not (varied := self.variation.varied):
            return None
        if (swept := swept_values(varied)) is None:
            values = running_state().parameters.values  # only drawn ones need a running episode
            return settings_of(self.original, {varied[name]: values[name].cpu().numpy() for name in varied})
        if self._sweep is None:
            self._sweep = settings_of(
                self.original, {one: table[self._places] for one, table in swept.items()}
            )
        return self._sweep

    def _bound(self, dynamics: Dynamics) -> tuple[Dynamics, Variation]:
        """The market and its varied parameters, on the device and in the dtype."""
        device, dtype = self._settings.device, self._settings.dtype
        if self._settings.differentiable and dynamics._host_parts:
            name = dynamics._host_parts[0].name
            raise ValueError(f"differentiable=True needs torch throughout, but {name} runs in NumPy")
        if self._num_envs is None:
            for part in dynamics._host_parts:
                part.batched = False
        else:
            dynamics.check_batch(self._num_envs)
        bound, variation = dynamics.to(device, dtype), Variation(dynamics)
        vars(bound).pop("parameters", None)  # the original's, cached
        variation.require_envs(self._among)
        return bound, variation.to(device, dtype)


def _require_effect(market: Dynamics, changed: str | None = None) -> None:
    """Refuse the parameter `changed`, or else any that was given, if the others leave it without effect."""
    defaults = {one.name: one.default for one in fields(market)}
    for name, reason in market._without_effect().items():
        is_given = fingerprint(getattr(market, name)) != fingerprint(defaults[name])
        if name != changed and (changed is not None or not is_given):
            continue
        if name != "capital":
            raise ValueError(f"{name} would have no effect: {reason}")
        warn(f"capital is ignored: {reason}")  # it describes the account, whichever cost is tried on it
