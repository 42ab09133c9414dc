"""Two of the default markets in JAX, tuned by hand: float32, with no checks and no info.

A batch draws from one key, and computes a restart only on the step that needs it, where a `vmap` of one env
would compute one on every step. Importing this module limits XLA to one thread.
"""

import math
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"
os.environ["PJRT_NPROC"] = "1"  # idle threads of its pool would spin, and more than double the CPU time

import jax
import jax.numpy as jnp

from benchmarks import by_hand

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_cpu_enable_async_dispatch", False)
State = dict[str, jax.Array]  # each [n, ...]


class MarketMaking:
    horizon, rollout = 200, 25

    def start(self, key: jax.Array, n: int) -> State:
        return {name: jnp.zeros(n) for name in ("inventory", "mid", "wealth")}

    def advance(self, key: jax.Array, state: State, action: jax.Array) -> tuple[State, jax.Array]:
        dt, offsets, inventory = 1 / self.horizon, action.clip(0, 5), state["inventory"]
        for_fills, for_the_price = jax.random.split(key)
        hit = jax.random.uniform(for_fills, action.shape) < 1 - jnp.exp(-140 * dt * jnp.exp(-1.5 * offsets))
        bought, sold = hit[:, 0] & (inventory < 50), hit[:, 1] & (inventory > -50)
        inventory = inventory + bought - sold
        mid = state["mid"] + 2 * math.sqrt(dt) * jax.random.normal(for_the_price, inventory.shape)
        spread = bought * offsets[:, 0] + sold * offsets[:, 1]
        wealth = state["wealth"] + spread + inventory * (mid - state["mid"])
        # From differences of the state, or XLA would draw the normals again for the reward.
        reward = wealth - state["wealth"] - 0.2 * dt * inventory**2
        return {"inventory": inventory, "mid": mid, "wealth": wealth}, reward

    def observe(self, state: State, elapsed: jax.Array) -> Any:
        time_left = jnp.full_like(state["mid"], 1 - elapsed / self.horizon)
        return jnp.stack([state["inventory"] / 50, time_left], 1)


class Portfolio:
    horizon, rollout = 252, 28

    def start(self, key: jax.Array, n: int) -> State:
        weights = jnp.zeros((n, 6)).at[:, -1].set(1)
        return {"returns": self._moves(key, n, 30), "weights": weights, "equity": jnp.ones(n)}

    def advance(self, key: jax.Array, state: State, action: jax.Array) -> tuple[State, jax.Array]:
        scores, moves = jnp.maximum(action, 0), self._moves(key, len(action))
        target = scores / scores.sum(1, keepdims=True)
        cost = 1e-3 * jnp.abs(target - state["weights"])[:, :-1].sum(1)
        grown = target * jnp.pad(jnp.exp(moves), ((0, 0), (0, 1)), constant_values=1)
        gross = grown.sum(1)
        growth = gross * (1 - cost)
        returns = jnp.concatenate([state["returns"][:, 1:], moves[:, None]], 1)
        after = {"returns": returns, "weights": grown / gross[:, None], "equity": state["equity"] * growth}
        return after, jnp.log(growth)

    def observe(self, state: State, elapsed: jax.Array) -> Any:
        return {"returns": state["returns"], "weights": state["weights"]}

    def _moves(self, key: jax.Array, *shape: int) -> jax.Array:
        """[*shape, 5] log returns."""
        normals = jax.random.normal(key, (*shape, 5))
        return by_hand.Portfolio.drift[:, 0] + normals @ by_hand.Portfolio.mixing.T


MARKETS = {"MarketMaking-v0": MarketMaking(), "Portfolio-v0": Portfolio()}


class Batch:
    """`n` envs whose episodes end together. With `scans`, one call takes a whole rollout of steps."""

    def __init__(self, market: str, n: int, scans: bool) -> None:
        self.market, self.n, self.scans = MARKETS[market], n, scans
        key = jax.random.PRNGKey(0)
        self._carry = jax.tree.map(jnp.copy, (key, jnp.int32(0), self.market.start(key, n)))
        self._call = jax.jit(self._rollout if scans else self._step, donate_argnums=0)

    def calls(self, moves: list[np.ndarray]) -> list[jax.Array]:
        """An episode of actions [n, ...], as the arguments of `step`."""
        if not self.scans:
            return [jnp.asarray(move) for move in moves]
        length = self.market.rollout
        return [jnp.stack(moves[first : first + length]) for first in range(0, len(moves), length)]

    def step(self, action: jax.Array) -> tuple[Any, jax.Array, jax.Array]:
        """(observation, reward, done), with a leading axis of steps if it scans."""
        self._carry, result = self._call(self._carry, action)
        result[1].block_until_ready()
        return result

    def _rollout(self, carry: Any, actions: jax.Array) -> Any:
        return jax.lax.scan(self._step, carry, actions)

    def _step(self, carry: Any, action: jax.Array) -> Any:
        (key, elapsed, state), market = carry, self.market
        key, own = jax.random.split(key)
        state, reward = market.advance(own, state, action)
        elapsed = (elapsed + 1) % market.horizon
        state = jax.lax.cond(
            elapsed == 0, lambda _: market.start(jax.random.fold_in(own, 1), self.n), lambda same: same, state
        )
        return (key, elapsed, state), (market.observe(state, elapsed), reward, jnp.full(self.n, elapsed == 0))


def collecting(market: str, action: np.ndarray, steps: int, hidden: int | None) -> Callable[[], Any]:
    """A function that collects a batch [steps, n, ...] in one `lax.scan`, with each observation once.

    The policy is the constant `action` [n, k], or else a network with one layer of `hidden` units.
    """
    batch, (n, outputs) = Batch(market, len(action), scans=True), action.shape

    def flat(observation: Any) -> jax.Array:
        return jnp.concatenate([part.reshape(n, -1) for part in jax.tree.leaves(observation)], 1)

    def step(weights: Any, carry: Any, _: None) -> Any:
        seen = batch.market.observe(carry[2], carry[1])
        chosen = weights if hidden is None else jax.nn.sigmoid(jnp.tanh(flat(seen) @ weights[0]) @ weights[1])
        carry, (_, reward, done) = batch._step(carry, chosen)
        return carry, (seen, chosen, reward, done)

    weights: Any = jnp.asarray(action)
    if hidden is not None:
        inputs = flat(batch.market.observe(batch._carry[2], batch._carry[1])).shape[1]
        shapes, key = ((inputs, hidden), (hidden, outputs)), jax.random.PRNGKey(1)
        weights = [0.1 * jax.random.normal(key, shape) for shape in shapes]
    scan = jax.jit(lambda carry, own: jax.lax.scan(partial(step, own), carry, length=steps), donate_argnums=0)

    def collect() -> Any:
        batch._carry, collected = scan(batch._carry, weights)
        return jax.block_until_ready(collected)

    return collect
