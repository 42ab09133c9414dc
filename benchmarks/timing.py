"""Whole episodes of each front and of its baseline, timed in alternating rounds."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import sekai
from benchmarks import by_hand
from benchmarks.plain_book import PlainBook

BOOK = "LimitOrderBook-v0"
MOST_BOOKS = 1024
ROUNDS = 3
FRONTS = ("compiled", "eager", "make_vec", "make")
BASELINES: dict[str, type[by_hand.ByHand]] = {
    "Trading-v0": by_hand.Trading,
    "Portfolio-v0": by_hand.Portfolio,
    "Market-v0": by_hand.Market,
    "MarketMaking-v0": by_hand.MarketMaking,
    "OptimalExecution-v0": by_hand.OptimalExecution,
    BOOK: PlainBook,
}


def actions(market: str, n: int) -> list[np.ndarray]:
    """An episode of random actions [n, ...], a cycle of eight, none of which ends it early."""
    rng = np.random.default_rng(0)
    if market == "Trading-v0":
        cycle = rng.integers(3, size=(8, n))
    elif market == BOOK:
        cycle = rng.integers((6, 6, 3), size=(8, n, 3))
    else:
        ranges = {"Portfolio-v0": (6, 1), "Market-v0": (11, 1), "MarketMaking-v0": (2, 2)}
        width, high = ranges.get(market, (1, 0.2))
        cycle = high * rng.random((8, n, width), np.float32)
    return [cycle[step % 8] for step in range(BASELINES[market].horizon)]


def player(market: str, front: str, n: int, device: str) -> Callable[[], int]:
    """A function that plays one episode, with its restart, and returns the env steps that it took."""
    n = 1 if (market, front) == (BOOK, "numpy") else n
    moves: list[Any] = actions(market, n)
    if front == "numpy":
        env = BASELINES[market](n)
    elif front == "make":
        env, moves = sekai.make(market), [move[0] for move in moves]
    elif front == "make_vec":
        env = sekai.make_vec(market, n)
    else:
        env = sekai.make_tensor(market, n, device=device, compile=front == "compiled", info=False)
        moves = [torch.as_tensor(move, device=device) for move in moves]
    if front != "numpy":
        env.reset(seed=0)
    waits = front in ("compiled", "eager") and env.device.type == "cuda"

    def play() -> int:
        for move in moves:
            env.step(move)
        if front == "make":
            env.reset()
        if waits:
            torch.cuda.synchronize(device)
        return n * len(moves)

    return play


def timed_rounds(players: dict[str, Callable[[], int]], seconds: float) -> dict[str, list[float]]:
    """Each player's env steps a second in each of the alternating rounds, which share `seconds`."""
    rates: dict[str, list[float]] = {front: [] for front in players}
    for _ in range(ROUNDS):
        for front, play in players.items():
            began = time.perf_counter()
            steps = play()
            while (spent := time.perf_counter() - began) < seconds / ROUNDS:
                steps += play()
            rates[front].append(steps / spent)
    return rates


def measure(market: str, fronts: list[str], n: int, device: str, seconds: float) -> list[dict[str, Any]]:
    """The median env steps a second of the baseline and of each of `fronts`, at `n` envs."""
    players, first = {}, {}
    for front in ("numpy", *fronts):
        began = time.perf_counter()
        players[front] = player(market, front, n, device)
        players[front]()
        first[front] = time.perf_counter() - began
    return [
        {
            "front": front,
            "envs": n,
            "rate": statistics.median(rounds),
            "rounds": rounds,
            "least_seconds": seconds,
            "first_episode_seconds": first[front],
        }
        for front, rounds in timed_rounds(players, seconds).items()
    ]
