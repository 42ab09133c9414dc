"""The hashed noise is SplitMix64, and looks independent along every axis."""

import math

import numpy as np
import pytest
import torch
from pytest import approx

import sekai
from sekai._tensors.random import LARGEST_NORMAL, Draws, KeyedNoise, derive, integers, seed_keys
from tests.reference import streams

SIZE = 100_000
ERROR = 5 / math.sqrt(SIZE)  # five standard errors of a mean with unit variance


def keys(seed=0, episode=0, size=SIZE):
    return derive(derive(seed_keys([seed]), torch.arange(size)), episode)


def noise(key, step=0, dtype=torch.float64):
    at = None if step is None else torch.full_like(key, step)
    return KeyedNoise(Draws(uniforms=2, normals=2))(key, at, dtype)


def test_the_reference_gives_the_published_splitmix64_outputs():
    outputs = [streams.splitmix64(1234567, n) for n in (1, 2, 3)]
    assert outputs == [6457827717110365317, 3203168211198807973, 9817491932198370423]


@pytest.mark.parametrize(("seed", "episode", "step"), [(0, 0, None), (10, 3, 0), (2**64 - 1, 10**6, 10**9)])
def test_noise_equals_plain_splitmix64(seed, episode, step):
    drawn = noise(keys(seed, episode, 5), step)
    for env in range(5):
        uniforms, normals = streams.draws(streams.episode_key(seed, env, episode), step, 2, 2)
        assert drawn.uniforms[env].tolist() == uniforms
        assert drawn.normals[env].tolist() == approx(normals, abs=1e-12)


def test_an_env_steps_on_the_noise_of_its_seed_index_episode_and_step():
    env = sekai.make_tensor(
        "MarketMaking-v0", 3, dtype=torch.float64, env_offset=4, n_steps=2, total_time=2.0, sigma=1.0
    )
    env.reset(seed=9)
    for episode in range(2):
        mids = np.full(3, 100.0)
        for step in range(2):
            mids += [streams.draws(streams.episode_key(9, i, episode), step, 2, 1)[1][0] for i in (4, 5, 6)]
            assert env.step(torch.ones(3, 2))["info", "mid_price"].numpy() == approx(mids, abs=1e-12)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_distributions(dtype):
    uniforms, normals = (part[:, 0].double() for part in noise(keys(), dtype=dtype)[:2])
    assert 0 <= uniforms.min() <= uniforms.max() < 1
    assert normals.abs().max() <= LARGEST_NORMAL
    for power, mean, variance in [(1, 0, 1), (2, 1, 2), (3, 0, 15), (4, 3, 96)]:
        assert float((normals**power).mean()) == approx(mean, abs=ERROR * math.sqrt(variance))
    for levels in (uniforms, torch.special.ndtr(normals)):
        kolmogorov_smirnov = (levels.sort().values - torch.arange(SIZE) / SIZE).abs().max()
        assert kolmogorov_smirnov < 1.95 / math.sqrt(SIZE)


def test_no_correlation_across_draws_steps_envs_episodes_or_seeds():
    key = keys(10)
    parts = [noise(key, step) for step in (None, 0, 1)]
    parts += [noise(other) for other in (key.roll(1), keys(10, episode=1), keys(11))]
    columns = torch.cat([tensor for part in parts for tensor in part[:2]], 1).T
    for values in (columns, (columns - columns.mean(1, keepdim=True)) ** 2):
        assert (torch.corrcoef(values) - torch.eye(len(values))).abs().max() < ERROR


def test_keys_do_not_collide():
    every = torch.cat([keys(seed, episode) for seed in (10, 11, 2**64 + 10) for episode in (0, 1)])
    assert len(every.unique()) == len(every)


def test_integers_are_uniform():
    counts = integers(keys(), 7).bincount()
    assert (counts / SIZE).tolist() == approx([1 / 7] * 7, abs=ERROR * math.sqrt(6) / 7)
