"""Market environments for reinforcement learning, written once in torch.

`__init__.pyi` lists the public names. Each is imported on first use, so `import sekai` loads neither torch
nor an optional package.
"""

from sekai.registry import _entries  # noqa: F401 (it offers the markets' ids to `gymnasium.make`)
from sekai.utils._exports import lazy_exports

__version__ = "0.2.0"

__getattr__, __dir__, __all__ = lazy_exports(__name__)
