"""Whole episodes of each front and of its baseline, timed in alternating rounds."""

import contextlib
import os
import statistics
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

import sekai
from benchmarks import by_hand
from benchmarks.plain_book import PlainBook
from benchmarks.plain_replay import PlainReplay

BOOK, REPLAY = "LimitOrderBook-v0", "BookReplay-v0"
ONE_BY_HAND = (BOOK, REPLAY)  # the markets whose baseline is one env in plain Python
MOST_BOOKS = 1024
ROUNDS = 3
CYCLE = 8  # different batches of actions
IN_JAX = ("MarketMaking-v0", "Portfolio-v0")
JAX_FRONTS = ("jax_step", "jax_scan")
FRONTS = ("tensor", "all_cores", "make_vec", "make", *JAX_FRONTS)
BASELINES: dict[str, type[by_hand.ByHand]] = {
    "Trading-v0": by_hand.Trading,
    "Portfolio-v0": by_hand.Portfolio,
    "Market-v0": by_hand.Market,
    "MarketMaking-v0": by_hand.MarketMaking,
    "OptimalExecution-v0": by_hand.OptimalExecution,
    "Hedging-v0": by_hand.Hedging,
    "SignalTrading-v0": by_hand.SignalTrading,
    BOOK: PlainBook,
    REPLAY: PlainReplay,
}


def actions(market: str, n: int) -> list[np.ndarray]:
    """An episode of random actions [n, ...], in a cycle, none of which ends it early."""
    rng = np.random.default_rng(0)
    if market == "Trading-v0":
        cycle = rng.integers(3, size=(CYCLE, n))
    elif market in (BOOK, REPLAY):
        cycle = rng.integers((6, 6, 3), size=(CYCLE, n, 3))
    else:
        ranges = {"Portfolio-v0": (6, 1), "Market-v0": (11, 1), "MarketMaking-v0": (2, 2)}
        width, high = ranges.get(market, (1, 0.2))
        cycle = high * rng.random((CYCLE, n, width), np.float32)
    return [cycle[step % CYCLE] for step in range(BASELINES[market].horizon)]


@contextlib.contextmanager
def threads(count: int) -> Iterator[None]:
    """Meanwhile torch has `count` threads."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class Player:
    """Plays whole episodes of one front, restarts included. Only "all_cores" has several threads."""

    def __init__(self, market: str, front: str, n: int, device: str) -> None:
        self.n = n = 1 if market in ONE_BY_HAND and front == "numpy" else n
        self.front, self.device = front, "cpu"
        self.threads = (os.cpu_count() or 1) if front == "all_cores" else 1
        self.moves: list[Any] = actions(market, n)
        self.steps = len(self.moves)
        if front == "numpy":
            self.env = BASELINES[market](n)
            return
        if front in JAX_FRONTS:
            from benchmarks import in_jax

            self.env = in_jax.Batch(market, n, scans=front == "jax_scan")
            self.moves = self.env.calls(self.moves)
            return
        if front == "make":
            self.env, self.moves = sekai.make(market), [move[0] for move in self.moves]
        elif front == "make_vec":
            self.env = sekai.make_vec(market, n)
        else:
            compile = None if device == "cpu" else True  # a GPU is only quick with CUDA graphs
            self.env = sekai.make_tensor(market, n, device=device, compile=compile, info=False)
            cycle = [torch.as_tensor(move, device=device) for move in self.moves[:CYCLE]]
            self.device, self.moves = device, [cycle[step % CYCLE] for step in range(self.steps)]
        self.env.reset(seed=0)

    def rate(self, seconds: float = 0.0) -> float:
        """Env steps a second, over at least one episode and at least `seconds`."""
        # CPU time leaves out what other programs take, but only one CPU thread can be timed with it.
        clock = time.process_time if (self.threads, self.device) == (1, "cpu") else time.perf_counter
        with threads(self.threads):
            began, episodes = clock(), 0
            while not episodes or clock() - began < seconds:
                self._play()
                episodes += 1
            return episodes * self.n * self.steps / (clock() - began)

    def _play(self) -> None:
        for move in self.moves:
            self.env.step(move)
        if self.front == "make":
            self.env.reset()
        if self.device.startswith("cuda"):
            torch.cuda.synchronize(self.device)


def timed_rounds(players: dict[str, Player], seconds: float) -> dict[str, list[float]]:
    """Each player's env steps a second in each of the alternating rounds, which share `seconds`."""
    rates: dict[str, list[float]] = {front: [] for front in players}
    for player in players.values():
        player.rate()  # this one builds and warms up
    for _ in range(ROUNDS):
        for front, player in players.items():
            rates[front].append(player.rate(seconds / ROUNDS))
    return rates


def measure(market: str, fronts: list[str], n: int, device: str, seconds: float) -> list[dict[str, Any]]:
    """The median env steps a second of the baseline and of each of `fronts`, at `n` envs."""
    players = {front: Player(market, front, n, device) for front in ("numpy", *fronts)}
    return [
        {
            "front": front,
            "envs": n,
            "rate": statistics.median(rates),
            "rounds": rates,
            "least_seconds": seconds,
        }
        for front, rates in timed_rounds(players, seconds).items()
    ]
