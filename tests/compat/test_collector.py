"""sekai's collector against TorchRL's own."""

import io
import itertools

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import collectors
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.data.postprocs import MultiStep
from torchrl.envs import CatFrames, Compose, InitTracker, RewardSum, TransformedEnv
from torchrl.modules import GRUModule, IndependentNormal, NormalParamExtractor, ProbabilisticActor

import sekai
from sekai import baselines
from sekai._engine.backends import cuda_graph
from sekai._tensors.internals import fallbacks
from sekai.compat import Collector, to_torchrl, torchrl_policy
from sekai.tensor import ActionMaskObservation, DynamicsTensorEnv, NormalizeObservation
from tests.compat.test_torchrl import Countdown
from tests.conformance.cases import SMALL_BOOK, cases_where, is_first
from tests.conformance.test_accelerator import Trace, as_on_accelerator
from tests.engine.captures import Launches, capture_on_cpu

N, STEPS = 5, 7


def seller(**options):
    return sekai.make_tensor("OptimalExecution-v0", N, n_steps=9, **options)


def dealer(**options):
    return sekai.make_tensor("MarketMaking-v0", N, n_steps=4, **options)


def market(**options):
    inner = sekai.make_tensor("Market-v0", N, lookback=2, episode_length=5, max_assets=3, **options)
    return NormalizeObservation(ActionMaskObservation(inner))


def books():
    return sekai.make_tensor("LimitOrderBook-v0", N, n_agents=2, session_length=4, **SMALL_BOOK)


def selling(td):
    """Envs finish on steps of their own. It carries a count, and reads the number of its episode."""
    seen = td["observation"]
    td["own", "count"] = td.get(("own", "count"), torch.zeros_like(seen[:, 0])) + 1
    td["episode"] = td["collector", "traj_ids"].to(seen.device) + 100
    return td.set("action", torch.where(seen[:, 2:] > 0.1, 1.0, 0.2))


def weighing(td):
    return td.set("action", td["action_mask"] * td["portfolio"].sigmoid())


def actor():
    network = nn.Sequential(nn.Linear(3, 2), NormalParamExtractor())
    return ProbabilisticActor(
        TensorDictModule(network, ["observation"], ["loc", "scale"]),
        ["loc", "scale"],
        distribution_class=IndependentNormal,
        return_log_prob=True,
    )


def recurrent(env):
    gru = GRUModule(input_size=3, hidden_size=4, in_key="observation", out_key="features")
    head = TensorDictModule(nn.Sequential(nn.Linear(4, 1), nn.Sigmoid()), ["features"], ["action"])
    return TransformedEnv(env, Compose(InitTracker(), gru.make_tensordict_primer())), TensorDictSequential(
        gru, head
    )


def with_frames(env):
    frames = CatFrames(2, dim=-1, in_keys=["observation"], out_keys=["frames"])
    return TransformedEnv(env, Compose(RewardSum(), frames)), selling


def noting_ahead(td):
    td["next", "note"] = td["observation"].sum(1)
    return selling(td)


def with_odd_entries(td):
    seen = td["observation"]
    entries = {"half": seen.bfloat16(), "strided": seen[:, ::2], "same": seen, "wide": seen.repeat(1, 9)}
    if "action" in td:
        entries["last_action"] = td["action"]
    return selling(td.update(entries))


# Each is the env, and a function of its bridge that gives the env to collect from and the policy.
SETUPS = {
    "scattered ends": (seller, lambda env: (env, selling)),
    "masks and a normaliser": (market, lambda env: (env, weighing)),
    "an actor": (seller, lambda env: (env, actor())),
    "recurrent": (seller, recurrent),
    "transforms": (seller, with_frames),
    "entries under next": (seller, lambda env: (env, noting_ahead)),
    "another TensorDict": (seller, lambda env: (env, lambda td: selling(td.copy()))),
    "no policy": (dealer, lambda env: (env, None)),
    "several agents": (books, lambda env: (env, env.rand_action)),
}
every_setup = pytest.mark.parametrize("setup", SETUPS.values(), ids=list(SETUPS))


def collector_for(kind, setup, seed=3, **options):
    torch.manual_seed(seed)
    bridge = to_torchrl(setup[0]())
    bridge.set_seed(seed)
    env, policy = setup[1](bridge)
    options = {
        "frames_per_batch": env.batch_size[0] * STEPS,
        "auto_register_policy_transforms": False,
    } | options
    return kind(env, policy, **options)


def batches(collector, count=3):
    return list(itertools.islice(collector, count))


def assert_same(ours, theirs, tolerance=0):
    for one, other in zip(ours, theirs, strict=True):
        assert one.device == other.device and one.names == other.names
        nodes = [
            {k: x.batch_size for k, x in td.items(True) if isinstance(x, TensorDict)} for td in (one, other)
        ]
        assert one.batch_size == other.batch_size and nodes[0] == nodes[1]
        torch.testing.assert_close(one.to_dict(), other.to_dict(), rtol=0, atol=tolerance, equal_nan=True)


def assert_like_torchrls(setup, count=3, **options):
    ours, theirs = (
        batches(collector_for(k, setup, **options), count) for k in (Collector, collectors.Collector)
    )
    assert_same(ours, theirs)
    return ours


@cases_where(is_first)
def test_every_market_gives_torchrls_batches(case):
    ours = assert_like_torchrls((case.tensor, lambda env: (env, env.rand_action)))
    assert ours[-1]["collector", "traj_ids"].min() > 0


@every_setup
def test_the_batches_are_torchrls(setup):
    for batch in assert_like_torchrls(setup):
        assert all(leaf.is_contiguous() for leaf in batch.values(True, True))


def within_the_observation(td):
    td["assets", "sum"] = td.get(("assets", "sum"), torch.zeros(N)) + td["account"][:, 0]
    return weighing(td)


def within_the_group(env):
    def policy(td):
        td["agents", "own", "count"] = td.get(("agents", "own", "count"), torch.zeros(N, 2)) + 1
        return env.rand_action(td)

    return policy


@pytest.mark.parametrize(
    ("make", "policy_for"),
    [(seller, lambda _: selling), (market, lambda _: within_the_observation), (books, within_the_group)],
)
def test_nested_entries_are_carried_as_by_torchrls_own_step(make, policy_for):
    ours = collector_for(Collector, (make, lambda env: (env, policy_for(env))))
    ours = batches(ours)
    theirs = collector_for(collectors.Collector, (make, lambda env: (TransformedEnv(env), policy_for(env))))
    assert_same(ours, batches(theirs))


def test_ends_are_scattered():
    (batch,) = batches(collector_for(Collector, SETUPS["scattered ends"]), 1)
    assert set(batch["next", "done"].sum(0).flatten().tolist()) - {0, N}


def test_entries_of_any_dtype_and_layout_are_written():
    assert_like_torchrls((seller, lambda env: (env, with_odd_entries)))


def test_entries_that_are_no_tensors_are_written():
    setup = seller, lambda env: (env, lambda td: selling(td).set_non_tensor("word", "sell"))
    ours, theirs = (
        batches(collector_for(k, setup, use_buffers=False)) for k in (Collector, collectors.Collector)
    )
    assert ours[1][0, 0]["word"] == "sell"
    assert_same(*([batch.exclude("word") for batch in both] for both in (ours, theirs)))


@pytest.mark.parametrize(
    "options",
    [
        {"max_frames_per_traj": 3},
        {"init_random_frames": N * STEPS},
        {"postproc": MultiStep(0.9, 2)},
        {"reset_at_each_iter": True},
        {"set_truncated": True},
        {"track_traj_ids": False},
        {"compact_obs": True},
        {"use_buffers": False},
        {"use_buffers": False, "compact_obs": True},
        {"device": "cpu"},
        {"total_frames": 2 * N * STEPS},
        {"frames_per_batch": N},
        {"trajs_per_batch": 4, "traj_format": "cat"},
    ],
    ids=lambda options: "-".join(options),
)
def test_torchrls_options_have_their_effect(options):
    assert_like_torchrls(SETUPS["an actor"], **options)


@pytest.mark.parametrize(
    "options", [{}, {"init_random_frames": N * STEPS}, {"extend_buffer": False}], ids=str
)
def test_a_replay_buffer_is_filled_alike(options):
    buffers = [ReplayBuffer(storage=LazyTensorStorage(100)) for _ in range(2)]
    for kind, buffer in zip((Collector, collectors.Collector), buffers, strict=True):
        collector = collector_for(kind, SETUPS["an actor"], replay_buffer=buffer, **options)
        assert batches(collector) == [None] * 3
    assert len(buffers[0]) > 0
    assert_same([buffers[0][:]], [buffers[1][:]])


def test_hooks_and_a_reset_of_some_envs_work_as_in_torchrl():
    results = []
    for kind in (Collector, collectors.Collector):
        calls = []
        hooks = {
            "pre_collect_hook": lambda c=calls: c.append(0),
            "post_collect_hook": lambda b, c=calls: c.append(len(b)),
        }
        collector = collector_for(kind, SETUPS["an actor"], **hooks)
        results.append(batches(collector, 1))
        for index in (torch.tensor([1, 3]), None):
            collector.reset(index)
            results[-1] += batches(collector, 1)
        assert calls == [0, N] * 3
    assert_same(*results)


def addresses(batch):
    return [leaf.untyped_storage().data_ptr() for leaf in batch.values(True, True)]


@pytest.mark.parametrize("postproc", [None, lambda batch: batch.set("again", batch["action"])])
def test_a_batch_is_the_callers(postproc):
    collector, kept = iter(collector_for(Collector, SETUPS["masks and a normaliser"], postproc=postproc)), []
    for choose in [lambda b: b, lambda b: b["next", "reward"], lambda b: b["assets", "values"][1]] * 3:
        batch = next(collector)
        assert len(set(addresses(batch))) == len(addresses(batch))
        kept.append((choose(batch), choose(batch).clone()))
    assert all((part == copy).all() for part, copy in kept)


def test_writing_into_a_batch_changes_no_later_one():
    spoilt = []
    for batch in itertools.islice(collector_for(Collector, SETUPS["scattered ends"]), 5):
        spoilt.append(batch.clone())
        batch.apply_(lambda leaf: leaf.fill_(1))
    assert_same(spoilt, batches(collector_for(Collector, SETUPS["scattered ends"]), 5))


def test_memory_that_nothing_refers_to_is_used_again(monkeypatch):
    collector = iter(collector_for(Collector, (dealer, lambda env: (env, None))))
    warm = [sorted(addresses(next(collector))) for _ in range(4)]
    monkeypatch.setattr("sekai._engine.kernel.memory.allocate", lambda *_: pytest.fail("it took new memory"))
    assert all(sorted(addresses(next(collector))) in warm for _ in range(4))


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@every_setup
def test_a_checkpoint_resumes_exactly(setup):
    first = collector_for(Collector, setup, total_frames=4 * N * STEPS)
    batches(first, 1)
    checkpoint = first.state_dict()
    expected = list(first)
    second = collector_for(Collector, setup, seed=4, total_frames=4 * N * STEPS)
    batches(second, 2)
    second.load_state_dict(through_a_file(checkpoint))
    assert len(expected) == 3
    assert_same(list(second), expected)


@pytest.mark.parametrize(
    "options",
    [{"max_frames_per_traj": 3}, {"trajs_per_batch": 2, "traj_format": "cat"}, {"init_random_frames": 70}],
    ids=str,
)
@pytest.mark.parametrize("done_before", [0, 1])
def test_a_checkpoint_resumes_under_options(options, done_before):
    first, second = (collector_for(Collector, SETUPS["an actor"], seed, **options) for seed in (3, 4))
    running = iter(first)
    batches(running, done_before)
    checkpoint, expected = through_a_file(first.state_dict()), batches(running, 12)
    second.load_state_dict(checkpoint)
    assert_same(batches(second, 12), expected)


def test_a_checkpoint_that_does_not_fit_changes_nothing():
    collector, twin = (collector_for(Collector, SETUPS["an actor"]) for _ in range(2))
    other_weights = collector_for(Collector, SETUPS["an actor"], seed=4).state_dict()
    other_weights["policy_state_dict"].popitem()
    for checkpoint, error, cause in [
        (
            collector_for(collectors.Collector, SETUPS["an actor"]).state_dict(),
            ValueError,
            "lacks 'snapshot'",
        ),
        (collector_for(Collector, SETUPS["no policy"]).state_dict(), ValueError, "another env"),
        (other_weights, RuntimeError, "Missing key"),
    ]:
        with pytest.raises(error, match=cause):
            collector.load_state_dict(checkpoint)
    assert_same(*((torch.manual_seed(0), batches(one))[1] for one in (collector, twin)))


def test_a_seed_holds_from_the_first_observation_and_its_statistics_on():
    collector = Collector(market(), weighing, frames_per_batch=N * STEPS)
    collector.set_seed(8)
    collector.set_seed(3)
    assert_same(batches(collector), batches(collector_for(Collector, SETUPS["masks and a normaliser"])))


def test_a_seed_keeps_statistics_that_were_loaded_since():
    env, trained = market(), market()
    batches(Collector(trained, weighing, frames_per_batch=N * STEPS))
    collector = Collector(env, weighing, frames_per_batch=N * STEPS)
    env.load_statistics(trained.statistics())
    collector.set_seed(0)
    assert env.obs_rms["account"].count == trained.obs_rms["account"].count + N


def test_a_later_seed_begins_the_same_episodes_under_new_numbers():
    collector = collector_for(Collector, SETUPS["scattered ends"])
    first, second = batches(collector, 2)
    collector.set_seed(3)
    (again,) = batches(collector, 1)
    assert again["next", "reward"].equal(first["next", "reward"])
    assert again["collector", "traj_ids"].min() > second["collector", "traj_ids"].max()


class Weigher(nn.Module):
    def forward(self, seen):
        return seen["portfolio"].sigmoid()


@pytest.mark.parametrize(
    ("make", "policy"),
    [
        (dealer, baselines.avellaneda_stoikov),
        (dealer, baselines.fixed_quotes()),
        (dealer, nn.Sequential(nn.Linear(2, 2), nn.Softplus())),
        (dealer, lambda observation: observation.abs().numpy()),
        (market, Weigher()),
        (market, lambda env, seen: env.action_mask() * seen["portfolio"].exp()),
        (lambda: DynamicsTensorEnv(Countdown(), N), lambda seen: seen["clock", "elapsed"] - 2),
        (books, baselines.inventory_skew),
        (books, lambda seen: torch.tensor([[1, 1, 1]]) * (seen["agent"][:, :1] < 9)),
    ],
)
def test_a_policy_of_evaluate_earns_what_it_does_there(make, policy):
    collector = Collector(make, policy, frames_per_batch=N * 5)
    collector.set_seed(2)
    (batch,) = batches(collector, 1)
    env = to_torchrl(make())
    env.set_seed(2)
    rollout = env.rollout(5, torchrl_policy(policy, env), break_when_any_done=False)
    assert batch[env.action_key].equal(rollout[env.action_key].detach())

    twin, reward = make(), batch["next", env.reward_key][..., 0]
    if make is market:  # evaluate would freeze its normaliser
        seen = twin.reset(seed=2)["observation"]
        action = policy(seen) if isinstance(policy, nn.Module) else policy(twin, seen)
        assert reward[:, 0].equal(twin.step(action)["reward"])
        return
    in_first_episode = batch["collector", "traj_ids"] < N
    earned = (reward.movedim(1, -1) * in_first_episode.reshape(N, *[1] * (reward.ndim - 2), -1)).sum(-1)
    returns = sekai.evaluate(to_torchrl(twin), policy, episodes=N, seed=2).returns
    np.testing.assert_allclose(earned.reshape(N, -1), returns, rtol=1e-4, atol=1e-4)


def test_a_modules_weights_are_in_the_checkpoint():
    first, second = (nn.Linear(2, 2) for _ in range(2))
    checkpoint = Collector(dealer(), first, frames_per_batch=N).state_dict()
    Collector(dealer(), second, frames_per_batch=N).load_state_dict(through_a_file(checkpoint))
    assert second.weight.equal(first.weight)


def test_what_is_no_env_or_policy_is_refused():
    with pytest.raises(TypeError, match="make_tensor"):
        Collector(sekai.make_vec("Trading-v0", 2), frames_per_batch=2)
    with pytest.raises(ValueError, match="must be a function"):
        Collector(dealer(), "long", frames_per_batch=N)
    with pytest.raises(TypeError, match="tensor env"):
        torchrl_policy(baselines.flat, sekai.make("Trading-v0"))
    with pytest.raises(TypeError, match="TransformedEnv"):
        sekai.evaluate(TransformedEnv(to_torchrl(dealer()), RewardSum()))


def on_accelerator(setup, **options):
    return (lambda: as_on_accelerator(setup[0](**options))), setup[1]


@pytest.mark.parametrize("options", [{}, {"reset_at_each_iter": True}], ids=str)
def test_on_an_accelerator_it_reads_no_more_than_the_env(options):
    def steady(td):
        return td.set("action", td["observation"][:, :1] * 0 + 0.3)

    collector = iter(collector_for(Collector, on_accelerator((seller, lambda env: (env, steady))), **options))
    next(collector)
    with Trace() as trace:
        next(collector)
    assert trace.reads == []


@pytest.mark.parametrize("cudagraph", [False, True])
def test_it_collects_on_a_device_that_cannot_be_read(cudagraph, monkeypatch):
    replays = capture_on_cpu(monkeypatch)
    env = sekai.make_tensor("Trading-v0", N, episode_length=3, lookback=2, device="meta")
    long = torch.full((N,), 2, device="meta")
    collector = Collector(
        env, lambda td: td.set("action", long), frames_per_batch=N * STEPS, cudagraph_policy=cudagraph
    )
    for batch in batches(collector):
        assert batch.batch_size == (N, STEPS) and all(leaf.is_meta for leaf in batch.values(True, True))
    assert len(replays) == 2 * STEPS * cudagraph


CAPTURED = {
    "scattered ends": SETUPS["scattered ends"],
    "masks and a normaliser": SETUPS["masks and a normaliser"],
    "entries under next": SETUPS["entries under next"],
    "a baseline": (dealer, lambda env: (env, baselines.avellaneda_stoikov)),
}


@pytest.mark.parametrize("setup", CAPTURED.values(), ids=list(CAPTURED))
def test_a_captured_step_is_one_launch_and_gives_the_same_batches(setup, monkeypatch):
    replays = capture_on_cpu(monkeypatch)
    collector = collector_for(Collector, on_accelerator(setup), cudagraph_policy=True)
    running = iter(collector)
    ours = batches(running, 3)
    replays.clear()
    with Launches() as launches:
        ours += batches(running, 1)
    entries = len(addresses(ours[0]))
    assert len(replays) == STEPS and len(launches.names) <= entries + 8, launches.names

    checkpoint = collector.state_dict()
    ours += batches(running, 1)
    collector.load_state_dict(checkpoint)
    assert_same(batches(running, 1), ours[-1:])
    assert_same(ours, batches(collector_for(Collector, on_accelerator(setup)), 5))


def test_a_new_parameter_is_captured_anew(monkeypatch):
    capture_on_cpu(monkeypatch)
    results = []
    for cudagraph in (True, False):
        collector = collector_for(
            Collector, on_accelerator(CAPTURED["a baseline"]), cudagraph_policy=cudagraph
        )
        results.append(batches(collector, 2))
        collector.env.sigma = 5.0
        results[-1] += batches(collector, 2)
    assert_same(*results)


def test_an_invalid_action_in_a_captured_step_raises_later(monkeypatch):
    capture_on_cpu(monkeypatch)
    action = torch.ones(N, 2)
    setup = dealer, lambda env: (env, lambda td: td.set("action", action + 0))
    running = iter(collector_for(Collector, on_accelerator(setup), cudagraph_policy=True))
    batches(running, 2)
    action[0] = torch.nan
    with pytest.raises(sekai.errors.InvalidAction, match="earlier step"):
        batches(running, 2)


@pytest.mark.parametrize("cause", ["cannot be captured", "needs an env on a GPU"])
def test_without_a_capture_it_warns_once_and_goes_on(cause, monkeypatch):
    def fail(run, device):
        run.args[0](run.args[1])  # a capture runs the Python, and changes no state on the device
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(cuda_graph, "record", fail)
    setup = on_accelerator(CAPTURED["a baseline"]) if "captured" in cause else CAPTURED["a baseline"]
    with pytest.warns(RuntimeWarning, match=cause) as caught:
        ours = batches(collector_for(Collector, setup, cudagraph_policy=True))
    assert len(caught) == 1
    assert_same(ours, batches(collector_for(Collector, setup)))
    fallbacks.clear()
