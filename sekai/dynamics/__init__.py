"""Markets as pure torch functions. Subclass `Dynamics` and register it to get every front."""

from sekai.dynamics._base import Dynamics, Opener, Outcome
from sekai.utils._random import Draws, Noise
from sekai.utils._restart import Restart

__all__ = ["Draws", "Dynamics", "Noise", "Opener", "Outcome", "Restart"]
