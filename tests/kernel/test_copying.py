import numpy as np
import pytest
import torch

import sekai
from sekai._engine.kernel import copying, memory


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(("envs", "steps"), [(1, 1), (3, 5), (17, 4)])
def test_steps_are_copied_as_numpy_stacks_them_and_nothing_beyond(envs, steps, streamed, monkeypatch):
    monkeypatch.setattr(copying, "_STREAMED_BATCH", 0 if streamed else 2**60)
    sizes, rng = [1, 1, 4, 11, 63, 64, 255, 256, 257, 319, 600], np.random.default_rng(0)
    guarded = [np.full(envs * steps * size + 141, 7, np.uint8) for size in sizes]
    arrays = [one[70:-71].reshape(envs, steps, -1) for one in guarded]
    copier = copying.StepCopier(envs, steps, sizes)
    copier.begin(memory.Results([(array, array.ctypes.data) for array in arrays], []))
    given = [rng.integers(256, size=(steps, envs, size), dtype=np.uint8) for size in sizes]
    given[0][:] = 0
    for time in range(steps):
        copier.write(time, [one[time].ctypes.data for one in given])
    for array, one, whole in zip(copier.finish(), given, guarded, strict=True):
        np.testing.assert_array_equal(array, one.swapaxes(0, 1))
        assert (whole[:70] == 7).all() and (whole[-71:] == 7).all()


def test_the_results_of_a_whole_rollout_are_used_again_and_never_while_they_are_held(monkeypatch):
    env, action = sekai.make_tensor("MarketMaking-v0", 4, info=False), torch.ones(4, 2)

    def rollout(steps):
        results = [(result := env.step(action), result.clone()) for _ in range(steps)]
        assert result is results[-1][0] and all((held == copy).all() for held, copy in results)

    env.reset(seed=0)
    rollout(20)
    monkeypatch.setattr(memory, "allocate", lambda *_: pytest.fail("it took new memory"))
    rollout(15)
    rollout(15)
