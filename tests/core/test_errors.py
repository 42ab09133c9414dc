import pickle

import numpy as np
import pytest

from sekai import errors
from sekai.spaces import Discrete

ARGUMENTS = {
    "InvalidAction": (5, Discrete(2), "out of range"),
    "InvalidObservation": (5, Discrete(2)),
    "EnvNotFound": ("Tradin-v0", ["Trading-v0"]),
}


@pytest.mark.parametrize("name", errors.__all__)
def test_errors_survive_pickling(name):
    error = getattr(errors, name)(*ARGUMENTS.get(name, ["text"]))
    twin = pickle.loads(pickle.dumps(error))
    assert (type(twin), str(twin), vars(twin)) == (type(error), str(error), vars(error))
    assert isinstance(twin, errors.SekaiError)
    assert not isinstance(twin, ValueError)


@pytest.mark.parametrize("action", [np.ones((400, 2)), [[0.123456789] * 50] * 10_000])
def test_a_large_action_is_abridged(action):
    message = str(errors.InvalidAction(action, Discrete(2), "the reason"))
    assert len(message) < 300
    assert message.endswith("the reason")
