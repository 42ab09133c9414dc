"""Making the exact engine read the random numbers of a batch of books."""

import itertools

import torch

from sekai._tensors.random import BITS, Draws, KeyedNoise, derive, integer_pairs
from sekai.finance import ZeroIntelligenceFlow
from sekai.finance._book.batched import tape


class Replay(ZeroIntelligenceFlow):
    """Every call reads on from the same `events`."""

    def _tape(self, rng):
        return self.events


def episode_keys(batch):
    return batch._runner.state.streams.key


def step_keys(batch):
    return KeyedNoise(Draws())(episode_keys(batch), batch.elapsed_steps, torch.float64).key


def events(batch, key, counter):
    """The endless tape of one `key`. It advances `counter` for each event."""
    for first in itertools.count(0, 200):
        numbers = torch.arange(first, first + 200)[:, None]
        block = tape.events(key[None], numbers, *batch.dynamics._tables)
        for event in zip(*(column[:, 0].tolist() for column in block), strict=True):
            next(counter)
            yield event


class ClockDraws:
    """Stands in for the generator of a LimitOrderBookMarket during one step."""

    def __init__(self, key, market):
        draws = integer_pairs(derive(key[None], 0), torch.arange(market.n_agents)[:, None])
        waits, self.turns = ((draw[:, 0].double() / 2**BITS).tolist() for draw in draws)
        self.waits = iter([waits[market.possible_agents.index(agent)] for agent in market.acting])

    def shuffle(self, turns):
        turns.sort(key=lambda turn: self.turns[turn[0]])

    def uniform(self, low, high):
        return low + (high - low) * next(self.waits)
