"""Two compositing nodes that take an object out of a shot: `segment` and `remove`."""

import os
from typing import TYPE_CHECKING, Any

from cleanplate.errors import CleanplateError

if TYPE_CHECKING:
    from cleanplate.plugin.api import remove, segment

# ONNX Runtime otherwise reports each session to its makers, which no studio wants.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = ["CleanplateError", "remove", "segment"]


def __getattr__(name: str) -> Any:
    """Load numpy and the rest at first use, so that the command line starts quickly."""
    if name not in __all__:
        raise AttributeError(f"module 'cleanplate' has no attribute {name!r}")
    from cleanplate.plugin import api

    return getattr(api, name)
