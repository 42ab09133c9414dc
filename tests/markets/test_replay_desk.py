"""Features, sizes, several recordings and volume schedules in the recorded markets."""

import numpy as np
import pandas as pd
import pytest
import torch

import sekai
from sekai import baselines
from tests.conformance.helpers import assert_same
from tests.markets.order_flow import OPEN, at, random_messages, recording, scripted

MAKING, EXECUTION = "BookReplay-v0", "ExecutionReplay-v0"
DAY = 86_400


def signal(*seconds, **columns):
    return pd.DataFrame({"second": seconds} | columns, pd.DatetimeIndex([at(one) for one in seconds]))


def seconds_of(env):
    return (env.recorded_time().view(np.int64) - OPEN) / 1e9


def test_features_are_the_last_row_of_the_session_and_no_episode_begins_before_it():
    data = scripted((10, "A", 1, 60, 1, 5), (DAY, "A", 1, 60, 1, 6), until=DAY + 10)
    features = signal(-5, 2.5, 4, 4, 11, DAY + 6, own=[9, np.nan, 1, 2, 9, 3])
    env = sekai.make_tensor(MAKING, 300, data=data, session_length=3, features=features, dtype=torch.float64)
    features.iloc[:] = 0  # the env has a copy
    shown = env.reset(seed=0)["observation", "features"].tolist()
    expected = {
        3: [2.5, 0],
        **dict.fromkeys(range(4, 8), [4, 2]),
        **dict.fromkeys((DAY + 6, DAY + 7), [DAY + 6, 3]),
    }
    assert dict(zip(seconds_of(env), shown, strict=True)) == expected
    with pytest.raises(
        ValueError, match="before its session's first row of features.*next valid start.*:06$"
    ):
        env.reset(options={"start": at(DAY + 1)})


def test_later_messages_and_features_change_nothing_that_was_seen_before():
    runs, whole = [], random_messages(0)
    early = [message for message in whole if message.time <= at(20).value]
    for messages in (whole, [*early, whole[0]._replace(time=at(40).value, price=5, order_id=10**6)]):
        data = recording(messages)
        env = sekai.make_tensor(
            EXECUTION, 4, data=data, features=data.bars(0.5), side="both", session_length=20
        )
        runs.append([env.reset(seed=0, options={"start": at(5)})])
        runs[-1] += [env.step(baselines.participation(0.1)(env, None)) for _ in range(17)]
    assert_same(runs[0][:16], runs[1][:16])
    assert not torch.equal(runs[0][16]["observation", "features"], runs[1][16]["observation", "features"])
    assert runs[0][0]["observation", "side"][:, 0].tolist() == runs[0][0]["info", "side"].tolist()


@pytest.mark.parametrize(
    ("features", "words"),
    [
        (signal(1, 2).reset_index(drop=True), "no time index"),
        (signal(1, 2).to_numpy(), "DataFrame with a time index"),
        (signal(2, 1), "out of order: .*:01 follows .*:02"),
        (signal(1, 2).tz_localize("UTC").tz_convert("Asia/Tokyo"), "time zone Asia/Tokyo, and .* in UTC"),
        (signal(1, 2).shift(freq="-5h"), "no row in a session .* zone"),
        (signal(1, 2, name=["a", "b"]), "'name' of features must hold numbers"),
        (signal(1, 2, ratio=[1, np.inf]), "'ratio' of features is inf at 2024-03-05 10:00:02"),
        (signal(1, 2)[[]], "needs rows, and columns"),
    ],
)
def test_bad_features_are_refused(features, words):
    with pytest.raises(ValueError, match=words):
        sekai.make(MAKING, data=scripted(), session_length=3, features=features)


def test_the_features_of_several_recordings_are_matched_by_name():
    terms = {"data": [scripted(), scripted()], "session_length": 3}
    second = signal(0, own=[8])[["own", "second"]].tz_localize("UTC")
    env = sekai.make(MAKING, features=[signal(0, own=[7]), second], **terms)
    assert env.reset(options={"recording": 1}).observation["features"].tolist() == [0, 8]
    for features, words in ((signal(0), "a list of as many"), ([signal(0), second], "has the columns")):
        with pytest.raises(ValueError, match=words):
            sekai.make(MAKING, features=features, **terms)


def test_a_snapshot_knows_its_features_by_their_times_too():
    one, other = (
        sekai.make_tensor(MAKING, 2, data=scripted(), session_length=3, features=signal(0, 3).set_axis(times))
        for times in ([at(0), at(3)], [at(0), at(4)])
    )
    one.reset(seed=0)
    with pytest.raises(ValueError, match="another env: its features"):
        other.load_state_dict(one.state_dict())


def test_episodes_are_drawn_evenly_over_the_starts_that_the_options_leave():
    env = sekai.make_tensor(MAKING, 3000, data=[scripted(until=4), scripted(until=6)], session_length=2)
    everywhere = [(0, second) for second in range(3)] + [(1, second) for second in range(5)]
    for options, starts in [
        ({}, everywhere),
        ({"recording": 1}, everywhere[3:]),
        ({"start": at(1)}, [(0, 1), (1, 1)]),
        ({"start": at(4)}, [(1, 4)]),
    ]:
        places = env.reset(seed=0, options=options)["info", "recording"].tolist()
        shares = pd.Series(zip(places, seconds_of(env), strict=True)).value_counts(normalize=True)
        assert shares.to_dict() == pytest.approx(dict.fromkeys(starts, 1 / len(starts)), abs=0.03)
    for options, words in (({"recording": 2}, "from 0 to 1"), ({"recording": 0, "start": at(4)}, "run into")):
        with pytest.raises(ValueError, match=words):
            env.reset(options=options)


def test_a_recording_does_not_show_the_trades_of_the_one_before():
    env = sekai.make(MAKING, data=[scripted((1, "T", 0, 100, 1, 0)), scripted()], session_length=2, sampler=3)
    shown = [env.reset(options={"recording": place}).observation["trades"]["mask"].sum() for place in (0, 1)]
    assert shown == [1, 0] and env.recorded_time() == at(3)


@pytest.mark.parametrize(
    ("picks", "ahead", "filled"), [([1, 1, 1], 10, 5), ([1, 0, 0], 10, 2), ([0, 1, 1], 16, 0)]
)
def test_a_quote_keeps_its_place_if_it_shrinks_and_loses_it_if_it_grows(picks, ahead, filled):
    behind = (1.5, "A", 1, 99, 6, 5), (3.5, "T", -1, 99, 6, 0), (3.5, "F", 1, 99, 6, 5)
    env = sekai.make(MAKING, data=scripted(*behind), session_length=5, quote_sizes=(2, 5))
    env.reset(options={"start": at(1)})
    results = [env.step([1, 0, 1, pick]) for pick in picks]
    assert (results[1].observation["agent"][4], results[2].info["inventory"]) == (ahead, filled)


def test_an_improvement_stops_short_of_the_opposite_price_and_keeps_its_place_there():
    behind = (1.5, "A", 1, 100, 6, 5), (2.5, "T", -1, 100, 6, 0), (2.5, "F", 1, 100, 6, 5)
    env = sekai.make(MAKING, data=scripted(*behind), session_length=5, max_improvement=3)
    env.reset(options={"start": at(1)})
    assert [env.step([5 + 3, 0, 1]).info["cash"] for _ in range(2)] == [0, -100]


def test_the_mask_allows_the_sizes_that_fit():
    terms = {"data": scripted(), "session_length": 9, "quote_sizes": (2, 4, 9), "recovery_time": 0}
    env = sekai.make(MAKING, max_inventory=5, **terms)
    env.reset(seed=0)
    masks = [(env.step([0, 0, 2, 0]), env.action_mask())[1] for _ in range(4)]
    assert [mask[3].tolist() for mask in masks] == [[1, 1, 0], [1, 0, 0], [1, 0, 0], [1, 1, 1]]
    assert [(mask[0][1], mask[2][2]) for mask in masks] == [(1, 1)] * 3 + [(0, 1)]
    assert baselines.join_both_quotes(env, None).tolist() == [1, 1, 1, 0]
    env = sekai.make(EXECUTION, initial_inventory=5, **terms)
    env.reset(seed=0)
    masks = [(env.step([0, 1, 0]), env.action_mask())[1] for _ in range(3)]
    assert [mask[2].tolist() for mask in masks] == [[1, 1, 0], [1, 1, 0], [1, 0, 0]]
    with pytest.raises(ValueError, match="smallest of quote_sizes, 2 lots, exceeds max_inventory 1"):
        sekai.make(MAKING, max_inventory=1, **terms)


def test_an_order_size_for_each_env_is_rounded_to_whole_lots():
    terms = {"data": scripted(), "session_length": 3}
    env = sekai.make_tensor(EXECUTION, 3, initial_inventory=sekai.PerEnv([1.4, 2.5, 2**24 + 1]), **terms)
    assert env.reset(seed=0)["info", "inventory"].tolist() == [1, 3, 2**24 + 1]
    for lots in (sekai.Uniform(0, 5), sekai.Uniform([1, 2], [3, 4])):
        with pytest.raises(ValueError, match="initial_inventory"):
            sekai.make(EXECUTION, initial_inventory=lots, **terms)


def schedule(policy, data, recording=0, **terms):
    """The lots that `policy` sells in each of four steps from the open."""
    env = sekai.make(EXECUTION, data=data, session_length=4, max_slices=20, recovery_time=0, **terms)
    result, sold = env.reset(options={"start": at(0), "recording": recording}), []
    while not result.done:
        result = env.step(policy(env, result.observation))
        sold.append(result.info["lots_traded"])
    return sold


def hidden(*trades):
    return [(seconds, "T", 0, 100, lots, 0) for seconds, lots in trades]


def test_vwap_follows_the_mean_volume_of_the_days_that_cover_each_time():
    # The second day ends after two seconds. The means are 3, 1, 0 and 4 lots.
    first_day = *hidden((0.5, 2), (1.5, 2), (3.5, 4)), (10, "A", 1, 60, 1, 5)
    profile = scripted(*first_day, (DAY, "A", 1, 60, 1, 6), *hidden((DAY + 0.5, 4)), until=DAY + 2)
    assert schedule(baselines.vwap(profile), scripted(), initial_inventory=16) == [6, 2, 0, 8]
    both = baselines.vwap([profile, scripted(*hidden((9, 1)))])
    assert schedule(both, [scripted()] * 2, 0, initial_inventory=16) == [6, 2, 0, 8]
    assert schedule(both, [scripted()] * 2, 1, initial_inventory=16) == [4] * 4
    with pytest.raises(ValueError, match="2 profiles, but the env has 1"):
        schedule(both, scripted())
    with pytest.warns(UserWarning, match="no volume at the times of day"):
        assert schedule(baselines.vwap(scripted()), scripted(), initial_inventory=16) == [4] * 4


def test_participation_keeps_to_its_share_of_the_volume_since_the_start():
    data = scripted(*hidden((0, 99), (0.5, 20), (1.5, 8), (2.5, 40)))
    assert schedule(baselines.participation(0.25), data, initial_inventory=12) == [0, 5, 2, 5]
    with pytest.raises(ValueError, match="rate"):
        baselines.participation(10)


def test_a_row_that_is_stamped_at_the_open_counts_though_the_first_message_is_a_moment_later():
    data = scripted((10, "A", 1, 60, 1, 5), until=20).between(at(2.017))
    env = sekai.make_tensor(MAKING, 2, data=data, session_length=3, features=signal(2))
    assert env.reset(seed=0)["observation", "features"].eq(2).all()
