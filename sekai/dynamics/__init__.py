"""Markets as pure torch functions. Subclass `Dynamics` and register it to get every front."""

from sekai._tensors.random import Draws, Noise
from sekai.dynamics._base import Dynamics, Opener, Outcome
from sekai.dynamics._restart import Restart

__all__ = ["Draws", "Dynamics", "Noise", "Opener", "Outcome", "Restart"]
