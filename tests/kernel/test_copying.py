import numpy as np
import pytest
import torch
from tensordict import TensorDict

import sekai
from sekai._engine.kernel import copying, memory
from sekai.compat._torchrl import _batches

SIZES = [0, 1, 4, 11, 63, 64, 128, 129, 255, 256, 257, 319, 600]


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(
    ("envs", "steps", "chosen"),
    [(1, 1, [0]), (3, 5, range(3)), (17, 4, range(17)), (9, 1, range(9)), (9, 1, [8]), (9, 2, [0, 4, 7])],
)
def test_envs_are_copied_as_numpy_assigns_them_and_nothing_beyond(envs, steps, chosen, streams):
    rng, places = np.random.default_rng(0), np.arange(envs)
    guarded = [np.full(envs * steps * size + 141, 7, np.uint8) for size in SIZES]
    expected = [one.copy() for one in guarded]
    copier = copying.Copier(
        [copying.Job(size, steps * size, size, streams and size >= 128) for size in SIZES], places
    )
    places[: len(chosen)] = chosen
    targets = memory.table_of([one.ctypes.data + 70 for one in guarded])
    for time in range(steps):
        given = [rng.integers(256, size=(envs, size), dtype=np.uint8) for size in SIZES]
        copier(memory.table_of([one.ctypes.data for one in given]), targets, len(chosen), time)
        for whole, one in zip(expected, given, strict=True):
            whole[70:-71].reshape(envs, steps, one.shape[1])[list(chosen), time] = one[: len(chosen)]
    for found, wanted in zip(guarded, expected, strict=True):
        np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_batch_is_its_steps_as_torch_stacks_them(streamed, monkeypatch):
    monkeypatch.setattr(_batches, "_STREAMED_BATCH", 0 if streamed else 2**60)
    generator = torch.Generator().manual_seed(0)

    def step():
        entries = {
            str(size): torch.randint(256, (17, size), generator=generator).byte() for size in SIZES[1:]
        }
        return TensorDict(entries | {"flag": torch.zeros(17, dtype=torch.bool)}, [17])

    writer = _batches.BatchWriter(step().zero_(), 4, None)
    for _ in range(2):
        steps = [step() for _ in range(4)]
        for time, one in enumerate(steps):
            writer.write(time, one)
        assert (writer.finish() == torch.stack(steps, 1)).all()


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
