"""The rollouts that check an env."""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from sekai.checker._numpy import SingleProbe, VectorProbe
from sekai.checker._probe import Checks, Probe, Report, Unusable, digest
from sekai.core import Env
from sekai.utils import _checks
from sekai.vector import SyncVecEnv, VecEnv

_SEED = 0
_RESULTS_WATCHED = 4  # enough to outlast a double buffer

Digests = dict[str, bytes]


def check_env(
    env: Any,
    *,
    n_steps: int = 100,
    warn_on_anomaly: bool = True,
    check_obs_space: bool = True,
    check_action_space: bool = True,
    check_reset_seed: bool = True,
    check_determinism: bool = False,
) -> list[str]:
    """Run a single, vector or tensor env on random allowed actions, and list its faults; `[]` is a pass.

    Each line starts with "ERROR: " or "WARNING: ", and repeats are merged. Nothing that the env raises gets
    out. The env is reseeded and stepped, so reset it before using it again.

    Args:
        n_steps: how many steps to take, over as many episodes as that needs.
        warn_on_anomaly: report NaN and infinite rewards and observations.
        check_obs_space: report observations outside `observation_space`.
        check_action_space: report sampled actions outside `action_space`.
        check_reset_seed: report different first observations from one seed.
        check_determinism: report different rollouts from one seed and the same actions.
    """
    n_steps = _checks.count("n_steps", n_steps, at_least=0, at_most=_checks.MAX_STEPS)
    options = Checks(
        _checks.flag("warn_on_anomaly", warn_on_anomaly),
        _checks.flag("check_obs_space", check_obs_space),
        _checks.flag("check_action_space", check_action_space),
    )
    check_reset_seed = _checks.flag("check_reset_seed", check_reset_seed)
    check_determinism = _checks.flag("check_determinism", check_determinism)
    report = Report()
    with suppress(Unusable), report.calling("checking the env"):
        probe = _probe(env, report, options)
        _rollout(probe, n_steps)
        if not getattr(env.spec, "nondeterministic", False):
            with _statistics_frozen(env), report.only_new_faults():
                if check_reset_seed:
                    _check_reset_seed(probe)
                if check_determinism:
                    _check_determinism(probe, n_steps)
    return report.lines()


def _probe(env: Any, report: Report, options: Checks) -> Probe:
    if getattr(type(env), "_kind", None) == "tensor":
        from sekai.checker._tensor import TensorProbe  # tensordict is slow to import

        return TensorProbe(env, report, options)
    found = f"got {env!r}"
    report.require(isinstance(env, Env | VecEnv), "env must be a sekai Env, VecEnv or TensorEnv", found)
    return (VectorProbe if isinstance(env, VecEnv) else SingleProbe)(env, report, options)


def _rollout(probe: Probe, n_steps: int) -> list[tuple[int, Digests]]:
    """Each result's step and digests. Meanwhile, watches that recent results stay as they were returned."""
    trace = []
    recent: deque[tuple[dict[str, Any], Digests]] = deque(maxlen=_RESULTS_WATCHED)
    for result in _results(probe, n_steps):
        for old, digests in recent:
            for name in [name for name in digests if digest(old[name]) != digests[name]]:
                probe.report_overwritten(name)
                del digests[name]
        digests = {name: digest(value) for name, value in result.items()}
        recent.append((result, dict(digests)))
        trace.append((probe.report.step, digests))
    return trace


def _results(probe: Probe, n_steps: int) -> Iterator[dict[str, Any]]:
    yield probe.reset(_SEED)
    for probe.report.step in range(1, n_steps + 1):
        yield probe.step()
        if probe.finished:
            yield probe.reset(None)
    probe.report.step = 0
    yield probe.reset(_SEED + 1)


def _check_reset_seed(probe: Probe) -> None:
    # Several tries, since an env with few first observations can repeat one by chance.
    if len({digest(probe.reset(_SEED)["observation"]) for _ in range(5)}) > 1:
        probe.report.warning("reset() gives different observations for the same seed")


def _check_determinism(probe: Probe, n_steps: int) -> None:
    for (step, first), (_, second) in zip(_rollout(probe, n_steps), _rollout(probe, n_steps), strict=False):
        if names := [name for name in first if name != "info" and first[name] != second.get(name)]:
            fault = "the env is not deterministic: the same seed and actions give different results"
            probe.report.error(fault, f"{', '.join(names)} at step {step}")
            return


@contextmanager
def _statistics_frozen(env: Any) -> Iterator[None]:
    """Normalisers learn across episodes by design, which must not count as ignoring the seed."""
    name = "update_running_mean"
    with ExitStack() as restore:
        for layer in _layers(env):
            if layer.has_attr(name):
                restore.callback(layer.set_attr, name, layer.get_attr(name))
                layer.set_attr(name, False)
        yield


def _layers(env: Any) -> Iterator[Any]:
    """`env` and all the envs inside it in this process, outermost first."""
    yield env
    held = vars(env)
    for inner in env.envs if isinstance(env, SyncVecEnv) else [held.get("venv", held.get("env"))]:
        if hasattr(inner, "has_attr"):
            yield from _layers(inner)
