"""The batched fronts' noise in plain Python integers. Stored snapshots continue on these numbers."""

import math

GOLDEN, WORD = 0x9E3779B97F4A7C15, 2**64


def splitmix64(state, n):
    """The `n`-th output of Steele, Lea and Flood's generator, started at `state`."""
    z = (state + n * GOLDEN) % WORD
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % WORD
    z = (z ^ z >> 27) * 0x94D049BB133111EB % WORD
    return z ^ z >> 31


def episode_key(seed, env, episode):
    stream = splitmix64(splitmix64(seed, 1), env)
    return splitmix64(splitmix64(stream, 0), episode)


def draws(key, step, n_uniforms, n_normals):
    """(uniforms, normals) for one step, or for the start if `step` is None. Each step owns 2**32 outputs."""
    before = 0 if step is None else (step + 1) * 2**32
    words = [splitmix64(key, before + 1 + place) for place in range(n_uniforms + n_normals)]
    uniforms = [word % 2**31 / 2**31 for word in words[:n_uniforms]]
    return uniforms, [_box_muller(word) for word in words[n_uniforms:]]


def _box_muller(word):
    radius = math.sqrt(-2 * math.log(((word >> 32) % 2**31 + 0.5) / 2**31))
    return radius * math.cos(2 * math.pi * (word % 2**31) / 2**31)
