"""What a market is: frozen parameters, a named state of tensors, and pure functions."""

import dataclasses
from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from sekai._parameters.building import TakesVaried, takes_varied_fields
from sekai._tensors.portable import DeclaresPurity, Portable
from sekai._tensors.random import Draws, Noise
from sekai._tensors.trees import Tree
from sekai.dynamics._opener import Opener
from sekai.dynamics._windows import EpisodeWindows, checked_windows, window_opener
from sekai.spaces import Space
from sekai.spaces._space import numbers_in
from sekai.utils import _checks as check
from sekai.utils._fingerprint import fingerprint
from sekai.utils._host import HostPart


class Outcome(NamedTuple):
    """What one step did to N envs."""

    reward: Tensor  # [N]
    terminated: Tensor  # [N] bool
    truncated: Tensor  # [N] bool
    details: Any = None  # whatever `Dynamics.info` needs beyond the new state
    faults: tuple[Tensor, ...] = ()  # [N] bool for each of `Dynamics.faults`


@dataclasses.dataclass(frozen=True, eq=False)
class Dynamics(DeclaresPurity, TakesVaried, Portable):
    """A market, written once for single, vector and tensor envs.

    A subclass is a frozen dataclass of parameters. Its `__post_init__` validates them and calls `assign`
    with the clean values, `observation_space`, `action_space` and any constant tensors. Its state is a
    NamedTuple of tensors [N, ...] with an int64 field `elapsed`, the steps taken in the episode.
    `start`, `step`, `observe`, `mask` and `info` are pure: no branch on a tensor's value, no loop over
    envs, no generator and no NumPy. A subclass that also reads nothing but its arguments and its own
    attributes says `pure = True`, and then runs as fast as the built-in markets. A real parameter
    that it lists in `varying` may be a `Uniform`, `LogUniform` or `PerEnv`; its methods then see a
    tensor [N].
    """

    # Set through `assign` or overridden; as class variables they are not parameters.
    observation_space: ClassVar[Space]
    action_space: ClassVar[Space]
    horizon: ClassVar[int | None] = None  # the step on which every episode has ended
    ends_early: ClassVar[bool] = True  # False promises that none ends sooner: a clock then replaces `done`
    start_draws: ClassVar[Draws] = Draws()
    step_draws: ClassVar[Draws] = Draws()
    idle_action: ClassVar[float] = 0  # stands in for an invalid action on an accelerator
    read_only: ClassVar[tuple[str, ...]] = ()  # parameters that size the state or the spaces
    exposed: ClassVar[tuple[str, ...]] = ()  # derived attributes that an env shows beside the parameters
    aliases: ClassVar[Mapping[str, str]] = {}  # derived attributes, and the parameter that setting one sets
    opener_parameters: ClassVar[tuple[str, ...]] = ()  # setting one of these makes a new opener
    _integer_uniforms: ClassVar[bool] = False  # whether it takes them as `KeyedNoise` draws them, unrounded
    # If set, actions, observations, masks, rewards and infos have a second axis, of that many agents.
    _agents: ClassVar[int | None] = None
    _waits_for_device: ClassVar[bool] = False  # whether its step, though pure, has an operator that does
    masks_actions: ClassVar[bool] = False  # whether `mask` returns a tensor
    on_host: ClassVar[bool] = False  # `start` or `step` reads values, and so is neither traced nor compiled
    _host_parts: ClassVar[tuple[HostPart, ...]] = ()  # the NumPy objects that `step` calls
    faults: ClassVar[tuple[str, ...]] = ()  # the message of the error that each of `Outcome.faults` raises

    _unused_in_graphs: ClassVar[tuple[str, ...]] = ("horizon", "idle_action")
    _holds_parameters = _is_a_market = True
    _find_settings: ClassVar[Any] = None  # set on a copy that holds each env's own parameters

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "__post_init__" in vars(cls):
            cls.__post_init__ = takes_varied_fields(vars(cls)["__post_init__"])  # type: ignore[attr-defined]

    def assign(self, **attributes: Any) -> None:
        """Set attributes from `__post_init__`, although the dataclass is frozen."""
        vars(self).update(attributes)

    def start(self, noise: Noise, opening: Tree) -> Any:
        """The first state of M episodes. `noise.normals` is [M, k] even for k = 0, in the env's dtype."""
        raise NotImplementedError

    def step(self, state: Any, action: Tensor, noise: Noise) -> tuple[Any, Outcome]:
        """Advance N envs. The action is finite and of the right shape, but may lie beyond its bounds."""
        raise NotImplementedError

    def _step_live(self, state: Any, action: Tensor, noise: Noise, live: Tensor) -> tuple[Any, Outcome]:
        """`step`, of which only the envs in `live` [N] are kept. One with side effects skips the rest."""
        return self.step(state, action, noise)

    def observe(self, state: Any) -> Tree:
        """Tensors [N, ...] nested as `observation_space` is."""
        raise NotImplementedError

    def mask(self, state: Any) -> Tensor | None:
        """Which actions are allowed, as flat bool [N, k]; None for a market that never forbids one."""
        return None

    def info(self, state: Any, details: Any) -> dict[str, Any]:
        """Tensors [N, ...] by name. `details` is the step's `Outcome.details`, and None at a start."""
        return {}

    def labels(self) -> dict[str, np.ndarray]:
        """For info keys that hold row numbers, what a NumPy env shows for each row, such as its date."""
        return {}

    def _label(self, info: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """`info` with its `labels` looked up."""
        return info | {key: table[info[key]] for key, table in self.labels().items()}

    def check_batch(self, num_envs: int) -> None:
        """Refuse a batch of absurd size. A market whose state outgrows its observation checks that too."""
        size = numbers_in(self.observation_space) * (self._agents or 1)
        check.elements("num_envs x the size of an observation", num_envs, size)

    def opener(self, num_envs: int | None, device: torch.device) -> Opener:
        """A new opener for a batch, or for a single env if `num_envs` is None."""
        windows = checked_windows(self)
        return Opener() if windows is None else window_opener(windows, num_envs, device)

    def episode_windows(self) -> EpisodeWindows | None:
        """The windows of the history that this market plays on; None for a simulated market.

        With them, `start` gets each episode's first row as `opening`, int64 [M], and a reset takes the option
        "start". `evaluate` allows for the rows that episodes share, and `backtest` can run the market.
        """
        return None

    def weights_by_asset(self, state: Any, action: Tensor | None) -> Tensor | None:
        """For `backtest`: [N, A] fractions of equity, in the order of the data's columns, or None.

        They are those that `action` trades to, before prices move, or those that are held if it is None.
        """
        return None

    def _acting(self, state: Any) -> Tensor:
        """With several agents, [N, A] bool: those whose actions the next step takes."""
        raise NotImplementedError

    def carry(self, state: Any, changed: str) -> Any:
        """A running state as this market takes it over from one that differed in the parameter `changed`."""
        return state

    @cached_property
    def parameters(self) -> dict[str, Any]:
        """The validated arguments, by name."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def replace(self, name: str, value: object) -> Self:
        """A validated copy with one parameter changed."""
        name = self.aliases.get(name, name)
        if name in self.read_only or name not in self.parameters:
            raise AttributeError(f"{name} is read-only; make a new env to change it")
        changed = dataclasses.replace(self, **{name: value})
        if "read_only" in vars(self):  # it depends on which arguments were first given
            changed.assign(read_only=self.read_only)
        if changed.action_space.shape != self.action_space.shape:
            raise ValueError(f"this {name} would change the shape of an action; make a new env instead")
        before, after = checked_windows(self), checked_windows(changed)
        if before is not None or after is not None:
            # Running episodes would read past the end of their windows.
            if before is None or after is None or not after._has_the_rows_of(before):
                raise ValueError(f"this {name} would change the episodes' windows; make a new env instead")
            samples_anew = name == "sampler" or fingerprint(after.sampler) != fingerprint(before.sampler)
            if samples_anew and name not in changed.opener_parameters:
                changed.assign(opener_parameters=(*changed.opener_parameters, name))
        return changed

    def _without_effect(self) -> dict[str, str]:
        """The parameters that have no effect beside the others, each with a sentence that says why."""
        return {}

    def _column_names(self) -> dict[str, list[str]]:
        """What the columns of an observation stand for, where that depends on the parameters."""
        return {}

    def _fingerprints(self) -> dict[str, str]:
        """The parameters as a snapshot records them."""
        return {name: fingerprint(value) for name, value in self.parameters.items()}


def fraction_left(elapsed: Tensor, n_steps: Tensor | int, dtype: torch.dtype) -> Tensor:
    """[N] from 1 at the start to 0 at the end. It stays 0 if `n_steps` is set below the steps taken."""
    return (n_steps - elapsed).to(dtype).clamp(min=0) / n_steps
