"""The market maker of Avellaneda and Stoikov (2008) in plain Python floats."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from tests.reference.ledger import Step


class State(NamedTuple):
    step: int
    mid: float
    inventory: int
    cash: float


@dataclass(frozen=True)
class MarketMaking:
    s0: float = 100.0
    sigma: float = 2.0
    total_time: float = 1.0
    n_steps: int = 200
    fill_intensity: float = 140.0
    fill_decay: float = 1.5
    risk_aversion: float = 0.1
    max_inventory: int = 50
    order_size: int = 1
    max_offset: float = 5.0
    fill_rule: str = "exponential"

    @property
    def dt(self):
        return self.total_time / self.n_steps

    def reset(self):
        """The first state and its `Step`."""
        state = State(0, self.s0, 0, 0.0)
        return state, self._report(state, 0.0, math.nan, math.nan, False, False)

    def step(self, state, action, uniforms, normal):
        """The next state and its `Step`. A side fills when its uniform (bid, ask) is below its chance."""
        bid_offset, ask_offset = map(self._clip, action)
        bid, ask = state.mid - bid_offset, state.mid + ask_offset
        bid_chance, ask_chance = self._chances(state.inventory, bid_offset, ask_offset)
        bought, sold = float(uniforms[0]) < bid_chance, float(uniforms[1]) < ask_chance

        inventory, cash = state.inventory, state.cash
        if bought:
            inventory, cash = inventory + self.order_size, cash - self.order_size * bid
        if sold:
            inventory, cash = inventory - self.order_size, cash + self.order_size * ask
        mid = state.mid + self.sigma * math.sqrt(self.dt) * float(normal)

        after = State(state.step + 1, mid, inventory, cash)
        reward = wealth(after) - wealth(state) - self.penalty(inventory)
        return after, self._report(after, reward, bid, ask, bought, sold)

    def fill_probability(self, offset):
        arrivals = self.fill_intensity * math.exp(-self.fill_decay * offset) * self.dt
        return {"exponential": 1 - math.exp(-arrivals), "linear": min(arrivals, 1.0)}[self.fill_rule]

    def penalty(self, inventory):
        return 0.5 * self.risk_aversion * self.sigma**2 * self.dt * inventory**2

    def avellaneda_stoikov_action(self, step, inventory):
        """The bid and ask distances from the mid."""
        gamma, k = self.risk_aversion, self.fill_decay
        risk = gamma * self.sigma**2 * (self.total_time - step * self.dt)
        spread = risk + (2 / gamma * math.log(1 + gamma / k) if gamma > 0 else 2 / k)
        reservation_minus_mid = -inventory * risk
        return [
            self._clip(spread / 2 - reservation_minus_mid),
            self._clip(spread / 2 + reservation_minus_mid),
        ]

    def mean_return(self, policy):
        """The exact mean episode return of `policy(step, inventory)`."""
        total, chances = 0.0, {0: 1.0}
        for step in range(self.n_steps):
            following = defaultdict(float)
            for inventory, chance in chances.items():
                for probability, after, edge in self._outcomes(inventory, policy(step, inventory)):
                    following[after] += chance * probability
                    total += chance * probability * (edge - self.penalty(after))
            chances = following
        return total

    def final_wealth(self, policy):
        """The exact mean and standard deviation of the final wealth under `policy(step, inventory)`."""
        # For each inventory: E[1], E[wealth] and E[wealth ** 2] over the paths that hold it.
        moments = {0: [1.0, 0.0, 0.0]}
        for step in range(self.n_steps):
            following = defaultdict(lambda: [0.0, 0.0, 0.0])
            for inventory, (chance, first, second) in moments.items():
                for probability, after, edge in self._outcomes(inventory, policy(step, inventory)):
                    gain_squared = edge**2 + after**2 * self.sigma**2 * self.dt
                    following[after][0] += probability * chance
                    following[after][1] += probability * (first + chance * edge)
                    following[after][2] += probability * (second + 2 * first * edge + chance * gain_squared)
            moments = following
        _, mean, mean_square = map(sum, zip(*moments.values(), strict=True))
        return mean, math.sqrt(mean_square - mean**2)

    def _outcomes(self, inventory, action):
        """Each way that a step can go: its probability, the next inventory and the spread earned."""
        bid_offset, ask_offset = map(self._clip, action)
        bid_chance, ask_chance = self._chances(inventory, bid_offset, ask_offset)
        for bought, p_bid in ((0, 1 - bid_chance), (self.order_size, bid_chance)):
            for sold, p_ask in ((0, 1 - ask_chance), (self.order_size, ask_chance)):
                if p_bid * p_ask > 0:
                    yield p_bid * p_ask, inventory + bought - sold, bought * bid_offset + sold * ask_offset

    def _chances(self, inventory, bid_offset, ask_offset):
        """A side whose fill would pass the inventory limit is not quoted."""
        can_buy = inventory + self.order_size <= self.max_inventory
        can_sell = inventory - self.order_size >= -self.max_inventory
        return (
            self.fill_probability(bid_offset) if can_buy else 0.0,
            self.fill_probability(ask_offset) if can_sell else 0.0,
        )

    def _clip(self, offset):
        return min(max(float(offset), 0.0), self.max_offset)

    def _report(self, state, reward, bid, ask, bought, sold):
        observation = [state.inventory / self.max_inventory, 1 - state.step / self.n_steps]
        info = {
            "mid_price": state.mid,
            "inventory": state.inventory,
            "cash": state.cash,
            "wealth": wealth(state),
            "bid": bid,
            "ask": ask,
            "bid_filled": bought,
            "ask_filled": sold,
            "timestamp": state.step * self.dt,
            "dt": self.dt,
        }
        return Step(observation, reward, state.step == self.n_steps, False, info)


def wealth(state):
    return state.cash + state.inventory * state.mid
