"""Tiny envs whose observations are known in advance."""

import numpy as np

import sekai


class Script(sekai.Env):
    """Shows `observations` in turn, across episodes, and pays the action."""

    action_space = sekai.Box(-1.0, 3.0, (1,))

    def __init__(self, space, observations, length=10**6):
        self.observation_space, self.observations, self.length, self.shown = space, observations, length, 0

    def _next(self):
        self.shown += 1
        return self.observations[(self.shown - 1) % len(self.observations)]

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return sekai.ResetResult(self._next(), {})

    def step(self, action):
        self.steps += 1
        return sekai.StepResult(
            self._next(), float(action[0]), self.steps == self.length, False, {"steps": self.steps}
        )


def numbers(*values, length=10**6):
    return Script(sekai.Box(-np.inf, np.inf, (1,)), np.array(values, np.float32)[:, None], length)


ONE = np.ones(1, np.float32)
