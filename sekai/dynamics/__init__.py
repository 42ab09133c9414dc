"""Markets as pure torch functions. Subclass `Dynamics` and register it to get every kind of env."""

from sekai._tensors.random import Draws, Noise
from sekai.dynamics._base import Dynamics, Outcome
from sekai.dynamics._opener import Opener, Restart
from sekai.dynamics._windows import EpisodeWindows

__all__ = ["Draws", "Dynamics", "EpisodeWindows", "Noise", "Opener", "Outcome", "Restart"]
