"""A batch of single envs in this process."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any

from sekai.core import Env
from sekai.spaces._space import numbers_in
from sekai.utils import _checks
from sekai.utils._planned import making_sub_env, planning_batch
from sekai.vector._looped import EnvFn, LoopedVecEnv, checked_env_fns
from sekai.vector._sub_env import SubEnv


class SyncVecEnv(LoopedVecEnv):
    """The envs that `env_fns` make, held in `envs` and stepped one after another.

    With `autoreset`, a finished sub-env restarts in the same step; without, it freezes until the next
    `reset`. With `copy=False`, infos, attributes and ragged observations may be the sub-envs' own objects.
    """

    copy: bool

    def __init__(self, env_fns: Iterable[EnvFn], *, autoreset: bool = True, copy: bool = True) -> None:
        listed = checked_env_fns(env_fns)
        super().__init__(len(listed), autoreset)
        self.copy = _checks.flag("copy", copy)
        self._sub_envs: list[SubEnv] = []
        try:
            for index, env_fn in enumerate(listed):
                with planning_batch(self.num_envs, _checks.MAX_LOOPED_ELEMENTS), making_sub_env(index):
                    self._sub_envs.append(SubEnv(env_fn, autoreset=self.autoreset, copy=self.copy))
                if len(self._sub_envs) == 1:
                    sizes = self.num_envs, numbers_in(self.envs[0].observation_space)
                    _checks.elements(
                        "num_envs x the size of an observation", *sizes, at_most=_checks.MAX_LOOPED_ELEMENTS
                    )
            if len({id(env.unwrapped) for env in self.envs}) < self.num_envs:
                raise ValueError("env_fns must each make a new env, but two returned the same one")
            self._take_spaces()
        except BaseException:
            self.close()
            raise

    @property
    def envs(self) -> list[Env]:
        """The sub-envs."""
        return [sub_env.env for sub_env in self._sub_envs]

    def close(self) -> None:
        if not self.closed:
            super().close()
            with ExitStack() as closing:  # one env's error must not leave the others open
                for env in reversed(self.envs):
                    closing.callback(env.close)

    def _each(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        results: list[Any] = []
        try:
            for sub_env, given in zip(self._sub_envs, arguments, strict=True):
                results.append(getattr(sub_env, method)(*given))
        except Exception as error:
            error.add_note(f"Raised by sub-env {len(results)}")
            raise
        return results
