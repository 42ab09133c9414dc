import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import sekai
from sekai.tensor import NormalizeObservation, NormalizeReward, TimeLimit

ROOT = Path(__file__).parents[2]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}


def stack(n, offset=0):
    market = sekai.make_tensor("Portfolio-v0", n, env_offset=offset, dtype=torch.float64, episode_length=4)
    return TimeLimit(NormalizeReward(NormalizeObservation(market)), 10)


def moments(env):
    holders = [*env.get_attr("obs_rms").values(), env.get_attr("return_rms")]
    return [torch.stack(holder._moments) for holder in holders]


def play(n, offset):
    """The paths, and the statistics after each sync."""
    paths, synced = [], []

    def advance(env):
        for _ in range(5):
            paths.append(env.step(torch.ones(n, 6))["info", "asset_returns"])

    def sync(env):
        env.sync()
        synced.append(moments(env))

    env = stack(n, offset)
    env.reset(seed=3)
    advance(env)
    sync(env)
    advance(env)
    sekai.evaluate(env, sekai.baselines.equal_weight, episodes=n, seed=1)
    resumed = stack(n, offset)
    resumed.load_state_dict(env.state_dict())
    sync(resumed)
    sync(resumed)
    loaded = stack(n, offset)
    loaded.env.load_statistics(resumed.env.statistics())
    loaded.env.env.load_statistics(resumed.env.env.statistics())
    loaded.reset(seed=4)
    advance(loaded)
    sync(loaded)
    return torch.stack(paths), synced


@pytest.mark.slow
def test_two_ranks_are_one_process(tmp_path):
    command = [sys.executable, __file__, str(tmp_path)]
    ranks = [subprocess.Popen([*command, str(rank)], env=os.environ | LOOPBACK) for rank in range(2)]
    try:
        paths, synced = play(8, 0)
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(torch.cat([first[0], second[0]], 1), paths, rtol=0, atol=1e-15)
    torch.testing.assert_close(first[1], second[1], rtol=0, atol=0)
    torch.testing.assert_close(first[1], synced, rtol=1e-9, atol=1e-14)


def test_damaged_baselines_change_nothing():
    env = stack(2)
    env.reset(seed=0)
    snapshot = env.state_dict()
    env.step(env.sample_action())
    before = moments(env)
    with pytest.raises(ValueError, match="damaged"):
        env.load_state_dict({**snapshot, "baselines": {}})
    torch.testing.assert_close(moments(env), before, rtol=0, atol=0)


@pytest.mark.slow
def test_the_example_trains_under_torchrun():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    example = [ROOT / "examples" / "train_distributed.py", "--iterations", "2", "--no-compile"]
    done = subprocess.run(
        [sys.executable, *launch.split(), "--local-addr", "127.0.0.1", *example],
        env=os.environ | LOOPBACK,
        capture_output=True,
        text=True,
        timeout=180,
    )
    assert done.returncode == 0, done.stderr
    # After the first observation, an episode shows one for each of 200 steps, and that of the restart.
    assert f"2 ranks saw {2 * 512 * (1 + 2 * 201):,} observations" in done.stdout


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    torch.distributed.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=2)
    torch.save(play(*[(3, 0), (5, 3)][rank]), folder / f"{rank}.pt")
    torch.distributed.destroy_process_group()
