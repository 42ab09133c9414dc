"""Snapshots and statistics that a release wrote keep opening, and continue as they did then."""

import io
import pickle
import shutil

import numpy as np
import pytest
import torch

import sekai
from sekai.tensor import _snapshot
from sekai.wrappers import _statistics as statistics
from tests.compatibility import stored
from tests.compatibility.stored import ENVS, NORMALIZED, NORMALIZERS, SNAPSHOTS, STATISTICS
from tests.conformance.helpers import assert_same, leaves

LIBM = 1e-11  # machines differ in the last bits of exp, log and the like
# Stored under a rule that was wrong, so each has a test of its own.
OUTDATED = {SNAPSHOTS / "format_2" / f"{name}.pt" for name in ("book_replay", "execution_replay")}


def every_file(folder, pattern="*"):
    paths = sorted(set(folder.glob(f"format_*/{pattern}.pt")) - OUTDATED)
    return pytest.mark.parametrize("path", paths, ids=lambda path: f"{path.parent.name}-{path.stem}")


def read(path):
    return torch.load(path, weights_only=True)


def assert_shows(actual, expected):
    """A later release may show more."""
    assert_same({name: leaf for name, leaf in leaves(actual).items() if name in expected}, expected, LIBM)


def assert_continues(env, file):
    assert_shows(env.observe(), file["observed"])
    results = []
    for action in file["actions"]:
        assert_same(env.sample_action(), action, LIBM)
        results.append(env.step(action))
    assert_shows(torch.stack(results), file["results"])


def test_every_format_and_market_has_its_files():
    for folder, latest, names in [
        (SNAPSHOTS, _snapshot.FORMAT, ENVS),
        (STATISTICS, statistics.FORMAT, NORMALIZERS),
    ]:
        assert {path.name for path in folder.glob("format_*")} == {f"format_{n + 1}" for n in range(latest)}
        assert {path.stem for path in folder.glob(f"format_{latest}/*.pt")} == set(names)
    built_in = {spec.id for spec in sekai.all_specs() if str(spec.entry_point).startswith("sekai.")}
    assert {make().unwrapped.spec.id for make in ENVS.values()} == built_in


@every_file(SNAPSHOTS)
def test_a_stored_snapshot_continues_over_a_restart(path):
    file, env = read(path), ENVS[path.stem]()
    assert path.parent.name == f"format_{file['snapshot']['format']}"
    env.load_state_dict(file["snapshot"])
    assert env.elapsed_steps.any() and file["results"]["done"][:-1].any(0).all()
    assert_continues(env, file)


@pytest.mark.parametrize(
    ("name", "corrected"),
    [("intraday", ("dt",)), ("narrow", ()), ("labelled", ("cost", "equity", "value", "reward"))],
)
def test_a_snapshot_of_a_market_that_was_corrected_continues_but_for_the_correction(name, corrected):
    file, env = read(SNAPSHOTS / "format_1" / "corrected" / f"{name}.pt"), stored.CORRECTED[name]()
    assert file["snapshot"]["format"] == 1
    env.load_state_dict(file["snapshot"])
    assert_same(env.observe()["info", "equity"], file["observed"]["info/equity"])
    results = leaves(torch.stack([env.step(action) for action in file["actions"]]))
    for key, expected in file["results"].items():
        if key.endswith(corrected):
            assert not torch.allclose(results[key], expected, rtol=1e-6, atol=0)
        else:
            assert_same(results[key], expected, 1e-5 if name == "narrow" else LIBM)


def test_market_making_of_format_2_goes_on_to_either_kind_of_end():
    file = read(SNAPSHOTS / "format_2" / "book_replay.pt")
    marked, closed = stored.recorded("BookReplay-v0", order_size=3, close_out=False), ENVS["book_replay"]()
    marked.load_state_dict(file["snapshot"])
    assert_continues(marked, file)
    closed.load_state_dict(file["snapshot"])
    held = torch.stack([closed.step(action)["info", "inventory"] for action in file["actions"]])
    assert_same(held, file["results"]["info/inventory"] * ~file["results"]["done"])


def test_an_execution_of_format_2_goes_on_with_taken_lots_that_come_back_more_slowly():
    file, env = read(SNAPSHOTS / "format_2" / "execution_replay.pt"), ENVS["execution_replay"]()
    env.load_state_dict(file["snapshot"])
    assert_shows(env.observe(), file["observed"])
    results = torch.stack([env.step(action) for action in file["actions"]])
    expected = {key: leaf for key, leaf in file["results"].items() if not key.endswith(("reward", "_bps"))}
    assert_shows(results, expected)
    # Of an order of 100 lots at about 1,000 ticks, one lot that goes one tick deeper costs 0.1 basis points.
    ticks_deeper = 10 * (file["results"]["reward"] - results["reward"])
    assert ticks_deeper.round().tolist() == [[0, 0], [1, 0], [6, 9], [0, 0], [0, 0]]


def test_a_snapshot_of_format_2_goes_on_with_volumes_that_are_read_differently_but_not_with_other_prices():
    def make(volume, last_price=12.0):
        prices = np.array([10.0, 11, 9, 10, 11, last_price])[:, None]
        data = sekai.finance.MarketData(prices, fields={"volume": np.full((6, 1), volume)})
        return sekai.make_tensor("Trading-v0", 2, data=data, lookback=1, episode_length=3, compile=False)

    earlier, today = make(100.0), make(103.0)
    first = earlier.reset(seed=0)["observation"]
    snapshot = earlier.state_dict()
    with pytest.warns(UserWarning, match="other volumes"):
        today.load_state_dict(snapshot | {"format": 2})
    assert torch.equal(today.observe()["observation"], first)
    for env, refused in [(today, snapshot), (make(100.0, 13.0), snapshot | {"format": 2})]:
        with pytest.raises(ValueError, match="its data is"):
            env.load_state_dict(refused)


def test_a_truncated_or_foreign_file_leaves_the_env_as_it_was():
    path = SNAPSHOTS / "format_1" / "wrapped.pt"
    file, content, env = read(path), path.read_bytes(), ENVS["wrapped"]()
    env.load_state_dict(file["snapshot"])
    for size in (0, 1, 100, len(content) // 2, len(content) - 1):
        with pytest.raises((EOFError, OSError, RuntimeError, ValueError, pickle.UnpicklingError)):
            env.load_state_dict(read(io.BytesIO(content[:size]))["snapshot"])

    other = ENVS["wrapped"]()
    other.reset(seed=1)
    damaged = other.state_dict()
    damaged["tensors"].popitem()
    for foreign in [
        {},
        torch.nn.Linear(2, 2).state_dict(),
        {"format": 1},
        {"format": "pt", "tensors": {}},
        dict.fromkeys(file["snapshot"], 1),
        file,
        damaged,
        read(SNAPSHOTS / "format_1" / "trading.pt")["snapshot"],
        read(STATISTICS / "format_1" / "observation.pt"),
    ]:
        with pytest.raises(ValueError, match="snapshot"):
            env.load_state_dict(foreign)
    assert_continues(env, file)


def raw_and_normalized(front, path):
    """The same step from a bare env, and from one under the stored, frozen statistics."""
    make, module, prefix = {
        "single": (lambda: sekai.make(**NORMALIZED), sekai, ""),
        "vec": (lambda: sekai.make_vec(num_envs=3, **NORMALIZED), sekai, "Vec"),
        "tensor": (lambda: stored.make(**NORMALIZED), sekai.tensor, ""),
    }[front]
    bare, env = make(), getattr(module, prefix + NORMALIZERS[path.stem])(make())
    env.load_statistics(read(path))
    assert env.update_running_mean is False
    action = np.full((*([] if front == "single" else [env.num_envs]), *env.action_space.shape), 0.5, "f4")
    for one in (bare, env):
        one.reset(seed=0)
    steps = [one.step(torch.from_numpy(action) if front == "tensor" else action) for one in (bare, env)]
    return [(step["observation"], step["reward"]) if front == "tensor" else step[:2] for step in steps]


@pytest.mark.parametrize("front", ["single", "vec", "tensor"])
@every_file(STATISTICS, "observation")
def test_stored_observation_statistics_work_on_every_front(path, front):
    (raw, _), (shown, _) = raw_and_normalized(front, path)
    raw, shown, saved = leaves(raw), leaves(shown), read(path)["obs_rms"]
    for part, name in [("account", "account"), ("portfolio", "portfolio"), ("assets", "assets/values")]:
        expected = (np.asarray(raw[name]) - saved[part]["mean"]) / np.sqrt(np.add(saved[part]["var"], 1e-8))
        rows = np.asarray(raw["assets/mask"], bool) if part == "assets" else ...
        assert_same(np.asarray(shown[name])[rows], expected[rows], 1e-6)  # the NumPy fronts show float32


@pytest.mark.parametrize("front", ["single", "vec", "tensor"])
@every_file(STATISTICS, "reward")
def test_stored_reward_statistics_work_on_every_front(path, front):
    (_, raw), (_, shown) = raw_and_normalized(front, path)
    assert_same(shown, np.asarray(raw) / np.sqrt(read(path)["return_rms"]["var"] + 1e-8), LIBM)


def test_the_script_writes_only_what_is_missing(tmp_path):
    folders = [shutil.copytree(folder, tmp_path / folder.name) for folder in (SNAPSHOTS, STATISTICS)]
    kept, missing = (
        folders[0] / f"format_{_snapshot.FORMAT}" / f"{name}.pt" for name in ("market", "trading")
    )
    kept.write_text("kept")
    missing.unlink()
    stored.write_missing(*folders)
    assert kept.read_text() == "kept"
    assert read(missing)["snapshot"]["format"] == _snapshot.FORMAT
