import numpy as np
import pytest

import sekai
from sekai import check_env

MARKETS = [spec.id for spec in sekai.all_specs()]


class Walk(sekai.Env):
    def __init__(self):
        self.observation_space = sekai.Dict(x=sekai.Box(0, 1, (2,)))
        self.action_space = sekai.Discrete(3)
        self.actions = []

    def reset(self, *, seed=None, options=None):
        self._set_rng(seed)
        self.t = 0
        return sekai.ResetResult({"x": self.rng.random(2)}, {})

    def step(self, action):
        assert self.t < 5, "stepped past the end"
        self.t += 1
        self.actions.append(action)
        return sekai.StepResult({"x": self.rng.random(2)}, self.rng.normal(), False, self.t == 5, {})


def planted(**members):
    return type("Faulty", (Walk,), members)()


def stepping(**fields):
    return planted(step=lambda self, action: Walk.step(self, action)._replace(**fields))


def with_space(name, space):
    env = Walk()
    setattr(env, name, space)
    return env


def reusing_a_buffer():
    class Reuse(sekai.ObservationWrapper):
        buffer = np.zeros(2)

        def observation(self, obs):
            self.buffer[:] = obs["x"]
            return {"x": self.buffer}

    return Reuse(Walk())


class Overshooting(sekai.Discrete):
    def sample(self, mask=None):
        return 7


def deaf_to_seeds():
    return planted(_set_rng=lambda self, seed: None)


FAULTS = {
    "ERROR: env must be": object,
    "ERROR: action_space must be a space": lambda: with_space("action_space", 3),
    "ERROR: reset() must return a ResetResult": lambda: planted(reset=lambda self, seed: ({}, {})),
    "ERROR: reset() raised TypeError": lambda: planted(reset=lambda self: None),
    "ERROR: step() must return a StepResult": lambda: planted(step=lambda s, a: tuple(Walk.step(s, a))),
    "ERROR: step() raised ZeroDivisionError": lambda: planted(step=lambda self, action: 1 / 0),
    "ERROR: reward must be a number": lambda: stepping(reward=np.zeros(1)),
    "ERROR: terminated must be a bool": lambda: stepping(terminated=0),
    "ERROR: the info from step() must be a dict": lambda: stepping(info=None),
    "ERROR: action_mask() raised KeyError": lambda: planted(action_mask=lambda self: {}["x"]),
    "ERROR: action_space.sample() rejects the mask": lambda: planted(action_mask=lambda self: [0, 0, 0]),
    "ERROR: a sampled action is not in": lambda: with_space("action_space", Overshooting(3)),
    "WARNING: the observation from step()['x'] is not in": lambda: stepping(observation={"x": [0, 2]}),
    "WARNING: the observation from step() is not in": lambda: stepping(observation={"y": [0, 1]}),
    "WARNING: reward holds NaN": lambda: stepping(reward=np.nan),
    "WARNING: reward holds an infinite": lambda: stepping(reward=-np.inf),
    "WARNING: a returned observation was changed": reusing_a_buffer,
    "WARNING: reset() gives different observations": deaf_to_seeds,
}


@pytest.mark.parametrize("finding", FAULTS)
def test_a_planted_fault_is_reported_once(finding):
    (line,) = check_env(FAULTS[finding](), n_steps=12)
    assert line.startswith(finding)


@pytest.mark.parametrize(
    ("finding", "option"),
    [
        ("WARNING: reward holds NaN", "warn_on_anomaly"),
        ("WARNING: the observation from step() is not in", "check_obs_space"),
        ("ERROR: a sampled action is not in", "check_action_space"),
        ("WARNING: reset() gives different observations", "check_reset_seed"),
    ],
)
def test_a_check_can_be_turned_off(finding, option):
    assert check_env(FAULTS[finding](), n_steps=12, **{option: False}) == []


def test_repeats_are_counted_once_each():
    findings = check_env(stepping(reward=np.nan), n_steps=12, check_determinism=True)
    assert findings == ["WARNING: reward holds NaN, at step 1 (12 times)"]


def test_determinism_is_checked_on_request():
    env = planted(step=lambda self, a: Walk.step(self, a)._replace(reward=len(self.actions)))
    assert check_env(env) == []
    (line,) = check_env(env, check_determinism=True)
    assert line.startswith("ERROR: the env is not deterministic") and "reward at step 1" in line
    env.spec = sekai.EnvSpec("Noisy", Walk, nondeterministic=True)
    assert check_env(env, check_determinism=True) == []


def test_actions_obey_the_mask_and_leave_the_space_alone():
    env = planted(action_mask=lambda self: np.array([0, 1, 1], np.int8))
    env.action_space.seed(5)
    assert check_env(sekai.Wrapper(env), n_steps=40) == []
    assert len(env.actions) == 40 and set(env.actions) == {1, 2}
    assert env.action_space.np_random.random() == np.random.default_rng(5).random()


def test_bad_arguments_raise():
    with pytest.raises(ValueError, match="n_steps"):
        check_env(Walk(), n_steps=2.5)


@pytest.mark.parametrize("id", MARKETS)
def test_markets_pass(id):
    for env in (sekai.make(id, max_episode_steps=4), sekai.make_vec(id, 2, max_episode_steps=4)):
        assert check_env(env, n_steps=6, check_determinism=True) == []


def test_normalisers_pass_and_go_on_learning():
    env = sekai.NormalizeReward(sekai.NormalizeObservation(Walk()))
    assert check_env(env, n_steps=12, check_determinism=True) == []
    assert env.update_running_mean and env.env.update_running_mean


@pytest.mark.parametrize("autoreset", [True, False])
def test_a_batch_of_sound_envs_passes(autoreset):
    vec = sekai.SyncVecEnv(
        [lambda: sekai.NormalizeReward(sekai.NormalizeObservation(Walk()))] * 2, autoreset=autoreset
    )
    assert check_env(vec, n_steps=12, check_determinism=True) == []


@pytest.mark.parametrize(
    ("fields", "finding"),
    [
        ({"rewards": np.zeros((2, 1))}, "ERROR: rewards must be"),
        ({"truncated": np.zeros(2)}, "ERROR: truncated must be"),
        ({"infos": {}}, "ERROR: the infos from step()"),
        ({"infos": [{}, {}]}, "ERROR: the info of a finished sub-env lacks 'final_observation'"),
        ({"rewards": np.array([0, np.nan])}, "WARNING: reward holds NaN"),
        ({"observations": {"x": np.zeros(2)}}, "WARNING: the observation from step()['x']"),
    ],
)
def test_faults_of_a_vector_env(fields, finding):
    class Faulty(sekai.SyncVecEnv):
        def step(self, actions):
            return super().step(actions)._replace(**fields)

    assert check_env(Faulty([Walk] * 2), n_steps=6)[0].startswith(finding)
